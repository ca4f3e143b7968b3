//! Which nodes draw the traffic for each LoadBalancer address.
//!
//! `plan` says what this node can serve, and how willingly. By BGP it then announces all of that. On a link only one
//! node may answer ARP or NDP for an address, and `election` finds out which.

mod candidacy;
mod election;
mod link;
mod plan;
#[cfg(test)]
mod simulation;

pub use candidacy::{Candidacy, Fitness, Link, NodeId, Tag};
pub use election::{Announcement, Election, Frame, Heard, Message};
pub use plan::{Condition, Inputs, Plan};
