//! `bootlace bundle`.

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::bundle::{Bundle, archive};

use super::output::note;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it. The file must not exist [default: bootlace-bundle-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take the logs and state of this node [default: up to 20, those that fail `status` first]
    #[arg(long = "node", value_name = "NAME")]
    nodes: Vec<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
        let path = self.output.unwrap_or_else(|| format!("bootlace-bundle-{now}{}", archive::ENDING).into());
        let file =
            File::create_new(&path).with_context(|| format!("{} cannot be created", path.display()))?;
        let bundle = with_this_node(Bundle::of_cluster(&self.cluster, &self.nodes, note).await);
        bundle.write(file).with_context(|| format!("{} cannot be written", path.display()))?;
        bundle.missing.iter().for_each(|what| note(&format!("missing: {what}")));
        note(&format!(
            "Wrote {}. It has the cluster's names and addresses; read it before you publish it.",
            path.display()
        ));
        Ok(ExitCode::SUCCESS)
    }
}

/// Without the API server, a node can still tell of itself.
#[cfg(target_os = "linux")]
fn with_this_node(mut bundle: Bundle) -> Bundle {
    if !bundle.has_cluster {
        match super::node::state::with_logs() {
            Some(files) => bundle.add_node("local", files),
            None => bundle.missing.push("this machine's state: run this as root on a node".into()),
        }
    }
    bundle
}

#[cfg(not(target_os = "linux"))]
fn with_this_node(bundle: Bundle) -> Bundle {
    bundle
}
