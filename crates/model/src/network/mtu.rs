//! The largest packet that a pod can send to any peer.

use std::net::IpAddr;

use super::facts::Facts;
use crate::settings::RoutingMode;

const IPV4_HEADER: u32 = 20;
const IPV6_HEADER: u32 = 40;
/// The UDP and VXLAN headers, and the inner Ethernet header.
const VXLAN: u32 = 8 + 8 + 14;
/// The UDP and WireGuard headers, and the authentication tag. Its padding stops at the MTU.
const WIREGUARD: u32 = 8 + 16 + 16;
const ETHERNET_MTU: u32 = 1500;
/// A device below this loses its IPv6 addresses. Over a smaller network the outer packet is fragmented.
const IPV6_MIN_MTU: u32 = 1280;

/// The largest packet of a pod's that fits on the route to a node.
pub fn towards(facts: &Facts, node: IpAddr, is_encrypted: bool) -> u32 {
    let link = match facts.settings.mtu {
        0 => facts.host.mtu_towards(node).unwrap_or(ETHERNET_MTU),
        given => given,
    };
    link.saturating_sub(overhead(facts, if node.is_ipv4() { IPV4_HEADER } else { IPV6_HEADER }, is_encrypted))
}

/// `narrowest` is the least of the peers'.
pub fn of_pods(facts: &Facts, narrowest: Option<u32>) -> u32 {
    let is_encrypted = facts.settings.encryption.enabled;
    // The first peers will most likely appear beside us.
    let beside_us = || facts.local.underlay.first().map(|own| towards(facts, *own, is_encrypted));
    let mtu =
        narrowest.or_else(beside_us).unwrap_or(ETHERNET_MTU - overhead(facts, IPV6_HEADER, is_encrypted));
    if facts.local.pod_cidrs.iter().any(|cidr| cidr.addr().is_ipv6()) { mtu.max(IPV6_MIN_MTU) } else { mtu }
}

fn overhead(facts: &Facts, ip_header: u32, is_encrypted: bool) -> u32 {
    match facts.settings.routing_mode {
        _ if is_encrypted => ip_header + WIREGUARD,
        RoutingMode::Native => 0,
        // In auto mode too, since a connection may move to the tunnel at any time.
        RoutingMode::Auto | RoutingMode::Tunnel => ip_header + VXLAN,
    }
}
