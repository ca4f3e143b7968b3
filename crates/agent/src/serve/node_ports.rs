//! Answers load balancers on each Service's `healthCheckNodePort`, as kube-proxy does.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::node::Event;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::services::HealthCheck;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::http::{Page, listen, respond, serve};
use crate::shared::{HealthChecks, Shared};

/// kube-proxy holds these ports for as long as it runs.
const RETRY: Duration = Duration::from_secs(2);

pub async fn run(shared: Arc<Shared>) {
    let (mut checks, mut servers, mut reported) =
        (shared.health_checks.subscribe(), BTreeMap::new(), Vec::new());
    loop {
        let problems = adjust(&mut servers, &checks);
        if problems != reported {
            reported.clone_from(&problems);
            shared.tell(Event::Problems("node-ports", problems)).await;
        }
        tokio::select! {
            _ = checks.changed() => {}
            () = tokio::time::sleep(RETRY), if !reported.is_empty() => {}
        }
    }
}

fn adjust(servers: &mut BTreeMap<u16, AbortHandle>, checks: &watch::Receiver<HealthChecks>) -> Vec<Problem> {
    let wanted = checks.borrow();
    servers.extract_if(.., |port, _| !wanted.contains_key(port)).for_each(|(_, server)| server.abort());
    let mut problems = Vec::new();
    for (&port, check) in wanted.iter() {
        let Entry::Vacant(vacant) = servers.entry(port) else { continue };
        match listen(port) {
            Ok(listener) => {
                let checks = checks.clone();
                vacant.insert(
                    tokio::spawn(serve(listener, move |_| answer(checks.borrow().get(&port)))).abort_handle(),
                );
            }
            Err(error) => problems.push(Problem::new(
                Reason::HealthCheckPortTaken,
                format!("healthCheckNodePort {port} of Service {} cannot be opened: {error}", check.service),
                "nothing, if kube-proxy still runs and answers there; otherwise stop what holds the port",
            )),
        }
    }
    problems
}

pub fn answer(check: Option<&HealthCheck>) -> Page {
    let endpoints = check.map_or(0, |check| check.local_endpoints);
    let body = json!({"service": check.map(|check| &check.service), "localEndpoints": endpoints, "serviceProxyHealthy": true});
    let mut response = respond(if endpoints > 0 { 200 } else { 503 }, "application/json", body.to_string());
    response.headers_mut().insert("X-Load-Balancing-Endpoint-Weight", endpoints.into());
    response
}
