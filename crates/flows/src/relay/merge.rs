//! Joins the nodes' feeds: first their past flows, in exact order, and then the live ones.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

use super::feed::{Feed, FeedEvent};
use super::order::Sorter;
use super::{BACKLOG, Failure, Relay};
use crate::api::observer::get_flows_response::ResponseTypes;
use crate::api::observer::{GetFlowsRequest, GetFlowsResponse};
use crate::api::relay::{NodeState, NodeStatusEvent};
use crate::api::{Mask, nanoseconds, now, timestamp};

/// How often the list of nodes is looked at. It costs no request.
const CENSUS: Duration = Duration::from_secs(1);
const RELAY_NAME: &str = "bootlace-relay";

type Output = mpsc::Sender<Result<GetFlowsResponse, Status>>;
type Item = Box<GetFlowsResponse>;

/// Ends when the request is answered or refused, or nobody reads the output any more.
pub async fn run(relay: Relay, request: GetFlowsRequest, mask: Mask, output: Output) {
    let (live, events) = mpsc::channel(BACKLOG);
    let (tasks, nodes, sorter) = (JoinSet::new(), BTreeMap::new(), Sorter::new());
    let mut merge = Merge { relay, request, mask, output: output.clone(), live, tasks, nodes, sorter };
    let work = async {
        merge.tell_the_past().await?;
        if merge.request.follow { merge.follow(events).await } else { Ok(()) }
    };
    tokio::select! {
        outcome = work => if let Err(refusal) = outcome {
            let _ = output.send(Err(refusal)).await;
        },
        () = output.closed() => {}
    }
}

struct Merge {
    relay: Relay,
    request: GetFlowsRequest,
    mask: Mask,
    output: Output,
    live: mpsc::Sender<(String, FeedEvent)>,
    tasks: JoinSet<()>,
    /// Each one's feed, and what was last said of it.
    nodes: BTreeMap<String, (AbortHandle, Option<(NodeState, String)>)>,
    sorter: Sorter<Item>,
}

impl Merge {
    async fn tell_the_past(&mut self) -> Result<(), Status> {
        let mut feeds = Vec::new();
        for node in self.relay.nodes_for(&self.request) {
            let (past, events) = mpsc::channel(4);
            self.start(&node, self.request.clone(), Some(past));
            feeds.push((node, events));
        }
        let mut oldest_of_each = BTreeMap::new();
        for (index, (node, events)) in feeds.iter_mut().enumerate() {
            oldest_of_each
                .extend(self.next_past(node, events).await?.map(|item| ((item.nanoseconds(), index), item)));
        }

        let GetFlowsRequest { number, first, .. } = self.request;
        let keeps_last = !first && (1..u64::MAX).contains(&number);
        let (mut last, mut flows) = (VecDeque::<Item>::new(), 0);
        while let Some(((_, index), item)) = oldest_of_each.pop_first() {
            flows += u64::from(item.flow().is_some());
            if keeps_last {
                last.push_back(item);
                while flows > number {
                    flows -= u64::from(last.pop_front().is_some_and(|item| item.flow().is_some()));
                }
            } else {
                self.pass_on(item).await;
            }
            if first && number > 0 && flows == number {
                break;
            }
            let (node, events) = &mut feeds[index];
            oldest_of_each
                .extend(self.next_past(node, events).await?.map(|item| ((item.nanoseconds(), index), item)));
        }
        for item in last {
            self.pass_on(item).await;
        }
        Ok(())
    }

    async fn next_past(
        &mut self,
        node: &str,
        feed: &mut mpsc::Receiver<FeedEvent>,
    ) -> Result<Option<Item>, Status> {
        while let Some(event) = feed.recv().await {
            if let Some(item) = self.hear(node, event).await? {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }

    async fn follow(&mut self, mut events: mpsc::Receiver<(String, FeedEvent)>) -> Result<(), Status> {
        let mut counted_at = Instant::now();
        loop {
            let census = counted_at + CENSUS;
            tokio::select! {
                Some((node, event)) = events.recv() => if let Some(item) = self.hear(&node, event).await? {
                    self.sorter.push(item.nanoseconds(), item, Instant::now());
                },
                () = sleep_until(self.sorter.next_due().unwrap_or(census).min(census)) => {}
            }
            self.release().await;
            if Instant::now() >= census {
                self.take_census(now().saturating_sub(counted_at.elapsed().as_nanos() as u64)).await;
                counted_at = Instant::now();
            }
        }
    }

    async fn take_census(&mut self, last_taken: u64) {
        let wanted = self.relay.nodes_for(&self.request);
        let gone: Vec<_> = self.nodes.keys().filter(|node| !wanted.contains(*node)).cloned().collect();
        for node in gone {
            self.report(&node, NodeState::NodeGone, String::new()).await;
            self.nodes.remove(&node).inspect(|(feed, _)| feed.abort());
        }
        while self.tasks.try_join_next().is_some() {}
        for node in wanted {
            if !self.nodes.contains_key(&node) {
                let since = Some(timestamp(last_taken));
                self.start(&node, GetFlowsRequest { number: 0, since, ..self.request.clone() }, None);
            }
        }
    }

    fn start(&mut self, node: &str, request: GetFlowsRequest, past: Option<mpsc::Sender<FeedEvent>>) {
        let feed =
            Feed { relay: self.relay.clone(), node: node.into(), request, past, live: self.live.clone() };
        self.nodes.insert(node.into(), (self.tasks.spawn(feed.run()), None));
    }

    /// Deals with any event but an item.
    async fn hear(&mut self, node: &str, event: FeedEvent) -> Result<Option<Item>, Status> {
        match event {
            FeedEvent::Item(item) => {
                let since = self.request.since.map_or(0, nanoseconds);
                return Ok(Some(item).filter(|item| item.nanoseconds() >= since));
            }
            FeedEvent::Connected => self.report(node, NodeState::NodeConnected, String::new()).await,
            FeedEvent::Failed(Failure::Unavailable(why)) => {
                self.report(node, NodeState::NodeUnavailable, why).await
            }
            FeedEvent::Failed(Failure::Refused(why)) => return Err(Status::permission_denied(why)),
        }
        Ok(None)
    }

    /// Only if it is new.
    async fn report(&mut self, node: &str, state: NodeState, message: String) {
        let Some((_, said)) = self.nodes.get_mut(node) else { return };
        if said.replace((state, message.clone())) != *said {
            let status =
                NodeStatusEvent { state_change: state.into(), node_names: vec![node.into()], message };
            self.send(GetFlowsResponse::new(RELAY_NAME, now(), ResponseTypes::NodeStatus(status))).await;
        }
    }

    /// Live flows of one node may be older than the last past ones of another, so those wait for them.
    async fn pass_on(&mut self, item: Item) {
        if self.request.follow {
            self.sorter.push(item.nanoseconds(), item, Instant::now());
            self.release().await;
        } else {
            self.send(*item).await;
        }
    }

    async fn release(&mut self) {
        while let Some(item) = self.sorter.pop(Instant::now()) {
            self.send(*item).await;
        }
    }

    async fn send(&self, mut response: GetFlowsResponse) {
        if let Some(ResponseTypes::Flow(flow)) = &mut response.response_types {
            self.mask.apply(flow);
        }
        let _ = self.output.send(Ok(response)).await;
    }
}
