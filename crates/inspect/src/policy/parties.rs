//! Finds the pod, node or outsider that the user means.

use std::net::IpAddr;

use anyhow::{Context, bail};
use bootlace_cluster::convert;
use bootlace_model::objects::{Change, Name, Workload};
use bootlace_model::policy::path::{Network, Party};
use serde_json::{Value, json};

use super::objects::{Objects, WORKLOADS, converted, items, placeholder, text, why_unread};
use super::query::Target;

pub struct Found {
    pub label: String,
    /// Its address is not chosen yet, since the other end has a say in the family.
    pub party: Party,
    pub addresses: Vec<IpAddr>,
    pub is_host_network: bool,
}

/// Adds a pod that is only a template to the network's directory.
pub fn find(objects: &Objects, network: &mut Network, target: &Target) -> anyhow::Result<Found> {
    let (name, kind) = match target {
        Target::Address(address) => return at_address(objects, network, *address),
        Target::Domain(name) => {
            return Ok(Found {
                label: name.clone(),
                party: Party::default(),
                addresses: Vec::new(),
                is_host_network: false,
            });
        }
        Target::Named { name, kind } => (name, kind.as_deref()),
    };
    let (label, pod) = named(objects, name, kind)?;
    if let Some(word) = placeholder(&pod["metadata"]["labels"]) {
        bail!("{label} has the label {word:?}; correct it, or if this is a template, render it first");
    }
    let mut party = Party { node: pod["spec"]["nodeName"].as_str().map(Box::from), ..Party::default() };
    let is_host_network = is_host_network(&pod);
    if !is_host_network {
        let name = Name::new(&name.namespace, text(&pod, "/metadata/name"));
        let pod = converted(&pod, convert::pod).with_context(|| {
            format!(
                "{label} has finished or is malformed; label values must be quoted text, and ports numbers"
            )
        })?;
        network.ipcache.apply_pod(Change::Applied(name.clone(), pod));
        party.pod = Some(name);
    }
    Ok(Found { label, party, addresses: addresses(&pod), is_host_network })
}

pub fn label(party: &Party) -> String {
    match party {
        Party { pod: Some(pod), .. } => format!("pod {pod}"),
        Party { node: Some(node), .. } => format!("node {node}"),
        Party { address, .. } => address.map(|address| address.to_string()).unwrap_or_default(),
    }
}

pub fn is_host_network(pod: &Value) -> bool {
    pod["spec"]["hostNetwork"] == true
}

/// Fails if files hold versions of a pod that policies could tell apart.
pub fn ensure_one_version(objects: &Objects, pod: &Name) -> anyhow::Result<()> {
    objects.agreed("Pod", pod, visible).map(drop)
}

fn at_address(objects: &Objects, network: &Network, address: IpAddr) -> anyhow::Result<Found> {
    let party = network.party_at(address);
    if party.is_outsider() {
        let word = address.to_string();
        let has_it = |text: &str| {
            text.split(|c: char| !c.is_ascii_hexdigit() && !".:".contains(c)).any(|it| it == word)
        };
        let could_hold = |kind: &str| ["", "Pod", "Node", "Service"].contains(&kind.trim_end_matches("List"));
        let unread = objects
            .unread
            .iter()
            .filter(|it| could_hold(text(&it.object, "/kind")))
            .find(|it| it.unread.as_ref().and_then(|unread| unread.text.as_deref()).is_some_and(has_it));
        if let Some(cause) = unread.and_then(why_unread) {
            bail!("{cause}. It could tell who has {address}, so there is no verdict");
        }
    }
    Ok(Found { label: label(&party), party, addresses: vec![address], is_host_network: false })
}

/// A workload stands for one of its running pods, or else for the pod that it would make.
pub fn named(objects: &Objects, name: &Name, wanted: Option<&str>) -> anyhow::Result<(String, Value)> {
    let is_wanted = |kind: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(kind));
    if is_wanted("Pod")
        && let Some(pod) = most_telling(objects, "Pod", name, Value::clone)?
    {
        return Ok((format!("pod {name}"), pod));
    }

    let mut owned = Vec::new();
    for (pod, manifest) in objects.of_kind("Pod").filter(|(pod, _)| pod.namespace == name.namespace) {
        let owner = owners(objects, &manifest.object)
            .into_iter()
            .find(|it| *it.name == name.name && is_wanted(&it.kind));
        owned.extend(owner.map(|owner| (owner.kind, pod, &manifest.object)));
    }
    let mut kinds = WORKLOADS.map(|(kind, _)| kind).to_vec();
    kinds.retain(|kind| is_wanted(kind) && !objects.versions(kind, name).is_empty());
    if kinds.is_empty() {
        kinds.extend(owned.iter().map(|(kind, ..)| &**kind));
    }
    let mut kinds = kinds.into_iter();
    let Some(kind) = kinds.next() else { bail!("{}", not_found(objects, name)) };
    if let Some(other) = kinds.find(|other| *other != kind) {
        bail!("{name} is both a {kind} and a {other}; write {}/{kind}/{}", name.namespace, name.name);
    }

    let owned: Vec<_> = owned.iter().filter(|(owner, ..)| **owner == *kind).collect();
    let living = || {
        owned
            .iter()
            .copied()
            .filter(|(.., pod)| !matches!(text(pod, "/status/phase"), "Succeeded" | "Failed"))
    };
    let as_pod = |(_, pod, object): &(_, &Name, &Value)| (format!("pod {pod}"), (*object).clone());
    if let Some(running) = living().find(|(.., pod)| !addresses(pod).is_empty()) {
        return Ok(as_pod(running));
    }
    if let Some(pod) = most_telling(objects, kind, name, |workload| pod_from_template(kind, name, workload))?
    {
        return Ok((format!("{kind} {name}"), pod));
    }
    if let Some(pending) = living().next() {
        return Ok(as_pod(pending));
    }
    // Its next pod will be like the last, but for the node and the address.
    let (.., last) = owned.last().context("it has no pod")?;
    let mut pod = pod_from_template(kind, name, &json!({"spec": {"template": last}}));
    pod["spec"].as_object_mut().map(|spec| spec.remove("nodeName"));
    Ok((format!("{kind} {name}"), pod))
}

/// The pod that an object is or makes. A version that sets nothing which policies see is a patch, and is passed over.
fn most_telling(
    objects: &Objects,
    kind: &str,
    name: &Name,
    pod_of: impl Fn(&Value) -> Value,
) -> anyhow::Result<Option<Value>> {
    let agreed = objects.agreed(kind, name, |object| visible(&pod_of(object)))?;
    let manifest = agreed.map(|(manifest, _)| manifest).or(objects.versions(kind, name).first());
    Ok(manifest.map(|manifest| pod_of(&manifest.object)))
}

/// What a verdict can depend on, if the pod has any of it.
fn visible(pod: &Value) -> Option<Value> {
    let is_named = |port: &&Value| port["name"].is_string();
    let port = |port: &Value| {
        json!([port["name"], port["containerPort"], port["protocol"].as_str().unwrap_or("TCP")])
    };
    let ports: Vec<_> = container_ports(pod).filter(is_named).map(port).collect();
    let labels = pod["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    let (addresses, is_host_network) = (addresses(pod), is_host_network(pod));
    let is_blank = labels.is_empty() && ports.is_empty() && addresses.is_empty() && !is_host_network;
    let account = pod["spec"]["serviceAccountName"].as_str().unwrap_or("default");
    (!is_blank).then(|| json!([labels, ports, addresses, is_host_network, account]))
}

pub fn container_ports(pod: &Value) -> impl Iterator<Item = &Value> {
    let containers = ["containers", "initContainers"].into_iter().flat_map(|list| items(&pod["spec"][list]));
    containers.flat_map(|container| items(&container["ports"]))
}

/// A pod's owner, after that owner's own: a Deployment, then its ReplicaSet.
fn owners(objects: &Objects, pod: &Value) -> Vec<Workload> {
    let owner_of = |object: &Value| {
        let references = items(&object["metadata"]["ownerReferences"]);
        let owner = references.iter().find(|owner| owner["controller"] == true).or(references.first())?;
        Some(Workload { kind: text(owner, "/kind").into(), name: text(owner, "/name").into() })
    };
    let Some(owner) = owner_of(pod).filter(|owner| &*owner.kind != "Node") else { return Vec::new() };
    let above = match objects.versions(&owner.kind, &Name::new(text(pod, "/metadata/namespace"), &owner.name))
    {
        [manifest, ..] => owner_of(&manifest.object),
        [] => {
            let reference = json!({"kind": owner.kind, "name": owner.name, "controller": true});
            let metadata = json!({"labels": pod["metadata"]["labels"], "ownerReferences": [reference]});
            converted(&json!({"metadata": metadata}), convert::pod).and_then(|pod| pod.workload)
        }
    };
    above.filter(|above| above.name != owner.name).into_iter().chain([owner]).collect()
}

fn not_found(objects: &Objects, name: &Name) -> String {
    let kinds: Vec<_> = WORKLOADS.iter().map(|(kind, _)| *kind).chain(["Pod"]).collect();
    let mut all = kinds.iter().flat_map(|kind| objects.of_kind(kind).map(move |(other, _)| (kind, other)));
    let elsewhere = all.find(|(_, other)| other.name == name.name);
    let hint = elsewhere.map(|(kind, other)| format!(", only {kind} {other}")).unwrap_or_default();
    match objects.unread_like(&[&kinds[..], &["", "List", "PodList"]].concat(), &name.name) {
        Some(cause) if hint.is_empty() => format!("there is no pod or workload {name}, unless in {cause}"),
        _ => format!(
            "there is no pod or workload {name}{hint}; manifests without a namespace take that of --namespace"
        ),
    }
}

fn addresses(pod: &Value) -> Vec<IpAddr> {
    items(&pod["status"]["podIPs"]).iter().filter_map(|entry| text(entry, "/ip").parse().ok()).collect()
}

fn pod_from_template(kind: &str, name: &Name, workload: &Value) -> Value {
    let spec = workload.pointer("/spec/jobTemplate/spec").unwrap_or(&workload["spec"]);
    let mut labels = spec["template"]["metadata"]["labels"].as_object().cloned().unwrap_or_default();
    if kind == "Job" {
        labels.extend(["job-name", "batch.kubernetes.io/job-name"].map(|key| (key.into(), json!(name.name))));
    }
    let metadata =
        json!({"namespace": name.namespace, "name": format!("{kind}/{}", name.name), "labels": labels});
    json!({"metadata": metadata, "spec": spec["template"]["spec"].as_object().cloned().unwrap_or_default()})
}
