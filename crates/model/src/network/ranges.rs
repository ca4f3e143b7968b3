//! What one address range is to this node, and the route that it needs.
//!
//! Each range is decided by itself, so that a change to a Node costs work for that Node's ranges alone.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::facts::Facts;
use super::overlap;
use super::peer::{Path, Peer};
use super::protected::Protected;
use crate::host::{HOST_DEVICE, Host, NextHop, Route, VXLAN_DEVICE, WIREGUARD_DEVICE};
use crate::net::{self, gateway_ip};
use crate::objects::{Name, Node};
use crate::report::Problem;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub kind: RangeKind,
    pub source_nat: SourceNat,
}

/// A peer's ranges name it by its underlay address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RangeKind {
    Outside,
    Host,
    LocalPods,
    Peer(IpAddr),
    PeerPods(IpAddr, Path),
    /// Pods' addresses that nothing can be encrypted for, and so nothing is sent to.
    Keyless,
    /// With encryption on, what no Service translates is not sent on.
    Services,
}

/// What becomes of a pod's address on its way to a range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceNat {
    IfEnabled,
    Never,
    /// A node that encrypts refuses a pod's address in the clear.
    Always,
}

/// A route, before the tunnels' devices exist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlannedRoute {
    Unreachable,
    /// To `lace_host`, where a packet ends.
    Nowhere,
    Vxlan,
    WireGuard,
    /// To a peer's pods. `may_fall_back` keeps packets small enough for the tunnel.
    Native {
        next_hop: NextHop,
        may_fall_back: bool,
    },
    /// To a host that a pod CIDR covers.
    Underlay {
        next_hop: NextHop,
        source: Option<IpAddr>,
    },
}

/// The indices of the devices that lead to other nodes' pods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tunnels {
    pub vxlan: Option<u32>,
    pub wireguard: Option<u32>,
    /// `lace_host`, which leads to none.
    pub dead_end: Option<u32>,
}

impl Tunnels {
    pub fn of(host: &Host) -> Self {
        let index_of = |name| host.device(name).map(|device| device.index);
        Self {
            vxlan: index_of(VXLAN_DEVICE),
            wireguard: index_of(WIREGUARD_DEVICE),
            dead_end: index_of(HOST_DEVICE),
        }
    }

    /// The kernel takes no route through the others.
    pub fn that_are_up(self, host: &Host) -> Self {
        let is_up = |index: &u32| host.devices.get(index).is_some_and(|device| device.up);
        Self {
            vxlan: self.vxlan.filter(is_up),
            wireguard: self.wireguard.filter(is_up),
            dead_end: self.dead_end.filter(is_up),
        }
    }
}

impl PlannedRoute {
    /// `None` if its device is missing.
    pub fn resolve(
        self,
        to: IpNet,
        gateway_ip: Option<IpAddr>,
        tunnels: Tunnels,
        pod_mtu: u32,
    ) -> Option<Route> {
        Some(match self {
            Self::Unreachable => Route::own(to, None, None),
            Self::Nowhere => Route::own(to, Some(NextHop::on_link(tunnels.dead_end?)), None),
            Self::Vxlan => Route::own(to, Some(NextHop::on_link(tunnels.vxlan?)), gateway_ip),
            Self::WireGuard => Route::own(to, Some(NextHop::on_link(tunnels.wireguard?)), gateway_ip),
            Self::Native { next_hop, may_fall_back } => {
                Route { mtu: may_fall_back.then_some(pod_mtu), ..Route::own(to, Some(next_hop), gateway_ip) }
            }
            Self::Underlay { next_hop, source } => Route::own(to, Some(next_hop), source),
        })
    }
}

/// The ranges that belong to no peer.
#[derive(Default, PartialEq)]
pub(super) struct Background {
    protected: Protected,
    /// From the settings, and what encryption protects.
    configured: BTreeMap<IpNet, RangeKind>,
    /// The host's addresses, subnets and gateways.
    underlay: BTreeMap<IpNet, RangeKind>,
}

impl Background {
    pub fn new(facts: &Facts) -> Self {
        let (protected, host) = (Protected::new(facts), facts.host);
        let subnets: Vec<_> = host.addresses().map(|(_, own)| own.net.trunc()).collect();
        let is_off_link = |range: &&IpNet| !subnets.iter().any(|subnet| subnet.contains(*range));

        // A native range inside a protected one would win the longest match.
        let native = facts.settings.native_ranges().filter(|range| !protected.covers(range));
        let configured = (native.map(|range| (range, RangeKind::Outside)))
            .chain(protected.pod_ranges.iter().filter(is_off_link).map(|range| (*range, RangeKind::Keyless)))
            .chain(
                protected
                    .service_ranges
                    .iter()
                    .filter(is_off_link)
                    .map(|range| (*range, RangeKind::Services)),
            )
            .chain(protected.exempt.iter().map(|range| (*range, RangeKind::Outside)))
            .collect();
        let outside = host.gateways().map(IpNet::from).chain(subnets.iter().copied());
        let underlay = (outside.map(|range| (range, RangeKind::Outside)))
            .chain(host.addresses().map(|(_, own)| (own.net.addr().into(), RangeKind::Host)))
            .chain(host.locally_routed().map(|address| (address.into(), RangeKind::Host)))
            .collect();
        Self { protected, configured, underlay }
    }

    pub fn configured(&self) -> impl Iterator<Item = IpNet> {
        self.configured.keys().copied()
    }

    pub fn underlay(&self) -> impl Iterator<Item = IpNet> {
        self.underlay.keys().copied()
    }
}

#[derive(Default)]
pub(super) struct Entry {
    pub range: Option<Range>,
    pub route: Option<PlannedRoute>,
    pub problem: Option<Problem>,
}

pub(super) struct RangePlanner<'a> {
    pub facts: &'a Facts<'a>,
    pub background: &'a Background,
    pub peers: &'a BTreeMap<Name, Peer>,
    /// The pod CIDRs that are routed, this node's too. None overlaps another.
    pub owners: &'a BTreeMap<IpNet, Name>,
    pub was_routed: &'a dyn Fn(&IpNet) -> bool,
}

impl RangePlanner<'_> {
    /// Nodes, gateways and connected subnets win over any pod CIDR that covers them.
    pub fn entry(&self, range: IpNet) -> Entry {
        let (mut kind, mut route) =
            self.overlay(range).map_or((None, None), |(kind, route)| (Some(kind), route));
        let mut problem = None;
        if let Some(of_underlay) = self.underlay(range) {
            let covering = self.owner_around(range).filter(|(cidr, _)| *cidr != range);
            if let Some((cidr, owner)) = covering {
                // The kernel has its own routes to the host and to its subnets.
                if of_underlay != RangeKind::Host && is_one_address(range) {
                    let usual = self.facts.host.route_to(range.addr());
                    route = usual
                        .map(|(usual, next_hop)| PlannedRoute::Underlay { next_hop, source: usual.source });
                }
                let conflict = format!("covers {range}, which the nodes' network uses");
                problem = (owner != self.facts.me).then(|| overlap::with_network(owner, &cidr, &conflict));
            }
            let is_dropped =
                || matches!(self.overlay_at(range.addr()), Some(RangeKind::Keyless | RangeKind::Services));
            if covering.is_some() || of_underlay != RangeKind::Outside || is_dropped() {
                kind = Some(of_underlay);
            }
        }
        Entry {
            range: kind.map(|kind| Range { kind, source_nat: self.source_nat(range, kind) }),
            route,
            problem,
        }
    }

    pub fn is_a_peers_gateway(&self, address: IpAddr) -> bool {
        let owner = self.owner_around(address.into());
        owner.is_some_and(|(cidr, owner)| owner != self.facts.me && gateway_ip(&cidr) == address)
    }

    fn overlay(&self, range: IpNet) -> Option<(RangeKind, Option<PlannedRoute>)> {
        match self.owners.get(&range).map(|owner| self.peers.get(owner)) {
            // Or a packet for a free address would go back out by the default route.
            Some(None) => Some((RangeKind::LocalPods, Some(PlannedRoute::Unreachable))),
            Some(Some(peer)) => Some(self.pods_of(peer, range)),
            None if self.is_of_deleted_node(range) => {
                Some((RangeKind::Keyless, Some(PlannedRoute::WireGuard)))
            }
            None => self.background.configured.get(&range).map(|kind| (*kind, None)),
        }
    }

    /// By the longest match.
    fn overlay_at(&self, address: IpAddr) -> Option<RangeKind> {
        net::supernets(address.into()).find_map(|range| self.overlay(range)).map(|(kind, _)| kind)
    }

    fn pods_of(&self, peer: &Peer, cidr: IpNet) -> (RangeKind, Option<PlannedRoute>) {
        let (settings, hop) = (self.facts.settings, peer.native_hop(cidr.addr()));
        let route = match peer.path {
            // Routed all the same, so that sockets choose the source that will work once the peer has a key.
            Path::None => return (RangeKind::Keyless, Some(PlannedRoute::WireGuard)),
            Path::WireGuard => Some(PlannedRoute::WireGuard),
            Path::Tunnel => Some(PlannedRoute::Vxlan),
            Path::Native | Path::NativeOrTunnel => hop
                .filter(|hop| settings.paths_vary() || (settings.auto_direct_node_routes && hop.is_direct()))
                .map(|hop| PlannedRoute::Native {
                    next_hop: hop.next_hop,
                    may_fall_back: settings.paths_vary(),
                }),
        };
        (RangeKind::PeerPods(peer.underlay, peer.path), route)
    }

    /// Connections to a deleted Node's pods would go on in the clear, by the default route. Our own route
    /// remembers its CIDR, also across restarts, until something else has addresses there.
    fn is_of_deleted_node(&self, range: IpNet) -> bool {
        let nodes = self.facts.nodes;
        self.facts.settings.encryption.enabled
            && !is_one_address(range)
            && (self.was_routed)(&range)
            && !self.background.protected.covers(&range)
            && nodes.pod_cidrs_overlapping(&range).next().is_none()
            && nodes.addresses_inside(range).next().is_none()
            && !self.background.underlay().any(|own| net::overlap(&own, &range))
    }

    /// Of several claims to an address, ours wins, then a peer's underlay, then a peer's other addresses.
    fn underlay(&self, range: IpNet) -> Option<RangeKind> {
        let (local, address) = (self.facts.local, range.addr());
        let of_host = self.background.underlay.get(&range).copied();
        if of_host == Some(RangeKind::Host) || !is_one_address(range) {
            return of_host;
        }
        let owners = self.others_at(range).map(|node| local.underlay_of(node).unwrap_or(address));
        let of_peer = owners.max_by_key(|owner| *owner == address).map(RangeKind::Peer);
        // Unless it is reached by its ClusterIP.
        let is_api_server =
            local.api_server == Some(address) && self.overlay_at(address) == Some(RangeKind::Keyless);
        of_peer.or(of_host).or(is_api_server.then_some(RangeKind::Outside))
    }

    fn source_nat(&self, range: IpNet, kind: RangeKind) -> SourceNat {
        if matches!(kind, RangeKind::Peer(_))
            && self.others_at(range).any(|node| self.facts.encrypts_with(node))
        {
            SourceNat::Always
        } else if self.facts.settings.native_ranges().any(|native| native.contains(&range)) {
            SourceNat::Never
        } else {
            SourceNat::IfEnabled
        }
    }

    fn others_at(&self, range: IpNet) -> impl Iterator<Item = &Node> {
        let names = self.facts.nodes.addresses_inside(range).map(|(_, name)| name);
        names
            .filter(|name| *name != self.facts.me)
            .filter_map(|name| self.facts.nodes.get(name))
            .map(|node| &**node)
    }

    fn owner_around(&self, range: IpNet) -> Option<(IpNet, &Name)> {
        let (cidr, owner) = self.owners.range(..=range).next_back()?;
        cidr.contains(&range).then_some((*cidr, owner))
    }
}

fn is_one_address(range: IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}
