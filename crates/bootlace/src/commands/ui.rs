//! `bootlace ui`: feeds the page with the cluster's flows, its LoadBalancer Services, and what `status` finds.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bootlace_cluster::operator::ClusterArgs;
use bootlace_flows::api::observer::GetFlowsRequest;
use bootlace_inspect::bgp::Sessions;
use bootlace_inspect::installation;
use bootlace_inspect::status::{Monitor, Scope, Verdict};
use bootlace_model::lb_ipam;
use bootlace_model::reason::Reason;
use bootlace_ui::{Board, LoadBalancer, NodeHealth, Server, Survey};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, ResourceExt};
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
            never = list_services_while_watched(&self.cluster, &board) => never,
        }
    }
}

async fn survey_while_watched<Never>(cluster: &ClusterArgs, board: &Board) -> Never {
    let mut monitor = Monitor::new(cluster.clone(), Scope::Cluster, note);
    loop {
        let began = Instant::now();
        let verdict = monitor.check().await;
        let has_answered = !verdict.nodes.is_empty();
        board.show(survey(verdict));
        pause(began, has_answered).await;
        board.nodes_watched().await;
    }
}

async fn list_services_while_watched<Never>(cluster: &ClusterArgs, board: &Board) -> Never {
    // Dropped after a failure, since its server may be gone.
    let mut kept = None;
    loop {
        board.addresses_watched().await;
        let began = Instant::now();
        let listed = async {
            let client: Client = match kept.take() {
                Some(client) => client,
                None => installation::connect(cluster, |_| ()).await?,
            };
            let services = installation::list("Services", &Api::all(client.clone()), "").await?;
            kept = Some(client);
            Ok(services.into_iter().filter_map(load_balancer).collect())
        };
        board.show_load_balancers(listed.await);
        pause(began, kept.is_some()).await;
    }
}

/// A large cluster takes longer to list, so it is asked less often. Waiting for a timeout costs it nothing.
async fn pause(began: Instant, has_answered: bool) {
    sleep(if has_answered { SHORTEST_PAUSE.max(began.elapsed() * 5) } else { SHORTEST_PAUSE }).await;
}

fn survey(verdict: Verdict) -> Survey {
    let nodes = verdict.nodes.iter().map(|node| NodeHealth {
        name: node.name.clone(),
        left_out: node.left_out,
        problems: node.problems.clone(),
        report: node.report.clone(),
    });
    let (problems, nodes) = (verdict.problems.clone(), nodes.collect());
    let sessions = Sessions::of(verdict).sessions.into_iter().map(|session| (session.node, session.report));
    Survey { problems, nodes, sessions: sessions.collect() }
}

fn load_balancer(service: Service) -> Option<LoadBalancer> {
    let name = format!("{}/{}", service.namespace()?, service.name_any());
    let spec = service.spec.filter(|spec| spec.type_.as_deref() == Some("LoadBalancer"))?;
    let status = service.status.unwrap_or_default();
    let condition = status.conditions.into_iter().flatten().find(|it| it.type_ == lb_ipam::CONDITION);
    let ports = spec.ports.into_iter().flatten();
    let ingress = status.load_balancer.and_then(|it| it.ingress).into_iter().flatten();
    Some(LoadBalancer {
        name,
        ports: ports.map(|port| format!("{}/{}", port.port, port.protocol.unwrap_or_default())).collect(),
        addresses: ingress.filter_map(|entry| entry.ip.or(entry.hostname)).collect(),
        is_ours: condition.as_ref().is_some_and(|it| it.reason != Reason::ServedElsewhere.as_str()),
        refusal: condition.filter(|it| it.status != "True").map(|it| it.message),
    })
}
