//! `bootlace trace`.

use std::process::ExitCode;

use anyhow::anyhow;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::policy::{self, Query, Target};
use bootlace_model::net::Protocol;

use super::policy::port;
use crate::commands::output::{Format, note};

#[derive(clap::Args)]
pub struct Args {
    /// The client: a pod, a workload or an address
    #[arg(long, value_name = "NS/NAME|IP")]
    from: Target,
    /// The server: a Service, else a pod or a workload; or an address or a DNS name
    #[arg(long, value_name = "NS/NAME|IP|DOMAIN")]
    to: Target,
    /// The port that the client dials, such as 8080 or 53/UDP
    #[arg(long, value_name = "PORT[/PROTOCOL]", value_parser = port)]
    port: (u16, Protocol),
    /// The node by which a client from outside enters the cluster
    #[arg(long, value_name = "NODE")]
    via: Option<String>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { from, to, port, via, format, cluster } = self;
        let journey = policy::trace(Query { from, to, port, via }, &cluster, note).await;
        // Errors quote objects.
        let journey = journey.map_err(|error| anyhow!(bootlace_check::printable(&format!("{error:#}"))))?;
        format.conclude(&journey.lines(), &journey, journey.delivered)
    }
}
