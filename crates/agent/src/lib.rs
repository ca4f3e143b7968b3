//! The agent on each node.
//!
//! One thread, the `control` loop, owns the node's state and runs the `controllers`, which are the only writers of
//! the datapath's configuration. Everything else either sends it a message or reads what it last published. So a
//! slow API server never delays a pod, and a slow kernel call never delays a health check.
#![cfg(target_os = "linux")]

pub mod cleanup;
mod cni;
mod control;
mod controllers;
mod figures;
mod heap;
mod host_namespace;
mod install;
mod notifications;
mod observer;
mod serve;
mod settings;
mod shared;
mod start;
mod store;
mod workers;

use bootlace_model::objects::Name;

pub use host_namespace::HostNamespace;
pub use settings::start_logging;
pub use start::run;

/// Who this agent is.
#[derive(Clone)]
pub struct Identity {
    pub node: Name,
    pub pod: Name,
}
