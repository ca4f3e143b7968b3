//! Writes the frontends that changed to the Service maps.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, ServiceMaps, WriteError, window};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::services::FrontendKey;
use bootlace_model::versioned::{Changes, Seen, Version};

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;

/// Every node sends an Event for each.
const MAX_REPORTED: usize = 100;

pub struct Services {
    maps: Arc<Maps>,
    service_maps: ServiceMaps,
    seen: Seen,
    failed: BTreeMap<FrontendKey, WriteError>,
}

impl Services {
    pub fn open(maps: &Arc<Maps>) -> anyhow::Result<Self> {
        let service_maps = ServiceMaps::open(maps)?;
        Ok(Self { maps: maps.clone(), service_maps, seen: Seen::default(), failed: BTreeMap::new() })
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
        let keys = window(table.keys(), turn * DRIFT_WINDOW, DRIFT_WINDOW).collect();
        let mut frontends = table.frontends(&keys).filter_map(|(key, frontend)| Some((key, frontend?)));
        let has_drifted = frontends.any(|(key, frontend)| !self.service_maps.holds(key, &frontend));
        if has_drifted {
            // Whatever changed one entry may have changed any.
            self.seen = Seen::default();
        }
        has_drifted
    }
}
