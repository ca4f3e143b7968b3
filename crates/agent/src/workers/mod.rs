//! The work that must not hold up the control loop: scans of maps, probes, announcing, flow events and calls to the API.

mod bgp;
mod conntrack;
mod election;
mod enrich;
mod flow_events;
mod probes;
pub mod publish;
pub mod vip;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;

use bootlace_cluster::Api;
use bootlace_datapath::bpf::Maps;
use bootlace_datapath::prober::Prober;
use bootlace_datapath::uptime;
use bootlace_flows::Batch;
use bootlace_model::node::{Action, Event, NodeState};
use bootlace_model::objects::Name;
use bootlace_model::probes::Request;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::shared::Shared;

/// The control loop's end of them. Nothing here waits.
pub struct Workers {
    shared: Arc<Shared>,
    api: Api,
    /// The one that the API client runs on.
    runtime: Handle,
    /// `None` if flows are off.
    flows: Option<tokio::sync::mpsc::Sender<Batch>>,
    bgp: watch::Sender<bgp::Wanted>,
    started: Option<Started>,
}

struct Started {
    probes: mpsc::Sender<Vec<Request>>,
    conntrack: mpsc::Sender<conntrack::Job>,
    election: election::Handle,
}

impl Workers {
    pub fn new(
        shared: &Arc<Shared>,
        api: Api,
        flows: Option<tokio::sync::mpsc::Sender<Batch>>,
        bgp_secrets: PathBuf,
    ) -> Self {
        let (bgp, wanted) = watch::channel(bgp::Wanted::default());
        tokio::spawn(bgp::run(wanted, bgp_secrets, shared.clone()));
        Self { shared: shared.clone(), api, runtime: Handle::current(), flows, bgp, started: None }
    }

    /// Starts those that need the maps.
    pub fn start(&mut self, maps: &Arc<Maps>, node: &mut NodeState) -> anyhow::Result<()> {
        let (prober, (election, inbox)) = (Prober::open()?, election::channel()?);
        let (resumed, announced) = election::resume(&node.cluster.me.name, maps);
        node.handle(announced, uptime());
        self.spawn("election", maps, move |maps, shared| election::run(resumed, &inbox, maps, shared))?;
        let ((probes, requests), (conntrack, jobs)) = (mpsc::channel(), mpsc::channel());
        self.spawn("probes", maps, move |maps, shared| probes::run(prober, &requests, maps, shared))?;
        self.spawn("conntrack", maps, move |maps, shared| conntrack::run(&jobs, maps, shared))?;
        if let Some(observer) = self.flows.take() {
            self.spawn("flow-events", maps, move |maps, shared| flow_events::run(&observer, maps, shared))?;
        }
        self.shared.maps.get_or_init(|| maps.clone());
        self.started = Some(Started { probes, conntrack, election });
        Ok(())
    }

    pub fn map_ids(&self) -> Vec<u32> {
        self.shared.maps.get().map(|maps| maps.ids()).unwrap_or_default()
    }

    pub fn perform(&mut self, action: Action, node: &NodeState) {
        let Some(Started { probes, conntrack, election }) = &self.started else { return };
        match action {
            Action::Probe(requests) => drop(probes.send(requests)),
            Action::FlushConntrack(freed) => {
                tracing::info!("freed {freed:?}");
                drop(
                    conntrack
                        .send(conntrack::Job { freed: freed.into_iter().collect(), ..Default::default() }),
                );
            }
            Action::UpdateAddressOwners { changed, gap } => {
                drop(conntrack.send(conntrack::Job { changed, gap, ..Default::default() }));
            }
            Action::Elect { candidacies, is_all } => election.send((candidacies, is_all)),
            Action::Advertise => _ = self.bgp.send_replace(bgp::Wanted::of(node)),
            Action::AskAboutSandbox(pod, uid) => {
                self.runtime.spawn(ask_about_sandbox(self.api.clone(), pod, uid, self.shared.clone()));
            }
        }
    }

    fn spawn(
        &self,
        name: &str,
        maps: &Arc<Maps>,
        work: impl FnOnce(&Maps, &Shared) + Send + 'static,
    ) -> anyhow::Result<()> {
        let (maps, shared) = (maps.clone(), self.shared.clone());
        Ok(thread::Builder::new().name(name.into()).spawn(move || work(&maps, &shared)).map(drop)?)
    }
}

async fn ask_about_sandbox(api: Api, pod: Name, uid: Box<str>, shared: Arc<Shared>) {
    match api.sandbox_failure(&pod, &uid).await {
        Ok(Some(words)) => _ = shared.tell(Event::SandboxFailed(pod, words)).await,
        Ok(None) => {}
        Err(error) => tracing::debug!("the Events of pod {pod} cannot be read: {error:#}"),
    }
}
