//! Writes the compiled policy atomically.
//!
//! Each map is double-buffered in two banks. A change goes to the inactive bank, one write switches banks, and then
//! the other bank is updated too.

use std::net::IpAddr;

use bootlace_model::policy::{PolicyKey, Subject, Tables, Tracked, WILDCARD_IDENTITY};
use bootlace_model::versioned::Seen;
use ipnet::IpNet;

use super::maps::{Maps, Usage};
use super::table::{Plain, Table, WriteError, window};
use crate::layout::*;

const _: () = assert!(WILDCARD_IDENTITY == ANY_IDENTITY);

pub struct PolicyMaps {
    state: Table<u32, policy_state>,
    subjects: Table<policy_address_key, subject>,
    identities: Table<policy_address_key, u32>,
    allowed: Table<policy_key, u8>,
    /// The version of the tables that both banks hold in full.
    written: Seen,
}

impl PolicyMaps {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        Ok(Self {
            state: maps.table("policy_state")?,
            subjects: maps.table("policy_subjects")?,
            identities: maps.table("policy_identities")?,
            allowed: maps.table("policy_grants")?,
            written: Seen::default(),
        })
    }

    /// Activates `tables` and makes open connections revalidate. An entry that cannot be written denies.
    pub fn write(&mut self, tables: &Tables, audit: bool, maps: &Maps) -> Result<(), WriteError> {
        let held = self.state.get(&0).unwrap_or_default();
        let nobody_is_isolated = tables.subjects.entries().all(|(_, subject)| *subject == Subject::default());
        let state = policy_state {
            switches: held.switches.wrapping_add(1),
            audit: audit.into(),
            nobody_is_isolated: nobody_is_isolated.into(),
            pad: 0,
        };
        let only_changes = tables.changes_suffice_for(std::mem::take(&mut self.written));
        let prepared = self.write_bank(Writer { bank: state.switches & 1, only_changes }, tables);
        self.state.set(&0, &state)?;
        let was_and_is_open = held.nobody_is_isolated == 1 && nobody_is_isolated;
        let revalidated = if was_and_is_open { Ok(()) } else { maps.next_generation() };
        prepared
            .and(revalidated)
            .and(self.write_bank(Writer { bank: held.switches & 1, only_changes }, tables))?;
        self.written.update(tables.version());
        Ok(())
    }

    /// Looks up `count` entries of each table, from `offset` on. If one differs, the next write is a full one.
    pub fn has_drifted(&mut self, tables: &Tables, audit: bool, offset: usize, count: usize) -> bool {
        let state = self.state.get(&0).unwrap_or_default();
        let bank = state.switches & 1;
        let is_intact = state.audit == u8::from(audit)
            && window(tables.subjects.entries(), offset, count).all(|(ip, it)| {
                self.subjects.get(&address_key(bank, &(*ip).into())) == Some(encode_subject(it))
            })
            && window(tables.identities.entries(), offset, count)
                .all(|(net, identity)| self.identities.get(&address_key(bank, net)) == Some(*identity))
            && window(tables.allowed.entries(), offset, count)
                .all(|(key, ())| self.allowed.get(&encode_key(bank, key)).is_some());
        if !is_intact {
            self.written = Seen::default();
        }
        !is_intact
    }

    /// How full one bank would be with `tables`.
    pub fn usage(&self, tables: &Tables) -> [Usage; 2] {
        let capacity = self.allowed.raw.capacity / 2;
        [
            (self.identities.name, tables.identities.entries().len()),
            (self.allowed.name, tables.allowed.entries().len()),
        ]
        .map(|(map, entries)| Usage { map, entries: entries as u32, capacity })
    }

    fn write_bank(&self, writer: Writer, tables: &Tables) -> Result<(), WriteError> {
        let bank = writer.bank;
        let pod_key = |address: &IpAddr| address_key(bank, &(*address).into());
        let subjects = writer.write(&self.subjects, &tables.subjects, pod_key, encode_subject);
        let identities = writer.write(
            &self.identities,
            &tables.identities,
            |net| address_key(bank, net),
            |number| *number,
        );
        let allowed = writer.write(&self.allowed, &tables.allowed, |key| encode_key(bank, key), |()| 1);
        subjects.and(identities).and(allowed)
    }
}

trait Banked: Plain {
    fn bank(&self) -> u8;
}

impl Banked for policy_address_key {
    fn bank(&self) -> u8 {
        self.bank
    }
}

impl Banked for policy_key {
    fn bank(&self) -> u8 {
        self.bank as u8
    }
}

struct Writer {
    bank: u8,
    only_changes: bool,
}

impl Writer {
    fn write<K: Copy + Eq + std::hash::Hash, V: PartialEq, Key: Banked, Value: Plain>(
        &self,
        map: &Table<Key, Value>,
        table: &Tracked<K, V>,
        key_of: impl Fn(&K) -> Key,
        value_of: impl Fn(&V) -> Value,
    ) -> Result<(), WriteError> {
        // IDs are reused, so a stale value could allow the wrong peers. Remove what cannot be overwritten.
        let set = |(key, value): (&K, &V)| {
            map.set(&key_of(key), &value_of(value)).inspect_err(|_| map.remove(&key_of(key)))
        };
        // Each bank may use only half of the map.
        let capacity = map.raw.capacity / 2;
        let fits = table.entries().len() <= capacity as usize;
        if self.only_changes && fits {
            table
                .changes()
                .filter(|(_, value)| value.is_none())
                .for_each(|(key, _)| map.remove(&key_of(key)));
            let present = table.changes().filter_map(|(key, value)| Some((key, value?)));
            return present.map(set).fold(Ok(()), Result::and);
        }
        let emptied = map.retain(|key, _| key.bank() != self.bank).map_err(|error| map.explain(&error));
        let written = table.entries().take(capacity as usize).map(set).fold(emptied, Result::and);
        written.and(if fits { Ok(()) } else { Err(WriteError::Full { map: map.name, capacity }) })
    }
}

fn encode_subject(Subject { ingress, egress }: &Subject) -> subject {
    subject { ingress: ingress.unwrap_or(0), egress: egress.unwrap_or(0) }
}

fn address_key(bank: u8, net: &IpNet) -> policy_address_key {
    const BEFORE_ADDRESS: u32 = 32;
    let range = range_key::from(*net);
    policy_address_key {
        prefix_length: BEFORE_ADDRESS + range.prefix_length,
        bank,
        ipv6: net.addr().is_ipv6().into(),
        pad: 0,
        address: range.address,
    }
}

fn encode_key(bank: u8, &PolicyKey { rule_set, identity, ports }: &PolicyKey) -> policy_key {
    const BEFORE_PORTS: u32 = 96;
    let any_port = policy_key {
        prefix_length: BEFORE_PORTS,
        bank: bank.into(),
        rule_set,
        identity,
        ..policy_key::default()
    };
    ports.map_or(any_port, |ports| policy_key {
        prefix_length: BEFORE_PORTS + 32 - u32::from(ports.free_bits),
        protocol: ports.protocol as u8,
        port: ports.first.to_be(),
        ..any_port
    })
}
