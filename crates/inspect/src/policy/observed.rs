//! The distinct connections in a stream of flows.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::net::IpAddr;

use bootlace_flows::api::flow::layer4::Protocol as Layer4;
use bootlace_flows::api::flow::{Endpoint, Flow, Verdict};
use bootlace_model::net::Protocol;
use bootlace_model::objects::Name;
use bootlace_model::policy::Direction;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub address: IpAddr,
    pub pod: Option<Pod>,
    /// Empty outside the cluster.
    pub node: String,
    /// That by which the client looked it up.
    pub dns_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pod {
    pub name: Name,
    /// Its own name if it has no owner.
    pub workload: String,
    pub labels: BTreeMap<String, String>,
}

/// A connection as the policies of one of its ends see it. Services and SNAT can make the two views differ.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub client: End,
    pub server: End,
    pub port: (u16, Protocol),
    pub direction: Direction,
}

/// Client and server, with their ports.
type Key = ([IpAddr; 2], [u16; 2], Protocol);

#[derive(Default)]
pub struct Observed {
    passed: BTreeMap<Connection, BTreeSet<u16>>,
    dropped: HashSet<Key>,
    /// Flows of protocols without ports.
    pub others: usize,
}

impl Observed {
    pub fn add(&mut self, flow: &Flow) {
        let (ports, protocol) = match flow.l4.and_then(|l4| l4.protocol) {
            Some(Layer4::Tcp(it)) => ([it.source_port, it.destination_port], Protocol::Tcp),
            Some(Layer4::Udp(it)) => ([it.source_port, it.destination_port], Protocol::Udp),
            Some(Layer4::Sctp(it)) => ([it.source_port, it.destination_port], Protocol::Sctp),
            _ => return self.others += usize::from(flow.verdict() != Verdict::Dropped),
        };
        let ip = flow.ip.clone().unwrap_or_default();
        let source = End::new(&ip.source, flow.source.as_ref(), &flow.source_names);
        let destination = End::new(&ip.destination, flow.destination.as_ref(), &flow.destination_names);
        let (Some(source), Some(destination)) = (source, destination) else { return };
        let mut ends = [(source, ports[0] as u16), (destination, ports[1] as u16)];
        if flow.reply {
            ends.reverse();
        }
        let [(client, from), (server, to)] = ends;
        if flow.verdict() == Verdict::Dropped {
            self.dropped.insert(([client.address, server.address], [from, to], protocol));
            return;
        }
        for (direction, own) in [(Direction::Egress, &client), (Direction::Ingress, &server)] {
            if own.node == flow.node_name {
                let connection = Connection {
                    client: client.clone(),
                    server: server.clone(),
                    port: (to, protocol),
                    direction,
                };
                self.passed.entry(connection).or_default().insert(from);
            }
        }
    }

    /// Those that no node dropped, each with how often it was made.
    pub fn connections(&self) -> impl Iterator<Item = (&Connection, usize)> {
        let counted = self.passed.iter().map(|(it, client_ports)| {
            let key = |from: u16| ([it.client.address, it.server.address], [from, it.port.0], it.port.1);
            (it, client_ports.iter().filter(|from| !self.dropped.contains(&key(**from))).count())
        });
        counted.filter(|(_, count)| *count > 0)
    }
}

impl Connection {
    /// The end whose view this is, and its peer.
    pub fn ends(&self) -> (&End, &End) {
        match self.direction {
            Direction::Egress => (&self.client, &self.server),
            Direction::Ingress => (&self.server, &self.client),
        }
    }
}

impl End {
    fn new(address: &str, endpoint: Option<&Endpoint>, names: &[String]) -> Option<Self> {
        let Endpoint { namespace, pod_name, labels, workloads, node, .. } = endpoint?;
        let labels = labels.iter().filter_map(|label| label.strip_prefix("k8s:"));
        let labels = labels.map(|label| label.split_once('=').unwrap_or((label, "")));
        let pod = (!pod_name.is_empty()).then(|| Pod {
            name: Name::new(namespace, pod_name),
            workload: workloads.first().map_or(pod_name, |workload| &workload.name).clone(),
            labels: labels
                .filter(|(key, _)| *key != "io.kubernetes.pod.namespace")
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        });
        Some(Self {
            address: address.parse().ok()?,
            pod,
            node: node.clone(),
            dns_name: names.first().cloned(),
        })
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pod, &self.dns_name) {
            (Some(pod), _) => write!(f, "{}/{}", pod.name.namespace, pod.workload),
            (None, Some(name)) => f.write_str(name),
            (None, None) if self.node.is_empty() => write!(f, "{}", self.address),
            (None, None) => write!(f, "node {}", self.node),
        }
    }
}
