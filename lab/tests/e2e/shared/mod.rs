//! The tests that share a cluster.
//!
//! Tests start in the order of their names, so these come last. A cluster that booted early would idle
//! beside all the others, and take processor time from them.

mod api_outage;
mod bandwidth;
mod clusters;
mod cni;
pub mod flows;
mod forwarding;
mod healing;
mod on_call;
pub mod policy;
mod settings;
pub mod spoofing;
mod status;
pub mod ui;
