//! The loop that makes the node what the cluster says it should be.
//!
//! Events only change the state and mark what is stale. After each batch of them, the stale parts are
//! brought up to date in the order of the start-up stages, and the outcome is made known.

mod cluster;
mod encryption;
mod flows;
mod holders;
mod kernel;
mod network;
mod news;
mod peers;
mod pods;
mod policy;
mod services;

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;
use std::thread;
use std::time::Duration;

use bootlace_datapath::bpf::Usage;
use bootlace_datapath::uptime;
use bootlace_model::objects::{Change, Name, Update};
use bootlace_model::report::ApiState;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use tokio::sync::{mpsc, watch};

use crate::event::Event;
use crate::leases::Leases;
use crate::observer::Observer;
use crate::publish::News;
use crate::serve::metrics::{Figures, Programming};
use crate::serve::node_ports::HealthChecks;
use crate::{RUN_DIR, firewalls, heap, install};
use cluster::Cluster;
use encryption::Encryption;
use flows::FlowState;
use holders::Holders;
use kernel::Kernel;
use network::NetworkState;
pub use news::offer;
use peers::Peers;
use policy::PolicyState;
use services::ServiceState;

/// How many events may pass before the datapath is brought up to date.
const BATCH: usize = 256;

/// Where the reconciler makes things known.
pub struct Outlets {
    pub news: watch::Sender<News>,
    pub figures: watch::Sender<Figures>,
    pub health_checks: watch::Sender<HealthChecks>,
    pub flows: Observer,
}

pub struct Reconciler {
    settings: Settings,
    started_at: u64,
    outlets: Outlets,

    api: Option<ApiState>,
    cluster: Cluster,
    leases: Leases,
    /// Addresses whose connections are still in the table.
    just_freed: HashSet<IpAddr>,
    holders: Holders,
    kernel: Result<Kernel, Problem>,
    network: NetworkState,
    encryption: Encryption,
    services: ServiceState,
    policy: PolicyState,
    peers: Peers,
    flows: FlowState,

    /// Whether this release's plugin has replaced any earlier one.
    plugin_is_current: bool,
    /// `None` until the datapath works.
    installed: Option<Result<(), Problem>>,
    findings: Findings,
    announced: news::Announced,
    /// Looks at what the kernel announces no change of: sysctls, nftables, files.
    glance: Every,
    audit: Every,
}

/// What is learnt on the side, and only reported.
#[derive(Default)]
struct Findings {
    settings: Vec<Problem>,
    pool: Vec<Problem>,
    ports: Vec<Problem>,
    firewalls: Vec<Problem>,
    vip: crate::vip::Findings,
    maps: Vec<Usage>,
    flows_are_crowded: bool,
    programming: Programming,
}

struct Every {
    period: Duration,
    next: Duration,
}

impl Every {
    fn new(period: Duration) -> Self {
        Self { period, next: Duration::ZERO }
    }

    fn is_due(&mut self, now: Duration) -> bool {
        let due = now >= self.next;
        if due {
            self.next = now + self.period;
        }
        due
    }
}

impl Reconciler {
    pub fn new(me: Name, settings: Settings, started_at: u64, outlets: Outlets) -> anyhow::Result<Self> {
        // The fallback comes first, since traffic waits for it. Then one waits for the disk, one for the verifier.
        let encryption = Encryption::resume();
        let (plugin_is_current, kernel) = thread::scope(|scope| {
            let copy = scope.spawn(|| install::ensure_plugins(&settings.cni, true).is_ok());
            let kernel = Kernel::open(&settings);
            (copy.join().unwrap_or(false), kernel)
        });
        let leases = Leases::load(Path::new(RUN_DIR));
        let mut cluster = Cluster::new(me, &settings);
        for lease in leases.all() {
            cluster.services.set_host_ports(
                &lease.pod,
                &lease.link.device,
                &lease.link.addresses,
                &lease.host_ports,
            );
        }
        Ok(Self {
            encryption,
            kernel,
            policy: PolicyState::new(&settings),
            peers: Peers::open()?,
            settings,
            started_at,
            outlets,
            api: None,
            cluster,
            leases,
            just_freed: HashSet::new(),
            holders: Holders::default(),
            network: NetworkState::default(),
            services: ServiceState::default(),
            flows: FlowState::default(),
            plugin_is_current,
            installed: None,
            findings: Findings::default(),
            announced: news::Announced::default(),
            glance: Every::new(Duration::from_millis(700)),
            audit: Every::new(Duration::from_secs(10)),
        })
    }

    pub fn run(mut self, mut inbox: mpsc::Receiver<Event>) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        while inbox.blocking_recv_many(&mut batch, BATCH) > 0 {
            batch.drain(..).for_each(|event| self.take(event));
            self.converge();
            self.findings.programming.end(self.services.synced);
            self.make_known();
            if std::mem::take(&mut self.cluster.took_a_list) {
                heap::return_free_pages();
            }
        }
        Ok(())
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Cluster(update, arrived) => {
                self.findings.programming.begin(arrived);
                self.policy.stale |=
                    matches!(*update, Update::Pods(_) | Update::Namespaces(_) | Update::Policies(_));
                self.holders.missed_events |= matches!(*update, Update::Pods(Change::Listed(_)));
                self.network.stale |= self.cluster.apply(*update);
            }
            Event::Api(state) => {
                self.network.stale |= self.api.as_ref().is_none_or(|known| known.server != state.server);
                self.cluster.services.reserve_api_servers(state.addresses.iter().copied());
                self.api = Some(state);
            }
            Event::Settings(current) => {
                self.settings = current.settings;
                self.findings.settings = current.problems;
                self.cluster.services.set_settings(&self.settings);
                self.cluster.note_settings(current.is_listed);
                self.services.pools_changed();
                self.policy.rewrite();
                self.network.stale = true;
            }
            Event::PoolProblems(problems) => self.findings.pool = problems,
            Event::PortProblems(problems) => self.findings.ports = problems,
            Event::Vips(findings) => {
                self.cluster.services.reserve_vips(findings.vips.iter().map(|vip| vip.address));
                self.findings.vip = findings;
            }
            Event::HostChanged => self.network.stale = true,
            Event::Tick => self.tick(),
            Event::Call(call, reply) => drop(reply.send(self.serve(call))),
        }
    }

    fn tick(&mut self) {
        let now = uptime();
        self.pass_flows_on(now);
        if self.network.is_attached() {
            self.probe_peers(now);
        }
        if self.glance.is_due(now) {
            self.guard_the_host();
            self.forget_freed_addresses();
            self.note_holders();
            self.install();
        }
        if self.audit.is_due(now) {
            self.audit();
        }
    }

    /// Retries what failed, and repeats what should have needed no repeating.
    fn audit(&mut self) {
        self.network.stale = true;
        self.services.retry_all();
        self.policy.retry();
        let Ok(kernel) = &mut self.kernel else {
            self.kernel = Kernel::open(&self.settings);
            return;
        };
        self.findings.firewalls = firewalls::warnings(&mut kernel.nftables);
        self.findings.maps = kernel.maps.usage().unwrap_or_default();
        self.findings.maps.extend(kernel.policy_maps.usage(&self.policy.compiler.tables));
        self.findings.maps.extend(kernel.maps.collect_conntrack_garbage());
        self.findings.flows_are_crowded = kernel.maps.conntrack_is_crowded();
    }

    fn converge(&mut self) {
        if self.cluster.missing().is_none() {
            self.program_policy();
            self.program_services();
        }
        if std::mem::take(&mut self.network.stale) {
            self.reconcile_network();
            self.cluster.services.set_local_addresses(services::addresses_of(&self.network.host));
            self.flows.places = None;
            self.install();
        }
    }

    /// The config tells the kubelet that the node is ready, so it is written last, and taken back only
    /// when the block is refused.
    fn install(&mut self) {
        let cni = &self.settings.cni;
        let plugins = install::ensure_plugins(cni, !self.plugin_is_current);
        self.plugin_is_current |= plugins.is_ok();
        self.installed =
            self.network.is_attached().then(|| plugins.and_then(|()| install::ensure_config(cni)));
        if self.network.is_refused()
            && let Err(error) = crate::files::remove(&install::config_path(cni))
        {
            tracing::warn!("{error:#}");
        }
    }
}
