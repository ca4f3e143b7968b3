//! A Service, as far as addresses go.

use std::net::IpAddr;

use crate::labels::Labels;
use crate::net::{Family, Protocol};
use crate::pools::Pools;

/// The `loadBalancerClass` that names Bootlace. A Service without a class is served too.
pub const CLASS: &str = "bootlace.io/load-balancer";
/// On a Service: the addresses it asks for, one a family at most, separated by commas.
pub const REQUEST_ANNOTATION: &str = "bootlace.io/load-balancer-ips";
/// The type of the condition in which a Service is told the outcome.
pub const CONDITION: &str = "bootlace.io/AddressAssigned";
/// The condition's reason when all is well.
pub const ASSIGNED: &str = "Assigned";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Applicant {
    pub uid: Box<str>,
    /// In RFC 3339, which sorts by time. The older Service wins a tie.
    pub created: Box<str>,
    /// `None` unless it is a LoadBalancer Service.
    pub wish: Option<Wish>,
    /// The addresses in `status.loadBalancer.ingress`.
    pub shown: Vec<IpAddr>,
    pub shows_hostname: bool,
    /// Its ClusterIPs and `externalIPs`.
    pub other_addresses: Vec<IpAddr>,
    pub condition: Option<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wish {
    pub class: Option<Box<str>>,
    pub labels: Labels,
    pub families: Vec<Family>,
    /// `RequireDualStack`. Otherwise a family without any pool is left out quietly.
    pub needs_every_family: bool,
    pub requested: Vec<IpAddr>,
    pub pool: Option<Box<str>>,
    pub sharing: Option<Sharing>,
    pub ports: Vec<(u16, Protocol)>,
    /// Its selector, under `externalTrafficPolicy: Local`.
    pub local_backends: Option<Labels>,
    /// Why a request cannot be read.
    pub flaw: Option<String>,
}

/// Services with the same key may have the same address.
#[derive(Clone, Debug, PartialEq)]
pub struct Sharing {
    pub key: Box<str>,
    /// The other namespaces that it shares with. `*` stands for all.
    pub namespaces: Vec<Box<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub reason: String,
    pub message: String,
}

impl Applicant {
    /// Whether a plan can depend on this Service.
    pub fn matters(&self, pools: &Pools) -> bool {
        let mut addresses = self.shown.iter().chain(&self.other_addresses);
        self.wish.is_some() || self.condition.is_some() || addresses.any(|address| pools.contains(*address))
    }
}

impl Wish {
    pub(super) fn mistake(&self) -> Option<String> {
        let foreign = self.requested.iter().find(|address| !self.families.contains(&Family::of(**address)));
        let foreign =
            foreign.map(|it| format!("{it} is requested, but spec.ipFamilies lacks {}", Family::of(*it)));
        self.flaw.clone().or(foreign)
    }
}

/// Why two Services cannot have one address, to follow "held by Service NAME". Each comes with its namespace.
pub(super) fn objection_to_sharing(
    [(namespace, wish), (other_namespace, other)]: [(&str, &Wish); 2],
) -> Option<String> {
    let Some(own) = &wish.sharing else { return Some(String::new()) };
    let Some(theirs) = other.sharing.as_ref().filter(|theirs| theirs.key == own.key) else {
        return Some(", which lacks this sharing key".into());
    };
    let admits =
        |sharing: &Sharing, namespace| sharing.namespaces.iter().any(|it| ["*", namespace].contains(&&**it));
    if namespace != other_namespace && !(admits(own, other_namespace) && admits(theirs, namespace)) {
        return Some(", and the two do not share across their namespaces".into());
    }
    if let Some((port, protocol)) = wish.ports.iter().find(|port| other.ports.contains(port)) {
        return Some(format!(", which has port {port}/{protocol} too"));
    }
    // One node draws the traffic of both.
    let needs_other_nodes =
        wish.local_backends.as_ref().zip(other.local_backends.as_ref()).is_some_and(|(a, b)| a != b);
    needs_other_nodes
        .then(|| ", and under externalTrafficPolicy: Local the two need the same selector".into())
}
