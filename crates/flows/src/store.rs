//! What a node knows of its flows: the history, and the metrics.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::Stream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::api::flow::{LostEvent, LostEventSource};
use crate::api::observer::get_flows_response::ResponseTypes;
use crate::api::observer::{GetFlowsResponse, ServerStatusResponse};
use crate::api::relay::{NodeState, NodeStatusEvent};
use crate::api::{SECOND, VERSION, now};
use crate::filter::Query;
use crate::history::{Entry, History};
use crate::metrics::Metrics;
use crate::record::Record;

/// How many entries a reader looks at before others have their turn.
const TURN: u64 = 1024;
/// How many flows it spells out in one turn, and so holds in memory.
const HANDFUL: usize = 64;
const RATE_WINDOW: u64 = 60 * SECOND;

pub struct Store {
    pub(crate) node: String,
    started: Instant,
    history: Mutex<History>,
    metrics: Mutex<Metrics>,
    changed: watch::Sender<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    pub fn new(node: &str, capacity: usize, metrics: Metrics) -> Arc<Self> {
        Arc::new(Self {
            node: node.into(),
            started: Instant::now(),
            history: Mutex::new(History::new(capacity)),
            metrics: Mutex::new(metrics),
            changed: watch::Sender::default(),
        })
    }

    /// In Prometheus' text format.
    pub fn metrics(&self) -> String {
        lock(&self.metrics).to_string()
    }

    pub(crate) fn add(&self, records: impl Iterator<Item = Record>) {
        let (mut history, mut metrics) = (lock(&self.history), lock(&self.metrics));
        for record in records {
            metrics.count(&record);
            history.push(Entry::Flow(record));
        }
        self.changed.send_replace(());
    }

    pub(crate) fn add_loss(&self, time: u64, source: LostEventSource, count: u64) {
        if count > 0 {
            lock(&self.history).push(Entry::Loss { time, source, count });
            lock(&self.metrics).count_loss(source, count);
            self.changed.send_replace(());
        }
    }

    /// The past flows, then a node status that bears the time up to which they are complete. If the query
    /// follows, new flows come after it until the lease ends.
    pub(crate) fn answer(
        self: Arc<Self>,
        query: Query,
        lease: Duration,
    ) -> impl Stream<Item = GetFlowsResponse> {
        let deadline = Instant::now() + lease;
        async_stream::stream! {
            let mut changed = self.changed.subscribe();
            let (mut unread, complete_until) = {
                let history = lock(&self.history);
                (history.span(&query), history.newest_time())
            };
            while !unread.is_empty() {
                for response in self.read(&mut unread, &query, |time| query.covers(time)) {
                    yield response;
                }
                tokio::task::yield_now().await;
            }
            let status = NodeStatusEvent {
                state_change: NodeState::NodeConnected.into(),
                node_names: vec![self.node.clone()],
                message: String::new(),
            };
            yield GetFlowsResponse::new(&self.node, complete_until, ResponseTypes::NodeStatus(status));

            while query.follow && Instant::now() < deadline {
                unread.end = lock(&self.history).end();
                if unread.is_empty() {
                    let _ = timeout_at(deadline, changed.changed()).await;
                }
                for response in self.read(&mut unread, &query, |_| true) {
                    yield response;
                }
                tokio::task::yield_now().await;
            }
        }
    }

    /// One turn's worth from the start of `unread`, which moves on.
    fn read(
        &self,
        unread: &mut Range<u64>,
        query: &Query,
        is_due: impl Fn(u64) -> bool,
    ) -> Vec<GetFlowsResponse> {
        let history = lock(&self.history);
        let loss = |time, source: LostEventSource, count| {
            let loss = LostEvent { source: source.into(), num_events_lost: count };
            GetFlowsResponse::new(&self.node, time, ResponseTypes::LostEvents(loss))
        };
        let mut responses = Vec::new();
        let overwritten = history.first.min(unread.end).saturating_sub(unread.start);
        if overwritten > 0 {
            let time =
                history.entries(0..u64::MAX).next().map_or(0, |oldest| oldest.time().saturating_sub(1));
            responses.push(loss(time, LostEventSource::HubbleRingBuffer, overwritten));
            lock(&self.metrics).count_loss(LostEventSource::HubbleRingBuffer, overwritten);
            unread.start += overwritten;
        }
        for entry in history.entries(unread.start..unread.end.min(unread.start + TURN)) {
            unread.start += 1;
            match entry {
                _ if !is_due(entry.time()) => {}
                Entry::Loss { time, source, count } => responses.push(loss(*time, *source, *count)),
                Entry::Flow(record) if query.selects(record) => {
                    let flow = ResponseTypes::Flow(record.to_message(&self.node));
                    responses.push(GetFlowsResponse::new(&self.node, record.time, flow));
                }
                Entry::Flow(_) => {}
            }
            if responses.len() >= HANDFUL {
                break;
            }
        }
        responses
    }

    pub(crate) fn status(&self) -> ServerStatusResponse {
        let (history, now, uptime) = (lock(&self.history), now(), self.started.elapsed().as_nanos() as u64);
        let held = history.flows().count();
        let recent =
            history.flows().rev().take_while(|flow| now.saturating_sub(flow.time) < RATE_WINDOW).count();
        // A busy node remembers less than the window.
        let remembered = match history.flows().next() {
            Some(oldest) if history.first > 0 => now.saturating_sub(oldest.time),
            _ => uptime,
        };
        ServerStatusResponse {
            num_flows: held as u64,
            max_flows: history.capacity as u64,
            seen_flows: history.flows_seen,
            uptime_ns: uptime,
            flows_rate: recent as f64 * SECOND as f64 / remembered.clamp(1, RATE_WINDOW) as f64,
            version: VERSION.into(),
            ..ServerStatusResponse::default()
        }
    }

    /// Those that the history mentions.
    pub(crate) fn namespaces(&self) -> Vec<String> {
        let history = lock(&self.history);
        let mut seen = BTreeSet::new();
        for flow in history.flows() {
            let of_service = flow.service.as_ref().map_or("", |service| &service.name.namespace);
            seen.extend([flow.source.party.namespace(), flow.destination.party.namespace(), of_service]);
        }
        seen.into_iter().filter(|namespace| !namespace.is_empty()).map(String::from).collect()
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;
    use crate::api::observer::GetFlowsRequest;
    use crate::testing::{event_of, store_of, syn};

    #[test]
    fn a_reader_that_stalls_in_the_past_does_not_prolong_its_lease() {
        let (store, lease) =
            (store_of(Metrics::default(), [event_of(syn(), b"")]), Duration::from_millis(20));
        let request = GetFlowsRequest { follow: true, number: 1, ..GetFlowsRequest::default() };
        let mut answer = store.clone().answer(Query::new(&request, "n1").unwrap(), lease).boxed();
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            assert!(answer.next().await.unwrap().flow().is_some());
            tokio::time::sleep(lease).await;
            store.add([syn()].into_iter());
            assert!(answer.all(async |response| response.flow().is_none()).await);
        });
    }
}
