//! Which endpoints receive new connections. The rules are kube-proxy's.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::net::Family;
use crate::objects::{Endpoint, EndpointSlice, ServicePort, TrafficPolicy};

/// This node's name and zone, for traffic policies and topology hints.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub node: Box<str>,
    pub zone: Option<Box<str>>,
}

impl Topology {
    pub(super) fn hosts(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_ref() == Some(&self.node)
    }

    fn is_hinted_node(&self, endpoint: &Endpoint) -> bool {
        endpoint.hinted_nodes.contains(&self.node)
    }

    fn is_hinted_zone(&self, endpoint: &Endpoint) -> bool {
        self.zone.as_ref().is_some_and(|zone| endpoint.hinted_zones.contains(zone))
    }
}

/// The nodes with a ready endpoint, or failing that, with one that still serves.
pub(super) fn serving_nodes(slices: &[&EndpointSlice]) -> BTreeSet<Box<str>> {
    let endpoints = || slices.iter().flat_map(|slice| &slice.endpoints);
    let any_ready = endpoints().any(|endpoint| endpoint.ready);
    let usable = endpoints().filter(|endpoint| if any_ready { endpoint.ready } else { endpoint.serving });
    usable.filter_map(|endpoint| endpoint.node.clone()).collect()
}

/// The endpoints behind one port of a Service, in one family.
pub(super) struct Candidates<'a>(Vec<(&'a Endpoint, u16)>);

impl<'a> Candidates<'a> {
    pub fn new(slices: &[&'a EndpointSlice], port: &ServicePort, family: Family) -> Self {
        let mut candidates = Vec::new();
        for slice in slices {
            let target =
                slice.ports.iter().find(|own| own.name == port.name && own.protocol == port.protocol);
            let Some(target) = target else { continue };
            let endpoints = slice.endpoints.iter().filter(|endpoint| family.has(endpoint.address));
            candidates.extend(endpoints.map(|endpoint| (endpoint, target.port)));
        }
        Self(candidates)
    }

    /// Sorted, and without the duplicates that slices hold while an endpoint moves between them.
    pub fn choose(&self, policy: TrafficPolicy, topology: &Topology) -> Vec<SocketAddr> {
        let allowed = |endpoint: &Endpoint| policy == TrafficPolicy::Cluster || topology.hosts(endpoint);
        let preferred = match policy {
            TrafficPolicy::Cluster => self.hinted(topology),
            TrafficPolicy::Local => Vec::new(),
        };
        if !preferred.is_empty() {
            return preferred;
        }
        let ready = self.select(|endpoint| allowed(endpoint) && endpoint.ready);
        if !ready.is_empty() {
            return ready;
        }
        self.select(|endpoint| allowed(endpoint) && endpoint.serving && endpoint.terminating)
    }

    /// Hints apply only if every ready endpoint has them. Otherwise the controller is still updating them.
    fn hinted(&self, topology: &Topology) -> Vec<SocketAddr> {
        let ready = || self.0.iter().map(|(endpoint, _)| endpoint).filter(|endpoint| endpoint.ready);
        let by_node = ready().all(|endpoint| !endpoint.hinted_nodes.is_empty())
            && ready().any(|endpoint| topology.is_hinted_node(endpoint));
        if by_node {
            self.select(|endpoint| endpoint.ready && topology.is_hinted_node(endpoint))
        } else if ready().all(|endpoint| !endpoint.hinted_zones.is_empty()) {
            self.select(|endpoint| endpoint.ready && topology.is_hinted_zone(endpoint))
        } else {
            Vec::new()
        }
    }

    fn select(&self, requested: impl Fn(&Endpoint) -> bool) -> Vec<SocketAddr> {
        let matching = self.0.iter().filter(|(endpoint, _)| requested(endpoint));
        let mut chosen: Vec<_> =
            matching.map(|(endpoint, port)| SocketAddr::new(endpoint.address, *port)).collect();
        chosen.sort_unstable();
        chosen.dedup();
        chosen
    }
}
