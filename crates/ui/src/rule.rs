//! The NetworkPolicy that would allow a dropped connection, and no more than its flow shows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bootlace_flows::api::flow::{DropReason, Endpoint, Flow, TrafficDirection};
use ipnet::IpNet;
use serde::Serialize;

use crate::ports::Port;

/// Hubble's `POLICY_DENY`: a rule denies it, where `POLICY_DENIED` means that none allows it.
pub const EXPLICIT_DENY: u32 = 181;
pub const NAMESPACE_LABEL: &str = "io.kubernetes.pod.namespace";
const MOST_LABELS: usize = 8;
/// These differ between a workload's pods, or change with its next release.
const UNSTABLE_LABELS: [&str; 14] = [
    "app.kubernetes.io/version",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "batch.kubernetes.io/job-name",
    "chart",
    "controller-revision-hash",
    "controller-uid",
    "helm.sh/chart",
    "job-name",
    "pod-template-generation",
    "pod-template-hash",
    "statefulset.kubernetes.io/pod-name",
    "version",
];

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Offer {
    /// A whole manifest.
    Yaml(String),
    WhyNot(&'static str),
}

/// One end of the connection.
#[derive(Clone, Copy)]
pub struct Party<'a> {
    pub endpoint: &'a Endpoint,
    pub address: IpAddr,
}

/// `None` unless policy dropped the flow.
pub fn offer(flow: &Flow, client: Party, server: Party, port: Port) -> Option<Offer> {
    if flow.drop_reason == EXPLICIT_DENY {
        return Some(Offer::WhyNot("a rule denies this outright, so change that rule and add none"));
    }
    if flow.drop_reason != DropReason::PolicyDenied as u32 || flow.is_reply == Some(true) {
        return None;
    }
    let manifest = match flow.traffic_direction() {
        TrafficDirection::Ingress => manifest(["Ingress", "from"], server, client, port),
        TrafficDirection::Egress => manifest(["Egress", "to"], client, server, port),
        TrafficDirection::Unknown => return None,
    };
    Some(manifest.map_or_else(Offer::WhyNot, Offer::Yaml))
}

fn manifest(
    [policy_type, preposition]: [&str; 2],
    subject: Party,
    peer: Party,
    Port { number, transport }: Port,
) -> Result<String, &'static str> {
    if number == 0 {
        return Err(
            "a NetworkPolicy can name only TCP, UDP and SCTP ports; a rule without ports would open them all",
        );
    }
    let (namespace, direction) = (&subject.endpoint.namespace, policy_type.to_lowercase());
    let pods = match_labels(subject.endpoint, 4)?;
    let (peer_name, peers) = match peer.endpoint {
        pod if pod.namespace == *namespace => {
            (workload(pod).into(), format!("podSelector:\n{}", match_labels(pod, 12)?))
        }
        pod if !pod.namespace.is_empty() => {
            let label = ("kubernetes.io/metadata.name", &*pod.namespace);
            let (namespaces, pods) = (selector([label].into(), 12)?, match_labels(pod, 12)?);
            let name = format!("{}-{}", pod.namespace, workload(pod));
            (name, format!("namespaceSelector:\n{namespaces}\n          podSelector:\n{pods}"))
        }
        other if other.labels == ["reserved:unknown"] => return Err(UNKNOWN_POD),
        _ => {
            let block = format!("ipBlock:\n            cidr: \"{}\"", IpNet::from(peer.address));
            (peer.address.to_string(), block)
        }
    };
    let name = ["allow", workload(subject.endpoint), preposition, &peer_name, transport, &number.to_string()];
    Ok(format!(
        "apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {name}
  namespace: {namespace}
spec:
  podSelector:
{pods}
  policyTypes: [{policy_type}]
  {direction}:
    - {preposition}:
        - {peers}
      ports:
        - protocol: {transport}
          port: {number}
",
        name = object_name(name),
        namespace = scalar(namespace)?,
    ))
}

const UNKNOWN_POD: &str = "no known pod has one of these addresses, so no rule can select it";

fn workload(pod: &Endpoint) -> &str {
    pod.workloads.first().map_or(&pod.pod_name, |workload| &workload.name)
}

/// Selects the pod's workload. An empty selector would take the whole namespace, so there is none.
fn match_labels(pod: &Endpoint, indent: usize) -> Result<String, &'static str> {
    if pod.pod_name.is_empty() {
        return Err(UNKNOWN_POD);
    }
    let own = pod.labels.iter().filter_map(|label| label.strip_prefix("k8s:"));
    let own = own.map(|label| label.split_once('=').unwrap_or((label, "")));
    let mut stable: Vec<_> =
        own.filter(|(key, _)| *key != NAMESPACE_LABEL && !UNSTABLE_LABELS.contains(key)).collect();
    if stable.is_empty() {
        return Err("one of these pods has no lasting label to select it by; give its template one");
    }
    // Of too many, keep those that name the application.
    stable.sort_by_key(|(key, _)| !key.starts_with("app") && *key != "k8s-app");
    selector(stable.into_iter().take(MOST_LABELS).collect(), indent)
}

fn selector(labels: BTreeMap<&str, &str>, indent: usize) -> Result<String, &'static str> {
    let mut text = format!("{:indent$}matchLabels:", "");
    for (key, value) in labels {
        text += &format!("\n{:indent$}  {}: {}", "", scalar(key)?, scalar(value)?);
    }
    Ok(text)
}

/// A name or label as a YAML string. What the API server would not have stored is refused rather than escaped.
fn scalar(text: &str) -> Result<String, &'static str> {
    const LONGEST_KEY: usize = 253 + 1 + 63;
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    if text.len() > LONGEST_KEY || !text.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it)) {
        return Err("a name or label in this flow is not valid in Kubernetes");
    }
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && !KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(text));
    Ok(if is_plain { text.into() } else { format!("\"{text}\"") })
}

/// Valid whatever the words hold, provided that the first and the last are.
fn object_name(words: [&str; 6]) -> String {
    let spell = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    words.map(|word| word.chars().take(100).map(spell).collect::<String>()).join("-")
}
