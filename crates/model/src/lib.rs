//! The cluster as plain types, and the pure decisions made from them.
//!
//! Nothing here does I/O or knows Kubernetes' wire types or Linux.

pub mod ipcache;
pub mod labels;
pub mod lb_ipam;
pub mod net;
pub mod network;
pub mod node_ipam;
pub mod objects;
pub mod pod_ipam;
pub mod policy;
pub mod probes;
pub mod reason;
pub mod report;
pub mod services;
pub mod settings;

// The agent shares these between its threads.
const _: () = {
    const fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<(services::ServiceTable, policy::Compiler, policy::Policies)>();
};
