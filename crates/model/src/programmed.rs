//! What `bootlace trace` asks of one node's BPF maps, and what they hold.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::net::Protocol;
use crate::policy::{Direction, Role};
use crate::services::{Frontend, FrontendKey};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    pub frontends: Vec<FrontendKey>,
    /// A local pod, and a name that it may have looked up.
    pub name: Option<(IpAddr, String)>,
    pub checks: Vec<Check>,
    pub destinations: Vec<IpAddr>,
}

/// The policy of one end of a new connection.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub subject: IpAddr,
    pub direction: Direction,
    pub peer: IpAddr,
    pub role: Role,
    pub port: (u16, Protocol),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// Those that exist.
    pub frontends: Vec<(FrontendKey, Frontend)>,
    /// Those of the name.
    pub addresses: Vec<IpAddr>,
    /// These two are in the order of the question.
    pub rulings: Vec<Ruling>,
    pub ways: Vec<Way>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ruling {
    /// No policy affects this end in this direction.
    Unaffected,
    Allowed,
    AllowedByName,
    /// Allowed through the DNS proxy.
    Proxied,
    /// Denied, and let through.
    Audited,
    Denied,
    /// A rule by name would allow it, had the pod looked the address up.
    NotLookedUp,
    /// The pod has no entry.
    CutOff,
}

/// Where a node sends a pod's packet. A peer is named by its underlay address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Way {
    Host,
    LocalPod,
    NoSuchPod,
    Stack {
        masquerades: bool,
    },
    Native(IpAddr),
    Tunnel(IpAddr),
    WireGuard(IpAddr),
    /// Encryption is on, and it would leave in the clear.
    Refused,
}
