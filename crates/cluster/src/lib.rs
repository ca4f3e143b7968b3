//! Finds the API server, watches it, and converts its objects to the model.
//!
//! An agent uses [`Api`], which needs no address to start from. Commands on an operator's machine
//! use [`operator`], which follows kubectl's habits.

mod account;
pub mod agents;
mod api;
pub mod convert;
mod discovery;
mod leader;
mod link;
pub mod operator;
mod publish;
mod review;
mod sandbox;
mod watch;
mod withdraw;

pub use api::Api;
pub use discovery::{ApiOptions, Places, dialled_by_kubelet};
pub use leader::IpamProblems;
pub use review::Review;
pub use watch::Freshness;
pub use withdraw::withdraw_condition;

/// On a Node: the addresses at which peers reach it, separated by commas.
pub const UNDERLAY_ANNOTATION: &str = "bootlace.io/underlay";
/// On a Node: the pod CIDRs that its agent found safe, separated by commas.
pub const POD_CIDRS_ANNOTATION: &str = "bootlace.io/pod-blocks";
/// On a Node: its public WireGuard key. Removing it makes the agent replace the key.
pub const KEY_ANNOTATION: &str = "bootlace.io/wireguard-key";
/// On a Node that has a key: the UDP port of its WireGuard device.
pub const WIREGUARD_PORT_ANNOTATION: &str = "bootlace.io/wireguard-port";
/// On a Node that has a key only for the peers that have encryption on.
pub const WIREGUARD_OPTIONAL_ANNOTATION: &str = "bootlace.io/wireguard-optional";
/// On a Node: its subnets that hold addresses of `loadBalancer.pools`, separated by commas.
pub const POOL_LINKS_ANNOTATION: &str = "bootlace.io/pool-links";
/// On an agent's Pod: its report, as JSON.
pub const REPORT_ANNOTATION: &str = "bootlace.io/report";
