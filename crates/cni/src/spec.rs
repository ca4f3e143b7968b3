//! The CNI specification's documents: what the runtime sends, and what it expects back.

use std::net::IpAddr;
use std::num::NonZeroU64;

use bootlace_model::endpoints::{Bandwidth, Rate};
use bootlace_model::net::{Family, Protocol};
use bootlace_model::services::HostPort;
use bootlace_model::settings::ChainingMode;
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::protocol::{Attachment, Connected};

/// Oldest first. containerd calls `loopback` with 0.3.1.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
pub const NEWEST: &str = VERSIONS[VERSIONS.len() - 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    IncompatibleVersion = 1,
    InvalidEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    InvalidConfig = 7,
    TryAgainLater = 11,
    NotAvailable = 50,
    Failed = 100,
}

#[derive(Debug, PartialEq)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn to_json(&self, version: &str) -> Value {
        json!({"cniVersion": version, "code": self.code as u32, "msg": self.message})
    }
}

/// The plugin's standard input.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub cni_version: String,
    #[serde(rename = "type")]
    pub plugin: String,
    #[serde(default)]
    runtime_config: RuntimeConfig,
    pub prev_result: Option<Value>,
    #[serde(rename = "cni.dev/valid-attachments")]
    pub valid_attachments: Option<Vec<Attachment>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuntimeConfig {
    port_mappings: Option<Vec<PortMapping>>,
    bandwidth: Option<Rates>,
}

/// In bits a second, with zero for no limit. The bursts that come with them are only ever "unlimited".
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Rates {
    #[serde(alias = "IngressRate")]
    ingress_rate: u64,
    #[serde(alias = "EgressRate")]
    egress_rate: u64,
}

/// containerd capitalises these names, which works for plugins in Go because its JSON decoder ignores case.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortMapping {
    #[serde(alias = "HostPort")]
    host_port: u16,
    #[serde(alias = "ContainerPort")]
    container_port: u16,
    #[serde(alias = "Protocol", default)]
    protocol: String,
    #[serde(rename = "hostIP", alias = "HostIP", default)]
    host_ip: String,
}

impl Config {
    pub fn parse(input: &[u8]) -> Result<Self, Error> {
        let config: Self = serde_json::from_slice(input).map_err(|error| {
            Error::new(Code::Undecodable, format!("the network config is unreadable: {error}"))
        })?;
        config.require(VERSIONS[0], "Bootlace")?;
        Ok(config)
    }

    /// Fails unless the config's version is known, and `oldest` or later.
    pub fn require(&self, oldest: &str, what: &str) -> Result<(), Error> {
        if VERSIONS.iter().skip_while(|known| **known != oldest).any(|known| *known == self.cni_version) {
            return Ok(());
        }
        let message =
            format!("{what} needs a cniVersion from {oldest} to {NEWEST}, not {:?}", self.cni_version);
        Err(Error::new(Code::IncompatibleVersion, message))
    }

    pub fn host_ports(&self) -> Result<Vec<HostPort>, Error> {
        let mappings = self.runtime_config.port_mappings.iter().flatten();
        mappings.filter(|mapping| mapping.host_port != 0).map(PortMapping::to_host_port).collect()
    }

    pub fn bandwidth(&self) -> Bandwidth {
        let rate = |bits| NonZeroU64::new(bits).map(Rate);
        let limits = |it: &Rates| Bandwidth { ingress: rate(it.ingress_rate), egress: rate(it.egress_rate) };
        self.runtime_config.bandwidth.as_ref().map(limits).unwrap_or_default()
    }

    /// The addresses that an earlier ADD returned.
    pub fn previous_addresses(&self) -> Vec<IpAddr> {
        let ips = self.prev_result.as_ref().and_then(|result| result["ips"].as_array());
        let nets = ips.into_iter().flatten().filter_map(|ip| ip["address"].as_str()?.parse::<IpNet>().ok());
        nets.map(|net| net.addr()).collect()
    }

    /// One entry of a result's `ips`.
    pub fn ip_entry(&self, address: IpNet, interface: usize) -> Value {
        let mut entry = json!({"address": address, "interface": interface});
        if self.cni_version.starts_with("0.") {
            entry["version"] = json!(if address.addr().is_ipv4() { "4" } else { "6" });
        }
        entry
    }

    /// The result of an ADD.
    pub fn result(&self, ifname: &str, netns: &str, pod: &Connected) -> Value {
        let (mut ips, mut routes) = (Vec::new(), Vec::new());
        for assigned in &pod.addresses {
            let mut ip = self.ip_entry(assigned.address.into(), 1);
            ip["gateway"] = json!(assigned.gateway);
            ips.push(ip);
            routes.push(json!({"dst": Family::of(assigned.address).everything(), "gw": assigned.gateway}));
        }
        let mac = pod.pod_mac.map(|byte| format!("{byte:02x}")).join(":");
        json!({
            "cniVersion": self.cni_version,
            "interfaces": [{"name": pod.host_device}, {"name": ifname, "mac": mac, "sandbox": netns}],
            "ips": ips,
            "routes": routes,
        })
    }
}

impl PortMapping {
    fn to_host_port(&self) -> Result<HostPort, Error> {
        let invalid =
            |what: String| Error::new(Code::InvalidConfig, format!("hostPort {}: {what}", self.host_port));
        let protocol = match self.protocol.to_ascii_lowercase().as_str() {
            "" | "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            "sctp" => Protocol::Sctp,
            other => return Err(invalid(format!("the protocol is {other:?}; use TCP, UDP or SCTP"))),
        };
        let host_ip = match self.host_ip.as_str() {
            "" => None,
            text => Some(text.parse().map_err(|_| invalid(format!("hostIP {text:?} is not an IP address")))?),
        };
        Ok(HostPort { host_ip, host_port: self.host_port, container_port: self.container_port, protocol })
    }
}

/// The config to install. The plugins that others, such as istio-cni, have appended to the `held` one stay.
pub fn conflist(chaining: ChainingMode, held: &Value) -> Value {
    const REPLACED: [&str; 3] = ["bootlace", "portmap", "bandwidth"];
    let plugin = |name, capabilities| json!({"type": name, "capabilities": capabilities});
    let mut plugins = match chaining {
        ChainingMode::None => vec![plugin("bootlace", json!({"bandwidth": true, "portMappings": true}))],
        ChainingMode::Portmap => {
            vec![
                plugin("bootlace", json!({"bandwidth": true})),
                plugin("portmap", json!({"portMappings": true})),
            ]
        }
    };
    let is_foreign = |plugin: &&Value| plugin["type"].as_str().is_some_and(|name| !REPLACED.contains(&name));
    plugins.extend(held["plugins"].as_array().into_iter().flatten().filter(is_foreign).cloned());
    json!({"cniVersion": "1.0.0", "name": "bootlace", "plugins": plugins})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::PodAddress;

    fn config(version: &str, rest: &str) -> Result<Config, Error> {
        Config::parse(format!(r#"{{"cniVersion": "{version}", "type": "bootlace"{rest}}}"#).as_bytes())
    }

    #[test]
    fn only_results_before_1_0_name_the_family() {
        let address =
            PodAddress { address: "10.42.0.7".parse().unwrap(), gateway: "169.254.1.1".parse().unwrap() };
        let pod =
            Connected { host_device: "lace0".into(), pod_mac: [2, 0, 0, 0, 0, 1], addresses: vec![address] };
        let ips = |version| config(version, "").unwrap().result("eth0", "/ns", &pod)["ips"].clone();
        assert_eq!(
            ips("1.0.0"),
            json!([{"address": "10.42.0.7/32", "gateway": "169.254.1.1", "interface": 1}])
        );
        assert_eq!(ips("0.4.0")[0]["version"], "4");
    }

    #[test]
    fn versions_are_checked() {
        assert_eq!(config("0.2.0", "").unwrap_err().code, Code::IncompatibleVersion);
        assert_eq!(
            config("1.0.0", "").unwrap().require("1.1.0", "GC").unwrap_err().code,
            Code::IncompatibleVersion
        );
        assert_eq!(config("1.1.0", "").unwrap().require("0.4.0", "CHECK"), Ok(()));
    }

    #[test]
    fn port_mappings_are_read_in_both_spellings() {
        let mappings = r#", "runtimeConfig": {"portMappings": [
            {"HostPort": 53, "ContainerPort": 5353, "Protocol": "udp", "HostIP": "127.0.0.1"},
            {"hostPort": 80, "containerPort": 8080}]}"#;
        assert_eq!(
            config("1.0.0", mappings).unwrap().host_ports().unwrap(),
            [
                HostPort {
                    host_ip: Some([127, 0, 0, 1].into()),
                    host_port: 53,
                    container_port: 5353,
                    protocol: Protocol::Udp
                },
                HostPort { host_ip: None, host_port: 80, container_port: 8080, protocol: Protocol::Tcp },
            ]
        );
    }
}
