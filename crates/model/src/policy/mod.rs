//! NetworkPolicy: the compiler, and offline evaluation.
//!
//! A node compiles only the policies of its local endpoints, into three [`Tables`]. The distinct `from` and `to`
//! lists of those policies are its *peer selectors*. Addresses that match the same selectors share an *identity*,
//! and endpoints with the same rules share a *rule set*. Unlike Cilium's identities, both are local to the node.

mod compiler;
mod id_allocator;
mod identities;
pub mod path;
mod ranges;
mod rules;
mod store;
mod tables;
pub mod verdict;

pub use compiler::{Compiler, LocalEndpoint};
pub use identities::MAX_PEER_SELECTORS;
pub use rules::Refusal;
pub use store::Policies;
pub use tables::{PolicyKey, PortPrefix, Subject, Tables, Tracked, WILDCARD_IDENTITY};

pub use crate::objects::network_policy::{Direction, Namespaces, Peer, PeerSelector, Policy, Port, Rule};

#[cfg(test)]
mod tests;
