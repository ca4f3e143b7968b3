//! A remote pod that reuses an address cannot reply on the previous pod's conntrack entries.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::json;

use super::policy::{NO_INGRESS, enforce, isolate};
use super::*;
use crate::fixture::addresses::{InFamily, gateway_ip};
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::Packet;

/// Records who owns `FAR_POD`, as after a watch event or, with `after_a_gap`, a full list.
fn set_owner(bench: &Bench, owner: Option<u64>, after_a_gap: bool) {
    let [own, far] = [POD, FAR_POD].map(|pod| bench.family.ip(pod));
    let owner_of = |address| if address == far { owner } else { (address == own).then_some(0) };
    let listed = [own, far].into_iter().filter(|address| !after_a_gap || owner_of(*address).is_some());
    bench.node.maps.update_address_owners(owner_of, &HashSet::from_iter(listed), after_a_gap).unwrap();
}

/// Opens a connection from `POD`, and returns the server's next packet.
fn open(bench: &mut Bench, protocol: Protocol, server: Ipv4Addr) -> Packet {
    let first = Packet::first(protocol, CLIENT, at(server, 7946));
    bench.send(FromPod(POD), &first);
    bench.send(FromUplink, &first.next().reply());
    first.next().reply()
}

#[test]
fn an_entry_admits_replies_only_while_its_server_is_the_same_pod() {
    // The old owner, the new owner, whether the agent saw the change, and whether UDP and TCP replies still pass.
    let scenarios = [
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
        for scenario @ (before, after, is_seen, admitted) in scenarios {
            bench.flush_conntrack();
            enforce(bench, &[]);
            set_owner(bench, before, true);
            let replies = [Udp, Tcp].map(|protocol| open(bench, protocol, FAR_POD));
            let from_a_node = open(bench, Udp, gateway_ip(2));
            set_owner(bench, after, !is_seen);

            // The policy arrives last, and must not trust the existing entries.
            enforce(bench, &[isolate(POD, json!([]), json!([{}]))]);
            let verdicts = replies.each_ref().map(|reply| bench.send(FromUplink, reply).verdict);
            assert_eq!(
                verdicts,
                admitted.map(|it| if it { Delivered(POD) } else { NO_INGRESS }),
                "{scenario:?}"
            );
            assert_eq!(bench.send(FromUplink, &from_a_node).verdict, Delivered(POD), "{scenario:?}");
            for protocol in [Udp, Tcp] {
                let reply = open(bench, protocol, FAR_POD);
                assert_eq!(
                    bench.send(FromUplink, &reply).verdict,
                    Delivered(POD),
                    "a new flow after {scenario:?}"
                );
            }
        }
    });
}
