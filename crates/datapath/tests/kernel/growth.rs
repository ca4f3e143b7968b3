//! Maps that grow under running programs.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::thread;

use bootlace_datapath::bpf::{Maps, ServiceMaps, WriteError};
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::services::Frontend;
use bootlace_model::settings::RoutingMode::Tunnel;
use bootlace_model::settings::{Capacities, Settings};

use crate::fixture::addresses::*;
use crate::fixture::bench::Bench;
use crate::fixture::bench::Hook::{FromPod, FromUplink};
use crate::fixture::bench::Verdict::{Delivered, Forwarded};
use crate::fixture::node::{Node, backed_by, frontend_key, settings};
use crate::fixture::packet::Packet;

const SERVICE: SocketAddrV4 = at(CLUSTER_IP, 53);
const BACKEND: SocketAddrV4 = at(FAR_POD, 5353);

/// What follows the `x` in the name of the map's one pin.
fn capacity(node: &Node, map: &str) -> u32 {
    let pins = fs::read_dir(node.bpffs.root().join("maps")).unwrap();
    let names = pins.map(|pin| pin.unwrap().file_name().into_string().unwrap());
    let own: Vec<_> = names.filter(|name| name.starts_with(&format!("{map}-"))).collect();
    assert_eq!(own.len(), 1, "{own:?}");
    own[0].rsplit_once('x').unwrap().1.parse().unwrap()
}

fn bench_with(bpf: Capacities) -> Bench {
    Bench::with_settings(Settings { bpf, ..settings(Tunnel) })
}

fn query(port: u16) -> Packet {
    Packet::first(Udp, at(POD, port), SERVICE)
}

/// Runs `meanwhile` again and again while `work` lasts, and once more afterwards.
fn during(work: impl FnOnce() + Send, mut meanwhile: impl FnMut()) {
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            meanwhile();
        }
    });
    meanwhile();
}

#[test]
fn service_maps_grow_to_their_ceiling_and_every_packet_finds_its_backend() {
    const CEILING: u32 = 40_000;
    let mut bench = bench_with(Capacities { backends: CEILING, ..Capacities::default() });
    let maps = Maps::open(&bench.node.bpffs.root(), &bench.node.settings.bpf).unwrap();
    let (mut services, ids) = (ServiceMaps::open(&maps).unwrap(), maps.ids());
    let first = ["backends", "members", "affinities"].map(|map| capacity(&bench.node, map));
    assert_eq!(first, [32_768, 4_096, 1]);

    let mut serve = |protocol, port, frontend: &Frontend| {
        services.set(frontend_key(Family::V4, protocol, at(CLUSTER_IP, port)), frontend)
    };
    let many = |count: u32| {
        backed_by(
            Family::V4,
            &Vec::from_iter((0..count).map(|n| at(Ipv4Addr::from_bits(0x0a80_0000 + n), 80))),
        )
    };
    serve(Udp, SERVICE.port(), &backed_by(Family::V4, &[BACKEND])).unwrap();
    let fill = || {
        serve(Udp, 1, &Frontend { affinity_seconds: Some(60), ..many(5_000) }).unwrap();
        serve(Tcp, 2, &many(30_000)).unwrap();
        assert_eq!(serve(Tcp, 3, &many(5_000)), Err(WriteError::Full { map: "backends", capacity: CEILING }));
    };
    bench.node.namespace.clone().enter(|| {
        let mut ports = (1024..5_000).cycle();
        during(fill, || {
            // Each lookup is made anew, and a known flow asks whether its backend is still a member.
            maps.next_generation().unwrap();
            let packet = query(ports.next().unwrap());
            bench.expect(FromPod(POD), &packet, Forwarded, &packet.to(BACKEND));
        });
    });

    let grown = |node: &Node| ["backends", "members", "affinities"].map(|map| capacity(node, map));
    assert_eq!(grown(&bench.node), [CEILING, CEILING / 4, Capacities::default().affinity]);
    let usage = |maps: &Maps| maps.usage().unwrap().into_iter().find(|it| it.map == "backends").unwrap();
    assert_eq!((usage(&maps).entries, usage(&maps).capacity), (CEILING, CEILING));

    // The next agent finds them, even without their pins.
    fs::remove_file(bench.node.bpffs.root().join(format!("maps/backends-v1-20x{CEILING}"))).unwrap();
    bench.node.reload();
    assert_eq!(grown(&bench.node), [CEILING, CEILING / 4, Capacities::default().affinity]);
    assert_eq!((bench.node.maps.ids(), usage(&bench.node.maps).entries), (ids, CEILING));
}

#[test]
fn flows_that_have_spilled_outlive_the_growth_of_their_map() {
    let mut bench = bench_with(Capacities { flows: 80_000, ..Capacities::default() });
    let maps = Maps::open(&bench.node.bpffs.root(), &bench.node.settings.bpf).unwrap();
    assert_eq!(capacity(&bench.node, "spilled_flows"), 8_192);
    bench.serve(Udp, SERVICE, &[BACKEND]);
    let answered = |bench: &mut Bench, port: u16| {
        bench.expect(FromUplink, &query(port).to(BACKEND).reply(), Delivered(POD), &query(port).reply());
    };
    bench.node.namespace.clone().enter(|| {
        // Half of the short-lived pool is this pod's share.
        let (first_spilled, mut ports) = (1024 + 5_000, 1024..);
        ports.by_ref().take(5_500).for_each(|port| _ = bench.send(FromPod(POD), &query(port)));
        assert!(!maps.conntrack_is_quiet());

        let mut spilled = Vec::from_iter(first_spilled..ports.start);
        let mut turn = 0;
        during(
            || maps.grow_overflow_if_needed().unwrap(),
            || {
                // Too few to be evicted.
                if spilled.len() < 2_000 {
                    spilled.extend(ports.next().inspect(|port| _ = bench.send(FromPod(POD), &query(*port))));
                }
                turn += 1;
                answered(&mut bench, spilled[turn % spilled.len()]);
            },
        );
        assert_eq!(capacity(&bench.node, "spilled_flows"), 10_000);
        let mut entries = 0;
        maps.conntrack_overflow.scan(|_, _| entries += 1).unwrap();
        assert_eq!(entries, 2 * spilled.len());
        // A collection must not take the map for empty.
        maps.collect_conntrack_garbage().unwrap();
        spilled.iter().for_each(|port| answered(&mut bench, *port));
    });
}
