use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::*;
use crate::host::{Address, Device, Host, NextHop, Route, Snapshot};
use crate::key::PublicKey;
use crate::nodes::Nodes;
use crate::objects::{Name, Node, NodeClaim};
use crate::reason::Reason;
use crate::settings::{RoutingMode, Settings};
use crate::versioned::Seen;

const ETH0: u32 = 2;
const TUNNEL: u32 = 9;
const WIREGUARD: u32 = 10;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn device(index: u32, name: &str, addresses: &[&str]) -> Device {
    let addresses = addresses.iter().map(|text| net(text).into()).collect();
    Device { index, name: name.into(), mtu: 1500, addresses, ..Device::default() }
}

fn own_route(destination: &str, device: u32, gateway: Option<&str>) -> Route {
    Route::own(net(destination), Some(NextHop { device, gateway: gateway.map(ip) }), None)
}

fn route(destination: &str, device: u32, gateway: Option<&str>) -> Route {
    Route { metric: 0, ..own_route(destination, device, gateway) }
}

struct World {
    settings: Settings,
    nodes: BTreeMap<Name, Node>,
    host: Snapshot,
    pod_ranges: Vec<IpNet>,
}

impl World {
    fn new(own_cidr: &str) -> Self {
        let host = Snapshot {
            devices: vec![device(ETH0, "eth0", &["172.30.0.1/24"])],
            routes: vec![route("0.0.0.0/0", ETH0, Some("172.30.0.254")), route("172.30.0.0/24", ETH0, None)],
            ..Snapshot::default()
        };
        Self { settings: Settings::default(), nodes: BTreeMap::new(), host, pod_ranges: Vec::new() }
            .with_node("me", "172.30.0.1", own_cidr)
    }

    fn with_node(mut self, name: &str, address: &str, cidr: &str) -> Self {
        let claim =
            NodeClaim { underlay: vec![ip(address)], pod_cidrs: vec![net(cidr)], ..NodeClaim::default() };
        self.nodes.insert(Name::new("", name), Node { pod_cidrs: vec![net(cidr)], claim, ..Node::default() });
        self
    }

    fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(&Name::new("", name)).unwrap()
    }

    fn check(&self, has_pods: bool) -> Verdict {
        let (nodes, host) = (self.nodes.clone().into_iter().collect(), self.host.clone().into());
        check_pod_cidrs(&Name::new("", "me"), &nodes, &host, &[net("10.43.0.0/16")], has_pods)
    }

    fn with_facts<T>(&self, nodes: &Nodes, work: impl FnOnce(&Facts) -> T) -> T {
        let me = &Name::new("", "me");
        let NodeClaim { underlay, pod_cidrs, .. } = self.nodes[me].claim.clone();
        let local = &LocalNode {
            underlay,
            pod_cidrs,
            cluster_cidrs: self.pod_ranges.clone(),
            service_ranges: vec![net("10.43.0.0/16")],
            api_server: Some(ip("172.20.99.1")),
        };
        work(&Facts { settings: &self.settings, me, local, nodes, host: &self.host.clone().into() })
    }

    fn plan(&self) -> (Plan, Vec<Route>) {
        self.with_facts(&self.nodes.clone().into_iter().collect(), |facts| {
            let plan = Plan::new(facts, |_| None);
            let tunnels = Tunnels { vxlan: Some(TUNNEL), wireguard: Some(WIREGUARD), dead_end: None };
            let resolve = |(to, route): (&IpNet, &PlannedRoute)| {
                route.resolve(*to, facts.local.gateway_ip(to.addr()), tunnels, *plan.pod_mtu)
            };
            let routes = plan.routes.iter().filter_map(resolve).collect();
            (plan, routes)
        })
    }
}

/// Few enough addresses, CIDRs and keys that Nodes overlap in every way.
#[test]
fn updating_a_plan_gives_what_planning_afresh_does() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new("10.42.0.0/24");
        world.settings.encryption.enabled = seed % 2 == 1;
        // Without it, a plan remembers the CIDRs of deleted Nodes, which a fresh one cannot know.
        world.settings.encryption.pod_cidrs = vec![net("10.0.0.0/8")];
        let mut nodes: Nodes = world.nodes.clone().into_iter().collect();
        let (mut plan, mut seen) = (Plan::default(), Seen::default());
        for step in 0..25 {
            let cidrs =
                vec![IpNet::new_assert([10, 42, random.u8(..6), 0].into(), random.u8(22..=25)).trunc()];
            let mut address = || {
                IpAddr::from(
                    random
                        .choice([[172, 30, 0], [10, 42, 2], [192, 0, 2]])
                        .map(|[a, b, c]| [a, b, c, random.u8(1..5)])
                        .unwrap(),
                )
            };
            let (underlay, external_ips) = (vec![address()], vec![address()]);
            let claim = NodeClaim {
                underlay,
                pod_cidrs: cidrs.iter().copied().filter(|_| random.u8(..4) > 0).collect(),
                key: random.bool().then(|| PublicKey([random.u8(..3); 32])),
                ..NodeClaim::default()
            };
            let created = random.u8(..3).to_string().into();
            let node = Node { created, pod_cidrs: cidrs, external_ips, claim, ..Node::default() };
            nodes.set(
                Name::new("", &format!("n{}", random.u8(..6))),
                Some(node).filter(|_| random.u8(..4) > 0),
            );

            let changed = nodes.changes(&mut seen);
            let fresh = world.with_facts(&nodes, |facts| {
                plan.update(facts, changed, |_| None);
                Plan::new(facts, |_| None)
            });
            let view = |plan: &Plan| {
                let tables =
                    (plan.peers.clone(), plan.ranges.clone(), plan.routes.clone(), plan.gateways.clone());
                (tables, *plan.pod_mtu, *plan.uses_wireguard, plan.problems().cloned().collect::<Vec<_>>())
            };
            assert_eq!(view(&plan), view(&fresh), "seed {seed}, step {step}");
        }
    }
}

#[test]
fn a_refusal_names_both_ranges() {
    let mut behind_a_gateway = World::new("10.20.0.0/24");
    behind_a_gateway.host.routes.push(route("10.0.0.0/8", ETH0, Some("10.20.0.1")));
    for (world, named) in [
        (World::new("172.30.0.0/25"), "pod CIDR 172.30.0.0/25 of node me overlaps 172.30.0.0/24 on eth0"),
        (
            World::new("10.42.0.0/24").with_node("far", "10.42.0.9", "10.42.1.0/24"),
            "10.42.0.9, an address of node far",
        ),
        (behind_a_gateway, "contains the gateway 10.20.0.1"),
        (World::new("10.43.7.0/24"), "overlaps the Service range 10.43.0.0/16"),
    ] {
        let Verdict::Refused(problem) = world.check(false) else { panic!("accepted despite: {named}") };
        assert!(problem.message.contains(named), "{problem}");
        assert_eq!(world.check(true), Verdict::Contested(vec![problem]));
    }
}

#[test]
fn a_previous_cni_is_no_conflict() {
    let mut world = World::new("10.42.0.0/24");
    world
        .host
        .devices
        .extend([device(3, "cni0", &["10.42.0.1/24"]), device(4, "flannel.1", &["10.42.0.0/32"])]);
    world.host.routes.push(route("10.42.1.0/24", 4, Some("10.42.0.7")));
    assert_eq!(world.check(false), Verdict::Safe);
}

#[test]
fn a_node_inside_a_peers_pod_cidr_keeps_its_address() {
    let world = World::new("10.42.0.0/24").with_node("b", "172.30.0.2", "10.42.1.0/24").with_node(
        "c",
        "10.42.1.9",
        "10.42.2.0/24",
    );
    let (plan, routes) = world.plan();
    assert!(routes.contains(&own_route("10.42.1.9/32", ETH0, Some("172.30.0.254"))), "{routes:?}");
    assert_eq!(plan.ranges[&net("10.42.1.9/32")].kind, RangeKind::Peer(ip("10.42.1.9")));
    assert_eq!(plan.problems().count(), 1);
}

#[test]
fn a_pod_cidr_inside_our_lan_is_routed_only_if_it_already_was() {
    let mut world = World::new("10.42.0.0/24").with_node("b", "172.30.0.2", "10.9.1.0/24");
    world.host.devices.push(device(3, "storage", &["10.9.0.1/16"]));
    assert_eq!((world.plan().0.peers.len(), world.plan().0.problems().count()), (0, 1));
    world.host.routes.push(own_route("10.9.1.0/24", TUNNEL, None));
    assert_eq!((world.plan().0.peers.len(), world.plan().0.problems().count()), (1, 1));
}

#[test]
fn an_agent_cannot_claim_a_pod_cidr_that_its_node_lacks() {
    let mut world = World::new("10.42.0.0/24").with_node("b", "172.30.0.2", "10.42.1.0/24");
    world.nodes.get_mut(&Name::new("", "b")).unwrap().claim.pod_cidrs = vec![net("0.0.0.0/1")];
    assert!(world.plan().0.peers.is_empty());
}

#[test]
fn a_pod_cidr_stays_with_the_node_that_claimed_it_first() {
    for late_pod_cidr in ["10.42.1.0/24", "10.42.1.0/25", "10.42.0.0/23"] {
        // The names must not decide.
        let mut world = World::new("10.42.9.0/24")
            .with_node("first", "172.30.0.2", "10.42.1.0/24")
            .with_node("a late one", "172.30.0.3", late_pod_cidr);
        (world.node("first").created, world.node("a late one").created) = ("2025".into(), "2026".into());
        let (plan, _) = world.plan();
        assert_eq!(plan.kind_of(ip("10.42.1.5")), RangeKind::PeerPods(ip("172.30.0.2"), Path::Tunnel));
        assert_eq!(plan.peers.len(), 1);
        assert!(
            plan.problems()
                .next()
                .unwrap()
                .message
                .ends_with("overlaps 10.42.1.0/24, which node first had first")
        );

        world.node("a late one").claim.pod_cidrs.clear();
        let (plan, _) = world.encrypted(&[("first", 1)]).plan();
        assert_eq!(plan.kind_of(ip("10.42.1.5")), RangeKind::PeerPods(ip("172.30.0.2"), Path::WireGuard));
    }
}

#[test]
fn a_node_refuses_a_pod_cidr_that_another_has_claimed() {
    let mut world = World::new("10.42.1.0/24").with_node("other", "172.30.0.2", "10.42.1.0/24");
    world.node("other").created = "2026".into();
    assert_eq!(
        (world.check(false), world.plan().0.peers.len()),
        (Verdict::Safe, 0),
        "this Node is the older"
    );
    world.node("me").claim.pod_cidrs.clear();
    let Verdict::Refused(problem) = world.check(false) else { panic!("it took the pod CIDR") };
    assert_eq!(problem.reason, Reason::PodRangeConflict);
    assert!(problem.message.contains("of node me overlaps 10.42.1.0/24, which node other had first"));
}

#[test]
fn direct_routes_need_a_shared_link() {
    let mut world = World::new("10.42.0.0/24").with_node("near", "172.30.0.2", "10.42.1.0/24").with_node(
        "far",
        "192.0.2.2",
        "10.42.2.0/24",
    );
    (world.settings.routing_mode, world.settings.auto_direct_node_routes) = (RoutingMode::Native, true);
    let (plan, routes) = world.plan();
    let direct =
        Route { source: Some(ip("10.42.0.1")), ..own_route("10.42.1.0/24", ETH0, Some("172.30.0.2")) };
    assert_eq!(routes, [Route::own(net("10.42.0.0/24"), None, None), direct]);
    assert_eq!(plan.problems().next().unwrap().reason, Reason::PeerNotOnLink);
}

#[test]
fn the_mtu_is_that_of_the_narrowest_route_to_a_peer() {
    let mut world = World::new("10.42.0.0/24").with_node("near", "172.30.0.2", "10.42.1.0/24");
    world.host.routes[0].mtu = Some(1400);
    assert_eq!(*world.plan().0.pod_mtu, 1450);
    assert_eq!(*world.with_node("far", "192.0.2.2", "10.42.2.0/24").plan().0.pod_mtu, 1350);
}

#[test]
fn the_underlay_is_never_a_vip() {
    let mut host = World::new("10.42.0.0/24").host;
    host.devices[0].addresses.insert(0, net("172.30.0.100/32").into());
    host.devices[0].addresses.insert(0, Address { is_temporary: true, ..net("172.30.0.101/32").into() });
    let host = Host::from(host);
    assert_eq!(host.underlay(&[], Some(ip("172.30.0.100"))), [ip("172.30.0.1")]);
    assert_eq!(host.underlay(&[ip("172.30.0.101")], None), [ip("172.30.0.1")]);
}

impl World {
    /// Turns encryption on, and gives each named node the key of that number.
    fn encrypted(mut self, keys: &[(&str, u8)]) -> Self {
        self.settings.encryption.enabled = true;
        for (name, key) in keys {
            self.nodes.get_mut(&Name::new("", name)).unwrap().claim.key = Some(PublicKey([*key; 32]));
        }
        self
    }
}

#[test]
fn with_encryption_only_a_peer_with_a_key_of_its_own_is_reached() {
    let mut world = World::new("10.42.0.0/24");
    for (number, name) in (1..).zip(["keyed", "keyless", "twin", "other twin", "our twin", "joining"]) {
        world = world.with_node(name, &format!("172.30.0.1{number}"), &format!("10.42.{number}.0/24"));
    }
    let keys = [("me", 1), ("keyed", 2), ("twin", 3), ("other twin", 3), ("our twin", 1), ("joining", 4)];
    world = world.encrypted(&keys);
    world.nodes.get_mut(&Name::new("", "joining")).unwrap().claim.pod_cidrs.clear();

    for mode in [RoutingMode::Auto, RoutingMode::Tunnel, RoutingMode::Native] {
        (world.settings.routing_mode, world.settings.auto_direct_node_routes) =
            (mode, mode == RoutingMode::Native);
        let (plan, routes) = world.plan();
        let encrypted = Route { source: Some(ip("10.42.0.1")), ..own_route("10.42.1.0/24", WIREGUARD, None) };
        assert!(routes.contains(&encrypted), "{routes:?}");
        assert!(
            routes.iter().flat_map(|route| &route.next_hops).all(|hop| hop.device == WIREGUARD),
            "{routes:?}"
        );
        assert_eq!(plan.kind_of(ip("10.42.1.5")), RangeKind::PeerPods(ip("172.30.0.11"), Path::WireGuard));
        for number in 2..=6 {
            assert_eq!(plan.kind_of(ip(&format!("10.42.{number}.5"))), RangeKind::Keyless, "{number}");
        }
        assert_eq!(*plan.pod_mtu, 1440);
    }
}

#[test]
fn the_pods_of_unknown_nodes_are_protected_whatever_is_set() {
    for values in [
        r#"{}"#,
        r#"{"encryption": {"podCIDRs": ["172.16.0.0/12"]}, "ipv4NativeRoutingCIDR": "172.20.8.0/21"}"#,
        r#"{"encryption": {"podCIDRs": ["fd00::/48"]}}"#,
        r#"{"encryption": {"podCIDRs": ["10.9.0.0/16"]}}"#,
        r#"{"ipam": {"pool": ["172.20.0.0/16"]}}"#,
        r#"{"ipv4NativeRoutingCIDR": "172.20.0.0/16"}"#,
        r#"{"ipv4NativeRoutingCIDR": "172.20.8.0/21"}"#,
        r#"{"ipv4NativeRoutingCIDR": "172.16.0.0/12"}"#,
    ] {
        let mut world = World::new("172.20.0.0/24").with_node("far", "172.31.0.2", "172.20.1.0/24");
        world.settings = Settings::from_json(values).unwrap();
        assert_eq!(world.plan().0.kind_of(ip("172.20.9.5")), RangeKind::Outside);
        let (plan, _) = world.encrypted(&[]).plan();
        assert_eq!(plan.kind_of(ip("172.20.9.5")), RangeKind::Keyless, "{values}");
        assert_eq!(plan.kind_of(ip("10.43.9.9")), RangeKind::Services, "{values}");
        let spared =
            ["172.30.0.77", "172.30.0.254", "172.31.0.2", "172.20.99.1"].map(|host| plan.kind_of(ip(host)));
        assert!(!spared.contains(&RangeKind::Keyless), "{values}: {spared:?}");
    }
}

#[test]
fn the_configured_cluster_cidr_beats_a_guess_and_a_guess_spares_what_the_host_routes() {
    let is_protected = |world: &World, addresses: [&str; 4]| {
        let (plan, _) = world.plan();
        addresses.map(|address| plan.kind_of(ip(address)) == RangeKind::Keyless)
    };
    let addresses = ["10.40.9.9", "10.40.77.9", "10.41.0.9", "10.99.0.9"];
    let mut world = World::new("10.40.0.0/24").encrypted(&[]);
    for routed in ["10.40.77.0/24", "10.40.0.0/17", "10.0.0.0/8"] {
        world.host.routes.push(route(routed, ETH0, Some("172.30.0.9")));
    }
    assert_eq!(is_protected(&world, addresses), [true, false, false, false]);
    world = world.with_node("late", "172.30.0.2", "10.40.200.0/24");
    assert_eq!(is_protected(&world, addresses), [true, false, true, false]);
    world.pod_ranges = vec![net("10.40.0.0/16"), net("10.99.0.0/16")];
    assert_eq!(is_protected(&world, addresses), [true, true, false, false]);
}

#[test]
fn a_node_without_encryption_encrypts_only_for_the_peers_that_demand_it() {
    let mut world = World::new("10.42.0.0/24")
        .with_node("strict", "172.30.0.2", "10.42.1.0/24")
        .with_node("like us", "172.30.0.3", "10.42.2.0/24")
        .encrypted(&[("strict", 1), ("like us", 2)]);
    world.settings.encryption.enabled = false;
    world.node("strict").claim.wireguard_port = Some(5);
    world.node("like us").claim.wireguard_is_optional = true;
    let (plan, _) = world.plan();
    let paths: Vec<_> = plan.peers.values().map(|peer| (peer.path, peer.wireguard_port)).collect();
    assert_eq!(paths, [(Path::Tunnel, 51871), (Path::WireGuard, 5)]);
    let source_nat = ["172.30.0.2/32", "172.30.0.3/32"].map(|node| plan.ranges[&net(node)].source_nat);
    assert_eq!((source_nat, *plan.pod_mtu), ([SourceNat::Always, SourceNat::IfEnabled], 1440));
    assert!(*plan.uses_wireguard);

    world.node("strict").claim.wireguard_is_optional = true;
    assert!(!*world.plan().0.uses_wireguard);
}

#[test]
fn a_deleted_nodes_pod_cidr_stays_protected_until_something_else_lives_there() {
    let mut world = World::new("10.42.0.0/24")
        .with_node("b", "172.30.0.2", "10.77.1.0/24")
        .encrypted(&[("me", 1), ("b", 2)]);
    let replan = |world: &mut World| {
        let (plan, routes) = world.plan();
        world.host.routes.retain(|route| !route.is_own());
        world.host.routes.extend(routes);
        plan.kind_of(ip("10.77.1.5"))
    };
    replan(&mut world);
    world.nodes.remove(&Name::new("", "b"));
    assert_eq!([replan(&mut world), replan(&mut world)], [RangeKind::Keyless; 2]);
    assert_eq!(replan(&mut world.with_node("c", "10.77.1.77", "10.42.2.0/24")), RangeKind::Outside);
}

#[test]
fn a_refused_pod_cidr_protects_no_part_of_our_subnet() {
    let world = World::new("10.42.0.0/24").with_node("b", "172.30.0.2", "172.30.0.128/25").encrypted(&[]);
    assert_eq!(world.plan().0.kind_of(ip("172.30.0.200")), RangeKind::Outside);
}
