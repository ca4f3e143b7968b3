//! `bootlace status`.

use std::process::ExitCode;
use std::time::Duration;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::status::{Monitor, Scope, render};

use crate::commands::duration;
use crate::commands::output::{Format, note};

#[derive(clap::Args)]
pub struct Args {
    /// Keep looking until every node is healthy
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration::parse, requires = "wait")]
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
        let scope = Scope::new(self.node, self.local);
        let is_one_node = scope != Scope::Cluster;
        let mut monitor = Monitor::new(self.cluster, scope, note);
        let verdict = if self.wait { monitor.wait(self.timeout).await } else { monitor.check().await };
        let lines = match &verdict.nodes[..] {
            [node] if is_one_node => render::one_node(node),
            _ => render::cluster(&verdict, self.all),
        };
        self.format.conclude(&lines, &verdict, verdict.healthy)
    }
}
