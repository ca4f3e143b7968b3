//! Policy together with conntrack, Services, host sockets and updates.

use std::net::Ipv4Addr;
use std::thread;

use bootlace_datapath::bpf::Maps;
use bootlace_datapath::layout::{MARK_SEEN, TALLY_AUDITED};
use bootlace_lab_policies::Cluster;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::{Value, json};

use super::*;
use crate::fixture::addresses::{FAR_HOST, InFamily, gateway_ip, pod};
use crate::fixture::bench::Hook::{self, *};
use crate::fixture::bench::Verdict::{self, *};
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::{ACK, Body, FIN, Packet, SYN};
use crate::fixture::policy::{Enforcer, node_object, pod_object};

pub const NO_INGRESS: Verdict = Dropped("policy_ingress");
pub const NO_EGRESS: Verdict = Dropped("policy_egress");
pub const FAR_CLIENT: SocketAddrV4 = at(FAR_POD, 40_000);

/// Each pod has the label `is`, with its IPv4 address.
pub fn is(pod: Ipv4Addr) -> Value {
    json!({"matchLabels": {"is": pod}})
}

/// Isolates a pod in both directions, but for these rules.
pub fn isolate(pod: Ipv4Addr, ingress: Value, egress: Value) -> Value {
    let spec = json!({"podSelector": is(pod), "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress});
    json!({"metadata": {"name": pod, "namespace": "shop"}, "spec": spec})
}

fn only(direction: &str, peer: Ipv4Addr) -> Value {
    let ports = PROTOCOLS.map(|protocol| json!({"protocol": protocol, "port": 8080}));
    json!([{direction: [{"podSelector": is(peer)}], "ports": ports}])
}

pub fn shop(policies: &[Value]) -> Cluster {
    let pods = [POD, NEIGHBOUR, FAR_POD].map(|pod| pod_object(pod, "shop", json!({"is": pod}), json!([])));
    let namespaces = vec![json!({"metadata": {"name": "shop"}})];
    let nodes = [1, 2].map(|number| node_object(number, json!({"is": number.to_string()}))).into();
    Cluster { namespaces, nodes, pods: pods.into(), policies: policies.into() }
}

pub fn enforce(bench: &Bench, policies: &[Value]) {
    Enforcer::new(&bench.node).enforce(&shop(policies)).unwrap();
}

#[track_caller]
pub fn assert_verdicts(bench: &mut Bench, rows: &[(Hook, &Packet, Verdict)]) {
    for (row, (hook, packet, verdict)) in rows.iter().enumerate() {
        assert_eq!(bench.send(*hook, packet).verdict, *verdict, "row {row}: {} {packet:?}", bench.family);
    }
}

#[test]
fn only_replies_errors_and_late_packets_match_a_connection() {
    on_the_bench(|bench| {
        enforce(bench, &[isolate(POD, json!([]), only("to", FAR_POD))]);
        let request = Packet::first(Tcp, CLIENT, FAR_BACKEND);
        let (reply, error) = (request.reply(), request.too_big_for(OUTSIDER));
        let ping = Packet::new(FAR_BACKEND, CLIENT, Body::Echo { reply: false });
        assert_verdicts(
            bench,
            &[
                (FromUplink, &reply, NO_INGRESS),
                (FromUplink, &error, NO_INGRESS),
                (FromPod(POD), &request, Forwarded),
                (FromUplink, &reply, Delivered(POD)),
                (FromUplink, &error, Delivered(POD)),
                (FromPod(POD), &reply.too_big_for(POD), Forwarded),
                (FromUplink, &reply.with_flags(SYN), NO_INGRESS),
                (FromUplink, &reply.to(at(POD, 40_001)), NO_INGRESS),
                (FromUplink, &ping, NO_INGRESS),
                (FromPod(POD), &ping.reply(), NO_EGRESS),
                (FromPod(POD), &request.with_flags(FIN | ACK), Forwarded),
                (FromUplink, &reply.with_flags(FIN | ACK), Delivered(POD)),
                (FromPod(POD), &request.with_flags(ACK), Forwarded),
                (FromUplink, &reply.with_flags(FIN | ACK), Delivered(POD)),
            ],
        );
    });
}

#[test]
fn fragments_share_their_datagrams_verdict() {
    on_the_bench(|bench| {
        enforce(bench, &[isolate(NEIGHBOUR, only("from", FAR_POD), json!([]))]);
        let request = Packet::first(Udp, FAR_CLIENT, BACKEND);
        let pieces = request.fragments();
        assert_verdicts(bench, &pieces.each_ref().map(|piece| (FromUplink, piece, Delivered(NEIGHBOUR))));
        let pieces = request.reply().fragments();
        assert_verdicts(bench, &pieces.each_ref().map(|piece| (FromPod(NEIGHBOUR), piece, Forwarded)));
        let pieces = request.to(at(NEIGHBOUR, 53)).fragments();
        assert_verdicts(bench, &pieces.each_ref().map(|piece| (FromUplink, piece, NO_INGRESS)));
        // A fragment without a first could smuggle data out. It is held, which no counter shows.
        let [.., last] = Packet::first(Udp, BACKEND, at(FAR_POD, 53)).fragments();
        assert_verdicts(bench, &[(FromPod(NEIGHBOUR), &last, Dropped("uncounted"))]);
    });
}

#[test]
fn policy_sees_a_services_backend_and_the_clients_own_address() {
    on_the_bench(|bench| {
        let outsider = json!([{"from": [{"ipBlock": {"cidr": bench.family.subnet(OUTSIDER).trunc()}}]}]);
        for protocol in PROTOCOLS {
            enforce(
                bench,
                &[
                    isolate(POD, json!([]), only("to", NEIGHBOUR)),
                    isolate(NEIGHBOUR, only("from", POD), json!([])),
                ],
            );
            let [far, itself] = [81, 82].map(|port| at(CLUSTER_IP, port));
            for (frontend, backend) in
                [(SERVICE, BACKEND), (ANY_NODE_PORT, BACKEND), (far, FAR_BACKEND), (itself, at(POD, 8080))]
            {
                bench.serve(protocol, frontend, &[backend]);
            }
            let request = |to| Packet::first(protocol, CLIENT, to);
            let from_outside = Packet::first(protocol, OUTSIDE_CLIENT, NODE_PORT);
            let hairpin_reply = Packet::first(protocol, at(CLUSTER_IP, CLIENT.port()), at(POD, 8080)).reply();
            assert_verdicts(
                bench,
                &[
                    (FromPod(POD), &request(SERVICE), Delivered(NEIGHBOUR)),
                    (FromPod(NEIGHBOUR), &request(BACKEND).reply(), Delivered(POD)),
                    (FromPod(POD), &request(far), NO_EGRESS),
                    (FromPod(POD), &request(itself), Delivered(POD)),
                    (FromPod(POD), &hairpin_reply, Delivered(POD)),
                    (FromUplink, &from_outside, NO_INGRESS),
                ],
            );
            enforce(bench, &[isolate(NEIGHBOUR, outsider.clone(), json!([]))]);
            assert_verdicts(bench, &[(FromUplink, &from_outside, Delivered(NEIGHBOUR))]);
        }
    });
}

#[test]
fn the_hosts_sockets_are_exempt_and_its_addresses_are_not() {
    on_the_bench(|bench| {
        enforce(bench, &[isolate(NEIGHBOUR, json!([]), json!([]))]);
        for (protocol, source) in [(Tcp, gateway_ip(1)), (Udp, gateway_ip(1)), (Udp, HOST)] {
            let request = Packet::first(protocol, at(source, 40_000), BACKEND);
            assert_verdicts(
                bench,
                &[
                    (ForwardedToPod(NEIGHBOUR, 0), &request, NO_INGRESS),
                    (ToPod(NEIGHBOUR), &request, Passed(0)),
                    (FromPod(NEIGHBOUR), &request.reply(), Passed(0)),
                    (ForwardedToPod(NEIGHBOUR, 0), &request.next(), NO_INGRESS),
                    (FromUplink, &request.next(), NO_INGRESS),
                ],
            );
        }
        assert_verdicts(
            bench,
            &[(FromPod(NEIGHBOUR), &Packet::first(Tcp, at(NEIGHBOUR, 40_000), at(HOST, 22)), NO_EGRESS)],
        );
    });
}

#[test]
fn traffic_forwarded_by_a_peer_cannot_reuse_its_host_sockets_entry() {
    on_the_bench(|bench| {
        let node = json!([{"from": [{"ipBlock": {"cidr": ipnet::IpNet::from(bench.family.ip(FAR_HOST))}}]}]);
        enforce(bench, &[isolate(NEIGHBOUR, node, json!([]))]);
        for protocol in PROTOCOLS {
            let forwarded = Packet::first(protocol, at(gateway_ip(2), 40_000), BACKEND);
            let own = Packet { ttl: 250, ..forwarded.clone() };
            assert_verdicts(
                bench,
                &[
                    (FromUplink, &own.from(FAR_CLIENT), NO_INGRESS),
                    (FromUplink, &own, Delivered(NEIGHBOUR)),
                    (FromUplink, &forwarded, NO_INGRESS),
                    (FromPod(NEIGHBOUR), &forwarded.reply(), Forwarded),
                ],
            );
        }
    });
}

#[test]
fn policy_applies_to_packets_from_the_stack() {
    on_the_bench(|bench| {
        enforce(bench, &[isolate(NEIGHBOUR, json!([]), json!([]))]);
        // Admitted for a backend elsewhere, and then redirected by netfilter.
        let request = Packet::first(Udp, OUTSIDE_CLIENT, BACKEND);
        assert_verdicts(bench, &[(ForwardedToPod(NEIGHBOUR, MARK_SEEN), &request, NO_INGRESS)]);
        if bench.family == Family::V6 {
            let unreadable = Packet { extensions: 5, ..request };
            assert_verdicts(bench, &[(ForwardedToPod(NEIGHBOUR, 0), &unreadable, Dropped("malformed"))]);
        }
    });
}

#[test]
fn a_change_blocks_open_connections_both_ways_and_reverting_it_resumes_them() {
    on_the_bench(|bench| {
        let [stream, datagram] = [Tcp, Udp].map(|protocol| Packet::first(protocol, FAR_CLIENT, BACKEND));
        assert_verdicts(
            bench,
            &[(FromUplink, &stream, Delivered(NEIGHBOUR)), (FromUplink, &datagram, Delivered(NEIGHBOUR))],
        );

        enforce(bench, &[isolate(NEIGHBOUR, json!([]), json!([{"ports": [{"protocol": "TCP"}]}]))]);
        assert_verdicts(
            bench,
            &[
                (FromPod(NEIGHBOUR), &stream.next().reply(), NO_INGRESS),
                (FromUplink, &stream.next(), NO_INGRESS),
                (FromPod(NEIGHBOUR), &datagram.reply(), NO_EGRESS),
                (FromUplink, &datagram, NO_INGRESS),
            ],
        );

        enforce(bench, &[isolate(NEIGHBOUR, only("from", FAR_POD), json!([]))]);
        assert_verdicts(bench, &[(FromPod(NEIGHBOUR), &stream.next().reply(), Forwarded)]);
    });
}

#[test]
fn a_midstream_connection_must_be_allowed_in_both_directions() {
    on_the_bench(|bench| {
        let request = Packet::first(Tcp, FAR_CLIENT, BACKEND).next();
        let (heartbeat, anyone) = (request.reply(), json!([{}]));
        enforce(bench, &[isolate(NEIGHBOUR, json!([]), anyone.clone())]);
        assert_verdicts(
            bench,
            &[(FromPod(NEIGHBOUR), &heartbeat, NO_INGRESS), (FromUplink, &request, NO_INGRESS)],
        );

        // The same holds if the server's packet is picked up before the policy arrives.
        enforce(bench, &[isolate(NEIGHBOUR, only("from", FAR_POD), anyone.clone())]);
        assert_verdicts(
            bench,
            &[(FromPod(NEIGHBOUR), &heartbeat, Forwarded), (FromUplink, &request, Delivered(NEIGHBOUR))],
        );
        enforce(bench, &[isolate(NEIGHBOUR, json!([]), anyone)]);
        assert_verdicts(bench, &[(FromUplink, &request, NO_INGRESS)]);
    });
}

#[test]
fn a_pod_without_an_entry_is_denied_and_an_unknown_peer_matches_no_selector() {
    on_the_bench(|bench| {
        let any_pod = json!([{"from": [{"namespaceSelector": {}}]}]);
        enforce(bench, &[isolate(NEIGHBOUR, any_pod, json!([]))]);
        let (unlisted, stranger) = (pod(1, 12), at(pod(2, 99), 40_000));
        assert_verdicts(
            bench,
            &[
                (FromPod(unlisted), &Packet::first(Tcp, at(unlisted, 40_000), FAR_BACKEND), NO_EGRESS),
                (FromUplink, &Packet::first(Tcp, FAR_CLIENT, at(unlisted, 80)), NO_INGRESS),
                (FromUplink, &Packet::first(Tcp, FAR_CLIENT, BACKEND), Delivered(NEIGHBOUR)),
                (FromUplink, &Packet::first(Tcp, stranger, BACKEND), NO_INGRESS),
            ],
        );
    });
}

#[test]
fn audit_mode_counts_each_flow_once_and_lets_it_through() {
    on_the_bench(|bench| {
        let audited = |maps: &Maps| maps.tallies.get(&TALLY_AUDITED).unwrap();
        let (before, closed) = (audited(&bench.node.maps), [isolate(NEIGHBOUR, json!([]), json!([]))]);
        let mut enforcer = Enforcer::new(&bench.node);
        enforcer.options.audit = true;
        let request = Packet::first(Tcp, FAR_CLIENT, BACKEND);
        for packet in [&request, &request.next()] {
            enforcer.enforce(&shop(&closed)).unwrap();
            assert_verdicts(bench, &[(FromUplink, packet, Delivered(NEIGHBOUR))]);
        }
        assert_eq!(audited(&bench.node.maps), before + 1);
        enforce(bench, &closed);
        assert_verdicts(bench, &[(FromUplink, &request.next(), NO_INGRESS)]);
    });
}

/// While the two sets take turns, the far pod must always reach the neighbour, and the near one never.
pub fn assert_switches_atomically(bench: &mut Bench, sets: &[Cluster; 2]) {
    let (allowed, denied) = (Packet::first(Tcp, FAR_CLIENT, BACKEND), Packet::first(Tcp, CLIENT, BACKEND));
    let mut enforcer = Enforcer::new(&bench.node);
    enforcer.enforce(&sets[0]).unwrap();
    thread::scope(|scope| {
        let changes = sets.iter().cycle().take(if is_emulated() { 20 } else { 1000 });
        let writer = scope.spawn(|| changes.for_each(|set| enforcer.enforce(set).unwrap()));
        while !writer.is_finished() {
            bench.flush_conntrack();
            assert_verdicts(
                bench,
                &[(FromUplink, &allowed, Delivered(NEIGHBOUR)), (FromPod(POD), &denied, NO_INGRESS)],
            );
        }
    });
}

/// Both sets allow one packet and deny another, under different IDs. Any mixture of the two would not.
#[test]
fn policy_changes_are_atomic() {
    on_the_bench(|bench| {
        let both = |server: Ipv4Addr| json!([only("from", FAR_POD)[0], only("from", server)[0]]);
        let sets = [
            shop(&[
                isolate(NEIGHBOUR, only("from", FAR_POD), json!([])),
                isolate(POD, json!([{}]), json!([{}])),
            ]),
            shop(&[isolate(NEIGHBOUR, both(NEIGHBOUR), json!([{}]))]),
        ];
        assert_switches_atomically(bench, &sets);
    });
}
