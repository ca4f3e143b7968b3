//! NetworkPolicy.

use serde_json::Value;

use super::{Findings, Question, items, selects};

pub(super) fn add_findings(question: &Question, findings: &mut Findings) {
    for policy in question.cluster.of_kind("NetworkPolicy") {
        let spec = &policy["spec"];
        if policy["metadata"]["namespace"] == question.pod["metadata"]["namespace"]
            && selects(&spec["podSelector"], question.pod)
            && has_type(spec, question.direction)
        {
            findings.isolates = true;
            findings.allows |= items(&spec[question.direction]).iter().any(|rule| {
                is_empty_or_has(&rule[question.preposition], |peer| is_peer(question, policy, peer))
                    && is_empty_or_has(&rule["ports"], |port| is_port(question, port))
            });
        }
    }
}

fn is_empty_or_has(list: &Value, matches: impl Fn(&Value) -> bool) -> bool {
    items(list).is_empty() || items(list).iter().any(matches)
}

fn is_peer(question: &Question, policy: &Value, peer: &Value) -> bool {
    if let Some(block) = peer.get("ipBlock") {
        return question.is_peer_in(block);
    }
    let Some(pod) = question.cluster.pod_at(question.peer) else { return false };
    let is_in_namespace = match peer.get("namespaceSelector") {
        Some(selector) => selects(selector, question.cluster.namespace_of(pod)),
        None => pod["metadata"]["namespace"] == policy["metadata"]["namespace"],
    };
    is_in_namespace && selects(&peer["podSelector"], pod)
}

fn is_port(question: &Question, entry: &Value) -> bool {
    entry["protocol"].as_str().unwrap_or("TCP") == question.protocol
        && match &entry["port"] {
            Value::Null => true,
            name @ Value::String(_) => question.is_port_named(name),
            first => question.is_port_between(first.as_u64(), entry["endPort"].as_u64()),
        }
}

/// Without `policyTypes`, every policy affects ingress, and one with egress rules affects egress.
fn has_type(spec: &Value, direction: &str) -> bool {
    match items(&spec["policyTypes"]) {
        [] => direction == "ingress" || !items(&spec["egress"]).is_empty(),
        types => types.iter().filter_map(Value::as_str).any(|other| other.eq_ignore_ascii_case(direction)),
    }
}
