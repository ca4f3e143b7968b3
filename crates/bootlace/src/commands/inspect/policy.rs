//! `bootlace policy`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_inspect::policy::{self, Query, Target};
use bootlace_model::net::Protocol;

use super::window::Window;
use crate::commands::output::{Format, note};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether the policies let one connection through, and which rule decides
    ///
    /// Exits with 0 if it is allowed, with 1 if it is denied to any backend, and with 2 if there is no verdict.
    Verdict(Args),
    /// Print the least policies that allow a namespace's observed traffic
    ///
    /// Exits with 1 if there was no traffic, and with 2 if a node could not be asked.
    #[command(mut_arg("namespace", |arg| arg.required(true).help("The namespace to write policies for")))]
    Suggest {
        #[command(flatten)]
        window: Window,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
    /// List the observed connections that applying some policies would break
    ///
    /// Exits with 0 if there is none, with 1 if there are some, and with 2 if it cannot tell.
    #[command(mut_arg("namespace", |arg| arg.help("The namespace of manifests that name none [default: default]")))]
    Preview {
        /// A file or folder of policies. They replace the cluster's of the same names
        #[arg(short, long = "filename", value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        window: Window,
        /// How to print the result
        #[arg(long, value_enum, default_value_t)]
        format: Format,
        #[command(flatten)]
        cluster: ClusterArgs,
    },
}

#[derive(clap::Args)]
#[command(mut_arg("namespace", |arg| arg.help("With --files: the namespace of manifests that name none [default: default]")))]
pub struct Args {
    /// The client: a pod, a workload or an address
    #[arg(long, value_name = "NS/NAME|IP")]
    from: Target,
    /// The server, likewise, or a DNS name. An address may be a Service's, or a node's with a NodePort or hostPort
    #[arg(long, value_name = "NS/NAME|IP|DOMAIN")]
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

pub fn port(text: &str) -> Result<(u16, Protocol), &'static str> {
    let (number, name) = text.split_once('/').unwrap_or((text, "TCP"));
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let protocol = protocols.into_iter().find(|protocol| protocol.to_string().eq_ignore_ascii_case(name));
    let number = number.parse().ok().filter(|number| *number != 0);
    number.zip(protocol).ok_or("write a number from 1 to 65535, and perhaps /TCP, /UDP or /SCTP")
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let outcome = match self {
            Self::Verdict(args) => verdict(args).await,
            Self::Suggest { window, cluster } => suggest(&window, &cluster).await,
            Self::Preview { files, window, format, cluster } => {
                let preview = policy::preview(&files, &cluster, window.observe(&cluster, None), note).await;
                preview.and_then(|it| format.conclude(&it.lines(), &it, it.broken.is_empty()))
            }
        };
        // Errors quote files and objects.
        outcome.map_err(|error| anyhow!(bootlace_check::printable(&format!("{error:#}"))))
    }
}

async fn verdict(Args { from, to, port, via, files, format, cluster }: Args) -> anyhow::Result<ExitCode> {
    let query = Query { from, to, port, via };
    let answer = match files.is_empty() {
        true => policy::in_cluster(&query, &cluster, note).await?,
        false => policy::in_files(&query, &files, cluster.namespace.as_deref().unwrap_or("default"))?,
    };
    format.conclude(&answer.lines(), &answer, answer.allowed)
}

async fn suggest(window: &Window, cluster: &ClusterArgs) -> anyhow::Result<ExitCode> {
    let namespace = cluster.namespace.as_deref().unwrap_or_default();
    let suggestion = policy::suggest(&window.observe(cluster, Some(namespace)).await?, namespace);
    suggestion.notes.iter().for_each(|words| note(&format!("note: {words}")));
    if suggestion.policies.is_empty() {
        note(&format!("no pod of namespace {namespace} had traffic; use it while this runs with --watch"));
        return Ok(ExitCode::FAILURE);
    }
    let documents = suggestion.policies.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
    let lines: Vec<_> = documents.join("---\n").lines().map(String::from).collect();
    Format::Text.conclude(&lines, &(), true)
}
