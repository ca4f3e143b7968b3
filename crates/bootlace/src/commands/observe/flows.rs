//! `bootlace observe`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use bootlace_cluster::operator::ClusterArgs;
use bootlace_flows::api::observer::{GetFlowsRequest, GetFlowsResponse};
use bootlace_flows::api::{Status, Timestamp, now, timestamp, to_json};
use futures::StreamExt;
use tokio::sync::mpsc;

use super::render::Narrator;
use super::selection::Selection;
use crate::commands::duration;
use crate::commands::output::{Format, note, printable};

const USUAL_NUMBER: u64 = 20;
const BACKLOG: usize = 64;

#[derive(clap::Args)]
// Here `--namespace` chooses flows, as it chooses objects for kubectl.
#[command(mut_arg("namespace", |arg| arg.long("bootlace-namespace").short(None)))]
pub struct Args {
    /// Keep showing flows as they happen
    #[arg(short, long)]
    follow: bool,
    /// How many past flows to show [default: 20, all with --since, none with --follow]
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u64).range(1..))]
    last: Option<u64>,
    /// Show flows from this time on: a while ago, like 5m, or a time like 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// Show flows up to this time, written likewise
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "follow")]
    until: Option<Timestamp>,
    /// How to print the flows. JSON is one a line, as `hubble observe -o json` prints it
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let usual = if self.follow || self.since.is_some() { 0 } else { USUAL_NUMBER };
        let request = GetFlowsRequest {
            number: self.last.unwrap_or(usual),
            follow: self.follow,
            since: self.since,
            until: self.until,
            whitelist: self.selection.filters()?,
            ..GetFlowsRequest::default()
        };
        let in_words = |status: Status| anyhow!("{}", printable(status.message()));
        let relay = super::connect(&self.cluster).await?;
        let mut responses = relay.flows(request.clone()).map_err(in_words)?;
        ensure!(!relay.nodes_for(&request).is_empty(), "no node matches --node; see `kubectl get nodes`");

        // A pager that has stopped reading must not keep this thread from answering the agents' pings.
        let (lines, inbox) = mpsc::channel(BACKLOG);
        let printer = tokio::task::spawn_blocking(move || print(inbox, self.format));
        let mut ending = Ok(());
        while let Some(response) = responses.next().await {
            match response {
                Ok(response) if !lines.is_closed() => drop(lines.send(response).await),
                Ok(_) => break,
                Err(status) => ending = Err(in_words(status)),
            }
        }
        drop(lines);
        match ending.and(Ok(printer.await?))? {
            Ok(narrator) if narrator.misses_a_node() => Ok(ExitCode::FAILURE),
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        }
    }
}

/// Flows go to standard output, and all else to standard error.
fn print(mut inbox: mpsc::Receiver<GetFlowsResponse>, format: Format) -> io::Result<Narrator> {
    let (mut output, mut narrator) = (BufWriter::new(io::stdout().lock()), Narrator::default());
    while let Some(response) = inbox.blocking_recv() {
        match (response.flow(), format) {
            (Some(_), Format::Json) => writeln!(output, "{}", to_json(&response))?,
            (Some(flow), Format::Text) => {
                narrator.flow(flow).try_for_each(|line| writeln!(output, "{}", printable(&line)))?
            }
            (None, _) => {
                output.flush()?;
                narrator.aside(&response).iter().for_each(|line| note(line));
            }
        }
        if inbox.is_empty() {
            output.flush()?;
        }
    }
    Ok(narrator)
}

fn time(text: &str) -> Result<Timestamp, String> {
    let ago =
        duration::parse(text).map(|ago| timestamp(u128::from(now()).saturating_sub(ago.as_nanos()) as u64));
    ago.or_else(|_| text.parse()).map_err(|_| "write it like 90s, 5m or 2026-01-31T09:00:00Z".into())
}
