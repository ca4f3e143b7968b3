use std::net::IpAddr;
use std::time::Duration;

use super::*;
use crate::host::{Device, Host, NextHop, Route, Snapshot};
use crate::network::{Facts, LocalNode, Path, Plan};
use crate::objects::{Name, Node, NodeClaim};
use crate::reason::Reason;
use crate::report::{PeerReport, Reach};
use crate::settings::Settings;

const ROUND: Duration = Duration::from_millis(100);

fn name(number: u8) -> Name {
    Name::new("", &format!("n{number}"))
}

fn underlay(number: u8) -> IpAddr {
    [172, 30, 0, number].into()
}

/// The node that a probe is sent to.
fn target(probe: &Probe) -> u8 {
    let IpAddr::V4(address) = probe.destination else { unreachable!() };
    match address.octets() {
        [172, 30, 0, number] | [10, 42, number, 1] => number,
        other => panic!("{other:?}"),
    }
}

fn is_native(probe: &Probe) -> bool {
    matches!(probe.path, ProbePath::Native(_))
}

/// One node's view of a cluster on one link.
#[derive(Default)]
struct Prober {
    now: Duration,
    plan: Plan,
    monitor: Monitor,
    /// Each with the time at which it is known.
    outcomes: Vec<(Duration, Request, Outcome)>,
    sent: Vec<Probe>,
}

impl Prober {
    fn new(me: u8, size: u8) -> Self {
        let pod_cidrs = |number: u8| vec![format!("10.42.{number}.0/24").parse().unwrap()];
        let node = |number: u8| {
            let claim = NodeClaim {
                underlay: vec![underlay(number)],
                pod_cidrs: pod_cidrs(number),
                ..NodeClaim::default()
            };
            (name(number), Node { pod_cidrs: pod_cidrs(number), claim, ..Node::default() })
        };
        let own = ipnet::IpNet::new_assert(underlay(me), 16);
        let host = Host::from(Snapshot {
            devices: vec![Device { index: 2, mtu: 1500, addresses: vec![own.into()], ..Device::default() }],
            routes: vec![Route { metric: 0, ..Route::own(own.trunc(), Some(NextHop::on_link(2)), None) }],
            ..Snapshot::default()
        });
        let facts = Facts {
            settings: &Settings::default(),
            me: &name(me),
            local: &LocalNode {
                underlay: vec![underlay(me)],
                pod_cidrs: pod_cidrs(me),
                ..LocalNode::default()
            },
            nodes: &(1..=size).map(node).collect(),
            host: &host,
        };
        let mut prober = Self { plan: Plan::new(&facts, |_| None), ..Self::default() };
        prober.monitor.follow(&facts, &prober.plan, Duration::ZERO);
        prober
    }

    /// Like the agent, it wakes only for an outcome or a deadline.
    fn run(&mut self, seconds: f32, passes: impl Fn(&Probe) -> bool) -> &mut Self {
        self.sent.clear();
        let end = self.now + Duration::from_millis((seconds * 1000.0).round() as u64);
        while self.now < end {
            for (_, request, outcome) in self.outcomes.extract_if(.., |(at, ..)| *at <= self.now) {
                self.monitor.record(&request, outcome);
            }
            let is_due = self.monitor.next_deadline().is_some_and(|due| due <= self.now);
            for request in if is_due { self.monitor.advance(self.now) } else { Vec::new() } {
                self.sent.push(request.probe);
                self.outcomes.push(match passes(&request.probe) {
                    true => (self.now + ROUND, request, Outcome::Answered),
                    false => (self.now + ANSWER_TIME, request, Outcome::Lost),
                });
            }
            self.now += ROUND;
        }
        self
    }

    fn report(&self) -> PeerReport {
        self.monitor.reports(&self.plan, &Settings::default(), &[]).remove(0)
    }

    fn proven(&self) -> Option<Path> {
        self.monitor.proven().get(&name(2)).copied()
    }

    fn goes_native(&self) -> bool {
        self.proven().is_some()
    }
}

fn pair() -> Prober {
    Prober::new(1, 2)
}

#[test]
fn a_blocked_port_is_told_from_a_dead_node() {
    let mut node = pair();
    assert_eq!(node.report().reach, Reach::Probing);
    assert_eq!(node.run(1.0, |_| true).report().reach, Reach::Reached);
    let blocked = node.run(8.0, |probe| probe.destination == underlay(2)).report();
    assert!(blocked.problem.unwrap().message.contains("UDP port 8472 is blocked"));
    assert_eq!(node.run(2.0, |_| false).report().reach, Reach::Silent);
    assert_eq!(node.run(2.0, |_| true).report().reach, Reach::Reached);
}

#[test]
fn a_large_cluster_is_sampled_and_probed_without_a_burst() {
    let mut node = Prober::new(1, 250);
    let largest_round = (0..100).map(|_| node.run(0.1, |_| true).sent.len()).max().unwrap();
    assert!(largest_round <= 200, "{largest_round} of the 747 native probes went out at once");
    assert_eq!(node.monitor.proven().len(), 249);
    assert_eq!(node.monitor.reports(&node.plan, &Settings::default(), &[]).len(), reach::SAMPLE);
}

#[test]
fn a_path_that_loses_only_full_size_packets_is_named() {
    let mut node = pair();
    let report = node.run(3.0, |probe| probe.size <= 1400).report();
    let problem = report.problem.unwrap();
    assert_eq!((report.reach, problem.reason), (Reach::Blocked, Reason::PathMtuTooSmall));
    assert!(problem.message.contains("1450 bytes"), "{}", problem.message);
    assert_eq!(node.run(2.0, |_| true).report().reach, Reach::Reached);
}

#[test]
fn a_native_path_must_carry_full_size_probes() {
    let mut node = pair();
    assert!(!node.run(30.0, |probe| probe.size < 1450).goes_native());
    assert_eq!((node.report().why.as_str(), node.monitor.warnings().count()), ("native probes are lost", 0));
    assert!(node.run(7.0, |_| true).goes_native());
}

#[test]
fn a_path_must_carry_every_transport() {
    for lost in Transport::ALL {
        let mut node = pair();
        assert!(
            !node.run(30.0, |probe| !is_native(probe) || probe.transport != lost).goes_native(),
            "{lost}"
        );
        assert!(node.run(7.0, |_| true).goes_native());
        assert!(!node.run(7.0, |probe| !is_native(probe) || probe.transport != lost).goes_native(), "{lost}");

        let report = node.run(7.0, |probe| probe.transport != lost).report();
        assert_eq!(report.reach, Reach::Blocked);
        let message = report.problem.unwrap().message;
        assert!(
            message.contains(&format!("{lost} between pod addresses is lost on the tunnel path")),
            "{message}"
        );
    }
}

#[test]
fn nothing_stays_on_or_falls_back_to_a_tunnel_that_is_down() {
    let mut node = pair();
    assert_eq!(node.run(7.0, |_| true).proven(), Some(Path::NativeOrTunnel));
    assert_eq!(node.run(7.0, is_native).proven(), Some(Path::Native));
    assert_eq!(node.monitor.warnings().next().unwrap().reason, Reason::TunnelLost);
    assert!(node.run(7.0, |probe| is_native(probe) && probe.transport == Transport::Tcp).goes_native());
    assert!(!node.run(7.0, |probe| !is_native(probe)).goes_native());
}

#[test]
fn a_busy_peer_falls_back_within_three_seconds_and_returns_after_a_growing_hold_down() {
    let mut node = pair();
    node.monitor.set_busy([underlay(2)].into());
    assert!(node.run(2.0, |_| true).goes_native());
    for hold_down in [10.0, 20.0] {
        assert!(!node.run(2.2, |probe| !is_native(probe)).goes_native());
        assert_eq!(node.monitor.warnings().count(), 1);
        assert!(!node.run(hold_down - 1.0, |_| true).goes_native());
        assert!(node.run(3.0, |_| true).goes_native());
    }
}

#[test]
fn only_a_peer_with_traffic_is_probed_fast() {
    let mut node = pair();
    let native_probes = |node: &mut Prober| {
        let sent = &node.run(20.0, |_| true).sent;
        Transport::ALL.map(|it| sent.iter().filter(|probe| is_native(probe) && probe.transport == it).count())
    };
    node.run(2.0, |_| true);
    assert_eq!(native_probes(&mut node), [4, 4, 4]);
    node.monitor.set_busy([underlay(2)].into());
    assert_eq!(native_probes(&mut node), [40, 4, 4]);
}

#[test]
fn the_larger_the_cluster_the_less_often_a_peer_without_traffic_is_probed() {
    let seconds = |peers| [true, false].map(|is_busy| paths::slow_interval(peers, is_busy).as_secs());
    assert_eq!([1, 1000, 5000].map(seconds), [[5, 5], [40, 40], [200, 1000]]);
}

#[test]
fn a_long_silent_node_is_asked_less_often_and_its_return_is_still_seen() {
    let mut node = pair();
    let pings = |node: &mut Prober| {
        node.run(10.0, |_| false).sent.iter().filter(|it| it.destination == underlay(2)).count()
    };
    node.run(2.0, |_| false);
    assert_eq!(pings(&mut node), 20);
    node.run(10.0, |_| false);
    assert_eq!(pings(&mut node), 4);
    assert_eq!(node.run(4.0, |_| true).report().reach, Reach::Reached);
}

#[test]
fn a_node_is_isolated_only_if_nothing_reaches_any_peer() {
    let mut node = Prober::new(1, 3);
    assert!(!node.run(10.0, |probe| target(probe) == 2).monitor.is_isolated());
    assert!(!node.run(10.0, |probe| probe.transport == Transport::Udp).monitor.is_isolated());
    assert!(node.run(10.0, |_| false).monitor.is_isolated());
    assert!(!Prober::new(1, 1).run(10.0, |_| false).monitor.is_isolated());
}
