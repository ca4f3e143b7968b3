use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::*;
use crate::network::{Address, Device, Host, Path, Plan, Route, Tunnels, Via};
use crate::objects::{Name, Node, NodeClaim};
use crate::reason::Reason;
use crate::report::Reach;
use crate::services::Eligible;
use crate::settings::Settings;

const ROUND: Duration = Duration::from_millis(100);
const VIP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(172, 30, 9, 9));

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
    matches!(probe.way, Way::Native(_))
}

/// One node's view of a cluster on one link.
#[derive(Default)]
struct Prober {
    now: Duration,
    probes: Probes,
    reach: Reachability,
    paths: Paths,
    announcer: Announcer,
    busy: HashSet<IpAddr>,
    sent: Vec<Probe>,
}

impl Prober {
    fn new(me: u8, size: u8, eligible: Eligible, held: &[IpAddr]) -> Self {
        let node = |number: u8| {
            let pod_cidrs = vec![format!("10.42.{number}.0/24").parse().unwrap()];
            let claim = NodeClaim {
                underlay: vec![underlay(number)],
                pod_cidrs: pod_cidrs.clone(),
                ..NodeClaim::default()
            };
            (name(number), Node { pod_cidrs, claim, ..Node::default() })
        };
        let nodes: BTreeMap<_, _> = (1..=size).map(node).collect();
        let own = Address { net: ipnet::IpNet::new_assert(underlay(me), 16), fleeting: false };
        let host = Host {
            devices: vec![Device { index: 2, mtu: 1500, addresses: vec![own], ..Device::default() }],
            routes: vec![Route::new(own.net.trunc(), Some(Via { device: 2, gateway: None }), None)],
            own_routes: Vec::new(),
        };
        let NodeClaim { underlay, pod_cidrs, .. } = &nodes[&name(me)].claim;
        let facts = Facts {
            settings: &Settings::default(),
            me: &name(me),
            nodes: &nodes,
            host: &host,
            underlay,
            pod_cidrs,
            pod_ranges: &[],
            service_ranges: &[],
            api_server: None,
        };
        let plan = Plan::new(&facts);
        let mut prober =
            Self { announcer: Announcer::resume(held.iter().copied().collect()), ..Self::default() };
        prober.reach.set_peers(&facts, &plan.peers);
        prober.paths.set_peers(&facts, &plan, Tunnels::default());
        prober.announcer.set_addresses(&facts, &plan.peers, &[(VIP, eligible)].into());
        prober
    }

    fn run(&mut self, seconds: f32, passes: impl Fn(&Probe) -> bool) -> &mut Self {
        self.sent.clear();
        let end = self.now + Duration::from_secs_f32(seconds);
        while self.now < end {
            self.announcer.advance(&mut self.probes, self.now);
            self.reach.advance(&mut self.probes, self.now);
            self.paths.advance(&mut self.probes, &self.busy, self.now);
            for probe in self.probes.end_round() {
                self.sent.push(probe);
                if passes(&probe) {
                    self.probes.answered(&probe);
                }
            }
            self.now += ROUND;
        }
        self
    }

    fn report(&self) -> crate::report::PeerReport {
        self.reach.reports(&self.paths, &Settings::default()).remove(0)
    }

    fn goes_native(&self) -> bool {
        self.paths.proven(&name(2)).is_some()
    }
}

fn pair() -> Prober {
    Prober::new(1, 2, Some(BTreeSet::new()), &[])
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
    let mut node = Prober::new(1, 250, Some(BTreeSet::new()), &[]);
    assert_eq!(node.run(0.05, |_| true).sent.len(), ROUND_BUDGET);
    assert_eq!(node.reach.reports(&node.paths, &Settings::default()).len(), reach::SAMPLE);
}

#[test]
fn a_native_path_must_carry_full_size_probes() {
    let mut node = pair();
    assert!(!node.run(30.0, |probe| probe.size < 1450).goes_native());
    assert_eq!((node.report().why.as_str(), node.paths.warnings().count()), ("native probes are lost", 0));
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
    assert_eq!(node.run(7.0, |_| true).paths.proven(&name(2)), Some(Path::NativeOrTunnel));
    assert_eq!(node.run(7.0, is_native).paths.proven(&name(2)), Some(Path::Native));
    assert_eq!(node.paths.warnings().next().unwrap().reason, Reason::TunnelLost);
    assert!(node.run(7.0, |probe| is_native(probe) && probe.transport == Transport::Tcp).goes_native());
    assert!(!node.run(7.0, |probe| !is_native(probe)).goes_native());
}

#[test]
fn a_busy_peer_falls_back_within_three_seconds_and_returns_after_a_growing_hold_down() {
    let mut node = pair();
    node.busy.insert(underlay(2));
    assert!(node.run(2.0, |_| true).goes_native());
    for hold_down in [10.0, 20.0] {
        assert!(!node.run(2.2, |probe| !is_native(probe)).goes_native());
        assert_eq!(node.paths.warnings().count(), 1);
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
    node.busy.insert(underlay(2));
    assert_eq!(native_probes(&mut node), [40, 4, 4]);
}

#[test]
fn exactly_one_living_node_announces_as_they_die_in_turn() {
    let mut nodes: BTreeMap<_, _> = (1..=5).map(|me| (me, Prober::new(me, 5, None, &[]))).collect();
    while !nodes.is_empty() {
        let alive: Vec<_> = nodes.keys().copied().collect();
        nodes.values_mut().for_each(|node| _ = node.run(2.7, |probe| alive.contains(&target(probe))));
        let holders: Vec<_> =
            alive.into_iter().filter(|number| nodes[number].announcer.held().contains(&VIP)).collect();
        assert_eq!(holders.len(), 1, "{holders:?} of {}", nodes.len());
        nodes.remove(&holders[0]);
    }
}

#[test]
fn only_a_node_with_a_backend_announces_a_local_service() {
    let holds =
        |me| Prober::new(me, 3, Some(["n2".into()].into()), &[VIP]).run(1.0, |_| true).announcer.held().len();
    assert_eq!([1, 2, 3].map(holds), [0, 1, 0]);
}

#[test]
fn a_restart_moves_nothing() {
    let second = (1..=2)
        .find(|me| Prober::new(*me, 2, None, &[]).run(1.0, |_| true).announcer.held().is_empty())
        .unwrap();
    let mut standing_in = Prober::new(second, 2, None, &[VIP]);
    for _ in 0..30 {
        assert_eq!(standing_in.run(0.1, |_| false).announcer.held().len(), 1);
    }
    assert!(standing_in.run(1.0, |_| true).announcer.held().is_empty());
}
