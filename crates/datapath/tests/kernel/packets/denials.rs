//! Rules that deny, and rules by name: whatever goes wrong, they let nothing more through.

use std::net::Ipv4Addr;

use bootlace_datapath::bpf::{DnsMaps, WriteError};
use bootlace_datapath::uptime;
use bootlace_lab_policies::Cluster;
use bootlace_model::ipcache::AUDIT_LABEL;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::policy::Compiler;
use bootlace_model::policy::names::Record;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::policy::{
    FAR_CLIENT, NO_EGRESS, NO_INGRESS, assert_switches_atomically, assert_verdicts, enforce, is, isolate,
    shop,
};
use super::*;
use crate::fixture::addresses::{InFamily, pod};
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::{Body, Packet};
use crate::fixture::policy::{Enforcer, pod_object};

fn cilium(pod: Ipv4Addr, mut spec: Value) -> Value {
    spec["endpointSelector"] = is(pod);
    json!({"kind": "CiliumNetworkPolicy", "metadata": {"name": pod, "namespace": "shop"}, "spec": spec})
}

/// Allows all else.
fn deny(pod: Ipv4Addr, rules: Value) -> Value {
    cilium(pod, json!({"enableDefaultDeny": {"ingress": false}, "ingressDeny": rules}))
}

fn admin_denial(of: Ipv4Addr) -> Value {
    let rule = json!({"action": "Deny", "from": [{"pods": {"podSelector": is(of)}}]});
    let spec = json!({"tier": "Admin", "priority": 1, "subject": {"namespaces": {}}, "ingress": [rule]});
    json!({"kind": "ClusterNetworkPolicy", "metadata": {"name": "admin"}, "spec": spec})
}

#[test]
fn a_full_map_never_passes_a_denial() {
    let mut bench = Bench::new();
    bench.node.settings.bpf.policy = 24;
    bench.upgrade(|_, _| {});
    bench.run(|bench| {
        let family = bench.family;
        let range = |address| IpNet::from(family.ip(address));
        let ranges: Vec<_> =
            (1..40).map(|it| Ipv4Addr::new(198, 51, it, 1)).chain([OUTSIDER]).map(range).collect();
        let ports: Vec<_> =
            (4001..4041).map(|it| json!({"port": (2 * it).to_string(), "protocol": "TCP"})).collect();
        let rules = [
            json!([{"fromCIDR": ranges}]),
            json!([{"fromEntities": ["world"], "toPorts": [{"ports": ports}]}]),
        ];
        // The compiler makes the rules fit, or else the write fails, as it would for want of memory.
        for (too_much, knows_capacity) in
            rules.iter().flat_map(|rules| [(rules.clone(), true), (rules.clone(), false)])
        {
            let mut enforcer = Enforcer::new(&bench.node);
            if !knows_capacity {
                enforcer.compiler = Compiler::new(u32::MAX);
            }
            enforcer.enforce(&shop(&[])).unwrap();
            let outcome = enforcer.enforce(&shop(&[deny(NEIGHBOUR, too_much)]));
            let compiler = &enforcer.compiler;
            let is_told = compiler.refused().count() > 0 || compiler.is_truncated();
            assert_eq!(
                (is_told, matches!(outcome, Err(WriteError::Full { .. }))),
                (knows_capacity, !knows_capacity)
            );
            assert_verdicts(
                bench,
                &[
                    (FromUplink, &Packet::first(Tcp, OUTSIDE_CLIENT, BACKEND), NO_INGRESS),
                    (FromUplink, &Packet::first(Tcp, FAR_CLIENT, at(POD, 80)), Delivered(POD)),
                ],
            );
            assert_eq!(
                enforcer.enforce(&shop(&[deny(NEIGHBOUR, json!([{"fromEndpoints": [is(POD)]}]))])),
                Ok(())
            );
            assert_verdicts(bench, &[(FromUplink, &Packet::first(Tcp, OUTSIDE_CLIENT, BACKEND), Passed(0))]);
        }
    });
}

/// Both sets deny one packet, by other rules and IDs, and allow all else.
#[test]
fn a_half_applied_change_never_passes_a_denial() {
    on_the_bench(|bench| {
        let others = json!([{"fromEntities": ["world"]}, {"fromEndpoints": [is(POD)]}]);
        let sets = [shop(&[admin_denial(POD)]), shop(&[deny(NEIGHBOUR, others)])];
        assert_switches_atomically(bench, &sets);
    });
}

#[test]
fn a_new_pods_first_packet_never_passes_a_denial() {
    on_the_bench(|bench| {
        let (newcomer, local) = (pod(2, 99), pod(1, 12));
        let (mut enforcer, mut cluster) = (Enforcer::new(&bench.node), shop(&[admin_denial(POD)]));
        let first = Packet::first(Tcp, at(newcomer, 40_000), BACKEND);
        enforcer.enforce(&cluster).unwrap();
        assert_verdicts(
            bench,
            &[
                (FromUplink, &first, NO_INGRESS),
                (FromPod(local), &Packet::first(Tcp, at(local, 40_000), BACKEND), NO_EGRESS),
                (FromUplink, &Packet::first(Tcp, OUTSIDE_CLIENT, BACKEND), Passed(0)),
            ],
        );
        cluster.pods.push(pod_object(newcomer, "shop", json!({}), json!([])));
        enforcer.enforce(&cluster).unwrap();
        assert_verdicts(bench, &[(FromUplink, &first, Delivered(NEIGHBOUR))]);
    });
}

#[test]
fn a_namespaces_audit_mode_lifts_all_but_the_admin_tier() {
    on_the_bench(|bench| {
        let namespaces = vec![json!({"metadata": {"name": "shop", "labels": {AUDIT_LABEL: "true"}}})];
        let cluster =
            Cluster { namespaces, ..shop(&[admin_denial(POD), isolate(NEIGHBOUR, json!([]), json!([]))]) };
        Enforcer::new(&bench.node).enforce(&cluster).unwrap();
        assert_verdicts(
            bench,
            &[
                (FromUplink, &Packet::first(Tcp, FAR_CLIENT, BACKEND), Delivered(NEIGHBOUR)),
                (FromPod(POD), &Packet::first(Tcp, CLIENT, BACKEND), NO_INGRESS),
            ],
        );
    });
}

#[test]
fn a_rule_for_echo_requests_allows_them_and_their_replies_alone() {
    on_the_bench(|bench| {
        let echo = ["IPv4", "IPv6"].map(|family| json!({"family": family, "type": "EchoRequest"}));
        enforce(
            bench,
            &[cilium(NEIGHBOUR, json!({"ingress": [{"icmps": [{"fields": echo}]}], "egress": [{}]}))],
        );
        let ping = Packet::new(FAR_CLIENT, BACKEND, Body::Echo { reply: false });
        assert_verdicts(
            bench,
            &[
                (FromUplink, &Packet::new(FAR_CLIENT, BACKEND, Body::Echo { reply: true }), NO_INGRESS),
                (FromUplink, &ping, Delivered(NEIGHBOUR)),
                (FromPod(NEIGHBOUR), &ping.reply(), Forwarded),
                (FromUplink, &Packet::first(Tcp, FAR_CLIENT, BACKEND), NO_INGRESS),
            ],
        );
    });
}

#[test]
fn a_name_opens_its_addresses_to_the_pod_that_asked_until_it_expires() {
    on_the_bench(|bench| {
        let rule = json!({"toFQDNs": [{"matchPattern": "*.example.com"}], "toPorts": [{"ports": [{"port": "443"}]}]});
        let mut enforcer = Enforcer::new(&bench.node);
        enforcer
            .enforce(&shop(
                &[POD, NEIGHBOUR]
                    .map(|pod| cilium(pod, json!({"egress": [rule, {"toEndpoints": [is(FAR_POD)]}]}))),
            ))
            .unwrap();
        let (maps, now) = (DnsMaps::open(&bench.node.maps).unwrap(), uptime().as_secs() as u32);
        let [good, other, expired] = [1, 2, 3].map(|last| Ipv4Addr::new(198, 51, 100, last));
        let (device, family) = (bench.node.pods[&POD].link.index, bench.family);
        let record = |address, name: &str, expires| Record {
            device,
            address: family.ip(address),
            name: name.into(),
            expires,
            is_in_use: false,
        };
        for record in [
            record(good, "a.example.com", now + 600),
            record(other, "example.org", now + 600),
            record(expired, "b.example.com", now - 1),
        ] {
            maps.add_record(&record).unwrap();
        }
        maps.apply(&enforcer.compiler.dns).unwrap();
        // The stack masquerades what leaves the cluster.
        let passes =
            |bench: &mut Bench, from, packet: &Packet| bench.send(FromPod(from), packet).verdict != NO_EGRESS;
        let open = Packet::first(Tcp, CLIENT, at(good, 443));
        assert!(passes(bench, POD, &open));
        for (from, to) in
            [(POD, at(good, 80)), (POD, at(other, 443)), (POD, at(expired, 443)), (NEIGHBOUR, at(good, 443))]
        {
            assert!(!passes(bench, from, &Packet::first(Udp, at(from, 40_000), to)), "{from} to {to}");
        }

        // Only the address with a connection is kept once all have expired, and that survives a change of policy.
        assert!(maps.collect_garbage(&bench.node.maps, now + 700).unwrap());
        assert_eq!(
            maps.records().unwrap(),
            [Record { is_in_use: true, ..record(good, "a.example.com", now + 600) }]
        );
        bench.node.maps.next_generation().unwrap();
        assert!(passes(bench, POD, &open.next()));
        bench.flush_conntrack();
        maps.collect_garbage(&bench.node.maps, now + 700).unwrap();
        assert!(maps.records().unwrap().is_empty() && !passes(bench, POD, &open));
        assert!(!maps.collect_garbage(&bench.node.maps, now + 700).unwrap(), "nothing is left to look at");
    });
}
