//! From Services, their slices and pods' host ports to the frontends that a node serves.
//!
//! An [`Owner`] makes claims (`frontends`). Those that it may have (`admission`) compete for their frontend
//! (`claimants`), and for room in the maps (`shares`). The `table` repeats this for the owners that a change
//! concerns.

mod admission;
mod backends;
mod claimants;
mod frontends;
mod objection;
mod owner;
mod shares;
mod table;

pub use backends::Topology;
pub use frontends::{Clients, Frontend, FrontendKey, HostPort};
pub use owner::Owner;
pub use shares::Cut;
pub use table::{Eligible, HealthCheck, ServiceTable};

#[cfg(test)]
mod tests;
