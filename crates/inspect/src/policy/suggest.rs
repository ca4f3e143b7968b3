//! `bootlace policy suggest`: the least policies that allow what was observed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bootlace_model::dns_patterns::Pattern;
use bootlace_model::net::{Family, Protocol};
use bootlace_model::policy::Direction;
use ipnet::IpNet;
use serde_json::{Value, json};

use super::objects::NAME_LABEL;
use super::observed::{End, Observed, Pod};
use crate::text::count;

/// A port that more outside clients than this have reached is taken for public.
const MOST_CLIENTS: usize = 16;
/// Labels that differ between a workload's pods, or from one release to the next.
const VOLATILE: [&str; 11] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "job-completion-index",
    "pod-name",
    "pod-index",
    "rollouts-pod-template-hash",
    "version",
    "chart",
];

type Selector = BTreeMap<String, String>;
type Port = (u16, Protocol);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Peer {
    Pods { namespace: Box<str>, selector: Selector },
    Range(IpNet),
    Name(String),
}

#[derive(Default)]
struct Workload {
    name: String,
    rules: BTreeMap<(Direction, Port), BTreeSet<Peer>>,
}

pub struct Suggestion {
    pub policies: Vec<Value>,
    pub notes: BTreeSet<String>,
}

pub fn suggest(observed: &Observed, namespace: &str) -> Suggestion {
    let (mut workloads, mut notes) = (BTreeMap::<Selector, Workload>::new(), BTreeSet::new());
    let mut selector = |pod: &Pod| {
        let is_lasting = |key: &str| !VOLATILE.contains(&key.rsplit('/').next().unwrap_or(key));
        let labels: Selector = pod.labels.clone().into_iter().filter(|(key, _)| is_lasting(key)).collect();
        if labels.is_empty() {
            notes.insert(format!("{} has no lasting label, so it stands for its whole namespace", pod.name));
        }
        labels
    };
    for (connection, _) in observed.connections() {
        let (own, peer) = connection.ends();
        let Some(pod) = own.pod.as_ref().filter(|pod| *pod.name.namespace == *namespace) else { continue };
        let workload = workloads.entry(selector(pod)).or_default();
        workload.name.clone_from(&pod.workload);
        let peer = match peer {
            End { pod: Some(pod), .. } => {
                Peer::Pods { namespace: pod.name.namespace.as_str().into(), selector: selector(pod) }
            }
            End { dns_name: Some(name), .. } if !name.contains('*') && Pattern::new(name).is_some() => {
                Peer::Name(name.clone())
            }
            End { address, .. } => Peer::Range((*address).into()),
        };
        workload.rules.entry((connection.direction, connection.port)).or_default().insert(peer);
    }

    let (mut policies, mut taken) = (Vec::new(), BTreeMap::<String, usize>::new());
    for (selector, mut workload) in workloads {
        notes.extend(workload.open_public_ports());
        let uses = taken.entry(workload.name.clone()).and_modify(|uses| *uses += 1).or_insert(1);
        let name = if *uses > 1 { format!("{}-{uses}", workload.name) } else { workload.name.clone() };
        let metadata = json!({"name": name, "namespace": namespace});
        policies.push(workload.network_policy(&metadata, &selector, namespace));
        policies.extend(workload.policy_by_name(&metadata, &selector));
    }
    if observed.others > 0 {
        notes.insert(format!(
            "ICMP and other protocols without ports are left out: {}",
            count(observed.others, "flow")
        ));
    }
    Suggestion { policies, notes }
}

impl Workload {
    /// Returns a note for each.
    fn open_public_ports(&mut self) -> Vec<String> {
        let mut notes = Vec::new();
        for ((_, (port, protocol)), peers) in
            self.rules.iter_mut().filter(|((it, _), _)| *it == Direction::Ingress)
        {
            let address = |peer: &Peer| if let Peer::Range(range) = peer { Some(range.addr()) } else { None };
            let clients: Vec<IpAddr> = peers.iter().filter_map(address).collect();
            if clients.len() > MOST_CLIENTS {
                peers.retain(|peer| address(peer).is_none());
                peers.extend(clients.iter().map(|client| Peer::Range(Family::of(*client).everything())));
                notes.push(format!(
                    "{} addresses reached {} on {port}/{protocol}, so all may",
                    clients.len(),
                    self.name
                ));
            }
        }
        notes
    }

    /// Peers with the same ports share a rule.
    fn rules(&self, wanted: Direction, by_name: bool) -> BTreeMap<Vec<Port>, Vec<&Peer>> {
        let mut ports_of = BTreeMap::<_, Vec<_>>::new();
        for ((_, port), peers) in self.rules.iter().filter(|((direction, _), _)| *direction == wanted) {
            let peers = peers.iter().filter(|peer| matches!(peer, Peer::Name(_)) == by_name);
            peers.for_each(|peer| ports_of.entry(peer).or_default().push(*port));
        }
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        ports_of.into_iter().for_each(|(peer, ports)| rules.entry(ports).or_default().push(peer));
        rules
    }

    fn network_policy(&self, metadata: &Value, selector: &Selector, own_namespace: &str) -> Value {
        let rules = |direction, field: &str| {
            let rule = |(ports, peers): (Vec<Port>, Vec<&Peer>)| {
                let ports = ports.iter().map(|(port, protocol)| json!({"port": port, "protocol": protocol}));
                let peers = peers.iter().map(|peer| peer.written(own_namespace));
                json!({field: Value::from_iter(peers), "ports": Value::from_iter(ports)})
            };
            Value::from_iter(self.rules(direction, false).into_iter().map(rule))
        };
        let spec = json!({
            "podSelector": {"matchLabels": selector},
            "policyTypes": ["Ingress", "Egress"],
            "ingress": rules(Direction::Ingress, "from"),
            "egress": rules(Direction::Egress, "to"),
        });
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
    }

    /// A NetworkPolicy knows no names.
    fn policy_by_name(&self, metadata: &Value, selector: &Selector) -> Option<Value> {
        let rule = |(ports, peers): (Vec<Port>, Vec<&Peer>)| {
            let ports =
                ports.iter().map(|(port, protocol)| json!({"port": port.to_string(), "protocol": protocol}));
            let names = peers.iter().map(|peer| peer.written(""));
            json!({"toFQDNs": Value::from_iter(names), "toPorts": [{"ports": Value::from_iter(ports)}]})
        };
        let rules: Vec<_> = self.rules(Direction::Egress, true).into_iter().map(rule).collect();
        let spec = (!rules.is_empty())
            .then(|| json!({"endpointSelector": {"matchLabels": selector}, "egress": rules}))?;
        Some(
            json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": metadata, "spec": spec}),
        )
    }
}

impl Peer {
    fn written(&self, own_namespace: &str) -> Value {
        match self {
            Self::Pods { namespace, selector } if **namespace == *own_namespace => {
                json!({"podSelector": {"matchLabels": selector}})
            }
            Self::Pods { namespace, selector } => json!({
                "namespaceSelector": {"matchLabels": {NAME_LABEL: namespace}},
                "podSelector": {"matchLabels": selector},
            }),
            Self::Range(range) => json!({"ipBlock": {"cidr": range}}),
            Self::Name(name) => json!({"matchName": name}),
        }
    }
}
