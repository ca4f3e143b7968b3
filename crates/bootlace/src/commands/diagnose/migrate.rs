//! `bootlace migrate`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Context;
use bootlace_check::Migration;
use bootlace_check::doctor::Snapshot;
use bootlace_cluster::operator::ClusterArgs;

use super::{Assumptions, collect};

#[derive(clap::Args)]
pub struct Args {
    /// Files or folders; without any, the cluster itself is read
    #[arg(value_name = "PATH", conflicts_with_all = ["kubeconfig", "context", "server"])]
    paths: Vec<PathBuf>,
    /// Where the files describe several clusters, a part of the name of the one to move
    #[arg(long = "cluster", value_name = "NAME", requires = "paths")]
    name: Option<String>,
    #[command(flatten)]
    assumptions: Assumptions,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<String> {
        let migration = match self.paths.is_empty() {
            true => crate::commands::block_on(self.read_cluster())?,
            false => self.assumptions.read(&self.paths)?.migrate(self.name.as_deref().unwrap_or(""))?,
        };
        // The values usually go straight into a file, where nobody would see these.
        if !io::stdout().is_terminal() {
            eprintln!("This cluster {}.", migration.verdict());
            migration.warnings().for_each(|warning| eprintln!("warning: {warning}"));
        }
        Ok(migration.to_yaml())
    }

    async fn read_cluster(&self) -> anyhow::Result<Migration> {
        let connection = self
            .cluster
            .connect()
            .await
            .context("cannot read the cluster; to read files, give a path such as `.`")?;
        let mut snapshot = Snapshot::default();
        collect::objects(&connection.client, self.cluster.namespace.as_deref(), &mut snapshot).await?;
        collect::policies(&connection.client, &mut snapshot).await;
        Ok(snapshot.migrate(&format!("the cluster at {}", connection.server), &self.assumptions.assume)?)
    }
}
