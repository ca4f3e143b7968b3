//! A pinned map with typed keys and values.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::marker::PhantomData;
use std::path::Path;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::sys::{RawMap, Write};

pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + Eq + Hash {}
impl<T: FromBytes + IntoBytes + Immutable + Copy + Eq + Hash> Plain for T {}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum WriteError {
    #[error("the BPF map {map} is full, at {capacity} entries")]
    Full { map: &'static str, capacity: u32 },
    #[error("the BPF map {map} cannot be written: {cause}")]
    Failed { map: &'static str, cause: String },
}

pub struct Table<K, V> {
    pub name: &'static str,
    pub(super) raw: RawMap,
    types: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> Table<K, V> {
    pub fn open(name: &'static str, pin: &Path) -> io::Result<Self> {
        Self::new(name, RawMap::open(pin)?)
    }

    pub(super) fn new(name: &'static str, raw: RawMap) -> io::Result<Self> {
        if (raw.key_size, raw.value_size) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::Error::other("its layout is another release's"));
        }
        Ok(Self { name, raw, types: PhantomData })
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::new_zeroed();
        matches!(self.raw.lookup(key.as_bytes(), value.as_mut_bytes()), Ok(true)).then_some(value)
    }

    pub fn set(&self, key: &K, value: &V) -> Result<(), WriteError> {
        self.raw.update(key.as_bytes(), value.as_bytes(), Write::Always).map_err(|error| self.explain(&error))
    }

    /// With a valid descriptor and key, deletion fails only if the entry is already gone.
    pub fn remove(&self, key: &K) {
        let _ = self.raw.delete(key.as_bytes());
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
        self.raw.scan(|key, value| {
            if let (Ok(key), Ok(value)) = (K::read_from_bytes(key), V::read_from_bytes(value)) {
                visit(key, value);
            }
        })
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
        match error.raw_os_error() {
            Some(libc::E2BIG | libc::ENOSPC) => {
                WriteError::Full { map: self.name, capacity: self.raw.capacity }
            }
            _ => WriteError::Failed { map: self.name, cause: error.to_string() },
        }
    }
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
