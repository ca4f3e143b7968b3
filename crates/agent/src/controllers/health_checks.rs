//! Stores the answers to load balancers' health checks, which the programs give while the agent is away.

use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, window};
use bootlace_datapath::layout::HealthResponse;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::services::PROXY_HEALTH_PORT;
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;
use crate::serve::http::Page;
use crate::serve::{node_ports, proxy_health};

pub struct HealthChecks {
    maps: Arc<Maps>,
}

impl HealthChecks {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone() }
    }
}

/// JSON may end in spaces, and even the longest names leave room.
fn on_the_wire(page: &Page) -> HealthResponse {
    let mut response = [b' '; _];
    let mut head = format!("HTTP/1.0 {}\r\n", page.status());
    for (name, value) in page.headers() {
        head += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
    }
    let length_header = |length: usize| format!("content-length: {length:03}\r\n\r\n");
    head += &length_header(size_of::<HealthResponse>().saturating_sub(head.len() + length_header(0).len()));
    response
        .iter_mut()
        .zip(head.bytes().chain(page.body().iter().copied()))
        .for_each(|(place, byte)| *place = byte);
    response
}

impl Controller for HealthChecks {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.services.health_checks.version()
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        let of_services =
            node.services.health_checks.iter().map(|(port, check)| (*port, node_ports::answer(Some(check))));
        let all = of_services.chain([(PROXY_HEALTH_PORT, proxy_health::answer(true))]);
        let written = self.maps.set_health_responses(all.map(|(port, page)| (port, on_the_wire(&page))));
        Conditions::with(
            written.err().map(|error| map_problem(&error, "health checks fail while the agent restarts")),
        )
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        let mut sample = window(node.services.health_checks.iter(), turn * DRIFT_WINDOW, DRIFT_WINDOW);
        sample.any(|(port, check)| {
            !self.maps.has_health_response(*port, &on_the_wire(&node_ports::answer(Some(check))))
        })
    }
}

#[test]
fn the_longest_answer_is_whole() {
    use bootlace_model::objects::Name;
    use bootlace_model::services::HealthCheck;

    let service = Name::new(&"n".repeat(63), &"s".repeat(63));
    for local_endpoints in [0, 1000] {
        let response = on_the_wire(&node_ports::answer(Some(&HealthCheck {
            service: service.clone(),
            local_endpoints,
        })));
        let (head, body) = str::from_utf8(&response).unwrap().split_once("\r\n\r\n").unwrap();
        assert!(head.ends_with(&format!("content-length: {}", body.len())), "{head}");
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(body).unwrap()["localEndpoints"],
            local_endpoints
        );
    }
}
