//! Holds the pinned maps open.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, panic, thread};

use anyhow::Context;
use bootlace_model::settings::Capacities;

use super::pinned::PinnedMap;
use super::pins::{Pin, pins_in};
use super::sys::RawMap;
use super::table::{Plain, Table};
use crate::layout::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    pub map: &'static str,
    pub entries: u32,
    pub capacity: u32,
}

pub struct Maps {
    root: PathBuf,
    /// Each is held open, so that it outlives its pin.
    pins: Vec<Arc<PinnedMap>>,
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
            let name = pin.name;
            PinnedMap::open(pin, root).map(Arc::new).with_context(|| format!("opening the map {name}"))
        };
        // Filling a new map's slot waits out an RCU grace period, which these can share.
        let (growing, fixed): (Vec<_>, Vec<_>) =
            Pin::all(capacities).into_iter().partition(|pin| pin.slots_path(root).is_some());
        let pins = thread::scope(|scope| {
            let threads: Vec<_> = growing.into_iter().map(|pin| scope.spawn(move || open(pin))).collect();
            let growing = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            fixed.into_iter().map(open).chain(growing).collect::<Result<Vec<_>, _>>()
        })?;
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

    pub(super) fn raw(&self, name: &str) -> anyhow::Result<Arc<RawMap>> {
        Ok(find_pin(&self.pins, name)?.current())
    }

    /// These differ whenever a map has been made anew.
    pub fn ids(&self) -> Vec<u32> {
        self.pins.iter().map(|map| map.id()).collect()
    }

    /// Pins again the maps whose pins are gone. Returns whether there were any.
    pub fn repin(&self) -> anyhow::Result<bool> {
        self.pins.iter().try_fold(false, |any, map| {
            Ok(any | map.repin(&self.root).with_context(|| format!("pinning the map {}", map.pin.name))?)
        })
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// The pins of a map at other sizes.
    pub(super) fn predecessors(&self, name: &str) -> anyhow::Result<Vec<PathBuf>> {
        let relatives = find_pin(&self.pins, name)?.pin.relatives(&self.root)?;
        Ok(self.other_pins()?.into_iter().filter(|other| relatives.contains(other)).collect())
    }

    /// While there are any, the programs of another release or with other settings may still be running.
    pub(super) fn other_pins(&self) -> io::Result<Vec<PathBuf>> {
        let own: Vec<_> = self.pins.iter().flat_map(|map| map.paths(&self.root)).collect();
        Ok(pins_in(&self.root)?.into_iter().filter(|path| !own.contains(path)).collect())
    }

    /// Counts the entries of the maps that refuse writes when full. The others evict.
    pub fn usage(&self) -> io::Result<Vec<Usage>> {
        const COUNTED: [&str; 6] = ["pods", "ranges", "frontends", "backends", "members", "source_ranges"];
        let count = |name| {
            let map = find_pin(&self.pins, name).map_err(io::Error::other)?;
            Ok(Usage { map: name, entries: map.count()?, capacity: map.pin.capacity })
        };
        COUNTED.into_iter().map(count).collect()
    }

    pub fn drop_counts(&self) -> Vec<(&'static str, u64)> {
        DROP_NAMES.map(|(reason, name)| (name, self.drops.get(&reason).unwrap_or(0))).into()
    }
}

fn find_pin<'a>(pins: &'a [Arc<PinnedMap>], name: &str) -> anyhow::Result<&'a Arc<PinnedMap>> {
    pins.iter().find(|map| map.pin.name == name).with_context(|| format!("there is no map {name}"))
}

fn table<K: Plain, V: Plain>(pins: &[Arc<PinnedMap>], name: &str) -> anyhow::Result<Table<K, V>> {
    Table::new(find_pin(pins, name)?.clone()).with_context(|| format!("opening the map {name}"))
}
