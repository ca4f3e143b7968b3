//! Writes the policy tables to their maps.

use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, PolicyMaps};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;

pub struct Policy {
    maps: Arc<Maps>,
    policy_maps: PolicyMaps,
}

impl Policy {
    pub fn open(maps: &Arc<Maps>) -> anyhow::Result<Self> {
        Ok(Self { maps: maps.clone(), policy_maps: PolicyMaps::open(maps)? })
    }
}

impl Controller for Policy {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.policy_tables().version() + node.settings.version()
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        let written =
            self.policy_maps.write(node.policy_tables(), node.settings.policy_audit_mode, &self.maps);
        let effect = "some traffic that NetworkPolicies allow is denied";
        Conditions::with(written.err().map(|error| map_problem(&error, effect)))
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        let audit = node.settings.policy_audit_mode;
        self.policy_maps.has_drifted(node.policy_tables(), audit, turn * DRIFT_WINDOW, DRIFT_WINDOW)
    }
}
