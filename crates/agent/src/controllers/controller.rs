//! What a controller is.

use bootlace_datapath::bpf::WriteError;
use bootlace_datapath::net::Network;
use bootlace_model::node::{Conditions, Event, NodeState, map_full};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::versioned::Version;

use crate::notifications::Notified;

/// How many entries of a map one drift check looks up. Larger maps are covered in turn.
pub const DRIFT_WINDOW: usize = 64;

/// Keeps one part of the node as the plans want it. It owns its handles and knows no other controller.
pub trait Controller {
    /// The sum of the versions of all that it reads. It runs whenever this changes.
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version;

    /// Compares the plans with what the kernel holds, and mends the difference. After an error it is run again.
    fn reconcile(&mut self, cx: &mut Context) -> Conditions;

    /// Asked once a second, about what the kernel changes with no notification. `turn` counts the checks.
    fn has_drifted(&mut self, _cx: &mut Context, _turn: usize) -> bool {
        false
    }
}

pub struct Context<'a> {
    pub node: &'a NodeState,
    pub notified: &'a Notified,
    pub network: &'a mut Network,
    /// What the node should be told afterwards.
    pub events: &'a mut Vec<Event>,
}

pub fn failure(reason: Reason, error: &anyhow::Error) -> Problem {
    Problem::new(reason, format!("{error:#}"), "remove the cause; the agent keeps trying")
}

/// For a controller without whose work the datapath does not run.
pub fn required(outcome: anyhow::Result<()>) -> Conditions {
    outcome.map_err(|error| failure(Reason::DatapathFailed, &error)).into()
}

pub fn not_saved(error: &anyhow::Error) -> Problem {
    let fix = "make room on that file system; the agent keeps trying";
    Problem::new(Reason::StateNotSaved, format!("{error:#}"), fix)
}

/// `effect` says what does not work because of it.
pub fn map_problem(error: &WriteError, effect: &str) -> Problem {
    match error {
        WriteError::Full { map, capacity } => map_full(effect, map, *capacity),
        WriteError::Failed { .. } => Problem::new(
            Reason::MapWriteFailed,
            format!("{effect}: {error}"),
            "see whether the agent's memory limit is too low",
        ),
    }
}
