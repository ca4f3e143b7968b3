//! Hands the outcome of each pass to the threads that serve and publish it.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bootlace_datapath::uptime;
use bootlace_model::node::NodeState;
use bootlace_model::report::Stage;
use bootlace_model::versioned::Seen;

use super::log::Log;
use crate::heap;
use crate::notifications::Notified;
use crate::shared::{Shared, offer};

pub struct Outputs {
    shared: Arc<Shared>,
    started_at: u64,
    log: Log,
    seen_health_checks: Seen,
    seen_endpoints: Seen,
    seen_lists: Seen,
    seen_pools: Seen,
}

impl Outputs {
    pub fn new(shared: &Arc<Shared>) -> Self {
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (log, seen_health_checks, seen_endpoints, seen_lists, seen_pools) = Default::default();
        Self {
            shared: shared.clone(),
            started_at,
            log,
            seen_health_checks,
            seen_endpoints,
            seen_lists,
            seen_pools,
        }
    }

    /// Of a change in the cluster, which the next [`Self::publish`] counts as programmed.
    pub fn record_arrival(&self, arrived: Instant) {
        self.shared.figures.send_modify(|figures| figures.programming.begin(arrived));
    }

    pub fn publish(&mut self, node: &NodeState, notified: &Notified) {
        let (shared, is_synced) = (&self.shared, node.is_done(Stage::Sync));
        let mut status = node.status(&shared.status.borrow());
        (status.report.version, status.report.started_at) =
            (env!("CARGO_PKG_VERSION").into(), self.started_at);
        shared.figures.send_modify(|figures| {
            figures.taken_at = uptime();
            figures.api_failovers = node.api().map_or(0, |api| api.failovers);
            figures.problems.clone_from(&status.counts);
            figures.programming.end(is_synced);
            if self.seen_endpoints.update(node.endpoints.version()) {
                figures.addresses = node.endpoints.by_address.keys().copied().collect();
            }
            if self
                .seen_pools
                .update(node.settings.version() + node.services.balanced.version() + node.announced.version())
            {
                figures.announced = node.announced.iter().map(|(address, _)| *address).collect();
                figures.count_pools(node);
            }
        });
        if status != *shared.status.borrow() {
            self.log.record(&status.report);
            shared.status.send_replace(status);
        }
        if is_synced && self.seen_health_checks.update(node.services.health_checks.version()) {
            shared.health_checks.send_replace(node.services.health_checks.clone());
        }
        offer(&shared.vip_reports, notified.vip_reports);
        if self.seen_lists.update(node.cluster.lists_version()) {
            heap::return_free_pages();
        }
    }
}
