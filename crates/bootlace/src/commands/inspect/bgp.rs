//! `bootlace bgp`.

use std::process::ExitCode;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::bgp::Sessions;
use bootlace_inspect::status::{Monitor, Scope};

use crate::commands::output::{Format, note};

#[derive(clap::Args)]
pub struct Args {
    /// Ask this node's agent, which works without the API server
    #[arg(long, conflicts_with_all = ["node", "kubeconfig", "context", "server", "namespace"])]
    local: bool,
    /// Look at one node, and list its routes
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// List the routes of every session
    #[arg(long)]
    routes: bool,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let scope = Scope::new(self.node, self.local);
        let with_routes = self.routes || scope != Scope::Cluster;
        let sessions = Sessions::of(Monitor::new(self.cluster, scope, note).check().await);
        self.format.conclude(&sessions.render(with_routes), &sessions, sessions.healthy)
    }
}
