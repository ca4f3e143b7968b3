//! The agent on each node.
//!
//! One thread, the [`reconciler`], owns all state and is the only writer of the datapath. Everything else
//! either sends it an [`event::Event`], or reads what it last made known. So a slow API server never delays
//! a pod, and a slow kernel call never delays a health check.
#![cfg(target_os = "linux")]

pub mod cleanup;
mod event;
mod files;
mod firewalls;
mod heap;
mod host;
mod install;
mod leases;
mod observer;
mod publish;
mod reconciler;
mod serve;
mod settings;
mod sysctls;
mod vip;

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, anyhow};
use bootlace_cluster::{Api, ApiOptions, Freshness};
use bootlace_datapath::bpf::PIN_ROOT;
use bootlace_model::objects::Name;
use tokio::sync::{mpsc, watch};

use event::Event;
pub use host::Host;
use reconciler::{Outlets, Reconciler};

/// Until reboot, like the pods whose leases it holds.
const RUN_DIR: &str = "/run/bootlace";
const STATE_DIR: &str = "/var/lib/bootlace";
const EVENT_BACKLOG: usize = 1024;

/// Who this agent is.
#[derive(Clone)]
pub struct Identity {
    pub node: Name,
    pub pod: Name,
}

/// Returns only if the agent cannot go on. Ending it at any instant is safe.
pub async fn run(host: Host, identity: Identity, json: &str) -> anyhow::Result<()> {
    let started_at = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let _only_agent = files::lock(Path::new(RUN_DIR))?;
    let start = settings::at_start(json);
    let settings = start.settings.clone();
    serve::connections::raise_descriptor_limit().context("raising the limit of open files")?;
    let api = Api::start(ApiOptions {
        hint_host: settings.k8s_service_host.clone(),
        hint_port: settings.k8s_service_port,
        service_account_dir: host.service_account_dir(),
        state_dir: STATE_DIR.into(),
    })?;

    let (events, inbox) = mpsc::channel(EVENT_BACKLOG);
    // Where maps are left from an earlier run, a list that lags would take Services out of them.
    let freshness = if Path::new(PIN_ROOT).exists() { Freshness::Current } else { Freshness::Cached };
    event::relay_updates(api.watch(freshness), &events);
    event::relay_state(api.state(), &events, Event::Api);
    let live = settings::follow(&api, &identity.pod.namespace, json, start);
    event::relay_state(live.clone(), &events, |current| Event::Settings(Box::new(current)));
    let leader = api.assign_addresses(&identity.pod.namespace, &identity.node.name, live.clone());
    event::relay_state(leader, &events, |problems| Event::PoolProblems(problems.into_values().collect()));
    event::relay_state(vip::follow(live), &events, Event::Vips);
    event::relay_host_changes(&events).context("listening for changes to the host's network")?;
    event::keep_time(&events);

    let (news, figures, health_checks) = <(watch::Sender<_>, watch::Sender<_>, watch::Sender<_>)>::default();
    tokio::spawn(publish::run(api.clone(), identity.clone(), news.subscribe()));
    serve::health::start(settings.health_port, news.subscribe(), figures.subscribe())?;
    serve::socket::start(events.clone(), news.subscribe())?;
    serve::node_ports::start(health_checks.subscribe(), events.clone());
    // Last, so that flows go without if they were given the port of the health checks.
    let flows = observer::start(&identity.node.name, &settings.hubble, api)?;
    let outlets = Outlets { news, figures, health_checks, flows };

    let reconcile = move || Reconciler::new(identity.node, settings, started_at, outlets)?.run(inbox);
    tokio::task::spawn_blocking(reconcile).await.map_err(|error| anyhow!("the reconciler failed: {error}"))?
}
