//! The set of pinned maps: their names, versions and capacities.
//!
//! A pin is called `NAME-vVERSION-VALUE_SIZExCAPACITY`. A release or a setting that changes any of these gets a
//! new, empty map, while the old programs keep running on the old one. The agent refills its own maps from the
//! cluster before it switches programs; [`Maps::inherit`] carries over those that the programs write.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Context;
use bootlace_model::settings::Capacities;

use super::sys::{self, RawMap};
use super::table::{Plain, Table};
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

pub(super) struct Pin {
    /// The name on bpffs and in metrics, which releases must keep.
    pub name: &'static str,
    /// The name in `bpf/maps.h`.
    pub symbol: &'static str,
    /// `NAME-vVERSION-`: what all compatible pins of this map start with.
    family: String,
    value_size: usize,
    pub capacity: u32,
}

impl Pin {
    fn new<V>(name: &'static str, version: u32, capacity: u32) -> Self {
        Self {
            name,
            symbol: name,
            family: format!("{name}-v{version}-"),
            value_size: size_of::<V>(),
            capacity,
        }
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
            Self::new::<frontend>("frontends", 1, capacities.frontends),
            Self::new::<backend>("backends", 1, capacities.backends),
            Self::new::<u8>("members", 1, capacities.members()),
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
            Self::new::<ct_entry>("flows", 1, capacities.flows).declared_as("conntrack"),
            Self::new::<ct_entry>("spilled_flows", 1, (capacities.flows / 8).max(MIN_CONNTRACK_OVERFLOW))
                .declared_as("conntrack_overflow"),
            Self::new::<account>("accounts", 1, ACCOUNTS),
            Self::new::<affinity>("affinities", 1, capacities.affinity),
            Self::new::<fragment_ports>("fragments", 1, capacities.fragments),
            Self::new::<last_hop>("last_hops", 1, MAX_LAST_HOPS),
            Self::new::<socket_nat>("dialled", 1, 0).declared_as("socket_nat"),
            Self::new::<u64>("drops", 1, COUNTERS),
            Self::new::<u64>("tallies", 1, COUNTERS),
            Self::new::<event>("events", 1, EVENT_RING_SIZE),
        ]
    }

    pub fn path(&self, root: &Path) -> PathBuf {
        directory(root).join(format!("{}{}x{}", self.family, self.value_size, self.capacity))
    }

    /// The pins of this map at any size.
    fn relatives(&self, root: &Path) -> io::Result<Vec<PathBuf>> {
        let related = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&self.family))
        };
        Ok(pins_in(root)?.into_iter().filter(related).collect())
    }

    /// Opens a map without knowing its capacity, as a reader beside the agent must.
    pub fn find<K: Plain, V: Plain>(name: &str, root: &Path) -> anyhow::Result<Table<K, V>> {
        let pin = Self::all(&Capacities::default())
            .into_iter()
            .find(|pin| pin.name == name)
            .context("no such map")?;
        let path =
            pin.relatives(root)?.pop().with_context(|| format!("this release's map {name} is not pinned"))?;
        Ok(Table::open(pin.name, &path)?)
    }
}

pub(super) fn directory(root: &Path) -> PathBuf {
    root.join("maps")
}

fn pins_in(root: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory(root))?.map(|entry| entry.map(|entry| entry.path())).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub map: &'static str,
    pub entries: u32,
    pub capacity: u32,
}

pub struct Maps {
    root: PathBuf,
    /// Each is held open, so that it outlives its pin.
    pins: Vec<(Pin, RawMap)>,
    pub this_node: Table<u32, node>,
    pub pods: Table<address, pod>,
    pub pod_namespaces: Table<u64, u8>,
    pub ranges: Table<range_key, range>,
    pub gateways: Table<address, u8>,
    pub address_owners: Table<range_key, u64>,
    pub probes: Table<u32, u32>,
    pub announcements: Table<announcement_key, announcement>,
    pub bfd_sessions: Table<address, bfd_session>,
    pub health_checks: Table<u16, HealthResponse>,
    pub in_sync_until: Table<u32, u32>,
    pub busy_peers: Table<address, u32>,
    pub conntrack: Table<tuple, ct_entry>,
    pub conntrack_overflow: Table<tuple, ct_entry>,
    pub accounts: Table<u32, account>,
    pub drops: Table<u32, u64>,
    pub tallies: Table<tally, u64>,
}

impl Maps {
    /// The maps must have been pinned by [`super::Programs::load`].
    pub fn open(root: &Path, capacities: &Capacities) -> anyhow::Result<Self> {
        let open = |pin: Pin| {
            let path = pin.path(root);
            anyhow::Ok((pin, RawMap::open(&path).with_context(|| format!("opening {}", path.display()))?))
        };
        let pins = Pin::all(capacities).into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            this_node: table(&pins, "this_node")?,
            pods: table(&pins, "pods")?,
            pod_namespaces: table(&pins, "pod_namespaces")?,
            ranges: table(&pins, "ranges")?,
            gateways: table(&pins, "gateways")?,
            address_owners: table(&pins, "holders")?,
            probes: table(&pins, "probes")?,
            announcements: table(&pins, "announcements")?,
            bfd_sessions: table(&pins, "bfd_sessions")?,
            health_checks: table(&pins, "health_checks")?,
            in_sync_until: table(&pins, "in_sync_until")?,
            busy_peers: table(&pins, "busy_peers")?,
            conntrack: table(&pins, "flows")?,
            conntrack_overflow: table(&pins, "spilled_flows")?,
            accounts: table(&pins, "accounts")?,
            drops: table(&pins, "drops")?,
            tallies: table(&pins, "tallies")?,
            root: root.into(),
            pins,
        })
    }

    pub(super) fn table<K: Plain, V: Plain>(&self, name: &str) -> anyhow::Result<Table<K, V>> {
        table(&self.pins, name)
    }

    pub(super) fn raw(&self, name: &str) -> anyhow::Result<&RawMap> {
        Ok(&find_pin(&self.pins, name)?.1)
    }

    /// These differ whenever a map has been made anew.
    pub fn ids(&self) -> Vec<u32> {
        self.pins.iter().map(|(_, map)| map.id).collect()
    }

    /// Pins again the maps whose pins are gone. Returns whether there were any.
    pub fn repin(&self) -> anyhow::Result<bool> {
        let unpinned =
            self.pins.iter().map(|(pin, map)| (pin.path(&self.root), map)).filter(|(path, _)| !path.exists());
        let unpinned: Vec<_> = unpinned.collect();
        for (path, map) in &unpinned {
            let pinned = fs::create_dir_all(directory(&self.root)).and_then(|()| sys::pin(map.fd(), path));
            pinned.with_context(|| format!("pinning {}", path.display()))?;
        }
        Ok(!unpinned.is_empty())
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// The pins of a map at other sizes.
    pub(super) fn predecessors(&self, name: &str) -> anyhow::Result<Vec<PathBuf>> {
        let (pin, _) = find_pin(&self.pins, name)?;
        Ok(pin.relatives(&self.root)?.into_iter().filter(|other| *other != pin.path(&self.root)).collect())
    }

    pub(super) fn unpin_others(&self) -> io::Result<()> {
        let current: Vec<_> = self.pins.iter().map(|(pin, _)| pin.path(&self.root)).collect();
        pins_in(&self.root)?.into_iter().filter(|path| !current.contains(path)).try_for_each(fs::remove_file)
    }

    /// Counts the entries of the maps that refuse writes when full. The others evict.
    pub fn usage(&self) -> io::Result<Vec<Usage>> {
        const COUNTED: [&str; 6] = ["pods", "ranges", "frontends", "backends", "members", "source_ranges"];
        let count = |(pin, map): &(Pin, RawMap)| {
            let mut entries = 0;
            map.scan(|_, _| entries += 1)?;
            Ok(Usage { map: pin.name, entries, capacity: pin.capacity })
        };
        self.pins.iter().filter(|(pin, _)| COUNTED.contains(&pin.name)).map(count).collect()
    }

    pub fn drop_counts(&self) -> Vec<(&'static str, u64)> {
        DROP_NAMES.map(|(reason, name)| (name, self.drops.get(&reason).unwrap_or(0))).into()
    }
}

fn find_pin<'a>(pins: &'a [(Pin, RawMap)], name: &str) -> anyhow::Result<&'a (Pin, RawMap)> {
    pins.iter().find(|(pin, _)| pin.name == name).with_context(|| format!("there is no map {name}"))
}

fn table<K: Plain, V: Plain>(pins: &[(Pin, RawMap)], name: &str) -> anyhow::Result<Table<K, V>> {
    let (pin, map) = find_pin(pins, name)?;
    Table::new(pin.name, map.try_clone()?).with_context(|| format!("opening the map {name}"))
}
