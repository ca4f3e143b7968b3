//! Keeps the peers, ranges and routes that this node should have, redoing only what a change touches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::facts::Facts;
use super::mtu;
use super::peer::{Path, Peer, PeerPlanner};
use super::ranges::{Background, Entry, PlannedRoute, Range, RangeKind, RangePlanner};
use crate::host::Host;
use crate::multiset::Multiset;
use crate::net::{gateway_ip, supernets};
use crate::objects::{Name, Node};
use crate::report::Problem;
use crate::versioned::{Changes, Table, Versioned};

#[derive(Default)]
pub struct Plan {
    pub peers: Table<Name, Peer>,
    pub ranges: Table<IpNet, Range>,
    /// The peers' gateway IPs.
    pub gateways: Table<IpAddr, ()>,
    pub routes: Table<IpNet, PlannedRoute>,
    pub pod_mtu: Versioned<u32>,
    pub uses_wireguard: Versioned<bool>,

    /// The Nodes as they were last planned for.
    nodes: BTreeMap<Name, Arc<Node>>,
    background: Background,
    owners: BTreeMap<IpNet, Name>,
    peer_mtus: Multiset<u32>,
    encrypted_peers: usize,
    peer_problems: BTreeMap<Name, Vec<Problem>>,
    range_problems: Table<IpNet, Problem>,
}

/// That is the first of a pod CIDR.
fn route_to_dsr_address(facts: &Facts, cidr: &IpNet) -> Option<PlannedRoute> {
    // VXLAN over IPv6 is not fragmented. So the stack refuses an oversized DSR request, to the DSR address, and the
    // tunnel's hook passes that on to the client.
    if facts.settings.uses_vxlan() && facts.local.underlay.first().is_some_and(IpAddr::is_ipv6) {
        return Some(PlannedRoute::Vxlan);
    }
    // Even a loose rp_filter drops a request from an unreachable source.
    cidr.addr().is_ipv4().then_some(PlannedRoute::Nowhere)
}

impl Plan {
    pub fn new(facts: &Facts, proven: impl Fn(&Name) -> Option<Path>) -> Self {
        let mut plan = Self::default();
        plan.update(facts, Changes::All, proven);
        plan
    }

    /// `changed` has the Nodes that differ, or whose `proven` path does. It must be `All` if any other fact does.
    pub fn update(&mut self, facts: &Facts, changed: Changes<Name>, proven: impl Fn(&Name) -> Option<Path>) {
        let background = Background::new(facts);
        let is_all = changed == Changes::All || background != self.background;
        self.background = background;

        let names = changed.keys(|| self.nodes.keys().chain(facts.nodes.names()).cloned());
        let touched = self.update_peers(facts, &names, proven);
        let mut ranges = if is_all { self.all_ranges(facts) } else { self.nested_with(&touched) };
        ranges.extend(touched);
        // A pod CIDR that comes or goes may cover one of these.
        ranges.extend(self.background.underlay().chain(facts.local.api_server.map(IpNet::from)));
        self.update_ranges(facts, &ranges);

        for cidr in &facts.local.pod_cidrs {
            self.routes.set(cidr.network().into(), route_to_dsr_address(facts, cidr));
        }

        self.pod_mtu.set(mtu::of_pods(facts, self.peer_mtus.iter().next().copied()));
        self.uses_wireguard.set(facts.settings.encryption.enabled || self.encrypted_peers > 0);
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.peer_problems.values().flatten().chain(self.range_problems.values())
    }

    /// By the longest match, as the datapath sees it.
    pub fn kind_of(&self, address: IpAddr) -> RangeKind {
        let range = supernets(address.into()).find_map(|range| self.ranges.get(&range));
        range.map_or(RangeKind::Outside, |range| range.kind)
    }

    /// Returns the pod CIDRs and addresses that those Nodes had and have.
    fn update_peers(
        &mut self,
        facts: &Facts,
        names: &BTreeSet<Name>,
        proven: impl Fn(&Name) -> Option<Path>,
    ) -> BTreeSet<IpNet> {
        let ranges_of =
            |node: &Node| Vec::from_iter(node.addresses().map(IpNet::from).chain(node.pod_cidrs.clone()));
        let subnets: Vec<_> =
            facts.host.addresses().map(|(device, own)| (own.net.trunc(), &*device.name)).collect();
        let mut touched = BTreeSet::new();
        // All are withdrawn first, since a CIDR may pass from one to another.
        for name in names {
            touched.extend(self.nodes.remove(name).iter().flat_map(|node| ranges_of(node)));
            self.withdraw(facts, name);
        }
        self.owners.extend(facts.local.pod_cidrs.iter().map(|cidr| (*cidr, facts.me.clone())));

        for name in names {
            let Some(node) = facts.nodes.get(name) else {
                self.peers.set(name.clone(), None);
                continue;
            };
            touched.extend(ranges_of(node));
            self.nodes.insert(name.clone(), node.clone());
            if name != facts.me {
                let mut planner = PeerPlanner { facts, subnets: &subnets, name, node, problems: Vec::new() };
                let peer = planner.plan(proven(name), |cidr| was_routed(&self.routes, facts.host, cidr));
                self.admit(name, peer, planner.problems);
            }
        }
        touched
    }

    fn withdraw(&mut self, facts: &Facts, name: &Name) {
        self.peer_problems.remove(name);
        if name == facts.me {
            self.owners.retain(|_, owner| owner != name);
        }
        if let Some(peer) = self.peers.get(name) {
            peer.pod_cidrs.iter().for_each(|cidr| _ = self.owners.remove(cidr));
            self.peer_mtus.remove(&peer.mtu);
            self.encrypted_peers -= usize::from(peer.path.is_encrypted());
        }
    }

    fn admit(&mut self, name: &Name, peer: Option<Peer>, problems: Vec<Problem>) {
        if !problems.is_empty() {
            self.peer_problems.insert(name.clone(), problems);
        }
        if let Some(peer) = &peer {
            self.owners.extend(peer.pod_cidrs.iter().map(|cidr| (*cidr, name.clone())));
            self.peer_mtus.insert(peer.mtu);
            self.encrypted_peers += usize::from(peer.path.is_encrypted());
        }
        self.peers.set(name.clone(), peer);
    }

    /// Every range that has an entry, or may need one for another reason than a Node.
    fn all_ranges(&self, facts: &Facts) -> BTreeSet<IpNet> {
        let held = self.ranges.keys().chain(facts.host.own_routes.keys()).chain(&facts.local.pod_cidrs);
        held.copied().chain(self.background.configured()).collect()
    }

    /// The entries around and inside `ranges`.
    fn nested_with(&self, ranges: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
        let mut nested = BTreeSet::new();
        for range in ranges {
            nested.extend(supernets(*range).filter(|outer| self.ranges.contains_key(outer)));
            nested.extend(
                self.ranges.range(range..).map(|(inner, _)| inner).take_while(|inner| range.contains(*inner)),
            );
        }
        nested
    }

    fn update_ranges(&mut self, facts: &Facts, ranges: &BTreeSet<IpNet>) {
        let planner = RangePlanner {
            facts,
            background: &self.background,
            peers: &self.peers,
            owners: &self.owners,
            was_routed: &|range| was_routed(&self.routes, facts.host, range),
        };
        let plan = |range: &IpNet| (planner.entry(*range), planner.is_a_peers_gateway(gateway_ip(range)));
        let planned: Vec<_> = ranges.iter().map(plan).collect();
        for (key, (Entry { range, route, problem }, is_gateway)) in ranges.iter().zip(planned) {
            self.ranges.set(*key, range);
            self.routes.set(*key, route);
            self.range_problems.set(*key, problem);
            self.gateways.set(gateway_ip(key), is_gateway.then_some(()));
        }
    }
}

/// Whether this run or an earlier one has sent packets for `range` to a peer.
fn was_routed(planned: &BTreeMap<IpNet, PlannedRoute>, host: &Host, range: &IpNet) -> bool {
    planned.get(range).is_some_and(|route| *route != PlannedRoute::Unreachable)
        || host.own_routes.get(range).is_some_and(|route| !route.next_hops.is_empty())
}
