//! Pods and Namespaces: who is behind an address.

use std::collections::BTreeMap;
use std::sync::Arc;

use bootlace_model::labels::Labels;
use bootlace_model::objects::{NamedPort, Pod, Profile, Workload};
use serde::Deserialize;

use super::{Converted, Fields, Metadata, fitted, parse_address, read};

type LabelMap = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata<LabelMap, Annotations, Vec<Owner>>,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
struct Annotations {
    /// On a static pod's mirror: the UID that the kubelet gave the pod itself.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirrored_uid: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: Box<str>,
    name: Box<str>,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Spec {
    node_name: Box<str>,
    host_network: bool,
    service_account_name: Option<Box<str>>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Container {
    restart_policy: Option<String>,
    ports: Option<Vec<ContainerPort>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ContainerPort {
    name: Box<str>,
    protocol: Option<String>,
    container_port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<PodIp>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

/// A pod that cannot be read counts as deleted. Policy then grants it nothing, where wrong labels might.
pub fn pod(json: &str) -> Option<Converted<Pod>> {
    let convert = |Wire { mut metadata, spec, status }| {
        if spec.host_network || matches!(&*status.phase, "Succeeded" | "Failed") {
            return metadata.with(None);
        }
        let labels: Labels = metadata.labels.take().into_iter().flatten().collect();
        let controller =
            metadata.owner_references.take().into_iter().flatten().find(|owner| owner.controller);
        let pod = Pod {
            uid: metadata
                .annotations
                .take()
                .and_then(|notes| notes.mirrored_uid)
                .unwrap_or(metadata.uid.clone()),
            created: metadata.creation_timestamp.take().unwrap_or_default(),
            workload: controller.and_then(|owner| workload(owner, &labels)),
            profile: Arc::new(Profile {
                namespace: metadata.namespace.as_str().into(),
                service_account: spec.service_account_name.clone().unwrap_or("default".into()),
                labels,
                ports: named_ports(&spec),
            }),
            node: spec.node_name,
            addresses: fitted(status.pod_ips.iter().flatten().filter_map(|entry| parse_address(&entry.ip))),
        };
        metadata.with(Some(Some(pod)))
    };
    read(json, convert, |_, _| None).map(Converted::flatten)
}

pub fn namespace(json: &str) -> Option<Converted<Labels>> {
    #[derive(Deserialize)]
    struct Wire {
        metadata: Metadata<LabelMap>,
    }
    let convert = |Wire { mut metadata }| {
        let labels = metadata.labels.take().into_iter().flatten().collect();
        metadata.with(Some(Some(labels)))
    };
    read(json, convert, |_, _| None).map(Converted::flatten)
}

/// Those of the containers and of the sidecars, as for a Service's `targetPort`.
fn named_ports(spec: &Spec) -> Vec<NamedPort> {
    let is_sidecar = |container: &&Container| container.restart_policy.as_deref() == Some("Always");
    let containers =
        spec.containers.iter().flatten().chain(spec.init_containers.iter().flatten().filter(is_sidecar));
    let mut fields = Fields::default();
    let convert = |port: &ContainerPort| {
        let protocol = fields.protocol("protocol", port.protocol.as_deref())?;
        Some(NamedPort {
            name: port.name.clone(),
            protocol,
            number: fields.port("port", port.container_port)?,
        })
    };
    let ports = containers.flat_map(|container| container.ports.iter().flatten());
    ports.filter(|port| !port.name.is_empty()).filter_map(convert).collect()
}

/// Goes by the names that controllers give, which spares every agent a watch on ReplicaSets and Jobs.
fn workload(Owner { kind, name, .. }: Owner, labels: &Labels) -> Option<Workload> {
    let is_schedule =
        |suffix: &str| (8..=10).contains(&suffix.len()) && suffix.bytes().all(|b| b.is_ascii_digit());
    let (kind, name) = match (&*kind, name.rsplit_once('-')) {
        ("Node", _) => return None,
        ("ReplicaSet", Some((owner, hash))) if labels.get("pod-template-hash") == Some(hash) => {
            ("Deployment", owner)
        }
        ("Job", Some((owner, minute))) if is_schedule(minute) => ("CronJob", owner),
        (kind, _) => (kind, &*name),
    };
    Some(Workload { kind: kind.into(), name: name.into() })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn convert(pod: Value) -> Option<Pod> {
        super::pod(&pod.to_string()).unwrap().object
    }

    #[test]
    fn pods_without_a_network_of_their_own_count_as_deleted() {
        assert_eq!(convert(json!({"status": {"phase": "Failed", "podIPs": [{"ip": "fd00::2"}]}})), None);
        assert_eq!(convert(json!({"spec": {"hostNetwork": true}})), None);
        assert_eq!(convert(json!({"metadata": {"name": "a"}, "spec": {"containers": 3}})), None);
    }

    #[test]
    fn a_static_pod_has_the_uid_that_the_runtime_knows() {
        let metadata = json!({"uid": "mirror", "annotations": {"kubernetes.io/config.mirror": "c0ffee"}});
        assert_eq!(&*convert(json!({"metadata": metadata})).unwrap().uid, "c0ffee");
    }

    #[test]
    fn sidecars_name_ports_and_other_init_containers_do_not() {
        let ports = |name: &str| json!([{"name": name, "containerPort": 80}, {"containerPort": 81}]);
        let init = json!([{"ports": ports("once")}, {"restartPolicy": "Always", "ports": ports("proxy")}]);
        let pod =
            convert(json!({"spec": {"containers": [{"ports": ports("http")}], "initContainers": init}}));
        assert_eq!(
            Vec::from_iter(pod.unwrap().profile.ports.iter().map(|port| &*port.name)),
            ["http", "proxy"]
        );
    }

    #[test]
    fn a_workload_is_the_controller_that_people_write() {
        for (kind, name, expected) in [
            ("ReplicaSet", "web-shop-5d9", "Deployment web-shop"),
            ("ReplicaSet", "web-shop", "ReplicaSet web-shop"),
            ("Job", "backup-29481120", "CronJob backup"),
            ("Job", "migrate-2", "Job migrate-2"),
        ] {
            let owners = json!([{"kind": kind, "name": name, "controller": true}]);
            let pod = convert(
                json!({"metadata": {"labels": {"pod-template-hash": "5d9"}, "ownerReferences": owners}}),
            );
            let Workload { kind, name } = pod.unwrap().workload.unwrap();
            assert_eq!(format!("{kind} {name}"), expected);
        }
    }
}
