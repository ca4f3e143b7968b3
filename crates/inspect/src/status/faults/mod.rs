//! Decides which end of each failed probe is at fault, from the reports of all nodes.
//!
//! An agent knows only that a peer does not answer, and a dead node's last report stays healthy. Taken one by
//! one, reports would therefore blame the survivors. Where nothing tells two ends apart, the prober keeps its problem.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use bootlace_model::reason::Reason;
use bootlace_model::report::{PeerReport, Problem, Reach};

use super::heartbeat::{Heartbeat, Heartbeats};
use super::verdict::NodeVerdict;
use crate::text::some_of;

/// Adds each failed probe to the problems of the node at fault.
pub fn attribute(nodes: &mut [NodeVerdict], heartbeats: &Heartbeats) {
    let Findings { down, problems } = Evidence::new(nodes, heartbeats).findings();
    for (index, problem) in down {
        let node = &mut nodes[index];
        match heartbeats.get(&node.name) {
            Some(Heartbeat::OnTime) => node.fail(problem),
            _ => *node = NodeVerdict::without_report(node.name.clone(), problem),
        }
    }
    for (index, problem) in problems {
        nodes[index].fail(problem);
    }
}

/// Problems, each with the index of its node.
struct Findings {
    down: Vec<(usize, Problem)>,
    problems: Vec<(usize, Problem)>,
}

/// One line of a report's peers. Nodes are named by their index.
#[derive(Clone, Copy)]
struct Probe<'a> {
    from: usize,
    /// `None` if the peer is not among the nodes.
    to: Option<usize>,
    result: &'a PeerReport,
}

impl Probe<'_> {
    fn has_failed(&self) -> bool {
        matches!(self.result.reach, Reach::Blocked | Reach::Silent)
    }

    fn problem(&self) -> Problem {
        self.result.problem.clone().unwrap_or_else(|| {
            let message = format!("no probe to {} has been answered yet", self.result.node);
            Problem::new(Reason::PeerNotProbed, message, "wait a few seconds")
        })
    }
}

/// A node's paths to other nodes, whichever end probes them.
#[derive(Clone, Copy, Default)]
struct Paths {
    broken: usize,
    total: usize,
}

impl Paths {
    /// Shares are compared, not counts, since in a large cluster each node is probed by a random number of others.
    fn is_worse_than(self, other: Self) -> bool {
        self.broken * 2 > self.total && self.broken * other.total > other.broken * self.total
    }
}

struct Evidence<'a> {
    nodes: &'a [NodeVerdict],
    heartbeats: &'a Heartbeats,
    probes: Vec<Probe<'a>>,
}

impl<'a> Evidence<'a> {
    fn new(nodes: &'a [NodeVerdict], heartbeats: &'a Heartbeats) -> Self {
        let indices: HashMap<_, _> =
            nodes.iter().enumerate().map(|(index, node)| (&*node.name, index)).collect();
        let mut probes = Vec::new();
        for (from, node) in nodes.iter().enumerate() {
            let results = node.report.iter().flat_map(|report| &report.peers);
            probes.extend(results.map(|result| Probe {
                from,
                to: indices.get(&*result.node).copied(),
                result,
            }));
        }
        // Only Bootlace's datapath answers probes.
        probes.retain(|probe| probe.to.is_none_or(|to| !nodes[to].left_out));
        Self { nodes, heartbeats, probes }
    }

    fn findings(mut self) -> Findings {
        let down = self.down_nodes();
        self.probes.retain(|probe| {
            !down.contains_key(&probe.from) && probe.to.is_none_or(|to| !down.contains_key(&to))
        });

        let paths = self.paths();
        let mut undecided = Vec::new();
        let mut blamed = BTreeMap::<usize, Vec<Probe>>::new();
        for probe in self.probes.iter().filter(|probe| probe.result.reach != Reach::Reached) {
            match self.end_at_fault(probe, &paths) {
                Some(node) => blamed.entry(node).or_default().push(*probe),
                None => undecided.push((probe.from, probe.problem())),
            }
        }
        let blamed = blamed.iter().map(|(node, probes)| (*node, self.explain_paths(*node, probes)));
        Findings {
            down: down.iter().map(|(node, probers)| (*node, self.explain_down(*node, probers))).collect(),
            problems: blamed.chain(undecided).collect(),
        }
    }

    /// Nodes whose report is out of date and which no current report reaches, with those that found them silent.
    fn down_nodes(&self) -> BTreeMap<usize, BTreeSet<usize>> {
        let outdated = self.outdated_reports();
        let current = || self.probes.iter().filter(|probe| !outdated.contains(&probe.from));
        let answering =
            current().filter(|probe| matches!(probe.result.reach, Reach::Reached | Reach::Blocked));
        let answering: BTreeSet<_> = answering.filter_map(|probe| probe.to).collect();
        let mut down = BTreeMap::<_, BTreeSet<_>>::new();
        for probe in current().filter(|probe| probe.result.reach == Reach::Silent) {
            if let Some(to) = probe.to.filter(|to| outdated.contains(to) && !answering.contains(to)) {
                down.entry(to).or_default().insert(probe.from);
            }
        }
        down
    }

    /// The nodes with a report that has missed something. Probes are round trips, so a live node that is silent
    /// to a peer soon reports that peer too.
    fn outdated_reports(&self) -> BTreeSet<usize> {
        let is_overdue = |node: usize| matches!(self.heartbeat(node), Some(Heartbeat::Overdue { .. }));
        let has_failed: HashMap<_, _> =
            self.probes.iter().map(|probe| ((probe.from, probe.to), probe.has_failed())).collect();
        let with_failures: BTreeSet<_> =
            self.probes.iter().filter(|probe| probe.has_failed()).map(|probe| probe.from).collect();
        // In a large cluster it may not probe that peer, but it then misses those that it does probe.
        let is_aware = |node, peer| {
            has_failed.get(&(node, Some(peer))).copied().unwrap_or_else(|| with_failures.contains(&node))
        };
        let silent =
            self.probes.iter().filter(|probe| probe.result.reach == Reach::Silent && !is_overdue(probe.from));
        let unaware = silent.filter_map(|probe| probe.to.filter(|to| !is_aware(*to, probe.from)));
        let overdue = (0..self.nodes.len()).filter(|node| is_overdue(*node));
        overdue.chain(unaware).filter(|node| self.nodes[*node].report.is_some()).collect()
    }

    fn paths(&self) -> Vec<Paths> {
        let mut is_broken = HashMap::<_, bool>::new();
        for probe in self.probes.iter().filter(|probe| probe.result.reach != Reach::Probing) {
            if let Some(to) = probe.to {
                *is_broken.entry([probe.from.min(to), probe.from.max(to)]).or_default() |= probe.has_failed();
            }
        }
        let mut paths = vec![Paths::default(); self.nodes.len()];
        for (ends, is_broken) in is_broken {
            for end in ends {
                paths[end].total += 1;
                paths[end].broken += usize::from(is_broken);
            }
        }
        paths
    }

    fn end_at_fault(&self, probe: &Probe, paths: &[Paths]) -> Option<usize> {
        let (from, to) = (probe.from, probe.to.filter(|_| probe.has_failed())?);
        if self.nodes[to].report.is_none() {
            return Some(to);
        }
        let mtus = self.pod_mtu(from).zip(self.pod_mtu(to));
        match mtus
            .filter(|_| probe.problem().reason == Reason::PathMtuTooSmall)
            .map(|(own, peer)| own.cmp(&peer))
        {
            Some(Ordering::Less) => Some(from),
            Some(Ordering::Greater) => Some(to),
            _ if paths[to].is_worse_than(paths[from]) => Some(to),
            _ if paths[from].is_worse_than(paths[to]) => Some(from),
            _ => None,
        }
    }

    fn explain_down(&self, node: usize, probers: &BTreeSet<usize>) -> Problem {
        let silent = format!("the node answers no probe from {}", self.names(probers));
        let fix = "check that the node has power, and that its link and firewall let other nodes reach it";
        match self.heartbeat(node) {
            Some(Heartbeat::Overdue { seconds }) => {
                let message = format!("{silent}, and its kubelet's last heartbeat was {seconds} s ago");
                Problem::new(Reason::NodeLost, message, fix)
            }
            _ => Problem::new(Reason::NodeUnreachable, silent, fix),
        }
    }

    /// One problem for all of a node's broken paths. A peer's words are preferred, since they name this node.
    fn explain_paths(&self, node: usize, probes: &[Probe]) -> Problem {
        let other_end = |probe: &Probe| if probe.from == node { probe.to } else { Some(probe.from) };
        let peers: BTreeSet<_> = probes.iter().filter_map(other_end).collect();
        let example = probes.iter().find(|probe| probe.from != node).unwrap_or(&probes[0]);
        let Problem { reason, message, fix } = example.problem();
        // The node's own advice knows its firewall.
        let own = probes
            .iter()
            .filter(|probe| probe.from == node)
            .map(Probe::problem)
            .find(|it| it.reason == reason);
        let fix = own.map_or(fix, |own| own.fix);
        let (name, names) = (&self.nodes[node].name, self.names(&peers));
        let mut message = format!(
            "probes fail between {name} and {names}; {} reports: {message}",
            self.nodes[example.from].name
        );
        if reason == Reason::PathMtuTooSmall
            && let Some(own) = self.pod_mtu(node)
            && let Some(theirs) =
                peers.iter().filter_map(|peer| self.pod_mtu(*peer)).max().filter(|mtu| *mtu > own)
        {
            message += &format!("; the pod MTU is {own} on {name}, and {theirs} elsewhere");
        }
        Problem::new(reason, message, fix)
    }

    fn heartbeat(&self, node: usize) -> Option<Heartbeat> {
        self.heartbeats.get(&self.nodes[node].name).copied()
    }

    fn pod_mtu(&self, node: usize) -> Option<u32> {
        self.nodes[node].report.as_ref()?.pod_mtu
    }

    fn names(&self, nodes: &BTreeSet<usize>) -> String {
        some_of(&Vec::from_iter(nodes.iter().map(|node| &*self.nodes[*node].name)))
    }
}

#[cfg(test)]
mod tests;
