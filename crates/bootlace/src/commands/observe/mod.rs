//! Commands that show the cluster's traffic.

mod flows;
mod render;
mod selection;

use std::net::Ipv4Addr;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use bootlace_cluster::agents::{Agents, DialError};
use bootlace_cluster::operator::ClusterArgs;
use bootlace_flows::relay::{Cluster, Failure};
use bootlace_flows::{Relay, async_trait};
use bootlace_inspect::installation;
use tokio::io::DuplexStream;
use tokio::net::TcpListener;

pub use self::render::Narrator;
use super::output::note;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the cluster's connections, drops, DNS lookups and HTTP requests
    ///
    /// A flow must pass every filter that is given. A filter that is repeated takes any of its values. Exits
    /// with 1 if a node could not be asked.
    Observe(Box<flows::Args>),
    /// Serve the cluster's flows on this machine, for Hubble's command line
    ///
    /// Any program on this machine can then read them, with your rights.
    Relay {
        /// The TCP port on 127.0.0.1, or 0 for any that is free
        #[arg(long, default_value_t = 4245)]
        port: u16,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Observe(args) => super::block_on(args.run()),
            Self::Relay { port, cluster } => super::block_on(relay(port, cluster)),
        }
    }
}

async fn relay(port: u16, cluster: ClusterArgs) -> anyhow::Result<ExitCode> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on 127.0.0.1:{port}; pass another --port"))?;
    let relay = connect(&cluster).await?;
    note(&format!("Serving Hubble's API on {}. Stop with Ctrl-C.", listener.local_addr()?));
    relay.serve(listener).await?;
    Ok(ExitCode::SUCCESS)
}

/// Fails for a user who may not read flows, and says what is missing.
pub async fn connect(cluster: &ClusterArgs) -> anyhow::Result<Relay> {
    let client = installation::connect(cluster, note).await.map_err(|problem| anyhow!("{problem}"))?;
    Ok(Relay::new(ThroughApi(Agents::find(client, cluster.namespace.as_deref()).await?)))
}

struct ThroughApi(Agents);

#[async_trait]
impl Cluster for ThroughApi {
    fn nodes(&self) -> Vec<String> {
        self.0.nodes()
    }

    async fn dial(&self, node: &str) -> Result<(DuplexStream, String), Failure> {
        self.0.dial(node).await.map_err(|error| match error {
            DialError::Refused(why) => Failure::Refused(why),
            DialError::Unavailable(why) => Failure::Unavailable(why),
        })
    }
}
