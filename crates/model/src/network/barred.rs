//! With encryption on: the addresses that may be pods', whether or not a known node has claimed them.
//!
//! A pod can learn the address of a pod on a new node before its own agent hears of that node.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::plan::Facts;
use crate::net::{Family, RangeSet};

const MAX_DEPARTED: usize = 8192;

pub struct Barred {
    /// Whole ranges that pod CIDRs come from, or may.
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    /// What the host has routes to, inside the ranges that are not known to be all pods'.
    pub spared: Vec<IpNet>,
}

impl Barred {
    pub fn new(facts: &Facts) -> Self {
        let cidrs = || facts.nodes.values().flat_map(|node| &node.pod_cidrs);
        let in_use: RangeSet = cidrs().copied().collect();
        let known = known_ranges(facts, &in_use);
        let guessed: BTreeSet<_> =
            cidrs().filter(|cidr| !known.iter().any(|range| range.contains(*cidr))).flat_map(guess).collect();
        let is_free = |range: &IpNet| in_use.overlapping(range).is_none();
        let service_ranges: Vec<_> = facts.service_ranges.iter().copied().filter(is_free).collect();

        let unsure: RangeSet = guessed.iter().chain(&service_ranges).copied().collect();
        let spared = facts.host.routed_ranges().filter(|range| unsure.covers(range) && is_free(range));
        let spared = spared.filter(|range| !known.iter().any(|known| known.contains(range))).collect();
        Self { pod_ranges: known.into_iter().chain(guessed).collect(), service_ranges, spared }
    }
}

/// From the settings, and from what the cluster says of itself.
fn known_ranges(facts: &Facts, in_use: &RangeSet) -> Vec<IpNet> {
    let settings = facts.settings;
    let given = settings.encryption.pod_cidrs.iter().chain(&settings.ipam.pool).map(IpNet::trunc);
    let holds_pods = |range: &IpNet| in_use.overlapping(range).is_some();
    let mut ranges: Vec<_> = given.chain(facts.pod_ranges.iter().copied().filter(holds_pods)).collect();
    // One that holds a node or a gateway is a whole cloud network, whose other hosts must stay within reach.
    let is_for_pods_alone = |range: &IpNet| {
        let own = facts.host.addresses().map(|(_, own)| own.net.addr()).chain(facts.host.gateways());
        let mut hosts = own.chain(facts.nodes.values().flat_map(|node| node.addresses()));
        facts.pod_cidrs.iter().any(|block| range.contains(block)) && !hosts.any(|host| range.contains(&host))
    };
    for range in settings.native_ranges() {
        if !ranges.iter().any(|given| Family::of(given.addr()).has(range.addr())) && is_for_pods_alone(&range)
        {
            ranges.push(range);
        }
    }
    ranges
}

/// The /16 or /48 around a pod CIDR, or more around a large one. CIDRs are assigned in rising order, so one in
/// the upper half also bars the next such range.
fn guess(cidr: &IpNet) -> impl Iterator<Item = IpNet> + use<> {
    const WIDEST: u8 = 8;
    let (usual, spare_bits) = if cidr.addr().is_ipv4() { (16, 8) } else { (48, 16) };
    let length = cidr.prefix_len().saturating_sub(spare_bits).clamp(WIDEST, usual).min(cidr.prefix_len());
    let around = IpNet::new_assert(cidr.addr(), length).trunc();
    let lower_half = around.subnets(length + 1).ok().and_then(|mut halves| halves.next());
    let next = next_range(&around).filter(|_| lower_half.is_some_and(|half| !half.contains(&cidr.addr())));
    [around].into_iter().chain(next)
}

fn next_range(range: &IpNet) -> Option<IpNet> {
    let start = match range {
        IpNet::V4(v4) => Ipv4Addr::from_bits(v4.broadcast().to_bits().checked_add(1)?).into(),
        IpNet::V6(v6) => Ipv6Addr::from_bits(v6.broadcast().to_bits().checked_add(1)?).into(),
    };
    Some(IpNet::new_assert(start, range.prefix_len()))
}

/// The blocks of deleted Nodes, whose pods' connections would otherwise go on by the default route. Our own routes
/// remember them, also across restarts, until something else has addresses there.
pub fn departed(facts: &Facts, is_barred: impl Fn(&IpNet) -> bool) -> Vec<IpNet> {
    let routed =
        facts.host.own_routes.iter().filter(|route| route.via.is_some()).map(|route| route.destination);
    let mut pod_cidrs: Vec<_> =
        routed.filter(|block| block.prefix_len() < block.max_prefix_len() && !is_barred(block)).collect();
    if pod_cidrs.is_empty() {
        return pod_cidrs;
    }
    let of_nodes =
        facts.nodes.values().flat_map(|node| node.addresses().map(IpNet::from).chain(node.pod_cidrs.clone()));
    let taken: RangeSet = of_nodes
        .chain(facts.host.addresses().map(|(_, own)| own.net.trunc()))
        .chain(facts.host.gateways().map(IpNet::from))
        .collect();
    pod_cidrs.retain(|block| taken.overlapping(block).is_none());
    pod_cidrs.truncate(MAX_DEPARTED);
    pod_cidrs
}
