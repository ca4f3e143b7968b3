//! The cluster's Nodes, indexed by what two of them can have in common: pod CIDRs, addresses and keys.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use crate::key::PublicKey;
use crate::multiset::Multiset;
use crate::objects::{Name, Node};
use crate::versioned::{Changes, Journal, Seen, Version};

/// Decides between Nodes whose pod CIDRs overlap, alike on every node. The lower wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    /// A Node whose agent has claimed the CIDR may have pods there.
    is_unclaimed: bool,
    created: Box<str>,
    name: Name,
}

impl Precedence {
    fn of(name: &Name, node: &Node, cidr: &IpNet) -> Self {
        let is_unclaimed = !node.claim.pod_cidrs.contains(cidr);
        Self { is_unclaimed, created: node.created.clone(), name: name.clone() }
    }
}

#[derive(Default)]
pub struct Nodes {
    all: BTreeMap<Name, Arc<Node>>,
    /// Each list is sorted.
    by_cidr: JointPrefixMap<IpNet, Vec<Precedence>>,
    by_address: BTreeSet<(IpAddr, Name)>,
    by_key: BTreeSet<(PublicKey, Name)>,
    cluster_cidrs: Multiset<IpNet>,
    journal: Journal<Name>,
}

impl FromIterator<(Name, Node)> for Nodes {
    fn from_iter<I: IntoIterator<Item = (Name, Node)>>(all: I) -> Self {
        let mut nodes = Self::default();
        all.into_iter().for_each(|(name, node)| nodes.set(name, Some(node)));
        nodes
    }
}

impl Nodes {
    /// `None` removes the Node.
    pub fn set(&mut self, name: Name, node: Option<Node>) {
        if self.get(&name).map(|held| &**held) == node.as_ref() {
            return;
        }
        if let Some(held) = self.all.remove(&name) {
            self.record_rivals(&name, &held);
            self.unindex(&name, &held);
        }
        if let Some(node) = node {
            self.index(&name, &node);
            self.record_rivals(&name, &node);
            self.all.insert(name.clone(), Arc::new(node));
        }
        self.journal.record(name);
    }

    pub fn version(&self) -> Version {
        self.journal.version()
    }

    /// The Nodes that changed, and those that may have won or lost a pod CIDR or a key by it.
    pub fn changes(&self, seen: &mut Seen) -> Changes<Name> {
        self.journal.changes(seen)
    }

    pub fn get(&self, name: &Name) -> Option<&Arc<Node>> {
        self.all.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &Arc<Node>)> {
        self.all.iter()
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.all.keys()
    }

    pub fn pod_cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.by_cidr.keys()
    }

    /// What the servers of k3s and RKE2 say that all pod CIDRs come from.
    pub fn cluster_cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.cluster_cidrs.iter().copied()
    }

    /// Each pod CIDR around or inside `range`, with the Node that comes first for it.
    pub fn pod_cidrs_overlapping(&self, range: &IpNet) -> impl Iterator<Item = (IpNet, &Name)> {
        self.overlapping(range).filter_map(|(cidr, holders)| Some((cidr, &holders.first()?.name)))
    }

    /// A Node that comes before `name` for a part of `cidr`, and its own pod CIDR.
    pub fn first_owner(&self, name: &Name, cidr: &IpNet) -> Option<(IpNet, &Name)> {
        let own = Precedence::of(name, self.get(name)?, cidr);
        let firsts = self.overlapping(cidr).filter_map(|(other, holders)| Some((holders.first()?, other)));
        firsts.min().filter(|(first, _)| **first < own).map(|(first, other)| (other, &first.name))
    }

    pub fn addresses_inside(&self, range: IpNet) -> impl Iterator<Item = (IpAddr, &Name)> {
        let from_start = self.by_address.range((range.network(), Name::default())..);
        from_start
            .map(|(address, name)| (*address, name))
            .take_while(move |(address, _)| range.contains(address))
    }

    pub fn holders_of(&self, key: PublicKey) -> impl Iterator<Item = &Name> {
        let from_start = self.by_key.range((key, Name::default())..);
        from_start.take_while(move |(other, _)| *other == key).map(|(_, name)| name)
    }

    fn overlapping(&self, range: &IpNet) -> impl Iterator<Item = (IpNet, &Vec<Precedence>)> {
        self.by_cidr.cover(range).filter(move |(cidr, _)| cidr != range).chain(self.by_cidr.children(range))
    }

    /// `node` must be indexed. A Node that comes second for its CIDR, or third for its key, decides nothing, so
    /// thousands of clones cost no more each than one.
    fn record_rivals(&mut self, name: &Name, node: &Node) {
        let is_first = |cidr: &&IpNet| {
            self.by_cidr
                .get(cidr)
                .and_then(|holders| holders.first())
                .is_some_and(|first| first.name == *name)
        };
        let for_cidrs = node.pod_cidrs.iter().filter(is_first).flat_map(|cidr| self.overlapping(cidr));
        let for_cidrs = for_cidrs.flat_map(|(_, holders)| holders).map(|holder| &holder.name);
        let for_key = node.claim.key.into_iter().flat_map(|key| self.holders_of(key).take(2));
        let rivals: Vec<_> = for_cidrs.chain(for_key).filter(|rival| *rival != name).cloned().collect();
        rivals.into_iter().for_each(|rival| self.journal.record(rival));
    }

    fn index(&mut self, name: &Name, node: &Node) {
        for cidr in &node.pod_cidrs {
            let (holders, own) = (self.by_cidr.entry(*cidr).or_default(), Precedence::of(name, node, cidr));
            holders.reserve_exact(1);
            holders.insert(holders.partition_point(|other| *other < own), own);
        }
        self.by_address.extend(node.addresses().map(|address| (address, name.clone())));
        self.by_key.extend(node.claim.key.map(|key| (key, name.clone())));
        node.cluster_cidrs.iter().for_each(|range| self.cluster_cidrs.insert(*range));
    }

    fn unindex(&mut self, name: &Name, node: &Node) {
        for cidr in &node.pod_cidrs {
            let holders = self.by_cidr.entry(*cidr).or_default();
            holders.retain(|holder| holder.name != *name);
            if holders.is_empty() {
                self.by_cidr.remove(cidr);
            }
        }
        node.addresses().for_each(|address| _ = self.by_address.remove(&(address, name.clone())));
        node.claim.key.into_iter().for_each(|key| _ = self.by_key.remove(&(key, name.clone())));
        node.cluster_cidrs.iter().for_each(|range| self.cluster_cidrs.remove(range));
    }
}
