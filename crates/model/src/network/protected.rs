//! With encryption on: the addresses that may be pods', whether or not a known node has claimed them. Nothing is
//! sent there in the clear.
//!
//! A pod can learn the address of a pod on a new node before its own agent hears of that node.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::facts::Facts;
use crate::net::Family;

#[derive(Default, PartialEq)]
pub struct Protected {
    /// Whole ranges that pod CIDRs come from, or may.
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    /// What the host has routes to, inside the ranges that are not known to be all pods'.
    pub exempt: Vec<IpNet>,
}

impl Protected {
    pub fn new(facts: &Facts) -> Self {
        if !facts.settings.encryption.enabled {
            return Self::default();
        }
        let known = known_ranges(facts);
        let is_known = |range: &IpNet| known.iter().any(|known| known.contains(range));
        let guessed: BTreeSet<_> =
            facts.nodes.pod_cidrs().filter(|cidr| !is_known(cidr)).flat_map(|cidr| guess(&cidr)).collect();
        let service_ranges: Vec<_> =
            facts.local.service_ranges.iter().copied().filter(|range| !holds_pods(facts, range)).collect();

        let routed = guessed.iter().chain(&service_ranges).flat_map(|range| facts.host.routed_inside(range));
        let exempt = routed.filter(|range| !holds_pods(facts, range) && !is_known(range)).collect();
        Self { pod_ranges: known.into_iter().chain(guessed).collect(), service_ranges, exempt }
    }

    pub fn covers(&self, range: &IpNet) -> bool {
        self.pod_ranges.iter().chain(&self.service_ranges).any(|outer| outer.contains(range))
    }
}

fn holds_pods(facts: &Facts, range: &IpNet) -> bool {
    facts.nodes.pod_cidrs_overlapping(range).next().is_some()
}

/// From the settings, and from what the cluster says of itself.
fn known_ranges(facts: &Facts) -> Vec<IpNet> {
    let Facts { settings, local, host, nodes, .. } = facts;
    let given = settings.encryption.pod_cidrs.iter().chain(&settings.ipam.pool).map(IpNet::trunc);
    let found = local.cluster_cidrs.iter().copied().filter(|range| holds_pods(facts, range));
    let mut ranges: Vec<_> = given.chain(found).collect();
    // One that holds a node or a gateway is a whole cloud network, whose other hosts must stay within reach.
    let is_for_pods_alone = |range: &IpNet| {
        let mut hosts = host.addresses().map(|(_, own)| own.net.addr()).chain(host.gateways());
        local.pod_cidrs.iter().any(|cidr| range.contains(cidr))
            && !hosts.any(|host| range.contains(&host))
            && nodes.addresses_inside(*range).next().is_none()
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
/// the upper half also protects the next such range.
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
