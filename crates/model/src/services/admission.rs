//! Which addresses and ports a Service or a pod may claim.
//!
//! Users write `externalIPs`, `hostIP`, `hostPort` and `nodePort` as they like, and the API server does not
//! compare a LoadBalancer's status with anything. None of these may take what is someone else's (CVE-2020-8554).

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::frontends::{FrontendKey, Rank};
use super::objection::Objection;
use crate::net::{Protocol, Span, is_routable};
use crate::objects::{Name, Node, Service};
use crate::settings::Settings;

const API_SERVER: &str = "the API server";
const KUBELET: &str = "the kubelet";

/// TCP ports that are reserved on every node, whatever the cluster says about itself.
const WELL_KNOWN_PORTS: [(&[u16], &str); 5] = [
    // Then the local balancers of k3s and Talos, and RKE2's supervisor.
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

/// What a verdict depends on. Claims are indexed by these, so a change is followed only by those it concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Topic {
    Address(IpAddr),
    Port(u16),
}

impl Topic {
    pub fn of(key: FrontendKey, rank: Rank) -> impl Iterator<Item = Self> {
        let topics = key.port.map(|(port, _)| [Self::Address(key.address), Self::Port(port)]);
        topics.filter(|_| rank != Rank::ClusterIp).into_iter().flatten()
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
    pools: Vec<Span>,
    reserved_ports: HashMap<(u16, Protocol), &'static str>,

    /// On this node's devices now.
    local: BTreeSet<IpAddr>,
    nodes: HashMap<Name, NodeFacts>,
    nodes_by_address: HashMap<IpAddr, BTreeSet<Name>>,
    pod_cidrs: Multiset<IpNet>,
    cluster_ips: Multiset<IpAddr>,
    node_ports: Multiset<(u16, Protocol)>,
    /// These two never shrink: an API server that shuts down unlists itself, and needs its port to come back.
    api_servers: BTreeSet<SocketAddr>,
    vips: BTreeSet<IpAddr>,

    stale: HashSet<RangeInclusive<Topic>>,
}

impl Admission {
    pub fn new(me: Name, settings: &Settings) -> Self {
        let well_known = WELL_KNOWN_PORTS
            .into_iter()
            .flat_map(|(ports, holder)| ports.iter().map(move |port| ((*port, Protocol::Tcp), holder)));
        let own = [
            (settings.tunnel_port, Protocol::Udp),
            (settings.encryption.port, Protocol::Udp),
            (settings.health_port, Protocol::Tcp),
            (settings.hubble.port, Protocol::Tcp),
            (settings.hubble.metrics.port, Protocol::Tcp),
        ];
        let mut admission = Self {
            me,
            allowed: settings.external_ips.allowed_cidrs.clone(),
            pools: settings.load_balancer.pools.clone(),
            reserved_ports: well_known.chain(own.map(|port| (port, "Bootlace"))).collect(),
            vips: settings.vip.address.into_iter().collect(),
            ..Self::default()
        };
        settings.ipam.pool.iter().for_each(|pool| admission.pod_cidrs.count(pool.trunc(), 1));
        admission
    }

    /// `service` is the one that claims, if it is no pod.
    pub fn judge(&self, key: FrontendKey, rank: Rank, service: Option<&Service>) -> Result<(), Objection> {
        let (address, Some(port)) = (key.address, key.port) else { return Ok(()) };
        let is_local = match rank {
            Rank::ClusterIp => return Ok(()),
            Rank::NodePort => true,
            Rank::HostPort if address.is_unspecified() || address.is_loopback() => true,
            Rank::HostPort if !self.local.contains(&address) => return Err(Objection::ForeignHostIp),
            Rank::LoadBalancer | Rank::ExternalIp if !is_routable(address) || METADATA.contains(&address) => {
                return Err(Objection::SpecialAddress);
            }
            _ => self.local.contains(&address),
        };
        let is_a_nodes = is_local || self.nodes_by_address.contains_key(&address);

        if self.cluster_ips.contains(&address) {
            return Err(Objection::ClusterIp);
        }
        if !is_a_nodes && self.is_in_a_pod_cidr(address) {
            return Err(Objection::PodAddress);
        }
        if let Some(holder) = self.holder_of(address, port, is_local) {
            return Err(Objection::ReservedPort(holder));
        }
        let is_own_node_port = || service.is_some_and(|service| node_ports(service).any(|own| own == port));
        if is_a_nodes && rank != Rank::NodePort && self.node_ports.contains(&port) && !is_own_node_port() {
            return Err(Objection::NodePort);
        }
        if rank == Rank::ExternalIp { self.judge_external_ip(address, is_a_nodes) } else { Ok(()) }
    }

    /// Pods and nodes may be redirected only from addresses that are the cluster's. A packet from the network
    /// was routed here on purpose, so it is served unless `allowedCIDRs` lists other addresses.
    fn judge_external_ip(&self, address: IpAddr, is_a_nodes: bool) -> Result<(), Objection> {
        let is_listed = self.allowed.iter().any(|range| range.contains(&address));
        let inside = is_listed || is_a_nodes || self.pools.iter().any(|pool| pool.contains(address));
        let outside = is_listed || self.allowed.is_empty();
        match (inside, outside) {
            (true, true) => Ok(()),
            (true, false) => Err(Objection::NotAllowedOutside),
            (false, true) => Err(Objection::NotAllowedInside),
            (false, false) => Err(Objection::NotAllowed),
        }
    }

    /// For whom a port is reserved. One that the cluster has told us of is reserved only where it is used: an
    /// API server on 443 must not keep an ingress controller from that port on the workers.
    fn holder_of(&self, address: IpAddr, port: (u16, Protocol), is_local: bool) -> Option<&'static str> {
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
        if let Some(holder) = self.reserved_ports.get(&port).filter(|_| is_ours) {
            Some(holder)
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

    /// The topics on which verdicts may have changed since the last call.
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
        node.addresses.iter().for_each(|address| self.touch(Topic::Address(*address)));
        for range in &node.pod_cidrs {
            self.pod_cidrs.count(*range, step);
            self.stale.insert(Topic::Address(range.network())..=Topic::Address(range.broadcast()));
        }
        if *name == self.me {
            node.kubelet_port.into_iter().for_each(|port| self.touch(Topic::Port(port)));
            self.touch_api_ports();
        }
    }

    pub fn replace_service(&mut self, old: Option<&Service>, new: Option<&Service>) {
        for (service, step) in old.map(|old| (old, -1)).into_iter().chain(new.map(|new| (new, 1))) {
            for address in &service.cluster_ips {
                self.cluster_ips.count(*address, step);
                self.touch(Topic::Address(*address));
            }
            for port in node_ports(service) {
                self.node_ports.count(port, step);
                self.touch(Topic::Port(port.0));
            }
        }
    }

    pub fn set_local_addresses(&mut self, local: BTreeSet<IpAddr>) {
        let old = std::mem::replace(&mut self.local, local);
        let changed = &old ^ &self.local;
        if self.api_servers.iter().any(|server| changed.contains(&server.ip())) {
            self.touch_api_ports();
        }
        changed.into_iter().for_each(|address| self.touch(Topic::Address(address)));
    }

    pub fn add_api_server(&mut self, server: SocketAddr) {
        if self.api_servers.insert(server) {
            self.touch(Topic::Address(server.ip()));
            self.touch(Topic::Port(server.port()));
        }
    }

    pub fn add_vip(&mut self, address: IpAddr) {
        if self.vips.insert(address) {
            self.touch(Topic::Address(address));
        }
    }

    fn touch_api_ports(&mut self) {
        let ports = self.api_servers.iter().map(|server| Topic::Port(server.port()));
        self.stale.extend(ports.map(|port| port..=port));
    }

    fn touch(&mut self, topic: Topic) {
        self.stale.insert(topic..=topic);
    }
}

/// The ports that the API server has allocated to a Service on every node.
fn node_ports(service: &Service) -> impl Iterator<Item = (u16, Protocol)> {
    let served = service.ports.iter().filter_map(|port| Some((port.node_port?, port.protocol)));
    served.chain(service.health_check_port.map(|port| (port, Protocol::Tcp)))
}

/// Two objects can list the same thing, if only while one replaces the other.
struct Multiset<T>(HashMap<T, isize>);

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self(HashMap::new())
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
