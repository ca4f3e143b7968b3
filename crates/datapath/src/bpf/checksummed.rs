//! A map that only the agent writes, with a checksum that shows another program's changes at one scan.

use std::hash::BuildHasher;
use std::io;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::quality::FixedState;

use super::table::{Plain, Table, WriteError};

pub(super) struct Checksummed<K, V> {
    table: Table<K, V>,
    /// The XOR of the hashes of the entries that it should have.
    expected: AtomicU64,
}

fn hash<K: Plain, V: Plain>(key: &K, value: &V) -> u64 {
    FixedState::default().hash_one((key.as_bytes(), value.as_bytes()))
}

impl<K: Plain, V: Plain> Checksummed<K, V> {
    pub fn new(table: Table<K, V>) -> io::Result<Self> {
        let map = Self { table, expected: 0.into() };
        map.accept().map(|()| map)
    }

    pub fn set(&self, key: &K, value: &V) -> Result<(), WriteError> {
        let old = self.table.get(key);
        self.table.set(key, value)?;
        old.iter().chain([value]).for_each(|value| self.toggle(key, value));
        Ok(())
    }

    pub fn remove(&self, key: &K) {
        if let Some(old) = self.table.get(key) {
            self.table.remove(key);
            self.toggle(key, &old);
        }
    }

    /// Takes the entries that it has now for the right ones.
    pub fn accept(&self) -> io::Result<()> {
        self.checksum().map(|found| self.expected.store(found, Relaxed))
    }

    pub fn is_intact(&self) -> bool {
        self.checksum().is_ok_and(|found| found == self.expected.load(Relaxed))
    }

    fn checksum(&self) -> io::Result<u64> {
        let mut sum = 0;
        self.table.scan(|key, value| sum ^= hash(&key, &value)).map(|()| sum)
    }

    fn toggle(&self, key: &K, value: &V) {
        self.expected.fetch_xor(hash(key, value), Relaxed);
    }
}

/// A write by this way must be followed by [`Checksummed::accept`].
impl<K, V> Deref for Checksummed<K, V> {
    type Target = Table<K, V>;

    fn deref(&self) -> &Table<K, V> {
        &self.table
    }
}
