//! Takes over from an earlier agent's programs, keeping their connections and those that start meanwhile.

use std::fs;
use std::path::Path;

use anyhow::Context;
use bootlace_model::settings::Settings;

use super::maps::Maps;
use super::programs::Programs;
use super::sys::{RawMap, Write};
use super::table::Plain;
use crate::layout::{affinity, affinity_key, ct_entry, tuple};

impl Maps {
    /// `switch` attaches the programs that it is given, or with `None` this agent's own. If the conntrack map is
    /// new, it is first called with programs that use both the old and the new map: see bpf/conntrack_maps.h.
    pub fn inherit(
        &self,
        settings: &Settings,
        mut switch: impl FnMut(Option<Programs>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let tables = self.predecessors("flows")?;
        // An interrupted handover can leave several old maps.
        let in_use = tables.iter().max_by_key(|table| last_use(table));
        let handover_programs =
            in_use.map(|table| Programs::load_for_handover(self.root(), settings, table)).transpose()?;

        self.inherit_evictable::<affinity_key, affinity>("affinities")?;
        if handover_programs.is_some() {
            switch(handover_programs)?;
        }
        for table in &tables {
            read(table, |key, entry| {
                if self.conntrack.get(&key).is_none_or(|held| is_fresher(&entry, &held)) {
                    // The new table may be smaller.
                    let _ = self
                        .conntrack
                        .set(&key, &entry)
                        .or_else(|_| self.conntrack_overflow.set(&key, &entry));
                }
            })?;
            tracing::info!("took over the connections of {}", table.display());
        }
        self.inherit_evictable::<tuple, ct_entry>("spilled_flows")?;
        self.note_overflow_is_used()?;
        switch(None)?;
        Ok(self.other_pins()?.into_iter().try_for_each(fs::remove_file)?)
    }

    fn inherit_evictable<K: Plain, V: Plain>(&self, name: &str) -> anyhow::Result<()> {
        self.predecessors(name)?.iter().try_for_each(|table| {
            self.table::<K, V>(name)?.reserve(u32::MAX)?;
            let current = self.raw(name)?;
            read(table, |key: K, value: V| {
                // An LRU map evicts, so this fails only if the key exists already.
                let _ = current.update(key.as_bytes(), value.as_bytes(), Write::IfAbsent);
            })
        })
    }
}

/// A packet refreshes its entry in only one of the maps.
fn is_fresher(entry: &ct_entry, other: &ct_entry) -> bool {
    (entry.last_seen, entry.timeout) > (other.last_seen, other.timeout)
}

fn last_use(table: &Path) -> Option<u32> {
    let mut last = None;
    read(table, |_: tuple, entry: ct_entry| last = last.max(Some(entry.last_seen))).ok().and(last)
}

/// Within a map version, values only grow at their end. So they are zero-padded, or truncated on a rollback.
fn read<K: Plain, V: Plain>(table: &Path, mut visit: impl FnMut(K, V)) -> anyhow::Result<()> {
    let convert = |key: &[u8], stored: &[u8]| {
        let (mut value, common) = (V::new_zeroed(), stored.len().min(size_of::<V>()));
        value.as_mut_bytes()[..common].copy_from_slice(&stored[..common]);
        if let Ok(key) = K::read_from_bytes(key) {
            visit(key, value);
        }
    };
    RawMap::open(table)
        .and_then(|map| map.scan(convert))
        .with_context(|| format!("reading {}", table.display()))
}
