//! Writes frontends to the four Service maps, in an order that keeps each frontend usable throughout.
//!
//! Everything is keyed by the frontend's address. There are no Service IDs to restore after a restart, and the maps
//! themselves record what was written.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use bootlace_model::services::{Balancing, Clients, Frontend, FrontendKey, ServiceTable};

use super::checksummed::Checksummed;
use super::maglev::MaglevTables;
use super::maps::Maps;
use super::table::{Table, WriteError};
use crate::layout::*;

const SCOPES: [scope; 2] = [SCOPE_INSIDE, SCOPE_OUTSIDE];

pub struct ServiceMaps {
    frontends: Checksummed<frontend_key, frontend>,
    backends: Checksummed<slot_key, backend>,
    members: Checksummed<member_key, u8>,
    source_ranges: Table<source_range_key, u8>,
    affinities: Table<affinity_key, affinity>,
    maglev: MaglevTables,
    /// A copy of `source_ranges`, since a trie cannot list one frontend's entries.
    ranges_held: HashMap<frontend_key, HashSet<source_range_key>>,
}

impl ServiceMaps {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        let source_ranges: Table<source_range_key, u8> = maps.table("source_ranges")?;
        let mut ranges_held: HashMap<_, HashSet<_>> = HashMap::new();
        source_ranges.scan(|key, _| _ = ranges_held.entry(key.frontend).or_default().insert(key))?;
        let frontends = maps.table("frontends")?;
        Ok(Self {
            maglev: MaglevTables::open(maps, &frontends)?,
            frontends: Checksummed::new(frontends)?,
            backends: Checksummed::new(maps.table("backends")?)?,
            members: Checksummed::new(maps.table("members")?)?,
            source_ranges,
            affinities: maps.table("affinities")?,
            ranges_held,
        })
    }

    /// Writes `keys` from `table`, and returns those that failed. With `prune`, they must be all that the table
    /// has, and the others are removed.
    pub fn sync(
        &mut self,
        table: &ServiceTable,
        keys: &HashSet<FrontendKey>,
        prune: bool,
    ) -> BTreeMap<FrontendKey, WriteError> {
        // A cold start has nothing to prune.
        let prune = prune && !(self.is_empty() && self.is_intact());
        let failed = self.write(table, keys);
        // Prune only after writing. A resized map starts empty, which would make the other maps' entries look
        // orphaned while the old programs still use them.
        if prune && let Err(error) = self.prune(|key| table.serves(key)) {
            tracing::warn!("stale entries could not be removed from the Service maps: {error}");
        }
        // Retry, since a later write may have freed the entries that an earlier one needed.
        self.write(table, &failed.into_keys().collect())
    }

    /// Whether the maps have the frontend and its backends.
    pub fn holds(&self, key: FrontendKey, wanted: &Frontend) -> bool {
        let (key, lists) = (frontend_key::from(key), lists_of(wanted));
        let maglev_table = MaglevTables::id(hashed(wanted, &lists));
        self.frontends.get(&key) == Some(encode(wanted, &lists, maglev_table))
            && self.maglev.has(maglev_table)
            && SCOPES.map(|scope| self.read_list(key, scope)) == lists
    }

    /// Whether nobody else has changed a frontend or a backend since the last prune. It scans the maps.
    pub fn is_intact(&self) -> bool {
        self.frontends.is_intact() && self.backends.is_intact() && self.members.is_intact()
    }

    fn is_empty(&self) -> bool {
        self.frontends.is_empty()
            && self.backends.is_empty()
            && self.members.is_empty()
            && self.ranges_held.is_empty()
    }

    fn write(
        &mut self,
        table: &ServiceTable,
        keys: &HashSet<FrontendKey>,
    ) -> BTreeMap<FrontendKey, WriteError> {
        let mut failed = BTreeMap::new();
        for (key, frontend) in table.frontends(keys) {
            match frontend {
                Some(frontend) => failed.extend(self.set(key, &frontend).err().map(|error| (key, error))),
                None => self.remove(key),
            }
        }
        failed
    }

    /// If a map fills up, the frontend serves with the backends and source ranges that fitted.
    pub fn set(&mut self, key: FrontendKey, wanted: &Frontend) -> Result<(), WriteError> {
        let raw_key = frontend_key::from(key);
        let with_members = key.has_members(wanted.affinity_seconds.is_some());
        let held = self.frontends.get(&raw_key);
        let had_members = key.has_members(held.is_some_and(|held| held.affinity_seconds != 0));

        // It evicts instead of filling up, so it must be whole before the programs use it.
        let mut outcome = wanted.affinity_seconds.map_or(Ok(()), |_| self.affinities.reserve(u32::MAX));
        let mut lists = lists_of(wanted);
        let old_lists = held.map(|_| SCOPES.map(|scope| self.read_list(raw_key, scope))).unwrap_or_default();
        for ((scope, list), old) in SCOPES.into_iter().zip(&mut lists).zip(&old_lists) {
            // Remove old members first, so that replacing a backend needs no free entry.
            if had_members {
                let kept: HashSet<_> = list.iter().filter(|_| with_members).collect();
                self.remove_members(
                    scoped(raw_key, scope),
                    old.iter().filter(|backend| !kept.contains(backend)),
                );
            }
            outcome = outcome.and(self.write_list(scoped(raw_key, scope), list, old, with_members));
        }
        let ranges =
            wanted.source_ranges.iter().flatten().map(|net| source_range_key::new(raw_key, *net)).collect();
        outcome = outcome.and(self.add_ranges(raw_key, &ranges));

        // Without its table, the frontend picks at random.
        let acquired = self.maglev.acquire(hashed(wanted, &lists));
        let maglev_table = *acquired.as_ref().unwrap_or(&0);
        outcome = outcome.and(acquired.map(drop));
        let written = self.frontends.set(&raw_key, &encode(wanted, &lists, maglev_table));
        self.maglev.release(if written.is_ok() {
            held.map_or(0, |held| held.maglev_table)
        } else {
            maglev_table
        });
        for ((scope, list), old) in SCOPES.into_iter().zip(&lists).zip(&old_lists) {
            self.trim_list(scoped(raw_key, scope), list.len(), old.len());
        }
        self.keep_ranges(raw_key, &ranges);
        if written.is_err() && held.is_none() {
            self.remove(key);
        }
        written.and(outcome)
    }

    pub fn remove(&mut self, key: FrontendKey) {
        let raw_key = frontend_key::from(key);
        let held = self.frontends.get(&raw_key);
        self.frontends.remove(&raw_key);
        self.maglev.release(held.map_or(0, |held| held.maglev_table));
        for scope in SCOPES {
            let old = self.read_list(raw_key, scope);
            self.remove_members(scoped(raw_key, scope), old.iter());
            self.trim_list(scoped(raw_key, scope), 0, old.len());
        }
        self.keep_ranges(raw_key, &HashSet::new());
    }

    /// Removes frontends that are no longer `wanted`, and orphans from a write that a crash interrupted.
    pub fn prune(&mut self, wanted: impl Fn(&FrontendKey) -> bool) -> io::Result<()> {
        self.frontends.retain(|key, _| wanted(&(*key).into()))?;
        self.maglev.prune(&self.frontends)?;
        let mut listed = HashSet::new();
        self.members.scan(|member, _| _ = listed.insert(member))?;
        self.backends.retain(|key, backend| {
            let frontend = self.frontends.get(&scoped(key.frontend, SCOPE_INSIDE));
            let count = frontend
                .and_then(|frontend| frontend.backend_count.get(usize::from(key.frontend.scope)).copied());
            let live = count.is_some_and(|count| key.slot < count);
            if live {
                listed.remove(&member_key { frontend: key.frontend, backend: *backend });
            }
            live
        })?;
        listed.iter().for_each(|orphan| self.members.remove(orphan));
        let unwanted: Vec<_> =
            self.ranges_held.keys().filter(|key| !wanted(&(**key).into())).copied().collect();
        unwanted.into_iter().for_each(|key| self.keep_ranges(key, &HashSet::new()));
        self.frontends.accept().and(self.backends.accept()).and(self.members.accept())
    }

    fn read_list(&self, key: frontend_key, scope: scope) -> Vec<backend> {
        read_list(&self.backends, key, scope)
    }

    /// Overwrites slots in place: a reader sees an old backend or a new one. Cuts `list` to what fitted.
    fn write_list(
        &self,
        frontend: frontend_key,
        list: &mut Vec<backend>,
        old: &[backend],
        members: bool,
    ) -> Result<(), WriteError> {
        let mut outcome = Ok(());
        if members {
            list.retain(|&backend| {
                self.members
                    .set(&member_key { frontend, backend }, &1)
                    .map_err(|error| outcome = Err(error))
                    .is_ok()
            });
        }
        for (slot, backend) in
            list.iter().enumerate().filter(|(slot, backend)| old.get(*slot) != Some(backend))
        {
            if let Err(error) = self.backends.set(&slot_key { frontend, slot: slot as u32 }, backend) {
                self.remove_members(frontend, list[slot..].iter());
                list.truncate(slot);
                return Err(error);
            }
        }
        outcome
    }

    /// Deletes from the end, so that the slots stay contiguous from 0.
    fn trim_list(&self, frontend: frontend_key, length: usize, old_length: usize) {
        (length..old_length)
            .rev()
            .for_each(|slot| self.backends.remove(&slot_key { frontend, slot: slot as u32 }));
    }

    fn remove_members<'a>(&self, frontend: frontend_key, gone: impl Iterator<Item = &'a backend>) {
        gone.for_each(|backend| self.members.remove(&member_key { frontend, backend: *backend }));
    }

    fn add_ranges(
        &mut self,
        key: frontend_key,
        ranges: &HashSet<source_range_key>,
    ) -> Result<(), WriteError> {
        for range in ranges {
            let held = self.ranges_held.entry(key).or_default();
            if !held.contains(range) {
                self.source_ranges.set(range, &1)?;
                held.insert(*range);
            }
        }
        Ok(())
    }

    fn keep_ranges(&mut self, key: frontend_key, ranges: &HashSet<source_range_key>) {
        let Some(held) = self.ranges_held.get_mut(&key) else { return };
        held.extract_if(|range| !ranges.contains(range)).for_each(|range| self.source_ranges.remove(&range));
        if held.is_empty() {
            self.ranges_held.remove(&key);
        }
    }
}

fn lists_of(wanted: &Frontend) -> [Vec<backend>; 2] {
    let lists = [Some(&wanted.backends), wanted.outside_backends.as_ref()];
    lists.map(|list| list.into_iter().flatten().map(|socket| backend::from(*socket)).collect())
}

/// The backends that Maglev chooses among: those of `lists` that outside clients get.
fn hashed<'a>(wanted: &'a Frontend, [inside, outside]: &[Vec<backend>; 2]) -> &'a [SocketAddr] {
    match &wanted.outside_backends {
        _ if wanted.balancing == Balancing::Random => &[],
        Some(all) => &all[..outside.len()],
        None => &wanted.backends[..inside.len()],
    }
}

fn scoped(key: frontend_key, scope: scope) -> frontend_key {
    frontend_key { scope: scope as u8, ..key }
}

fn read_list(backends: &Table<slot_key, backend>, key: frontend_key, scope: scope) -> Vec<backend> {
    (0..).map_while(|slot| backends.get(&slot_key { frontend: scoped(key, scope), slot })).collect()
}

fn encode(wanted: &Frontend, [inside, outside]: &[Vec<backend>; 2], maglev_table: u64) -> frontend {
    let split = wanted.outside_backends.is_some();
    let flags = [
        (wanted.clients == Clients::Inside, FRONTEND_INSIDE_ONLY),
        (wanted.clients == Clients::Outside, FRONTEND_OUTSIDE_ONLY),
        (split, FRONTEND_SPLIT),
        (wanted.balancing == Balancing::Dsr, FRONTEND_DSR),
        (wanted.is_held_by_host, FRONTEND_HELD_BY_HOST),
        (wanted.source_ranges.is_some(), FRONTEND_RESTRICTED),
        (split && !inside.is_empty(), FRONTEND_SERVED_ELSEWHERE),
    ];
    frontend {
        backend_count: [inside.len() as u32, if split { outside } else { inside }.len() as u32],
        affinity_seconds: wanted.affinity_seconds.unwrap_or(0),
        flags: flags.into_iter().filter_map(|(on, flag)| on.then_some(flag)).sum(),
        maglev_table,
    }
}

/// What the maps pinned under `root` hold, whether or not an agent runs.
pub fn read_frontends(root: &Path) -> anyhow::Result<BTreeMap<FrontendKey, Frontend>> {
    let backends = Table::find("backends", root)?;
    let mut all = BTreeMap::new();
    Table::find("frontends", root)?.scan(|key: frontend_key, held: frontend| {
        let list = |scope: scope| -> Vec<SocketAddr> {
            let slots = read_list(&backends, key, scope).into_iter();
            slots.take(held.backend_count[scope as usize] as usize).map(SocketAddr::from).collect()
        };
        let frontend = Frontend {
            clients: match held.flags & (FRONTEND_INSIDE_ONLY | FRONTEND_OUTSIDE_ONLY) {
                FRONTEND_INSIDE_ONLY => Clients::Inside,
                FRONTEND_OUTSIDE_ONLY => Clients::Outside,
                _ => Clients::All,
            },
            balancing: match held.maglev_table {
                _ if held.flags & FRONTEND_DSR != 0 => Balancing::Dsr,
                0 => Balancing::Random,
                _ => Balancing::Maglev,
            },
            is_held_by_host: held.flags & FRONTEND_HELD_BY_HOST != 0,
            backends: list(SCOPE_INSIDE),
            outside_backends: (held.flags & FRONTEND_SPLIT != 0).then(|| list(SCOPE_OUTSIDE)),
            affinity_seconds: (held.affinity_seconds != 0).then_some(held.affinity_seconds),
            source_ranges: (held.flags & FRONTEND_RESTRICTED != 0).then(Vec::new),
        };
        all.insert(key.into(), frontend);
    })?;
    Table::find("source_ranges", root)?.scan(|key: source_range_key, _: u8| {
        let ranges = all.get_mut(&key.frontend.into()).and_then(|frontend| frontend.source_ranges.as_mut());
        ranges.into_iter().for_each(|ranges| ranges.extend(key.clients()));
    })?;
    Ok(all)
}
