//! The set of pinned maps: their names, versions and capacities.
//!
//! A pin is called `NAME-vVERSION-VALUE_SIZExCAPACITY`. A release or a setting that changes any of these gets a
//! new, empty map, while the old programs keep running on the old one. The agent refills its own maps from the
//! cluster before it switches programs; [`super::Maps::inherit`] carries over those that the programs write.
//!
//! A map that grows is pinned with its present capacity, and its slots as `NAME_slots` with its ceiling.

use std::path::{Path, PathBuf};
use std::{fs, io};

use bootlace_model::settings::Capacities;

use crate::layout::*;

/// Three times Kubernetes' threshold of 150,000 pods, in both families.
const MAX_POD_ADDRESSES: u32 = 1 << 20;
/// An entry that is evicted comes back with the client's next packet.
const MAX_LAST_HOPS: u32 = 4096;
/// Each pod has a limit of its own, so this is only a backstop.
const MAX_DNS_ENTRIES: u32 = 1 << 23;
/// An entry that is evicted comes back with the pod's next query.
const MAX_DNS_FILTERS: u32 = 4096;
const MAX_PROBES: u32 = 8192;
const MAX_BFD_SESSIONS: u32 = 256;
/// More than the usual range of NodePorts has.
const MAX_HEALTH_CHECKS: u32 = 4096;
/// Each CPU keeps up to 128 free entries of an LRU map to itself.
const MIN_CONNTRACK_OVERFLOW: u32 = 1024;

/// Room for Kubernetes' threshold of 10,000 Services, so that a start seldom waits for a map to grow.
const FIRST_SERVICE_CAPACITY: u32 = 32_768;

#[derive(Clone)]
pub(super) struct Pin {
    /// The name on bpffs and in metrics, which releases must keep.
    pub name: &'static str,
    /// The name in `bpf/maps.h`.
    pub symbol: &'static str,
    version: u32,
    value_size: usize,
    /// Its ceiling, if it grows.
    pub capacity: u32,
    /// Set if it grows.
    first_capacity: Option<u32>,
}

impl Pin {
    fn new<V>(name: &'static str, version: u32, capacity: u32) -> Self {
        Self { name, symbol: name, version, value_size: size_of::<V>(), capacity, first_capacity: None }
    }

    fn growing_from(self, capacity: u32) -> Self {
        Self { first_capacity: Some(capacity.min(self.capacity)), ..self }
    }

    fn declared_as(self, symbol: &'static str) -> Self {
        Self { symbol, ..self }
    }

    pub fn all(capacities: &Capacities) -> Vec<Self> {
        // The spare entry lets older kernels overwrite one in a trie that is otherwise full.
        let both_banks = capacities.policy.saturating_mul(2).saturating_add(1);
        vec![
            Self::new::<node>("this_node", 2, 1),
            Self::new::<pod>("pods", 1, capacities.pods),
            Self::new::<u8>("pod_namespaces", 1, capacities.pods),
            Self::new::<range>("ranges", 2, capacities.ranges),
            Self::new::<u8>("gateways", 2, capacities.ranges.div_ceil(2)),
            Self::new::<frontend>("frontends", 1, capacities.frontends).growing_from(FIRST_SERVICE_CAPACITY),
            Self::new::<backend>("backends", 1, capacities.backends).growing_from(FIRST_SERVICE_CAPACITY),
            Self::new::<u8>("members", 1, capacities.members()).growing_from(FIRST_SERVICE_CAPACITY / 8),
            Self::new::<u8>("source_ranges", 1, capacities.source_ranges),
            Self::new::<MaglevTable>("maglev_tables", 1, capacities.frontends.div_ceil(16)),
            Self::new::<announcement>("announcements", 1, capacities.frontends.div_ceil(8)),
            Self::new::<bfd_session>("bfd_sessions", 1, MAX_BFD_SESSIONS),
            Self::new::<HealthResponse>("health_checks", 1, MAX_HEALTH_CHECKS),
            Self::new::<u32>("in_sync_until", 1, 1),
            Self::new::<policy_state>("policy_state", 2, 1),
            // Their numbers refer to each other, so these three must get new pins together.
            Self::new::<subject>("policy_subjects", 2, both_banks),
            Self::new::<u32>("policy_identities", 2, both_banks),
            Self::new::<verdict>("policy_grants", 2, both_banks).declared_as("policy_verdicts"),
            Self::new::<u32>("dns_grants", 1, MAX_DNS_ENTRIES),
            Self::new::<dns_record>("dns_records", 1, MAX_DNS_ENTRIES),
            Self::new::<u64>("dns_filters", 1, MAX_DNS_FILTERS),
            Self::new::<u64>("holders", 1, MAX_POD_ADDRESSES).declared_as("address_owners"),
            Self::new::<u32>("probes", 1, MAX_PROBES),
            Self::new::<u32>("busy_peers", 1, capacities.ranges.div_ceil(8)),
            // Its entries take memory as they come. Its index is whole from the start, since a node must be able
            // to take on connections while no agent runs.
            Self::new::<ct_entry>("flows", 1, capacities.flows).declared_as("conntrack"),
            Self::new::<ct_entry>("spilled_flows", 1, (capacities.flows / 8).max(MIN_CONNTRACK_OVERFLOW))
                .declared_as("conntrack_overflow")
                .growing_from(8 * MIN_CONNTRACK_OVERFLOW),
            Self::new::<account>("accounts", 1, ACCOUNTS),
            Self::new::<affinity>("affinities", 1, capacities.affinity).growing_from(1),
            Self::new::<fragment_ports>("fragments", 1, capacities.fragments),
            Self::new::<last_hop>("last_hops", 1, MAX_LAST_HOPS),
            Self::new::<socket_nat>("dialled", 1, 0).declared_as("socket_nat"),
            Self::new::<u64>("drops", 1, COUNTERS),
            Self::new::<u64>("tallies", 1, COUNTERS),
            Self::new::<event>("events", 1, EVENT_RING_SIZE),
        ]
    }

    pub fn path(&self, root: &Path, capacity: u32) -> PathBuf {
        directory(root).join(format!("{}-v{}-{}x{capacity}", self.name, self.version, self.value_size))
    }

    /// `None` unless it grows.
    pub fn slots_path(&self, root: &Path) -> Option<PathBuf> {
        let Self { name, version, value_size, capacity, .. } = self;
        self.first_capacity
            .map(|_| directory(root).join(format!("{name}_slots-v{version}-{value_size}x{capacity}")))
    }

    /// That of the map to open or make. One that grows goes on from where an earlier run left it.
    pub fn present_capacity(&self, root: &Path) -> io::Result<u32> {
        let Some(first) = self.first_capacity else { return Ok(self.capacity) };
        let usable = |path: PathBuf| {
            let capacity = path.to_str()?.rsplit_once('x')?.1.parse().ok()?;
            (capacity <= self.capacity && path == self.path(root, capacity)).then_some(capacity)
        };
        Ok(self.relatives(root)?.into_iter().filter_map(usable).max().unwrap_or(first))
    }

    /// The pins of this map at any size.
    pub fn relatives(&self, root: &Path) -> io::Result<Vec<PathBuf>> {
        let family = format!("{}-v{}-", self.name, self.version);
        let related =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&family));
        Ok(pins_in(root)?.into_iter().filter(related).collect())
    }
}

pub(super) fn directory(root: &Path) -> PathBuf {
    root.join("maps")
}

pub(super) fn pins_in(root: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory(root))?.map(|entry| entry.map(|entry| entry.path())).collect()
}
