//! `bootlace doctor`.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use bootlace_check::doctor::{Outage, Snapshot};
use bootlace_check::printable;
use bootlace_cluster::operator::{Attempt, ClusterArgs};
use bootlace_inspect::bundle::archive;

use super::{Assumptions, Format, collect};

#[derive(clap::Args)]
pub struct Args {
    /// Judge saved output in place of a cluster; - is standard input
    ///
    /// Takes `kubectl get -o yaml` or `-o json`, its tables, `kubectl describe` and logs, in one file or several.
    /// Or the .tar.gz that `bundle` wrote.
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["kubeconfig", "context", "server"])]
    from: Vec<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    assumptions: Assumptions,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut snapshot = Snapshot::default();
        let name = match self.from.is_empty() {
            true => crate::commands::block_on(self.read_cluster(&mut snapshot))?,
            false => self.read_saved(&mut snapshot)?,
        };
        self.format.print(&snapshot.diagnose(&name, &self.assumptions.assume)?)
    }

    fn read_saved(&self, snapshot: &mut Snapshot) -> anyhow::Result<String> {
        for path in &self.from {
            match &*path.to_string_lossy() {
                "-" => snapshot.add_saved("<stdin>", io::stdin().lock())?,
                name => {
                    let unreadable = || format!("cannot read {}", printable(name));
                    let file = File::open(path).with_context(unreadable)?;
                    match name.ends_with(archive::ENDING) {
                        true => {
                            archive::read_evidence(file, |name, text| Ok(snapshot.add_saved(name, text)?))
                                .with_context(unreadable)?
                        }
                        false => snapshot.add_saved(name, file)?,
                    }
                }
            }
        }
        Ok("the saved cluster".into())
    }

    async fn read_cluster(&self, snapshot: &mut Snapshot) -> anyhow::Result<String> {
        let connection = self.cluster.connect().await;
        let tried =
            connection.as_ref().map_or_else(|unreachable| &unreachable.tried, |connection| &connection.tried);
        let outage = tried.iter().find_map(outage);
        let server = match (connection, &outage) {
            (Ok(connection), _) => {
                collect::objects(&connection.client, self.cluster.namespace.as_deref(), snapshot).await?;
                collect::logs(&connection.client, snapshot).await;
                connection.server
            }
            (Err(_), Some(outage)) => outage.server.clone(),
            (Err(unreachable), None) => return Err(unreachable.into()),
        };
        outage.into_iter().for_each(|outage| snapshot.add_outage(outage));
        Ok(format!("the cluster at {server}"))
    }
}

/// An address that is down is a finding. Missing or refused credentials are not.
fn outage(attempt: &Attempt) -> Option<Outage> {
    let Attempt { source, server, failure } = attempt.clone();
    let words = failure.to_ascii_lowercase();
    let is_down = [
        "refused",
        "unreachable",
        "no route",
        "no answer",
        "timed out",
        "deadline",
        "reset",
        "lookup",
        "not valid for name",
        "notvalidforname",
        "eof",
    ];
    is_down.iter().any(|sign| words.contains(sign)).then_some(Outage { server: server?, source, failure })
}
