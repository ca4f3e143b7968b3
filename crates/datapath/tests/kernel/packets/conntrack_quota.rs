//! One client cannot exhaust the conntrack table for the others.

use std::net::Ipv4Addr;
use std::sync::{LazyLock, Mutex, PoisonError};

use bootlace_datapath::layout::account;
use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::json;

use super::conntrack::{assert_carried, connect};
use super::policy::{enforce, isolate};
use super::*;
use crate::fixture::addresses::pod;
use crate::fixture::bench::Bench;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::{self, *};
use crate::fixture::packet::{ACK, Body, FIN, Packet, RST};

const GREEDY: Ipv4Addr = pod(1, 12);
const OVER_QUOTA: Verdict = Dropped("connection_limit");

fn with_a_small_table(test: impl Fn(&mut Bench) + Sync) {
    static SHARED: LazyLock<Mutex<Bench>> = LazyLock::new(|| Bench::with_conntrack_size(256).into());
    SHARED.lock().unwrap_or_else(PoisonError::into_inner).run(test);
}

/// Twice as many connections as the table holds.
fn flood(bench: &Bench) -> impl Iterator<Item = u16> + use<> {
    10_000..10_000 + bench.node.settings.bpf.flows as u16
}

fn totals(bench: &Bench) -> account {
    bench.node.maps.accounts.get(&0).unwrap()
}

/// An outsider's request through the node port, and the backend's answer.
fn open_from_outside(bench: &mut Bench, protocol: Protocol, client: SocketAddrV4) -> Packet {
    let first = Packet::first(protocol, client, NODE_PORT);
    assert_eq!(bench.send(FromUplink, &first).verdict, Delivered(NEIGHBOUR));
    bench.send(FromPod(NEIGHBOUR), &first.to(BACKEND).reply());
    assert_eq!(bench.send(FromUplink, &first.next()).verdict, Delivered(NEIGHBOUR));
    first.next()
}

/// Returns what became of the SYN.
fn shake_hands(bench: &mut Bench, port: u16) -> Verdict {
    let syn = Packet::first(Tcp, at(GREEDY, port), FAR_BACKEND);
    let verdict = bench.send(FromPod(GREEDY), &syn).verdict;
    if verdict == Forwarded {
        bench.send(FromUplink, &syn.reply());
        bench.send(FromPod(GREEDY), &syn.next());
    }
    verdict
}

fn forged(number: u16) -> SocketAddrV4 {
    let [high, low] = number.to_be_bytes();
    at(Ipv4Addr::new(198, 18, high, low), 40_000)
}

#[test]
fn a_flood_neither_evicts_nor_blocks_other_clients() {
    type Flood = fn(&mut Bench, u16);
    let floods: [(&str, Flood); 4] = [
        ("datagrams", |bench, port| {
            let datagram = Packet::first(Udp, at(GREEDY, port), FAR_BACKEND);
            assert_eq!(bench.send(FromPod(GREEDY), &datagram).verdict, Forwarded);
            bench.send(FromUplink, &datagram.reply());
        }),
        ("connections", |bench, port| _ = shake_hands(bench, port)),
        ("forged datagrams", |bench, number| {
            _ = bench.send(FromUplink, &Packet::first(Udp, forged(number), NODE_PORT))
        }),
        ("forged handshakes", |bench, number| {
            let syn = Packet::first(Tcp, forged(number), NODE_PORT);
            bench.send(FromUplink, &syn);
            bench.send(FromPod(NEIGHBOUR), &syn.to(BACKEND).reply());
            bench.send(FromUplink, &Packet { body: Body::Tcp { flags: ACK, sequence: 1 << 31 }, ..syn });
        }),
    ];
    with_a_small_table(|bench| {
        for (name, one) in floods {
            bench.flush_conntrack();
            [Tcp, Udp].iter().for_each(|protocol| bench.serve(*protocol, ANY_NODE_PORT, &[BACKEND]));
            let idle = [Tcp, Udp].map(|protocol| open_from_outside(bench, protocol, OUTSIDE_CLIENT));
            flood(bench).for_each(|number| one(bench, number));

            // A query that waits for its answer while the flood goes on.
            bench.serve(Udp, SERVICE, &[BACKEND]);
            let query = Packet::first(Udp, CLIENT, SERVICE);
            bench.send(FromPod(POD), &query);
            let late = open_from_outside(bench, Tcp, at(OUTSIDER, 40_001));
            flood(bench).for_each(|number| one(bench, number + 20_000));

            bench.expect(FromPod(NEIGHBOUR), &query.to(BACKEND).reply(), Delivered(POD), &query.reply());
            for request in idle.iter().chain([&late]) {
                let spoken = bench.send(FromPod(NEIGHBOUR), &request.to(BACKEND).reply());
                assert_eq!(spoken.source_port(), NODE_PORT.port(), "{request:?} after {name}");
            }
            connect(bench, Tcp, CLIENT);
        }
    });
}

#[test]
fn a_client_over_its_quota_is_dropped_until_it_closes_a_connection() {
    with_a_small_table(|bench| {
        let verdicts: Vec<_> = flood(bench).map(|port| shake_hands(bench, port)).collect();
        let admitted = verdicts.iter().take_while(|verdict| **verdict == Forwarded).count() as u32;
        // Three quarters of the pool, which is three quarters of the table.
        assert_eq!(admitted, bench.node.settings.bpf.flows / 2 * 9 / 16);
        assert!(verdicts[admitted as usize..].iter().all(|verdict| *verdict == OVER_QUOTA));
        assert!(!bench.node.maps.conntrack_is_crowded());

        let oldest = Packet::first(Tcp, at(GREEDY, 10_000), FAR_BACKEND);
        bench.send(FromPod(GREEDY), &oldest.with_flags(RST));
        assert_eq!([1, 2].map(|port| shake_hands(bench, port)), [Forwarded, OVER_QUOTA]);
    });
}

#[test]
fn the_programs_count_the_same_usage_as_garbage_collection() {
    with_a_small_table(|bench| {
        enforce(bench, &[isolate(POD, json!([]), json!([{}]))]);
        let random = &mut fastrand::Rng::with_seed(7);
        [Tcp, Udp].iter().for_each(|protocol| bench.serve(*protocol, SERVICE, &[BACKEND]));
        for _ in 0..400 {
            let (protocol, target) =
                (random.choice([Tcp, Udp]).unwrap(), random.choice([SERVICE, BACKEND]).unwrap());
            let first = Packet::first(protocol, at(POD, target.port() + random.u16(..40)), target);
            let later = [first.next(), first.with_flags(FIN | ACK), first.with_flags(RST)];
            let packet = random
                .choice(later.into_iter().filter(|_| protocol == Tcp).chain([first]).collect::<Vec<_>>())
                .unwrap();
            bench.send(FromPod(POD), &packet);
            bench.send(FromPod(NEIGHBOUR), &packet.to(BACKEND).reply());
        }
        let kept = totals(bench);
        bench.node.maps.collect_conntrack_garbage().unwrap();
        assert_eq!(kept, totals(bench));
        assert!(kept.connections > 0 && kept.short_lived > 0, "{kept:?}");
    });
}

#[test]
fn a_crowded_table_expires_connections_idle_for_a_day() {
    with_a_small_table(|bench| {
        let idle = connect(bench, Tcp, CLIENT);
        bench.age_conntrack(2 * 86_400);
        bench.node.maps.collect_conntrack_garbage().unwrap();
        assert_carried(bench, &idle);

        flood(bench).for_each(|port| _ = shake_hands(bench, port));
        for number in flood(bench).take(20) {
            let syn = Packet::first(Tcp, at(FAR_POD, number), BACKEND);
            bench.send(FromUplink, &syn);
            bench.send(FromPod(NEIGHBOUR), &syn.next().reply());
        }
        assert!(bench.node.maps.conntrack_is_crowded(), "{:?}", totals(bench));
        bench.age_conntrack(2 * 86_400);
        assert_carried(bench, &idle);
        bench.node.maps.collect_conntrack_garbage().unwrap();
        assert_eq!(totals(bench).connections, 1);
    });
}
