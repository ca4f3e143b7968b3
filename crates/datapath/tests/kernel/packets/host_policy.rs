//! Policies that select the node itself.

use bootlace_model::net::Protocol::{Tcp, Udp};
use serde_json::{Value, json};

use super::policy::{NO_EGRESS, NO_INGRESS, assert_verdicts, enforce, is};
use super::*;
use crate::fixture::addresses::FAR_HOST;
use crate::fixture::bench::Hook::{self, *};
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::Packet;
use crate::fixture::policy::API_SERVER;

fn of_node(node: &str, mut spec: Value) -> Value {
    spec["nodeSelector"] = json!({"matchLabels": {"is": node}});
    json!({"kind": "CiliumClusterwideNetworkPolicy", "metadata": {"name": "node"}, "spec": spec})
}

#[track_caller]
fn assert_passes(bench: &mut Bench, rows: &[(Hook, &Packet)]) {
    for (hook, packet) in rows {
        let verdict = bench.send(*hook, packet).verdict;
        assert!(matches!(verdict, Passed(_)), "{verdict:?}: {} {packet:?}", bench.family);
    }
}

#[test]
fn a_node_gets_what_its_rules_allow_and_the_replies_to_its_own() {
    on_the_bench(|bench| {
        let ssh = json!([{"ports": [{"port": "22", "protocol": "TCP"}]}]);
        let ingress = json!([{"fromEntities": ["world"], "toPorts": ssh}, {"fromEndpoints": [is(POD)]}]);
        let spec = json!({"ingress": ingress, "egress": [{"toEntities": ["world"]}]});
        let to_host = |from, port| Packet::first(Tcp, at(from, 40_000), at(HOST, port));
        let lookup = Packet::first(Udp, at(HOST, 40_000), at(OUTSIDER, 53));
        enforce(bench, &[of_node("1", spec.clone())]);
        assert_verdicts(
            bench,
            &[
                (FromUplink, &to_host(OUTSIDER, 80), NO_INGRESS),
                (FromUplink, &to_host(FAR_HOST, 22), NO_INGRESS),
                (FromPod(NEIGHBOUR), &to_host(NEIGHBOUR, 22), NO_INGRESS),
                (FromUplink, &lookup.reply(), NO_INGRESS),
                (ToUplink, &lookup.to(at(FAR_HOST, 53)), NO_EGRESS),
                (FromUplink, &Packet::first(Tcp, OUTSIDE_CLIENT, BACKEND), Passed(0)),
            ],
        );
        let ssh = to_host(OUTSIDER, 22);
        assert_passes(
            bench,
            &[(FromUplink, &ssh), (ToUplink, &ssh.reply()), (FromPod(POD), &to_host(POD, 80))],
        );
        assert_passes(bench, &[(ToUplink, &lookup), (FromUplink, &lookup.reply())]);

        enforce(bench, &[of_node("2", spec)]);
        assert_passes(bench, &[(FromUplink, &to_host(OUTSIDER, 80))]);
    });
}

#[test]
fn no_denial_cuts_a_node_off_from_its_api_server_and_its_peers() {
    on_the_bench(|bench| {
        let spec =
            json!({"ingressDeny": [{"fromEntities": ["all"]}], "egressDeny": [{"toEntities": ["all"]}]});
        enforce(bench, &[of_node("1", spec)]);
        let api = Packet::first(Tcp, at(HOST, 40_000), at(API_SERVER, 6443));
        let tunnel = Packet::first(Udp, at(FAR_HOST, 40_000), at(HOST, bench.node.settings.encryption.port));
        let health = Packet::first(Tcp, OUTSIDE_CLIENT, at(HOST, bench.node.settings.health_port));
        assert_passes(
            bench,
            &[(ToUplink, &api), (FromUplink, &api.reply()), (FromUplink, &tunnel), (FromUplink, &health)],
        );
        assert_verdicts(
            bench,
            &[
                (ToUplink, &api.to(at(API_SERVER, 22)), NO_EGRESS),
                (FromUplink, &tunnel.from(OUTSIDE_CLIENT), NO_INGRESS),
            ],
        );
    });
}
