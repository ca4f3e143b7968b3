//! The rule that is offered for a drop.

use bootlace_flows::api::flow::{DropReason, Endpoint, Flow, TrafficDirection};
use serde_json::{Value, json};

use super::fixture::{call, denied, pod};
use crate::row::Row;
use crate::rule::{EXPLICIT_DENY, Offer};

fn offer(flow: &Flow) -> Option<Offer> {
    Row::new(1, flow).explanation.unwrap().rule
}

fn policy(flow: &Flow) -> Value {
    let Some(Offer::Yaml(yaml)) = offer(flow) else { panic!("{:?}", offer(flow)) };
    serde_saphyr::from_str(&yaml).unwrap()
}

fn from_a_pod_with(labels: &[&str]) -> Flow {
    let labels = labels.iter().map(|label| format!("k8s:{label}")).collect();
    Flow { source: Some(Endpoint { labels, ..pod("shop/cart") }), ..denied(call("shop/cart", "shop/db")) }
}

#[test]
fn a_rule_selects_the_isolated_end_and_names_the_other_with_the_backends_port() {
    let (app, ports) =
        (|name| json!({"matchLabels": {"app": name}}), json!([{"protocol": "TCP", "port": 8080}]));
    let ingress = denied(call("shop/cart", "data/db"));
    let shop = json!({"matchLabels": {"kubernetes.io/metadata.name": "shop"}});
    let expected = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "allow-db-from-shop-cart-tcp-8080", "namespace": "data"},
        "spec": {
            "podSelector": app("db"),
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"namespaceSelector": shop, "podSelector": app("cart")}], "ports": ports}],
        },
    });
    assert_eq!(policy(&ingress), expected);

    let mut egress =
        Flow { traffic_direction: TrafficDirection::Egress.into(), destination: None, ..ingress };
    egress.ip.as_mut().unwrap().destination = "2001:db8::".into();
    let expected = json!({
        "podSelector": app("cart"),
        "policyTypes": ["Egress"],
        "egress": [{"to": [{"ipBlock": {"cidr": "2001:db8::/128"}}], "ports": ports}],
    });
    assert_eq!(
        (&policy(&egress)["spec"], &policy(&egress)["metadata"]["namespace"]),
        (&expected, &json!("shop"))
    );
}

#[test]
fn labels_stay_strings_and_those_of_one_release_are_left_out() {
    let labels = ["on=No", "tier=1e3", "bare", "pod-template-hash=7d9c5", "io.kubernetes.pod.namespace=shop"];
    let peers = json!([{"podSelector": {"matchLabels": {"on": "No", "tier": "1e3", "bare": ""}}}]);
    let flow = from_a_pod_with(&labels);
    assert_eq!(policy(&flow)["spec"]["ingress"][0]["from"], peers);
    // kubectl reads YAML 1.1, in which these are booleans.
    assert!(matches!(offer(&flow), Some(Offer::Yaml(yaml)) if yaml.contains(r#""on": "No""#)));
}

#[test]
fn no_rule_is_offered_that_would_fail_or_allow_too_much() {
    let drop = denied(call("shop/cart", "shop/db"));
    let unknown = Endpoint { labels: vec!["reserved:unknown".into()], ..Endpoint::default() };
    for (flow, words) in [
        (Flow { drop_reason: EXPLICIT_DENY, ..drop.clone() }, "denies this outright"),
        (Flow { l4: None, ..drop.clone() }, "only TCP, UDP and SCTP"),
        (Flow { source: Some(unknown), ..drop.clone() }, "no known pod"),
        (from_a_pod_with(&["pod-template-hash=7d9c5"]), "no lasting label"),
        (from_a_pod_with(&["app=cart\"\n        - {}"]), "not valid"),
    ] {
        assert!(matches!(offer(&flow), Some(Offer::WhyNot(why)) if why.contains(words)), "{words}");
    }
    assert_eq!(offer(&Flow { drop_reason: DropReason::ServiceBackendNotFound as u32, ..drop }), None);
}
