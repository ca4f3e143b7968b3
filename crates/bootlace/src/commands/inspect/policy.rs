//! `bootlace policy`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::policy::{self, Query, Target};
use bootlace_model::net::Protocol;

use crate::commands::output::{Format, note};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether NetworkPolicies let one connection through, and which rule decides
    ///
    /// Exits with 0 if it is allowed, with 1 if it is denied to any backend, and with 2 if there is no verdict.
    Verdict(Args),
}

#[derive(clap::Args)]
#[command(mut_arg("namespace", |arg| arg.help("With --files: the namespace of manifests that name none [default: default]")))]
pub struct Args {
    /// The client: a pod, a workload or an address
    #[arg(long, value_name = "NS/NAME|IP")]
    from: Target,
    /// The server, likewise. An address may be a Service's, or a node's with a NodePort or hostPort
    #[arg(long, value_name = "NS/NAME|IP")]
    to: Target,
    /// The port that the client dials, such as 8080 or 53/UDP
    #[arg(long, value_name = "PORT[/PROTOCOL]", value_parser = port)]
    port: (u16, Protocol),
    /// The node by which a client from outside enters the cluster
    #[arg(long, value_name = "NODE")]
    via: Option<String>,
    /// Evaluate the manifests in this folder or file, and ask no cluster
    #[arg(long, value_name = "DIR", conflicts_with_all = ["kubeconfig", "context", "server"])]
    files: Vec<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

fn port(text: &str) -> Result<(u16, Protocol), &'static str> {
    let (number, name) = text.split_once('/').unwrap_or((text, "TCP"));
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let protocol = protocols.into_iter().find(|protocol| protocol.to_string().eq_ignore_ascii_case(name));
    let number = number.parse().ok().filter(|number| *number != 0);
    number.zip(protocol).ok_or("write a number from 1 to 65535, and perhaps /TCP, /UDP or /SCTP")
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Verdict(Args { from, to, port, via, files, format, cluster }) = self;
        let query = Query { from, to, port, via };
        let answer = match files.is_empty() {
            true => policy::in_cluster(&query, &cluster, note).await,
            false => policy::in_files(&query, &files, cluster.namespace.as_deref().unwrap_or("default")),
        };
        // Errors quote files and objects.
        let answer = answer.map_err(|error| anyhow!(bootlace_check::printable(&format!("{error:#}"))))?;
        format.conclude(&answer.lines(), &answer, answer.allowed)
    }
}
