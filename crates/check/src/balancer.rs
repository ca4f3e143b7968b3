//! LoadBalancer addresses and their announcement, whichever of Cilium, MetalLB and kube-vip is configured for them.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use serde_json::{Map, Value as Json};

use crate::net;
use crate::value::{Origin, Value};

/// Settings under the names that Bootlace's chart has for them.
pub type Fields = Map<String, Json>;

#[derive(Clone, Debug, Default)]
pub struct Balancer {
    pub pools: Vec<Pool>,
    pub peers: Vec<Peer>,
    pub communities: Vec<String>,
    pub advertises_pods: bool,
    /// The values of `loadBalancerClass` that are served.
    pub classes: Vec<String>,
    /// Each address that a Service asks for, with that Service's name.
    pub pins: Vec<(String, Value)>,
    /// Pools that an advertisement names, and that do not exist.
    pub missing_pools: Vec<Value>,
    /// Settings that the fields here cannot hold, each in a few words.
    pub leftovers: Vec<(String, Origin)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    Cilium,
    MetalLb,
    KubeVip,
}

impl Owner {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cilium => "Cilium",
            Self::MetalLb => "MetalLB",
            Self::KubeVip => "kube-vip",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub owner: Owner,
    pub name: String,
    pub origin: Origin,
    /// Each a CIDR, an address or `FIRST-LAST`, as written.
    pub addresses: Vec<Value>,
    pub fields: Fields,
    pub l2: bool,
    pub bgp: bool,
    /// The prefix lengths that its addresses are advertised with, each with whether it is for IPv4.
    pub aggregations: Vec<(Value, bool)>,
}

impl Pool {
    pub fn new(owner: Owner, name: &str, origin: &Origin, addresses: Vec<Value>) -> Self {
        Self {
            owner,
            name: name.into(),
            origin: origin.clone(),
            addresses,
            fields: Fields::new(),
            l2: false,
            bgp: false,
            aggregations: Vec::new(),
        }
    }

    /// The spans that can be read.
    pub fn spans(&self) -> impl Iterator<Item = (RangeInclusive<IpAddr>, &Value)> {
        self.addresses.iter().filter_map(|written| Some((span(written.text()?)?, written)))
    }
}

#[derive(Clone, Debug)]
pub struct Peer {
    pub origin: Origin,
    pub local_asn: Json,
    pub fields: Fields,
    /// Whether it has a password, which is never read.
    pub has_password: bool,
}

/// From the first address to the last, if both are of one family and in order.
pub fn span(text: &str) -> Option<RangeInclusive<IpAddr>> {
    if let Some(range) = net::parse_range(text.trim()) {
        return Some(range.network()..=range.broadcast());
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last): (IpAddr, IpAddr) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && first.is_ipv4() == last.is_ipv4()).then_some(first..=last)
}
