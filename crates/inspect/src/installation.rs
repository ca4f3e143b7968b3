//! Finds Bootlace in a cluster.

use std::fmt::Debug;
use std::time::Duration;

pub use bootlace_cluster::agents::AGENT_LABEL;
use bootlace_cluster::operator::{ClusterArgs, Connection};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;

use crate::Progress;
use crate::text::one_line;

pub const AGENT_CONTAINER: &str = "agent";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const PAGE_SIZE: u32 = 500;

pub async fn connect(args: &ClusterArgs, progress: Progress) -> Result<Client, Problem> {
    let Connection { client, server, source, tried } = args.connect().await.map_err(|unreachable| {
        let tried: Vec<_> = unreachable.tried.iter().map(ToString::to_string).collect();
        Problem::new(
            Reason::ClusterUnreachable,
            format!("cannot reach the cluster: {}", tried.join("; ")),
            "pass --kubeconfig or --server; on a node, `sudo bootlace status --local` needs no API server",
        )
    })?;
    for attempt in tried.iter().filter(|attempt| attempt.server.is_some()) {
        progress(&format!("note: {attempt}"));
    }
    if !tried.is_empty() {
        progress(&format!("note: using {server} with {source}"));
    }
    Ok(client)
}

/// Bounds a request, and puts its failure into words. `action` follows "cannot".
pub async fn ask<T>(action: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, Problem> {
    let failed = |reason, why: &str, fix| Problem::new(reason, format!("cannot {action}: {why}"), fix);
    let retry = "check that the API server and etcd are up, and try again";
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
            Err(failed(Reason::Forbidden, &status.message, "use a kubeconfig that is allowed to"))
        }
        Ok(Err(kube::Error::Api(status))) => Err(failed(Reason::RequestFailed, &status.message, retry)),
        Ok(Err(error)) => Err(failed(Reason::RequestFailed, &error.to_string(), retry)),
        Err(_) => Err(failed(Reason::RequestFailed, "the API server does not answer", retry)),
    }
}

pub async fn list<K: Clone + Debug + DeserializeOwned>(
    what: &str,
    api: &Api<K>,
    labels: &str,
) -> Result<Vec<K>, Problem> {
    let mut parameters = ListParams::default().labels(labels).limit(PAGE_SIZE);
    let mut all = Vec::new();
    loop {
        let page = ask(&format!("list {what}"), api.list(&parameters)).await?;
        all.extend(page.items);
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(all);
        }
    }
}

pub async fn nodes(client: &Client) -> Result<Vec<Node>, Problem> {
    let nodes = list("Nodes", &Api::all(client.clone()), "").await?;
    if nodes.is_empty() {
        return Err(Problem::new(
            Reason::NoNodes,
            "the cluster has no nodes",
            "start a kubelet, and see its log",
        ));
    }
    Ok(nodes)
}

pub async fn daemon_set(client: &Client, namespace: Option<&str>) -> Result<DaemonSet, Problem> {
    let api =
        namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let mut found: Vec<DaemonSet> = list("DaemonSets", &api, AGENT_LABEL).await?;
    found.retain(|set| set.name_any() == "bootlace");
    if found.len() > 1 {
        let namespaces: Vec<_> = found.iter().filter_map(ResourceExt::namespace).collect();
        let message = format!("Bootlace is installed in more than one namespace: {}", namespaces.join(", "));
        return Err(Problem::new(
            Reason::InstalledTwice,
            message,
            "uninstall all but one; a node has room for one agent",
        ));
    }
    found.pop().ok_or_else(|| {
        let scope = namespace.map_or("this cluster".into(), |name| format!("namespace {name}"));
        let fix = "helm install bootlace charts/bootlace --namespace kube-system";
        Problem::new(Reason::NotInstalled, format!("Bootlace is not installed in {scope}"), fix)
    })
}

pub fn no_such_node(name: &str) -> Problem {
    Problem::new(Reason::NoSuchNode, format!("the cluster has no node {name:?}"), "see `kubectl get nodes`")
}

pub fn condition<'a>(node: &'a Node, kind: &str) -> Option<&'a NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

pub fn is_ready(node: &Node) -> bool {
    condition(node, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Joins a reason and a message as Kubernetes gives them; either may be absent.
pub fn in_words(reason: Option<&str>, message: Option<&str>) -> String {
    let parts: Vec<_> = reason.into_iter().chain(message).filter(|part| !part.trim().is_empty()).collect();
    if parts.is_empty() { "no reason is given".into() } else { one_line(&parts.join(": ")) }
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}
