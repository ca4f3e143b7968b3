//! Starts the agent's threads and tasks, and connects them.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bootlace_cluster::{Api, ApiOptions, Freshness};
use bootlace_datapath::bpf::PIN_ROOT;
use bootlace_datapath::net::Network;
use bootlace_datapath::uptime;
use bootlace_model::host::Host;
use bootlace_model::node::{Event, NodeState};
use bootlace_model::settings::{Current, Settings};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::control::{self, Engine};
use crate::controllers::{self, CniConfig, Early, Kernel, RunDir, WireGuard};
use crate::host_namespace::HostNamespace;
use crate::notifications::Sources;
use crate::shared::Shared;
use crate::store::endpoints::EndpointStore;
use crate::store::{RUN_DIR, STATE_DIR};
use crate::workers::{self, Workers};
use crate::{Identity, observer, serve, settings};

/// systemd makes this file when it begins to shut down.
const SHUTTING_DOWN: &str = "/run/nologin";
const HAND_OVER_TIME: Duration = Duration::from_millis(1500);

/// Returns on SIGTERM, or if the agent cannot go on. Ending it at any instant is safe.
pub async fn run(namespace: HostNamespace, identity: Identity, json: &str) -> anyhow::Result<()> {
    let (new_listeners, listeners) = mpsc::unbounded_channel();
    let run_dir = RunDir::lock(new_listeners)?;
    let current = settings::at_start(json);
    let settings = current.settings.clone();
    serve::connections::raise_descriptor_limit().context("raising the limit of open files")?;

    // Before the host is read, so that no change falls between the two.
    let sources = Sources::subscribe()?;
    let mut network = Network::open()?;
    let (node, store) = restore_node(&identity, current.clone(), network.read_host()?.into());
    let (shared, inbox) = Shared::new(node);

    let api = Api::start(ApiOptions {
        hint_host: settings.k8s_service_host.clone(),
        hint_port: settings.k8s_service_port,
        service_account_dir: namespace.service_account_dir(),
        state_dir: STATE_DIR.into(),
    })?;
    follow_cluster(&api, &identity, json, current, &shared);
    tokio::spawn(workers::publish::run(api.clone(), identity.clone(), shared.status.subscribe()));
    tokio::spawn(serve::socket::run(listeners, shared.clone()));
    tokio::spawn(serve::node_ports::run(shared.clone()));
    tokio::spawn(serve::proxy_health::run(shared.clone()));
    serve::health::start(settings.health_port, shared.clone())?;
    // Last, so that flows go without if they were given the port of the health checks.
    let flows = observer::start(&identity.node.name, &settings.hubble, api.clone(), shared.figures.clone())?;
    shared.relay(flows.warnings, |warnings| Event::Problems("observer", warnings));
    let workers = Workers::new(&shared, api, flows.batches, namespace.bgp_secrets_dir());

    let stop = wait_for_stop(shared.clone());
    let control = move || {
        let (early, kernel) = open_kernel(&settings, &mut network);
        let mut engine = Engine::new(network, sources, controllers::of_files(run_dir, store), early, workers);
        engine.adopt(&mut shared.node.write(), kernel);
        // A runtime of its own, so that the loop's blocking calls hold up no task.
        Builder::new_current_thread().enable_all().build()?.block_on(control::run(engine, shared, inbox))
    };
    tokio::select! {
        ended = tokio::task::spawn_blocking(control) => ended.map_err(|error| anyhow!("the control loop failed: {error}"))?,
        stopped = stop => stopped,
    }
}

/// An agent that is only replaced hands nothing over, since the node goes on serving.
async fn wait_for_stop(shared: Arc<Shared>) -> anyhow::Result<()> {
    signal(SignalKind::terminate())?.recv().await;
    if Path::new(SHUTTING_DOWN).exists() {
        tracing::info!("the machine is shutting down, so its LoadBalancer addresses go to other nodes");
        tokio::join!(shared.tell(Event::Stopping), sleep(HAND_OVER_TIME));
    }
    Ok(())
}

/// With the pods that an earlier run has connected.
fn restore_node(identity: &Identity, current: Current, host: Host) -> (NodeState, EndpointStore) {
    let (store, endpoints) = EndpointStore::open(Path::new(RUN_DIR), Path::new(STATE_DIR), &host);
    let vips = workers::vip::at_start(current.settings.vip.address);
    let mut node = NodeState::new(identity.node.clone(), current, host, store.freed());
    let endpoints = endpoints.into_iter().map(|endpoint| Event::EndpointAdded(Box::new(endpoint)));
    endpoints.chain([vips]).for_each(|event| node.handle(event, uptime()));
    (node, store)
}

fn follow_cluster(
    api: &Api,
    Identity { node, pod }: &Identity,
    json: &str,
    current: Current,
    shared: &Arc<Shared>,
) {
    // Where maps are left from an earlier run, a list that lags would take Services out of them.
    let freshness = if Path::new(PIN_ROOT).exists() { Freshness::Current } else { Freshness::Cached };
    let (mut updates, relay) = (api.watch(freshness), shared.clone());
    tokio::spawn(async move {
        while let Some(update) = updates.recv().await
            && relay.tell(Event::Cluster(Box::new(update))).await
        {}
    });
    shared.relay(api.state(), Event::Api);

    let live = settings::follow(api, &pod.namespace, json, current);
    shared.relay(live.clone(), |current| Event::Settings(Box::new(current)));
    let leader = api.assign_addresses(&pod.namespace, &node.name, live.clone());
    shared.relay(leader, |problems| Event::Problems("leader", problems.into_values().collect()));
    tokio::spawn(workers::vip::run(live, shared.clone()));
}

/// The fallback comes first, since traffic waits for it. Then one thread waits for the disk, one for the verifier.
fn open_kernel(settings: &Settings, network: &mut Network) -> (Early, anyhow::Result<Kernel>) {
    let (wireguard, mut cni_config) = (WireGuard::resume(network), CniConfig::default());
    let kernel = thread::scope(|scope| {
        // Its controller tries again, and reports a failure.
        scope.spawn(|| cni_config.plugins.ensure(&settings.cni));
        Kernel::open(settings)
    });
    (Early { wireguard, cni_config }, kernel)
}
