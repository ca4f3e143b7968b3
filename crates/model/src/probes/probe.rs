//! One probe, and what it is sent for.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::net::gateway_ip;
use crate::network::{LocalNode, Peer};
use crate::objects::Name;

/// A probe that has no answer by then is lost. Three losses and one interval must fit in three seconds.
pub const ANSWER_TIME: Duration = Duration::from_millis(500);

/// A packet that the peer's datapath sends back on the path that it came by, so its agent need not be running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub transport: Transport,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub path: ProbePath,
    /// Of the IP packet; 0 for the smallest.
    pub size: u32,
}

/// Firewalls tell these apart, so a path is proven by all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Icmp,
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProbePath {
    /// By the destination's route.
    Routed,
    /// By the route to this address of the peer's.
    Native(IpAddr),
    Tunnel,
    /// As `Routed`, and answered only while the peer's agent reaches the API server.
    IfInSync,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub peer: Name,
    pub purpose: Purpose,
    pub probe: Probe,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    PathSelection,
    Reachability,
    Staleness,
}

/// Every request gets one. An answer that comes late follows the loss, and counts: the path works.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Answered,
    Lost,
}

impl Transport {
    pub(super) const ALL: [Self; 3] = [Self::Icmp, Self::Tcp, Self::Udp];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Icmp => "ICMP",
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

impl Probe {
    pub(super) fn echo(source: IpAddr, destination: IpAddr) -> Self {
        Self { transport: Transport::Icmp, source, destination, path: ProbePath::Routed, size: 0 }
    }

    /// An echo for each family, between the two nodes' gateway IPs, the way that pods' packets go.
    pub(super) fn along_pod_path(local: &LocalNode, peer: &Peer) -> impl Iterator<Item = Self> {
        let gateways = peer.pod_cidrs.iter().map(gateway_ip);
        gateways.filter_map(|gateway| Some(Self::echo(local.gateway_ip(gateway)?, gateway)))
    }

    pub(super) fn by_each_transport(self) -> [Self; 3] {
        Transport::ALL.map(|transport| Self { transport, ..self })
    }
}
