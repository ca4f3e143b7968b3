//! The recent flows, and all that is learnt from them. Each part has a bounded size.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use bootlace_flows::api::flow::Flow;
use serde::Serialize;

use crate::clock::{Millis, SECOND};
use crate::filter::Filter;
use crate::links::Links;
use crate::ports::Served;
use crate::row::{Row, Verdict};
use crate::sightings::Sightings;

pub const MOST_FORWARDED: usize = 10_000;
pub const MOST_DENIED: usize = 2_000;
const ROWS_SHOWN: usize = 200;
/// For this long, flows may come from the nodes' histories, so a drop ages from its own time. Later ones age from
/// their arrival, which does not depend on the nodes' clocks.
pub const REPLAY: Millis = 30 * SECOND;

#[derive(Default)]
pub struct Traffic {
    pub links: Links,
    pub served: Served,
    sightings: Sightings,
    began: Option<Millis>,
    recorded: u64,
    forwarded: VecDeque<Entry>,
    /// Apart, so that a busy cluster does not push them out.
    denied: VecDeque<Entry>,
}

struct Entry {
    row: Arc<Row>,
    words: Box<str>,
}

#[derive(Serialize)]
pub struct TableView<'a> {
    /// The newest first.
    pub rows: Vec<&'a Row>,
    pub matching: usize,
    /// The filter's `flow`, if it is still kept.
    pub chosen: Option<&'a Row>,
}

impl Traffic {
    pub fn record(&mut self, flow: &Flow, now: Millis) {
        self.recorded += 1;
        let mut row = Row::new(self.recorded, flow);
        self.sightings.join(&mut row);
        let row = Arc::new(row);

        let is_replay = now.saturating_sub(*self.began.get_or_insert(now)) < REPLAY;
        let seen = if is_replay && row.verdict == Verdict::Dropped { row.time.min(now) } else { now };
        self.links.record(&row, seen, now);
        if let Some(server) = row.path.server.as_ref().filter(|_| row.proves_port) {
            self.served.note(&server.id, row.port(), now);
        }

        let (entries, most) = match row.verdict {
            Verdict::Forwarded => (&mut self.forwarded, MOST_FORWARDED),
            Verdict::Dropped | Verdict::Audit => (&mut self.denied, MOST_DENIED),
        };
        entries.truncate(most - 1);
        entries.push_front(Entry { words: row.words().into(), row });
    }

    pub fn table(&self, filter: &Filter) -> TableView<'_> {
        let (entries, passes) = (self.forwarded.iter().chain(&self.denied), filter.compile());
        let mut rows: Vec<_> = entries
            .clone()
            .filter(|entry| passes(&entry.row, &entry.words))
            .map(|entry| &*entry.row)
            .collect();
        rows.sort_by_key(|row| Reverse(row.id));
        TableView {
            matching: rows.len(),
            rows: rows.into_iter().take(ROWS_SHOWN).collect(),
            chosen: entries
                .map(|entry| &*entry.row)
                .find(|row| !row.uuid.is_empty() && row.uuid == filter.flow),
        }
    }
}
