//! The one nftables table, whose size depends on nothing in the cluster. The programs decide, and say so
//! in the packet mark; these rules do what the kernel does better: source NAT and refusals.

mod expr;
mod forward;
mod held_rule;
mod notifications;
mod rules;
mod socket;
mod table;

pub use notifications::RulesetChanges;
pub use socket::Nftables;
pub use table::WrittenTable;
