//! Which node gets which pod CIDR of `ipam.pool`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::{Family, overlap};
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::Ipam;

/// The pod CIDRs promised to each node, by its name. A pod CIDR is written here before any Node shows it.
pub type Ledger = BTreeMap<Box<str>, Claim>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// A Node that registers again changes the ledger, so that nobody can free its pod CIDRs meanwhile.
    pub uid: Box<str>,
    #[serde(rename = "blocks")]
    pub pod_cidrs: Vec<IpNet>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub ledger: Ledger,
    /// The claims that their Nodes do not show yet.
    pub assignments: Ledger,
    /// Nodes for which no pod CIDR is left.
    pub unserved: Vec<Box<str>>,
}

impl Plan {
    pub fn exhaustion(&self, ipam: &Ipam) -> Option<Problem> {
        let first = self.unserved.first()?;
        let others = match self.unserved.len() - 1 {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let pools: Vec<_> = ipam.pool.iter().map(ToString::to_string).collect();
        Some(Problem::new(
            Reason::PoolExhausted,
            format!("ipam.pool {} has no free pod CIDR for node {first}{others}", pools.join(", ")),
            "widen ipam.pool, or delete Nodes that are gone",
        ))
    }
}

/// Frees the pod CIDRs of deleted nodes and gives the lowest free ones to nodes without any.
/// `podCIDRs` can be set only once, so a node gets a pod CIDR of every family or none.
pub fn plan(ipam: &Ipam, ledger: &Ledger, nodes: &[(Name, Node)]) -> Plan {
    let mut taken: Vec<IpNet> = nodes.iter().flat_map(|(_, node)| occupied_by(node)).collect();
    let mut plan = Plan::default();
    let mut waiting = Vec::new();
    for (name, node) in nodes.iter().map(|(name, node)| (name.name.as_str(), node)) {
        let promised = ledger.get(name).map(|claim| &claim.pod_cidrs);
        let claim = |pod_cidrs: &Vec<IpNet>| Claim { uid: node.uid.clone(), pod_cidrs: pod_cidrs.clone() };
        if !node.pod_cidrs.is_empty() {
            plan.ledger.extend(promised.map(|_| (name.into(), claim(&node.pod_cidrs))));
        } else if let Some(pod_cidrs) = promised.filter(|pod_cidrs| still_fit(ipam, pod_cidrs, &taken)) {
            taken.extend(pod_cidrs);
            plan.assignments.insert(name.into(), claim(pod_cidrs));
        } else {
            waiting.push((name, node));
        }
    }
    taken.sort();
    let mut free: Vec<_> = ipam
        .pool
        .iter()
        .map(|pool| free_cidrs(*pool, ipam.mask_size(Family::of(pool.addr())), &taken))
        .collect();
    for (name, node) in waiting {
        match free.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            Some(pod_cidrs) if !pod_cidrs.is_empty() => {
                plan.assignments.insert(name.into(), Claim { uid: node.uid.clone(), pod_cidrs });
            }
            _ => plan.unserved.push(name.into()),
        }
    }
    plan.ledger.extend(plan.assignments.clone());
    plan
}

fn occupied_by(node: &Node) -> impl Iterator<Item = IpNet> {
    let addresses = node.internal_ips.iter().chain(&node.external_ips).chain(&node.claim.underlay);
    addresses.map(|address| IpNet::from(*address)).chain(node.pod_cidrs.iter().copied())
}

fn still_fit(ipam: &Ipam, pod_cidrs: &[IpNet], taken: &[IpNet]) -> bool {
    pod_cidrs.len() == ipam.pool.len()
        && pod_cidrs.iter().zip(&ipam.pool).all(|(cidr, pool)| pool.contains(cidr))
        && !pod_cidrs.iter().any(|cidr| taken.iter().any(|range| overlap(cidr, range)))
}

/// Jumps over the sorted `taken` ranges, as an IPv6 pool has too many pod CIDRs to try each.
fn free_cidrs(pool: IpNet, length: u8, taken: &[IpNet]) -> impl Iterator<Item = IpNet> {
    let mut taken = taken.iter().filter(move |range| overlap(range, &pool)).peekable();
    let mut start = Some(pool.network());
    std::iter::from_fn(move || {
        loop {
            let cidr = IpNet::new(start?, length).ok().filter(|cidr| pool.contains(cidr))?;
            while taken.next_if(|range| range.broadcast() < cidr.network()).is_some() {}
            let obstacle = taken.peek().filter(|range| overlap(range, &cidr));
            start = after(obstacle.map_or(cidr.broadcast(), |range| range.broadcast().max(cidr.broadcast())));
            if obstacle.is_none() {
                return Some(cidr);
            }
        }
    })
}

pub(crate) fn after(address: IpAddr) -> Option<IpAddr> {
    Some(match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().checked_add(1)?).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().checked_add(1)?).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(texts: &str) -> Vec<IpNet> {
        texts.split_whitespace().map(|text| text.parse().unwrap()).collect()
    }

    fn pool(texts: &str) -> Ipam {
        Ipam { pool: ranges(texts), ..Ipam::default() }
    }

    fn node(name: &str, pod_cidrs: &str) -> (Name, Node) {
        (Name::new("", name), Node { uid: name.into(), pod_cidrs: ranges(pod_cidrs), ..Node::default() })
    }

    fn claims(entries: &[(&str, &str)]) -> Ledger {
        let claim = |name: &str, pod_cidrs| Claim { uid: name.into(), pod_cidrs: ranges(pod_cidrs) };
        entries.iter().map(|(name, pod_cidrs)| ((*name).into(), claim(name, pod_cidrs))).collect()
    }

    #[test]
    fn cidrs_in_use_and_cidrs_with_a_nodes_address_are_skipped() {
        let mut nodes = [node("old", "10.0.0.0/23 fd00::/33"), node("a", ""), node("b", "")];
        nodes[2].1.claim.underlay = vec![[10, 0, 2, 9].into()];
        let plan = plan(&pool("10.0.0.0/16 fd00::/32"), &Ledger::new(), &nodes);
        let expected = [("a", "10.0.3.0/24 fd00:0:8000::/64"), ("b", "10.0.4.0/24 fd00:0:8000:1::/64")];
        assert_eq!(plan.assignments, claims(&expected));
        assert_eq!(plan.ledger, plan.assignments);
    }

    #[test]
    fn a_promise_is_kept_and_a_deleted_nodes_cidr_is_reused() {
        let ledger = claims(&[("b", "10.0.0.0/24"), ("gone", "10.0.1.0/24")]);
        let plan = plan(&pool("10.0.0.0/16"), &ledger, &[node("a", ""), node("b", "")]);
        assert_eq!(plan.ledger, claims(&[("a", "10.0.1.0/24"), ("b", "10.0.0.0/24")]));
    }

    #[test]
    fn a_promise_that_no_longer_fits_is_replaced() {
        let ledger = claims(&[("a", "10.0.0.0/24"), ("b", "10.9.0.0/24")]);
        let nodes = [node("a", ""), node("b", ""), node("c", "10.0.0.0/24")];
        let plan = plan(&pool("10.0.0.0/16"), &ledger, &nodes);
        assert_eq!(plan.assignments, claims(&[("a", "10.0.1.0/24"), ("b", "10.0.2.0/24")]));
    }

    #[test]
    fn a_settled_cluster_needs_no_write() {
        let ledger = claims(&[("a", "10.0.0.0/24")]);
        let plan = plan(&pool("10.0.0.0/16"), &ledger, &[node("a", "10.0.0.0/24"), node("b", "10.7.0.0/24")]);
        assert_eq!(plan, Plan { ledger, ..Plan::default() });
    }

    #[test]
    fn one_exhausted_family_leaves_a_node_without_cidrs() {
        let ipam = pool("fd00::/48 255.255.255.0/24");
        let plan = plan(&ipam, &Ledger::new(), &[node("a", ""), node("b", ""), node("c", "")]);
        assert_eq!(plan.ledger, claims(&[("a", "fd00::/64 255.255.255.0/24")]));
        assert!(plan.exhaustion(&ipam).unwrap().message.ends_with("for node b and 1 more"));
    }
}
