//! The agent's settings. They have the names and shape of the chart's values.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use crate::net::{Family, Span, is_routable};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// A hint at the API server's address. A wrong one costs a warning.
    pub k8s_service_host: String,
    #[serde(deserialize_with = "optional")]
    pub k8s_service_port: Option<u16>,
    pub routing_mode: RoutingMode,
    pub tunnel_port: u16,
    /// In native mode, route each peer's pod block through that peer's address.
    pub auto_direct_node_routes: bool,
    /// Pods reach this range without masquerade.
    #[serde(rename = "ipv4NativeRoutingCIDR", deserialize_with = "optional")]
    pub ipv4_native_routing_cidr: Option<IpNet>,
    #[serde(rename = "ipv6NativeRoutingCIDR", deserialize_with = "optional")]
    pub ipv6_native_routing_cidr: Option<IpNet>,
    #[serde(rename = "enableIPv4Masquerade")]
    pub enable_ipv4_masquerade: bool,
    #[serde(rename = "enableIPv6Masquerade")]
    pub enable_ipv6_masquerade: bool,
    /// The MTU of the network between nodes; 0 takes it from the routes to peers.
    #[serde(rename = "MTU")]
    pub mtu: u32,
    /// The Service ranges, for clusters without the ServiceCIDR API.
    #[serde(rename = "serviceCIDR")]
    pub service_cidr: Vec<IpNet>,
    #[serde(rename = "externalIPs")]
    pub external_ips: ExternalIps,
    #[serde(rename = "socketLB")]
    pub socket_lb: SocketLb,
    pub cni: Cni,
    pub ipam: Ipam,
    pub load_balancer: LoadBalancer,
    pub vip: Vip,
    /// Report what NetworkPolicies would deny, and let it through.
    pub policy_audit_mode: bool,
    pub encryption: Encryption,
    pub hubble: Hubble,
    pub bpf: Capacities,
    /// Serves `/healthz`, `/readyz` and `/metrics`.
    pub health_port: u16,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            k8s_service_host: String::new(),
            k8s_service_port: None,
            routing_mode: RoutingMode::Auto,
            tunnel_port: 8472,
            auto_direct_node_routes: false,
            ipv4_native_routing_cidr: None,
            ipv6_native_routing_cidr: None,
            enable_ipv4_masquerade: true,
            enable_ipv6_masquerade: true,
            mtu: 0,
            service_cidr: Vec::new(),
            external_ips: ExternalIps::default(),
            socket_lb: SocketLb::default(),
            cni: Cni::default(),
            ipam: Ipam::default(),
            load_balancer: LoadBalancer::default(),
            vip: Vip::default(),
            policy_audit_mode: false,
            encryption: Encryption::default(),
            hubble: Hubble::default(),
            bpf: Capacities::default(),
            health_port: 9745,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RoutingMode {
    /// The tunnel, until a peer is proven to be reachable natively.
    Auto,
    Tunnel,
    Native,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExternalIps {
    /// Where `externalIPs` are served to everyone. If not empty, packets from the network are served nowhere else.
    #[serde(rename = "allowedCIDRs")]
    pub allowed_cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct SocketLb {
    /// Leave pods' sockets alone, so that a sidecar sees the Service's address.
    pub host_namespace_only: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Cni {
    pub bin_path: String,
    pub conf_path: String,
    /// Set other CNIs' configs aside.
    pub exclusive: bool,
    pub chaining_mode: ChainingMode,
}

impl Default for Cni {
    fn default() -> Self {
        Self {
            bin_path: "/opt/cni/bin".into(),
            conf_path: "/etc/cni/net.d".into(),
            exclusive: false,
            chaining_mode: ChainingMode::None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChainingMode {
    None,
    /// Leave `hostPort` to the `portmap` plugin.
    Portmap,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Ipam {
    /// Where blocks come from for nodes without `podCIDRs`: one range a family at most.
    pub pool: Vec<IpNet>,
    pub ipv4_mask_size: u8,
    pub ipv6_mask_size: u8,
}

impl Default for Ipam {
    fn default() -> Self {
        Self { pool: Vec::new(), ipv4_mask_size: 24, ipv6_mask_size: 64 }
    }
}

impl Ipam {
    pub fn mask_size(&self, family: Family) -> u8 {
        match family {
            Family::V4 => self.ipv4_mask_size,
            Family::V6 => self.ipv6_mask_size,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadBalancer {
    /// The addresses that LoadBalancer Services are given, and that nodes answer ARP and NDP for.
    pub pools: Vec<Span>,
}

/// The chart's other `vip` values concern only the VIP's own container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Vip {
    #[serde(deserialize_with = "optional")]
    pub address: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Encryption {
    pub enabled: bool,
    /// WireGuard's UDP port.
    pub port: u16,
    /// The ranges that all nodes' pod blocks come from.
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
}

impl Default for Encryption {
    fn default() -> Self {
        Self { enabled: false, port: 51871, pod_cidrs: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Hubble {
    pub enabled: bool,
    /// How many flows each node remembers.
    pub event_buffer_capacity: u32,
    /// Serves flows, on the node's loopback only.
    pub port: u16,
    pub http: HubbleHttp,
    pub metrics: HubbleMetrics,
}

impl Default for Hubble {
    fn default() -> Self {
        Self {
            enabled: true,
            event_buffer_capacity: 4095,
            port: 9746,
            http: HubbleHttp::default(),
            metrics: HubbleMetrics::default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HubbleHttp {
    pub enabled: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HubbleMetrics {
    /// In Hubble's syntax, such as `dns:query;ignoreAAAA`.
    pub enabled: Vec<String>,
    pub port: u16,
}

impl Default for HubbleMetrics {
    fn default() -> Self {
        Self { enabled: Vec::new(), port: 9965 }
    }
}

/// How many entries each BPF map holds.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Capacities {
    /// Two for each connection.
    pub flows: u32,
    pub frontends: u32,
    pub backends: u32,
    pub affinity: u32,
    pub source_ranges: u32,
    /// Pod blocks and addresses of all nodes.
    pub ranges: u32,
    /// Addresses of this node's pods.
    pub pods: u32,
    /// Fragmented datagrams in flight.
    pub fragments: u32,
    /// Rules, and addresses that rules name, as compiled for this node's pods.
    pub policy: u32,
}

impl Default for Capacities {
    fn default() -> Self {
        Self {
            flows: 524_288,
            frontends: 131_072,
            backends: 524_288,
            affinity: 16_384,
            source_ranges: 65_536,
            ranges: 65_536,
            pods: 4_096,
            fragments: 4_096,
            policy: 524_288,
        }
    }
}

impl Capacities {
    /// How many of the backends may belong to frontends with UDP or affinity.
    pub fn members(&self) -> u32 {
        self.backends.div_ceil(4)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("the settings cannot be read: {0}; compare them with the chart's values.yaml")]
    Unreadable(#[from] serde_json::Error),
    #[error("{0}")]
    Invalid(String),
}

impl Settings {
    pub fn from_json(text: &str) -> Result<Self, SettingsError> {
        let settings: Self = serde_json::from_str(text)?;
        settings.validate().map_err(SettingsError::Invalid)?;
        Ok(settings)
    }

    pub fn masquerades(&self, family: Family) -> bool {
        match family {
            Family::V4 => self.enable_ipv4_masquerade,
            Family::V6 => self.enable_ipv6_masquerade,
        }
    }

    /// Whether a peer may move between the tunnel and the native path.
    pub fn paths_vary(&self) -> bool {
        self.routing_mode == RoutingMode::Auto && !self.encryption.enabled
    }

    pub fn uses_vxlan(&self) -> bool {
        self.routing_mode != RoutingMode::Native && !self.encryption.enabled
    }

    pub fn native_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.ipv4_native_routing_cidr.into_iter().chain(self.ipv6_native_routing_cidr).map(|net| net.trunc())
    }

    fn validate(&self) -> Result<(), String> {
        if self.auto_direct_node_routes && self.routing_mode != RoutingMode::Native {
            return Err("autoDirectNodeRoutes needs routingMode: native; set that, or turn it off".into());
        }
        if [self.tunnel_port, self.health_port, self.encryption.port].contains(&0) {
            return Err("tunnelPort, healthPort and encryption.port must be between 1 and 65535".into());
        }
        if let Some(range) = self.encryption.pod_cidrs.iter().find(|range| range.prefix_len() < 8) {
            return Err(format!(
                "encryption.podCIDRs has {range}, which would cut the nodes off; give the pods' ranges alone"
            ));
        }
        if self.mtu != 0 && !(576..=65_535).contains(&self.mtu) {
            return Err(format!("MTU is {}; use 576 to 65535, or 0 to take it from the routes", self.mtu));
        }
        for (key, family, range) in [
            ("ipv4NativeRoutingCIDR", Family::V4, self.ipv4_native_routing_cidr),
            ("ipv6NativeRoutingCIDR", Family::V6, self.ipv6_native_routing_cidr),
        ] {
            if let Some(range) = range.filter(|range| !family.has(range.addr())) {
                return Err(format!("{key} is {range}; give an {family} range"));
            }
        }
        let mut ends = self.load_balancer.pools.iter().flat_map(|pool| [pool.first, pool.last]);
        if let Some(end) = ends.find(|end| !is_routable(*end)) {
            return Err(format!(
                "loadBalancer.pools includes {end}; give free unicast addresses of the nodes' network"
            ));
        }
        for family in Family::BOTH {
            let mut pools = self.ipam.pool.iter().filter(|pool| family.has(pool.addr()));
            let Some(pool) = pools.next() else { continue };
            if pools.next().is_some() {
                return Err(format!("ipam.pool has two {family} ranges; give one for each family"));
            }
            let (size, longest) = (self.ipam.mask_size(family), pool.max_prefix_len() - 2);
            if !(pool.prefix_len()..=longest).contains(&size) {
                return Err(format!(
                    "ipam.pool {pool} cannot be cut into /{size} blocks; use a mask size from {} to {longest}",
                    pool.prefix_len()
                ));
            }
        }
        Ok(())
    }
}

/// Reads a value as charts write it: a number may be quoted, and an empty string means unset.
fn optional<'de, D: Deserializer<'de>, T: std::str::FromStr>(from: D) -> Result<Option<T>, D::Error>
where
    T::Err: std::fmt::Display,
{
    let text = match serde_json::Value::deserialize(from)? {
        serde_json::Value::Null => return Ok(None),
        serde_json::Value::String(text) if text.is_empty() => return Ok(None),
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    text.trim().parse().map(Some).map_err(|error| serde::de::Error::custom(format!("{text:?}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_strings_are_unset_and_ports_may_be_quoted() {
        let settings =
            Settings::from_json(r#"{"k8sServicePort": "6443", "ipv4NativeRoutingCIDR": ""}"#).unwrap();
        assert_eq!(settings, Settings { k8s_service_port: Some(6443), ..Settings::default() });
    }

    #[test]
    fn mistakes_are_named() {
        for (json, named) in [
            (r#"{"routingmode": "native"}"#, "unknown field `routingmode`"),
            (r#"{"k8sServicePort": "https"}"#, "\"https\""),
            (r#"{"autoDirectNodeRoutes": true}"#, "routingMode: native"),
            (r#"{"ipv4NativeRoutingCIDR": "fd00::/8"}"#, "give an IPv4 range"),
            (r#"{"ipam": {"pool": ["10.0.0.0/25"]}}"#, "from 25 to 30"),
            (r#"{"ipam": {"pool": ["10.0.0.0/16", "10.1.0.0/16"]}}"#, "two IPv4 ranges"),
            (r#"{"loadBalancer": {"pools": ["0.0.0.0/0"]}}"#, "includes 0.0.0.0"),
            (r#"{"encryption": {"podCIDRs": ["0.0.0.0/0"]}}"#, "would cut the nodes off"),
            (r#"{"MTU": 100}"#, "576 to 65535"),
        ] {
            let message = Settings::from_json(json).unwrap_err().to_string();
            assert!(message.contains(named), "{json}: {message}");
        }
    }
}
