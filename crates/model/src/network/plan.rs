//! The routes and address ranges that this node should have.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::barred::{self, Barred};
use super::host::{Host, Route, Via};
use super::key::PublicKey;
use super::mtu::pod_mtu;
use super::owners::Owners;
use super::safety::OVERLAP_FIX;
use crate::net::{Family, RangeSet};
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::{RoutingMode, Settings};

pub struct Facts<'a> {
    pub settings: &'a Settings,
    pub me: &'a Name,
    pub nodes: &'a BTreeMap<Name, Node>,
    pub host: &'a Host,
    /// This node's, as it publishes them.
    pub underlay: &'a [IpAddr],
    pub pod_cidrs: &'a [IpNet],
    /// What the cluster says of the ranges that its pod CIDRs come from.
    pub pod_ranges: &'a [IpNet],
    pub service_ranges: &'a [IpNet],
    pub api_server: Option<IpAddr>,
}

/// The indices of the devices that lead to other nodes' pods.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tunnels {
    pub vxlan: Option<u32>,
    pub wireguard: Option<u32>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub ranges: BTreeMap<IpNet, Range>,
    /// All but those through the tunnel, whose device may not exist yet.
    routes: BTreeSet<Route>,
    pub peers: Vec<Peer>,
    /// Each peer's gateway IPs, with the addresses by which policy admits its sockets.
    pub gateways: BTreeMap<IpAddr, Vec<IpAddr>>,
    /// See [`barred::departed`].
    departed: Vec<IpNet>,
    pub pod_mtu: u32,
    pub problems: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub kind: RangeKind,
    pub source_nat: SourceNat,
}

/// What becomes of a pod's address on its way to a range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceNat {
    IfEnabled,
    Never,
    /// A node that encrypts refuses a pod's address in the clear.
    Always,
}

/// A peer's ranges name it by its underlay address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RangeKind {
    Outside,
    Host,
    LocalBlock,
    Peer(IpAddr),
    PeerBlock(IpAddr, Path),
    /// Pods' addresses that nothing can be encrypted for, and so nothing is sent to.
    Keyless,
    /// With encryption on, what no Service translates is not sent on.
    Services,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub name: Name,
    pub underlay: IpAddr,
    pub pod_cidrs: Vec<IpNet>,
    pub key: Option<PublicKey>,
    pub wireguard_port: u16,
    pub path: Path,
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

/// The address of its block that a node keeps for itself: the first.
pub fn gateway_ip(block: &IpNet) -> IpAddr {
    match block.network() {
        IpAddr::V4(network) => Ipv4Addr::from_bits(network.to_bits() | 1).into(),
        IpAddr::V6(network) => Ipv6Addr::from_bits(network.to_bits() | 1).into(),
    }
}

/// The gateway IP of the block that is in the family of `like`.
pub fn gateway_ip_for(pod_cidrs: &[IpNet], like: IpAddr) -> Option<IpAddr> {
    pod_cidrs.iter().find(|block| Family::of(like).has(block.addr())).map(gateway_ip)
}

impl Facts<'_> {
    /// This node's gateway IP in the family of `like`.
    pub fn router(&self, like: IpAddr) -> Option<IpAddr> {
        gateway_ip_for(self.pod_cidrs, like)
    }

    /// A peer's own address in the family of `like`, and the next hop that takes a packet for its pods the
    /// same way: the peer itself on a shared link, else the gateway.
    pub fn native_way(&self, peer: &Name, like: IpAddr) -> Option<(IpAddr, Via)> {
        let address =
            *self.nodes.get(peer)?.claim.underlay.iter().find(|address| Family::of(like).has(**address))?;
        let (_, via) = self.host.route_to(address)?;
        Some((address, Via { gateway: via.gateway.or(Some(address)), ..via }))
    }

    fn others(&self) -> impl Iterator<Item = (&Name, &Node)> {
        self.nodes.iter().filter(|(name, _)| *name != self.me)
    }

    /// Either node's wish is enough, so that the two stay in touch while encryption is turned on or off.
    fn encrypts_with(&self, peer: &Node) -> bool {
        self.settings.encryption.enabled || peer.claim.refuses_cleartext()
    }

    /// The peer's address in the first family that we have too.
    fn way_to(&self, node: &Node) -> Option<IpAddr> {
        self.underlay
            .iter()
            .find_map(|own| node.claim.underlay.iter().copied().find(|its| Family::of(*own).has(*its)))
    }
}

impl Plan {
    pub fn new(facts: &Facts) -> Self {
        let mut plan = Self::default();
        for range in facts.settings.native_ranges() {
            plan.add_range(facts, range, RangeKind::Outside);
        }
        let mut owners = Owners::new(facts.me, facts.pod_cidrs, facts.nodes);
        plan.problems.append(&mut owners.conflicts);
        if facts.settings.encryption.enabled {
            plan.bar_all_pod_ranges(facts);
        }
        let already_routed = facts.host.own_routes.iter().map(|route| route.destination).collect();
        let mut holders = HashMap::<_, usize>::new();
        for key in facts.nodes.values().filter_map(|node| node.claim.key) {
            *holders.entry(key).or_default() += 1;
        }
        for (name, node) in facts.others() {
            // WireGuard knows a peer by its key alone, so it could not tell two holders apart.
            let has_own_key = node.claim.key.is_some_and(|key| holders[&key] == 1);
            let path = match (facts.encrypts_with(node), facts.settings.routing_mode) {
                (true, _) if has_own_key => Path::WireGuard,
                (true, _) => Path::None,
                (false, RoutingMode::Auto | RoutingMode::Tunnel) => Path::Tunnel,
                (false, RoutingMode::Native) => Path::Native,
            };
            let pod_cidrs = node.claim.pod_cidrs.iter().filter(|block| owners.owns(name, block));
            plan.add_peer(facts, (name, node), pod_cidrs.copied().collect(), path, &already_routed);
        }
        for block in facts.pod_cidrs {
            plan.add_range(facts, *block, RangeKind::LocalBlock);
            // Or a packet for a free address would go back out by the default route.
            plan.routes.insert(Route::new(*block, None, None));
        }
        plan.protect_the_underlay(facts);
        plan.hide_pods_from_encrypting_peers(facts);
        plan.pod_mtu = pod_mtu(facts, &plan.peers);
        plan
    }

    /// A peer without a key is routed to WireGuard too, so that sockets choose the source that will work once it
    /// has one.
    pub fn routes(&self, facts: &Facts, tunnels: Tunnels) -> impl Iterator<Item = Route> {
        let device_for = move |path| match path {
            Path::Tunnel => tunnels.vxlan,
            Path::WireGuard | Path::None => tunnels.wireguard,
            Path::Native | Path::NativeOrTunnel => None,
        };
        let of_peers =
            self.peers.iter().flat_map(|peer| peer.pod_cidrs.iter().map(|block| (block, peer.path)));
        let pod_cidrs = of_peers.chain(self.departed.iter().map(|block| (block, Path::None)));
        let tunnelled = pod_cidrs.filter_map(move |(block, path)| {
            let via = Via { device: device_for(path)?, gateway: None };
            Some(Route::new(*block, Some(via), facts.router(block.addr())))
        });
        self.routes.iter().copied().chain(tunnelled)
    }

    pub fn uses_wireguard(&self, settings: &Settings) -> bool {
        settings.encryption.enabled || self.peers.iter().any(|peer| peer.path.is_encrypted())
    }

    /// Takes the peers that have a `proven` path off the tunnel. Nothing else may depend on the path, the MTU
    /// included, or connections would not survive the move.
    pub fn promote(&mut self, facts: &Facts, proven: impl Fn(&Name) -> Option<Path>) {
        for peer in &mut self.peers {
            let Some(path) = proven(&peer.name) else { continue };
            peer.path = path;
            for block in &peer.pod_cidrs {
                let route = |(_, via)| Route::new(*block, Some(via), facts.router(block.addr()));
                let native = facts.native_way(&peer.name, block.addr()).map(route);
                self.routes.extend(native.map(|route| Route { mtu: Some(self.pod_mtu), ..route }));
                let kind = RangeKind::PeerBlock(peer.underlay, path);
                self.ranges.entry(*block).and_modify(|range| range.kind = kind);
            }
        }
    }

    /// By the longest match, as the datapath sees it.
    pub fn kind_of(&self, address: IpAddr) -> RangeKind {
        let mut enclosing = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
        enclosing.find_map(|range| self.ranges.get(&range)).map_or(RangeKind::Outside, |range| range.kind)
    }

    fn add_range(&mut self, facts: &Facts, range: IpNet, kind: RangeKind) {
        let is_routed = facts.settings.native_ranges().any(|native| native.contains(&range));
        let source_nat = if is_routed { SourceNat::Never } else { SourceNat::IfEnabled };
        self.ranges.insert(range, Range { kind, source_nat });
    }

    /// A block is opened again once its node has claimed it and shown a key.
    fn bar_all_pod_ranges(&mut self, facts: &Facts) {
        let Barred { pod_ranges, service_ranges, spared } = Barred::new(facts);
        let barred: RangeSet = pod_ranges.iter().chain(&service_ranges).copied().collect();
        // A narrower range would win the longest match.
        self.ranges.retain(|native, _| !barred.covers(native));
        let is_own_subnet =
            |range: &IpNet| facts.host.addresses().any(|(_, own)| own.net.trunc().contains(range));
        let keyless = pod_ranges.iter().map(|range| (range, RangeKind::Keyless));
        for (range, kind) in keyless.chain(service_ranges.iter().map(|range| (range, RangeKind::Services))) {
            if !is_own_subnet(range) {
                self.add_range(facts, *range, kind);
            }
        }
        spared.into_iter().for_each(|range| self.add_range(facts, range, RangeKind::Outside));

        self.departed = barred::departed(facts, |block| barred.covers(block));
        for block in self.departed.clone() {
            self.add_range(facts, block, RangeKind::Keyless);
        }
    }

    fn add_peer(
        &mut self,
        facts: &Facts,
        (name, node): (&Name, &Node),
        mut pod_cidrs: Vec<IpNet>,
        path: Path,
        already_routed: &HashSet<IpNet>,
    ) {
        pod_cidrs.retain(|block| facts.router(block.addr()).is_some());
        pod_cidrs
            .retain(|block| self.spares_our_subnets(facts, name, block) || already_routed.contains(block));
        if pod_cidrs.is_empty() {
            return;
        }
        let Some(underlay) = facts.way_to(node) else {
            self.problems.push(Problem::new(
                Reason::NoCommonFamily,
                format!("node {name} has no address in a family that this node has"),
                "give both nodes an address of the same family, and pass it to their kubelets as --node-ip",
            ));
            return;
        };
        let kind = if path == Path::None { RangeKind::Keyless } else { RangeKind::PeerBlock(underlay, path) };
        for block in &pod_cidrs {
            self.add_range(facts, *block, kind);
            self.gateways.insert(gateway_ip(block), node.policy_addresses(Family::of(block.addr())));
            if path == Path::Native && facts.settings.auto_direct_node_routes {
                self.add_direct_route(facts, name, *block);
            }
        }
        let wireguard_port = node.claim.wireguard_port.unwrap_or(facts.settings.encryption.port);
        self.peers.push(Peer {
            name: name.clone(),
            underlay,
            pod_cidrs,
            key: node.claim.key,
            wireguard_port,
            path,
        });
    }

    /// The peer cannot see this node's other networks, so it may have accepted a block inside one.
    fn spares_our_subnets(&mut self, facts: &Facts, name: &Name, block: &IpNet) -> bool {
        let swallowing = facts.host.addresses().find(|(_, own)| own.net.trunc().contains(block));
        if let Some((device, own)) = swallowing {
            let message =
                format!("pod block {block} of node {name} overlaps {} on {}", own.net.trunc(), device.name);
            self.problems.push(Problem::new(Reason::PodRangeConflict, message, OVERLAP_FIX));
        }
        swallowing.is_none()
    }

    fn add_direct_route(&mut self, facts: &Facts, name: &Name, block: IpNet) {
        let family = Family::of(block.addr());
        let way = facts.native_way(name, block.addr());
        let direct = way.filter(|(address, via)| via.gateway == Some(*address)).map(|(_, via)| via);
        if direct.is_some() {
            self.routes.insert(Route::new(block, direct, facts.router(block.addr())));
            return;
        }
        self.problems.push(Problem::new(
            Reason::PeerNotOnLink,
            format!("node {name} has no {family} address on this node's link, so {block} cannot be routed to it directly"),
            "use routingMode: tunnel, or turn autoDirectNodeRoutes off and let the network route the pod blocks",
        ));
    }

    /// Nodes, gateways and connected subnets win over any pod block that covers them.
    fn protect_the_underlay(&mut self, facts: &Facts) {
        let pod_cidrs: BTreeMap<IpNet, &Name> = (facts.pod_cidrs.iter().map(|block| (*block, facts.me)))
            .chain(self.peers.iter().flat_map(|peer| peer.pod_cidrs.iter().map(|block| (*block, &peer.name))))
            .collect();
        // Of two claims to an address the later stands: a node's underlay beats another's spare, and ours all.
        let mut claims: Vec<(IpNet, RangeKind)> = Vec::new();
        let owner = |node: &Node, address| RangeKind::Peer(facts.way_to(node).unwrap_or(address));
        // Unless it is reached by its ClusterIP.
        let api_server = facts.api_server.filter(|address| self.kind_of(*address) == RangeKind::Keyless);
        claims.extend(facts.host.gateways().chain(api_server).map(|host| (host.into(), RangeKind::Outside)));
        claims.extend(facts.host.addresses().map(|(_, own)| (own.net.trunc(), RangeKind::Outside)));
        claims.extend(
            facts.others().flat_map(|(_, node)| node.addresses().map(|ip| (ip.into(), owner(node, ip)))),
        );
        claims.extend(
            facts
                .others()
                .filter_map(|(_, node)| facts.way_to(node))
                .map(|ip| (ip.into(), RangeKind::Peer(ip))),
        );
        claims.extend(facts.host.addresses().map(|(_, own)| (own.net.addr().into(), RangeKind::Host)));

        let mut settled = Vec::new();
        for (range, kind) in BTreeMap::from_iter(claims) {
            let covering = pod_cidrs.range(..range).next_back().filter(|(block, _)| block.contains(&range));
            if let Some((block, name)) = covering {
                // The kernel has its own routes to the host and to its subnets.
                if kind != RangeKind::Host && range.prefix_len() == range.max_prefix_len() {
                    let way = facts.host.route_to(range.addr());
                    self.routes.extend(way.map(|(route, via)| Route::new(range, Some(via), route.source)));
                }
                if *name != facts.me {
                    let message = format!(
                        "pod block {block} of node {name} covers {range}, which the nodes' network uses"
                    );
                    self.problems.push(Problem::new(Reason::PodRangeConflict, message, OVERLAP_FIX));
                }
            }
            if covering.is_some()
                || kind != RangeKind::Outside
                || matches!(self.kind_of(range.addr()), RangeKind::Keyless | RangeKind::Services)
            {
                settled.push((range, kind));
            }
        }
        for (range, kind) in settled {
            self.add_range(facts, range, kind);
        }
    }

    fn hide_pods_from_encrypting_peers(&mut self, facts: &Facts) {
        let peers = facts.others().filter(|(_, node)| facts.encrypts_with(node));
        for address in peers.flat_map(|(_, node)| node.addresses()) {
            let range = self.ranges.get_mut(&address.into());
            if let Some(range) = range.filter(|range| matches!(range.kind, RangeKind::Peer(_))) {
                range.source_nat = SourceNat::Always;
            }
        }
    }
}
