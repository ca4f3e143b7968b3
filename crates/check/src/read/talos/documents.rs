//! Recognises Talos's documents, and brings those of its newer kinds into the shape of a `v1alpha1` machine config.

use crate::value::Value;

const MACHINE_KEYS: &str = "type network kubelet features nodeLabels nodeTaints install sysctls certSANs";
const CLUSTER_KEYS: &str = "network proxy controlPlane apiServer controllerManager allowSchedulingOnControlPlanes inlineManifests extraManifests coreDNS externalCloudProvider clusterName";

pub fn is_talhelper(document: &Value) -> bool {
    ["clusterName", "endpoint", "nodes"].iter().all(|key| document.entry(key).is_some())
}

/// Whether it is a whole config, and not a patch for one that `talosctl gen config` makes.
pub fn is_whole(document: &Value) -> bool {
    document.text_at("version") == "v1alpha1"
}

/// A machine config or a patch of one, as a map or as a list of operations.
pub fn as_patch(document: &Value) -> Option<Value> {
    let has = |section: &str, keys: &str| {
        keys.split(' ').any(|key| document.entry(section).is_some_and(|map| map.value.entry(key).is_some()))
    };
    let is_own = |key: &str| {
        matches!(
            key,
            "version" | "debug" | "persist" | "machine" | "cluster" | "sops" | crate::value::MORE_KEYS
        )
    };
    let is_operation = |item: &Value| {
        item.at("op").is_some()
            && ["/machine/", "/cluster/"].iter().any(|root| item.text_at("path").starts_with(root))
    };
    if document.items().first().is_some_and(is_operation)
        || (document.entries().iter().all(|entry| is_own(&entry.key))
            && (has("machine", MACHINE_KEYS) || has("cluster", CLUSTER_KEYS)))
    {
        return Some(document.clone());
    }
    let (kind, origin) = (document.text_at("kind"), &document.origin_at("kind"));
    let text = |text: &str| Value::string(text, origin);
    let pick = |keys: &[&'static str]| {
        keys.iter().filter_map(|key| Some((*key, document.at(key)?.clone()))).collect::<Vec<_>>()
    };
    let is_deleted = document.at("$patch").is_some();
    let (path, value) = match kind {
        _ if document.text_at("apiVersion") != "v1alpha1" => return None,
        // With these kinds, Flannel comes only by a document of its own.
        "KubeNetworkConfig" => (
            "cluster.network",
            Value::map(
                pick(&["podSubnets", "serviceSubnets"]).into_iter().chain([("typed", text("true"))]),
                origin,
            ),
        ),
        "KubeFlannelCNIConfig" => {
            ("cluster.network.cni.name", text(if is_deleted { "none" } else { "flannel" }))
        }
        "KubeProxyConfig" => {
            let enabled = document.at("enabled");
            (
                "cluster.proxy.disabled",
                Value::string(
                    &(is_deleted || enabled.and_then(Value::flag) == Some(false)).to_string(),
                    &enabled.unwrap_or(document).origin,
                ),
            )
        }
        "KubePrismConfig" => (
            "machine.features.kubePrism",
            Value::map(
                pick(&["port"]).into_iter().chain([("enabled", text(&(!is_deleted).to_string()))]),
                origin,
            ),
        ),
        "KubeNodeConfig" => ("machine.nodeLabels", document.at("labels")?.clone()),
        "ResolverConfig" => ("machine.features.hostDNS", document.at("hostDNS")?.clone()),
        "Layer2VIPConfig" => (
            "machine.network.interfaces",
            Value::list([document.at("name")?.clone().nested("vip.ip")], origin),
        ),
        _ => return None,
    };
    Some(value.nested(path))
}

/// Talos appends lists, except for the ranges.
pub fn merge_lists(key: &str, base: &[Value], patch: &[Value]) -> Option<Vec<Value>> {
    (!matches!(key, "podSubnets" | "serviceSubnets")).then(|| [base, patch].concat())
}
