//! From the nodes and the host's own network to this node's routes and ranges.

mod barred;
mod host;
mod key;
mod mtu;
mod owners;
mod plan;
mod safety;

pub use host::{Address, Device, Host, Route, Via};
pub use key::PublicKey;
pub use plan::{Facts, Path, Peer, Plan, Range, RangeKind, SourceNat, Tunnels, gateway_ip, gateway_ip_for};
pub use safety::{Verdict, judge_blocks};

#[cfg(test)]
mod tests;
