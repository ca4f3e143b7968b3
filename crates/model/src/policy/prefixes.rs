//! Which selectors match the addresses that no known pod has: ranges that rules name, nodes, and pod CIDRs.
//!
//! Prefixes nest or are disjoint. So in sorted order they form a tree, and each starts from its parent's selection.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::matching::{Match, Who};
use super::tables::{PeerKey, Role};
use crate::net::{Family, gateway_ip, is_routable};
use crate::nodes::Nodes;
use crate::objects::policy::Peer;
use crate::objects::{Name, Node};

/// The selectors that match a peer, or may, by their IDs.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Selection(BTreeMap<u32, Match>);

static NOTHING: Selection = Selection(BTreeMap::new());

impl FromIterator<(u32, Match)> for Selection {
    fn from_iter<I: IntoIterator<Item = (u32, Match)>>(matches: I) -> Self {
        Self(matches.into_iter().filter(|(_, is_match)| *is_match != Match::No).collect())
    }
}

impl Selection {
    pub fn get(&self, selector: u32) -> Match {
        self.0.get(&selector).copied().unwrap_or(Match::No)
    }

    pub fn selectors(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut both = self.clone();
        other.0.iter().for_each(|(id, is_match)| both.set(*id, self.get(*id).max(*is_match)));
        both
    }

    pub fn without(mut self, selectors: &HashSet<u32>) -> Self {
        self.0.retain(|id, _| !selectors.contains(id));
        self
    }

    fn set(&mut self, selector: u32, is_match: Match) {
        match is_match {
            Match::No => self.0.remove(&selector),
            _ => self.0.insert(selector, is_match),
        };
    }
}

/// What belongs to the cluster.
pub struct Territory<'a> {
    pub nodes: &'a Nodes,
    pub me: &'a Name,
    /// All of this host's, whether or not its Node lists them.
    pub own_addresses: &'a [IpAddr],
}

/// What starts at one prefix.
#[derive(Default)]
struct Marks<'a> {
    ranges: Vec<(u32, &'a Peer)>,
    /// The selectors that have it as an exception.
    holes: BTreeSet<u32>,
    who: Option<Who<'a>>,
}

#[derive(Clone)]
struct Frame<'a> {
    net: IpNet,
    who: Who<'a>,
    /// By blocks, which match whoever is there.
    anyone: Selection,
    /// The same for an outsider, whom ranges outside the cluster match too.
    outsider: Selection,
}

/// For each prefix that a rule names, the selectors whose blocks hold it.
#[derive(Default)]
pub struct Prefixes {
    blocks: JointPrefixMap<IpNet, Selection>,
    single_addresses: HashSet<IpAddr>,
}

/// With whether it is an unknown pod's.
type Entry = (PeerKey, Selection, bool);

impl Prefixes {
    /// Also returns the table's entries, in sorted order. `select` gives the selectors that match at any address.
    pub fn new(
        selectors: &[(u32, &[Peer])],
        territory: Option<&Territory>,
        select: impl Fn(Who) -> Selection,
    ) -> (Self, Vec<Entry>) {
        let (mut prefixes, mut entries) = (Self::default(), Vec::new());
        let (peers_of, unknown_pod): (HashMap<_, _>, _) =
            (selectors.iter().copied().collect(), select(Who::UnknownPod));
        let mut ancestors: Vec<Frame> = Vec::new();
        for (net, Marks { ranges, holes, who }) in marks(selectors, territory) {
            while ancestors.pop_if(|parent| !parent.net.contains(&net)).is_some() {}
            let root =
                || Frame { net, who: Who::Outsider, anyone: NOTHING.clone(), outsider: NOTHING.clone() };
            let mut frame = ancestors.last().cloned().unwrap_or_else(root);
            (frame.net, frame.who) = (net, who.unwrap_or(frame.who));
            for (who, selection) in
                [(Who::UnknownPod, &mut frame.anyone), (Who::Outsider, &mut frame.outsider)]
            {
                for id in &holes {
                    selection.set(*id, peers_of[id].iter().any(|peer| peer.covers(who, &net)).into());
                }
                let covering = ranges.iter().filter(|(_, peer)| peer.covers(who, &net));
                covering.for_each(|(id, _)| selection.set(*id, Match::Yes));
            }

            let selection = match frame.who {
                Who::UnknownPod => frame.anyone.union(&unknown_pod),
                // Rules admit node-local DNS by its CIDR.
                node @ Who::Node { .. } if !is_routable(net.addr()) => frame.outsider.union(&select(node)),
                node @ Who::Node { .. } => frame.anyone.union(&select(node)),
                _ => frame.outsider.clone(),
            };
            entries.push((PeerKey { role: Role::Any, net }, selection, matches!(frame.who, Who::UnknownPod)));
            if frame.anyone != *ancestors.last().map_or(&NOTHING, |parent| &parent.anyone) {
                prefixes.blocks.insert(net, frame.anyone.clone());
            }
            prefixes.single_addresses.extend((net == net.addr().into()).then(|| net.addr()));
            ancestors.push(frame);
        }
        entries.extend(territory.iter().flat_map(|it| prefixes.of_gateways(selectors, it, &select)));
        (prefixes, entries)
    }

    pub fn around(&self, address: IpAddr) -> &Selection {
        self.blocks.get_lpm(&address.into()).map_or(&NOTHING, |(_, selection)| selection)
    }

    /// Whether a pod at this address would take the place of another entry.
    pub fn names(&self, address: IpAddr) -> bool {
        self.single_addresses.contains(&address)
    }

    /// As a client, a gateway IP is either its node's socket, which rules for all of the node's addresses match, or
    /// an outsider that the node has forwarded.
    fn of_gateways(
        &self,
        selectors: &[(u32, &[Peer])],
        territory: &Territory,
        select: &impl Fn(Who) -> Selection,
    ) -> Vec<Entry> {
        let anonymous = |family: Family| -> Selection {
            let covers = |peer: &Peer| {
                matches!(peer, Peer::Outside(_)) && peer.covers(Who::Anonymous, &family.everything())
            };
            selectors.iter().map(|(id, peers)| (*id, peers.iter().any(covers).into())).collect()
        };
        let [anonymous_v4, anonymous_v6] = Family::BOTH.map(anonymous);
        let mut entries = Vec::new();
        for (name, node) in territory.nodes.iter() {
            for gateway in node.pod_cidrs.iter().map(gateway_ip) {
                let addresses = node.addresses().filter(|own| Family::of(gateway).has(*own)).chain([gateway]);
                let socket =
                    addresses.fold(select(territory.who(name, node)), |all, own| all.union(self.around(own)));
                let forwarded =
                    self.around(gateway).union(if gateway.is_ipv4() { &anonymous_v4 } else { &anonymous_v6 });
                let entry = |(role, selection)| (PeerKey { role, net: gateway.into() }, selection, false);
                entries.extend([(Role::HostSocket, socket), (Role::Forwarded, forwarded)].map(entry));
            }
        }
        entries
    }
}

impl Territory<'_> {
    fn who<'a>(&self, name: &Name, node: &'a Node) -> Who<'a> {
        Who::Node { labels: &node.labels, is_local: name == self.me }
    }
}

fn marks<'a>(
    selectors: &[(u32, &'a [Peer])],
    territory: Option<&Territory<'a>>,
) -> BTreeMap<IpNet, Marks<'a>> {
    let mut marks: BTreeMap<IpNet, Marks> = BTreeMap::new();
    for (id, peer) in selectors.iter().flat_map(|(id, peers)| peers.iter().map(move |peer| (*id, peer))) {
        let (Peer::Block(block) | Peer::Outside(block)) = peer else { continue };
        marks.entry(block.range).or_default().ranges.push((id, peer));
        block.except.iter().for_each(|hole| _ = marks.entry(*hole).or_default().holes.insert(id));
    }
    let Some(territory) = territory else { return marks };
    let mut claim = |net: IpNet, who| marks.entry(net.trunc()).or_default().who = Some(who);
    for (name, node) in territory.nodes.iter() {
        node.pod_cidrs.iter().for_each(|cidr| claim(*cidr, Who::UnknownPod));
        let addresses = node.addresses().chain(node.pod_cidrs.iter().map(gateway_ip));
        addresses.for_each(|address| claim(address.into(), territory.who(name, node)));
    }
    // Last, since several Nodes may list one address.
    if let Some(own) = territory.nodes.get(territory.me) {
        territory.own_addresses.iter().for_each(|it| claim((*it).into(), territory.who(territory.me, own)));
    }
    marks
}

/// Leaves out the entries whose class a lookup would find anyway. With no entry at all, that is `default`.
pub fn without_redundant(entries: Vec<(PeerKey, usize)>, default: usize) -> Vec<(PeerKey, usize)> {
    let mut kept: JointPrefixMap<IpNet, usize> = JointPrefixMap::default();
    let is_needed = |(key, class): &(PeerKey, usize)| {
        let differs = kept.get_lpm(&key.net).map_or(default, |(_, found)| *found) != *class;
        if differs && key.role == Role::Any {
            kept.insert(key.net, *class);
        }
        differs
    };
    entries.into_iter().filter(is_needed).collect()
}
