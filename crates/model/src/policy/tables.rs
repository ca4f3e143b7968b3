//! The compiler's output, which the BPF maps mirror.

use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;

use super::ports::{PortPrefix, ProtocolPort};
use super::precedence::Verdict;
use crate::net::supernets;
use crate::objects::policy::Direction;
use crate::versioned::{Seen, Version};

/// A peer that no selector matches. Its verdicts also hold where another identity has none of its own.
pub const WILDCARD_IDENTITY: u32 = 0;
/// The subject that stands for all of the host's link-local IPv6 addresses.
pub const LINK_LOCAL: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0));

#[derive(Default)]
pub struct Tables {
    /// Each address of a local endpoint, and of the host while a policy selects it.
    pub subjects: Tracked<IpAddr, Subject>,
    /// Matched by longest prefix.
    pub identities: Tracked<PeerKey, u32>,
    /// Where there is none, the connection is denied.
    pub verdicts: Tracked<PolicyKey, Arc<Verdict>>,
    /// The version that the tracked changes start from.
    base: Version,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    /// Its rule sets. It has none for a direction that no policy affects.
    pub ingress: Option<u32>,
    pub egress: Option<u32>,
    pub is_audited: bool,
    pub is_host: bool,
}

impl Subject {
    pub fn rule_set(&self, direction: Direction) -> Option<u32> {
        match direction {
            Direction::Ingress => self.ingress,
            Direction::Egress => self.egress,
        }
    }

    pub fn has_rules(&self) -> bool {
        self.ingress.or(self.egress).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerKey {
    pub role: Role,
    pub net: IpNet,
}

/// What a gateway IP stands for as a client. Without an entry for its role, that for `Any` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Role {
    Any,
    HostSocket,
    Forwarded,
}

impl From<IpAddr> for PeerKey {
    fn from(address: IpAddr) -> Self {
        Self { role: Role::Any, net: address.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PolicyKey {
    pub rule_set: u32,
    pub identity: u32,
    pub ports: PortPrefix,
}

impl Tables {
    /// Mirrors the datapath's lookups. `None` if no policy affects the local `subject` in this direction.
    pub fn verdict(
        &self,
        (subject, direction): (IpAddr, Direction),
        (peer, role): (IpAddr, Role),
        port: ProtocolPort,
    ) -> Option<Arc<Verdict>> {
        let rule_set = self.subjects.get(&subject)?.rule_set(direction)?;
        let ever_wider = supernets(peer.into()).map(|net| PeerKey { role: Role::Any, net });
        let mut keys = [PeerKey { role, net: peer.into() }].into_iter().chain(ever_wider);
        let identity = keys.find_map(|key| self.identities.get(&key).copied());
        let identities = identity.into_iter().chain([WILDCARD_IDENTITY]);
        let mut keys = identities
            .flat_map(|identity| port.prefixes().map(move |ports| PolicyKey { rule_set, identity, ports }));
        Some(keys.find_map(|key| self.verdicts.get(&key).cloned()).unwrap_or_default())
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
            && self.verdicts.changed.is_empty())
    }

    pub fn forget_changes(&mut self) {
        self.base = self.version();
        self.subjects.changed = HashSet::default();
        self.identities.changed = HashSet::default();
        self.verdicts.changed = HashSet::default();
    }
}

/// A map that remembers which of its keys have changed.
pub struct Tracked<K, V> {
    entries: HashMap<K, V>,
    changed: HashSet<K>,
}

impl<K, V> Default for Tracked<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::default(), changed: HashSet::default() }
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
