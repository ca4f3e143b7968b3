//! Flows as the agents report them, and a server to show them.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::traffic::Traffic;
use crate::{Board, Server};
use bootlace_flows::api::flow::{self, Endpoint, Flow, TraceReason, Verdict, layer4};
use bootlace_flows::api::observer::GetFlowsResponse;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use bootlace_flows::api::{now, timestamp};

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
        node_name: "n1".into(),
        verdict: Verdict::Forwarded.into(),
        trace_reason: TraceReason::New.into(),
        ip: Some(flow::Ip { source: "10.42.0.5".into(), destination: "10.42.0.7".into(), ip_version: 1 }),
        l4: Some(flow::Layer4 { protocol: Some(layer4::Protocol::Tcp(tcp)) }),
        source: Some(pod(client)),
        destination: Some(pod(server)),
        destination_service: Some(flow::Service { namespace: namespace.into(), name: name.into() }),
        summary: "TCP Flags: SYN".into(),
        ..Flow::default()
    }
}

pub fn denied(flow: Flow) -> Flow {
    let (cause, fix) = ("no ingress rule allows this".into(), "add an ingress rule".into());
    Flow {
        verdict: Verdict::Dropped.into(),
        trace_reason: 0,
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
    flows.into_iter().for_each(|flow| traffic.record(&flow, Instant::now()));
    traffic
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

    pub fn record(&self, flows: impl IntoIterator<Item = Flow>) {
        flows.into_iter().for_each(|flow| self.tell("n1", ResponseTypes::Flow(flow)));
    }

    /// The host with its port, and the secret.
    pub fn keys(&self) -> (&str, &str) {
        self.url.strip_prefix("http://").unwrap().split_once("/#secret=").unwrap()
    }
}
