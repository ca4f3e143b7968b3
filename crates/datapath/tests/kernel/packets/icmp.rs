//! ICMP errors about translated packets, and packets for which the stack must send one.

use bootlace_datapath::layout::MARK_SEEN;
use bootlace_model::net::Protocol::{Tcp, Udp};

use super::*;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::on_the_bench;
use crate::fixture::packet::{Body, Packet};

#[test]
fn an_error_about_a_request_is_translated_for_the_client() {
    on_the_bench(|bench| {
        for (protocol, extensions) in PROTOCOLS.into_iter().zip(0..) {
            bench.serve(protocol, SERVICE, &[FAR_BACKEND]);
            let request = Packet { extensions, ..Packet::first(protocol, CLIENT, SERVICE) };
            bench.send(FromPod(POD), &request);
            // Where the error enters, its sender, the source that the client sees, and its verdict.
            for (hook, reporter, heard_from, verdict) in [
                (FromUplink, FAR_POD, CLUSTER_IP, Delivered(POD)),
                (FromUplink, ROUTER, ROUTER, Delivered(POD)),
                (ToPod(POD), HOST, HOST, Passed(0)),
            ] {
                let error = request.to(FAR_BACKEND).too_big_for(reporter);
                bench.expect(hook, &error, verdict, &request.too_big_for(heard_from));
            }
        }
    });
}

#[test]
fn an_error_about_a_reply_is_translated_for_the_backend() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            bench.serve(protocol, SERVICE, &[BACKEND]);
            bench.serve(protocol, ANY_NODE_PORT, &[BACKEND]);
            for (hook, client, frontend, reporter) in [
                (FromPod(POD), CLIENT, SERVICE, POD),
                (FromUplink, OUTSIDE_CLIENT, NODE_PORT, OUTSIDER),
                (FromUplink, OUTSIDE_CLIENT, NODE_PORT, ROUTER),
            ] {
                let request = Packet::first(protocol, client, frontend);
                bench.send(hook, &request);
                let translated = request.to(BACKEND).reply().too_big_for(reporter);
                bench.expect(hook, &request.reply().too_big_for(reporter), Delivered(NEIGHBOUR), &translated);
            }
        }
    });
}

#[test]
fn an_error_creates_no_entry_and_cannot_use_another_clients() {
    on_the_bench(|bench| {
        bench.serve(Tcp, ANY_NODE_PORT, &[BACKEND]);
        let request = Packet::first(Tcp, OUTSIDE_CLIENT, NODE_PORT);
        let error = request.reply().too_big_for(ROUTER);
        bench.expect(FromUplink, &error, Passed(0), &error);
        assert_eq!(bench.conntrack_entries(), 0);

        bench.send(FromUplink, &request);
        assert_eq!(bench.send(FromPod(POD), &error.from(at(POD, 0))).verdict, Dropped("spoofed_source"));
        let misaddressed = error.to(at(POD, 0));
        bench.expect(FromUplink, &misaddressed, Passed(0), &misaddressed);
    });
}

#[test]
fn pings_between_pods_bypass_the_stack() {
    on_the_bench(|bench| {
        let ping = Packet::new(at(POD, 7), at(NEIGHBOUR, 0), Body::Echo { reply: false });
        bench.expect(FromPod(POD), &ping, Delivered(NEIGHBOUR), &ping);
        bench.expect(FromPod(NEIGHBOUR), &ping.reply(), Delivered(POD), &ping.reply());
        assert_eq!(bench.conntrack_entries(), 2);
    });
}

#[test]
fn an_expired_ttl_or_an_oversized_packet_is_left_to_the_stack() {
    on_the_bench(|bench| {
        bench.serve(Udp, SERVICE, &[FAR_BACKEND]);
        let empty = Packet { payload: 0, ..Packet::first(Udp, CLIENT, SERVICE) };
        let room =
            bench.node.maps.this_node.get(&0).unwrap().pod_mtu as usize - empty.encode(bench.family).len();
        let stack = Passed(MARK_SEEN);
        for (ttl, payload, verdict) in [
            (255, 0, Forwarded),
            (2, 0, Forwarded),
            (1, 0, stack),
            (0, 0, stack),
            (64, room, Forwarded),
            (64, room + 1, stack),
        ] {
            let request = Packet { ttl, payload, ..empty.clone() };
            bench.expect(FromPod(POD), &request, verdict, &request.to(FAR_BACKEND));
        }
    });
}
