//! Which addresses and ports a Service or a pod may claim.
//!
//! Users choose `externalIPs`, `hostIP`, `hostPort` and `nodePort` freely, and the API server does not validate a
//! LoadBalancer's status. None of these may intercept traffic that is meant for something else (CVE-2020-8554).

use std::collections::BTreeSet;
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::frontends::{FrontendKey, Rank};
use super::refusal::Refusal;
use crate::net::{Protocol, is_routable};
use crate::objects::{Name, Node, Service};
use crate::pools::Pools;
use crate::settings::Settings;

/// kube-proxy's, at which a cloud's load balancer asks whether a node serves Services.
pub const PROXY_HEALTH_PORT: u16 = 10256;

const API_SERVER: &str = "the API server";
const KUBELET: &str = "the kubelet";

/// TCP ports that are reserved on every node, whatever the cluster says about itself.
const WELL_KNOWN_PORTS: [(&[u16], &str); 5] = [
    // 6444 and 7445 are the local load balancers of k3s and Talos, and 9345 is RKE2's supervisor.
    (&[6443, 6444, 7445, 9345], API_SERVER),
    (&[10248, 10250, 10255], KUBELET),
    (&[2379, 2380, 2381, 2382], "etcd"),
    (&[10257], "the controller manager"),
    (&[10259], "the scheduler"),
];

/// The metadata services that are not link-local: of Alibaba, Azure, Oracle, AWS (two) and Google.
const METADATA: [IpAddr; 6] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

/// An input of admission. Claims are indexed by topic, so that a change re-evaluates only those that depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Topic {
    Address(IpAddr),
    Port(u16),
}

impl Topic {
    pub fn of(key: FrontendKey, rank: Rank) -> impl Iterator<Item = Self> {
        let port = key.port.map_or(0, |(port, _)| port);
        [Self::Address(key.address), Self::Port(port)].into_iter().filter(move |_| rank != Rank::ClusterIp)
    }
}

/// What Admission keeps of a Node.
#[derive(PartialEq)]
struct NodeFacts {
    addresses: BTreeSet<IpAddr>,
    pod_cidrs: Vec<IpNet>,
    kubelet_port: Option<u16>,
}

#[derive(Default)]
pub(super) struct Admission {
    me: Name,
    allowed: Vec<IpNet>,
    pools: Pools,
    /// `ipam.pool`, which is also counted in `pod_cidrs`.
    pod_pools: Vec<IpNet>,
    reserved_ports: HashMap<(u16, Protocol), &'static str>,

    /// On this node's devices now.
    local: BTreeSet<IpAddr>,
    nodes: HashMap<Name, NodeFacts>,
    nodes_by_address: HashMap<IpAddr, BTreeSet<Name>>,
    pod_cidrs: Multiset<IpNet>,
    cluster_ips: Multiset<IpAddr>,
    node_ports: Multiset<(u16, Protocol)>,
    /// These two never shrink: an API server that shuts down leaves its EndpointSlice, but needs its port to
    /// restart.
    api_servers: BTreeSet<SocketAddr>,
    vips: BTreeSet<IpAddr>,

    stale: HashSet<RangeInclusive<Topic>>,
}

impl Admission {
    pub fn new(me: Name, settings: &Settings) -> Self {
        let well_known = WELL_KNOWN_PORTS
            .into_iter()
            .flat_map(|(ports, component)| ports.iter().map(move |port| ((*port, Protocol::Tcp), component)));
        let own = [
            (settings.tunnel_port, Protocol::Udp),
            (settings.encryption.port, Protocol::Udp),
            (settings.health_port, Protocol::Tcp),
            (PROXY_HEALTH_PORT, Protocol::Tcp),
            (settings.hubble.port, Protocol::Tcp),
            (settings.hubble.metrics.port, Protocol::Tcp),
        ];
        let mut admission = Self {
            me,
            reserved_ports: well_known.chain(own.map(|port| (port, "Bootlace"))).collect(),
            ..Self::default()
        };
        admission.set_settings(settings);
        admission
    }

    pub fn set_settings(&mut self, settings: &Settings) {
        let new = (&settings.external_ips.allowed_cidrs, &settings.load_balancer.pools, &settings.ipam.pool);
        if new != (&self.allowed, &self.pools, &self.pod_pools) {
            self.pod_pools.iter().for_each(|pool| self.pod_cidrs.count(pool.trunc(), -1));
            (self.allowed, self.pools, self.pod_pools) = (new.0.clone(), new.1.clone(), new.2.clone());
            self.pod_pools.iter().for_each(|pool| self.pod_cidrs.count(pool.trunc(), 1));
            // Every claim but a ClusterIP's: whether `allowedCIDRs` is empty matters outside its ranges too.
            self.stale.insert(Topic::Port(0)..=Topic::Port(u16::MAX));
        }
        if let Some(vip) = settings.vip.address {
            self.add_vip(vip);
        }
    }

    /// `service` is the one that claims, if it is no pod.
    pub fn evaluate(&self, key: FrontendKey, rank: Rank, service: Option<&Service>) -> Result<(), Refusal> {
        let (address, Some(port)) = (key.address, key.port) else { return Ok(()) };
        let is_local = match rank {
            Rank::ClusterIp => return Ok(()),
            Rank::NodePort => true,
            Rank::HostPort if address.is_unspecified() || address.is_loopback() => true,
            Rank::HostPort if !self.local.contains(&address) => return Err(Refusal::ForeignHostIp),
            Rank::LoadBalancer | Rank::ExternalIp if !is_routable(address) || METADATA.contains(&address) => {
                return Err(Refusal::SpecialAddress);
            }
            _ => self.local.contains(&address),
        };
        let is_node_address = is_local || self.nodes_by_address.contains_key(&address);

        if self.cluster_ips.contains(&address) {
            return Err(Refusal::ClusterIp);
        }
        if !is_node_address && self.is_in_a_pod_cidr(address) {
            return Err(Refusal::PodAddress);
        }
        if let Some(component) = self.reserved_for(address, port, is_local) {
            return Err(Refusal::ReservedPort(component));
        }
        let is_own_node_port = || service.is_some_and(|service| node_ports(service).any(|own| own == port));
        if is_node_address && rank != Rank::NodePort && self.node_ports.contains(&port) && !is_own_node_port()
        {
            return Err(Refusal::NodePort);
        }
        if rank == Rank::ExternalIp { self.evaluate_external_ip(address, is_node_address) } else { Ok(()) }
    }

    /// Whether the address is known to be anything but a LoadBalancer's. Anyone may write it in a Service's status.
    pub fn is_taken(&self, address: IpAddr) -> bool {
        self.local.contains(&address)
            || self.nodes_by_address.contains_key(&address)
            || self.vips.contains(&address)
            || self.cluster_ips.contains(&address)
            || self.api_servers.iter().any(|server| server.ip() == address)
            || self.is_in_a_pod_cidr(address)
    }

    /// Traffic from pods and nodes is translated only for addresses that belong to the cluster. A packet from the
    /// network was routed here on purpose, so it is served unless `allowedCIDRs` is set and excludes the address.
    fn evaluate_external_ip(&self, address: IpAddr, is_node_address: bool) -> Result<(), Refusal> {
        let is_listed = self.allowed.iter().any(|range| range.contains(&address));
        let inside = is_listed || is_node_address || self.pools.contains(address);
        let outside = is_listed || self.allowed.is_empty();
        match (inside, outside) {
            (true, true) => Ok(()),
            (true, false) => Err(Refusal::NotAllowedOutside),
            (false, true) => Err(Refusal::NotAllowedInside),
            (false, false) => Err(Refusal::NotAllowed),
        }
    }

    /// The component that a port is reserved for. A port learnt from the cluster is reserved only where it is used,
    /// so that an API server on 443 leaves that port to an ingress controller on the workers.
    fn reserved_for(&self, address: IpAddr, port: (u16, Protocol), is_local: bool) -> Option<&'static str> {
        let names = self.nodes_by_address.get(&address).into_iter().flatten();
        let nodes: Vec<_> =
            names.chain(is_local.then_some(&self.me)).filter_map(|name| self.nodes.get(name)).collect();
        let is_vip = self.vips.contains(&address);
        let is_same_machine = |other: IpAddr| {
            other == address
                || is_vip
                || (is_local && (other.is_loopback() || self.local.contains(&other)))
                || nodes.iter().any(|node| node.addresses.contains(&other))
        };
        let mut api_ports =
            self.api_servers.iter().filter(|it| is_same_machine(it.ip())).map(SocketAddr::port);
        let is_port = |number| (number, Protocol::Tcp) == port;

        let is_ours = is_local || is_vip || !nodes.is_empty() || api_ports.clone().next().is_some();
        if let Some(component) = self.reserved_ports.get(&port).filter(|_| is_ours) {
            Some(component)
        } else if api_ports.any(is_port) {
            Some(API_SERVER)
        } else {
            nodes.iter().filter_map(|node| node.kubelet_port).any(is_port).then_some(KUBELET)
        }
    }

    fn is_in_a_pod_cidr(&self, address: IpAddr) -> bool {
        std::iter::successors(Some(IpNet::from(address)), IpNet::supernet)
            .any(|range| self.pod_cidrs.contains(&range))
    }

    /// The topics that have changed since the last call.
    pub fn take_stale(&mut self) -> HashSet<RangeInclusive<Topic>> {
        std::mem::take(&mut self.stale)
    }

    pub fn node_names(&self) -> impl Iterator<Item = &Name> {
        self.nodes.keys()
    }

    pub fn set_node(&mut self, name: Name, node: Option<&Node>) {
        let facts = node.map(|node| NodeFacts {
            addresses: node.addresses().collect(),
            pod_cidrs: node.pod_cidrs.iter().map(IpNet::trunc).collect(),
            kubelet_port: node.kubelet_port,
        });
        if self.nodes.get(&name) == facts.as_ref() {
            return;
        }
        if let Some(old) = self.nodes.remove(&name) {
            for address in &old.addresses {
                let mut names = self.nodes_by_address.remove(address).unwrap_or_default();
                names.remove(&name);
                self.nodes_by_address.extend((!names.is_empty()).then_some((*address, names)));
            }
            self.count_node(&name, &old, -1);
        }
        if let Some(new) = facts {
            for address in &new.addresses {
                self.nodes_by_address.entry(*address).or_default().insert(name.clone());
            }
            self.count_node(&name, &new, 1);
            self.nodes.insert(name, new);
        }
    }

    fn count_node(&mut self, name: &Name, node: &NodeFacts, step: isize) {
        node.addresses.iter().for_each(|address| self.mark_changed(Topic::Address(*address)));
        for range in &node.pod_cidrs {
            self.pod_cidrs.count(*range, step);
            self.stale.insert(Topic::Address(range.network())..=Topic::Address(range.broadcast()));
        }
        if *name == self.me {
            node.kubelet_port.into_iter().for_each(|port| self.mark_changed(Topic::Port(port)));
            self.mark_api_ports_changed();
        }
    }

    pub fn replace_service(&mut self, old: Option<&Service>, new: Option<&Service>) {
        for (service, step) in old.map(|old| (old, -1)).into_iter().chain(new.map(|new| (new, 1))) {
            for address in &service.cluster_ips {
                self.cluster_ips.count(*address, step);
                self.mark_changed(Topic::Address(*address));
            }
            for port in node_ports(service) {
                self.node_ports.count(port, step);
                self.mark_changed(Topic::Port(port.0));
            }
        }
    }

    pub fn local_addresses(&self) -> &BTreeSet<IpAddr> {
        &self.local
    }

    pub fn set_local_addresses(&mut self, local: BTreeSet<IpAddr>) {
        let old = std::mem::replace(&mut self.local, local);
        let changed = &old ^ &self.local;
        if self.api_servers.iter().any(|server| changed.contains(&server.ip())) {
            self.mark_api_ports_changed();
        }
        changed.into_iter().for_each(|address| self.mark_changed(Topic::Address(address)));
    }

    pub fn add_api_server(&mut self, server: SocketAddr) {
        if self.api_servers.insert(server) {
            self.mark_changed(Topic::Address(server.ip()));
            self.mark_changed(Topic::Port(server.port()));
        }
    }

    pub fn add_vip(&mut self, address: IpAddr) {
        if self.vips.insert(address) {
            self.mark_changed(Topic::Address(address));
        }
    }

    fn mark_api_ports_changed(&mut self) {
        let ports = self.api_servers.iter().map(|server| Topic::Port(server.port()));
        self.stale.extend(ports.map(|port| port..=port));
    }

    fn mark_changed(&mut self, topic: Topic) {
        self.stale.insert(topic..=topic);
    }
}

/// The ports that the API server has allocated to a Service on every node.
fn node_ports(service: &Service) -> impl Iterator<Item = (u16, Protocol)> {
    let served = service.ports.iter().filter_map(|port| Some((port.node_port?, port.protocol)));
    served.chain(service.health_check_port.map(|port| (port, Protocol::Tcp)))
}

/// Counts references, since two objects can list the same value while one replaces the other.
struct Multiset<T>(HashMap<T, isize>);

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Eq + Hash> Multiset<T> {
    fn count(&mut self, item: T, step: isize) {
        let count = self.0.remove(&item).unwrap_or(0) + step;
        self.0.extend((count > 0).then_some((item, count)));
    }

    fn contains(&self, item: &T) -> bool {
        self.0.contains_key(item)
    }
}
