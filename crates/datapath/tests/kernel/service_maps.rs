//! The Service maps against a plain map in memory, over seeded random histories.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use bootlace_datapath::bpf::{ServiceMaps, WriteError, read_frontends};
use bootlace_model::announce::{Announcement, Fitness, NodeId, Tag};
use bootlace_model::net::{Family, Protocol};
use bootlace_model::objects::{Change, Endpoint, EndpointSlice, Name, Service, ServicePort, SlicePort};
use bootlace_model::services::{Clients, Frontend, FrontendKey, ServiceTable};
use bootlace_model::settings::Capacities;
use fastrand::Rng;
use ipnet::IpNet;

use crate::fixture::addresses::{ANY, CLUSTER_IP, FAR_POD, HOST, InFamily, OUTSIDER, POD, at};
use crate::fixture::bench::{Bench, Hook, Verdict, on_the_bench};
use crate::fixture::node::{backed_by, frontend_key};
use crate::fixture::packet::Packet;
use crate::guest::is_emulated;

type Model = BTreeMap<FrontendKey, Frontend>;

fn random_key(random: &mut Rng, family: Family) -> FrontendKey {
    let ports = [None, Some((53, Protocol::Tcp)), Some((53, Protocol::Udp)), Some((54, Protocol::Sctp))];
    FrontendKey {
        address: family.ip(random.choice([CLUSTER_IP, ANY]).unwrap()),
        port: random.choice(ports).unwrap(),
    }
}

fn random_frontend(random: &mut Rng, family: Family) -> Frontend {
    let mut backends = || {
        let mut ports: Vec<_> = (1..=6).collect();
        random.shuffle(&mut ports);
        ports[..random.usize(..=6)].iter().map(|port| family.socket(at(FAR_POD, *port))).collect::<Vec<_>>()
    };
    let (backends, outside) = (backends(), backends());
    let ranges = [family.everything(), family.subnet(OUTSIDER).trunc(), family.ip(OUTSIDER).into()];
    let ranges: Vec<IpNet> = ranges.into_iter().filter(|_| random.bool()).collect();
    Frontend {
        is_held_by_host: random.bool(),
        balancing: Default::default(),
        clients: random.choice([Clients::All, Clients::Inside, Clients::Outside]).unwrap(),
        backends,
        outside_backends: random.bool().then_some(outside),
        affinity_seconds: random.bool().then(|| random.u32(1..100)),
        source_ranges: random.bool().then_some(ranges),
    }
}

fn held(bench: &Bench) -> Model {
    let mut held = read_frontends(&bench.node.bpffs.root()).unwrap();
    held.values_mut().flat_map(|frontend| &mut frontend.source_ranges).for_each(|ranges| ranges.sort());
    held
}

/// The maps hold `model`, and not one entry more.
#[track_caller]
fn assert_holds(bench: &Bench, model: &Model, when: &str) {
    assert_eq!(held(bench), *model, "{when}");
    assert!(bench.node.services.is_intact(), "{when}");
    let mut wanted = BTreeMap::from([("frontends", model.len())]);
    for (key, frontend) in model {
        let slots = frontend.backends.len() + frontend.outside_backends.as_ref().map_or(0, Vec::len);
        let has_members = matches!(key.port, Some((_, Protocol::Udp))) || frontend.affinity_seconds.is_some();
        *wanted.entry("backends").or_default() += slots;
        *wanted.entry("members").or_default() += if has_members { slots } else { 0 };
        *wanted.entry("source_ranges").or_default() += frontend.source_ranges.as_ref().map_or(0, Vec::len);
    }
    for usage in bench.node.maps.usage().unwrap() {
        if ["frontends", "backends", "members", "source_ranges"].contains(&usage.map) {
            assert_eq!(
                usage.entries as usize,
                wanted.get(usage.map).copied().unwrap_or(0),
                "{} {when}",
                usage.map
            );
        }
    }
}

#[test]
fn the_maps_hold_exactly_what_was_last_written() {
    on_the_bench(|bench| {
        let (family, mut model) = (bench.family, Model::new());
        let random = &mut Rng::with_seed(family as u64);
        for step in 0..200 {
            let (key, services) = (random_key(random, family), &mut bench.node.services);
            match random.u8(..10) {
                0 => {
                    // As after a restart.
                    let gone = BTreeSet::from([key, random_key(random, family)]);
                    *services = ServiceMaps::open(&bench.node.maps).unwrap();
                    services.prune(|key| !gone.contains(key)).unwrap();
                    model.retain(|key, _| !gone.contains(key));
                }
                1 | 2 => {
                    services.remove(key);
                    model.remove(&key);
                }
                _ => {
                    let frontend = random_frontend(random, family);
                    services.set(key, &frontend).unwrap();
                    model.insert(key, frontend);
                }
            }
            assert_holds(bench, &model, &format!("after step {step} in {family}"));
        }
    });
}

#[test]
fn a_full_map_is_named_and_what_fitted_keeps_serving() {
    on_the_bench(|bench| {
        let (family, capacities) = (bench.family, bench.node.settings.bpf.clone());
        let backends = |count: u32| -> Vec<SocketAddr> {
            (1..=count as u16).map(|port| family.socket(at(FAR_POD, port))).collect()
        };
        for (protocol, map, capacity) in [
            (Protocol::Tcp, "backends", capacities.backends),
            (Protocol::Udp, "members", capacities.backends / 4),
        ] {
            let key = frontend_key(family, protocol, at(CLUSTER_IP, 80));
            let too_many = Frontend { backends: backends(capacity + 5), ..Frontend::default() };
            assert_eq!(bench.node.services.set(key, &too_many), Err(WriteError::Full { map, capacity }));
            assert_holds(bench, &[(key, Frontend { backends: backends(capacity), ..too_many })].into(), map);
            let request = Packet::first(protocol, at(POD, 40_000), at(CLUSTER_IP, 80));
            assert_eq!(bench.send(Hook::FromPod(POD), &request).verdict, Verdict::Forwarded);

            let moved = (2001..=2003).map(|port| at(FAR_POD, port)).collect::<Vec<_>>();
            let moved = backed_by(family, &moved);
            bench.node.services.set(key, &moved).unwrap();
            assert_holds(bench, &[(key, moved)].into(), map);
            bench.node.services.remove(key);
        }

        let (mut model, frontend) = (Model::new(), backed_by(family, &[at(FAR_POD, 80)]));
        for number in 0..=capacities.frontends {
            let key = frontend_key(
                family,
                Protocol::Tcp,
                at(Ipv4Addr::from_bits(CLUSTER_IP.to_bits() + number), 80),
            );
            match bench.node.services.set(key, &frontend) {
                Ok(()) => _ = model.insert(key, frontend.clone()),
                Err(error) => assert_eq!(error, WriteError::Full { map: "frontends", capacity: number }),
            }
        }
        assert_eq!(model.len(), capacities.frontends as usize);
        assert_holds(bench, &model, "with every frontend taken");
    });
}

fn numbered(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(CLUSTER_IP.to_bits() + number)
}

/// Gives `table` a Service on TCP and UDP port 80, whose backends have these numbers.
fn offer(table: &mut ServiceTable, family: Family, number: u32, backends: impl Iterator<Item = u32>) {
    let (name, protocols) = (Name::new("shop", &number.to_string()), [Protocol::Tcp, Protocol::Udp]);
    let service = Service {
        cluster_ips: vec![family.ip(numbered(number))],
        ports: protocols
            .map(|protocol| ServicePort { name: "".into(), protocol, port: 80, node_port: None })
            .into(),
        ..Service::default()
    };
    let endpoint = |number| Endpoint {
        address: family.ip(Ipv4Addr::from_bits(FAR_POD.to_bits() + number)),
        ready: true,
        serving: true,
        terminating: false,
        node: None,
        hinted_zones: [].into(),
        hinted_nodes: [].into(),
    };
    let slice = EndpointSlice {
        service: name.clone(),
        ports: protocols.map(|protocol| SlicePort { name: "".into(), protocol, port: 8080 }).into(),
        endpoints: backends.map(endpoint).collect(),
        flaws: Vec::new(),
    };
    table.apply_service(Change::Applied(name.clone(), service));
    table.apply_slice(Change::Applied(name, slice));
}

/// Writes the changes, as the agent does, and notes them in `model`.
#[track_caller]
fn sync(bench: &mut Bench, table: &mut ServiceTable, model: &mut Model) {
    let keys = table.take_changes().unwrap_or_default();
    assert_eq!(bench.node.services.sync(table, &keys, true), BTreeMap::new());
    model.extend(table.frontends(&keys).filter_map(|(key, frontend)| Some((key, frontend?))));
    model.retain(|key, _| table.serves(key));
}

#[test]
fn frontends_cut_to_their_quota_always_fit() {
    on_the_bench(|bench| {
        let (family, mut model) = (bench.family, Model::new());
        let mut table = ServiceTable::new(Name::default(), &bench.node.settings);
        let random = &mut Rng::with_seed(family as u64);
        for step in 0..if is_emulated() { 3 } else { 30 } {
            for _ in 0..3 {
                let (first, most) = (random.u32(..50), random.choice([3, 60, 700]).unwrap());
                offer(&mut table, family, random.u32(..12), first..first + random.u32(..most));
            }
            sync(bench, &mut table, &mut model);
            assert_holds(bench, &model, &format!("after step {step} in {family}"));
        }
    });
}

#[test]
fn the_running_programs_serve_on_while_resized_maps_are_filled() {
    let resizes: [fn(&mut Capacities); 4] = [
        |bpf| bpf.frontends *= 2,
        |bpf| bpf.frontends /= 2,
        // The members' map keeps its size.
        |bpf| bpf.backends -= 1,
        |bpf| (bpf.source_ranges, bpf.policy, bpf.ranges, bpf.pods) = (64, 4096, 1024, 64),
    ];
    let mut bench = Bench::new();
    bench.node.namespace.clone().enter(|| {
        let (family, announced) = (bench.family, bench.family.ip(HOST));
        let restart = |bench: &mut Bench| {
            let (mut table, mut model) =
                (ServiceTable::new(Name::default(), &bench.node.settings), Model::new());
            (0..3).for_each(|number| offer(&mut table, family, number, 0..1));
            sync(bench, &mut table, &mut model);
            model
        };
        restart(&mut bench);
        let tag = Tag { fitness: Fitness::Reluctant, node: NodeId::of("n1") };
        let announcements = [((2, announced), Announcement { mac: [2; 6], tag })].into();
        bench.node.maps.set_announcements(&announcements).unwrap();
        for (resize, port) in resizes.into_iter().take(if is_emulated() { 1 } else { 4 }).zip(40_000..) {
            resize(&mut bench.node.settings.bpf);
            let mut model = Model::new();
            bench.upgrade(|bench, _| {
                bench.node.maps.inherit_announcements().unwrap();
                model = restart(bench);
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    let request = Packet::first(protocol, at(POD, port), at(numbered(2), 80));
                    bench.expect(
                        Hook::FromPod(POD),
                        &request,
                        Verdict::Forwarded,
                        &request.to(at(FAR_POD, 8080)),
                    );
                }
            });
            assert_holds(&bench, &model, "after a resize");
            assert_eq!(bench.node.maps.read_announcements(), announcements);
        }
    });
}

#[test]
fn another_programs_change_is_found_at_one_scan_and_mended() {
    on_the_bench(|bench| {
        let (family, mut model) = (bench.family, Model::new());
        let mut table = ServiceTable::new(Name::default(), &bench.node.settings);
        offer(&mut table, family, 1, 0..3);
        sync(bench, &mut table, &mut model);
        let (served, unknown) =
            (*model.keys().last().unwrap(), frontend_key(family, Protocol::Udp, at(ANY, 53)));
        let elsewhere = backed_by(family, &[at(POD, 1), at(POD, 2), at(POD, 3)]);
        for (key, frontend) in [(served, None), (served, Some(&elsewhere)), (unknown, Some(&elsewhere))] {
            let mut other = ServiceMaps::open(&bench.node.maps).unwrap();
            match frontend {
                Some(frontend) => other.set(key, frontend).unwrap(),
                None => other.remove(key),
            }
            assert!(!bench.node.services.is_intact(), "{key}");
            assert!(bench.node.services.sync(&table, &table.keys().collect(), true).is_empty());
            assert_holds(bench, &model, &format!("after {key} was mended"));
        }
    });
}
