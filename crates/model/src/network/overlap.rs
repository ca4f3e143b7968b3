//! Whether this node may use its pod CIDRs without taking addresses from the network around it.

use ipnet::IpNet;

use crate::host::Host;
use crate::net::overlap;
use crate::nodes::Nodes;
use crate::objects::Name;
use crate::reason::Reason;
use crate::report::Problem;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Safe,
    /// Pods already live there, so the CIDRs stay in use, around what they overlap.
    Contested(Vec<Problem>),
    Refused(Problem),
}

pub fn check_pod_cidrs(
    me: &Name,
    nodes: &Nodes,
    host: &Host,
    service_ranges: &[IpNet],
    has_pods: bool,
) -> Verdict {
    let cidrs = nodes.get(me).map_or(&[][..], |node| &node.pod_cidrs);
    if let Some(tiny) = cidrs.iter().find(|cidr| cidr.max_prefix_len() - cidr.prefix_len() < 2) {
        return Verdict::Refused(Problem::new(
            Reason::PodRangeTooSmall,
            format!("pod CIDR {tiny} of node {me} has no address left for a pod"),
            "lower the controller manager's --node-cidr-mask-size, then delete the Node and restart its kubelet",
        ));
    }
    let with_networks = cidrs
        .iter()
        .filter_map(|cidr| Some(with_network(me, cidr, &conflicts_of(cidr, nodes, host, service_ranges)?)));
    let with_nodes = cidrs.iter().filter_map(|cidr| Some(with_node(me, cidr, nodes.first_owner(me, cidr)?)));
    let mut conflicts = with_networks.chain(with_nodes);
    match conflicts.next() {
        None => Verdict::Safe,
        Some(first) if has_pods => Verdict::Contested([first].into_iter().chain(conflicts).collect()),
        Some(first) => Verdict::Refused(first),
    }
}

pub(super) fn with_network(node: &Name, cidr: &IpNet, conflict: &str) -> Problem {
    Problem::new(
        Reason::PodRangeConflict,
        format!("pod CIDR {cidr} of node {node} {conflict}"),
        "move the cluster's pod range (--cluster-cidr or ipam.pool) clear of the node and Service networks; a \
         Node's pod CIDR cannot change, so then delete the Node and restart its kubelet",
    )
}

pub(super) fn with_node(node: &Name, cidr: &IpNet, (held, owner): (IpNet, &Name)) -> Problem {
    Problem::new(
        Reason::PodRangeConflict,
        format!("pod CIDR {cidr} of node {node} overlaps {held}, which node {owner} had first"),
        format!("delete the Node {node} and restart its kubelet, so that it is given a pod CIDR of its own"),
    )
}

fn conflicts_of(cidr: &IpNet, nodes: &Nodes, host: &Host, service_ranges: &[IpNet]) -> Option<String> {
    let subnet = host.addresses().find(|(_, own)| overlap(cidr, &own.net.trunc()));
    let subnet = subnet.map(|(device, own)| format!("overlaps {} on {}", own.net.trunc(), device.name));
    let node = nodes.addresses_inside(*cidr).next();
    let node = node.map(|(address, name)| format!("contains {address}, an address of node {name}"));
    let gateway = host.gateways().find(|gateway| cidr.contains(gateway));
    let gateway = gateway.map(|gateway| format!("contains the gateway {gateway}"));
    let services = service_ranges.iter().find(|range| overlap(cidr, range));
    let services = services.map(|range| format!("overlaps the Service range {range}"));

    let found: Vec<_> = [subnet, node, gateway, services].into_iter().flatten().collect();
    (!found.is_empty()).then(|| found.join(", and "))
}
