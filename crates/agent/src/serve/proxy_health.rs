//! Answers on kube-proxy's health port, which some clouds' load balancers ask before they send a node traffic.

use std::sync::Arc;
use std::time::Duration;

use bootlace_model::report::Stage;
use bootlace_model::services::PROXY_HEALTH_PORT;
use serde_json::json;

use super::http::{Page, listen, respond, serve};
use crate::shared::Shared;

/// kube-proxy holds the port for as long as it runs, and answers there itself.
const RETRY: Duration = Duration::from_secs(5);

pub async fn run(shared: Arc<Shared>) {
    let listener = loop {
        match listen(PROXY_HEALTH_PORT) {
            Ok(listener) => break listener,
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    };
    let route = move |path: &str| {
        // An API outage is no reason to take every node out of the balancer.
        let serves =
            shared.status.borrow().report.stages.iter().any(|it| it.stage == Stage::Datapath && it.done);
        match path {
            "/healthz" | "/livez" => answer(serves),
            _ => respond(404, "text/plain; charset=utf-8", "try /healthz\n"),
        }
    };
    serve(listener, route).await;
}

pub fn answer(serves: bool) -> Page {
    respond(if serves { 200 } else { 503 }, "application/json", json!({"healthy": serves}).to_string())
}
