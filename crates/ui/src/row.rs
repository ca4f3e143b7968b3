//! A flow as the page shows it, cut to a bounded size.

use std::net::{Ipv4Addr, SocketAddr};

use bootlace_flows::api::flow::layer4::Protocol;
use bootlace_flows::api::flow::{self, Endpoint, Flow, TraceReason, layer7};
use bootlace_flows::api::nanoseconds;
use serde::Serialize;

use crate::clock::{self, Millis};
use crate::place::{Kind, Path, Place};
use crate::ports::Port;
use crate::rule::{self, NAMESPACE_LABEL, Offer};
use crate::text::text;

const MOST_LABELS: usize = 12;
const MOST_POLICIES: usize = 20;
const ICMPV4_ECHO_REPLY: u32 = 0;
const ICMPV6_ECHO_REPLY: u32 = 129;

#[derive(Debug, Serialize)]
pub struct Row {
    /// Counts up in the order of arrival.
    pub id: u64,
    /// Names the flow across runs of the command.
    pub uuid: String,
    pub time: Millis,
    pub node: String,
    pub verdict: Verdict,
    /// DNS or HTTP if it was read, else the transport.
    pub protocol: &'static str,
    /// The server's.
    pub port: u16,
    pub source: End,
    pub destination: End,
    pub service: Option<Place>,
    /// Where the Service was dialled.
    pub frontend: Option<SocketAddr>,
    summary: String,
    pub explanation: Option<Explanation>,
    #[serde(skip)]
    pub client: SocketAddr,
    #[serde(skip)]
    pub server: SocketAddr,
    #[serde(skip)]
    pub http_status: Option<u32>,
    #[serde(skip)]
    pub transport: &'static str,
    #[serde(skip)]
    pub path: Path,
    #[serde(skip)]
    pub starts_connection: bool,
    /// It shows that no hook on the way drops this kind of connection.
    #[serde(skip)]
    pub got_through: bool,
    /// It shows that the server listens on its port.
    #[serde(skip)]
    pub proves_port: bool,
    /// Another node reports this connection too, and knows its client and its Service better.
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
    port: u16,
    workload: String,
    node: String,
    labels: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    cause: String,
    fix: String,
    policies: Vec<Policy>,
    pub rule: Option<Offer>,
}

#[derive(Debug, Serialize)]
struct Policy {
    kind: String,
    /// Empty for a policy of the whole cluster.
    namespace: String,
    name: String,
}

impl Row {
    pub fn new(id: u64, flow: &Flow) -> Self {
        let (nobody, no_addresses) = (Endpoint::default(), flow::Ip::default());
        let ip = flow.ip.as_ref().unwrap_or(&no_addresses);
        let (transport, [source_port, destination_port]) = transport(flow);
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
        let (protocol, http_status) = match flow.l7.as_ref().and_then(|l7| l7.record.as_ref()) {
            Some(layer7::Record::Dns(_)) => ("DNS", None),
            Some(layer7::Record::Http(http)) => ("HTTP", Some(http.code).filter(|code| *code != 0)),
            None => (transport, None),
        };
        let rule = rule::offer(flow, client.party(), server.party(), Port { number: server.port, transport });

        let starts_connection = flow.trace_reason() == TraceReason::New;
        // The client's node forwards what the server's node may yet drop.
        let is_last_hop = match path.server.as_ref().map(|server| server.kind) {
            Some(Kind::Workload) => server.endpoint.node == flow.node_name,
            kind => kind != Some(Kind::Unknown),
        };
        let got_through =
            verdict != Verdict::Dropped && (is_answer(flow) || starts_connection && is_last_hop);
        // Flows have no handshake of UDP or SCTP, so there a Service's word is taken for it.
        let proves_port = server.port != 0
            && verdict != Verdict::Dropped
            && (is_answer(flow) || transport != "TCP" && service.is_some());
        Self {
            id,
            uuid: text(&flow.uuid),
            time: clock::from_nanoseconds(flow.time.map_or(0, nanoseconds)),
            node: text(&flow.node_name),
            verdict,
            protocol,
            port: server.port,
            source: source.into(),
            destination: destination.into(),
            service,
            frontend: flow.frontend.parse().ok(),
            summary: text(summary),
            explanation: explanation(flow, rule),
            client: client.socket(),
            server: server.socket(),
            http_status,
            transport,
            starts_connection,
            got_through,
            proves_port,
            is_duplicate: match path.client.kind {
                Kind::Workload => client.endpoint.node != flow.node_name,
                Kind::Nodes => flow.forwarded_by_peer,
                // Only another node's pod can be too new to be known.
                kind => kind == Kind::Unknown,
            },
            path,
        }
    }

    pub fn port(&self) -> Port {
        Port { number: self.port, transport: self.transport }
    }

    /// All that the table's filter searches, in lower case.
    pub fn words(&self) -> String {
        let end = |End { name, namespace, address, port, workload, labels, .. }: &End| {
            format!("{namespace}/{name} {address}:{port} {workload} {}", labels.join(" "))
        };
        let frontend = self.frontend.map(|frontend| frontend.to_string()).unwrap_or_default();
        let service = self.service.as_ref().map(|it| format!("{}/{} {frontend}", it.namespace, it.name));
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
    port: u16,
}

impl<'a> Side<'a> {
    fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address.parse().unwrap_or(Ipv4Addr::UNSPECIFIED.into()), self.port)
    }

    fn party(&self) -> rule::Party<'a> {
        rule::Party { endpoint: self.endpoint, address: self.socket().ip() }
    }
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
        let labels = labels.filter(|label| label.split('=').next() != Some(NAMESPACE_LABEL));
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
fn transport(flow: &Flow) -> (&'static str, [u16; 2]) {
    let (name, ports) = match flow.l4.and_then(|l4| l4.protocol) {
        Some(Protocol::Tcp(tcp)) => ("TCP", [tcp.source_port, tcp.destination_port]),
        Some(Protocol::Udp(udp)) => ("UDP", [udp.source_port, udp.destination_port]),
        Some(Protocol::Sctp(sctp)) => ("SCTP", [sctp.source_port, sctp.destination_port]),
        Some(Protocol::IcmPv4(_) | Protocol::IcmPv6(_)) => ("ICMP", [0; 2]),
        None => ("IP", [0; 2]),
    };
    (name, ports.map(|port| port.try_into().unwrap_or(0)))
}

/// Whether the server accepts with this packet what the client sent. A reset or an ICMP error does not.
fn is_answer(flow: &Flow) -> bool {
    let accepts = match flow.l4.and_then(|l4| l4.protocol) {
        Some(Protocol::Tcp(tcp)) => tcp.flags.is_some_and(|flags| flags.syn && flags.ack),
        Some(Protocol::IcmPv4(icmp)) => icmp.r#type == ICMPV4_ECHO_REPLY,
        Some(Protocol::IcmPv6(icmp)) => icmp.r#type == ICMPV6_ECHO_REPLY,
        _ => false,
    };
    flow.is_reply == Some(true) && (accepts || flow.l7.is_some())
}

fn explanation(flow: &Flow, rule: Option<Offer>) -> Option<Explanation> {
    let flow::Explanation { cause, fix, .. } = flow.explanation.as_ref()?;
    let policy = |policy: &flow::Policy| Policy {
        kind: text(&policy.kind),
        namespace: text(&policy.namespace),
        name: text(&policy.name),
    };
    let policies = flow.ingress_denied_by.iter().chain(&flow.egress_denied_by).take(MOST_POLICIES);
    Some(Explanation { cause: text(cause), fix: text(fix), policies: policies.map(policy).collect(), rule })
}
