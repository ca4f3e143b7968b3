//! The next holder of another node's pod address cannot answer on the last one's flows.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::json;

use super::policy::{NO_INGRESS, enforce, isolate};
use super::*;
use crate::fixture::addresses::{Twin, router};
use crate::fixture::bench::Fate::*;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::Packet;

/// Tells the maps who holds `FAR_POD`: as a running agent does, or one that has just listed all Pods.
fn note(bench: &Bench, holder: Option<u64>, after_a_gap: bool) {
    let [own, far] = [POD, FAR_POD].map(|pod| bench.family.ip(pod));
    let holder_of = |address| if address == far { holder } else { (address == own).then_some(0) };
    let listed = [own, far].into_iter().filter(|address| !after_a_gap || holder_of(*address).is_some());
    bench.node.maps.update_address_owners(holder_of, &HashSet::from_iter(listed), after_a_gap).unwrap();
}

/// Opens a flow from `POD`, and returns the server's next packet.
fn open(bench: &mut Bench, protocol: Protocol, server: Ipv4Addr) -> Packet {
    let first = Packet::first(protocol, CLIENT, at(server, 7946));
    bench.send(FromPod(POD), &first);
    bench.send(FromUplink, &first.next().reply());
    first.next().reply()
}

#[test]
fn a_flow_lets_replies_in_only_while_its_server_is_the_same_pod() {
    // Before, after, whether the agent saw the change, and whether datagrams and segments still get in.
    let stories = [
        (Some(1), Some(1), false, [true, true]),
        (Some(1), Some(2), true, [false, false]),
        (Some(1), Some(2), false, [false, false]),
        (Some(1), None, true, [false, false]),
        (Some(1), None, false, [false, false]),
        // Its first packets come before the Pod lists its address.
        (None, Some(2), true, [true, true]),
        // Another pod may have come and gone.
        (None, Some(2), false, [false, true]),
    ];
    on_the_bench(|bench| {
        for story @ (before, after, is_seen, admitted) in stories {
            bench.forget_flows();
            enforce(bench, &[]);
            note(bench, before, true);
            let replies = [Udp, Tcp].map(|protocol| open(bench, protocol, FAR_POD));
            let from_a_node = open(bench, Udp, router(2));
            note(bench, after, !is_seen);

            // The policy comes only now, and must not find the flows trusted.
            enforce(bench, &[isolate(POD, json!([]), json!([{}]))]);
            let fates = replies.each_ref().map(|reply| bench.send(FromUplink, reply).fate);
            assert_eq!(fates, admitted.map(|it| if it { Delivered(POD) } else { NO_INGRESS }), "{story:?}");
            assert_eq!(bench.send(FromUplink, &from_a_node).fate, Delivered(POD), "{story:?}");
            for protocol in [Udp, Tcp] {
                let reply = open(bench, protocol, FAR_POD);
                assert_eq!(bench.send(FromUplink, &reply).fate, Delivered(POD), "a new flow after {story:?}");
            }
        }
    });
}
