//! `bootlace connectivity`.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::connectivity::Test;

use crate::commands::duration;
use crate::commands::output::{Format, note};

#[derive(clap::Args)]
pub struct Args {
    /// How many nodes to test, spread over the cluster
    #[arg(long, value_name = "COUNT", default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=50))]
    sample: u8,
    /// Test this node in place of a sample; may be repeated
    #[arg(long = "node", value_name = "NAME", conflicts_with = "sample")]
    nodes: Vec<String>,
    /// A server beyond the cluster that pods should reach over TCP; may be repeated
    #[arg(long, value_name = "IP:PORT")]
    outside: Vec<SocketAddr>,
    /// How long a probe pod may take to start
    #[arg(long, value_name = "TIME", default_value = "90s", value_parser = duration::parse)]
    timeout: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self { sample, nodes, outside, timeout, format, cluster } = self;
        let outcome =
            Test { cluster, nodes, sample: sample.into(), outside, timeout, progress: note }.run().await?;
        format.conclude(&outcome.lines(), &outcome, outcome.passed)
    }
}
