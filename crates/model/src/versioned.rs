//! Values that say when they have changed, so that no reader depends on a writer to mark it stale.
//!
//! A reader keeps a [`Seen`] and compares it with the sum of its inputs' versions. A [`Table`] also says which
//! keys changed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Add, Deref};

/// A reader that falls further behind reads everything again.
const JOURNAL_LENGTH: usize = 1024;

/// Versions only rise, so a sum of them changes whenever one does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version(u64);

impl Version {
    pub fn bump(&mut self) {
        self.0 += 1;
    }
}

impl Add for Version {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

/// The version that a reader last acted on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen(Option<Version>);

impl Seen {
    /// Returns whether `version` is new to the reader.
    pub fn update(&mut self, version: Version) -> bool {
        self.0.replace(version) != Some(version)
    }

    pub fn is(&self, version: Version) -> bool {
        self.0 == Some(version)
    }
}

#[derive(Default)]
pub struct Versioned<T> {
    value: T,
    version: Version,
}

impl<T: PartialEq> Versioned<T> {
    pub fn new(value: T) -> Self {
        Self { value, version: Version::default() }
    }

    pub fn set(&mut self, value: T) {
        if self.value != value {
            self.value = value;
            self.version.bump();
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }
}

impl<T> Deref for Versioned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

#[derive(Debug, PartialEq)]
pub enum Changes<K> {
    /// The reader is new, or too far behind.
    All,
    Keys(BTreeSet<K>),
}

impl<K: Ord> Changes<K> {
    pub fn none() -> Self {
        Self::Keys(BTreeSet::new())
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Keys(keys) if keys.is_empty())
    }

    pub fn union(self, other: Self) -> Self {
        match (self, other) {
            (Self::Keys(mut keys), Self::Keys(more)) => {
                keys.extend(more);
                Self::Keys(keys)
            }
            _ => Self::All,
        }
    }

    pub fn map<L: Ord>(self, convert: impl FnMut(K) -> L) -> Changes<L> {
        match self {
            Self::All => Changes::All,
            Self::Keys(keys) => Changes::Keys(keys.into_iter().map(convert).collect()),
        }
    }

    pub fn or_all_if(self, is_all: bool) -> Self {
        if is_all { Self::All } else { self }
    }

    /// `all` must name the keys that are gone too.
    pub fn keys<I: IntoIterator<Item = K>>(self, all: impl FnOnce() -> I) -> BTreeSet<K> {
        match self {
            Self::All => all().into_iter().collect(),
            Self::Keys(keys) => keys,
        }
    }
}

/// The keys that changed lately.
pub struct Journal<K> {
    keys: VecDeque<K>,
    version: Version,
}

impl<K> Default for Journal<K> {
    fn default() -> Self {
        Self { keys: VecDeque::new(), version: Version::default() }
    }
}

impl<K: Clone + Ord> Journal<K> {
    pub fn record(&mut self, key: K) {
        if self.keys.len() == JOURNAL_LENGTH {
            self.keys.pop_front();
        }
        self.keys.push_back(key);
        self.version.bump();
    }

    /// For when it is not known what changed.
    pub fn record_all(&mut self) {
        self.keys.clear();
        self.version.bump();
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn changes(&self, seen: &mut Seen) -> Changes<K> {
        let missed = seen.0.replace(self.version).map(|seen| (self.version.0 - seen.0) as usize);
        match missed.and_then(|missed| self.keys.len().checked_sub(missed)) {
            Some(first) => Changes::Keys(self.keys.range(first..).cloned().collect()),
            None => Changes::All,
        }
    }
}

/// A map with a [`Journal`].
pub struct Table<K, V> {
    entries: BTreeMap<K, V>,
    journal: Journal<K>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), journal: Journal::default() }
    }
}

impl<K: Clone + Ord, V: PartialEq> Table<K, V> {
    /// `None` removes the entry.
    pub fn set(&mut self, key: K, value: Option<V>) {
        if self.entries.get(&key) == value.as_ref() {
            return;
        }
        self.journal.record(key.clone());
        match value {
            Some(value) => self.entries.insert(key, value),
            None => self.entries.remove(&key),
        };
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        for (key, _) in self.entries.extract_if(.., |key, value| !keep(key, value)) {
            self.journal.record(key);
        }
    }

    pub fn replace(&mut self, entries: BTreeMap<K, V>) {
        self.retain(|key, _| entries.contains_key(key));
        entries.into_iter().for_each(|(key, value)| self.set(key, Some(value)));
    }

    pub fn version(&self) -> Version {
        self.journal.version
    }

    pub fn changes(&self, seen: &mut Seen) -> Changes<K> {
        self.journal.changes(seen)
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &BTreeMap<K, V> {
        &self.entries
    }
}

#[test]
fn a_reader_gets_the_keys_that_changed_until_it_falls_behind() {
    let (mut table, mut seen) = (Table::default(), Seen::default());
    table.set(1, Some('a'));
    assert_eq!(table.changes(&mut seen), Changes::All);

    table.set(1, Some('a'));
    table.set(9, None);
    assert_eq!(table.changes(&mut seen), Changes::none());
    table.replace([(2, 'b')].into());
    assert_eq!(table.changes(&mut seen), Changes::Keys([1, 2].into()));

    (0..JOURNAL_LENGTH).for_each(|key| table.set(key, Some('c')));
    assert_eq!(table.changes(&mut seen), Changes::Keys((0..JOURNAL_LENGTH).collect()));
    (0..=JOURNAL_LENGTH).for_each(|key| table.set(key, Some('d')));
    assert_eq!(table.changes(&mut seen), Changes::All);

    table.journal.record_all();
    assert_eq!(table.changes(&mut seen), Changes::All);
}
