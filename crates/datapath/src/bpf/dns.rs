//! The addresses that pods have looked up. The DNS proxy and the agent both write them, so they outlive either.
//!
//! Neither waits for the other. The proxy stores a record and then reads the policy, while the agent stores the
//! policy and then reads the records. So one of them always derives the grant.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use bootlace_model::dns_patterns::name_id;
use bootlace_model::net::Protocol;
use bootlace_model::policy::names::{DnsPolicy, Grant, Record};

use super::maps::Maps;
use super::table::{Table, WriteError};
use crate::layout::*;

pub struct DnsMaps {
    grants: Table<dns_key, u32>,
    records: Table<dns_key, dns_record>,
    filters: Table<tuple, u64>,
}

impl DnsMaps {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        Ok(Self {
            grants: maps.table("dns_grants")?,
            records: maps.table("dns_records")?,
            filters: maps.table("dns_filters")?,
        })
    }

    /// For a process beside the agent.
    pub fn find(root: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            grants: Table::find("dns_grants", root)?,
            records: Table::find("dns_records", root)?,
            filters: Table::find("dns_filters", root)?,
        })
    }

    /// The ID of the patterns that the programs have let a pod's last packet to this resolver look up. Zero is all.
    pub fn filter(&self, pod: IpAddr, resolver: SocketAddr, protocol: Protocol) -> Option<u64> {
        self.filters.get(&tuple {
            source: pod.into(),
            destination: resolver.ip().into(),
            destination_port: resolver.port().to_be(),
            protocol: protocol as u8,
            ..tuple::default()
        })
    }

    pub fn records(&self) -> io::Result<Vec<Record>> {
        let mut all = Vec::new();
        self.records.scan(|key, record| all.push(decode(&key, &record))).map(|()| all)
    }

    /// By the [`name_id`] of its name.
    pub fn record(&self, device: u32, address: IpAddr, name: u64) -> Option<Record> {
        let key = key(device, address, name);
        self.records.get(&key).map(|record| decode(&key, &record))
    }

    /// Never shortens a record's life.
    pub fn add_record(
        &self,
        Record { device, address, name, expires, .. }: &Record,
    ) -> Result<(), WriteError> {
        let key = key(*device, *address, name_id(name));
        let mut record = dns_record { expires: *expires, is_in_use: 0, length: 0, name: [0; _] };
        record.length =
            record.name.iter_mut().zip(name.bytes()).map(|(slot, byte)| *slot = byte).count() as u8;
        if self.records.get(&key).is_some_and(|held| held.expires >= *expires) {
            Ok(())
        } else {
            self.records.set(&key, &record)
        }
    }

    pub fn remove_record(&self, record: &Record) {
        self.records.remove(&key(record.device, record.address, name_id(&record.name)));
    }

    /// Likewise. One failure does not stop the rest.
    pub fn add_grants(&self, grants: &HashMap<Grant, u32>) -> Result<(), WriteError> {
        let add = |(grant, until): (&Grant, &u32)| {
            let key = key(grant.device, grant.address, grant.names);
            if self.grants.get(&key).is_some_and(|held| held >= *until) {
                Ok(())
            } else {
                self.grants.set(&key, until)
            }
        };
        grants.iter().map(add).fold(Ok(()), Result::and)
    }

    pub fn is_granted(&self, device: u32, address: IpAddr, names: u64, now: u32) -> bool {
        self.grants.get(&key(device, address, names)).is_some_and(|until| now <= until)
    }

    pub fn remove_grant(&self, grant: &Grant) {
        self.grants.remove(&key(grant.device, grant.address, grant.names));
    }

    /// Grants what earlier lookups allow under a new policy.
    pub fn apply(&self, policy: &DnsPolicy) -> Result<(), WriteError> {
        let mut by_device: HashMap<u32, Vec<Record>> = HashMap::new();
        for record in self.records().map_err(|error| self.records.explain(&error))? {
            by_device.entry(record.device).or_default().push(record);
        }
        let grants = policy.pods.values().filter_map(|pod| Some(pod.grants(&by_device.remove(&pod.device)?)));
        grants.map(|grants| self.add_grants(&grants)).fold(Ok(()), Result::and)
    }

    /// Removes what departed pods have learnt, and what has expired unless its pod still has a connection there.
    /// Returns whether there was any entry, expired or not.
    pub fn collect_garbage(&self, maps: &Maps, now: u32) -> io::Result<bool> {
        let (mut grants, mut records) = (Vec::new(), Vec::new());
        self.grants.scan(|key, until| grants.push((key, until)))?;
        self.records.scan(|key, record| records.push((key, record.expires)))?;
        if grants.is_empty() && records.is_empty() {
            return Ok(false);
        }
        // After the scans, so that it has every pod which they have met.
        let mut present = HashSet::new();
        maps.pods.scan(|_, pod| _ = present.insert(pod.ifindex))?;
        let is_over = |key: &dns_key, until: u32| until < now || !present.contains(&key.ifindex);
        let [grants, records]: [Vec<_>; 2] = [grants, records].map(|all| {
            all.into_iter().filter(|(key, until)| is_over(key, *until)).map(|(key, _)| key).collect()
        });
        let in_use =
            if grants.is_empty() && records.is_empty() { HashSet::new() } else { maps.servers_of_pods()? };
        let is_in_use = |key: &dns_key| in_use.contains(&(key.ifindex, key.address.into()));

        // Each is read again, since the pod may have asked again meanwhile.
        for key in grants
            .iter()
            .filter(|key| !is_in_use(key) && self.grants.get(key).is_some_and(|until| is_over(key, until)))
        {
            self.grants.remove(key);
        }
        for key in records {
            let Some(held) = self.records.get(&key).filter(|held| is_over(&key, held.expires)) else {
                continue;
            };
            // The mark only spares it from eviction.
            let _ = self.records.put(&key, is_in_use(&key).then_some(dns_record { is_in_use: 1, ..held }));
        }
        Ok(true)
    }
}

fn key(ifindex: u32, address: IpAddr, names: u64) -> dns_key {
    let prefix_length = 8 * (size_of::<dns_key>() - size_of::<u32>()) as u32;
    dns_key { prefix_length, ifindex, address: address.into(), names }
}

fn decode(key: &dns_key, record: &dns_record) -> Record {
    Record {
        device: key.ifindex,
        address: key.address.into(),
        name: record.name.iter().take(record.length.into()).copied().map(char::from).collect(),
        expires: record.expires,
        is_in_use: record.is_in_use != 0,
    }
}
