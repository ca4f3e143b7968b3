//! Pod blocks that hold a machine's address, the routes that a cloud refuses for them, and the pods that suffer.

use std::collections::HashMap;

use super::{Snapshot, components, logs};
use crate::finding::{Finding, Kind, count, some_of};
use crate::plan::Plan;
use crate::read::of_kind;
use crate::rules::layout::{self, Use};
use crate::value::Value;
use crate::{limits, net};

/// The cloud's own words on a node's route, from an Event.
fn refusals(snapshot: &Snapshot) -> Vec<(&str, &Value)> {
    let events =
        of_kind(&snapshot.objects, "Event").filter(|event| event.text_at("reason") == "FailedToCreateRoute");
    let about = |event| {
        let event: &Value = event;
        Some((
            event.at("involvedObject.name").or(event.at("regarding.name"))?.text()?,
            event.at("message").or(event.at("note"))?,
        ))
    };
    let mut refusals: Vec<_> = events.filter_map(about).collect();
    refusals.sort_by_key(|(node, _)| *node);
    refusals.dedup_by_key(|(node, _)| *node);
    refusals
}

pub fn explain(snapshot: &Snapshot, plan: &Plan, findings: &mut Vec<Finding>) {
    let (machines, refusals) = (layout::machines(plan), refusals(snapshot));
    let (mut hosts, networks): (Vec<&Use>, Vec<&Use>) =
        machines.iter().partition(|machine| net::host_bits(machine.range) == 0);
    hosts.sort_by_key(|host| host.range.addr());
    let nodes: HashMap<&str, _> = plan.nodes.iter().map(|node| (&*node.name, node)).collect();
    let blocks_are_used = plan.cnis.iter().all(|cni| cni.pool.is_unset());
    let is_reported = findings.iter().any(|finding| finding.kind == Kind::CidrOverlap);
    let others = plan.nodes.iter().filter(|node| {
        blocks_are_used && refusals.binary_search_by_key(&&*node.name, |(name, _)| name).is_err()
    });
    let unrefused: Vec<(&str, Option<&Value>)> =
        others.filter(|_| !is_reported).map(|node| (&*node.name, None)).collect();
    let mut own = Vec::new();
    for (name, refusal) in refusals.iter().map(|(name, message)| (*name, Some(*message))).chain(unrefused) {
        if own.len() == limits::FINDINGS {
            break;
        }
        let words = refusal.and_then(Value::text).unwrap_or("");
        let node = nodes.get(name).copied();
        let Some(block) = node
            .and_then(|node| node.block.get().copied())
            .or_else(|| words.split(' ').find_map(net::parse_range))
        else {
            continue;
        };
        let within = hosts[hosts.partition_point(|host| host.range.addr() < block.network())..].iter();
        let hits: Vec<&Use> = networks
            .iter()
            .filter(|network| net::overlap(block, network.range))
            .chain(within.take_while(|host| block.contains(&host.range)))
            .copied()
            .collect();
        let mut finding = match (hits.first(), refusal) {
            (Some(hit), _) => Finding::error(
                Kind::CidrOverlap,
                format!("the pod block of {name}, {block}, holds {}", hit.name),
            ),
            (None, Some(_)) if words.contains("invalid gateway") || words.contains("overlap") => {
                Finding::error(
                    Kind::CidrOverlap,
                    format!("the pod block of {name}, {block}, overlaps the cloud's own network"),
                )
            }
            (None, Some(_)) => Finding::warning(
                Kind::Unhealthy,
                format!("the cloud controller could not route {block} to {name}"),
            ),
            (None, None) => continue,
        };
        if let Some(refusal) = refusal {
            let reason = refusal.origin.span().map(|text| logs::excerpt(text, "invalid gateway"));
            finding = finding.label(
                reason.as_ref().unwrap_or(&refusal.origin),
                "FailedToCreateRoute: the cloud refuses its route",
            );
        }
        if let Some(node) = node {
            finding = finding.at(&node.block, "this node's pods get their addresses here");
        }
        if let Some(hit) = hits.first() {
            finding = finding.at(&hit.setting, format!("{} is {}", hit.name, net::show(hit.range)));
        }
        finding = victims(snapshot, name, finding);
        if finding.kind == Kind::CidrOverlap {
            let pool = layout::pools(plan).into_iter().find(|pool| pool.range.contains(&block));
            finding = match pool {
                Some(pool) if !hits.is_empty() => layout::illustrate(plan, finding, pool.range, &hits),
                _ => finding.help("move the pod range to where no node or subnet is; ranges cannot change under running pods, so rebuild the nodes"),
            };
        }
        own.push(finding);
    }
    if own.iter().any(|finding| finding.kind == Kind::CidrOverlap) {
        findings.retain(|finding| {
            finding.kind != Kind::CidrOverlap
                || !finding.topic.as_ref().is_some_and(|topic| topic.ends_with("machines"))
        });
    }
    findings.extend(own);
}

/// Adds the pods on a node that depend on its route and fail.
fn victims(snapshot: &Snapshot, node: &str, finding: Finding) -> Finding {
    let on_node = of_kind(&snapshot.objects, "Pod")
        .filter(|pod| pod.text_at("spec.nodeName") == node && pod.text_at("spec.hostNetwork") != "true");
    let (failing, others): (Vec<&Value>, Vec<&Value>) = on_node.partition(|pod| components::is_failing(pod));
    // A description lists a node's pods without their state.
    let (pods, how) = match failing.is_empty() {
        true => (
            others
                .into_iter()
                .filter(|pod| {
                    pod.at("status").is_none() && matches!(components::of_object(pod), None | Some("CoreDNS"))
                })
                .collect(),
            "depending on that route",
        ),
        false => (failing, "cut off from other nodes, and bound to time out"),
    };
    if pods.is_empty() {
        return finding;
    }
    let names: Vec<String> = pods
        .iter()
        .map(|pod| format!("{}/{}", pod.text_at("metadata.namespace"), pod.text_at("metadata.name")))
        .collect();
    let is_theirs =
        |name: &str| !name.starts_with("log/") || names.iter().any(|pod| name.contains(pod.as_str()));
    let timeout = snapshot.logs.iter().find(|line| {
        line.text().contains("i/o timeout")
            && logs::failed_dial(line.text()).is_some()
            && is_theirs(&line.source.name)
    });
    let finding =
        finding.note(format!("{} on {node}, {how}: {}", count(names.len(), "pod"), some_of(&names)));
    timeout.map_or(finding.clone(), |line| finding.label(&logs::excerpt(line, "dial tcp"), "the effect"))
}
