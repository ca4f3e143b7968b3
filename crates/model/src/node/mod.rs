//! One node's logic, with no I/O and no clock.
//!
//! [`NodeState::handle`] only stores what it is told. [`NodeState::plan`] then reruns the plans whose inputs have
//! new versions. Controllers read the results, change the kernel, and report back as [`Conditions`], which
//! [`NodeState::status`] folds into one report.

mod checkpoint;
mod cluster;
mod conditions;
mod event;
mod ipam;
mod local;
mod policy;
mod runtime;
mod services;
mod stages;
mod state;
mod status;

pub use checkpoint::Checkpoint;
pub use cluster::Cluster;
pub use conditions::{Conditions, Progress, map_full};
pub use event::{Action, Event};
pub use ipam::NotAdmitted;
pub use state::NodeState;
pub use status::Status;
