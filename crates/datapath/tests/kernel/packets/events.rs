//! What the programs tell the agent about packets.

use std::net::{IpAddr, SocketAddr};

use bootlace_datapath::bpf::Events;
use bootlace_datapath::layout::*;
use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::json;

use super::policy::{enforce, isolate};
use super::*;
use crate::fixture::addresses::InFamily;
use crate::fixture::bench::Hook::{self, *};
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::{ACK, Body, FIN, Packet, RST};

fn listen(bench: &Bench) -> Events {
    let mut events = Events::open(&bench.node.maps).unwrap();
    events.drain(usize::MAX, |_, _| {});
    events
}

/// Sends the packets, and returns each event with its payload.
fn play(bench: &mut Bench, packets: &[(Hook, &Packet)]) -> Vec<(event, Vec<u8>)> {
    let (mut events, mut reported) = (listen(bench), Vec::new());
    packets.iter().for_each(|(hook, packet)| drop(bench.send(*hook, packet)));
    events.drain(usize::MAX, |event, payload| reported.push((*event, payload.to_vec())));
    reported
}

fn kinds(reported: &[(event, Vec<u8>)]) -> Vec<event_kind> {
    reported.iter().map(|(event, _)| event.kind.into()).collect()
}

/// Source, destination, and the Service.
fn ends(event: &event) -> [SocketAddr; 3] {
    let end = |address: address, port: u16| SocketAddr::new(IpAddr::from(address), u16::from_be(port));
    let tuple { source, destination, source_port, destination_port, .. } = event.tuple;
    [end(source, source_port), end(destination, destination_port), event.frontend.into()]
}

#[test]
fn start_accept_and_end_are_reported_once_with_the_backends_address() {
    on_the_bench(|bench| {
        bench.serve(Tcp, SERVICE, &[BACKEND]);
        let request = Packet::first(Tcp, CLIENT, SERVICE);
        let reply = request.to(BACKEND).reply();
        let (client, server) = (FromPod(POD), FromPod(NEIGHBOUR));
        let reported = play(
            bench,
            &[
                (client, &request),
                (server, &reply),
                (client, &request.next()),
                (client, &request.with_flags(FIN | ACK)),
                (server, &reply.with_flags(FIN | ACK)),
                (client, &request.with_flags(ACK)),
                (client, &request.with_flags(RST)),
            ],
        );
        assert_eq!(kinds(&reported), [EVENT_START, EVENT_SIGNAL, EVENT_END]);
        let twins = |ends: [SocketAddrV4; 3]| ends.map(|end| bench.family.socket(end));
        assert_eq!((ends(&reported[0].0), reported[0].0.flags), (twins([CLIENT, BACKEND, SERVICE]), 0));
        assert_eq!(
            (ends(&reported[2].0), reported[2].0.flags.into()),
            (twins([BACKEND, CLIENT, SERVICE]), EVENT_IS_REPLY)
        );

        let ping = Packet::new(CLIENT, at(NEIGHBOUR, 0), Body::Echo { reply: false });
        assert_eq!(kinds(&play(bench, &[(client, &ping), (server, &ping.reply())])), [EVENT_SIGNAL; 2]);
    });
}

#[test]
fn link_local_multicast_is_not_reported() {
    const IPV6_DESTINATION: usize = 24;
    on_the_bench(|bench| {
        if bench.family == bootlace_model::net::Family::V6 {
            let mut bytes =
                Packet::new(HOST_CLIENT, CLIENT, Body::Echo { reply: false }).encode(bench.family);
            bytes[IPV6_DESTINATION..][..2].copy_from_slice(&[0xff, 0x02]);
            for hook in [ToPod(POD), ToTunnel] {
                let mut events = listen(bench);
                bench.send_bytes(hook, &bytes).unwrap();
                events.drain(usize::MAX, |event, _| panic!("{hook:?} reported {event:?}"));
            }
        }
    });
}

#[test]
fn a_drop_names_its_reason_and_the_service() {
    on_the_bench(|bench| {
        let empty = at(CLUSTER_IP, 81);
        bench.serve(Tcp, SERVICE, &[BACKEND]);
        bench.serve(Tcp, empty, &[]);
        enforce(bench, &[isolate(NEIGHBOUR, json!([]), json!([]))]);
        for (frontend, destination, reason) in
            [(SERVICE, BACKEND, DROP_POLICY_INGRESS), (empty, empty, DROP_NO_BACKEND)]
        {
            let reported = play(bench, &[(FromPod(POD), &Packet::first(Tcp, CLIENT, frontend))]);
            assert_eq!((kinds(&reported), reported[0].0.reason.into()), (vec![EVENT_DROP], reason));
            assert_eq!(
                ends(&reported[0].0),
                [CLIENT, destination, frontend].map(|end| bench.family.socket(end))
            );
        }
    });
}

#[test]
fn only_dns_at_the_clients_node_and_the_start_of_http_are_copied() {
    on_the_bench(|bench| {
        let query = Packet::first(Udp, CLIENT, at(FAR_POD, 53));
        let answer = Packet { payload: 1000, ..query.reply() };
        let served = Packet::first(Udp, at(FAR_POD, 40_000), at(POD, 53));
        let reported = play(bench, &[(FromPod(POD), &query), (FromUplink, &answer), (FromUplink, &served)]);
        assert_eq!(kinds(&reported), [EVENT_START, EVENT_PAYLOAD, EVENT_PAYLOAD, EVENT_START]);
        assert!(query.encode(bench.family).ends_with(&reported[1].1));
        assert_eq!([reported[1].1.len(), reported[2].1.len()], [query.payload, EVENT_PAYLOAD_LIMIT as usize]);

        let segment = Packet::first(Tcp, CLIENT, BACKEND).next();
        for (start, is_copied) in [(b"GET ", true), (b"HTTP", false), (b"\x16\x03\x01\x02", false)] {
            let (mut events, mut bytes, mut copies) =
                (listen(bench), segment.encode(bench.family), Vec::new());
            let payload = bytes.len() - segment.payload;
            bytes[payload..][..4].copy_from_slice(start);
            bench.send_bytes(FromPod(POD), &bytes).unwrap();
            events.drain(usize::MAX, |_, payload| copies.push(payload.to_vec()));
            assert_eq!(copies, Vec::from_iter(is_copied.then(|| bytes[payload..].to_vec())));
        }
    });
}

#[test]
fn a_full_ring_still_forwards_packets_and_reports_drops() {
    on_the_bench(|bench| {
        let mut events = listen(bench);
        let (lost_before, sent) = (events.lost(), EVENT_RING_SIZE as usize / size_of::<event>() * 2 / 3);
        let ping = Packet::new(CLIENT, at(NEIGHBOUR, 0), Body::Echo { reply: false }).encode(bench.family);
        for _ in 0..sent {
            let outcome = bench.send_bytes(FromPod(POD), &ping).unwrap();
            assert_eq!(outcome.verdict, crate::fixture::bench::Verdict::Delivered(NEIGHBOUR));
        }
        bench.send_bytes(FromPod(NEIGHBOUR), &ping).unwrap();

        let mut reasons = Vec::new();
        events.drain(usize::MAX, |event, _| reasons.push(drop_reason::from(event.reason)));
        assert_eq!(reasons.pop(), Some(DROP_SPOOFED_SOURCE));
        let lost = (events.lost() - lost_before) as usize;
        assert_eq!((lost > 0, lost + reasons.len()), (true, sent));
    });
}
