//! The types of `bpf/layout.h`, and their conversions to and from the model's.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bootlace_model::net::Protocol;
use bootlace_model::services::FrontendKey;
use ipnet::IpNet;

pub use generated::*;

#[allow(non_camel_case_types, non_upper_case_globals, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/layout.rs"));
}

pub const GATEWAY_MAC: [u8; 6] = [GATEWAY_MAC_BYTE as u8; 6];

pub type MaglevTable = [u16; MAGLEV_SIZE as usize];
pub type HealthResponse = [u8; HEALTH_RESPONSE_SIZE as usize];

/// Each reason's name in the metrics.
pub const DROP_NAMES: [(drop_reason, &str); 20] = [
    (DROP_MALFORMED, "malformed"),
    (DROP_SPOOFED_SOURCE, "spoofed_source"),
    (DROP_TUNNEL_PORT, "tunnel_port"),
    (DROP_FOREIGN_TUNNEL, "foreign_tunnel"),
    (DROP_NO_ROUTE, "no_route"),
    (DROP_NO_BACKEND, "no_backend"),
    (DROP_NO_LOCAL_BACKEND, "no_local_backend"),
    (DROP_UNDEFINED_PORT, "undefined_port"),
    (DROP_SOURCE_RANGE, "source_range"),
    (DROP_NO_FREE_PORT, "no_free_port"),
    (DROP_REWRITE_FAILED, "rewrite_failed"),
    (DROP_TUNNEL_MTU, "tunnel_mtu"),
    (DROP_POLICY_INGRESS, "policy_ingress"),
    (DROP_POLICY_EGRESS, "policy_egress"),
    (DROP_NO_KEY, "no_key"),
    (DROP_CLEARTEXT, "cleartext"),
    (DROP_CONNECTION_LIMIT, "connection_limit"),
    (DROP_BANDWIDTH, "bandwidth"),
    (DROP_NO_CONNECTION, "no_connection"),
    (DROP_NO_DNS_PROXY, "no_dns_proxy"),
];

impl From<IpAddr> for address {
    fn from(ip: IpAddr) -> Self {
        let wide = match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        zerocopy::transmute!(wide.octets())
    }
}

impl From<address> for IpAddr {
    fn from(wide: address) -> Self {
        let octets: [u8; 16] = zerocopy::transmute!(wide);
        Ipv6Addr::from(octets).to_canonical()
    }
}

impl From<IpNet> for range_key {
    fn from(net: IpNet) -> Self {
        let mapped_prefix = 128 - u32::from(net.max_prefix_len());
        Self { prefix_length: mapped_prefix + u32::from(net.prefix_len()), address: net.network().into() }
    }
}

impl From<SocketAddr> for backend {
    fn from(socket: SocketAddr) -> Self {
        Self { address: socket.ip().into(), port: socket.port().to_be(), pad: 0 }
    }
}

impl From<backend> for SocketAddr {
    fn from(backend: backend) -> Self {
        Self::new(backend.address.into(), u16::from_be(backend.port))
    }
}

impl From<FrontendKey> for frontend_key {
    fn from(key: FrontendKey) -> Self {
        let (port, protocol) = key.port.map_or((0, 0), |(port, protocol)| (port.to_be(), protocol as u8));
        Self { address: key.address.into(), port, protocol, scope: SCOPE_INSIDE as u8 }
    }
}

impl From<frontend_key> for FrontendKey {
    fn from(key: frontend_key) -> Self {
        let port = Protocol::from_number(key.protocol).map(|protocol| (u16::from_be(key.port), protocol));
        Self { address: key.address.into(), port }
    }
}

impl source_range_key {
    const FRONTEND_BITS: u32 = 8 * size_of::<frontend_key>() as u32;

    pub fn new(frontend: frontend_key, clients: IpNet) -> Self {
        let range = range_key::from(clients);
        Self { prefix_length: Self::FRONTEND_BITS + range.prefix_length, frontend, client: range.address }
    }

    pub fn clients(&self) -> Option<IpNet> {
        let host = IpNet::from(IpAddr::from(self.client));
        let host_bits = (Self::FRONTEND_BITS + 128).checked_sub(self.prefix_length)?;
        IpNet::new(host.addr(), host.max_prefix_len().checked_sub(host_bits.try_into().ok()?)?).ok()
    }
}
