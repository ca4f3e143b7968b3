//! Why a claim is not served, or not to every client.

use super::frontends::{Clients, FrontendKey};
use super::owner::Owner;
use crate::reason::Reason;
use crate::report::Problem;

/// Complete refusals sort before partial ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Refusal {
    /// Names the component that the port is reserved for.
    ReservedPort(&'static str),
    NodePort,
    SpecialAddress,
    PodAddress,
    ClusterIp,
    ForeignHostIp,
    Conflict,
    NotAllowed,
    NotAllowedInside,
    NotAllowedOutside,
}

impl Refusal {
    /// The clients that are served despite a partial refusal.
    pub fn still_served(self) -> Option<Clients> {
        match self {
            Self::NotAllowedInside => Some(Clients::Outside),
            Self::NotAllowedOutside => Some(Clients::Inside),
            _ => None,
        }
    }

    pub fn explain(self, owner: &Owner, key: FrontendKey) -> Problem {
        const OTHER_PORT: &str = "use another port";
        const OTHER_ADDRESS: &str = "use another address";
        const ALLOW: &str = "have the cluster's administrator add the address to externalIPs.allowedCIDRs";
        let reserved;
        let (cause, fix) = match self {
            Self::ReservedPort(component) => {
                reserved = format!("that port is reserved for {component}");
                (&*reserved, OTHER_PORT)
            }
            Self::NodePort => ("that port is a Service's nodePort or healthCheckNodePort", OTHER_PORT),
            Self::SpecialAddress => (
                "that address is unspecified, loopback, link-local, multicast or a cloud's metadata service",
                OTHER_ADDRESS,
            ),
            Self::PodAddress => ("that address is in a pod CIDR", OTHER_ADDRESS),
            Self::ClusterIp => ("that address is a ClusterIP", OTHER_ADDRESS),
            Self::ForeignHostIp => (
                "the node does not have that address now",
                "remove hostIP, or give one of the node's addresses",
            ),
            Self::Conflict => ("another Service or pod has it", "use another address or port"),
            Self::NotAllowed | Self::NotAllowedOutside => {
                ("that address is not in externalIPs.allowedCIDRs", ALLOW)
            }
            Self::NotAllowedInside => ("that address is neither a node's nor in loadBalancer.pools", ALLOW),
        };
        let (reason, outcome) = match self.still_served() {
            Some(Clients::Outside) => {
                (Reason::ExternalIPRestricted, "is served only to packets from the network")
            }
            Some(_) => (Reason::ExternalIPRestricted, "is served only to pods and nodes"),
            None => (Reason::AddressRefused, "is not served"),
        };
        Problem::new(reason, format!("{key} of {owner} {outcome}: {cause}"), fix)
    }
}
