//! NetworkPolicies as they were written, with the API's defaults applied.

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Flaws, Profile};
use crate::labels::{Labels, Selector};
use crate::net::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub uid: Box<str>,
    pub pods: Selector,
    /// `None` for a direction that is not among the `policyTypes`.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
    pub flaws: Flaws,
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }
}

/// Unlike in the API, an empty list matches nothing, so dropping an unreadable part never allows more.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// `None` is anyone.
    pub peers: Option<PeerSelector>,
    pub ports: Vec<Port>,
}

/// A rule's `from` or `to` list.
pub type PeerSelector = Arc<[Peer]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Pods { namespaces: Namespaces, pods: Selector },
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Namespaces {
    /// The policy's own.
    Only(Box<str>),
    Selected(Selector),
}

impl Peer {
    /// `namespace_labels` is `None` if the Pod arrived before its Namespace. Only an empty selector matches then,
    /// and not even `DoesNotExist` does.
    pub(crate) fn selects(&self, profile: &Profile, namespace_labels: Option<&Labels>) -> bool {
        let Self::Pods { namespaces, pods } = self else { return false };
        let is_inside = match namespaces {
            Namespaces::Only(name) => *name == profile.namespace,
            Namespaces::Selected(selector) => {
                namespace_labels.map_or(selector.0.is_empty(), |labels| selector.matches(labels))
            }
        };
        is_inside && pods.matches(&profile.labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Port {
    /// Every protocol, those without ports included.
    Any,
    Range(Protocol, u16, u16),
    /// Whichever port of the receiving pod has this name.
    Named(Protocol, Box<str>),
}
