//! What the DNS proxy is told, and what follows from the answers that it has seen.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::dns_patterns::Patterns;

/// How many pairs of a name and an address one pod may have learnt.
pub const MAX_RECORDS_PER_POD: usize = 4096;
/// How many addresses of one answer are learnt.
pub const MAX_ADDRESSES_PER_ANSWER: usize = 256;
/// In seconds. Clients go on using an address for a while after its TTL.
pub const GRACE: u32 = 60;
pub const LONGEST_TTL: u32 = 24 * 3600;

/// It is stored for the proxy, which may be of an earlier release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct DnsPolicy {
    /// Those whose lookups may pass the proxy, by each of their addresses.
    pub pods: BTreeMap<IpAddr, ProxiedPod>,
    /// Every list of names that a verdict lets pods look up.
    pub filters: BTreeSet<Patterns>,
    pub ports: BTreeSet<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProxiedPod {
    /// The index of its veth, which both of its families share and no later pod gets.
    pub device: u32,
    /// Every list of names by which one of its verdicts allows.
    pub names: BTreeSet<Patterns>,
}

/// An address that a pod was given for a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub device: u32,
    pub address: IpAddr,
    pub name: Box<str>,
    /// In seconds since boot.
    pub expires: u32,
    /// It has expired, and is kept for a connection that is still open.
    pub is_in_use: bool,
}

/// Lets a pod use the verdicts that go by one list of names, for one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grant {
    pub device: u32,
    pub address: IpAddr,
    /// A [`Patterns::id`].
    pub names: u64,
}

impl DnsPolicy {
    pub fn is_needed(&self) -> bool {
        !self.pods.is_empty()
    }
}

impl ProxiedPod {
    /// What these records of its own allow it, each until when.
    pub fn grants<'a>(&self, records: impl IntoIterator<Item = &'a Record>) -> HashMap<Grant, u32> {
        let (mut grants, mut lists) = (HashMap::new(), HashMap::new());
        for Record { address, name, expires, .. } in records {
            let matching =
                || self.names.iter().filter(|names| names.matches(name)).map(Patterns::id).collect();
            for &names in lists.entry(name).or_insert_with(matching) as &Vec<_> {
                let until =
                    grants.entry(Grant { device: self.device, address: *address, names }).or_default();
                *until = (*expires).max(*until);
            }
        }
        grants
    }

    /// Takes from `records` those to forget when the pod is at its limit. A quarter goes at once, since this is dear.
    pub fn evict(&self, records: &mut Vec<Record>) -> Vec<Record> {
        records.sort_by_cached_key(|Record { name, expires, is_in_use, .. }| {
            std::cmp::Reverse((self.names.iter().any(|names| names.matches(name)), *is_in_use, *expires))
        });
        records.split_off(records.len().min(MAX_RECORDS_PER_POD / 4 * 3))
    }
}

#[test]
fn a_pod_at_its_limit_keeps_what_its_rules_and_connections_need() {
    let names = Patterns::from_iter(crate::dns_patterns::Pattern::new("*.example.com"));
    let pod = ProxiedPod { device: 7, names: [names.clone()].into() };
    let record = |name: &str, expires: u32, is_in_use| Record {
        device: 7,
        address: std::net::Ipv4Addr::from_bits(expires).into(),
        name: name.into(),
        expires,
        is_in_use,
    };
    let (open, useless) = (record("a.example.com", 1, true), record("other.org", 9999, false));
    let mut records: Vec<_> = (2..4097).map(|expires| record("b.example.com", expires, false)).collect();
    records.extend([open.clone(), useless.clone()]);

    let evicted = pod.evict(&mut records);
    assert!(records.contains(&open) && evicted.contains(&useless) && records.len() == 3072);
    let renewed = Record { name: "c.example.com".into(), expires: 50, ..open.clone() };
    let grant = Grant { device: 7, address: open.address, names: names.id() };
    assert_eq!(pod.grants([&renewed, &open, &useless]), [(grant, 50)].into());
}
