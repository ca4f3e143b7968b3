//! Stores what the next run needs in order to mend and probe without the API server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bootlace_datapath::bpf::Maps;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::{Seen, Version};

use super::controller::{Context, Controller, not_saved};
use crate::notifications::Notified;
use crate::store::checkpoint;

/// Between writes. This keeps their share of a CPU the same in a cluster of any size.
const PAUSE_PER_NODE: Duration = Duration::from_millis(2);

pub struct Checkpoint {
    maps: Arc<Maps>,
    saved: Seen,
    not_before: Instant,
}

impl Checkpoint {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone(), saved: Seen::default(), not_before: Instant::now() }
    }

    fn is_due(&self, node: &NodeState) -> bool {
        !node.is_restored() && !self.saved.is(node.checkpoint_version()) && self.not_before <= Instant::now()
    }
}

impl Controller for Checkpoint {
    /// The cluster's changes wait for a drift check, so that a burst of them costs one write.
    fn inputs(&self, _: &NodeState, notified: &Notified) -> Version {
        notified.state_files
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        if self.is_due(node) || !checkpoint::exists() {
            if let Err(error) = checkpoint::save(node.checkpoint(), self.maps.ids()) {
                return Conditions::with([not_saved(&error)]);
            }
            self.saved.update(node.checkpoint_version());
            self.not_before = Instant::now() + PAUSE_PER_NODE * node.network.peers.len() as u32;
        }
        Conditions::default()
    }

    fn has_drifted(&mut self, cx: &mut Context, _: usize) -> bool {
        self.is_due(cx.node)
    }
}
