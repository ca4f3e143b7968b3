use prost_reflect::{DynamicMessage, ReflectMessage};
use serde_json::{Value, json};

use super::Query;
use crate::Metrics;
use crate::api::observer::GetFlowsRequest;
use crate::api::reflect;
use crate::party::Party;
use crate::record::{End, Kind, Record, Transport};
use crate::testing::{denied, dns_exchange, event_of, http_exchange, past_flows, store_of, syn};

/// In the order in which they are recorded.
const FLOWS: [&str; 7] = ["syn", "get", "503", "query", "answer", "denied", "ping"];

fn request(json: Value) -> GetFlowsRequest {
    let descriptor = reflect("observer.GetFlowsRequest", &[]).unwrap().descriptor();
    DynamicMessage::deserialize(descriptor, json).unwrap().transcode_to().unwrap()
}

fn selected(json: Value) -> String {
    let destination = End { address: [192, 0, 2, 1].into(), port: 0, party: Party::World(None) };
    let transport = Transport::IcmpV4 { kind: 8, code: 0 };
    let ping = Record { kind: Kind::Signal, destination, transport, service: None, ..syn() };
    let others = [denied(), ping].map(|record| event_of(record, b""));
    let store = store_of(Metrics::default(), http_exchange().into_iter().chain(dns_exchange()).chain(others));
    let (all, some) = (past_flows(&store, &GetFlowsRequest::default()), past_flows(&store, &request(json)));
    let names = FLOWS.into_iter().zip(&all).filter(|(_, flow)| some.contains(flow));
    names.map(|(name, _)| name).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_field_selects_as_in_hubble() {
    let requests = "syn get query denied ping";
    for (filter, expected) in [
        (json!({"source_pod": ["shop/"]}), requests),
        (json!({"source_pod": ["/ca"]}), requests),
        (json!({"source_pod": ["cart"]}), ""),
        (json!({"destination_service": ["data/db"]}), "syn get denied"),
        (json!({"source_service": ["data/"]}), "503"),
        (json!({"destination_ip": ["192.0.2.0/24", "10.42.0.5"]}), "503 answer ping"),
        (json!({"destination_port": ["53", "0"]}), "query"),
        (json!({"destination_fqdn": ["*.Example.com."]}), "ping"),
        (json!({"destination_fqdn": ["example.com", "s*x*.org"]}), ""),
        (json!({"source_label": ["k8s:app in (cart, x), !tier"]}), requests),
        (json!({"source_label": ["app!=cart,io.kubernetes.pod.namespace==data"]}), "503 answer"),
        (json!({"destination_label": ["reserved:world", "reserved:app"]}), "ping"),
        (json!({"destination_identity": [2]}), "ping"),
        (json!({"source_workload": [{"name": "db"}, {"kind": "Job"}]}), "503 answer"),
        (json!({"verdict": ["DROPPED"]}), "denied"),
        (json!({"drop_reason_desc": ["POLICY_DENIED"]}), "denied"),
        (json!({"event_type": [{"type": 129}], "reply": [true]}), "503 answer"),
        (json!({"event_type": [{"type": 4, "match_sub_type": true, "sub_type": 5}]}), "syn ping"),
        (json!({"event_type": [{"type": 5}]}), "denied"),
        (json!({"protocol": ["UDP", "icmp"]}), "query answer ping"),
        (json!({"protocol": ["http"]}), "get 503"),
        (json!({"tcp_flags": [{"SYN": true}, {"ACK": true, "FIN": true}]}), "syn denied"),
        (json!({"dns_query": ["^shop\\."]}), "query answer"),
        (json!({"http_status_code": ["5+"]}), "503"),
        (json!({"http_status_code": ["51+", "502"]}), ""),
        (json!({"http_method": ["get"], "http_path": ["^/cart$"]}), "get 503"),
        (json!({"uuid": [syn().uuid("n1")]}), "syn"),
        (json!({"node_name": ["default/n*"], "reply": [false]}), requests),
        (json!({"node_name": ["n2", "other/"]}), ""),
        (json!({"ip_version": ["IPv6"]}), ""),
        (json!({"traffic_direction": ["INGRESS"]}), ""),
    ] {
        assert_eq!(selected(json!({"whitelist": [filter]})), expected, "{filter}");
    }
}

#[test]
fn lists_numbers_and_times_combine() {
    let (dns, http) = (json!({"protocol": ["dns"]}), json!({"protocol": ["http"]}));
    for (request, expected) in [
        (json!({"whitelist": [dns, http], "blacklist": [{"reply": [true]}]}), "get query"),
        (json!({"blacklist": [{"event_type": [{"type": 5}, {"type": 129}]}]}), "syn denied ping"),
        (json!({"whitelist": [dns, http], "number": 3}), "503 query answer"),
        (json!({"whitelist": [dns, http], "number": 3, "first": true}), "get 503 query"),
        (json!({"whitelist": [dns], "number": u64::MAX.to_string()}), "query answer"),
        (json!({"until": "2023-11-14T22:13:20.01Z", "number": 1}), "get"),
        (json!({"since": "2023-11-14T22:13:20.01Z", "number": 1, "first": true}), "503"),
        (json!({"follow": true}), ""),
    ] {
        assert_eq!(selected(request.clone()), expected, "{request}");
    }
}

#[test]
fn a_value_that_cannot_be_used_is_named() {
    for (filter, named) in [
        (json!({"source_ip": ["10.0.0"]}), "10.0.0"),
        (json!({"source_port": ["65536"]}), "65536"),
        (json!({"source_pod": ["a/b/c"]}), "a/b/c"),
        (json!({"source_label": ["app>1"]}), "app>1"),
        (json!({"source_fqdn": ["a b"]}), "a b"),
        (json!({"node_name": ["a/b/c"]}), "b/c"),
        (json!({"protocol": ["kafka"]}), "kafka"),
        (json!({"http_status_code": ["600"]}), "600"),
        (json!({"dns_query": ["(a{1000}){1000}"]}), "regular expression"),
        (json!({"source_port": vec!["1"; 1025]}), "over 1024 values"),
    ] {
        let refusal = Query::new(&request(json!({"blacklist": [filter]})), "n1").err().unwrap();
        assert!(refusal.message().contains(named), "{refusal}");
    }
}
