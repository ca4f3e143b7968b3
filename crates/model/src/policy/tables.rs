//! The compiler's output, which the BPF maps mirror. Entries only allow, so a missing one denies.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use ipnet::IpNet;

use super::ranges::aligned_blocks;
use crate::net::Protocol;
use crate::objects::network_policy::Direction;
use crate::versioned::{Seen, Version};

/// Matches every peer, in addition to the peer's own identity.
pub const WILDCARD_IDENTITY: u32 = 0;

#[derive(Default)]
pub struct Tables {
    /// Each address of a local endpoint.
    pub subjects: Tracked<IpAddr, Subject>,
    /// Matched by longest prefix. Only a pod's entry nests inside another, and it includes that one's selectors.
    pub identities: Tracked<IpNet, u32>,
    pub allowed: Tracked<PolicyKey, ()>,
    /// The version that the tracked changes start from.
    base: Version,
}

/// A pod's rule sets. It has none for a direction in which it is not isolated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    pub ingress: Option<u32>,
    pub egress: Option<u32>,
}

/// Allows the peers of one identity to use some ports, for the endpoints that have this rule set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PolicyKey {
    pub rule_set: u32,
    pub identity: u32,
    /// `None` is every protocol.
    pub ports: Option<PortPrefix>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortPrefix {
    pub protocol: Protocol,
    pub first: u16,
    pub free_bits: u8,
}

impl PortPrefix {
    pub(super) fn covering(protocol: Protocol, first: u16, last: u16) -> impl Iterator<Item = Self> {
        let blocks = aligned_blocks(first.into(), last.into());
        blocks.map(move |(first, free_bits)| Self { protocol, first: first as u16, free_bits })
    }
}

impl Tables {
    /// Mirrors the datapath's lookups, for the local endpoint at `subject`.
    pub fn allow(&self, subject: IpAddr, direction: Direction, peer: IpAddr, port: (u16, Protocol)) -> bool {
        let Some(subject) = self.subjects.get(&subject) else { return false };
        let rule_set = match direction {
            Direction::Ingress => subject.ingress,
            Direction::Egress => subject.egress,
        };
        let Some(rule_set) = rule_set else { return true };

        let mut ever_wider = std::iter::successors(Some(IpNet::from(peer)), IpNet::supernet);
        let identity = ever_wider.find_map(|prefix| self.identities.get(&prefix).copied());
        let (port, protocol) = port;
        let around_port = (0..=16).map(|free_bits| {
            Some(PortPrefix {
                protocol,
                first: (u32::from(port) >> free_bits << free_bits) as u16,
                free_bits,
            })
        });
        around_port.chain([None]).any(|ports| {
            let mut identities = identity.into_iter().chain([WILDCARD_IDENTITY]);
            identities.any(|identity| self.allowed.get(&PolicyKey { rule_set, identity, ports }).is_some())
        })
    }

    pub fn version(&self) -> Version {
        let mut version = self.base;
        if self.has_changes() {
            version.bump();
        }
        version
    }

    /// Whether the tracked changes are all that a reader who has `seen` an earlier version lacks.
    pub fn changes_suffice_for(&self, seen: Seen) -> bool {
        seen.is(self.base) || seen.is(self.version())
    }

    pub fn has_changes(&self) -> bool {
        !(self.subjects.changed.is_empty()
            && self.identities.changed.is_empty()
            && self.allowed.changed.is_empty())
    }

    pub fn forget_changes(&mut self) {
        self.base = self.version();
        self.subjects.changed = HashSet::new();
        self.identities.changed = HashSet::new();
        self.allowed.changed = HashSet::new();
    }
}

/// A map that remembers which of its keys have changed.
pub struct Tracked<K, V> {
    entries: HashMap<K, V>,
    changed: HashSet<K>,
}

impl<K, V> Default for Tracked<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), changed: HashSet::new() }
    }
}

impl<K: Copy + Eq + Hash, V: PartialEq> Tracked<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = (&K, &V)> {
        self.entries.iter()
    }

    /// Each changed key, with what it holds now.
    pub fn changes(&self) -> impl ExactSizeIterator<Item = (&K, Option<&V>)> {
        self.changed.iter().map(|key| (key, self.entries.get(key)))
    }

    pub(super) fn set(&mut self, key: K, value: Option<V>) {
        self.changed.extend((self.entries.get(&key) != value.as_ref()).then_some(key));
        match value {
            Some(value) => self.entries.insert(key, value),
            None => self.entries.remove(&key),
        };
    }

    pub(super) fn replace(&mut self, entries: HashMap<K, V>) {
        let mut old = std::mem::replace(&mut self.entries, entries);
        let differing = self.entries.iter().filter(|(key, value)| old.remove(key).as_ref() != Some(value));
        self.changed.extend(differing.map(|(key, _)| *key));
        self.changed.extend(old.into_keys());
    }
}
