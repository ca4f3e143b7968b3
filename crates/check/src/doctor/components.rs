//! The network's own components, by the names of their pods.

use crate::value::Value;

/// A word in a pod's name, and the component. The first that fits counts.
const COMPONENTS: [(&str, &str); 18] = [
    ("cilium", "Cilium"),
    ("kube-vip", "kube-vip"),
    ("bootlace", "Bootlace"),
    ("calico", "Calico"),
    ("tigera-operator", "Calico"),
    ("canal", "Canal"),
    ("flannel", "Flannel"),
    ("kube-proxy", "kube-proxy"),
    ("coredns", "CoreDNS"),
    ("node-local-dns", "NodeLocal DNSCache"),
    ("nodelocaldns", "NodeLocal DNSCache"),
    ("metallb", "MetalLB"),
    ("multus", "Multus"),
    ("istio-cni", "Istio's CNI plugin"),
    ("weave-net", "Weave Net"),
    ("kube-router", "kube-router"),
    ("antrea", "Antrea"),
    ("kube-ovn", "Kube-OVN"),
];

pub fn named(name: &str) -> Option<&'static str> {
    COMPONENTS.iter().find(|(word, _)| name.contains(word)).map(|(_, component)| *component)
}

/// MetalLB's manifest calls its pods `speaker` and `controller`.
pub fn of(namespace: &str, name: &str) -> Option<&'static str> {
    named(name).or((namespace == "metallb-system").then_some("MetalLB"))
}

pub fn of_object(object: &Value) -> Option<&'static str> {
    of(object.text_at("metadata.namespace"), object.text_at("metadata.name"))
}

pub fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    ["status.initContainerStatuses", "status.containerStatuses"]
        .into_iter()
        .flat_map(|path| pod.items_at(path))
}

pub fn ready_condition(object: &Value) -> Option<&Value> {
    object.items_at("status.conditions").iter().find(|condition| condition.text_at("type") == "Ready")
}

/// Whether a pod should run and is not ready.
pub fn is_failing(pod: &Value) -> bool {
    let is_unready = ready_condition(pod).is_some_and(|ready| ready.text_at("status") != "True")
        || pod.items_at("status.containerStatuses").iter().any(|status| status.text_at("ready") == "false");
    match pod.text_at("status.phase") {
        "Succeeded" => false,
        phase => phase == "Pending" || is_unready || crash(pod).is_some(),
    }
}

/// The status of a container that has failed, or cannot start.
pub fn crash(pod: &Value) -> Option<&Value> {
    container_statuses(pod).find(|status| {
        let waits =
            !matches!(status.text_at("state.waiting.reason"), "" | "ContainerCreating" | "PodInitializing");
        let failed =
            |state: &str| !matches!(status.text_at(&format!("{state}.terminated.exitCode")), "" | "0");
        waits || failed("state") || (status.text_at("ready") == "false" && failed("lastState"))
    })
}
