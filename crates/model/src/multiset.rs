//! A sorted set that keeps a value until it has been removed as often as it was added.

use std::collections::BTreeMap;

pub struct Multiset<T>(BTreeMap<T, usize>);

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord> Multiset<T> {
    pub fn insert(&mut self, value: T) {
        *self.0.entry(value).or_default() += 1;
    }

    pub fn remove(&mut self, value: &T) {
        match self.0.get_mut(value) {
            Some(1) => _ = self.0.remove(value),
            Some(count) => *count -= 1,
            None => {}
        }
    }

    /// Each value once, the least first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.keys()
    }
}
