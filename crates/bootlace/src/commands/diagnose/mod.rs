//! Commands that explain any cluster, with or without Bootlace.

mod check;
mod collect;
mod doctor;
mod migrate;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use bootlace_check::{Assumption, Configuration, Kind, Report, printable};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say from its configuration files whether a cluster will come up, and if not, why
    ///
    /// Reads RKE2, k3s, kubeadm, Talos, k0s, kind and their installers, with the settings of Cilium, Calico,
    /// Flannel, MetalLB, kube-vip and Bootlace. Needs no cluster and no network, and runs nothing that it
    /// reads. Exits with 0 if there is no error, 1 if there is, and 2 if the input cannot be read.
    Check(check::Args),
    /// Find the root cause of a cluster's network trouble, from the cluster itself
    ///
    /// Only reads, and works whichever CNI is installed. Exits with 0 if there is no error, 1 if there is, and
    /// 2 if there is nothing to judge.
    Doctor(doctor::Args),
    /// Explain a kind of finding, or list them all
    Explain {
        /// Such as api-unreachable
        kind: Option<String>,
    },
    /// Say whether a cluster can move to Bootlace, and print the chart's values for it
    ///
    /// Carries over the settings of Cilium, MetalLB and kube-vip, from files or from the cluster itself. Comments
    /// at the top give the verdict, and name whatever would be lost.
    Migrate(migrate::Args),
}

#[derive(clap::Args)]
pub struct Input {
    /// Files or folders
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    assumptions: Assumptions,
}

#[derive(clap::Args)]
struct Assumptions {
    /// Supply what the input does not tell
    ///
    /// Versions: cilium-version, kubernetes-version, rke2-version, k3s-version, kubespray-version,
    /// ansible-role-rke2-version, kube-hetzner-version, terraform-openstack-rke2-version. Others:
    /// node-network=CIDR, nodes=N, kube-proxy=true|false, platform=rke2|k3s|kubeadm|talos.
    #[arg(long, value_name = "KEY=VALUE")]
    assume: Vec<Assumption>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Sarif,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let text = match self {
            Self::Check(args) => return args.run(),
            Self::Doctor(args) => return args.run(),
            Self::Explain { kind } => explain(kind.as_deref())?,
            Self::Migrate(args) => args.run()?,
        };
        print(&text).map(|()| ExitCode::SUCCESS)
    }
}

impl Input {
    fn read(&self) -> anyhow::Result<Configuration> {
        self.assumptions.read(&self.paths)
    }
}

impl Assumptions {
    fn read(&self, paths: &[PathBuf]) -> anyhow::Result<Configuration> {
        let working_dir = std::env::current_dir().context("cannot find the working directory")?;
        Ok(Configuration::read(&working_dir, paths, &self.assume)?)
    }
}

impl Format {
    fn print(self, report: &Report) -> anyhow::Result<ExitCode> {
        let colour =
            io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        print(&match self {
            Self::Text => report.to_text(colour),
            Self::Json => report.to_json(),
            Self::Sarif => report.to_sarif(),
        })?;
        Ok(report.exit_code().into())
    }
}

/// A reader that has had enough, such as `head`, is no failure.
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}

fn explain(id: Option<&str>) -> anyhow::Result<String> {
    let Some(id) = id else {
        return Ok(Kind::ALL.iter().map(|kind| format!("{:26}{}\n", kind.id(), kind.summary())).collect());
    };
    let kind = Kind::from_id(id)
        .with_context(|| format!("there is no kind `{}`; `bootlace explain` lists them", printable(id)))?;
    Ok(format!("{id}: {}\n", kind.explanation()))
}
