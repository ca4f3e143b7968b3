use bootlace_model::report::Report;

use super::*;
use crate::status::testing::healthy_report;
use crate::status::verdict::Step;

const SILENT: (Reach, Reason) = (Reach::Silent, Reason::PeerSilent);
const BLOCKED: (Reach, Reason) = (Reach::Blocked, Reason::PodPathBlocked);
const TOO_BIG: (Reach, Reason) = (Reach::Blocked, Reason::PathMtuTooSmall);

/// Nodes `n0`, `n1` and so on, all healthy until a test says otherwise.
struct Cluster {
    nodes: Vec<NodeVerdict>,
    heartbeats: Heartbeats,
}

impl Cluster {
    /// Each node probes 16 others at most, as agents do.
    fn of(size: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let node = |index| {
            let name = format!("n{index}");
            let mut report = Report { pod_mtu: Some(1450), ..healthy_report(&name) };
            let peers = random.choose_multiple((0..size).filter(|peer| *peer != index), 16).into_iter();
            report.peers = peers
                .map(|peer| PeerReport { node: format!("n{peer}"), ..report.peers[0].clone() })
                .collect();
            let (problems, report) = (Vec::new(), Some(report));
            NodeVerdict { name, healthy: true, left_out: false, problems, report, step: Step::Running }
        };
        Self { nodes: (0..size).map(node).collect(), heartbeats: Heartbeats::new() }
    }

    /// Fails the probes for which `is_lost(from, to)`.
    fn losing(mut self, (reach, reason): (Reach, Reason), is_lost: impl Fn(usize, usize) -> bool) -> Self {
        for (from, node) in self.nodes.iter_mut().enumerate() {
            for peer in node.report.iter_mut().flat_map(|report| &mut report.peers) {
                if is_lost(from, peer.node[1..].parse().unwrap()) {
                    peer.reach = reach;
                    peer.problem =
                        Some(Problem::new(reason.clone(), format!("{} is lost", peer.node), "mend it"));
                }
            }
        }
        self
    }

    /// Makes the Leases readable.
    fn overdue(mut self, nodes: &[usize]) -> Self {
        let heartbeat = |index| {
            if nodes.contains(&index) { Heartbeat::Overdue { seconds: 16 } } else { Heartbeat::OnTime }
        };
        self.heartbeats =
            (0..self.nodes.len()).map(|index| (format!("n{index}"), heartbeat(index))).collect();
        self
    }

    fn pod_mtu(mut self, node: usize, mtu: u32) -> Self {
        self.nodes[node].report.as_mut().unwrap().pod_mtu = Some(mtu);
        self
    }

    fn unhealthy(mut self) -> Vec<NodeVerdict> {
        attribute(&mut self.nodes, &self.heartbeats);
        assert!(self.nodes.iter().all(|node| node.healthy == node.problems.is_empty()));
        self.nodes.into_iter().filter(|node| !node.healthy).collect()
    }

    fn at_fault(self) -> Vec<String> {
        self.unhealthy().iter().map(|node| format!("{} {}", node.name, node.problems[0].reason)).collect()
    }
}

#[test]
fn a_node_that_loses_power_fails_alone_with_or_without_leases() {
    for size in [2, 3, 500] {
        let cluster = || Cluster::of(size).losing(SILENT, |_, to| to == 1);
        assert_eq!(cluster().overdue(&[1]).at_fault(), ["n1 NodeLost"]);
        assert_eq!(cluster().overdue(&[]).at_fault(), ["n1 NodeUnreachable"]);
        assert_eq!(cluster().at_fault(), ["n1 NodeUnreachable"]);
    }
}

#[test]
fn a_dead_nodes_last_report_is_discarded() {
    let dead = Cluster::of(3).losing(SILENT, |_, to| to == 1).overdue(&[1]).unhealthy().remove(0);
    assert!(dead.report.is_none());
    assert_eq!(
        dead.problems[0].message,
        "the node answers no probe from n0, n2, and its kubelet's last heartbeat was 16 s ago"
    );
}

#[test]
fn dead_nodes_do_not_outvote_a_survivor() {
    let cluster = || Cluster::of(3).losing(SILENT, |from, _| from == 0);
    assert_eq!(cluster().overdue(&[1, 2]).at_fault(), ["n1 NodeLost", "n2 NodeLost"]);
    assert_eq!(cluster().at_fault(), ["n1 NodeUnreachable", "n2 NodeUnreachable"]);
}

#[test]
fn the_lease_decides_between_two_nodes_that_miss_each_other() {
    let cluster = || Cluster::of(2).losing(SILENT, |_, _| true);
    assert_eq!(cluster().overdue(&[0]).at_fault(), ["n0 NodeLost"]);
    assert_eq!(cluster().overdue(&[0, 1]).at_fault(), ["n0 PeerSilent", "n1 PeerSilent"]);
    assert_eq!(cluster().at_fault(), ["n0 PeerSilent", "n1 PeerSilent"]);
}

#[test]
fn a_late_kubelet_fails_no_node_that_answers() {
    assert_eq!(Cluster::of(3).overdue(&[1]).at_fault(), [""; 0]);
}

#[test]
fn a_node_behind_a_firewall_fails_alone() {
    for size in [3, 4, 500] {
        let cluster = |loss| Cluster::of(size).losing(loss, |from, to| from == 2 || to == 2);
        assert_eq!(cluster(BLOCKED).at_fault(), ["n2 PodPathBlocked"]);
        assert_eq!(cluster(SILENT).overdue(&[]).at_fault(), ["n2 PeerSilent"]);
        // Either side may notice first.
        assert_eq!(Cluster::of(size).losing(BLOCKED, |from, _| from == 2).at_fault(), ["n2 PodPathBlocked"]);
        assert_eq!(Cluster::of(size).losing(BLOCKED, |_, to| to == 2).at_fault(), ["n2 PodPathBlocked"]);
    }
}

#[test]
fn a_fault_of_the_network_singles_out_nobody() {
    assert_eq!(Cluster::of(3).losing(BLOCKED, |_, _| true).at_fault().len(), 3);
    assert_eq!(Cluster::of(100).losing(SILENT, |_, _| true).overdue(&[]).at_fault().len(), 100);
    let one_path = Cluster::of(4).losing(BLOCKED, |from, to| from + to == 1);
    assert_eq!(one_path.at_fault(), ["n0 PodPathBlocked", "n1 PodPathBlocked"]);
}

#[test]
fn the_node_whose_mtu_is_too_small_is_named() {
    for size in [2, 3, 500] {
        let one_way = Cluster::of(size).losing(TOO_BIG, |_, to| to == 1);
        let both_ways = Cluster::of(size).losing(TOO_BIG, |from, to| from == 1 || to == 1);
        for cluster in [one_way, both_ways] {
            assert_eq!(cluster.pod_mtu(1, 1230).at_fault(), ["n1 PathMtuTooSmall"]);
        }
    }
    // If only its switch port is too small, the node's own MTU is like the others'.
    assert_eq!(
        Cluster::of(3).losing(TOO_BIG, |from, to| from == 1 || to == 1).at_fault(),
        ["n1 PathMtuTooSmall"]
    );
    assert_eq!(
        Cluster::of(3).losing(TOO_BIG, |_, to| to == 1).pod_mtu(1, 1230).unhealthy()[0].problems[0].message,
        "probes fail between n1 and n0, n2; n0 reports: n1 is lost; the pod MTU is 1230 on n1, and 1450 elsewhere"
    );
}

#[test]
fn peers_are_not_blamed_for_a_node_without_an_agent() {
    let mut cluster = Cluster::of(2).losing(BLOCKED, |from, _| from == 0);
    cluster.nodes[1] = NodeVerdict::without_report("n1".into(), Problem::new(Reason::AgentExited, "", ""));
    assert_eq!(cluster.at_fault(), ["n1 AgentExited"]);
}

#[test]
fn a_failed_probe_always_fails_some_node() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let lost: Vec<_> = (0..16).map(|_| random.u8(..6)).collect();
        let mut cluster = Cluster::of(4).overdue(&[random.usize(..6), random.usize(..6)]).pod_mtu(0, 1230);
        for (kind, loss) in (0..).zip([SILENT, BLOCKED, TOO_BIG]) {
            cluster = cluster.losing(loss, |from, to| lost[from * 4 + to] == kind);
        }
        let any_failed = (0..16).any(|probe| probe / 4 != probe % 4 && lost[probe] < 3);
        assert_eq!(!cluster.at_fault().is_empty(), any_failed, "{lost:?}");
    }
}
