//! What the watches have said so far.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;

use crate::ipcache::IpCache;
use crate::nodes::Nodes;
use crate::objects::{Change, EndpointSlice, KubeletStatus, Name, Node, Update};
use crate::policy::{Kind, Policies, Resource};
use crate::services::{ServiceTable, is_kubernetes_service};
use crate::settings::Settings;
use crate::versioned::{Table, Version, Versioned};

const SETTINGS: &str = "settings";
const NODES: &str = "Nodes";
const SERVICE_CIDRS: &str = "ServiceCIDRs";
const SERVICES: &str = "Services";
const SLICES: &str = "EndpointSlices";
const PODS: &str = "Pods";
const NAMESPACES: &str = "Namespaces";

pub struct Cluster {
    pub me: Name,
    pub nodes: Nodes,
    pub ipcache: IpCache,
    pub policies: Policies,
    pub services: ServiceTable,
    /// All that this run has seen. A server that stops leaves its EndpointSlice, and must be able to return.
    pub(super) api_servers: Versioned<BTreeSet<SocketAddr>>,
    service_cidrs: Table<Name, Vec<IpNet>>,
    controller_managers: Table<Name, Vec<IpNet>>,
    kubeadm_config: Table<Name, Vec<IpNet>>,
    /// The kinds whose first list has not come yet.
    unlisted: Vec<&'static str>,
    lists: Version,
    workloads: Version,
    backends: Version,
}

impl Cluster {
    pub(super) fn new(me: Name, settings: &Settings) -> Self {
        Self {
            services: ServiceTable::new(me.clone(), settings),
            me,
            nodes: Nodes::default(),
            ipcache: IpCache::default(),
            policies: Policies::default(),
            service_cidrs: Table::default(),
            controller_managers: Table::default(),
            kubeadm_config: Table::default(),
            unlisted: [SETTINGS, NODES, SERVICE_CIDRS, SERVICES, SLICES, PODS, NAMESPACES]
                .into_iter()
                .chain(Kind::ENFORCED.map(plural))
                .chain([Resource::CIDR_GROUPS.plural])
                .collect(),
            lists: Version::default(),
            workloads: Version::default(),
            backends: Version::default(),
            api_servers: Versioned::default(),
        }
    }

    /// This node's own.
    pub fn node(&self) -> Option<&Node> {
        self.nodes.get(&self.me).map(|node| &**node)
    }

    /// The first kind that has not been listed.
    pub fn unlisted(&self) -> Option<&'static str> {
        self.unlisted.first().copied()
    }

    /// Likewise, of the kinds that this node's pod CIDRs are checked against.
    pub(super) fn unlisted_for_pod_cidrs(&self) -> Option<&'static str> {
        self.unlisted().filter(|kind| [SETTINGS, NODES, SERVICE_CIDRS, SERVICES].contains(kind))
    }

    /// Rises with every full list.
    pub fn lists_version(&self) -> Version {
        self.lists
    }

    /// Covers Pods, Namespaces and policies.
    pub(super) fn workloads_version(&self) -> Version {
        self.workloads
    }

    /// Covers Services and their slices.
    pub(super) fn services_version(&self) -> Version {
        self.backends
    }

    pub(super) fn ranges_version(&self) -> Version {
        self.service_cidrs.version() + self.controller_managers.version() + self.kubeadm_config.version()
    }

    /// The ServiceCIDRs and the setting.
    pub(super) fn service_ranges(&self, settings: &Settings) -> Vec<IpNet> {
        self.service_cidrs.values().flatten().chain(&settings.service_cidr).copied().collect()
    }

    /// The cluster CIDRs that the control plane's configuration names, sorted. Some may be out of use.
    pub(super) fn cluster_cidrs(&self) -> Vec<IpNet> {
        let configured = self.controller_managers.values().chain(self.kubeadm_config.values()).flatten();
        BTreeSet::from_iter(configured.copied().chain(self.nodes.cluster_cidrs())).into_iter().collect()
    }

    pub(super) fn settings_are_listed(&mut self) {
        if self.unlisted.contains(&SETTINGS) {
            self.mark_listed(SETTINGS);
        }
    }

    pub(super) fn apply(&mut self, update: Update) {
        match update {
            Update::Pods(_) | Update::Namespaces(_) | Update::Policies(..) | Update::CidrGroups(_) => {
                self.workloads.bump()
            }
            Update::Services(_) | Update::Slices(_) => self.backends.bump(),
            _ => {}
        }
        match update {
            Update::Nodes(change) => self.noting(NODES, &change).apply_nodes(change),
            Update::Pods(change) => self.noting(PODS, &change).ipcache.apply_pod(change),
            Update::Namespaces(change) => self.noting(NAMESPACES, &change).ipcache.apply_namespace(change),
            Update::Policies(kind, change) if Kind::FOREIGN.contains(&kind) => {
                self.policies.apply(kind, change)
            }
            Update::Policies(kind, change) => self.noting(plural(kind), &change).policies.apply(kind, change),
            Update::CidrGroups(change) => {
                self.noting(Resource::CIDR_GROUPS.plural, &change).policies.apply_cidr_group(change)
            }
            Update::Services(change) => self.noting(SERVICES, &change).services.apply_service(change),
            Update::Slices(change) => self.noting(SLICES, &change).apply_slices(change),
            Update::ServiceRanges(change) => {
                store(&mut self.noting(SERVICE_CIDRS, &change).service_cidrs, change)
            }
            // Hints that a cluster may lack, so start-up does not wait for their lists.
            Update::ControllerManagers(change) => store(&mut self.controller_managers, change),
            Update::KubeadmConfig(change) => store(&mut self.kubeadm_config, change),
        }
    }

    pub fn nodes_are_listed(&self) -> bool {
        !self.unlisted.contains(&NODES)
    }

    fn apply_nodes(&mut self, change: Change<Node>) {
        self.services.apply_node(change.clone());
        for (name, node) in change.into_edits(self.nodes.names()) {
            // Other nodes' conditions come and go, and are no reason to plan again.
            let without_conditions =
                |node| Node { kubelet: KubeletStatus::Silent, network_unavailable: None, ..node };
            let node = if name == self.me { node } else { node.map(without_conditions) };
            self.nodes.set(name, node);
        }
    }

    fn apply_slices(&mut self, change: Change<EndpointSlice>) {
        let of_api = change.objects().filter(|slice| is_kubernetes_service(&slice.service));
        let servers: BTreeSet<_> = of_api.flat_map(EndpointSlice::sockets).collect();
        self.api_servers.set(&*self.api_servers | &servers);
        self.services.apply_slice(change);
    }

    fn noting<T>(&mut self, kind: &str, change: &Change<T>) -> &mut Self {
        if matches!(change, Change::Listed(_)) {
            self.mark_listed(kind);
        }
        self
    }

    fn mark_listed(&mut self, kind: &str) {
        self.unlisted.retain(|other| *other != kind);
        self.lists.bump();
    }
}

fn plural(kind: Kind) -> &'static str {
    kind.resource().plural
}

fn store<T: PartialEq>(table: &mut Table<Name, T>, change: Change<T>) {
    change.into_edits(table.keys()).into_iter().for_each(|(name, object)| table.set(name, object));
}
