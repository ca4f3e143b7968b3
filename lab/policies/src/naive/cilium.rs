//! CiliumNetworkPolicy and CiliumClusterwideNetworkPolicy, as far as the generator goes.

use serde_json::{Value, json};

use super::{Findings, Question, holds, items, selects};

const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const NAMESPACE_LABEL: &str = "io.cilium.k8s.namespace.labels.";

pub(super) fn add_findings(question: &Question, findings: &mut Findings) {
    let Question { cluster, pod, direction, .. } = question;
    for policy in
        cluster.of_kind("CiliumNetworkPolicy").chain(cluster.of_kind("CiliumClusterwideNetworkPolicy"))
    {
        let home = &policy["metadata"]["namespace"];
        let selects_pod = |spec: &&Value| {
            (home.is_null() || *home == pod["metadata"]["namespace"])
                && selects(&spec["endpointSelector"], &endpoint(question, pod))
        };
        for spec in policy.get("spec").into_iter().chain(items(&policy["specs"])).filter(selects_pod) {
            let (allowing, denying) = (items(&spec[*direction]), items(&spec[format!("{direction}Deny")]));
            let has_rules = !allowing.is_empty() || !denying.is_empty();
            findings.isolates |= spec["enableDefaultDeny"][*direction].as_bool().unwrap_or(has_rules);
            findings.allows |= allowing.iter().any(|rule| matches(question, home, rule));
            findings.denies |= denying.iter().any(|rule| matches(question, home, rule));
        }
    }
}

/// A pod with the labels that Cilium adds, each with and without its source.
fn endpoint(question: &Question, pod: &Value) -> Value {
    let labels = |object: &Value| object["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    let of_namespace = labels(question.cluster.namespace_of(pod)).into_iter();
    let of_namespace = of_namespace.map(|(key, value)| (format!("{NAMESPACE_LABEL}{key}"), value));
    let all = labels(pod)
        .into_iter()
        .chain(of_namespace)
        .chain([(NAMESPACE.into(), pod["metadata"]["namespace"].clone())]);
    let all = all.flat_map(|(key, value)| {
        ["", "k8s:", "any:"].map(|source| (format!("{source}{key}"), value.clone()))
    });
    json!({"metadata": {"labels": Value::from_iter(all)}})
}

/// A rule without peers is for all, one without ports likewise, and one without either for nothing.
fn matches(question: &Question, home: &Value, rule: &Value) -> bool {
    let mut fields = rule.as_object().into_iter().flatten().filter(|(field, _)| *field != "toPorts");
    let peers = fields.next().map(|(field, list)| {
        items(list).iter().any(|peer| is_peer(question, home, &field[question.preposition.len()..], peer))
    });
    let ports = rule
        .get("toPorts")
        .map(|list| items(list).iter().flat_map(|it| items(&it["ports"])).any(|it| is_port(question, it)));
    peers.or(ports).is_some() && peers != Some(false) && ports != Some(false)
}

fn is_peer(question: &Question, home: &Value, kind: &str, peer: &Value) -> bool {
    let (cluster, address) = (question.cluster, question.peer);
    let (pod, node) = (cluster.pod_at(address), cluster.node_at(address));
    let is_world = pod.is_none() && node.is_none() && !cluster.is_unknown_pod(address);
    let is_own_node = node.map(|node| node["metadata"]["name"] == question.pod["spec"]["nodeName"]);
    match (kind, peer.as_str()) {
        ("Endpoints", _) => pod.is_some_and(|pod| {
            let names_namespaces =
                [NAMESPACE, NAMESPACE_LABEL].iter().any(|key| peer.to_string().contains(key));
            (home.is_null() || names_namespaces || *home == pod["metadata"]["namespace"])
                && selects(peer, &endpoint(question, pod))
        }),
        ("Nodes", _) => node.is_some_and(|node| selects(peer, node)),
        ("CIDR", _) => is_world && holds(peer, address),
        ("CIDRSet", _) => is_world && question.is_peer_in(peer),
        (_, Some("all")) => true,
        (_, Some("world")) => is_world,
        (_, Some("cluster")) => !is_world,
        (_, Some("host")) => is_own_node == Some(true),
        (_, Some("remote-node")) => is_own_node == Some(false),
        _ => false,
    }
}

fn is_port(question: &Question, entry: &Value) -> bool {
    [question.protocol, "ANY"].contains(&entry["protocol"].as_str().unwrap_or("ANY"))
        && match entry["port"].as_str().and_then(|text| text.parse().ok()) {
            None => question.is_port_named(&entry["port"]),
            Some(0) => true,
            first => question.is_port_between(first, entry["endPort"].as_u64()),
        }
}
