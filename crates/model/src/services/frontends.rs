//! The addresses and ports at which one Service, or one pod, asks to be reached.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::backends::{Candidates, Topology};
use crate::net::{Family, Protocol};
use crate::objects::{Algorithm, ForwardingMode};
use crate::objects::{EndpointSlice, Service, ServicePort, TrafficPolicy};
use crate::settings::LoadBalancer;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrontendKey {
    /// An unspecified address stands for each of the node's own.
    pub address: IpAddr,
    /// `None` catches the ports that are not defined at a ClusterIP or a pool's address.
    pub port: Option<(u16, Protocol)>,
}

impl fmt::Display for FrontendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some((port, protocol)) => write!(f, "{}/{protocol}", SocketAddr::new(self.address, port)),
            None => write!(f, "{}", self.address),
        }
    }
}

impl FrontendKey {
    /// Whether the datapath checks that a backend it picked earlier still exists, which needs the `members` map.
    pub fn has_members(&self, has_affinity: bool) -> bool {
        has_affinity || matches!(self.port, Some((_, Protocol::Udp)))
    }
}

/// Which clients a frontend translates. Packets from other clients pass untranslated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Clients {
    #[default]
    All,
    /// This node's pods and host sockets.
    Inside,
    /// Clients whose packets arrive from the network.
    Outside,
}

/// How outside clients' connections are spread over backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Balancing {
    #[default]
    Random,
    Maglev,
    /// With Maglev, by which any node finds a connection's backend again.
    Dsr,
}

impl Balancing {
    pub(super) fn of(service: &Service, protocol: Protocol, defaults: &LoadBalancer) -> Self {
        let mode = service.forwarding_mode.unwrap_or(defaults.mode);
        match (mode, protocol, service.algorithm.unwrap_or(defaults.algorithm)) {
            (ForwardingMode::Dsr, Protocol::Udp, _) => Self::Dsr,
            (ForwardingMode::Dsr | ForwardingMode::Hybrid, Protocol::Tcp, _) => Self::Dsr,
            (.., Algorithm::Maglev) => Self::Maglev,
            (.., Algorithm::Random) => Self::Random,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frontend {
    pub clients: Clients,
    pub balancing: Balancing,
    pub backends: Vec<SocketAddr>,
    /// The backends for outside clients, if they differ, as with `externalTrafficPolicy: Local`.
    pub outside_backends: Option<Vec<SocketAddr>>,
    pub affinity_seconds: Option<u32>,
    /// `None` admits everyone.
    pub source_ranges: Option<Vec<IpNet>>,
    /// A ClusterIP that is also on one of this node's devices. A host socket that is bound to it comes first.
    pub is_held_by_host: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPort {
    /// `None` stands for every address of the node.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: Protocol,
}

/// A frontend's type, in order of precedence: what the API server allocated beats what a user chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    ClusterIp,
    NodePort,
    HostPort,
    LoadBalancer,
    ExternalIp,
}

/// A frontend before admission and quotas. Its lists are shared, since one Service can have very many addresses.
#[derive(Clone)]
pub(super) struct Claim {
    pub key: FrontendKey,
    pub rank: Rank,
    pub clients: Clients,
    pub balancing: Balancing,
    pub backends: Arc<[SocketAddr]>,
    pub outside_backends: Option<Arc<[SocketAddr]>>,
    pub affinity_seconds: Option<u32>,
    pub source_ranges: Option<Arc<[IpNet]>>,
    pub is_held_by_host: bool,
}

impl Claim {
    fn new(key: FrontendKey, rank: Rank, backends: Arc<[SocketAddr]>) -> Self {
        Self {
            key,
            rank,
            clients: Clients::All,
            balancing: Balancing::Random,
            backends,
            outside_backends: None,
            affinity_seconds: None,
            source_ranges: None,
            is_held_by_host: false,
        }
    }
}

/// How many claims [`of_service`] makes without a limit.
pub(super) fn count_of_service(service: &Service, defaults: &LoadBalancer) -> usize {
    let node_ports = service.ports.iter().filter(|port| port.node_port.is_some()).count();
    let of_family = |cluster_ip: &IpAddr| {
        let others = service.load_balancer_ips.iter().chain(&service.external_ips);
        let addresses = 1 + others.filter(|ip| Family::of(*cluster_ip).has(**ip)).count();
        addresses * service.ports.len() + node_ports + 1
    };
    service.cluster_ips.iter().map(of_family).sum::<usize>() + stray_packets(service, defaults).count()
}

/// No other host has a pool's address, so whatever else the network sends there ends at the node.
fn stray_packets(service: &Service, defaults: &LoadBalancer) -> impl Iterator<Item = Claim> {
    service.load_balancer_ips.iter().filter(|address| defaults.pools.contains(**address)).map(|&address| {
        Claim {
            clients: Clients::Outside,
            ..Claim::new(FrontendKey { address, port: None }, Rank::LoadBalancer, Arc::default())
        }
    })
}

/// The first `limit` claims, in order of rank. The rest are never built, since ports times addresses can exceed
/// memory.
pub(super) fn of_service(
    service: &Service,
    slices: &[&EndpointSlice],
    topology: &Topology,
    defaults: &LoadBalancer,
    limit: usize,
) -> Vec<Claim> {
    let pairs = service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(move |port| (*ip, port)));
    let ports: Vec<_> = pairs
        .take(limit)
        .map(|(ip, port)| PortClaims::new(service, ip, port, slices, topology, defaults))
        .collect();
    let [v4_ranges, v6_ranges] = Family::BOTH.map(|family| source_ranges(service, family));

    let cluster_ips = ports.iter().map(|port| port.internal.clone());
    let undefined_ports = service
        .cluster_ips
        .iter()
        .map(|&address| Claim::new(FrontendKey { address, port: None }, Rank::ClusterIp, Arc::default()));
    let node_ports = ports
        .iter()
        .filter_map(|port| Some(port.at(port.family.unspecified(), port.port.node_port?, Rank::NodePort)));
    let load_balancers = ports.iter().flat_map(|port| {
        let ranges = if port.family == Family::V4 { &v4_ranges } else { &v6_ranges };
        let claims = port.at_each(&service.load_balancer_ips, Rank::LoadBalancer);
        claims.map(|claim| Claim { source_ranges: ranges.clone(), ..claim })
    });
    let external_ips = ports.iter().flat_map(|port| port.at_each(&service.external_ips, Rank::ExternalIp));
    let claims = cluster_ips.chain(undefined_ports).chain(node_ports).chain(load_balancers);
    claims.chain(stray_packets(service, defaults)).chain(external_ips).take(limit).collect()
}

/// The `healthCheckNodePort` is not a frontend, but needs admission too: the agent could bind a reserved port while
/// its real user restarts.
pub(super) fn health_check_key(service: &Service) -> Option<FrontendKey> {
    let port = service.health_check_port?;
    Some(FrontendKey { address: Family::V4.unspecified(), port: Some((port, Protocol::Tcp)) })
}

/// One port of a Service in one family, with its backends chosen.
struct PortClaims<'a> {
    family: Family,
    port: &'a ServicePort,
    /// At the ClusterIP.
    internal: Claim,
    /// The template for NodePorts, LoadBalancer IPs and external IPs.
    external: Claim,
}

impl<'a> PortClaims<'a> {
    fn new(
        service: &Service,
        cluster_ip: IpAddr,
        port: &'a ServicePort,
        slices: &[&EndpointSlice],
        topology: &Topology,
        defaults: &LoadBalancer,
    ) -> Self {
        let family = Family::of(cluster_ip);
        let candidates = Candidates::new(slices, port, family);
        let local =
            |policy| (policy == TrafficPolicy::Local).then(|| candidates.choose(policy, topology).into());
        let key = FrontendKey { address: cluster_ip, port: Some((port.port, port.protocol)) };
        let any = Claim {
            affinity_seconds: service.affinity_seconds,
            ..Claim::new(key, Rank::ClusterIp, candidates.choose(TrafficPolicy::Cluster, topology).into())
        };
        let backends = local(service.internal_policy).unwrap_or_else(|| any.backends.clone());
        Self {
            family,
            port,
            internal: Claim { backends, ..any.clone() },
            // `externalTrafficPolicy` applies only to outside clients. Local pods may use any backend.
            external: Claim {
                outside_backends: local(service.external_policy),
                balancing: Balancing::of(service, port.protocol, defaults),
                ..any
            },
        }
    }

    fn at(&self, address: IpAddr, number: u16, rank: Rank) -> Claim {
        let key = FrontendKey { address, port: Some((number, self.port.protocol)) };
        Claim { key, rank, ..self.external.clone() }
    }

    fn at_each(&self, addresses: &[IpAddr], rank: Rank) -> impl Iterator<Item = Claim> {
        addresses.iter().filter(|ip| self.family.has(**ip)).map(move |ip| self.at(*ip, self.port.port, rank))
    }
}

/// If all ranges are of one family, the other family stays open, as under kube-proxy.
fn source_ranges(service: &Service, family: Family) -> Option<Arc<[IpNet]>> {
    let all = service.source_ranges.as_ref()?;
    let own: Arc<[_]> = all.iter().filter(|range| family.has(range.addr())).map(IpNet::trunc).collect();
    (all.is_empty() || !own.is_empty()).then_some(own)
}

pub(super) fn of_pod(addresses: &[IpAddr], ports: &[HostPort]) -> Vec<Claim> {
    let pairs = ports.iter().flat_map(|port| addresses.iter().map(move |address| (port, *address)));
    pairs
        .filter(|(port, address)| port.host_ip.is_none_or(|ip| Family::of(*address).has(ip)))
        .map(|(port, address)| {
            let key = FrontendKey {
                address: port.host_ip.unwrap_or(Family::of(address).unspecified()),
                port: Some((port.host_port, port.protocol)),
            };
            Claim::new(key, Rank::HostPort, [SocketAddr::new(address, port.container_port)].into())
        })
        .collect()
}
