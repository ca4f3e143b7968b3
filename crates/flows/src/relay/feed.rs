//! One node's part of a request. While that follows, it connects again and again, and goes on where it was.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{Failure, Relay};
use crate::api::observer::get_flows_response::ResponseTypes;
use crate::api::observer::{GetFlowsRequest, GetFlowsResponse};
use crate::api::{now, timestamp};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

pub enum FeedEvent {
    /// Sent when the agent has accepted the request.
    Connected,
    /// A flow or a loss.
    Item(Box<GetFlowsResponse>),
    Failed(Failure),
}

pub struct Feed {
    pub relay: Relay,
    pub node: String,
    pub request: GetFlowsRequest,
    /// For the node's past flows. It is closed when they end, or at the first failure.
    pub past: Option<mpsc::Sender<FeedEvent>>,
    /// For all that comes after.
    pub live: mpsc::Sender<(String, FeedEvent)>,
}

impl Feed {
    pub async fn run(mut self) {
        let (started, mut pause) = (now(), SHORTEST_PAUSE);
        loop {
            let attempted = Instant::now();
            let outcome = self.read().await;
            if outcome.is_ok() || attempted.elapsed() > LONGEST_PAUSE {
                pause = SHORTEST_PAUSE;
            }
            if let Err(failure) = outcome {
                self.tell(FeedEvent::Failed(failure)).await;
                self.past = None;
            }
            if !self.request.follow {
                return;
            }
            // A node that comes late brings what it has seen meanwhile, and nothing older.
            self.request.since.get_or_insert(timestamp(started));
            self.request.number = 0;
            sleep_until(attempted + pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Until the agent ends the stream, as it does when the token is due to be renewed.
    async fn read(&mut self) -> Result<(), Failure> {
        let call = self.relay.call(&self.node, self.request.clone(), |mut agent, request| async move {
            agent.get_flows(request).await
        });
        let mut responses = call.await?;
        self.tell(FeedEvent::Connected).await;
        while let Some(response) = responses.message().await? {
            self.request.since = Some(timestamp(response.nanoseconds().saturating_add(1)));
            match response.response_types {
                Some(ResponseTypes::NodeStatus(_)) => self.past = None,
                _ => self.tell(FeedEvent::Item(response.into())).await,
            }
        }
        Ok(())
    }

    /// If nobody listens any more, this task is about to be ended.
    async fn tell(&self, event: FeedEvent) {
        match &self.past {
            Some(past) => drop(past.send(event).await),
            None => drop(self.live.send((self.node.clone(), event)).await),
        }
    }
}
