//! Only a datagram's first fragment has ports, yet all must get the same verdict.

use bootlace_model::net::Protocol::Udp;

use super::*;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::on_the_bench;
use crate::fixture::packet::Packet;

#[test]
fn fragments_follow_their_first_in_any_order() {
    let rows = [
        (FromPod(POD), CLIENT, SERVICE, [0, 1, 2], 0),
        (FromPod(POD), CLIENT, SERVICE, [0, 2, 1], 0),
        (FromPod(POD), CLIENT, SERVICE, [0, 1, 2], 3),
        (FromUplink, OUTSIDE_CLIENT, NODE_PORT, [0, 2, 1], 1),
    ];
    on_the_bench(|bench| {
        bench.serve(Udp, SERVICE, &[BACKEND]);
        bench.serve(Udp, ANY_NODE_PORT, &[BACKEND]);
        for (hook, client, frontend, order, extensions) in rows {
            let pieces = Packet { extensions, ..Packet::first(Udp, client, frontend) }.fragments();
            for piece in order.map(|index| &pieces[index]) {
                bench.expect(hook, piece, Delivered(NEIGHBOUR), &piece.to(BACKEND));
            }
        }
        for piece in Packet::first(Udp, BACKEND, CLIENT).fragments() {
            bench.expect(FromPod(NEIGHBOUR), &piece, Delivered(POD), &piece.from(SERVICE));
        }
    });
}

#[test]
fn interleaved_datagrams_keep_their_own_backends() {
    on_the_bench(|bench| {
        let other = at(CLUSTER_IP, 81);
        bench.serve(Udp, SERVICE, &[BACKEND]);
        bench.serve(Udp, other, &[FAR_BACKEND]);
        let [near, far] = [SERVICE, other].map(|frontend| Packet::first(Udp, CLIENT, frontend).fragments());
        for (near, far) in near.iter().zip(&far) {
            bench.expect(FromPod(POD), near, Delivered(NEIGHBOUR), &near.to(BACKEND));
            bench.expect(FromPod(POD), far, Forwarded, &far.to(FAR_BACKEND));
        }
    });
}

#[test]
fn fragments_leave_by_an_uplink_only_through_the_stack() {
    on_the_bench(|bench| {
        bench.serve(Udp, ANY_NODE_PORT, &[BACKEND]);
        let request = Packet::first(Udp, OUTSIDE_CLIENT, NODE_PORT);
        bench.send(FromUplink, &request);
        for piece in request.to(BACKEND).reply().fragments() {
            bench.expect(FromPod(NEIGHBOUR), &piece, Passed(0), &piece);
            bench.expect(ToUplink, &piece, Passed(0), &piece.from(NODE_PORT));
        }
    });
}
