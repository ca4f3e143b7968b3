//! The pools that LoadBalancer addresses come from: the value `loadBalancer.pools`.

use std::net::IpAddr;
use std::ops::Deref;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::labels::Selector;
use crate::net::Span;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pool {
    /// Entries may share one, and all that are a bare string do.
    #[serde(default = "default_name")]
    pub name: Box<str>,
    #[serde(deserialize_with = "one_or_more")]
    pub addresses: Vec<Span>,
    #[serde(default)]
    pub announce: Announce,
    /// If not, a Service must ask for the pool or for one of its addresses.
    #[serde(default = "yes")]
    pub auto_assign: bool,
    #[serde(default)]
    pub service_selector: Selector,
    #[serde(default)]
    pub namespace_selector: Selector,
    /// The nodes that may announce its addresses.
    #[serde(default)]
    pub node_selector: Selector,
    /// The devices that answer ARP and NDP for them. If empty, each address's subnet decides.
    #[serde(default)]
    pub interfaces: Vec<String>,
}

fn default_name() -> Box<str> {
    "default".into()
}

fn yes() -> bool {
    true
}

fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Span>, D::Error> {
    let list = match Value::deserialize(from)? {
        Value::String(one) => vec![one].into(),
        list => list,
    };
    Deserialize::deserialize(list).map_err(serde::de::Error::custom)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Announce {
    #[default]
    L2,
    Bgp,
    Both,
}

impl Pool {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|span| span.contains(address))
    }

    pub fn overlaps(&self, other: Span) -> bool {
        self.addresses.iter().any(|span| span.overlaps(other))
    }

    pub fn uses_l2(&self) -> bool {
        self.announce != Announce::Bgp
    }

    pub fn uses_bgp(&self) -> bool {
        self.announce != Announce::L2
    }

    /// Whether it is meant for some Services only.
    pub fn is_selective(&self) -> bool {
        !(self.service_selector.0.is_empty() && self.namespace_selector.0.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Vec<Value>")]
pub struct Pools(Vec<Pool>);

impl Pools {
    /// The first that has the address.
    pub fn of(&self, address: IpAddr) -> Option<&Pool> {
        self.iter().find(|pool| pool.contains(address))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.of(address).is_some()
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.iter().flat_map(|pool| pool.addresses.iter().copied())
    }
}

impl Deref for Pools {
    type Target = [Pool];

    fn deref(&self) -> &[Pool] {
        &self.0
    }
}

impl TryFrom<Vec<Value>> for Pools {
    type Error = serde_json::Error;

    fn try_from(entries: Vec<Value>) -> serde_json::Result<Self> {
        let read = |entry: Value| match entry {
            Value::String(addresses) => Pool::deserialize(serde_json::json!({"addresses": addresses})),
            entry => Pool::deserialize(entry),
        };
        entries.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}
