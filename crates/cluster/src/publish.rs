//! What an agent writes about its own node. All but Events go through `status` subresources, which
//! cannot change a spec.

use anyhow::Context;
use bootlace_model::objects::{Name, NetworkUnavailable, NodeClaim};
use bootlace_model::report::{Problem, Report, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::api::Api;
use crate::link::Request;
use crate::{
    KEY_ANNOTATION, POD_CIDRS_ANNOTATION, POOL_LINKS_ANNOTATION, REPORT_ANNOTATION, UNDERLAY_ANNOTATION,
    WIREGUARD_OPTIONAL_ANNOTATION, WIREGUARD_PORT_ANNOTATION,
};

impl Api {
    /// Tells the other agents where the node is, which pod CIDRs to route to it, and under which key.
    pub async fn publish_claim(&self, node: &str, claim: &NodeClaim) -> anyhow::Result<()> {
        let annotations = json!({
            UNDERLAY_ANNOTATION: joined(&claim.underlay),
            POD_CIDRS_ANNOTATION: joined(&claim.pod_cidrs),
            POOL_LINKS_ANNOTATION: joined(&claim.pool_links),
            KEY_ANNOTATION: claim.key,
            WIREGUARD_PORT_ANNOTATION: claim.wireguard_port.map(|port| port.to_string()),
            WIREGUARD_OPTIONAL_ANNOTATION: claim.wireguard_is_optional.then_some("true"),
        });
        let request = Request::merge(node_status(node), &json!({"metadata": {"annotations": annotations}}));
        self.call(request).await.map(drop).with_context(|| format!("cannot annotate Node {node}"))
    }

    /// Each call counts as a transition, so call it only when the Node's condition differs.
    pub async fn set_network_unavailable(
        &self,
        node: &str,
        condition: &NetworkUnavailable,
        message: &str,
    ) -> anyhow::Result<()> {
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": "NetworkUnavailable",
            "status": if condition.unavailable { "True" } else { "False" },
            "reason": condition.reason,
            "message": message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        });
        let request =
            Request::merge_lists(node_status(node), &json!({"status": {"conditions": [condition]}}));
        self.call(request)
            .await
            .map(drop)
            .with_context(|| format!("cannot set NetworkUnavailable on Node {node}"))
    }

    pub async fn publish_report(&self, pod: &Name, report: &Report) -> anyhow::Result<()> {
        let path = format!("/api/v1/namespaces/{}/pods/{}/status", pod.namespace, pod.name);
        let patch = json!({"metadata": {"annotations": {REPORT_ANNOTATION: serde_json::to_string(report)?}}});
        let answer = self.call(Request::merge(path, &patch)).await;
        answer.map(drop).with_context(|| format!("cannot write the report on Pod {pod}"))
    }

    /// Records a Warning Event from the agent on `node`.
    pub async fn warn(&self, node: &str, about: &Subject, problem: &Problem) -> anyhow::Result<()> {
        let Subject { api_version, kind, name, uid } = about;
        let namespace = if name.namespace.is_empty() { "default" } else { &name.namespace };
        // The kubelet gives a Node's name as its UID, and every `kubectl describe` looks for that.
        let uid = if *kind == "Node" { name.name.as_str() } else { uid };
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": {"name": format!("{:.200}.{:016x}", name.name, fastrand::u64(..))},
            "involvedObject":
                {"apiVersion": api_version, "kind": kind, "namespace": name.namespace, "name": name.name, "uid": uid},
            "type": "Warning",
            "reason": problem.reason,
            "message": problem.to_string(),
            "source": {"component": "bootlace", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let answer = self.call(Request::post(format!("/api/v1/namespaces/{namespace}/events"), &event)).await;
        answer.map(drop).with_context(|| format!("cannot record an Event about {kind} {name}"))
    }
}

fn node_status(node: &str) -> String {
    format!("/api/v1/nodes/{node}/status")
}

/// `None` becomes `null`, which removes an annotation.
fn joined(items: &[impl ToString]) -> Option<String> {
    (!items.is_empty()).then(|| items.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}
