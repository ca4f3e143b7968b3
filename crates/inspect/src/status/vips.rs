//! Who holds each control-plane VIP, by the reports of all nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, VipReport};

use super::verdict::NodeVerdict;
use crate::text::{count, some_of};

/// What each node says of one VIP.
struct Views<'a> {
    address: IpAddr,
    by_node: Vec<(&'a str, &'a VipReport)>,
}

/// One line for each VIP that is held.
pub fn lines(nodes: &[NodeVerdict]) -> Vec<String> {
    views(nodes).filter_map(|views| views.line()).collect()
}

pub fn problems(nodes: &[NodeVerdict]) -> impl Iterator<Item = Problem> {
    views(nodes).filter_map(|views| views.problem())
}

fn views(nodes: &[NodeVerdict]) -> impl Iterator<Item = Views<'_>> {
    let mut all: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for node in nodes {
        for vip in node.report.iter().flat_map(|report| &report.vips) {
            all.entry(vip.address).or_default().push((&*node.name, vip));
        }
    }
    all.into_iter().map(|(address, by_node)| Views { address, by_node })
}

impl Views<'_> {
    /// A holder without an agent, such as keepalived, is known only by its address.
    fn line(&self) -> Option<String> {
        let (holders, held) = (self.holders(), self.by_node.iter().find(|(_, vip)| vip.held_here));
        if self.is_anycast() {
            return held
                .map(|_| format!("VIP {} is announced by BGP from {}.", self.address, some_of(&holders)));
        }
        let servers = held.map_or(0, |(_, vip)| vip.balanced_over.len());
        let balanced = if servers > 0 {
            format!(", and balanced over {}", count(servers, "API server"))
        } else {
            String::new()
        };
        let holder = match held {
            Some((node, VipReport { health: Some(health), .. })) => format!("{node} ({health})"),
            Some((node, _)) => (*node).into(),
            None => self.by_node.iter().find_map(|(_, vip)| vip.holder)?.to_string(),
        };
        Some(format!("VIP {} is held by {holder}{balanced}.", self.address))
    }

    fn holders(&self) -> Vec<&str> {
        self.by_node.iter().filter(|(_, vip)| vip.held_here).map(|(node, _)| *node).collect()
    }

    fn is_anycast(&self) -> bool {
        self.by_node.iter().any(|(_, vip)| !vip.bgp.is_empty())
    }

    fn problem(&self) -> Option<Problem> {
        let holders = self.holders();
        if holders.len() > 1 && !self.is_anycast() {
            return Some(Problem::new(
                Reason::VipHeldTwice,
                format!("each of {} reports holding VIP {}", some_of(&holders), self.address),
                "unless one has just gone down, let IP protocol 112 pass between them, or list them as peers",
            ));
        }
        self.line().is_none().then(|| {
            Problem::new(
                Reason::VipNotHeld,
                format!("no node reports holding VIP {}", self.address),
                "see the bootlace-vip pods; the chart's run on nodes labelled node-role.kubernetes.io/control-plane",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::evaluate::of_report;
    use crate::status::testing::healthy_report;

    #[test]
    fn a_vip_needs_exactly_one_holder() {
        let said = |views: [(bool, Option<IpAddr>); 2]| {
            let node = |(name, (held_here, holder))| {
                let mut report = healthy_report(name);
                let health = Some("healthy".into());
                report.vips.push(VipReport {
                    address: [10, 0, 0, 9].into(),
                    held_here,
                    holder,
                    health,
                    bgp: vec![],
                    balanced_over: vec![],
                });
                of_report(report)
            };
            let nodes: Vec<_> = ["a", "b"].into_iter().zip(views).map(node).collect();
            problems(&nodes).map(|problem| problem.reason.to_string()).chain(lines(&nodes)).next().unwrap()
        };
        let (holds, hears, knows_nothing) =
            ((true, None), (false, Some([10, 0, 0, 2].into())), (false, None));
        assert_eq!(said([hears, holds]), "VIP 10.0.0.9 is held by b (healthy).");
        assert_eq!(said([knows_nothing, hears]), "VIP 10.0.0.9 is held by 10.0.0.2.");
        assert_eq!(said([holds, holds]), "VipHeldTwice");
        assert_eq!(said([knows_nothing, knows_nothing]), "VipNotHeld");
    }
}
