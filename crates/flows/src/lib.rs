//! Flow records, their filters and metrics, and Hubble's observer API.
//!
//! On a node, the [`Recorder`] turns what the datapath saw into [`record`]s and keeps them in a [`Store`],
//! which the [`server`] reads. On an operator's machine, the [`Relay`] asks every node and merges the answers.

pub mod api;
pub mod drops;
mod export;
mod filter;
mod history;
mod message;
mod metrics;
pub mod party;
mod recent;
pub mod record;
mod recorder;
pub mod relay;
pub mod server;
mod store;
#[cfg(test)]
mod testing;
mod wire;

pub use export::Exporter;
pub use metrics::Metrics;
pub use recent::Recent;
pub use recorder::{Batch, Event, Recorder};
pub use relay::Relay;
pub use store::Store;
/// For implementing [`server::Gate`] and [`relay::Cluster`].
pub use tonic::async_trait;
