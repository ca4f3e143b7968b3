//! Every value, with its type and default.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

use crate::bgp::Bgp;
use crate::net::Family;
use crate::objects::{Algorithm, ForwardingMode};
use crate::pools::Pools;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// A hint at the API server's address. A wrong one costs a warning.
    pub k8s_service_host: String,
    #[serde(deserialize_with = "optional")]
    pub k8s_service_port: Option<u16>,
    pub routing_mode: RoutingMode,
    pub tunnel_port: u16,
    /// In native mode, route each peer's pod CIDR through that peer's address.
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
    pub bgp: Bgp,
    pub vip: Vip,
    /// Report what policies would deny, and let it through.
    pub policy_audit_mode: bool,
    pub encryption: Encryption,
    pub hubble: Hubble,
    pub bpf: Capacities,
    /// Serves `/healthz`, `/readyz` and `/metrics`.
    pub health_port: u16,
    pub log_level: LogLevel,
    /// The ConfigMap of live values, in the agent's namespace. Empty if there is none.
    pub settings_config_map: String,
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
            bgp: Bgp::default(),
            vip: Vip::default(),
            policy_audit_mode: false,
            encryption: Encryption::default(),
            hubble: Hubble::default(),
            bpf: Capacities::default(),
            health_port: 9745,
            log_level: LogLevel::default(),
            settings_config_map: String::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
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

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct SocketLb {
    /// Leave pods' sockets alone, so that a sidecar sees the Service's address.
    pub host_namespace_only: bool,
}

impl Default for SocketLb {
    /// A mesh's rules come into a pod at any time, and nothing outside the pod hears of them.
    fn default() -> Self {
        Self { host_namespace_only: true }
    }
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

impl Cni {
    pub fn config_file(&self) -> PathBuf {
        Path::new(&self.conf_path).join("05-bootlace.conflist")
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
    /// Where pod CIDRs come from for nodes without `podCIDRs`: one range a family at most.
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
    /// The addresses that LoadBalancer Services are given, and that nodes announce.
    pub pools: Pools,
    /// Further values of `loadBalancerClass` to serve.
    pub classes: Vec<Box<str>>,
    pub algorithm: Algorithm,
    pub mode: ForwardingMode,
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
    /// The ranges that all nodes' pod CIDRs come from.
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
    pub export: HubbleExport,
}

impl Default for Hubble {
    fn default() -> Self {
        Self {
            enabled: true,
            event_buffer_capacity: 4095,
            port: 9746,
            http: HubbleHttp::default(),
            metrics: HubbleMetrics::default(),
            export: HubbleExport::default(),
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

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HubbleExport {
    pub r#static: StaticExport,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct StaticExport {
    pub enabled: bool,
    /// On the host, or `stdout`.
    pub file_path: String,
    pub field_mask: Vec<String>,
    /// Each is one of Hubble's filters, in JSON.
    pub allow_list: Vec<String>,
    pub deny_list: Vec<String>,
    pub file_max_size_mb: u32,
    pub file_max_backups: u32,
    pub file_compress: bool,
}

impl Default for StaticExport {
    fn default() -> Self {
        Self {
            enabled: false,
            file_path: "/var/log/bootlace/flows.log".into(),
            field_mask: Vec::new(),
            allow_list: Vec::new(),
            deny_list: Vec::new(),
            file_max_size_mb: 10,
            file_max_backups: 5,
            file_compress: false,
        }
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
    /// Pod CIDRs and addresses of all nodes.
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

impl Settings {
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
