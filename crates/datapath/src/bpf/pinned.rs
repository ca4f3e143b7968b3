//! One open map, and how it grows.
//!
//! The programs reach a map that grows through the slots of an array of maps. So the agent can put a larger copy in
//! its place under running programs: a write to a slot returns once no program uses what it held.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{fs, io};

use parking_lot::RwLock;
use zerocopy::IntoBytes;

use super::pins::{Pin, directory};
use super::sys::{self, RawMap, Write};
use crate::layout::{SLOT_CURRENT, SLOT_FORMER, slot};

pub(super) struct PinnedMap {
    pub pin: Pin,
    current: RwLock<Arc<RawMap>>,
    /// Set if it grows.
    slots: Option<Slots>,
    entries: AtomicU32,
    is_counted: AtomicBool,
}

struct Slots {
    array: RawMap,
    root: PathBuf,
}

impl Slots {
    fn get(&self, slot: slot) -> io::Result<Option<RawMap>> {
        let mut id = 0u32;
        self.array.lookup(slot.as_bytes(), id.as_mut_bytes())?.then(|| RawMap::by_id(id)).transpose()
    }

    fn set(&self, slot: slot, map: &RawMap) -> io::Result<()> {
        self.array.update(slot.as_bytes(), map.fd().as_raw_fd().as_bytes(), Write::Always)
    }

    fn has_former(&self) -> bool {
        self.array.capacity > SLOT_FORMER
    }
}

impl PinnedMap {
    /// The map must have been pinned by [`super::Programs::load`].
    pub fn open(pin: Pin, root: &Path) -> io::Result<Self> {
        let path = pin.path(root, pin.present_capacity(root)?);
        let pinned = RawMap::open(&path)?;
        let Some(slots) = pin.slots_path(root) else { return Ok(Self::new(pin, pinned, None)) };
        let slots = Slots { array: RawMap::open(&slots)?, root: root.into() };
        // An earlier run may have ended while the map grew. What the programs use counts.
        let current = match slots.get(SLOT_CURRENT)? {
            Some(used) if used.id != pinned.id => fs::remove_file(&path).map(|()| used)?,
            Some(_) => pinned,
            None => slots.set(SLOT_CURRENT, &pinned).map(|()| pinned)?,
        };
        let map = Self::new(pin, current, Some(slots));
        map.repin(root).and_then(|_| map.drain_former()).map(|()| map)
    }

    /// Whatever is pinned at `path`. It does not grow.
    pub fn beside_the_agent(pin: Pin, path: &Path) -> io::Result<Self> {
        Ok(Self::new(pin, RawMap::open(path)?, None))
    }

    fn new(pin: Pin, map: RawMap, slots: Option<Slots>) -> Self {
        Self { pin, current: RwLock::new(map.into()), slots, entries: 0.into(), is_counted: false.into() }
    }

    pub fn current(&self) -> Arc<RawMap> {
        self.current.read().clone()
    }

    /// For a write.
    pub fn changing<T>(&self, write: impl FnOnce(&RawMap) -> T) -> T {
        let outcome = write(&self.current.read());
        self.is_counted.store(false, Ordering::Release);
        outcome
    }

    /// Of a map that only the agent writes. It is scanned only after a change.
    pub fn count(&self) -> io::Result<u32> {
        if !self.is_counted.swap(true, Ordering::AcqRel) {
            let mut entries = 0;
            let scanned = self.current().scan(|_, _| entries += 1);
            scanned.inspect_err(|_| self.is_counted.store(false, Ordering::Release))?;
            self.entries.store(entries, Ordering::Relaxed);
        }
        Ok(self.entries.load(Ordering::Relaxed))
    }

    /// It differs whenever the map has been made anew, but not when it grows.
    pub fn id(&self) -> u32 {
        self.slots.as_ref().map_or_else(|| self.current().id, |slots| slots.array.id)
    }

    pub fn paths(&self, root: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        [self.pin.path(root, self.current().capacity)].into_iter().chain(self.pin.slots_path(root))
    }

    /// Returns whether a pin was gone.
    pub fn repin(&self, root: &Path) -> io::Result<bool> {
        // The lock keeps the map from growing, and so from changing its name, meanwhile.
        let current = self.current.read();
        let slots = self.pin.slots_path(root).zip(self.slots.as_ref().map(|slots| &slots.array));
        let mut was_gone = false;
        for (path, map) in [(self.pin.path(root, current.capacity), &**current)].into_iter().chain(slots) {
            if !path.exists() {
                fs::create_dir_all(directory(root)).and_then(|()| sys::pin(map.fd(), &path))?;
                was_gone = true;
            }
        }
        Ok(was_gone)
    }

    /// Gives it room for `entries`, or for as many as its ceiling allows. Returns whether it grew.
    pub fn grow_to(&self, entries: u32) -> io::Result<bool> {
        let capacity = entries.min(self.pin.capacity);
        let Some(slots) = self.slots.as_ref().filter(|_| self.current().capacity < capacity) else {
            return Ok(false);
        };
        let mut current = self.current.write();
        let larger = current.with_capacity(capacity)?;
        // If the programs write it, they must see both maps until the copy is whole.
        if slots.has_former() { slots.set(SLOT_FORMER, &current) } else { copy(&current, &larger) }?;
        slots.set(SLOT_CURRENT, &larger)?;
        let former = std::mem::replace(&mut *current, larger.into());
        drop(current);

        tracing::info!("the BPF map {} has grown to {capacity} entries", self.pin.name);
        let pinned = self.repin(&slots.root);
        // Someone else may have deleted it.
        let _ = fs::remove_file(self.pin.path(&slots.root, former.capacity));
        self.drain_former().and(pinned).map(|_| true)
    }

    fn drain_former(&self) -> io::Result<()> {
        let Some(slots) = self.slots.as_ref().filter(|slots| slots.has_former()) else { return Ok(()) };
        let Some(former) = slots.get(SLOT_FORMER)? else { return Ok(()) };
        copy(&former, &self.current())?;
        slots.array.delete(SLOT_FORMER.as_bytes()).map(drop)
    }
}

/// An entry that `to` has already is newer.
fn copy(from: &RawMap, to: &RawMap) -> io::Result<()> {
    let mut outcome = Ok(());
    from.scan(|key, value| match to.update(key, value, Write::IfAbsent) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => outcome = Err(error),
        _ => {}
    })?;
    outcome
}
