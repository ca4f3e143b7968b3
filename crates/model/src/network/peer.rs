//! Another node, and how its pods are reached.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::facts::Facts;
use super::{mtu, overlap};
use crate::host::NextHop;
use crate::key::PublicKey;
use crate::net::{self, Family};
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::RoutingMode;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub underlay: IpAddr,
    /// Those that this node routes. None overlaps another peer's.
    pub pod_cidrs: Vec<IpNet>,
    pub path: Path,
    /// One for each family in which the host has a route to the peer.
    pub native_hops: Vec<NativeHop>,
    /// The largest packet of a pod's that fits on the route there.
    pub mtu: u32,
    pub key: Option<PublicKey>,
    pub wireguard_port: u16,
}

/// Takes a packet for a peer's pods the way that one for the peer itself would go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NativeHop {
    /// The peer's own.
    pub address: IpAddr,
    /// Its gateway is the peer itself on a shared link, else a router.
    pub next_hop: NextHop,
}

impl NativeHop {
    pub fn is_direct(&self) -> bool {
        self.next_hop.gateway == Some(self.address)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Tunnel,
    Native,
    /// Native, but for the connections that either node has sent through the tunnel.
    NativeOrTunnel,
    WireGuard,
    /// One of the two nodes has encryption on, and the peer has no key that can be used.
    None,
}

impl Path {
    pub fn is_encrypted(self) -> bool {
        matches!(self, Self::WireGuard | Self::None)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tunnel => "tunnel",
            Self::Native | Self::NativeOrTunnel => "native",
            Self::WireGuard => "wireguard",
            Self::None => "none",
        })
    }
}

impl Peer {
    pub fn native_hop(&self, like: IpAddr) -> Option<&NativeHop> {
        self.native_hops.iter().find(|hop| Family::of(like).has(hop.address))
    }

    pub fn has_native_hops(&self) -> bool {
        self.pod_cidrs.iter().all(|cidr| self.native_hop(cidr.addr()).is_some())
    }
}

/// Plans one peer, and collects what is wrong with it.
pub(super) struct PeerPlanner<'a> {
    pub facts: &'a Facts<'a>,
    /// The host's own subnets, each with its device's name.
    pub subnets: &'a [(IpNet, &'a str)],
    pub name: &'a Name,
    pub node: &'a Node,
    pub problems: Vec<Problem>,
}

impl PeerPlanner<'_> {
    /// `proven` is the path that probes have shown to work besides the tunnel.
    pub fn plan(&mut self, proven: Option<Path>, was_routed: impl Fn(&IpNet) -> bool) -> Option<Peer> {
        let Self { facts, name, node, .. } = *self;
        // A CIDR counts once the control plane has assigned it and the peer's agent has claimed it.
        let mut pod_cidrs: Vec<_> =
            node.pod_cidrs.iter().filter(|cidr| node.claim.pod_cidrs.contains(cidr)).copied().collect();
        pod_cidrs.retain(|cidr| self.owns(cidr) && facts.local.gateway_ip(cidr.addr()).is_some());
        pod_cidrs.retain(|cidr| self.is_outside_our_subnets(cidr) || was_routed(cidr));
        if pod_cidrs.is_empty() {
            return None;
        }
        let Some(underlay) = facts.local.underlay_of(node) else {
            self.problems.push(Problem::new(
                Reason::NoCommonFamily,
                format!("node {name} has no address in a family that this node has"),
                "give both nodes an address of the same family, and pass it to their kubelets as --node-ip",
            ));
            return None;
        };
        let native_hop = |address: &IpAddr| {
            let (_, hop) = facts.host.route_to(*address)?;
            Some(NativeHop {
                address: *address,
                next_hop: NextHop { gateway: hop.gateway.or(Some(*address)), ..hop },
            })
        };
        let path = self.path();
        let mut peer = Peer {
            underlay,
            pod_cidrs,
            path,
            native_hops: node.claim.underlay.iter().filter_map(native_hop).collect(),
            mtu: mtu::towards(facts, underlay, path.is_encrypted()),
            key: node.claim.key,
            wireguard_port: node.claim.wireguard_port.unwrap_or(facts.settings.encryption.port),
        };
        match path {
            // Nothing else may depend on this, the MTU included, or connections would not survive the move.
            Path::Tunnel if facts.settings.paths_vary() && peer.has_native_hops() => {
                peer.path = proven.unwrap_or(path);
            }
            Path::Native if facts.settings.auto_direct_node_routes => self.require_shared_link(&peer),
            _ => {}
        }
        Some(peer)
    }

    fn path(&self) -> Path {
        // WireGuard knows a peer by its key alone, so it could not tell two holders apart.
        let has_own_key =
            self.node.claim.key.is_some_and(|key| self.facts.nodes.holders_of(key).nth(1).is_none());
        match (self.facts.encrypts_with(self.node), self.facts.settings.routing_mode) {
            (true, _) if has_own_key => Path::WireGuard,
            (true, _) => Path::None,
            (false, RoutingMode::Auto | RoutingMode::Tunnel) => Path::Tunnel,
            (false, RoutingMode::Native) => Path::Native,
        }
    }

    fn owns(&mut self, cidr: &IpNet) -> bool {
        // This node keeps what its pods are using. Whichever of the two came second reports that itself.
        if self.facts.local.pod_cidrs.iter().any(|own| net::overlap(own, cidr)) {
            return false;
        }
        let first = self.facts.nodes.first_owner(self.name, cidr);
        self.problems.extend(first.map(|first| overlap::with_node(self.name, cidr, first)));
        first.is_none()
    }

    /// The peer cannot see this node's other networks, so it may have accepted a CIDR inside one.
    fn is_outside_our_subnets(&mut self, cidr: &IpNet) -> bool {
        let Some((subnet, device)) = self.subnets.iter().find(|(subnet, _)| subnet.contains(cidr)) else {
            return true;
        };
        self.problems.push(overlap::with_network(self.name, cidr, &format!("overlaps {subnet} on {device}")));
        false
    }

    fn require_shared_link(&mut self, peer: &Peer) {
        for cidr in peer
            .pod_cidrs
            .iter()
            .filter(|cidr| !peer.native_hop(cidr.addr()).is_some_and(NativeHop::is_direct))
        {
            let (name, family) = (self.name, Family::of(cidr.addr()));
            self.problems.push(Problem::new(
                Reason::PeerNotOnLink,
                format!("node {name} has no {family} address on this node's link, so {cidr} cannot be routed to it directly"),
                "use routingMode: tunnel, or turn autoDirectNodeRoutes off and let the network route the pod CIDRs",
            ));
        }
    }
}
