//! What a node brings to the election of an address's holder.

use std::net::IpAddr;

use crate::hash;
use crate::host::Mac;

/// From worst to best. The numbers are on the wire, and in the pinned map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fitness {
    /// It has heard nobody on the link lately, so others may have taken over meanwhile.
    Alone = 1,
    /// It cannot serve the address, or may not know its backends.
    Unfit,
    /// It can, but any fit node should instead.
    Reluctant,
    Fit,
}

impl Fitness {
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Alone, Self::Unfit, Self::Reluctant, Self::Fit]
            .into_iter()
            .find(|known| *known as u8 == number)
    }
}

/// A hash of the node's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub [u8; 3]);

impl NodeId {
    pub fn of(node: &str) -> Self {
        let [first, second, third, ..] = hash::score("node", node).to_be_bytes();
        Self([first, second, third])
    }
}

/// What a node adds to its ARP and NDP messages. Of two holders, the one with the greater tag stays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    pub fitness: Fitness,
    pub node: NodeId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub index: u32,
    pub mac: Mac,
    /// This node's address there, in the family of the one that is elected.
    pub source: IpAddr,
    /// Other hosts there, whose answers show that the link works.
    pub witnesses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidacy {
    /// Each has an election of its own.
    pub links: Vec<Link>,
    pub fitness: Fitness,
    /// If not, it only keeps the address until another node takes it.
    pub may_claim: bool,
    /// How many other nodes should claim it first, counted up to [`Self::FAR`].
    pub rank: usize,
    pub has_rivals: bool,
    /// The only nodes that can serve it. `None` if all can, or this node's knowledge may be old.
    pub only: Option<Vec<NodeId>>,
}

impl Candidacy {
    /// From this rank on a node seldom probes the holder, so that the cost does not grow with the cluster.
    pub const FAR: usize = 4;

    pub(super) fn admits(&self, node: NodeId) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&node))
    }
}
