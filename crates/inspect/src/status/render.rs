//! A verdict as lines of text, whose number does not grow with the cluster.

use std::collections::{BTreeMap, BTreeSet};

use bootlace_model::report::{Problem, Reach, Report, SessionReport, Stage};

use super::verdict::{NodeVerdict, Verdict};
use super::vips;
use crate::text::{count, explained, some_of, table};

/// A cluster with more nodes lists only those that are unhealthy, and only this many.
const MOST_ROWS: usize = 20;
/// How many wordings of one reason are shown.
const MOST_WORDINGS: usize = 3;

pub fn cluster(verdict: &Verdict, all: bool) -> Vec<String> {
    let mut lines = Vec::new();
    let total = verdict.nodes.len();
    let rows: Vec<_> = match all || total <= MOST_ROWS {
        true => verdict.nodes.iter().map(row).collect(),
        false => unhealthy(verdict).into_iter().take(MOST_ROWS).map(row).collect(),
    };
    if !rows.is_empty() {
        let header =
            ["NODE", "STATE", "STAGES", "PEERS", "POD CIDRS", "API SERVER", "FOUND BY"].map(String::from);
        lines.extend(table(&[&[header], &rows[..]].concat()));
        if rows.len() < total {
            lines.push(format!("... and {} more; --all lists them", total - rows.len()));
        }
        lines.push(String::new());
    }
    lines.extend(vips::lines(&verdict.nodes));
    let warnings = verdict.nodes.iter().flat_map(|node| {
        node.report.iter().flat_map(|report| &report.warnings).map(|warning| (&*node.name, warning))
    });
    let errors =
        unhealthy(verdict).into_iter().flat_map(|node| node.problems.iter().map(|it| (&*node.name, it)));
    lines.extend(grouped("error", errors));
    lines.extend(verdict.problems.iter().flat_map(|problem| explained("error", problem)));
    lines.extend(grouped("warning", warnings));
    if total > 0 {
        if lines.last().is_some_and(|line| !line.is_empty()) {
            lines.push(String::new());
        }
        lines.extend(left_out(verdict));
        lines.extend(encryption(verdict));
        lines.push(summary(verdict));
    }
    lines
}

pub fn one_node(node: &NodeVerdict) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(report) = &node.report {
        lines.extend(details(report));
        lines.push(String::new());
    }
    lines.extend(vips::lines(std::slice::from_ref(node)));
    lines.extend(node.problems.iter().flat_map(|problem| explained("error", problem)));
    let warnings = node.report.iter().flat_map(|report| &report.warnings);
    lines.extend(warnings.flat_map(|warning| explained("warning", warning)));
    let state = match node {
        NodeVerdict { left_out: true, .. } => "left out by the DaemonSet's nodeSelector or affinity",
        NodeVerdict { healthy: true, .. } => "healthy",
        _ => "unhealthy",
    };
    lines.push(format!("Node {} is {state}.", node.name));
    lines
}

/// One line on what is being waited for.
pub fn progress(verdict: &Verdict) -> String {
    let unhealthy = unhealthy(verdict);
    let of_a_node =
        unhealthy.first().and_then(|node| Some(format!("{}: {}", node.name, node.problems.first()?.message)));
    let first = of_a_node.or_else(|| Some(verdict.problems.first()?.message.clone())).unwrap_or_default();
    match selected(verdict) {
        0 => first,
        total => format!("{} of {total} healthy; {first}", total - unhealthy.len()),
    }
}

fn unhealthy(verdict: &Verdict) -> Vec<&NodeVerdict> {
    let mut nodes: Vec<_> = verdict.nodes.iter().filter(|node| !node.healthy).collect();
    nodes.sort_by_key(|node| node.step);
    nodes
}

/// How many nodes should run an agent.
fn selected(verdict: &Verdict) -> usize {
    verdict.nodes.iter().filter(|node| !node.left_out).count()
}

fn left_out(verdict: &Verdict) -> Option<String> {
    let names: Vec<_> = verdict.nodes.iter().filter(|node| node.left_out).map(|node| &*node.name).collect();
    (!names.is_empty())
        .then(|| format!("Left out by the DaemonSet's nodeSelector or affinity: {}.", some_of(&names)))
}

fn summary(verdict: &Verdict) -> String {
    let nodes = count(selected(verdict), "node");
    if verdict.healthy {
        let versions: BTreeSet<_> =
            verdict.nodes.iter().filter_map(|node| Some(&*node.report.as_ref()?.version)).collect();
        return format!("Bootlace {} is healthy on {nodes}.", some_of(&Vec::from_iter(versions)));
    }
    match unhealthy(verdict).len() {
        0 => format!("Unhealthy: the cluster has {}.", count(verdict.problems.len(), "problem")),
        unhealthy => {
            format!("Unhealthy: {unhealthy} of {nodes}. `bootlace status --node NAME` shows one in full.")
        }
    }
}

/// Says nothing of a cluster on which no node encrypts.
fn encryption(verdict: &Verdict) -> Option<String> {
    let mut nodes = BTreeMap::new();
    // An agent that is still starting does not know yet.
    let knows = |report: &&Report| report.waiting_on().is_none_or(|waiting| waiting.stage > Stage::Datapath);
    for report in verdict.nodes.iter().filter_map(|node| node.report.as_ref()).filter(knows) {
        *nodes.entry(report.encryption).or_default() += 1;
    }
    nodes.keys().any(Option::is_some).then(|| {
        let kinds = nodes.iter().map(|(kind, number)| {
            format!("{} on {}", kind.map_or("none".into(), |kind| kind.to_string()), count(*number, "node"))
        });
        format!("Encryption: {}.", Vec::from_iter(kinds).join(", "))
    })
}

fn row(node: &NodeVerdict) -> [String; 7] {
    let of_report =
        |cell: fn(&Report) -> Option<String>| node.report.as_ref().and_then(cell).unwrap_or("-".into());
    [
        node.name.clone(),
        match node.problems.first() {
            Some(problem) => problem.reason.to_string(),
            None if node.left_out => "left out".into(),
            None => "ok".into(),
        },
        of_report(|report| {
            Some(format!(
                "{}/{}",
                report.stages.iter().filter(|stage| stage.done).count(),
                report.stages.len()
            ))
        }),
        of_report(|report| Some(format!("{}/{}", reached(report), report.peers.len()))),
        of_report(pod_cidrs),
        of_report(|report| Some(report.api.as_ref()?.address.clone())),
        of_report(|report| Some(report.api.as_ref()?.found_by.clone())),
    ]
}

fn reached(report: &Report) -> usize {
    report.peers.iter().filter(|peer| peer.reach == Reach::Reached).count()
}

fn pod_cidrs(report: &Report) -> Option<String> {
    let pod_cidrs: Vec<_> = report.pod_cidrs.iter().map(ToString::to_string).collect();
    (!pod_cidrs.is_empty()).then(|| pod_cidrs.join(","))
}

fn details(report: &Report) -> Vec<String> {
    let api = report.api.as_ref().map(|api| format!("{}, found by {}", api.address, api.found_by));
    let peers =
        format!("{} of {} probed, {} reached", report.peers.len(), report.peer_count, reached(report));
    let session = |it: &SessionReport| match it.established {
        true => format!("{} has {}", it.peer, count(it.route_count, "route")),
        false => format!("{} is down", it.peer),
    };
    let sessions = Vec::from_iter(report.bgp.iter().map(session));
    let facts = [
        ("Version", Some(report.version.clone())),
        ("API server", api),
        (
            "Pod CIDRs",
            pod_cidrs(report).map(|pod_cidrs| format!("{pod_cidrs} ({} in use)", report.addresses_in_use)),
        ),
        ("Pod MTU", report.pod_mtu.map(|mtu| mtu.to_string())),
        ("Encryption", report.encryption.map(|kind| kind.to_string())),
        ("Peers", Some(peers)),
        ("BGP", (!sessions.is_empty()).then(|| sessions.join("; "))),
        (
            "Announces",
            (!report.announced.is_empty())
                .then(|| Vec::from_iter(report.announced.iter().map(ToString::to_string)).join(", ")),
        ),
    ];
    let mut lines = table(&facts.map(|(name, value)| [name.into(), value.unwrap_or("-".into())]));
    lines.push(String::new());
    lines.extend(report.stages.iter().map(|stage| {
        let state = match (stage.done, &stage.problem) {
            (true, _) => "done",
            (false, Some(_)) => "STUCK",
            (false, None) => "waits",
        };
        format!("  {state:<5}  {}", stage.stage)
    }));
    if !report.peers.is_empty() {
        let peers = report.peers.iter().map(|peer| {
            let reach = format!("{:?}", peer.reach).to_lowercase();
            [peer.node.clone(), peer.underlay.to_string(), peer.path.clone(), reach, peer.why.clone()]
        });
        let header = ["PEER", "ADDRESS", "PATH", "PROBE", "WHY THIS PATH"].map(String::from);
        lines.push(String::new());
        lines.extend(table(&[header].into_iter().chain(peers).collect::<Vec<_>>()));
    }
    lines
}

/// Says each problem once, with the nodes that have it, in the order of first appearance. The fix
/// is the first node's.
fn grouped<'a>(label: &str, problems: impl Iterator<Item = (&'a str, &'a Problem)>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut rest: Vec<_> = problems.collect();
    while let Some(&(_, first)) = rest.first() {
        let mut alike: Vec<_> = rest.extract_if(.., |(_, problem)| problem.reason == first.reason).collect();
        for _ in 0..MOST_WORDINGS {
            let Some(&(_, wording)) = alike.first() else { break };
            let nodes: Vec<_> = alike
                .extract_if(.., |(_, problem)| problem.message == wording.message)
                .map(|(node, _)| node)
                .collect();
            lines.extend(explained(&format!("{label} on {}", some_of(&nodes)), wording));
        }
        if !alike.is_empty() {
            let nodes = Vec::from_iter(alike.iter().map(|(node, _)| *node).collect::<BTreeSet<_>>());
            lines.push(format!("{label} on {}: more of the kind {}", some_of(&nodes), first.reason));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use bootlace_model::reason::Reason;
    use bootlace_model::report::Encryption;

    use super::*;
    use crate::status::evaluate::of_report;
    use crate::status::testing::healthy_report;

    fn nodes(total: usize, edit: impl Fn(usize, &mut Report)) -> Verdict {
        let node = |number| {
            let mut report = healthy_report(&format!("n{number}"));
            edit(number, &mut report);
            of_report(report)
        };
        Verdict::new(Vec::new(), (0..total).map(node).collect())
    }

    #[test]
    fn a_healthy_cluster_is_brief() {
        assert_eq!(
            cluster(&nodes(1, |_, _| {}), false),
            [
                "NODE  STATE  STAGES  PEERS  POD CIDRS     API SERVER      FOUND BY",
                "n0    ok     7/7     1/1    10.42.0.0/24  127.0.0.1:6443  a loopback port",
                "",
                "Bootlace 0.1.0 is healthy on 1 node.",
            ]
        );
        assert_eq!(cluster(&nodes(500, |_, _| {}), false), ["Bootlace 0.1.0 is healthy on 500 nodes."]);
        assert_eq!(cluster(&nodes(500, |_, _| {}), true).len(), 503);
    }

    #[test]
    fn nodes_that_are_left_out_are_shown_and_not_counted() {
        let mut verdict = nodes(1, |_, _| {});
        verdict.nodes.push(NodeVerdict::left_out("win".into()));
        let lines = cluster(&verdict, false);
        assert!(lines[2].starts_with("win   left out  -"), "{lines:#?}");
        assert_eq!(
            lines[4..],
            [
                "Left out by the DaemonSet's nodeSelector or affinity: win.",
                "Bootlace 0.1.0 is healthy on 1 node."
            ]
        );
    }

    #[test]
    fn each_kind_of_encryption_is_counted() {
        let kinds = [Some(Encryption::Kernel), None, Some(Encryption::Fallback), Some(Encryption::Kernel)];
        let lines = cluster(&nodes(4, |number, report| report.encryption = kinds[number]), false);
        assert_eq!(
            lines[lines.len() - 2],
            "Encryption: none on 1 node, WireGuard in the kernel on 2 nodes, WireGuard in the agent (the fallback) on 1 node."
        );
    }

    #[test]
    fn five_hundred_faults_fit_on_a_screen_with_the_earliest_first() {
        let verdict = nodes(500, |number, report| {
            report.problems.push(Problem::new(
                Reason::MapFull,
                format!("map {} is full", number % 100),
                "raise it",
            ));
            if number == 499 {
                report.stages[2].done = false;
                report.stages[2].problem =
                    Some(Problem::new(Reason::NoPodRange, "no pod CIDR", "set ipam.pool"));
            }
        });
        let lines = cluster(&verdict, false);
        assert!(lines.len() < 40, "{lines:#?}");
        assert!(lines[1].starts_with("n499  NoPodRange  6/7"), "{lines:#?}");
        let errors: Vec<_> = lines.iter().filter(|line| line.starts_with("error")).collect();
        assert_eq!(
            errors[..2],
            ["error on n499: no pod CIDR", "error on n499, n99, n199, n299, n399: map 99 is full"]
        );
        assert!(errors[4].ends_with("and 480 more: more of the kind MapFull"), "{errors:#?}");
    }
}
