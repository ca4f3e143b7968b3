//! What the watches have said so far.

use std::collections::{BTreeMap, BTreeSet};

use bootlace_model::ipcache::IpCache;
use bootlace_model::objects::{Change, KubeletStatus, Name, Node, Update};
use bootlace_model::policy::Policies;
use bootlace_model::services::ServiceTable;
use bootlace_model::settings::Settings;
use ipnet::IpNet;

const SETTINGS: &str = "settings";
const NODES: &str = "Nodes";
const SERVICES: &str = "Services";
const RANGES: &str = "ServiceCIDRs";
const SLICES: &str = "EndpointSlices";
const PODS: &str = "Pods";
const NAMESPACES: &str = "Namespaces";
const POLICIES: &str = "NetworkPolicies";

pub struct Cluster {
    pub me: Name,
    pub nodes: BTreeMap<Name, Node>,
    pub ipcache: IpCache,
    pub policies: Policies,
    pub services: ServiceTable,
    service_ranges: BTreeMap<Name, Vec<IpNet>>,
    controller_managers: BTreeMap<Name, Vec<IpNet>>,
    kubeadm_config: BTreeMap<Name, Vec<IpNet>>,
    /// The kinds whose first list has not come yet.
    unlisted: Vec<&'static str>,
    /// Whether a list has come since this was last taken.
    pub took_a_list: bool,
}

impl Cluster {
    pub fn new(me: Name, settings: &Settings) -> Self {
        Self {
            services: ServiceTable::new(me.clone(), settings),
            me,
            nodes: BTreeMap::new(),
            ipcache: IpCache::default(),
            policies: Policies::default(),
            service_ranges: BTreeMap::new(),
            controller_managers: BTreeMap::new(),
            kubeadm_config: BTreeMap::new(),
            unlisted: vec![SETTINGS, NODES, RANGES, SERVICES, SLICES, PODS, NAMESPACES, POLICIES],
            took_a_list: false,
        }
    }

    pub fn note_settings(&mut self, is_listed: bool) {
        self.unlisted.retain(|kind| !(is_listed && *kind == SETTINGS));
    }

    pub fn node(&self) -> Option<&Node> {
        self.nodes.get(&self.me)
    }

    /// The first kind that has not been listed.
    pub fn missing(&self) -> Option<&'static str> {
        self.unlisted.first().copied()
    }

    /// Likewise, of the kinds by which a pod block is judged.
    pub fn missing_for_blocks(&self) -> Option<&'static str> {
        self.missing().filter(|kind| [SETTINGS, NODES, RANGES, SERVICES].contains(kind))
    }

    /// The ServiceCIDRs, else the setting, else any ClusterIP that lies in one of this node's blocks.
    pub fn service_ranges(&self, settings: &Settings) -> Vec<IpNet> {
        let known: Vec<_> =
            self.service_ranges.values().flatten().chain(&settings.service_cidr).copied().collect();
        if !known.is_empty() {
            return known;
        }
        let pod_cidrs = self.node().map_or(&[][..], |node| &node.pod_cidrs);
        let inside =
            self.services.cluster_ips().filter(|ip| pod_cidrs.iter().any(|block| block.contains(ip)));
        inside.min().map(IpNet::from).into_iter().collect()
    }

    /// The cluster CIDRs that the control plane's configuration names, sorted. Some may be out of use.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        let of_servers = self.nodes.values().map(|node| &node.cluster_cidrs);
        let sources = self.controller_managers.values().chain(self.kubeadm_config.values()).chain(of_servers);
        BTreeSet::from_iter(sources.flatten().copied()).into_iter().collect()
    }

    /// Returns whether the node's network may have to change.
    pub fn apply(&mut self, update: Update) -> bool {
        let unlisted = self.unlisted.len();
        let changed = match update {
            Update::Nodes(change) => {
                self.note(NODES, &change);
                self.apply_nodes(change)
            }
            Update::ServiceRanges(change) => {
                self.note(RANGES, &change);
                store(change, &mut self.service_ranges, |_, ranges| ranges)
            }
            // Hints that a cluster may lack, so start-up does not wait for their lists.
            Update::ControllerManagers(change) => {
                store(change, &mut self.controller_managers, |_, ranges| ranges)
            }
            Update::KubeadmConfig(change) => store(change, &mut self.kubeadm_config, |_, ranges| ranges),
            Update::Pods(change) => {
                self.note(PODS, &change);
                self.ipcache.apply_pod(change);
                false
            }
            Update::Namespaces(change) => {
                self.note(NAMESPACES, &change);
                self.ipcache.apply_namespace(change);
                false
            }
            Update::Policies(change) => {
                self.note(POLICIES, &change);
                self.policies.apply(change);
                false
            }
            Update::Services(change) => {
                self.note(SERVICES, &change);
                self.services.apply_service(change);
                false
            }
            Update::Slices(change) => {
                self.note(SLICES, &change);
                self.services.apply_slice(change);
                false
            }
        };
        changed || self.unlisted.len() != unlisted
    }

    fn apply_nodes(&mut self, change: Change<Node>) -> bool {
        // Other nodes' conditions come and go, and are no reason to plan again.
        let slim = |name: &Name, node| match *name == self.me {
            true => node,
            false => Node { kubelet: KubeletStatus::Silent, network_unavailable: None, ..node },
        };
        self.services.apply_node(change.clone());
        store(change, &mut self.nodes, slim)
    }

    fn note<T>(&mut self, kind: &str, change: &Change<T>) {
        if matches!(change, Change::Listed(_)) {
            self.unlisted.retain(|other| *other != kind);
            self.took_a_list = true;
        }
    }
}

/// Returns whether anything differs afterwards.
fn store<T: PartialEq>(change: Change<T>, all: &mut BTreeMap<Name, T>, slim: impl Fn(&Name, T) -> T) -> bool {
    let mut changed = false;
    for (name, object) in change.into_edits(all.keys()) {
        let object = object.map(|object| slim(&name, object));
        changed |= all.get(&name) != object.as_ref();
        match object {
            Some(object) => all.insert(name, object),
            None => all.remove(&name),
        };
    }
    changed
}
