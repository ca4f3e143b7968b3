//! NetworkPolicy: the objects, and their compiler.
//!
//! A node compiles only what concerns its own pods, into three [`Tables`]. The distinct `from` and `to` lists of
//! those policies are its *audiences*. Addresses that are in the same audiences share an *identity*, and pods that
//! the same rules apply to share a *rule set*. Both are numbers that mean nothing on another node.

mod compiler;
mod identities;
mod numbers;
pub mod path;
mod ranges;
mod rules;
mod store;
mod tables;
pub mod verdict;

pub use compiler::{Compiler, LocalEndpoint};
pub use rules::{MAX_PEER_SELECTORS, Refusal};
pub use store::Policies;
pub use tables::{PolicyKey, PortPrefix, Subject, Tables, Tracked, WILDCARD_IDENTITY};

pub use crate::objects::network_policy::{Direction, Namespaces, Peer, PeerSelector, Policy, Port, Rule};

#[cfg(test)]
mod tests;
