//! Writes the compiled policy atomically.
//!
//! Each map is double-buffered in two banks. A change goes to the inactive bank, one write switches banks, and then
//! the other bank is updated too. A bank that lacks an entry could lift a denial, so it never becomes active.

use std::net::IpAddr;
use std::sync::Arc;

use bootlace_model::policy::{
    PeerKey, PolicyKey, Role, Subject, Tables, Tracked, Verdict, WILDCARD_IDENTITY,
};
use bootlace_model::versioned::Seen;

use super::maps::{Maps, Usage};
use super::table::{Plain, Table, WriteError, window};
use crate::layout::*;

const _: () = assert!(WILDCARD_IDENTITY == ANY_IDENTITY);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct PolicyOptions {
    pub audit: bool,
    /// The index of the DNS proxy's device.
    pub dns_device: Option<u32>,
}

pub struct PolicyMaps {
    state: Table<u32, policy_state>,
    subjects: Table<policy_address_key, subject>,
    identities: Table<policy_address_key, u32>,
    verdicts: Table<policy_key, verdict>,
    /// The version of the tables that both banks hold in full.
    written: Seen,
}

impl PolicyMaps {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        Ok(Self {
            state: maps.table("policy_state")?,
            subjects: maps.table("policy_subjects")?,
            identities: maps.table("policy_identities")?,
            verdicts: maps.table("policy_grants")?,
            written: Seen::default(),
        })
    }

    /// Activates `tables` and makes open connections revalidate. If they cannot be written, the pods that they have
    /// rules for are cut off. The host keeps its last rules then, since it must be able to recover.
    pub fn write(&mut self, tables: &Tables, options: PolicyOptions, maps: &Maps) -> Result<(), WriteError> {
        let held = self.state.get(&0).unwrap_or_default();
        let state = encode_state(held.switches.wrapping_add(1), tables, options);
        let only_changes = tables.changes_suffice_for(std::mem::take(&mut self.written));
        if let Err(error) = self.write_bank(Writer { bank: state.switches & 1, only_changes }, tables) {
            self.cut_off(held.switches & 1, tables);
            self.state.set(
                &0,
                &policy_state {
                    switches: held.switches,
                    host_is_isolated: held.host_is_isolated,
                    nobody_is_isolated: state.nobody_is_isolated & held.nobody_is_isolated,
                    ..state
                },
            )?;
            return maps.next_generation().and(Err(error));
        }
        self.state.set(&0, &state)?;
        let was_and_is_open = held.nobody_is_isolated & state.nobody_is_isolated == 1;
        let revalidated = if was_and_is_open { Ok(()) } else { maps.next_generation() };
        revalidated.and(self.write_bank(Writer { bank: held.switches & 1, only_changes }, tables))?;
        self.written.update(tables.version());
        Ok(())
    }

    /// Looks up `count` entries of each table, from `offset` on. If one differs, the next write is a full one.
    pub fn has_drifted(
        &mut self,
        tables: &Tables,
        options: PolicyOptions,
        offset: usize,
        count: usize,
    ) -> bool {
        let state = self.state.get(&0).unwrap_or_default();
        let bank = state.switches & 1;
        let is_intact = state == encode_state(state.switches, tables, options)
            && window(tables.subjects.entries(), offset, count)
                .all(|(ip, it)| self.subjects.get(&subject_key(bank, ip)) == Some(encode_subject(it)))
            && window(tables.identities.entries(), offset, count)
                .all(|(key, identity)| self.identities.get(&peer_key(bank, key)) == Some(*identity))
            && window(tables.verdicts.entries(), offset, count)
                .all(|(key, it)| self.verdicts.get(&verdict_key(bank, key)) == Some(encode_verdict(it)));
        if !is_intact {
            self.written = Seen::default();
        }
        !is_intact
    }

    /// How full one bank would be with `tables`.
    pub fn usage(&self, tables: &Tables) -> [Usage; 2] {
        let capacity = self.verdicts.capacity() / 2;
        [
            (self.identities.name, tables.identities.entries().len()),
            (self.verdicts.name, tables.verdicts.entries().len()),
        ]
        .map(|(map, entries)| Usage { map, entries: entries as u32, capacity })
    }

    fn write_bank(&self, writer: Writer, tables: &Tables) -> Result<(), WriteError> {
        let bank = writer.bank;
        writer.write(&self.subjects, &tables.subjects, |ip| subject_key(bank, ip), encode_subject)?;
        writer.write(&self.identities, &tables.identities, |key| peer_key(bank, key), |number| *number)?;
        writer.write(&self.verdicts, &tables.verdicts, |key| verdict_key(bank, key), encode_verdict)
    }

    /// A pod without an entry is cut off, and deleting one needs no memory.
    fn cut_off(&self, bank: u8, tables: &Tables) {
        for (ip, subject) in tables.subjects.entries().filter(|(_, subject)| !subject.is_host) {
            // One that has no rules stays cut off if it cannot be written.
            let _ = self
                .subjects
                .put(&subject_key(bank, ip), (!subject.has_rules()).then(|| encode_subject(subject)));
        }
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
        let set = |(key, value): (&K, &V)| map.set(&key_of(key), &value_of(value));
        // Each bank may use only half of the map.
        let capacity = map.capacity() / 2;
        if table.entries().len() > capacity as usize {
            return Err(WriteError::Full { map: map.name, capacity });
        }
        if self.only_changes {
            table
                .changes()
                .filter(|(_, value)| value.is_none())
                .for_each(|(key, _)| map.remove(&key_of(key)));
            return table.changes().filter_map(|(key, value)| Some((key, value?))).try_for_each(set);
        }
        map.retain(|key, _| key.bank() != self.bank).map_err(|error| map.explain(&error))?;
        table.entries().try_for_each(set)
    }
}

fn encode_state(switches: u8, tables: &Tables, options: PolicyOptions) -> policy_state {
    let subjects = || tables.subjects.entries().map(|(_, subject)| subject);
    policy_state {
        switches,
        audit: options.audit.into(),
        nobody_is_isolated: (!subjects().any(Subject::has_rules)).into(),
        host_is_isolated: subjects().any(|subject| subject.is_host).into(),
        dns_ifindex: options.dns_device.unwrap_or(0),
    }
}

fn encode_subject(&Subject { ingress, egress, is_audited, is_host }: &Subject) -> subject {
    let (ingress, egress) = (ingress.unwrap_or(0), egress.unwrap_or(0));
    subject { ingress, egress, is_audited: is_audited.into(), is_host: is_host.into(), pad: 0 }
}

fn encode_verdict(wanted: &Arc<Verdict>) -> verdict {
    let (action, names) = match (&wanted.lookups, wanted.names()) {
        (Some(lookups), _) => (ACTION_PROXY, lookups.id()),
        (None, Some(names)) => (ACTION_ALLOW_BY_NAME, names.id()),
        (None, None) => (if wanted.allowed { ACTION_ALLOW } else { ACTION_DENY }, 0),
    };
    verdict { names, action, is_firm: wanted.is_firm().into() }
}

pub(super) fn subject_key(bank: u8, ip: &IpAddr) -> policy_address_key {
    peer_key(bank, &(*ip).into())
}

pub(super) fn peer_key(bank: u8, PeerKey { role, net }: &PeerKey) -> policy_address_key {
    const BEFORE_ADDRESS: u32 = 32;
    let range = range_key::from(*net);
    let role = match role {
        Role::Any => ROLE_ANY,
        Role::HostSocket => ROLE_HOST_SOCKET,
        Role::Forwarded => ROLE_FORWARDED,
    };
    policy_address_key {
        prefix_length: BEFORE_ADDRESS + range.prefix_length,
        bank,
        ipv6: net.addr().is_ipv6().into(),
        role: role as u8,
        pad: 0,
        address: range.address,
    }
}

pub(super) fn verdict_key(bank: u8, &PolicyKey { rule_set, identity, ports }: &PolicyKey) -> policy_key {
    const WHOLE: u32 = 128;
    policy_key {
        prefix_length: WHOLE - u32::from(ports.free_bits),
        bank: bank.into(),
        rule_set,
        identity,
        pad: 0,
        protocol: ports.first.protocol(),
        port: ports.first.port().to_be(),
    }
}
