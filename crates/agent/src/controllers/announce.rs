//! Makes the programs answer ARP and NDP for the LoadBalancer addresses that this node has won.

use std::net::IpAddr;
use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, window};
use bootlace_model::host::Device;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, DRIFT_WINDOW, failure, map_problem};
use crate::notifications::Notified;

pub struct Announce {
    maps: Arc<Maps>,
}

impl Announce {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone() }
    }
}

fn on_links<'a>(
    node: &'a NodeState,
    addresses: impl Iterator<Item = &'a IpAddr>,
) -> Vec<(IpAddr, &'a Device)> {
    addresses
        .flat_map(|&address| node.links_for(address).into_iter().map(move |device| (address, device)))
        .collect()
}

impl Controller for Announce {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        let of_host = node.host.shared_devices_version() + node.host.underlay_version();
        of_host + node.local().version() + node.monitor.announced().version()
    }

    fn reconcile(&mut self, Context { node, network, .. }: &mut Context) -> Conditions {
        let wanted = on_links(node, node.monitor.announced().iter());
        let effect = "some LoadBalancer addresses are not announced";
        let unwritten = self.maps.set_announcements(&wanted).err().map(|error| map_problem(&error, effect));
        let unjoined = network.ensure_solicitation_groups(&node.host, &wanted).err();
        let unjoined = unjoined.map(|error| failure(Reason::DatapathFailed, &error.context(effect)));
        Conditions::with(unwritten.into_iter().chain(unjoined))
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        let addresses = window(node.monitor.announced().iter(), turn * DRIFT_WINDOW, DRIFT_WINDOW);
        !on_links(node, addresses)
            .into_iter()
            .all(|(address, device)| self.maps.is_announced(address, device))
    }
}
