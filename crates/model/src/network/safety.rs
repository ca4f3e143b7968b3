//! Whether this node may use its pod blocks without taking addresses from the network around it.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::host::Host;
use super::owners;
use crate::net::overlap;
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Safe,
    /// Pods already live there, so the blocks stay in use, around what they overlap.
    Contested(Vec<Problem>),
    Refused(Problem),
}

pub fn judge_blocks(
    me: &Name,
    nodes: &BTreeMap<Name, Node>,
    host: &Host,
    service_ranges: &[IpNet],
    has_pods: bool,
) -> Verdict {
    let pod_cidrs = nodes.get(me).map_or(&[][..], |node| &node.pod_cidrs);
    if let Some(tiny) = pod_cidrs.iter().find(|block| block.max_prefix_len() - block.prefix_len() < 2) {
        return Verdict::Refused(Problem::new(
            Reason::PodRangeTooSmall,
            format!("pod block {tiny} of node {me} has no address left for a pod"),
            "lower the controller manager's --node-cidr-mask-size, then delete the Node and restart its kubelet",
        ));
    }
    let with_networks = pod_cidrs.iter().filter_map(|block| {
        let message =
            format!("pod block {block} of node {me} {}", conflicts_of(block, nodes, host, service_ranges)?);
        Some(Problem::new(Reason::PodRangeConflict, message, OVERLAP_FIX))
    });
    let mut conflicts =
        with_networks.chain(pod_cidrs.iter().filter_map(|block| owners::conflict(me, block, nodes)));
    match conflicts.next() {
        None => Verdict::Safe,
        Some(first) if has_pods => Verdict::Contested([first].into_iter().chain(conflicts).collect()),
        Some(first) => Verdict::Refused(first),
    }
}

pub(super) const OVERLAP_FIX: &str = "move the cluster's pod range (--cluster-cidr or ipam.pool) clear of the node and \
    Service networks; a Node's block cannot change, so then delete the Node and restart its kubelet";

fn conflicts_of(
    block: &IpNet,
    nodes: &BTreeMap<Name, Node>,
    host: &Host,
    service_ranges: &[IpNet],
) -> Option<String> {
    let subnet = host.addresses().find(|(_, own)| overlap(block, &own.net.trunc()));
    let subnet = subnet.map(|(device, own)| format!("overlaps {} on {}", own.net.trunc(), device.name));
    let node = nodes.iter().find_map(|(name, node)| {
        let address = node.addresses().find(|address| block.contains(address))?;
        Some(format!("contains {address}, an address of node {name}"))
    });
    let gateway = host.gateways().find(|gateway| block.contains(gateway));
    let gateway = gateway.map(|gateway| format!("contains the gateway {gateway}"));
    let services = service_ranges.iter().find(|range| overlap(block, range));
    let services = services.map(|range| format!("overlaps the Service range {range}"));

    let found: Vec<_> = [subnet, node, gateway, services].into_iter().flatten().collect();
    (!found.is_empty()).then(|| found.join(", and "))
}
