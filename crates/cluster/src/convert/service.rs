//! Services, read by kube-proxy's rules.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bootlace_model::net::Family;
use bootlace_model::objects::{Service, ServicePort, TrafficPolicy};
use ipnet::IpNet;
use serde::Deserialize;

use super::{Converted, Fields, Metadata, fitted, read, split_list};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

type Labels = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata<Labels, Annotations>,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "service.beta.kubernetes.io/load-balancer-source-ranges")]
    source_ranges: Option<String>,
    #[serde(rename = "service.cilium.io/forwarding-mode")]
    forwarding_mode: Option<String>,
    #[serde(rename = "service.cilium.io/lb-algorithm")]
    algorithm: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    r#type: String,
    selector: Option<Labels>,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<String>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<String>>,
    ports: Option<Vec<Port>>,
    load_balancer_source_ranges: Option<Vec<String>>,
    health_check_node_port: i64,
    internal_traffic_policy: String,
    external_traffic_policy: String,
    session_affinity: String,
    session_affinity_config: Option<AffinityConfig>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Port {
    name: Box<str>,
    pub protocol: Option<String>,
    pub port: i64,
    node_port: i64,
}

#[derive(Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    load_balancer: LoadBalancer,
}

#[derive(Default, Deserialize)]
pub(super) struct LoadBalancer {
    pub ingress: Option<Vec<Ingress>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Ingress {
    pub ip: String,
    ip_mode: String,
}

pub fn service(json: &str) -> Option<Converted<Service>> {
    read(json, convert, |uid, flaws| Service { uid, flaws, ..Service::default() })
}

fn convert(wire: Wire) -> Converted<Service> {
    let is_ours = wire.spec.r#type != "ExternalName"
        && wire.metadata.labels.as_ref().is_none_or(|labels| !labels.contains_key(PROXY_NAME));
    let service = match &*wire.spec.cluster_ip {
        "" => None,
        "None" => Some(for_policy(&wire)),
        _ => Some(model(&wire)),
    };
    wire.metadata.with(service.filter(|_| is_ours))
}

fn for_policy(Wire { metadata, spec, .. }: &Wire) -> Service {
    Service {
        uid: metadata.uid.clone(),
        created: metadata.creation_timestamp.clone().unwrap_or_default(),
        labels: metadata.labels.iter().flatten().collect(),
        selector: spec.selector.iter().flatten().collect(),
        ..Service::default()
    }
}

fn model(wire: &Wire) -> Service {
    let Wire { metadata, spec, status } = wire;
    let mut fields = Fields::default();
    let is_balanced = spec.r#type == "LoadBalancer";
    let cluster_ips = spec.cluster_ips.as_deref().unwrap_or(std::slice::from_ref(&spec.cluster_ip));
    let cluster_ips = fields.addresses("spec.clusterIPs", cluster_ips);
    // A family without a ClusterIP has no endpoints either.
    let served = |mut addresses: Vec<IpAddr>| {
        addresses.retain(|address| cluster_ips.iter().any(|own| Family::of(*own).has(*address)));
        addresses
    };
    let ingress = status.load_balancer.ingress.iter().flatten();
    let ingress = ingress.filter(|entry| is_balanced && !entry.ip.is_empty() && entry.ip_mode != "Proxy");
    let external_policy = policy(&spec.external_traffic_policy);
    let is_checked =
        is_balanced && external_policy == TrafficPolicy::Local && spec.health_check_node_port != 0;
    let annotations = metadata.annotations.as_ref();
    let timeout = || spec.session_affinity_config.as_ref()?.client_ip.as_ref()?.timeout_seconds;
    Service {
        ports: fitted(spec.ports.iter().flatten().filter_map(|wire| port(&mut fields, wire))),
        external_ips: served(fields.addresses("spec.externalIPs", spec.external_ips.iter().flatten())),
        load_balancer_ips: served(fields.addresses("status.loadBalancer", ingress.map(|entry| &entry.ip))),
        source_ranges: is_balanced.then(|| source_ranges(&mut fields, wire)).flatten(),
        health_check_port: is_checked
            .then(|| fields.port("spec.healthCheckNodePort", spec.health_check_node_port))
            .flatten(),
        internal_policy: policy(&spec.internal_traffic_policy),
        external_policy,
        affinity_seconds: (spec.session_affinity == "ClientIP")
            .then(|| timeout().unwrap_or(DEFAULT_AFFINITY_SECONDS)),
        algorithm: annotations
            .and_then(|it| fields.word("service.cilium.io/lb-algorithm", &it.algorithm, "random or maglev")),
        forwarding_mode: annotations.and_then(|it| {
            fields.word("service.cilium.io/forwarding-mode", &it.forwarding_mode, "snat, dsr or hybrid")
        }),
        cluster_ips,
        flaws: fields.flaws,
        ..for_policy(wire)
    }
}

fn port(fields: &mut Fields, wire: &Port) -> Option<ServicePort> {
    Some(ServicePort {
        name: wire.name.clone(),
        protocol: fields.protocol("spec.ports", wire.protocol.as_deref())?,
        port: fields.port("spec.ports", wire.port)?,
        node_port: (wire.node_port != 0).then(|| fields.port("spec.ports", wire.node_port)).flatten(),
    })
}

/// The field wins over the older annotation.
fn source_ranges(fields: &mut Fields, wire: &Wire) -> Option<Vec<IpNet>> {
    let mut texts: Vec<&str> =
        wire.spec.load_balancer_source_ranges.iter().flatten().map(|text| &**text).collect();
    if texts.is_empty() {
        texts.extend(split_list(wire.metadata.annotations.as_ref()?.source_ranges.as_deref()));
    }
    (!texts.is_empty()).then(|| fields.ranges("loadBalancerSourceRanges", texts))
}

fn policy(text: &str) -> TrafficPolicy {
    if text == "Local" { TrafficPolicy::Local } else { TrafficPolicy::Cluster }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn converted(json: Value) -> Option<Service> {
        service(&json.to_string()).unwrap().object
    }

    #[test]
    fn some_services_are_not_ours() {
        let labels = json!({"service.kubernetes.io/service-proxy-name": ""});
        for json in [
            json!({"spec": {"type": "ExternalName"}}),
            json!({"metadata": {"labels": labels}, "spec": {"clusterIP": "10.43.0.5"}}),
        ] {
            assert_eq!(converted(json), None);
        }
    }

    #[test]
    fn a_headless_service_has_only_what_policy_goes_by() {
        let spec = json!({"clusterIP": "None", "selector": {"app": "db"}, "ports": [{"port": 80}]});
        let selector = [("app", "db")].into_iter().collect();
        assert_eq!(converted(json!({"spec": spec})), Some(Service { selector, ..Service::default() }));
    }

    #[test]
    fn only_addresses_that_reach_the_node_are_served() {
        let ingress = json!([
            {"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"hostname": "lb"}, {"ip": "fd00::1"}
        ]);
        let of_type = |kind: &str| {
            let spec = json!({"type": kind, "clusterIP": "10.43.0.5", "sessionAffinity": "ClientIP"});
            converted(json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}})).unwrap()
        };
        let plain = Service {
            cluster_ips: vec![[10, 43, 0, 5].into()],
            affinity_seconds: Some(10_800),
            ..Service::default()
        };
        assert_eq!(of_type("NodePort"), plain);
        assert_eq!(
            of_type("LoadBalancer"),
            Service { load_balancer_ips: vec![[192, 0, 2, 1].into()], ..plain }
        );
    }

    #[test]
    fn source_ranges_fail_closed() {
        let ranges = |field: Value, annotation: &str| {
            let annotations = json!({"service.beta.kubernetes.io/load-balancer-source-ranges": annotation});
            let spec =
                json!({"type": "LoadBalancer", "clusterIP": "10.43.0.5", "loadBalancerSourceRanges": field});
            let service = converted(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap();
            (service.source_ranges.map(|ranges| format!("{ranges:?}")), service.flaws.len())
        };
        assert_eq!(ranges(json!([]), " "), (None, 0));
        assert_eq!(ranges(json!([" 10.1.2.3/8 "]), "192.0.2.0/24"), (Some("[10.0.0.0/8]".into()), 0));
        assert_eq!(ranges(Value::Null, "10.0.0.0/8, fd00::/8"), (Some("[10.0.0.0/8, fd00::/8]".into()), 0));
        assert_eq!(ranges(json!(["office"]), ""), (Some("[]".into()), 1));
    }

    #[test]
    fn a_bad_port_costs_only_itself() {
        let ports =
            json!([{"port": 70000}, {"port": 53, "protocol": "QUIC"}, {"port": 80, "nodePort": 30080}]);
        let service = converted(json!({"spec": {"clusterIP": "10.43.0.5", "ports": ports}})).unwrap();
        let ports: Vec<_> = service.ports.iter().map(|port| (port.port, port.node_port)).collect();
        assert_eq!((ports, service.flaws.len()), (vec![(80, Some(30080))], 2));
    }
}
