//! Writes the policy tables to their maps.

use std::sync::Arc;

use bootlace_datapath::bpf::{Maps, PolicyMaps, PolicyOptions};
use bootlace_model::host::DNS_DEVICE;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, DRIFT_WINDOW, map_problem};
use crate::notifications::Notified;

pub struct Policy {
    maps: Arc<Maps>,
    policy_maps: PolicyMaps,
    /// The version of the tables and the options that the maps hold.
    written: Option<(Version, PolicyOptions)>,
}

impl Policy {
    pub fn open(maps: &Arc<Maps>) -> anyhow::Result<Self> {
        Ok(Self { maps: maps.clone(), policy_maps: PolicyMaps::open(maps)?, written: None })
    }
}

fn options(node: &NodeState) -> PolicyOptions {
    let dns_device = node.host.device(DNS_DEVICE).map(|device| device.index);
    PolicyOptions { audit: node.settings.policy_audit_mode, dns_device }
}

impl Controller for Policy {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.policy_tables().version() + node.settings.version() + node.host.devices.version()
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        let wanted = Some((node.policy_tables().version(), options(node)));
        if self.written == wanted {
            return Conditions::with(None);
        }
        let outcome = self.policy_maps.write(node.policy_tables(), options(node), &self.maps);
        self.written = wanted.filter(|_| outcome.is_ok());
        Conditions::with(
            outcome.err().map(|error| map_problem(&error, "the pods that policies select are cut off")),
        )
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        if self.policy_maps.has_drifted(
            node.policy_tables(),
            options(node),
            turn * DRIFT_WINDOW,
            DRIFT_WINDOW,
        ) {
            self.written = None;
        }
        self.written.is_none()
    }
}
