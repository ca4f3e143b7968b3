//! The state that the page shows, shared by those who feed it and the server.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bootlace_flows::api::observer::GetFlowsResponse;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use bootlace_model::report::Problem;
use tokio::sync::Notify;

use crate::addresses::{LoadBalancer, Services};
use crate::clock::now;
use crate::layout::Layouts;
use crate::nodes::{Nodes, Survey, is_api_outage};
use crate::traffic::Traffic;

#[derive(Default)]
pub struct Board {
    pub(crate) traffic: Mutex<Traffic>,
    pub(crate) nodes: Mutex<Nodes>,
    pub(crate) services: Mutex<Services>,
    pub(crate) layouts: Layouts,
    pub(crate) nodes_asked: Notify,
    pub(crate) addresses_asked: Notify,
}

impl Board {
    pub fn record(&self, response: GetFlowsResponse) {
        match response.response_types {
            Some(ResponseTypes::Flow(flow)) => lock(&self.traffic).record(&flow, now()),
            Some(ResponseTypes::NodeStatus(status)) => lock(&self.nodes).note_status(status),
            Some(ResponseTypes::LostEvents(lost)) => {
                lock(&self.nodes).note_loss(response.node_name, lost.num_events_lost);
            }
            None => {}
        }
    }

    pub fn show(&self, survey: Survey) {
        lock(&self.nodes).note_survey(survey, now());
    }

    /// While the API server is down, the last known ones stay.
    pub fn show_load_balancers(&self, listed: Result<Vec<LoadBalancer>, Problem>) {
        *lock(&self.services) = match listed {
            Ok(load_balancers) => Services { load_balancers, problem: None },
            Err(problem) if is_api_outage(&problem) => return,
            Err(problem) => Services { load_balancers: Vec::new(), problem: Some(problem) },
        };
    }

    /// Waits until a page has asked for the nodes since the last call.
    pub async fn nodes_watched(&self) {
        self.nodes_asked.notified().await;
    }

    /// Likewise for the addresses.
    pub async fn addresses_watched(&self) {
        self.addresses_asked.notified().await;
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
