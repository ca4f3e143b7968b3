//! What the assignment of LoadBalancer addresses reads: Services, and all that they must keep clear of.

use std::collections::BTreeMap;

use bootlace_model::lb_ipam::{Applicant, CONDITION, Condition, Reserved, Wish};
use bootlace_model::net::Family;
use bootlace_model::objects::Name;
use serde::Deserialize;

use super::lb_annotations::Annotations;
use super::service::{LoadBalancer, Port};
use super::{Converted, Fields, Metadata, node, parse_address, read, service_ranges};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

type Labels = BTreeMap<Box<str>, Box<str>>;

#[derive(PartialEq)]
pub struct VersionedApplicant {
    pub version: String,
    pub service: Applicant,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata<Labels, Annotations>,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    r#type: String,
    load_balancer_class: Option<Box<str>>,
    #[serde(rename = "loadBalancerIP")]
    load_balancer_ip: Option<String>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<String>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<String>>,
    ip_family_policy: String,
    external_traffic_policy: String,
    ports: Option<Vec<Port>>,
    selector: Option<Labels>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    load_balancer: LoadBalancer,
    conditions: Option<Vec<WireCondition>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireCondition {
    r#type: String,
    reason: String,
    message: String,
}

pub fn applicant(json: &str) -> Option<Converted<VersionedApplicant>> {
    let unreadable = |uid, _| VersionedApplicant {
        version: String::new(),
        service: Applicant { uid, ..Applicant::default() },
    };
    read(json, convert, unreadable)
}

fn convert(Wire { mut metadata, spec, status }: Wire) -> Converted<VersionedApplicant> {
    let addresses = |texts: &Option<Vec<String>>| Fields::default().addresses("", texts.iter().flatten());
    let cluster_ips = addresses(&spec.cluster_ips);
    let labels = metadata.labels.take().unwrap_or_default();
    let wish = (spec.r#type == "LoadBalancer" && !labels.contains_key(PROXY_NAME)).then(|| {
        let (mut fields, annotations) = (Fields::default(), metadata.annotations.take().unwrap_or_default());
        // Cilium's pools select by these as if they were labels.
        let names = [
            ("io.kubernetes.service.namespace", &*metadata.namespace),
            ("io.kubernetes.service.name", &*metadata.name),
        ];
        let port = |port: &Port| {
            Some((port.port.try_into().ok()?, Fields::default().protocol("", port.protocol.as_deref())?))
        };
        Wish {
            class: spec.load_balancer_class.clone(),
            labels: labels.iter().map(|(key, value)| (&**key, &**value)).chain(names).collect(),
            families: cluster_ips.iter().copied().map(Family::of).collect(),
            needs_every_family: spec.ip_family_policy == "RequireDualStack",
            requested: annotations.requested(spec.load_balancer_ip.as_deref(), &mut fields),
            pool: annotations.pool(),
            sharing: annotations.sharing(),
            ports: spec.ports.iter().flatten().filter_map(port).collect(),
            local_backends: (spec.external_traffic_policy == "Local")
                .then(|| spec.selector.iter().flatten().collect()),
            flaw: fields.flaws.into_iter().next(),
        }
    });
    let ingress = status.load_balancer.ingress.unwrap_or_default();
    let condition = status.conditions.into_iter().flatten().find(|condition| condition.r#type == CONDITION);
    let service = Applicant {
        uid: metadata.uid.clone(),
        created: metadata.creation_timestamp.clone().unwrap_or_default(),
        wish,
        shown: ingress.iter().filter_map(|entry| parse_address(&entry.ip)).collect(),
        shows_hostname: ingress.iter().any(|entry| entry.ip.is_empty()),
        other_addresses: [cluster_ips, addresses(&spec.external_ips)].concat(),
        condition: condition.map(|WireCondition { reason, message, .. }| Condition { reason, message }),
    };
    let version = metadata.resource_version.clone();
    metadata.with(Some(VersionedApplicant { version, service }))
}

impl<T> Converted<T> {
    fn reserving(self, reserved: impl FnOnce(&Name, T) -> Vec<Reserved>) -> Converted<Vec<Reserved>> {
        let object = self.object.map(|object| reserved(&self.name, object));
        Converted { name: self.name, version: self.version, object }
    }
}

pub fn reserved_by_node(json: &str) -> Option<Converted<Vec<Reserved>>> {
    Some(node(json)?.reserving(|name, node| Reserved::by_node(name, &node)))
}

pub fn reserved_by_service_ranges(json: &str) -> Option<Converted<Vec<Reserved>>> {
    let inside = |range| Reserved::inside("Service", range);
    Some(service_ranges(json)?.reserving(|_, ranges| ranges.into_iter().map(inside).collect()))
}

/// Only its mirror pod tells the cluster of a static pod's VIP.
pub fn reserved_by_vip_pod(json: &str) -> Option<Converted<Vec<Reserved>>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Pod {
        metadata: Metadata,
        spec: PodSpec,
    }
    #[derive(Default, Deserialize)]
    struct PodSpec {
        containers: Vec<Container>,
    }
    #[derive(Deserialize)]
    struct Container {
        args: Option<Vec<String>>,
    }
    let convert = |Pod { metadata, spec }| {
        let arguments = spec.containers.iter().flat_map(|container| container.args.iter().flatten());
        let vips = arguments.filter_map(|argument| parse_address(argument.strip_prefix("--address=")?));
        metadata.with(Some(vips.map(Reserved::vip).collect()))
    };
    read(json, convert, |_, _| Vec::new())
}
