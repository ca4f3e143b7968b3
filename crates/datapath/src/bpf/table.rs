//! A pinned map with typed keys and values.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use bootlace_model::settings::Capacities;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::pinned::PinnedMap;
use super::pins::Pin;
use super::sys::Write;

pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + Eq + Hash {}
impl<T: FromBytes + IntoBytes + Immutable + Copy + Eq + Hash> Plain for T {}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum WriteError {
    #[error("the BPF map {map} is full, at {capacity} entries")]
    Full { map: &'static str, capacity: u32 },
    #[error("the BPF map {map} cannot be written: {cause}")]
    Failed { map: &'static str, cause: String },
}

/// How much larger a full map becomes. Each step copies it.
const GROWTH_FACTOR: u32 = 4;

pub struct Table<K, V> {
    pub name: &'static str,
    map: Arc<PinnedMap>,
    types: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> Table<K, V> {
    /// Opens a map without knowing its capacity, as a reader beside the agent must.
    pub(super) fn find(name: &str, root: &Path) -> anyhow::Result<Self> {
        let pin = Pin::all(&Capacities::default())
            .into_iter()
            .find(|pin| pin.name == name)
            .context("no such map")?;
        let path =
            pin.relatives(root)?.pop().with_context(|| format!("this release's map {name} is not pinned"))?;
        Ok(Self::new(PinnedMap::beside_the_agent(pin, &path)?.into())?)
    }

    pub(super) fn new(map: Arc<PinnedMap>) -> io::Result<Self> {
        let raw = map.current();
        if (raw.key_size, raw.value_size) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::Error::other("its layout is another release's"));
        }
        Ok(Self { name: map.pin.name, map, types: PhantomData })
    }

    /// The most that it can come to hold.
    pub(super) fn capacity(&self) -> u32 {
        self.map.pin.capacity
    }

    pub(super) fn is_whole(&self) -> bool {
        self.map.current().capacity == self.capacity()
    }

    /// Makes a map that grows large enough for `entries`, as far as its ceiling allows.
    pub(super) fn reserve(&self, entries: u32) -> Result<(), WriteError> {
        self.map.grow_to(entries).map(drop).map_err(|error| self.explain(&error))
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        matches!(self.map.current().lookup(key.as_bytes(), value.as_mut_bytes()), Ok(true)).then_some(value)
    }

    pub fn set(&self, key: &K, value: &V) -> Result<(), WriteError> {
        let write = || self.map.changing(|raw| raw.update(key.as_bytes(), value.as_bytes(), Write::Always));
        let grow = || self.map.grow_to(self.map.current().capacity.saturating_mul(GROWTH_FACTOR));
        let written = write().or_else(|error| if is_full(&error) && grow()? { write() } else { Err(error) });
        written.map_err(|error| self.explain(&error))
    }

    /// With a valid descriptor and key, deletion fails only if the entry is already gone.
    pub fn remove(&self, key: &K) {
        let _ = self.map.changing(|raw| raw.delete(key.as_bytes()));
    }

    /// `None` removes the entry.
    pub fn put(&self, key: &K, value: Option<V>) -> Result<(), WriteError> {
        match value {
            Some(value) => self.set(key, &value)?,
            None => self.remove(key),
        }
        Ok(())
    }

    pub fn scan(&self, mut visit: impl FnMut(K, V)) -> io::Result<()> {
        self.map.current().scan(|key, value| {
            if let (Ok(key), Ok(value)) = (K::read_from_bytes(key), V::read_from_bytes(value)) {
                visit(key, value);
            }
        })
    }

    /// False too if it cannot be read.
    pub(super) fn is_empty(&self) -> bool {
        let mut is_empty = true;
        self.scan(|_, _| is_empty = false).is_ok() && is_empty
    }

    pub fn retain(&self, mut keep: impl FnMut(&K, &V) -> bool) -> io::Result<()> {
        let mut unwanted = Vec::new();
        self.scan(|key, value| unwanted.extend((!keep(&key, &value)).then_some(key)))?;
        unwanted.iter().for_each(|key| self.remove(key));
        Ok(())
    }

    /// Makes the map equal `wanted`, writing only what differs. One failure does not stop the rest.
    pub fn replace_all(&self, mut wanted: HashMap<K, V>) -> Result<(), WriteError> {
        let pruned = self.retain(|key, held| match wanted.get(key) {
            Some(value) if value == held => wanted.remove(key).is_some(),
            other => other.is_some(),
        });
        let written = wanted.iter().map(|(key, value)| self.set(key, value));
        written.fold(pruned.map_err(|error| self.explain(&error)), Result::and)
    }

    pub(super) fn explain(&self, error: &io::Error) -> WriteError {
        if is_full(error) {
            return WriteError::Full { map: self.name, capacity: self.capacity() };
        }
        WriteError::Failed { map: self.name, cause: error.to_string() }
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC))
}

/// Up to `count` of `all`, for a drift check. As `offset` grows by `count`, the windows cover everything in turn.
pub fn window<I: ExactSizeIterator>(all: I, offset: usize, count: usize) -> impl Iterator<Item = I::Item> {
    let first = offset % all.len().next_multiple_of(count).max(1);
    all.skip(first).take(count)
}

#[test]
fn windows_cover_everything_in_turn() {
    let windows: Vec<Vec<_>> = (0..4).map(|turn| window(0..5, 2 * turn, 2).collect()).collect();
    assert_eq!(windows, [&[0, 1][..], &[2, 3], &[4], &[0, 1]]);
    assert_eq!(window(0..0, 6, 2).count(), 0);
}
