//! Allocates a small ID for each distinct value, stable for as long as the value is in use.

use std::hash::Hash;

use foldhash::{HashMap, HashSet};

/// IDs start at 1. Verdicts do not depend on their stability, but it keeps table updates small.
pub struct IdAllocator<T>(HashMap<T, u32>);

impl<T> Default for IdAllocator<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Eq + Hash> IdAllocator<T> {
    pub fn get(&self, value: &T) -> Option<u32> {
        self.0.get(value).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T, u32)> {
        self.0.iter().map(|(value, id)| (value, *id))
    }

    /// Keeps IDs for exactly `values`. Returns the IDs that were allocated or released.
    pub fn assign(&mut self, mut values: HashSet<T>) -> Vec<u32> {
        let gone = self.0.extract_if(|value, _| !values.remove(value));
        let mut changed: Vec<_> = gone.map(|(_, id)| id).collect();
        let taken: HashSet<_> = self.0.values().copied().collect();
        for (value, id) in values.into_iter().zip((1..).filter(|id| !taken.contains(id))) {
            self.0.insert(value, id);
            changed.push(id);
        }
        changed
    }
}
