//! Sends the probes that the node asks for, and tells it what came of them.

use std::collections::HashSet;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use bootlace_datapath::bpf::Maps;
use bootlace_datapath::prober::Prober;
use bootlace_datapath::uptime;
use bootlace_model::node::Event;
use bootlace_model::probes::Request;

use crate::shared::Shared;

/// So that one wake-up looks for many answers.
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
const BUSY_POLL: Duration = Duration::from_secs(1);
/// How long after its last packet a peer still counts as having traffic.
const BUSY_FOR: Duration = Duration::from_secs(10);

/// So that an agent which has died does not pass for one that reaches the API server.
const IN_SYNC_FOR: Duration = Duration::from_secs(4);

pub fn run(mut prober: Prober<Request>, requests: &Receiver<Vec<Request>>, maps: &Maps, shared: &Shared) {
    let (mut busy, mut busy_read_at) = (HashSet::new(), Duration::ZERO);
    loop {
        let wait =
            prober.next_deadline().map(|at| at.saturating_sub(uptime()).clamp(SHORTEST_WAIT, BUSY_POLL));
        let batch = match requests.recv_timeout(wait.unwrap_or(BUSY_POLL)) {
            Err(RecvTimeoutError::Disconnected) => return,
            batch => batch.unwrap_or_default(),
        };
        let now = uptime();
        let outcomes = prober.take_outcomes(maps, now);
        batch.into_iter().for_each(|request| prober.send(maps, request.probe, request, now));
        if !outcomes.is_empty() {
            shared.tell_blocking(Event::Probed(outcomes));
        }
        if now >= busy_read_at + BUSY_POLL {
            busy_read_at = now;
            if shared.status.borrow().report.api.is_some() {
                maps.set_in_sync_until(now + IN_SYNC_FOR);
            }
            let before = std::mem::replace(&mut busy, maps.peers_used_since(now.saturating_sub(BUSY_FOR)));
            if busy != before {
                shared.tell_blocking(Event::BusyPeers(busy.clone()));
            }
        }
    }
}
