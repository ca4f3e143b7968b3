//! From the Nodes and the host's own network to this node's peers, routes and address ranges.

mod facts;
mod mtu;
mod overlap;
mod peer;
mod plan;
mod protected;
mod ranges;

pub use facts::{Facts, LocalNode};
pub use overlap::{Verdict, check_pod_cidrs};
pub use peer::{NativeHop, Path, Peer};
pub use plan::Plan;
pub use ranges::{PlannedRoute, Range, RangeKind, SourceNat, Tunnels};

#[cfg(test)]
mod tests;
