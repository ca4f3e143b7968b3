//! The kubelet's probes, and the metrics.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bootlace_datapath::uptime;

use super::http::{listen, respond, serve};
use super::metrics;
use crate::shared::Shared;

const TEXT: &str = "text/plain; charset=utf-8";
/// The control loop runs at least once a second. Silent for this long, it is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(60);

pub fn start(port: u16, shared: Arc<Shared>) -> anyhow::Result<()> {
    let listener = listen(port)
        .with_context(|| format!("TCP port {port} cannot be opened; set healthPort to another"))?;
    let started = uptime();
    tokio::spawn(serve(listener, move |path| match path {
        "/healthz"
            if uptime().saturating_sub(shared.figures.borrow().taken_at.max(started)) < STUCK_AFTER =>
        {
            respond(200, TEXT, "ok\n")
        }
        "/healthz" => respond(503, TEXT, "the control loop is stuck\n"),
        "/readyz" => match &shared.status.borrow().report {
            report if report.stages.is_empty() => respond(503, TEXT, "starting\n"),
            // Only the stage: anyone on the network may ask.
            report => match report.waiting_on() {
                Some(waiting) => respond(503, TEXT, format!("waiting for: {}\n", waiting.stage)),
                None => respond(200, TEXT, "ok\n"),
            },
        },
        "/metrics" => {
            let mut figures = shared.figures.borrow().clone();
            shared.maps.get().into_iter().for_each(|maps| figures.read_counters(maps));
            respond(200, metrics::CONTENT_TYPE, metrics::encode(&shared.status.borrow().report, &figures))
        }
        _ => respond(404, TEXT, "try /healthz, /readyz or /metrics\n"),
    }));
    Ok(())
}
