//! The state that the page shows, shared by those who feed it and the server.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use bootlace_flows::api::observer::GetFlowsResponse;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use tokio::sync::Notify;

use crate::layout::Layouts;
use crate::nodes::{Nodes, Survey};
use crate::traffic::Traffic;

#[derive(Default)]
pub struct Board {
    pub(crate) traffic: Mutex<Traffic>,
    pub(crate) nodes: Mutex<Nodes>,
    pub(crate) layouts: Layouts,
    pub(crate) watched: Notify,
}

impl Board {
    pub fn record(&self, response: GetFlowsResponse) {
        match response.response_types {
            Some(ResponseTypes::Flow(flow)) => lock(&self.traffic).record(&flow, Instant::now()),
            Some(ResponseTypes::NodeStatus(status)) => lock(&self.nodes).note_status(status),
            Some(ResponseTypes::LostEvents(lost)) => {
                lock(&self.nodes).note_loss(response.node_name, lost.num_events_lost);
            }
            None => {}
        }
    }

    pub fn show(&self, survey: Survey) {
        lock(&self.nodes).survey = survey;
    }

    /// Waits until a page has asked for the nodes since the last call.
    pub async fn watched(&self) {
        self.watched.notified().await;
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
