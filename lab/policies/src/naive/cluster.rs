//! ClusterNetworkPolicy.

use serde_json::Value;

use super::{Question, holds, items, selects};

/// `None` if the tier leaves it to the next.
pub(super) fn decide(question: &Question, tier: &str) -> Option<bool> {
    let applies = |policy: &&Value| {
        policy["spec"]["tier"] == tier && has_pod(question, &policy["spec"]["subject"], question.pod)
    };
    let mut policies: Vec<_> = question.cluster.of_kind("ClusterNetworkPolicy").filter(applies).collect();
    policies.sort_by_key(|policy| (policy["spec"]["priority"].as_u64(), policy["metadata"]["name"].as_str()));
    let first =
        policies.iter().flat_map(|policy| items(&policy["spec"][question.direction])).find(|rule| {
            items(&rule[question.preposition]).iter().any(|peer| is_peer(question, peer))
                && (rule["protocols"].is_null()
                    || items(&rule["protocols"]).iter().any(|it| is_port(question, it)))
        })?;
    (first["action"] != "Pass").then(|| first["action"] == "Accept")
}

fn has_pod(question: &Question, which: &Value, pod: &Value) -> bool {
    let namespace = question.cluster.namespace_of(pod);
    which.get("namespaces").is_some_and(|selector| selects(selector, namespace))
        || which.get("pods").is_some_and(|it| {
            selects(&it["namespaceSelector"], namespace) && selects(&it["podSelector"], pod)
        })
}

fn is_peer(question: &Question, peer: &Value) -> bool {
    let (cluster, address) = (question.cluster, question.peer);
    cluster.pod_at(address).is_some_and(|pod| has_pod(question, peer, pod))
        || peer
            .get("nodes")
            .zip(cluster.node_at(address))
            .is_some_and(|(selector, node)| selects(selector, node))
        || items(&peer["networks"]).iter().any(|range| holds(range, address))
}

fn is_port(question: &Question, entry: &Value) -> bool {
    let port = &entry[question.protocol.to_lowercase()]["destinationPort"];
    entry.get("destinationNamedPort").is_some_and(|name| question.is_port_named(name))
        || port["number"] == question.port
        || question.is_port_between(port["range"]["start"].as_u64(), port["range"]["end"].as_u64())
}
