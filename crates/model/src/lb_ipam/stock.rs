//! The pools' addresses, and who has which.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::applicant::{Wish, objection_to_sharing};
use crate::net::Family;
use crate::node_ipam::after;
use crate::objects::{Name, Node};
use crate::pools::{Pool, Pools};

/// The UID of the Service to which each address is promised, or of one of those that share it. An address is
/// written here before a Service shows it, and stays until none does.
pub type Ledger = BTreeMap<IpAddr, Box<str>>;

/// Addresses that no Service may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Reserved {
    pub range: IpNet,
    /// Completes "the address is ...".
    pub what: String,
}

impl Reserved {
    pub fn vip(address: IpAddr) -> Self {
        Self { range: address.into(), what: "the API server's address".into() }
    }

    pub fn inside(kind: &str, range: IpNet) -> Self {
        Self { range, what: format!("inside the {kind} range {range}") }
    }

    pub fn by_node(name: &Name, node: &Node) -> Vec<Self> {
        let own =
            |address: IpAddr| Self { range: address.into(), what: format!("an address of node {name}") };
        node.addresses()
            .map(own)
            .chain(node.pod_cidrs.iter().map(|cidr| Self::inside("pod", *cidr)))
            .collect()
    }

    pub fn matters(&self, pools: &Pools) -> bool {
        pools.iter().any(|pool| pool.overlaps(self.range.into()))
    }
}

/// Often a subnet's own address or its broadcast, so it is given only on request.
fn is_an_edge(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => matches!(v4.octets()[3], 0 | 255),
        IpAddr::V6(v6) => v6.to_bits().trailing_zeros() >= 64,
    }
}

/// A Service, with its wish if it is ours to serve.
pub(super) type Holder<'a> = (&'a Name, Option<&'a Wish>);

pub(super) struct Stock<'a> {
    pub pools: &'a Pools,
    pub reserved: &'a [Reserved],
    /// By the first address of a span: the next that may still be free.
    cursors: BTreeMap<IpAddr, Option<IpAddr>>,
    holders: BTreeMap<IpAddr, Vec<Holder<'a>>>,
    by_sharing_key: BTreeMap<&'a str, BTreeSet<IpAddr>>,
    /// Addresses that a Service uses without having them from us.
    squatters: BTreeMap<IpAddr, &'a Name>,
}

impl<'a> Stock<'a> {
    pub fn new(pools: &'a Pools, reserved: &'a [Reserved]) -> Self {
        let (cursors, holders, by_sharing_key, squatters) = Default::default();
        Self { pools, reserved, cursors, holders, by_sharing_key, squatters }
    }

    pub fn is_held(&self, address: IpAddr) -> bool {
        self.holders.contains_key(&address)
    }

    pub fn is_held_by(&self, address: IpAddr, name: &Name) -> bool {
        self.holders.get(&address).is_some_and(|holders| holders.iter().any(|(holder, _)| *holder == name))
    }

    pub fn give(&mut self, address: IpAddr, holder @ (name, wish): Holder<'a>) {
        if !self.is_held_by(address, name) {
            self.holders.entry(address).or_default().push(holder);
        }
        if let Some(sharing) = wish.and_then(|wish| wish.sharing.as_ref()) {
            self.by_sharing_key.entry(&sharing.key).or_default().insert(address);
        }
    }

    pub fn note_use(&mut self, address: IpAddr, name: &'a Name) {
        self.squatters.insert(address, name);
    }

    /// Why a Service may not have an address. `pools` are those that select it.
    pub fn objection(&self, address: IpAddr, name: &Name, wish: &Wish, pools: &[&Pool]) -> Option<String> {
        let Some(pool) = self.pools.of(address) else { return Some("outside loadBalancer.pools".into()) };
        if !pools.iter().any(|pool| pool.contains(address)) {
            return Some(format!("in the pool {:?}, which does not select this Service", pool.name));
        }
        if let Some(reserved) = self.reserved.iter().find(|reserved| reserved.range.contains(&address)) {
            return Some(reserved.what.clone());
        }
        let earlier =
            self.holders.get(&address).into_iter().flatten().take_while(|(holder, _)| *holder != name);
        earlier.into_iter().find_map(|(holder, other)| {
            let why = other.map_or(Some(String::new()), |other| {
                objection_to_sharing([(&name.namespace, wish), (&holder.namespace, other)])
            });
            Some(format!("held by Service {holder}{}", why?))
        })
    }

    pub fn squatter(&self, address: IpAddr, name: &Name) -> Option<String> {
        let other = self.squatters.get(&address).filter(|other| **other != name)?;
        Some(format!("used by Service {other}"))
    }

    /// The addresses of Services with this one's sharing key.
    pub fn shared_by(&self, wish: &Wish) -> impl Iterator<Item = IpAddr> + use<'_> {
        wish.sharing
            .as_ref()
            .and_then(|sharing| self.by_sharing_key.get(&*sharing.key))
            .into_iter()
            .flatten()
            .copied()
    }

    /// Jumps over reserved ranges, as an IPv6 one has too many addresses to try each. The caller must take it.
    pub fn next_free(&mut self, family: Family, pools: &[&Pool]) -> Option<IpAddr> {
        for span in pools.iter().flat_map(|pool| &pool.addresses).filter(|span| family.has(span.first)) {
            let next = self.cursors.entry(span.first).or_insert(Some(span.first));
            while let Some(address) = next.filter(|address| span.contains(*address)) {
                let reserved = self.reserved.iter().find(|reserved| reserved.range.contains(&address));
                *next = after(reserved.map_or(address, |reserved| reserved.range.broadcast()));
                let is_used = self.holders.contains_key(&address) || self.squatters.contains_key(&address);
                if reserved.is_none() && !is_used && !is_an_edge(address) {
                    return Some(address);
                }
            }
        }
        None
    }
}
