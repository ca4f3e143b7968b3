//! A flow as the page shows it, cut to a bounded size.

use serde::Serialize;

use crate::place::{Kind, Path, Place};
use crate::text::text;
use bootlace_flows::api::flow::layer4::Protocol;
use bootlace_flows::api::flow::{self, Endpoint, Flow, TraceReason, layer7};
use bootlace_flows::api::nanoseconds;

const MOST_LABELS: usize = 12;
const MOST_POLICIES: usize = 20;

#[derive(Debug, Serialize)]
pub struct Row {
    /// Counts up in the order of arrival.
    pub id: u64,
    /// In Unix milliseconds.
    time: u64,
    node: String,
    pub verdict: Verdict,
    /// DNS or HTTP if it was read, else the transport.
    pub protocol: &'static str,
    /// The server's.
    pub port: u32,
    pub source: End,
    pub destination: End,
    pub service: Option<Place>,
    summary: String,
    explanation: Option<Explanation>,
    #[serde(skip)]
    pub transport: &'static str,
    #[serde(skip)]
    pub path: Path,
    #[serde(skip)]
    pub starts_connection: bool,
    /// The client's node has reported this connection too, and only that one knows the Service.
    #[serde(skip)]
    pub is_duplicate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Forwarded,
    Dropped,
    Audit,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Dropped => "dropped",
            Self::Audit => "audit",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct End {
    /// Of the pod or node, or in DNS.
    name: String,
    namespace: String,
    address: String,
    port: u32,
    workload: String,
    node: String,
    labels: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Explanation {
    cause: String,
    fix: String,
    policies: Vec<String>,
}

impl Row {
    pub fn new(id: u64, flow: &Flow) -> Self {
        let (nobody, no_addresses) = (Endpoint::default(), flow::Ip::default());
        let ip = flow.ip.as_ref().unwrap_or(&no_addresses);
        let (transport, source_port, destination_port) = transport(flow);
        let source = Side {
            endpoint: flow.source.as_ref().unwrap_or(&nobody),
            names: &flow.source_names,
            service: flow.source_service.as_ref(),
            address: &ip.source,
            port: source_port,
        };
        let destination = Side {
            endpoint: flow.destination.as_ref().unwrap_or(&nobody),
            names: &flow.destination_names,
            service: flow.destination_service.as_ref(),
            address: &ip.destination,
            port: destination_port,
        };
        let (client, server) =
            if flow.is_reply == Some(true) { (destination, source) } else { (source, destination) };
        let verdict = match flow.verdict() {
            flow::Verdict::Dropped => Verdict::Dropped,
            flow::Verdict::Audit => Verdict::Audit,
            flow::Verdict::Forwarded | flow::Verdict::Unknown => Verdict::Forwarded,
        };
        let service = server.service.map(Place::service);
        let backend = Place::server(server.endpoint, server.names);
        let led_nowhere = service.is_some()
            && verdict == Verdict::Dropped
            && ![Kind::Workload, Kind::Nodes].contains(&backend.kind);
        let path = Path {
            client: Place::client(client.endpoint),
            service: service.clone(),
            server: (!led_nowhere).then_some(backend),
        };
        let cause = flow.explanation.as_ref().map(|explanation| format!("; {}", explanation.cause));
        let summary = cause.and_then(|cause| flow.summary.strip_suffix(&cause)).unwrap_or(&flow.summary);
        Self {
            id,
            time: flow.time.map_or(0, nanoseconds) / 1_000_000,
            node: text(&flow.node_name),
            verdict,
            protocol: match flow.l7.as_ref().and_then(|l7| l7.record.as_ref()) {
                Some(layer7::Record::Dns(_)) => "DNS",
                Some(layer7::Record::Http(_)) => "HTTP",
                None => transport,
            },
            port: server.port,
            source: source.into(),
            destination: destination.into(),
            service,
            summary: text(summary),
            explanation: explanation(flow),
            transport,
            starts_connection: flow.trace_reason() == TraceReason::New,
            is_duplicate: match path.client.kind {
                Kind::Workload => client.endpoint.node != flow.node_name,
                // Only another node's pod can be too new to be known.
                kind => kind == Kind::Unknown,
            },
            path,
        }
    }

    pub fn has_the_ends_of(&self, other: &Self) -> bool {
        let same = |a: &End, b: &End| a.port == b.port && a.address == b.address;
        same(&self.source, &other.source)
            && same(&self.destination, &other.destination)
            && self.transport == other.transport
    }

    /// All that the table's filter searches, in lower case.
    pub fn words(&self) -> String {
        let end = |End { name, namespace, address, port, workload, labels, .. }: &End| {
            format!("{namespace}/{name} {address}:{port} {workload} {}", labels.join(" "))
        };
        let service = self.service.as_ref().map(|service| format!("{}/{}", service.namespace, service.name));
        let cause = self.explanation.as_ref().map_or("", |explanation| &explanation.cause);
        let (source, destination) = (end(&self.source), end(&self.destination));
        [&source, &destination, &service.unwrap_or_default(), self.protocol, &self.node, &self.summary, cause]
            .join(" ")
            .to_lowercase()
    }
}

/// What a flow says of one of its ends.
#[derive(Clone, Copy)]
struct Side<'a> {
    endpoint: &'a Endpoint,
    names: &'a [String],
    service: Option<&'a flow::Service>,
    address: &'a str,
    port: u32,
}

impl From<Side<'_>> for End {
    fn from(Side { endpoint, names, service, address, port }: Side<'_>) -> Self {
        let (namespace, name) = match (service, names) {
            _ if !endpoint.pod_name.is_empty() => (&*endpoint.namespace, &endpoint.pod_name),
            (Some(service), _) if endpoint.node.is_empty() => (&*service.namespace, &service.name),
            (_, [name, ..]) => ("", name),
            _ => ("", &endpoint.node),
        };
        let workload =
            endpoint.workloads.first().map(|workload| format!("{} {}", workload.kind, workload.name));
        let labels = endpoint.labels.iter().filter_map(|label| label.strip_prefix("k8s:"));
        let labels = labels.filter(|label| !label.starts_with("io.kubernetes.pod.namespace="));
        Self {
            name: text(name),
            namespace: text(namespace),
            address: text(address),
            port,
            workload: text(&workload.unwrap_or_default()),
            node: text(&endpoint.node),
            labels: labels.take(MOST_LABELS).map(text).collect(),
        }
    }
}

/// With the source's port and the destination's.
fn transport(flow: &Flow) -> (&'static str, u32, u32) {
    match flow.l4.as_ref().and_then(|l4| l4.protocol.as_ref()) {
        Some(Protocol::Tcp(tcp)) => ("TCP", tcp.source_port, tcp.destination_port),
        Some(Protocol::Udp(udp)) => ("UDP", udp.source_port, udp.destination_port),
        Some(Protocol::Sctp(sctp)) => ("SCTP", sctp.source_port, sctp.destination_port),
        Some(Protocol::IcmPv4(_) | Protocol::IcmPv6(_)) => ("ICMP", 0, 0),
        None => ("IP", 0, 0),
    }
}

fn explanation(flow: &Flow) -> Option<Explanation> {
    let flow::Explanation { cause, fix, .. } = flow.explanation.as_ref()?;
    let policies = flow.ingress_denied_by.iter().chain(&flow.egress_denied_by).take(MOST_POLICIES);
    let policies = policies.map(|policy| text(&format!("{}/{}", policy.namespace, policy.name))).collect();
    Some(Explanation { cause: text(cause), fix: text(fix), policies })
}
