//! Nodes.

use std::collections::BTreeMap;

use bootlace_model::objects::{KubeletStatus, NetworkUnavailable, Node, NodeClaim, Presence};
use serde::Deserialize;

use super::{Converted, Fields, Metadata, cluster_cidr, read, split_list};
use crate::{
    KEY_ANNOTATION, POD_CIDRS_ANNOTATION, POOL_LINKS_ANNOTATION, UNDERLAY_ANNOTATION,
    WIREGUARD_PORT_ANNOTATION,
};

const ZONE: &str = "topology.kubernetes.io/zone";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const TAINTS_OF_LEAVING: [&str; 3] = [
    "ToBeDeletedByClusterAutoscaler",
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata<BTreeMap<Box<str>, Box<str>>, Annotations>,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "k3s.io/node-args")]
    k3s_args: Option<String>,
    #[serde(rename = "rke2.io/node-args")]
    rke2_args: Option<String>,
    #[serde(rename = "bootlace.io/underlay")]
    underlay: Option<String>,
    #[serde(rename = "bootlace.io/pod-blocks")]
    pod_cidrs: Option<String>,
    #[serde(rename = "bootlace.io/wireguard-key")]
    key: Option<String>,
    #[serde(rename = "bootlace.io/wireguard-port")]
    wireguard_port: Option<String>,
    #[serde(rename = "bootlace.io/wireguard-optional")]
    wireguard_optional: Option<String>,
    #[serde(rename = "bootlace.io/pool-links")]
    pool_links: Option<String>,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
    unschedulable: Option<bool>,
    taints: Option<Vec<Taint>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    addresses: Option<Vec<Address>>,
    conditions: Option<Vec<Condition>>,
    daemon_endpoints: Option<DaemonEndpoints>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct DaemonEndpoints {
    kubelet_endpoint: DaemonEndpoint,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct DaemonEndpoint {
    port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
}

pub fn node(json: &str) -> Option<Converted<Node>> {
    read(json, convert, |uid, flaws| Node { uid, flaws, ..Node::default() })
}

fn convert(Wire { mut metadata, spec, status }: Wire) -> Converted<Node> {
    let mut fields = Fields::default();
    let annotations = metadata.annotations.take().unwrap_or_default();
    let node_args = annotations.k3s_args.iter().chain(&annotations.rke2_args);
    let addresses = |kind: &'static str| {
        status
            .addresses
            .iter()
            .flatten()
            .filter(move |entry| entry.r#type == kind)
            .map(|entry| &entry.address)
    };
    let condition = |kind: &str| status.conditions.iter().flatten().find(|entry| entry.r#type == kind);
    let labels = metadata.labels.take().unwrap_or_default();
    let is_leaving = spec.unschedulable == Some(true)
        || labels.contains_key(EXCLUDED)
        || spec.taints.iter().flatten().any(|taint| TAINTS_OF_LEAVING.contains(&&*taint.key));
    let node = Node {
        uid: metadata.uid.clone(),
        created: metadata.creation_timestamp.take().unwrap_or_default(),
        pod_cidrs: fields.ranges("spec.podCIDRs", spec.pod_cidrs.iter().flatten()),
        cluster_cidrs: node_args.flat_map(|text| cluster_cidr::of_node_args(text)).collect(),
        internal_ips: fields.addresses("status.addresses", addresses("InternalIP")),
        external_ips: fields.addresses("status.addresses", addresses("ExternalIP")),
        kubelet_port: (status.daemon_endpoints.as_ref())
            .and_then(|endpoints| endpoints.kubelet_endpoint.port.try_into().ok()),
        zone: labels.get(ZONE).filter(|zone| !zone.is_empty()).cloned(),
        labels: labels.into_iter().collect(),
        presence: match condition("Ready") {
            Some(ready) if ready.status == "Unknown" => Presence::Lost,
            Some(ready) if ready.message.contains("node is shutting down") => Presence::Leaving,
            _ if is_leaving => Presence::Leaving,
            _ => Presence::Present,
        },
        claim: NodeClaim {
            underlay: fields.addresses(UNDERLAY_ANNOTATION, split_list(annotations.underlay.as_deref())),
            pod_cidrs: fields.ranges(POD_CIDRS_ANNOTATION, split_list(annotations.pod_cidrs.as_deref())),
            key: annotations.key.and_then(|text| {
                text.parse().ok().or_else(|| fields.flaw(KEY_ANNOTATION, &text, "a WireGuard key"))
            }),
            wireguard_port: annotations.wireguard_port.and_then(|text| {
                text.parse().ok().or_else(|| fields.flaw(WIREGUARD_PORT_ANNOTATION, &text, "a port"))
            }),
            wireguard_is_optional: annotations.wireguard_optional.as_deref() == Some("true"),
            pool_links: fields.ranges(POOL_LINKS_ANNOTATION, split_list(annotations.pool_links.as_deref())),
        },
        kubelet: condition("Ready").map(verdict).unwrap_or_default(),
        network_unavailable: condition("NetworkUnavailable").map(|condition| NetworkUnavailable {
            unavailable: condition.status == "True",
            reason: condition.reason.as_str().into(),
        }),
        flaws: fields.flaws,
    };
    metadata.with(Some(node))
}

fn verdict(ready: &Condition) -> KubeletStatus {
    let blames_network =
        ["NetworkPluginNotReady", "network not ready"].map(|words| ready.message.contains(words));
    match &*ready.status {
        "False" if blames_network.contains(&true) => KubeletStatus::NoNetwork(ready.message.clone()),
        "True" | "False" => KubeletStatus::NetworkReady,
        _ => KubeletStatus::Silent,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_bad_annotation_costs_only_itself() {
        let json = json!({
            "metadata": {"annotations":
                {UNDERLAY_ANNOTATION: "10.0.0.1, nonsense", POD_CIDRS_ANNOTATION: "", KEY_ANNOTATION: "AAAA"}},
            "spec": {"podCIDRs": ["10.42.1.0/24"]},
            "status": {
                "addresses": [{"type": "Hostname", "address": "a"}],
                "conditions": null,
                "daemonEndpoints": {"kubeletEndpoint": {"Port": 10251}},
            },
        });
        let node = node(&json.to_string()).unwrap().object.unwrap();
        assert_eq!(node.claim, NodeClaim { underlay: vec![[10, 0, 0, 1].into()], ..NodeClaim::default() });
        assert_eq!(node.kubelet_port, Some(10251));
        assert_eq!(node.pod_cidrs, ["10.42.1.0/24".parse().unwrap()]);
        assert_eq!(
            node.flaws,
            [
                "bootlace.io/underlay holds \" nonsense\", which is not an IP address",
                "bootlace.io/wireguard-key holds \"AAAA\", which is not a WireGuard key"
            ]
        );
    }

    #[test]
    fn only_a_kubelet_that_blames_the_network_says_no() {
        let no_cni = "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady";
        for (status, message, expected) in [
            ("True", "", KubeletStatus::NetworkReady),
            ("False", "PLEG is not healthy", KubeletStatus::NetworkReady),
            ("False", no_cni, KubeletStatus::NoNetwork(no_cni.into())),
            ("Unknown", no_cni, KubeletStatus::Silent),
        ] {
            let ready = Condition { status: status.into(), message: message.into(), ..Condition::default() };
            assert_eq!(verdict(&ready), expected);
        }
    }
}
