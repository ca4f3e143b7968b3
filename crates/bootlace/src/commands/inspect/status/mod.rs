//! `bootlace status`: reads what the agents have published, and checks that it can be believed.

mod render;
mod verdict;
mod vips;

use std::process::ExitCode;
use std::time::Duration;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_cni::protocol::Request;
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Report};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep};

use self::verdict::Verdict;
use super::installation::{self, AGENT_LABEL};
use super::text::{self, Format};

const SHORTEST_PAUSE: Duration = Duration::from_millis(300);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Keep looking until all is well
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = text::duration, requires = "wait")]
    timeout: Duration,
    /// Ask this node's agent, which works without the API server
    #[arg(long, conflicts_with_all = ["node", "kubeconfig", "context", "server", "namespace"])]
    local: bool,
    /// Look at one node, and show each of its stages and peers
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// List every node, however many there are
    #[arg(long)]
    all: bool,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let began = Instant::now();
        let mut client = None;
        let mut shown = (String::new(), began);
        let verdict = loop {
            let looked = Instant::now();
            let verdict = if self.local { ask_this_node() } else { self.survey(&mut client).await };
            let verdict = verdict.unwrap_or_else(|problem| Verdict::new(vec![problem], Vec::new()));
            if verdict.healthy || !self.wait || began.elapsed() >= self.timeout {
                break verdict;
            }
            let progress = render::progress(&verdict);
            if progress != shown.0 && Instant::now() >= shown.1 {
                text::note(&format!("[{:>3}s] {progress}", began.elapsed().as_secs()));
                shown = (progress, Instant::now() + PROGRESS_INTERVAL);
            }
            // The bigger the cluster, the longer a look takes, and the rarer it is.
            let pause = SHORTEST_PAUSE.max(looked.elapsed() * 2);
            sleep(pause.min(self.timeout.saturating_sub(began.elapsed()))).await;
        };
        let lines = match &verdict.nodes[..] {
            [node] if self.local || self.node.is_some() => render::one_node(node),
            _ => render::cluster(&verdict, self.all),
        };
        self.format.conclude(&lines, &verdict, verdict.healthy)
    }

    async fn survey(&self, kept: &mut Option<Client>) -> Result<Verdict, Problem> {
        let mut verdict = survey(&self.cluster, kept).await?;
        if let Some(name) = &self.node {
            let node = verdict.nodes.into_iter().find(|node| node.name == *name);
            verdict = Verdict::new(Vec::new(), vec![node.ok_or_else(|| installation::no_such_node(name))?]);
        }
        Ok(verdict)
    }
}

/// Keeps the client for the next look, unless this one fails: its server may be gone.
pub async fn survey(cluster: &ClusterArgs, kept: &mut Option<Client>) -> Result<Verdict, Problem> {
    let client = match kept.take() {
        Some(client) => client,
        None => installation::connect(cluster).await?,
    };
    let set = installation::daemon_set(&client, cluster.namespace.as_deref()).await?;
    let pods = Api::namespaced(client.clone(), &set.namespace().unwrap_or_default());
    let (nodes, pods) =
        tokio::try_join!(installation::nodes(&client), installation::list("Pods", &pods, AGENT_LABEL))?;
    *kept = Some(client);
    Ok(verdict::of_cluster(&set, &nodes, &pods))
}

fn ask_this_node() -> Result<Verdict, Problem> {
    let report: Report = bootlace_cni::client::ask(&Request::Status).map_err(|error| {
        // The client's errors end in their own advice.
        let text = error.to_string();
        let (message, fix) = text.rsplit_once("; ").unwrap_or((&text, "see the log of the agent's pod"));
        Problem::new(Reason::AgentUnreachable, message, fix)
    })?;
    Ok(Verdict::new(Vec::new(), vec![verdict::of_report(report)]))
}
