//! Reads what the programs report.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Context;
use aya::maps::{Map, MapData, RingBuf};
use zerocopy::FromBytes;

use super::maps::Maps;
use super::table::Table;
use crate::layout::{TALLY_LOST_EVENTS, event, tally};

pub struct Events {
    ring: RingBuf<MapData>,
    tallies: Table<tally, u64>,
}

impl Events {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        let map = MapData::from_fd(maps.raw("events")?.fd().try_clone_to_owned()?)
            .context("opening the ring of events")?;
        Ok(Self { ring: Map::RingBuf(map).try_into()?, tallies: maps.table("tallies")? })
    }

    /// Visits up to `limit` waiting events, each with its payload. Returns whether more may be waiting.
    pub fn drain(&mut self, limit: usize, mut visit: impl FnMut(&event, &[u8])) -> bool {
        for _ in 0..limit {
            let Some(record) = self.ring.next() else { return false };
            if let Ok((event, payload)) = event::read_from_prefix(&record) {
                visit(&event, payload);
            }
        }
        true
    }

    /// How many events have found the ring full since the node booted.
    pub fn lost(&self) -> u64 {
        self.tallies.get(&TALLY_LOST_EVENTS).unwrap_or(0)
    }
}

/// It becomes readable when an event follows the last that was read.
impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
