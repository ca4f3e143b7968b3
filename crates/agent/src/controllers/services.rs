//! Writes the frontends that changed to the Service maps.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, ServiceMaps, WriteError, window};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::services::{FrontendKey, ServiceTable};
use bootlace_model::versioned::{Changes, Seen, Version};

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;

/// Every node sends an Event for each.
const MAX_REPORTED: usize = 100;
/// In drift checks. A scan finds any wrong entry, and takes 11 ms for 20,000 frontends.
const SHORTEST_SCAN_INTERVAL: usize = 10;
const FRONTENDS_PER_CHECK: usize = 333;
/// Between scans, these show wholesale damage where a window cannot cover all in two checks.
const FEW_LOOKUPS: usize = 4;

pub struct Services {
    maps: Arc<Maps>,
    service_maps: ServiceMaps,
    seen: Seen,
    failed: BTreeMap<FrontendKey, WriteError>,
    /// The turn of the last scan.
    scanned_at: usize,
}

impl Services {
    pub fn open(maps: &Arc<Maps>) -> anyhow::Result<Self> {
        let service_maps = ServiceMaps::open(maps)?;
        Ok(Self {
            maps: maps.clone(),
            service_maps,
            seen: Seen::default(),
            failed: BTreeMap::new(),
            scanned_at: 0,
        })
    }

    fn holds_a_window(&self, table: &ServiceTable, turn: usize) -> bool {
        let count = if table.keys().len() <= 2 * DRIFT_WINDOW { DRIFT_WINDOW } else { FEW_LOOKUPS };
        let keys = window(table.keys(), turn * count, count).collect();
        table.frontends(&keys).all(|(key, wanted)| wanted.is_none_or(|it| self.service_maps.holds(key, &it)))
    }

    fn scan_finds_a_change(&mut self, table: &ServiceTable, turn: usize) -> bool {
        if turn - self.scanned_at < SHORTEST_SCAN_INTERVAL.max(table.keys().len() / FRONTENDS_PER_CHECK) {
            return false;
        }
        self.scanned_at = turn;
        !self.service_maps.is_intact()
    }
}

impl Controller for Services {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.services.frontends.version()
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        let table = &node.cluster.services;
        let changes = node.services.frontends.changes(&mut self.seen);
        let is_all = changes == Changes::All;
        let keys: HashSet<_> =
            changes.keys(|| table.keys()).into_iter().chain(self.failed.keys().copied()).collect();
        self.failed = self.service_maps.sync(table, &keys, is_all);

        let revalidated = self.maps.next_generation();
        let mut conditions = Conditions::with(
            revalidated.err().map(|error| map_problem(&error, "UDP flows keep their old backends")),
        );
        conditions.problems.extend(self.failed.iter().take(MAX_REPORTED).filter_map(|(key, error)| {
            let owner = table.owner_of(key)?;
            Some((
                Some(node.subject_of(owner)),
                map_problem(error, &format!("{key} of {owner} is not fully served")),
            ))
        }));
        conditions
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        let table = &node.cluster.services;
        let has_drifted = !self.holds_a_window(table, turn) || self.scan_finds_a_change(table, turn);
        if has_drifted {
            // Whatever changed one entry may have changed any.
            self.seen = Seen::default();
        }
        has_drifted
    }
}
