//! Malformed and spoofed packets.

use bootlace_datapath::layout::{MARK_MASQUERADE, MARK_SEEN};
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Sctp, Tcp, Udp};

use super::*;
use crate::fixture::addresses::{FAR_HOST, gateway_ip, pod};
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::Packet;

#[test]
fn a_pod_sends_only_from_its_own_address() {
    on_the_bench(|bench| {
        let neighbours = Packet::first(Udp, BACKEND, FAR_BACKEND);
        bench.expect(FromPod(NEIGHBOUR), &neighbours, Forwarded, &neighbours);
        for source in [NEIGHBOUR, FAR_POD, pod(1, 99), gateway_ip(1), HOST, OUTSIDER, ANY] {
            let forged = neighbours.from(at(source, BACKEND.port()));
            for packet in forged.fragments().iter().chain([&forged]) {
                assert_eq!(bench.send(FromPod(POD), packet).verdict, Dropped("spoofed_source"), "{packet:?}");
            }
        }
    });
}

#[test]
fn ipv4_mapped_sources_are_dropped() {
    on_the_bench(|bench| {
        bench.family = Family::V6;
        let mut bytes = Packet::first(Udp, CLIENT, BACKEND).encode(Family::V6);
        bytes[8..24].copy_from_slice(&POD.to_ipv6_mapped().octets());
        assert_eq!(bench.send_bytes(FromPod(POD), &bytes).unwrap().verdict, Dropped("malformed"));
    });
}

#[test]
fn the_tunnel_port_of_a_node_is_out_of_reach_even_through_a_service() {
    on_the_bench(|bench| {
        let port = bench.node.settings.tunnel_port;
        bench.serve(Udp, SERVICE, &[at(FAR_HOST, port)]);
        bench.serve(Udp, ANY_NODE_PORT, &[at(FAR_HOST, port)]);
        let guarded = Dropped("tunnel_port");
        for (hook, protocol, client, target, verdict) in [
            (FromPod(POD), Udp, CLIENT, at(HOST, port), guarded),
            (FromPod(POD), Udp, CLIENT, at(gateway_ip(1), port), guarded),
            (FromPod(POD), Udp, CLIENT, at(FAR_HOST, port), guarded),
            (FromPod(POD), Udp, CLIENT, at(OUTSIDER, port), guarded),
            (FromPod(POD), Udp, CLIENT, SERVICE, guarded),
            (FromUplink, Udp, OUTSIDE_CLIENT, NODE_PORT, guarded),
            (FromPod(POD), Udp, CLIENT, at(NEIGHBOUR, port), Delivered(NEIGHBOUR)),
            (FromPod(POD), Udp, CLIENT, at(FAR_POD, port), Forwarded),
            (FromPod(POD), Tcp, CLIENT, at(FAR_HOST, port), Passed(MARK_MASQUERADE)),
        ] {
            let packet = Packet::first(protocol, client, target);
            for packet in [&packet, &packet, &packet.fragments()[0]] {
                assert_eq!(bench.send(hook, packet).verdict, verdict, "{} {packet:?}", bench.family);
            }
        }
    });
}

#[test]
fn a_client_that_happens_to_have_wireguards_port_is_answered() {
    let mut bench = Bench::new();
    bench.node.settings.encryption.enabled = true;
    bench.upgrade(|_, _| {});
    bench.run(|bench| {
        bench.serve(Udp, ANY_NODE_PORT, &[BACKEND]);
        let request = Packet::first(Udp, at(OUTSIDER, bench.node.settings.tunnel_port), NODE_PORT);
        bench.expect(FromUplink, &request, Delivered(NEIGHBOUR), &request.to(BACKEND));
        assert_eq!(bench.send(FromPod(NEIGHBOUR), &request.to(BACKEND).reply()).verdict, Forwarded);
    });
}

#[test]
fn the_tunnel_leads_only_to_the_pods_of_known_peers() {
    on_the_bench(|bench| {
        let packet = Packet::first(Tcp, at(gateway_ip(1), 40_000), FAR_BACKEND);
        bench.expect(ToTunnel, &packet, Passed(MARK_SEEN), &Packet { ttl: 255, ..packet.clone() });
        for target in [pod(3, 10), OUTSIDER] {
            assert_eq!(bench.send(ToTunnel, &packet.to(at(target, 80))).verdict, Dropped("no_route"));
        }
    });
}

/// Packets of every shape that the programs translate, each with how many of its last bytes they never read.
fn samples(bench: &mut Bench, client: SocketAddrV4) -> [(Packet, usize); 6] {
    PROTOCOLS.into_iter().for_each(|protocol| bench.serve(protocol, ANY_NODE_PORT, &[BACKEND]));
    let [tcp, udp, sctp] = [Tcp, Udp, Sctp].map(|protocol| Packet::first(protocol, client, NODE_PORT));
    let (error, [first_fragment, ..]) = (udp.reply().too_big_for(*client.ip()), udp.fragments());
    [
        (Packet { extensions: 2, ..tcp.clone() }, 20),
        (tcp, 20),
        (udp, 20),
        (sctp, 20),
        (error, 16),
        (first_fragment, 504),
    ]
}

#[test]
fn a_packet_with_truncated_headers_reaches_no_pod() {
    on_the_bench(|bench| {
        for (hook, client) in [(FromPod(POD), CLIENT), (FromUplink, OUTSIDE_CLIENT)] {
            for (packet, unread) in samples(bench, client) {
                let whole = packet.encode(bench.family);
                for length in 0..=whole.len() {
                    // Newer kernels will not run a packet without a whole IP header.
                    let Ok(outcome) = bench.send_bytes(hook, &whole[..length]) else {
                        assert!(length < 40);
                        continue;
                    };
                    let is_expected = match (length >= whole.len() - unread, hook, outcome.verdict) {
                        (true, _, verdict) => verdict == Delivered(NEIGHBOUR),
                        (false, FromUplink, Passed(0)) => outcome.bytes == whole[..length],
                        (false, _, verdict) => matches!(verdict, Dropped("malformed" | "rewrite_failed")),
                    };
                    assert!(is_expected, "{:?} for {length} bytes of {packet:?}", outcome.verdict);
                }
            }
        }
    });
}

#[test]
fn corrupt_packets_never_pass_with_a_spoofed_source() {
    on_the_bench(|bench| {
        let family = bench.family;
        let (source, header) = if family == Family::V4 { (12..16, 20) } else { (8..24, 40) };
        let honest = Packet::first(Udp, CLIENT, BACKEND).encode(family);
        let samples = samples(bench, CLIENT).map(|(packet, _)| packet.encode(family));
        let (mut random, mut dropped) = (fastrand::Rng::with_seed(1), 0);
        const ROUNDS: usize = 3000;
        for round in 0..ROUNDS {
            let mut bytes = samples[round % samples.len()].clone();
            let reach = bytes.len().min(100);
            (0..random.usize(1..6)).for_each(|_| bytes[random.usize(..reach)] = random.u8(..));
            if random.u8(..4) == 0 {
                bytes.truncate(random.usize(header..bytes.len()));
            }
            let outcome = bench.send_bytes(FromPod(POD), &bytes).unwrap();
            if matches!(outcome.verdict, Dropped(_)) {
                dropped += 1;
                continue;
            }
            assert_eq!(outcome.bytes.len(), bytes.len());
            assert_eq!(outcome.bytes[source.clone()], honest[source.clone()], "round {round}: {bytes:02x?}");
        }
        assert!(
            (ROUNDS / 10..ROUNDS * 9 / 10).contains(&dropped),
            "{dropped} dropped: the garbage is too alike"
        );
    });
}
