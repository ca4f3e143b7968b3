//! `bootlace bundle`: all that a bug report needs, and the names of what could not be had.

pub mod archive;
mod objects;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bootlace_cluster::operator::ClusterArgs;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Client, ResourceExt};

use crate::Progress;
use crate::agents::Agents;
use crate::installation::{self, node_of};
use crate::status::{Monitor, Scope, Verdict, render};
use crate::text::some_of;

/// Unless they are named. Those that fail `status` come first.
const MOST_NODES: usize = 20;
const NODES_AT_ONCE: usize = 8;
const LOG_TIMEOUT: Duration = Duration::from_secs(10);
const LOG_LINES: i64 = 5000;

/// What one node has gathered: each file's text, or why there is none.
pub type NodeFiles = BTreeMap<String, Result<String, String>>;

#[derive(Default)]
pub struct Bundle {
    files: BTreeMap<String, String>,
    /// Each with its cause.
    pub missing: Vec<String>,
    pub has_cluster: bool,
}

impl Bundle {
    pub async fn of_cluster(cluster: &ClusterArgs, nodes: &[String], progress: Progress) -> Self {
        let mut bundle = Self::default();
        bundle.add("version.txt", Ok(format!("bootlace {}\n", env!("CARGO_PKG_VERSION"))));
        let client = match installation::connect(cluster, progress).await {
            Ok(client) => client,
            Err(problem) => {
                bundle.missing.push(format!("the cluster's status, objects and nodes: {}", problem.message));
                return bundle;
            }
        };
        bundle.has_cluster = true;
        let status = Monitor::new(cluster.clone(), Scope::Cluster, |_| {}).check().await;
        bundle.add("status.txt", Ok(render::cluster(&status, true).join("\n") + "\n"));
        bundle.add("status.json", serde_json::to_string_pretty(&status).map_err(Into::into));
        let version = installation::ask("get the version", client.apiserver_version()).await;
        bundle
            .add("kubernetes.txt", version.map(|it| it.git_version + "\n").map_err(|it| anyhow!(it.message)));

        let agents = Agents::find(&client, cluster.namespace.as_deref()).await;
        let namespace = agents.as_ref().map_or("kube-system", |agents| &agents.namespace);
        let list = objects::list(&client, namespace, &mut bundle.missing).await;
        bundle.add(archive::OBJECTS, Ok(format!("{list:#}\n")));
        match agents {
            Ok(agents) => bundle.add_nodes(&client, &agents, nodes, &status).await,
            Err(error) => bundle.missing.push(format!("the nodes' logs and state: {error:#}")),
        }
        bundle
    }

    pub fn add_node(&mut self, node: &str, files: NodeFiles) {
        for (name, text) in files {
            self.add(&format!("nodes/{}/{}", plain(node), plain(&name)), text.map_err(|why| anyhow!(why)));
        }
    }

    fn add(&mut self, path: &str, text: anyhow::Result<String>) {
        match text {
            Ok(text) => drop(self.files.insert(path.into(), text)),
            Err(error) => self.missing.push(format!("{path}: {error:#}")),
        }
    }

    async fn add_nodes(&mut self, client: &Client, agents: &Agents, named: &[String], status: &Verdict) {
        let mut all: Vec<_> = status.nodes.iter().map(|node| (node.healthy, &*node.name)).collect();
        all.sort();
        let mut nodes: Vec<_> = all.into_iter().map(|(_, name)| name).collect();
        if !named.is_empty() {
            nodes = named.iter().map(String::as_str).collect();
        } else if let Some((_, rest)) =
            nodes.split_at_checked(MOST_NODES).filter(|(_, rest)| !rest.is_empty())
        {
            self.missing.push(format!("the nodes {}: name them with --node", some_of(rest)));
            nodes.truncate(MOST_NODES);
        }
        let vips = installation::list(
            "Pods",
            &kube::Api::all(client.clone()),
            "app.kubernetes.io/name=bootlace-vip",
        )
        .await;
        let pods = [&agents.pods[..], &vips.unwrap_or_default()].concat();
        let gather = async |node| {
            let state = agents.ask::<NodeFiles>(node, &["node-state"]);
            let logs = futures::future::join_all(
                pods.iter().filter(|pod| node_of(pod) == Some(node)).map(|pod| logs(client, pod)),
            );
            let (state, logs) = tokio::join!(state, logs);
            let mut files =
                state.unwrap_or_else(|error| [("state".into(), Err(format!("{error:#}")))].into());
            files.extend(logs.into_iter().flatten());
            (node, files)
        };
        let gathered: Vec<_> =
            futures::stream::iter(nodes).map(gather).buffered(NODES_AT_ONCE).collect().await;
        gathered.into_iter().for_each(|(node, files)| self.add_node(node, files));
    }
}

/// With that of its last run, if it has restarted.
async fn logs(client: &Client, pod: &Pod) -> NodeFiles {
    let mut containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let runs = [(false, "log")]
        .into_iter()
        .chain(containers.any(|it| it.restart_count > 0).then_some((true, "previous.log")));
    let (api, name) =
        (kube::Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default()), pod.name_any());
    let mut files = NodeFiles::new();
    for (previous, ending) in runs {
        let parameters = LogParams { previous, tail_lines: Some(LOG_LINES), ..LogParams::default() };
        let log = tokio::time::timeout(LOG_TIMEOUT, api.logs(&name, &parameters)).await;
        let log = log.context("its kubelet does not answer").and_then(|log| Ok(log?));
        files.insert(format!("{name}.{ending}"), log.map_err(|error| error.to_string()));
    }
    files
}

/// A node must not choose where a file is unpacked.
fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c), "_").replace("..", "_")
}
