//! The cluster and the host as plain types, and the pure decisions made from them. [`node`] ties them together.
//!
//! Nothing here does I/O or knows Kubernetes' wire types or Linux.

pub mod announce;
pub mod bgp;
pub mod dns_patterns;
pub mod endpoints;
pub mod firewall;
mod hash;
pub mod host;
pub mod ipcache;
pub mod key;
pub mod labels;
pub mod lb_ipam;
mod multiset;
pub mod net;
pub mod network;
pub mod node;
pub mod node_ipam;
pub mod nodes;
pub mod objects;
pub mod pod_ipam;
pub mod policy;
pub mod pools;
pub mod probes;
pub mod programmed;
pub mod reason;
pub mod report;
pub mod services;
pub mod settings;
pub mod versioned;
