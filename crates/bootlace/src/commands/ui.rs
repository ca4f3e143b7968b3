//! `bootlace ui`: feeds the page with the cluster's flows, and with what `status` finds.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bootlace_cluster::operator::ClusterArgs;
use bootlace_flows::api::observer::GetFlowsRequest;
use bootlace_inspect::status::{Monitor, Scope};
use bootlace_ui::{Board, NodeHealth, Server, Survey};
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use super::output::note;

/// How many past flows the map starts from.
const HISTORY: u64 = 5000;
const SHORTEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1; 0 takes a free one
    #[arg(long, default_value_t = 12000)]
    port: u16,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let server = Server::bind(self.port).await;
        let server = server
            .with_context(|| format!("TCP port {} cannot be opened; pass another --port", self.port))?;
        let relay = super::observe::connect(&self.cluster).await?;
        let request = GetFlowsRequest { follow: true, number: HISTORY, ..GetFlowsRequest::default() };
        let mut flows = relay.flows(request).map_err(|status| anyhow!("{}", status.message()))?;
        let board = Arc::<Board>::default();
        let follow = async {
            while let Some(response) = flows.next().await {
                board.record(response.map_err(|status| anyhow!("{}", status.message()))?);
                // A flood must leave time for the page.
                tokio::task::coop::consume_budget().await;
            }
            bail!("the flows have ended")
        };

        writeln!(io::stdout(), "{}", server.url())?;
        note("Open that address. Whoever has it can see the flows until you press Ctrl-C.");
        tokio::select! {
            served = server.serve(board.clone()) => served.map(|()| ExitCode::SUCCESS).context("serving the page"),
            ended = follow => ended,
            never = survey_while_watched(&self.cluster, &board) => never,
        }
    }
}

async fn survey_while_watched<Never>(cluster: &ClusterArgs, board: &Board) -> Never {
    let mut monitor = Monitor::new(cluster.clone(), Scope::Cluster, note);
    loop {
        let began = Instant::now();
        let verdict = monitor.check().await;
        let nodes = verdict.nodes.into_iter();
        let nodes = nodes.map(|node| NodeHealth {
            name: node.name,
            left_out: node.left_out,
            problems: node.problems,
            report: node.report,
        });
        board.show(Survey { problems: verdict.problems, nodes: nodes.collect() });
        // A large cluster takes longer to list, so it is asked less often.
        sleep(SHORTEST_PAUSE.max(began.elapsed() * 5)).await;
        board.watched().await;
    }
}
