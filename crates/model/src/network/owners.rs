//! Settles whose a pod CIDR is, when several Nodes have it or a part of it.
//!
//! A Node whose agent has claimed the CIDR may have pods there, so it comes before one whose agent has not. Among
//! equals the older Node comes first. Every node finds the same order.

use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;

use crate::net::{RangeSet, overlap};
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;

/// The lower comes first.
fn rank<'a>(name: &'a Name, node: &'a Node, cidr: &IpNet) -> (bool, &'a str, &'a Name) {
    (!node.claim.pod_cidrs.contains(cidr), &node.created, name)
}

/// Why node `me` may not use `cidr`, if another Node comes first.
pub fn conflict(me: &Name, cidr: &IpNet, nodes: &BTreeMap<Name, Node>) -> Option<Problem> {
    let own = rank(me, nodes.get(me)?, cidr);
    nodes.iter().find_map(|(name, node)| {
        let first = node.pod_cidrs.iter().find(|its| overlap(its, cidr) && rank(name, node, its) < own)?;
        Some(problem((me, cidr), (name, first)))
    })
}

/// The pod CIDRs that this node routes, none of which overlaps another.
pub struct Owners<'a> {
    cidrs: RangeSet,
    by_cidr: HashMap<IpNet, &'a Name>,
    pub conflicts: Vec<Problem>,
}

impl<'a> Owners<'a> {
    /// This node keeps `own`, which its pods are using. A peer's CIDR counts once the control plane has assigned
    /// it and the peer has claimed it.
    pub fn new(me: &'a Name, own: &[IpNet], nodes: &'a BTreeMap<Name, Node>) -> Self {
        let mut claims = Vec::new();
        for (name, node) in nodes.iter().filter(|(name, _)| *name != me) {
            let claimed = node.claim.pod_cidrs.iter().filter(|cidr| node.pod_cidrs.contains(cidr));
            claims.extend(claimed.map(|cidr| (rank(name, node, cidr), *cidr)));
        }
        claims.sort_unstable();

        let mut owners = Self { cidrs: RangeSet::default(), by_cidr: HashMap::new(), conflicts: Vec::new() };
        let own = own.iter().map(|cidr| (me, *cidr));
        for (name, cidr) in own.chain(claims.into_iter().map(|((.., name), cidr)| (name, cidr))) {
            match owners.cidrs.overlapping(&cidr) {
                // Between this node and a peer, whichever comes second says so itself.
                Some(first) if owners.by_cidr[&first] == me => {}
                Some(first) => {
                    owners.conflicts.push(problem((name, &cidr), (owners.by_cidr[&first], &first)))
                }
                None => {
                    owners.cidrs.insert(cidr);
                    owners.by_cidr.insert(cidr, name);
                }
            }
        }
        owners
    }

    pub fn owns(&self, name: &Name, cidr: &IpNet) -> bool {
        self.by_cidr.get(cidr) == Some(&name)
    }
}

fn problem((second, its): (&Name, &IpNet), (first, held): (&Name, &IpNet)) -> Problem {
    Problem::new(
        Reason::PodRangeConflict,
        format!("pod block {its} of node {second} overlaps {held}, which node {first} had first"),
        format!("delete the Node {second} and restart its kubelet, so that it is given a block of its own"),
    )
}
