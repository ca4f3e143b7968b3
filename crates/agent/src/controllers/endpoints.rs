//! Keeps the host's side of each pod: its veth up, its neighbour entries, its qdisc, and its place in the maps.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context as _;
use bootlace_datapath::bpf::{Maps, WriteError, window};
use bootlace_datapath::net::Network;
use bootlace_model::endpoints::PodLink;
use bootlace_model::host::Host;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::versioned::{Seen, Version};

use super::controller::{Context, Controller, DRIFT_WINDOW, failure, map_problem};
use crate::notifications::Notified;

pub struct Endpoints {
    maps: Arc<Maps>,
    /// What the maps hold, by the veths' indices.
    written: BTreeMap<u32, PodLink>,
    seen_settings: Seen,
}

impl Endpoints {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone(), written: BTreeMap::new(), seen_settings: Seen::default() }
    }

    fn remove_stale(&mut self, node: &NodeState, sockets: bool) {
        let all = &node.endpoints.all;
        if self.seen_settings.update(node.settings.version()) {
            self.written.clear();
            // A pod that does not fit is reported when it is added again.
            let _ = self.maps.set_pods(&all.values().map(|it| &it.link).collect::<Vec<_>>(), sockets);
        }
        let is_stale = |index: &u32, link: &mut PodLink| all.get(index).is_none_or(|it| it.link != *link);
        self.written.extract_if(.., is_stale).for_each(|(_, link)| self.maps.remove_pod(&link));
    }

    fn write(&mut self, link: &PodLink, sockets: bool) -> Result<(), WriteError> {
        if !self.written.contains_key(&link.index) {
            self.maps.add_pod(link, sockets).inspect_err(|_| self.maps.remove_pod(link))?;
            self.written.insert(link.index, link.clone());
        }
        Ok(())
    }
}

fn ensure_link(network: &mut Network, host: &Host, link: &PodLink) -> anyhow::Result<()> {
    if link.device_on(host).is_some_and(|device| !device.up) {
        network.bring_up(&link.device).with_context(|| format!("bringing {} up", link.device))?;
    }
    if let Some((rate, device)) = link.bandwidth.ingress.zip(link.device_on(host)) {
        network.shape(link.index, rate, device.mtu)?;
    }
    for &address in &link.addresses {
        if host.permanent_neighbours.get(&(link.index, address)) != Some(&link.mac) {
            let added = network.add_neighbour(link.index, address, link.mac);
            added.with_context(|| format!("adding the neighbour {address} on {}", link.device))?;
        }
    }
    Ok(())
}

fn unknown_veths(node: &NodeState) -> impl Iterator<Item = Problem> {
    let unknown =
        node.host.devices.values().filter(|it| it.is_pod() && !node.endpoints.all.contains_key(&it.index));
    unknown.map(|device| {
        Problem::new(
            Reason::EndpointUnknown,
            format!("the pod behind {} is cut off, because the record of it is lost", device.name),
            "recreate this node's pods that have no network",
        )
    })
}

impl Controller for Endpoints {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        let of_host = node.host.devices.version() + node.host.permanent_neighbours.version();
        of_host + notified.filters.version() + node.endpoints.version() + node.settings.version()
    }

    fn reconcile(&mut self, Context { node, network, .. }: &mut Context) -> Conditions {
        let sockets = !node.settings.socket_lb.host_namespace_only;
        self.remove_stale(node, sockets);
        let mut conditions = Conditions::with(unknown_veths(node));
        for endpoint in node.endpoints.all.values() {
            let link = &endpoint.link;
            let unwritten = self.write(link, sockets).err();
            let unwritten =
                unwritten.map(|error| map_problem(&error, &format!("pod {} is cut off", endpoint.pod)));
            let broken =
                ensure_link(network, &node.host, link).err().filter(|_| !network.is_gone(&link.device));
            let problems =
                unwritten.into_iter().chain(broken.map(|error| failure(Reason::EndpointFailed, &error)));
            conditions.problems.extend(problems.map(|problem| (Some(endpoint.subject()), problem)));
        }
        conditions
    }

    fn has_drifted(&mut self, _: &mut Context, turn: usize) -> bool {
        let is_intact = window(self.written.values(), turn * DRIFT_WINDOW, DRIFT_WINDOW)
            .all(|link| self.maps.has_pod(link));
        if !is_intact {
            self.seen_settings = Seen::default();
        }
        !is_intact
    }
}
