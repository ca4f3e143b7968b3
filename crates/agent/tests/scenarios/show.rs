//! The node's plans and status, as lines of text.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use anyhow::{Result, bail};
use bootlace_model::host::Route;
use bootlace_model::net::Protocol;
use bootlace_model::node::{NodeState, Status};
use bootlace_model::policy::{Direction, Role};

pub fn table(node: &NodeState, what: &str) -> Result<Vec<String>> {
    let lines: Vec<_> = match what {
        "routes" => node.host.own_routes.values().map(|it| route(node, it)).collect(),
        "ranges" => (node.network.ranges.iter())
            .map(|(net, range)| format!("{net} {:?}, source NAT {:?}", range.kind, range.source_nat))
            .collect(),
        "frontends" => frontends(node),
        "announced" => announced(node),
        "mtu" => vec![node.network.pod_mtu.to_string()],
        "status" => status(node),
        _ => bail!("there is no such table"),
    };
    Ok(if lines.is_empty() { vec!["(none)".into()] } else { lines })
}

/// All that would be in the kernel.
pub fn everything(node: &NodeState) -> Result<Vec<String>> {
    let policy = node.policy_tables();
    let sizes =
        [policy.subjects.entries().len(), policy.identities.entries().len(), policy.verdicts.entries().len()];
    let mut lines = vec![format!("policy entries {sizes:?}, {} gateways", node.network.gateways.len())];
    for what in ["routes", "ranges", "frontends", "announced", "mtu"] {
        lines.extend(table(node, what)?);
    }
    Ok(lines)
}

/// What this node's policy tables say of a TCP connection.
pub fn verdict(node: &NodeState, from: IpAddr, to: IpAddr, port: u16) -> String {
    let ends = [(from, Direction::Egress, to), (to, Direction::Ingress, from)];
    let denial = |(own, direction, peer)| {
        let verdict =
            node.policy_tables().verdict((own, direction), (peer, Role::Any), (port, Protocol::Tcp).into());
        let rule = verdict.filter(|it| !it.allowed)?.rule.as_ref().map(|rule| format!(": {rule}"));
        Some(format!("denied by {direction:?}{}", rule.unwrap_or_default()))
    };
    ends.into_iter().find_map(denial).unwrap_or("allowed".into())
}

fn route(node: &NodeState, route: &Route) -> String {
    let Some(hop) = route.next_hops.first() else { return format!("{} unreachable", route.destination) };
    let device = match node.endpoints.all.get(&hop.device) {
        Some(endpoint) => format!("of {}", endpoint.pod),
        None => node.host.devices[&hop.device].name.clone(),
    };
    let via = hop.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
    format!("{}{via} dev {device}", route.destination)
}

fn announced(node: &NodeState) -> Vec<String> {
    let candidacies = node.announce.candidacies.iter().map(|(address, candidacy)| {
        let devices =
            Vec::from_iter(candidacy.links.iter().map(|link| &*node.host.devices[&link.index].name));
        let role =
            if candidacy.may_claim { format!("rank {}", candidacy.rank) } else { "only keeps it".into() };
        format!("{address} on {}: {:?}, {role}", devices.join(" "), candidacy.fitness)
    });
    candidacies.chain(node.announce.routes.keys().map(|route| format!("{route} by BGP"))).collect()
}

fn frontends(node: &NodeState) -> Vec<String> {
    let (table, keys): (_, HashSet<_>) = (&node.cluster.services, node.cluster.services.keys().collect());
    let frontends: BTreeMap<_, _> = table.frontends(&keys).filter_map(|(key, it)| Some((key, it?))).collect();
    let line = |(key, frontend): (_, bootlace_model::services::Frontend)| {
        let outside = frontend.outside_backends.map(|backends| format!(", from outside {backends:?}"));
        format!("{key} -> {:?}{}", frontend.backends, outside.unwrap_or_default())
    };
    frontends.into_iter().map(line).collect()
}

fn status(node: &NodeState) -> Vec<String> {
    let Status { report, condition, .. } = node.status(&Status::default());
    let mut lines = vec![match report.waiting_on() {
        Some(waiting) => format!("waiting for: {}", waiting.stage),
        None => if report.is_healthy() { "healthy" } else { "failing" }.into(),
    }];
    lines.extend(condition.filter(|(it, _)| it.unavailable).map(|_| "sets NetworkUnavailable".into()));
    lines.extend(
        report.peers.iter().map(|peer| format!("peer {}: {}, {:?}", peer.node, peer.path, peer.reach)),
    );
    let of_stages = report.stages.iter().filter_map(|stage| stage.problem.as_ref());
    let of_peers = report.peers.iter().filter_map(|peer| peer.problem.as_ref());
    let problems = of_stages.chain(of_peers).chain(&report.problems).chain(&report.warnings);
    lines.extend(problems.map(|problem| format!("{}: {}", problem.reason, problem.message)));
    lines
}
