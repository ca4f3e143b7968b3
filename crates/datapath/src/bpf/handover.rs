//! Takes over from an earlier run, with the connections that its programs know and those that begin meanwhile.

use std::path::Path;

use anyhow::Context;
use bootlace_model::settings::Settings;

use super::layout::{affinity, affinity_key, ct_entry, tuple};
use super::maps::Maps;
use super::programs::Programs;
use super::sys::{RawMap, Write};
use super::table::Plain;

impl Maps {
    /// `switch` attaches the programs that it is given, or else this run's own. If the connection table is new,
    /// it is first given those that use both tables: see bpf/flow_table.h.
    pub fn inherit(
        &self,
        settings: &Settings,
        mut switch: impl FnMut(Option<Programs>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let tables = self.predecessors("flows")?;
        // There are several after a handover that was cut short.
        let in_use = tables.iter().max_by_key(|table| last_use(table));
        let stand_ins =
            in_use.map(|table| Programs::load_for_handover(self.root(), settings, table)).transpose()?;

        self.inherit_evictable::<affinity_key, affinity>("affinities")?;
        if stand_ins.is_some() {
            switch(stand_ins)?;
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
        switch(None)?;
        Ok(self.unpin_others()?)
    }

    fn inherit_evictable<K: Plain, V: Plain>(&self, name: &str) -> anyhow::Result<()> {
        let current = RawMap::open(&self.path(name)?)?;
        self.predecessors(name)?.iter().try_for_each(|table| {
            read(table, |key: K, value: V| {
                // An LRU map makes room, so this fails only for a key that is there already.
                let _ = current.update(key.as_bytes(), value.as_bytes(), Write::IfAbsent);
            })
        })
    }
}

/// A packet ages its flow in one table only.
fn is_fresher(entry: &ct_entry, other: &ct_entry) -> bool {
    (entry.last_seen, entry.timeout) > (other.last_seen, other.timeout)
}

fn last_use(table: &Path) -> Option<u32> {
    let mut last = None;
    read(table, |_: tuple, entry: ct_entry| last = last.max(Some(entry.last_seen))).ok().and(last)
}

/// Within a version values only grow at their end, so they are padded with zeroes, or on a rollback cut.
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
