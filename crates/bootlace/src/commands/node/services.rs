//! `bootlace services`: reads the pinned maps, not the agent, so it shows what packets really meet.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use bootlace_datapath::bpf::{PIN_ROOT, read_frontends};
use bootlace_model::services::{Balancing, Clients, Frontend, FrontendKey};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // Under `kubectl exec` the host's files are behind its first process.
    let root = [PathBuf::from(PIN_ROOT), format!("/proc/1/root{PIN_ROOT}").into()]
        .into_iter()
        .find(|root| root.exists());
    let mut frontends = read_frontends(root.as_deref().unwrap_or(Path::new(PIN_ROOT))).context(
        "the maps cannot be read; run this as root on a node, or through `kubectl exec` in an agent's pod",
    )?;
    // Each ClusterIP and each address of a pool has one more entry, which only refuses its other ports.
    frontends.retain(|key, _| key.port.is_some());

    let output = match args.format {
        Format::Json => {
            format!("{:#}\n", json!({"frontends": Vec::from_iter(frontends.iter().map(to_json))}))
        }
        Format::Text => {
            let width =
                frontends.keys().map(|key| key.to_string().len()).max().unwrap_or(0).max("FRONTEND".len());
            let rows = frontends
                .iter()
                .map(|(key, frontend)| format!("{:width$}  {}\n", key.to_string(), describe(frontend)));
            format!("{:width$}  BACKENDS\n{}", "FRONTEND", String::from_iter(rows))
        }
    };
    match std::io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn to_json((key, frontend): (&FrontendKey, &Frontend)) -> Value {
    json!({
        "address": key.address,
        "port": key.port.map(|(port, _)| port),
        "protocol": key.port.map(|(_, protocol)| protocol),
        "clients": frontend.clients,
        "balancing": frontend.balancing,
        "backends": frontend.backends,
        "outsideBackends": frontend.outside_backends,
        "affinitySeconds": frontend.affinity_seconds,
        "sourceRanges": frontend.source_ranges,
    })
}

fn describe(frontend: &Frontend) -> String {
    let notes = [
        Some(list(&frontend.backends)),
        (frontend.clients == Clients::Inside).then(|| "only for this node and its pods".into()),
        (frontend.clients == Clients::Outside).then(|| "only for packets from the network".into()),
        frontend.outside_backends.as_ref().map(|backends| format!("from outside: {}", list(backends))),
        (frontend.balancing == Balancing::Maglev).then(|| "Maglev".into()),
        (frontend.balancing == Balancing::Dsr).then(|| "DSR".into()),
        frontend.affinity_seconds.map(|seconds| format!("affinity: {seconds} s")),
        frontend.source_ranges.as_ref().map(|ranges| format!("only from: {}", list(ranges))),
    ];
    Vec::from_iter(notes.into_iter().flatten()).join("; ")
}

fn list(items: &[impl Display]) -> String {
    if items.is_empty() {
        "none".into()
    } else {
        Vec::from_iter(items.iter().map(ToString::to_string)).join(" ")
    }
}
