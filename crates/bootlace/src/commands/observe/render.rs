//! Flows and notices of losses and nodes, as lines for a terminal.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use bootlace_flows::api::flow::layer4::Protocol;
use bootlace_flows::api::flow::{Endpoint, Flow, LostEventSource, Service};
use bootlace_flows::api::observer::GetFlowsResponse;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use bootlace_flows::api::relay::NodeState;
use bootlace_inspect::text::count;

#[derive(Default)]
pub struct Narrator {
    /// The reasons whose fix has been given.
    advised: BTreeSet<String>,
    nodes: BTreeMap<String, NodeState>,
}

impl Narrator {
    /// One line, and for the first drop of its kind another with the fix.
    pub fn flow(&mut self, flow: &Flow) -> impl Iterator<Item = String> {
        let advice = flow.explanation.as_ref().filter(|why| self.advised.insert(why.reason.clone()));
        [line(flow)].into_iter().chain(advice.map(|why| format!("  fix: {}", why.fix)))
    }

    /// What is to be said of a response that is no flow.
    pub fn aside(&mut self, response: &GetFlowsResponse) -> Option<String> {
        match response.response_types.as_ref()? {
            ResponseTypes::Flow(_) => None,
            ResponseTypes::LostEvents(loss) => {
                let why = match loss.source() {
                    LostEventSource::HubbleRingBuffer => "they came faster than this command read them",
                    _ => "its agent could not record them in time",
                };
                let events = count(loss.num_events_lost as usize, "event");
                Some(format!("warning: node {} lost {events}: {why}", response.node_name))
            }
            ResponseTypes::NodeStatus(status) => {
                let node = status.node_names.first()?;
                match (self.nodes.insert(node.clone(), status.state_change()), status.state_change()) {
                    (_, NodeState::NodeUnavailable) => {
                        Some(format!("warning: the flows of node {node} are missing: {}", status.message))
                    }
                    (_, NodeState::NodeGone) => Some(format!("note: node {node} has left the cluster")),
                    (Some(_), _) => Some(format!("note: node {node} is back")),
                    (None, _) => None,
                }
            }
        }
    }

    pub fn misses_a_node(&self) -> bool {
        self.nodes.values().any(|state| *state == NodeState::NodeUnavailable)
    }
}

/// The client is always on the left.
fn line(flow: &Flow) -> String {
    let ports = match flow.l4.and_then(|l4| l4.protocol) {
        Some(Protocol::Tcp(tcp)) => [tcp.source_port, tcp.destination_port].map(Some),
        Some(Protocol::Udp(ports) | Protocol::Sctp(ports)) => {
            [ports.source_port, ports.destination_port].map(Some)
        }
        _ => [None; 2],
    };
    let ip = flow.ip.clone().unwrap_or_default();
    let source = end(&ip.source, ports[0], &flow.source, &flow.source_names, &flow.source_service);
    let destination =
        end(&ip.destination, ports[1], &flow.destination, &flow.destination_names, &flow.destination_service);
    let way =
        if flow.reply { format!("{destination} <- {source}") } else { format!("{source} -> {destination}") };
    let time = flow.time.unwrap_or_default();
    let seconds = time.seconds.rem_euclid(24 * 3600);
    let (hour, minute, second, milli) =
        (seconds / 3600, seconds / 60 % 60, seconds % 60, time.nanos / 1_000_000);
    let (node, verdict) = (&flow.node_name, flow.verdict().as_str_name());
    format!("{hour:02}:{minute:02}:{second:02}.{milli:03}Z {node} {verdict:9} {way}  {}", flow.summary)
}

fn end(
    ip: &str,
    port: Option<u32>,
    who: &Option<Endpoint>,
    names: &[String],
    service: &Option<Service>,
) -> String {
    let with_port = |host: &str| match (host.parse::<IpAddr>(), port) {
        (Ok(address), Some(port)) => SocketAddr::new(address, port as u16).to_string(),
        (_, Some(port)) => format!("{host}:{port}"),
        (_, None) => host.into(),
    };
    let place = match (who, names.first()) {
        (Some(pod), _) if !pod.pod_name.is_empty() => {
            with_port(&format!("{}/{}", pod.namespace, pod.pod_name))
        }
        (Some(node), _) if !node.node.is_empty() => format!("{} (node {})", with_port(ip), node.node),
        (_, Some(name)) => format!("{} ({name})", with_port(ip)),
        _ => with_port(ip),
    };
    match service {
        Some(Service { namespace, name }) => format!("{place} (Service {namespace}/{name})"),
        None => place,
    }
}
