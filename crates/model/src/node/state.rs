//! The node's inputs and plans, and the order in which the plans run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::checkpoint::Checkpoint;
use super::cluster::Cluster;
use super::conditions::Conditions;
use super::event::{Action, Event};
use super::local::{self, LocalPlan};
use super::policy::{PolicyPlan, Surroundings};
use super::runtime::RuntimeCheck;
use super::services::{ServicePlan, subject_of};
use crate::announce;
use crate::endpoints::{Endpoint, Endpoints};
use crate::firewall::Firewall;
use crate::host::{DEVICE_PREFIX, Device, Host, Route};
use crate::key::PublicKey;
use crate::net::Family;
use crate::network::{Facts, LocalNode, Plan, Tunnels};
use crate::objects::{Change, Name, Update};
use crate::pod_ipam::Freed;
use crate::policy::{Compiler, Tables};
use crate::probes::Monitor;
use crate::report::{ApiState, Encryption, Problem, SessionReport, Stage, Subject, VipReport};
use crate::services::Owner;
use crate::settings::{Current, Settings};
use crate::versioned::{Changes, Seen, Version, Versioned};

/// Every `now` is on the boot-time clock.
pub struct NodeState {
    pub settings: Versioned<Settings>,
    pub cluster: Cluster,
    /// Its owner applies the kernel's notifications to it.
    pub host: Host,
    pub endpoints: Endpoints,
    pub(super) api: Option<ApiState>,
    api_server: Versioned<Option<IpAddr>>,
    api_addresses: Versioned<BTreeSet<SocketAddr>>,
    /// Without its Nodes, and until everything is listed.
    restored: Versioned<Option<Checkpoint>>,

    pub(super) local: LocalPlan,
    pub network: Plan,
    pub services: ServicePlan,
    pub(super) policy: PolicyPlan,
    pub monitor: Monitor,
    pub announce: announce::Plan,
    pub(super) runtime: RuntimeCheck,

    pub(super) controllers: BTreeMap<&'static str, (Stage, Conditions)>,
    pub(super) findings: BTreeMap<&'static str, Vec<Problem>>,
    pub(super) input_firewalls: Vec<Firewall>,
    /// Each with its device.
    pub announced: Versioned<BTreeSet<(IpAddr, u32)>>,
    pub(super) bgp_sessions: Vec<SessionReport>,
    pub vips: Versioned<Vec<VipReport>>,
    pub(super) wireguard: Option<(Encryption, PublicKey)>,

    seen: SeenInputs,
    freed: Vec<IpAddr>,
    changed_owners: HashSet<IpAddr>,
    pods_were_listed: bool,
    is_stopping: bool,
}

#[derive(Default)]
struct SeenInputs {
    devices: Seen,
    nodes: Seen,
    proven: Seen,
    /// Everything else that the network's plan reads.
    surroundings: Seen,
    candidacies: Seen,
    advertisement: Seen,
}

impl NodeState {
    /// `freed` is what an earlier run has freed.
    pub fn new(me: Name, settings: Current, host: Host, freed: Freed) -> Self {
        let mut node = Self {
            cluster: Cluster::new(me, &settings.settings),
            policy: PolicyPlan::new(settings.settings.bpf.policy),
            settings: Versioned::default(),
            host,
            endpoints: Endpoints { freed: Versioned::new(freed), ..Endpoints::default() },
            api: None,
            api_server: Versioned::default(),
            api_addresses: Versioned::default(),
            restored: Versioned::default(),
            local: LocalPlan::default(),
            network: Plan::default(),
            services: ServicePlan::default(),
            monitor: Monitor::default(),
            runtime: RuntimeCheck::default(),
            controllers: BTreeMap::new(),
            findings: BTreeMap::new(),
            input_firewalls: Vec::new(),
            announce: announce::Plan::default(),
            announced: Versioned::default(),
            bgp_sessions: Vec::new(),
            vips: Versioned::default(),
            wireguard: None,
            seen: SeenInputs::default(),
            freed: Vec::new(),
            changed_owners: HashSet::new(),
            pods_were_listed: false,
            is_stopping: false,
        };
        node.set_settings(settings);
        node
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Cluster(update) => {
                if let Update::Pods(change) = &*update {
                    self.pods_were_listed |= matches!(change, Change::Listed(_));
                    self.runtime.observe(&self.cluster.me, change, now);
                }
                self.cluster.apply(*update);
            }
            Event::Api(state) => {
                self.cluster.services.reserve_api_servers(state.addresses.iter().copied());
                self.api_server.set(state.server);
                self.api_addresses.set(state.addresses.clone());
                self.api = Some(state);
            }
            Event::Settings(current) => self.set_settings(*current),
            Event::Restored(checkpoint) => self.restore(*checkpoint),
            Event::Stopping => self.is_stopping = true,
            Event::RuntimeCalled => self.runtime.record_add(now),
            Event::EndpointAdded(endpoint) => {
                let Endpoint { pod, link, host_ports, .. } = &*endpoint;
                self.cluster.services.set_host_ports(pod, &link.device, &link.addresses, host_ports);
                self.endpoints.insert(*endpoint);
            }
            Event::SandboxFailed(pod, words) => self.runtime.record_failure(pod, words),
            Event::Probed(outcomes) => {
                outcomes.iter().for_each(|(request, outcome)| self.monitor.record(request, *outcome))
            }
            Event::BusyPeers(busy) => self.monitor.set_busy(busy),
            Event::Announced(addresses) => self.announced.set(addresses),
            Event::BgpSessions(sessions) => self.bgp_sessions = sessions,
            Event::Vips(vips) => {
                self.cluster.services.reserve_vips(vips.iter().map(|vip| vip.address));
                self.vips.set(vips);
            }
            Event::InputFirewalls(firewalls) => self.input_firewalls = firewalls,
            Event::WireGuard(working) => self.wireguard = working,
            Event::Reconciled(name, stage, conditions) => {
                _ = self.controllers.insert(name, (stage, conditions))
            }
            Event::Problems(name, problems) => _ = self.findings.insert(name, problems),
        }
    }

    /// Reruns the plans whose inputs have changed. With none changed it costs next to nothing.
    pub fn plan(&mut self, now: Duration) {
        self.release_lost_endpoints(now);
        // Until everything is listed, what seems deleted may just not have arrived.
        if self.cluster.unlisted().is_none() {
            self.restored.set(None);
            let Self { settings, host, endpoints, api_addresses, .. } = self;
            let surroundings = Surroundings { settings, host, endpoints, api_addresses };
            self.changed_owners.extend(self.policy.update(&mut self.cluster, &surroundings));
            self.services.update(&mut self.cluster.services, &self.settings, &self.host, &self.endpoints);
        }
        self.local.update(&local::Inputs {
            settings: &self.settings,
            cluster: &self.cluster,
            host: &self.host,
            endpoints: &self.endpoints,
            api_server: &self.api_server,
            restored: self.restored.as_ref(),
        });
        if self.local.verdict.is_some() {
            // The monitor may find that an earlier run has proven a new peer's native path.
            self.plan_network(now);
            self.plan_network(now);
            self.plan_announcements();
        }
    }

    /// Returns what is due. It follows [`Self::plan`] and the controllers, and may give both more to do.
    pub fn advance(&mut self, now: Duration) -> Vec<Action> {
        self.runtime.set_configured(self.is_done(Stage::CniConfig), now);
        let mut actions = Vec::from_iter(self.runtime.advance(now));
        if !self.freed.is_empty() && self.is_done(Stage::Kernel) {
            actions.push(Action::FlushConntrack(std::mem::take(&mut self.freed)));
        }
        if !self.is_done(Stage::Datapath) {
            return actions;
        }
        if self.is_done(Stage::Sync) && (self.pods_were_listed || !self.changed_owners.is_empty()) {
            let (changed, gap) =
                (std::mem::take(&mut self.changed_owners), std::mem::take(&mut self.pods_were_listed));
            actions.push(Action::UpdateAddressOwners { changed, gap });
        }

        actions.extend(self.announcing_actions());
        let requests = self.monitor.advance(now);
        actions.extend((!requests.is_empty()).then_some(Action::Probe(requests)));
        actions
    }

    /// When [`Self::advance`] next has something to do, unless an event comes first.
    pub fn next_deadline(&self) -> Option<Duration> {
        let of_peers = self.monitor.next_deadline().filter(|_| self.is_done(Stage::Datapath));
        of_peers.into_iter().chain(self.runtime.next_deadline()).min()
    }

    pub fn local(&self) -> &Versioned<LocalNode> {
        &self.local.node
    }

    pub fn compiled_policy(&self) -> &Compiler {
        &self.policy.compiler
    }

    pub fn policy_tables(&self) -> &Tables {
        &self.policy.compiler.tables
    }

    pub fn subject_of(&self, owner: &Owner) -> Subject {
        subject_of(owner, &self.cluster.services, &self.endpoints)
    }

    pub fn api(&self) -> Option<&ApiState> {
        self.api.as_ref()
    }

    /// The tunnel devices that exist and are in use.
    pub fn tunnels(&self) -> Tunnels {
        let Tunnels { vxlan, wireguard, dead_end } = Tunnels::of(&self.host);
        Tunnels {
            dead_end,
            vxlan: vxlan.filter(|_| self.settings.uses_vxlan()),
            wireguard: wireguard.filter(|_| *self.network.uses_wireguard),
        }
    }

    pub fn tunnels_version(&self) -> Version {
        self.settings.version() + self.network.uses_wireguard.version() + self.host.shared_devices_version()
    }

    /// Whether the pod network needs this device: one of Bootlace's, or one that leads to peers or the outside.
    pub fn relies_on(&self, device: &Device) -> bool {
        device.name.starts_with(DEVICE_PREFIX)
            || device.addresses.iter().any(|address| self.local.node.underlay.contains(&address.net.addr()))
            || self.host.has_default_route(device)
    }

    /// Of its underlay address, if the probes of any peer are lost.
    pub fn family_of_a_blocked_peer(&self) -> Option<Family> {
        let reports = self.monitor.reports(&self.network, &self.settings, &[]);
        reports.iter().find(|peer| peer.problem.is_some()).map(|peer| Family::of(peer.underlay))
    }

    /// The route that Bootlace should have to exactly `destination`.
    pub fn route_to(&self, destination: IpNet, tunnels: Tunnels) -> Option<Route> {
        let (address, gateway_ip) = (destination.addr(), self.local.node.gateway_ip(destination.addr()));
        match self.endpoints.at(address).filter(|_| destination == address.into()) {
            Some(endpoint) => Some(endpoint.link.route(address, gateway_ip)),
            None => self.network.routes.get(&destination)?.resolve(
                destination,
                gateway_ip,
                tunnels,
                *self.network.pod_mtu,
            ),
        }
    }

    /// Whether the plans rest on a checkpoint. That may lack the newest Nodes, so what is not planned must stay.
    pub fn is_restored(&self) -> bool {
        self.restored.is_some()
    }

    pub fn restored_version(&self) -> Version {
        self.restored.version()
    }

    pub fn checkpoint_version(&self) -> Version {
        self.cluster.nodes.version()
            + self.local.node.version()
            + self.services.balanced.version()
            + self.services.uses_dsr.version()
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let LocalNode { cluster_cidrs, service_ranges, api_server, .. } = self.local.node.clone();
        Checkpoint {
            nodes: self.cluster.nodes.iter().map(|(name, node)| (name.clone(), node.clone())).collect(),
            balanced: self.services.balanced.clone().into_iter().collect(),
            uses_dsr: *self.services.uses_dsr,
            cluster_cidrs,
            service_ranges,
            api_server,
        }
    }

    fn restore(&mut self, mut checkpoint: Checkpoint) {
        if self.cluster.unlisted().is_none() {
            return;
        }
        for (name, node) in
            checkpoint.nodes.drain(..).filter(|_| !self.cluster.nodes_are_listed()).collect::<Vec<_>>()
        {
            self.cluster.nodes.set(name, Some(Arc::unwrap_or_clone(node)));
        }
        self.services.balanced.replace(checkpoint.balanced.drain(..).collect());
        self.services.uses_dsr.set(checkpoint.uses_dsr);
        self.restored.set(Some(checkpoint));
    }

    fn set_settings(&mut self, Current { settings, problems, is_listed }: Current) {
        self.settings.set(settings);
        self.findings.insert("settings", problems);
        if is_listed {
            self.cluster.settings_are_listed();
        }
    }

    /// A veth goes with a DEL, and also with a pod whose DEL never comes, or came while the agent was down.
    fn release_lost_endpoints(&mut self, now: Duration) {
        if !self.seen.devices.update(self.host.devices.version() + self.endpoints.version()) {
            return;
        }
        let links = self.endpoints.all.values().map(|endpoint| &endpoint.link);
        let lost: Vec<_> =
            links.filter(|link| link.device_on(&self.host).is_none()).map(|link| link.index).collect();
        for Endpoint { pod, link, .. } in
            lost.into_iter().filter_map(|index| self.endpoints.remove(index, now.as_secs()))
        {
            // A repeated ADD makes a veth of the same name.
            if self.host.device(&link.device).is_none() {
                self.cluster.services.set_host_ports(&pod, &link.device, &[], &[]);
            }
            self.freed.extend(link.addresses);
        }
    }

    fn plan_network(&mut self, now: Duration) {
        let (nodes, proven) = (&self.cluster.nodes, self.monitor.proven());
        let surroundings = self.settings.version() + self.local.node.version() + self.host.underlay_version();
        let changed = (nodes.changes(&mut self.seen.nodes).union(proven.changes(&mut self.seen.proven)))
            .or_all_if(self.seen.surroundings.update(surroundings));
        let facts = Facts {
            settings: &self.settings,
            me: &self.cluster.me,
            local: &self.local.node,
            nodes,
            host: &self.host,
        };
        if !changed.is_empty() {
            self.network.update(&facts, changed, |peer| proven.get(peer).copied());
        }
        self.monitor.follow(&facts, &self.network, now);
    }

    fn announcing_actions(&mut self) -> impl Iterator<Item = Action> + use<> {
        let announce::Plan { candidacies, routes, routers, .. } = &self.announce;
        let changes = candidacies.changes(&mut self.seen.candidacies);
        let elect = (!changes.is_empty()).then(|| {
            let is_all = changes == Changes::All;
            let addresses = changes.keys(|| candidacies.keys().copied()).into_iter();
            Action::Elect {
                candidacies: addresses.map(|it| (it, candidacies.get(&it).cloned())).collect(),
                is_all,
            }
        });
        let of_node = self.settings.version() + self.local.node.version() + self.vips.version();
        let has_news = self.seen.advertisement.update(routes.version() + routers.version() + of_node);
        elect.into_iter().chain(has_news.then_some(Action::Advertise))
    }

    fn plan_announcements(&mut self) {
        let lacks_api = self.api.as_ref().is_none_or(|api| api.path.is_err());
        self.monitor.suspect_staleness(lacks_api && !self.services.balanced.is_empty());
        let (is_stale, is_isolated) = (self.monitor.is_stale(), self.monitor.is_isolated());
        self.announce.update(announce::Inputs {
            settings: &self.settings,
            me: &self.cluster.me,
            local: &self.local.node,
            nodes: &self.cluster.nodes,
            host: &self.host,
            balanced: &self.services.balanced,
            condition: announce::Condition {
                lacks_api,
                is_stale,
                is_isolated,
                is_stopping: self.is_stopping,
            },
        });
    }
}
