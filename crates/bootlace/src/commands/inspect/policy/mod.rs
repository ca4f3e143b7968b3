//! `bootlace policy verdict`: may this connect, and which rule decides?

mod answer;
mod files;
mod left_out;
mod live;
mod network;
mod objects;
mod parties;
mod policies;
mod render;
mod trace;

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::anyhow;
use bootlace_cluster::operator::ClusterArgs;
use bootlace_model::net::Protocol;
use bootlace_model::objects::Name;

use self::answer::Answer;
use self::live::Cluster;
use self::trace::Trace;
use super::text::Format;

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
    /// Judge the manifests in this folder or file, and ask no cluster
    #[arg(long, value_name = "DIR", conflicts_with_all = ["kubeconfig", "context", "server"])]
    files: Vec<PathBuf>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// An end of the connection, as the user typed it.
#[derive(Clone)]
enum Target {
    Address(IpAddr),
    /// `kind` tells workloads of one name apart.
    Named {
        name: Name,
        kind: Option<String>,
    },
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let parts: Vec<_> = text.split('/').collect();
        match (text.parse::<IpAddr>(), &parts[..]) {
            (Ok(address), _) => Ok(Self::Address(address.to_canonical())),
            (_, [first, ..]) if first.parse::<IpAddr>().is_ok() => Err("give one address, not a range"),
            (_, [namespace, kind @ .., name]) if kind.len() <= 1 && parts.iter().all(is_name) => {
                Ok(Self::Named {
                    name: Name::new(namespace, name),
                    kind: kind.first().map(|kind| (*kind).into()),
                })
            }
            _ => Err("write NAMESPACE/NAME or an IP address"),
        }
    }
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
        let Self::Verdict(args) = self;
        // Errors quote files and objects.
        let answer =
            args.answer().await.map_err(|error| anyhow!(bootlace_check::printable(&format!("{error:#}"))))?;
        args.format.conclude(&answer.lines(), &answer, answer.allowed)
    }
}

impl Args {
    async fn answer(&self) -> anyhow::Result<Answer> {
        let cluster = if self.files.is_empty() { Some(Cluster::connect(&self.cluster).await?) } else { None };
        let mut objects = match &cluster {
            Some(cluster) => cluster.ends(self).await?,
            None => files::read(&self.files, self.cluster.namespace.as_deref().unwrap_or("default"))?,
        };
        let mut trace = Trace::new(&objects, self)?;
        if let Some(cluster) = &cluster {
            cluster.add_policies(&mut objects, trace.namespaces()).await?;
        }
        let policies = policies::read(&objects, &mut trace)?;
        Answer::new(&trace, &policies)
    }
}
