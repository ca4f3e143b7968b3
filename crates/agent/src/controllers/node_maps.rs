//! Writes the maps that describe this node, its peers, and the ranges of addresses.

use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, NodeFacts, WriteError, window};
use bootlace_datapath::net::netns_cookie;
use bootlace_model::host::HOST_DEVICE;
use bootlace_model::net::gateway_ip;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::{Changes, Seen, Version};

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;

pub struct NodeMaps {
    maps: Arc<Maps>,
    seen: SeenInputs,
}

#[derive(Default)]
struct SeenInputs {
    ranges: Seen,
    gateways: Seen,
    lists: Seen,
}

impl NodeMaps {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone(), seen: SeenInputs::default() }
    }

    fn write_ranges(&mut self, node: &NodeState) -> Result<(), WriteError> {
        let (plan, seen) = (&node.network, &mut self.seen);
        let (ranges, gateways) =
            (plan.ranges.changes(&mut seen.ranges), plan.gateways.changes(&mut seen.gateways));
        let is_all =
            seen.lists.update(node.restored_version()) || ranges == Changes::All || gateways == Changes::All;
        if is_all && !node.is_restored() {
            return self.maps.set_ranges(plan);
        }
        // Removals come last, so that an address is never without the range that takes its own one's place.
        let ranges = ranges.or_all_if(is_all).keys(|| plan.ranges.keys().copied());
        let (kept, removed): (Vec<_>, Vec<_>) =
            ranges.into_iter().partition(|net| plan.ranges.contains_key(net));
        let ranges =
            kept.into_iter().chain(removed).map(|net| self.maps.set_range(net, plan.ranges.get(&net)));
        let gateways = gateways.or_all_if(is_all).keys(|| plan.gateways.keys().copied()).into_iter();
        let gateways = gateways.map(|ip| self.maps.set_gateway(ip, plan.gateways.contains_key(&ip)));
        gateways.chain(ranges).fold(Ok(()), Result::and)
    }
}

/// `None` without the host device.
fn facts(Context { node, network, .. }: &Context) -> Option<NodeFacts> {
    Some(NodeFacts {
        gateway_ips: node.local().pod_cidrs.iter().map(gateway_ip).collect(),
        underlay: node.local().underlay.clone(),
        host_netns: netns_cookie(network),
        host_device: node.host.device(HOST_DEVICE)?.index,
        tunnels: node.tunnels(),
        has_policy_routing: node.host.has_policy_routing(),
        has_multipath: node.host.has_multipath(),
        has_narrow_route: node.host.has_route_narrower_than(*node.network.pod_mtu),
        serves_dsr: *node.services.uses_dsr,
        pod_mtu: *node.network.pod_mtu,
    })
}

impl Controller for NodeMaps {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        let plan = &node.network;
        let of_plan = plan.ranges.version() + plan.gateways.version() + plan.pod_mtu.version();
        of_plan
            + node.local().version()
            + node.tunnels_version()
            + node.host.underlay_version()
            + node.restored_version()
            + node.services.uses_dsr.version()
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let Some(facts) = facts(cx) else { return Conditions::waiting() };
        if let Err(error) = self.maps.set_node(&facts, &cx.node.settings) {
            return Conditions::blocked(map_problem(&error, "the programs do not know this node"));
        }
        let written = self.write_ranges(cx.node).inspect_err(|_| self.seen = SeenInputs::default());
        Conditions::with(written.err().map(|error| map_problem(&error, "some nodes are unreachable")))
    }

    fn has_drifted(&mut self, cx: &mut Context, turn: usize) -> bool {
        let (plan, offset) = (&cx.node.network, turn * DRIFT_WINDOW);
        let is_intact = facts(cx).is_none_or(|facts| self.maps.has_node(&facts, &cx.node.settings))
            && window(plan.ranges.iter(), offset, DRIFT_WINDOW)
                .all(|(net, range)| self.maps.has_range(*net, range))
            && window(plan.gateways.keys(), offset, DRIFT_WINDOW).all(|ip| self.maps.has_gateway(*ip));
        if !is_intact {
            self.seen = SeenInputs::default();
        }
        !is_intact
    }
}
