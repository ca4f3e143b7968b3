//! Flows as the agents report them, and a server to show them.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread;

use tokio::sync::oneshot;

use crate::clock;
use crate::traffic::Traffic;
use crate::{Board, LoadBalancer, NodeHealth, Server, Survey};
use bootlace_flows::api::flow::{
    self, DropReason, Endpoint, Flow, TraceReason, TrafficDirection, Verdict, layer4,
};
use bootlace_flows::api::observer::GetFlowsResponse;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use bootlace_flows::api::relay::{NodeState, NodeStatusEvent};
use bootlace_flows::api::{now, timestamp};
use bootlace_model::report::{Report, SessionReport, VipReport};

/// A pod on n1 of the workload `namespace/name`.
pub fn pod(workload: &str) -> Endpoint {
    let (namespace, name) = workload.split_once('/').unwrap();
    Endpoint {
        namespace: namespace.into(),
        pod_name: format!("{name}-7d9c5-x2k4p"),
        workloads: vec![flow::Workload { name: name.into(), kind: "Deployment".into() }],
        labels: vec![format!("k8s:app={name}")],
        node: "n1".into(),
        ..Endpoint::default()
    }
}

/// The start of a connection through the Service that has the server's name.
pub fn call(client: &str, server: &str) -> Flow {
    let (namespace, name) = server.split_once('/').unwrap();
    let tcp = flow::Tcp { source_port: 40000, destination_port: 8080, flags: None };
    Flow {
        time: Some(timestamp(now())),
        uuid: fastrand::u64(..).to_string(),
        node_name: "n1".into(),
        verdict: Verdict::Forwarded.into(),
        trace_reason: TraceReason::New.into(),
        ip: Some(flow::Ip { source: "10.42.0.5".into(), destination: "10.42.0.7".into(), ip_version: 1 }),
        l4: Some(flow::Layer4 { protocol: Some(layer4::Protocol::Tcp(tcp)) }),
        source: Some(pod(client)),
        destination: Some(pod(server)),
        destination_service: Some(flow::Service { namespace: namespace.into(), name: name.into() }),
        frontend: "10.43.0.9:80".into(),
        summary: "TCP Flags: SYN".into(),
        ..Flow::default()
    }
}

/// Straight to that TCP port of the server.
pub fn on_port(port: u32, flow: Flow) -> Flow {
    let tcp = flow::Tcp { source_port: 40000, destination_port: port, flags: None };
    let l4 = Some(flow::Layer4 { protocol: Some(layer4::Protocol::Tcp(tcp)) });
    Flow { l4, destination_service: None, frontend: String::new(), ..flow }
}

/// The server's SYN-ACK, or else its reset.
pub fn reply(accepts: bool, flow: Flow) -> Flow {
    let Some(layer4::Protocol::Tcp(sent)) = flow.l4.and_then(|l4| l4.protocol) else { panic!("not TCP") };
    let flags = Some(flow::TcpFlags { syn: accepts, rst: !accepts, ack: true, ..flow::TcpFlags::default() });
    let tcp = flow::Tcp { source_port: sent.destination_port, destination_port: sent.source_port, flags };
    Flow {
        uuid: flow.uuid + "-reply",
        is_reply: Some(true),
        trace_reason: TraceReason::Reply.into(),
        ip: flow.ip.map(|ip| flow::Ip { source: ip.destination, destination: ip.source, ..ip }),
        l4: Some(flow::Layer4 { protocol: Some(layer4::Protocol::Tcp(tcp)) }),
        source: flow.destination,
        destination: flow.source,
        source_service: flow.destination_service,
        destination_service: None,
        ..flow
    }
}

pub fn denied(flow: Flow) -> Flow {
    let (cause, fix) = ("no ingress rule allows this".into(), "add an ingress rule".into());
    Flow {
        verdict: Verdict::Dropped.into(),
        trace_reason: 0,
        drop_reason: DropReason::PolicyDenied as u32,
        traffic_direction: TrafficDirection::Ingress.into(),
        explanation: Some(flow::Explanation { reason: "policy_ingress".into(), cause, fix }),
        ..flow
    }
}

/// 200 workloads, spread evenly over some namespaces. Each has a Service, and one or two callers. The last one
/// refuses a third.
pub fn crowd(namespaces: usize) -> Vec<Flow> {
    let name = |number: usize| format!("team-{}/app-{number:03}", number * namespaces / 200);
    let tree = (1..200).map(|number| (number / 3, number));
    let shortcuts = (2..200).step_by(3).map(|number| (number * 37 % (number - 1), number));
    let calls = tree.chain(shortcuts).map(|(client, server)| call(&name(client), &name(server)));
    calls.chain([denied(call(&name(150), &name(199)))]).collect()
}

pub fn traffic(flows: impl IntoIterator<Item = Flow>) -> Traffic {
    let mut traffic = Traffic::default();
    flows.into_iter().for_each(|flow| traffic.record(&flow, clock::now()));
    traffic
}

/// The nodes n1 and n2. The first holds the VIP, and announces 192.0.2.1 by ARP. It has told its router of 192.0.2.2
/// and its pod CIDR, and the other's session is down.
pub fn announcing() -> Survey {
    let (router, vip) = (IpAddr::from([172, 30, 0, 254]), VipReport::absent([192, 0, 2, 9].into()));
    let node = |name: &str, held_here, announced| {
        let vips = vec![VipReport { held_here, health: Some("healthy".into()), ..vip.clone() }];
        let report = Some(Report { announced, vips, ..Report::default() });
        NodeHealth { name: name.into(), left_out: false, problems: Vec::new(), report }
    };
    let down = SessionReport::down(router, 65000, "it has ASN 65001", "correct `bgp.peers`");
    let up = SessionReport {
        established: true,
        graceful_restart: true,
        bfd: Some(true),
        route_count: 2,
        routes: ["192.0.2.2/32", "10.42.0.0/24"].map(|route| route.parse().unwrap()).into(),
        problem: None,
        ..down.clone()
    };
    Survey {
        problems: Vec::new(),
        nodes: vec![node("n1", true, vec![[192, 0, 2, 1].into()]), node("n2", false, Vec::new())],
        sessions: vec![("n1".into(), up), ("n2".into(), down)],
    }
}

pub fn load_balancers() -> Vec<LoadBalancer> {
    let service = |name: &str, addresses: &[&str]| LoadBalancer {
        name: format!("shop/{name}"),
        ports: vec!["443/TCP".into()],
        addresses: addresses.iter().map(ToString::to_string).collect(),
        is_ours: true,
        refusal: None,
    };
    vec![
        service("web", &["192.0.2.1"]),
        service("sharer", &["192.0.2.1"]),
        service("routed", &["192.0.2.2"]),
        service("silent", &["192.0.2.3"]),
        LoadBalancer { is_ours: false, ..service("cloud", &["lb.example.com"]) },
        LoadBalancer { refusal: Some("no IPv4 address is free".into()), ..service("late", &[]) },
    ]
}

/// A server on a thread of its own, which ends with this value.
pub struct Running {
    pub board: Arc<Board>,
    pub url: String,
    _stop: oneshot::Sender<()>,
}

impl Running {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (server, (stop, stopped)) = (runtime.block_on(Server::bind(0)).unwrap(), oneshot::channel());
        let running = Self { board: Arc::default(), url: server.url(), _stop: stop };
        runtime.spawn(server.serve(running.board.clone()));
        thread::spawn(move || runtime.block_on(stopped));
        running
    }

    pub fn tell(&self, node: &str, response: ResponseTypes) {
        self.board.record(GetFlowsResponse::new(node, now(), response));
    }

    pub fn tell_status(&self, node: &str, state: NodeState, message: &str) {
        let (state_change, node_names, message) = (state.into(), vec![node.into()], message.into());
        self.tell(node, ResponseTypes::NodeStatus(NodeStatusEvent { state_change, node_names, message }));
    }

    pub fn record(&self, flows: impl IntoIterator<Item = Flow>) {
        flows.into_iter().for_each(|flow| self.tell("n1", ResponseTypes::Flow(flow)));
    }

    /// The host with its port, and the secret.
    pub fn keys(&self) -> (&str, &str) {
        self.url.strip_prefix("http://").unwrap().split_once("/#secret=").unwrap()
    }
}
