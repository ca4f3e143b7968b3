//! The one nftables table, whose size depends on nothing in the cluster. The programs decide, and say so
//! in the packet mark; these rules do what the kernel does better: source NAT and refusals.

mod balancer;
mod base_chain;
mod expr;
mod firewalls;
mod forward;
mod forward_rules;
mod held_rule;
pub mod iptables_legacy;
mod notifications;
mod probe;
mod rules;
mod socket;
mod table;

pub use firewalls::Traffic;
pub use notifications::RulesetChanges;
pub use probe::ForwardingProbe;
pub use socket::Nftables;
pub use table::WrittenTable;
