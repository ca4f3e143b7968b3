//! Network policy: the compiler, and offline evaluation.
//!
//! A node compiles only the policies of its local endpoints and of itself, into three [`Tables`]. The distinct
//! `from` and `to` lists of those policies are its *peer selectors*. Addresses that match the same selectors share an
//! *identity*, and endpoints with the same rules share a *rule set*. Unlike Cilium's identities, both are local to
//! the node. Precedence is resolved here, so the tables hold final verdicts.

mod compiler;
pub mod exemptions;
mod expand;
mod id_allocator;
mod identities;
mod indirect;
mod matching;
pub mod names;
pub mod path;
mod ports;
mod precedence;
mod prefixes;
mod rules;
mod store;
mod tables;
pub mod verdict;

pub use compiler::{Compiler, Inputs, LocalEndpoint, LocalHost};
pub use identities::MAX_PEER_SELECTORS;
pub use matching::Match;
pub use ports::{PortPrefix, ProtocolPort};
pub use precedence::Verdict;
pub use rules::Refusal;
pub use store::Policies;
pub use tables::{LINK_LOCAL, PeerKey, PolicyKey, Role, Subject, Tables, Tracked, WILDCARD_IDENTITY};

pub use crate::objects::policy::*;

#[cfg(test)]
mod tests;
