//! Which nodes can serve each LoadBalancer address. Several Services may share one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::backends::{Topology, serving_nodes};
use crate::objects::{EndpointSlice, Name, Service, TrafficPolicy};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balanced {
    /// Under `externalTrafficPolicy: Local`, the nodes with a backend. `None` stands for all.
    pub nodes: Option<BTreeSet<Box<str>>>,
    /// Whether this node reaches a backend without the help of another.
    pub has_own_backend: bool,
}

impl Balanced {
    pub(super) fn of(service: &Service, slices: &[&EndpointSlice], topology: &Topology) -> Self {
        let mut serving =
            slices.iter().flat_map(|slice| &slice.endpoints).filter(|it| it.ready || it.serving);
        Self {
            nodes: (service.external_policy == TrafficPolicy::Local).then(|| serving_nodes(slices)),
            has_own_backend: serving.any(|endpoint| endpoint.node.is_none() || topology.hosts(endpoint)),
        }
    }

    pub fn includes(&self, node: &str) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.contains(node))
    }

    /// A Service that no node can serve must not take the address from the other.
    fn shared_with(self, other: Self) -> Self {
        let nodes = match (self.nodes, other.nodes) {
            (Some(none), nodes) | (nodes, Some(none)) if none.is_empty() => nodes,
            (Some(first), Some(second)) => Some(&first & &second),
            (first, second) => first.or(second),
        };
        Self { nodes, has_own_backend: self.has_own_backend || other.has_own_backend }
    }
}

#[derive(Default)]
pub(super) struct BalancedIndex {
    by_address: BTreeMap<IpAddr, BTreeMap<Name, Balanced>>,
    by_service: HashMap<Name, Vec<IpAddr>>,
    pub changed: BTreeSet<IpAddr>,
}

impl BalancedIndex {
    pub fn remove(&mut self, name: &Name) {
        for address in self.by_service.remove(name).into_iter().flatten() {
            let mut services = self.by_address.remove(&address).unwrap_or_default();
            services.remove(name);
            self.by_address.extend((!services.is_empty()).then_some((address, services)));
            self.changed.insert(address);
        }
    }

    pub fn insert(&mut self, name: &Name, addresses: &[IpAddr], balanced: &Balanced) {
        for address in addresses {
            self.by_address.entry(*address).or_default().insert(name.clone(), balanced.clone());
        }
        self.by_service.insert(name.clone(), addresses.into());
        self.changed.extend(addresses);
    }

    pub fn get(&self, address: IpAddr) -> Option<Balanced> {
        self.by_address.get(&address)?.values().cloned().reduce(Balanced::shared_with)
    }
}
