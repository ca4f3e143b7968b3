//! The largest packet that a pod can send to any peer.

use std::net::IpAddr;

use super::plan::{Facts, Peer};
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

pub fn pod_mtu(facts: &Facts, peers: &[Peer]) -> u32 {
    let settings = facts.settings;
    let mut targets: Vec<_> = peers.iter().map(|peer| (peer.underlay, peer.path.is_encrypted())).collect();
    if targets.is_empty() {
        // Peers will most likely appear beside us.
        targets.extend(facts.underlay.first().map(|own| (*own, settings.encryption.enabled)));
    }
    let overhead = |ip_header: u32, is_encrypted: bool| match settings.routing_mode {
        _ if is_encrypted => ip_header + WIREGUARD,
        RoutingMode::Native => 0,
        // In auto mode too, since a connection may move to the tunnel at any time.
        RoutingMode::Auto | RoutingMode::Tunnel => ip_header + VXLAN,
    };
    let carried = |&(target, is_encrypted): &(IpAddr, bool)| {
        let link = match settings.mtu {
            0 => facts.host.mtu_towards(target).unwrap_or(ETHERNET_MTU),
            given => given,
        };
        link.saturating_sub(overhead(if target.is_ipv4() { IPV4_HEADER } else { IPV6_HEADER }, is_encrypted))
    };
    let alone = ETHERNET_MTU - overhead(IPV6_HEADER, settings.encryption.enabled);
    let mtu = targets.iter().map(carried).min().unwrap_or(alone);
    if facts.pod_cidrs.iter().any(|block| block.addr().is_ipv6()) { mtu.max(IPV6_MIN_MTU) } else { mtu }
}
