//! The recent flows, and who has talked to whom. Both have a bounded size.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize, Serializer};

use crate::place::{Kind, Path};
use crate::row::{Row, Verdict};
use bootlace_flows::api::flow::Flow;

pub const MOST_FORWARDED: usize = 10_000;
pub const MOST_DENIED: usize = 2_000;
pub const MOST_LINKS: usize = 10_000;
/// How long a link outlasts its latest flow.
pub const MEMORY: Duration = Duration::from_secs(600);
const MOST_PORTS: usize = 4;
const ROWS_SHOWN: usize = 200;
/// How many rows may lie between the two sightings of one packet.
const LOOK_BACK: usize = 1_000;
const DNS_PORT: u32 = 53;

#[derive(Default)]
pub struct Traffic {
    recorded: u64,
    forwarded: VecDeque<Entry>,
    /// Apart, so that a busy cluster does not push them out.
    denied: VecDeque<Entry>,
    links: BTreeMap<Link, (Tally, Instant)>,
    /// When links last had to go early.
    crowded_at: Option<Instant>,
}

struct Entry {
    row: Arc<Row>,
    words: Box<str>,
}

/// The flows that took one path to one kind of end.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub kind: LinkKind,
    pub path: Path,
}

/// In the order of interest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkKind {
    Dropped,
    Forwarded,
    /// DNS and the kubelet's probes, which would join every box to one.
    Chatter,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub connections: u64,
    pub drops: u64,
    /// The first few, such as `8080/TCP`.
    pub ports: BTreeSet<String>,
    #[serde(serialize_with = "shared_row")]
    pub latest_drop: Option<Arc<Row>>,
}

fn shared_row<S: Serializer>(row: &Option<Arc<Row>>, serializer: S) -> Result<S::Ok, S::Error> {
    row.as_deref().serialize(serializer)
}

impl Tally {
    fn of(row: &Arc<Row>) -> Self {
        let dropped = row.verdict == Verdict::Dropped;
        let port =
            if row.port == 0 { row.transport.into() } else { format!("{}/{}", row.port, row.transport) };
        Self {
            connections: row.starts_connection.into(),
            drops: dropped.into(),
            ports: [port].into(),
            latest_drop: dropped.then(|| row.clone()),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.connections += other.connections;
        self.drops += other.drops;
        for port in &other.ports {
            if self.ports.len() < MOST_PORTS {
                self.ports.insert(port.clone());
            }
        }
        self.latest_drop =
            self.latest_drop.iter().chain(&other.latest_drop).max_by_key(|row| row.id).cloned();
    }
}

/// An empty field lets every row pass.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub namespace: String,
    /// A box of the map, or with `to` one of its lines.
    pub from: String,
    pub to: String,
    /// Words, all of which must occur.
    pub text: String,
    pub verdict: String,
    pub protocol: String,
}

#[derive(Serialize)]
pub struct TableView<'a> {
    /// The newest first.
    pub rows: Vec<&'a Row>,
    pub matching: usize,
}

impl Traffic {
    pub fn record(&mut self, flow: &Flow, now: Instant) {
        self.recorded += 1;
        let mut row = Row::new(self.recorded, flow);
        if row.is_duplicate && row.verdict != Verdict::Forwarded {
            self.find_service(&mut row);
        }
        let row = Arc::new(row);
        if row.verdict == Verdict::Dropped || !row.is_duplicate {
            self.link(&row, now);
        }
        let (entries, most) = match row.verdict {
            Verdict::Forwarded => (&mut self.forwarded, MOST_FORWARDED),
            Verdict::Dropped | Verdict::Audit => (&mut self.denied, MOST_DENIED),
        };
        entries.truncate(most - 1);
        entries.push_front(Entry { words: row.words().into(), row });
    }

    /// Takes the Service from the first sighting, so that a drop shows on the line that the client took.
    fn find_service(&self, row: &mut Row) {
        let mut lately =
            [&self.forwarded, &self.denied].into_iter().flat_map(|entries| entries.iter().take(LOOK_BACK));
        if let Some(first) =
            lately.find(|entry| entry.row.service.is_some() && entry.row.has_the_ends_of(row))
        {
            row.service = first.row.service.clone();
            row.path.service = row.service.clone();
        }
    }

    fn link(&mut self, row: &Arc<Row>, now: Instant) {
        let kind = match row.verdict {
            Verdict::Dropped => LinkKind::Dropped,
            _ if row.port == DNS_PORT || row.protocol == "DNS" || row.path.client.kind == Kind::Nodes => {
                LinkKind::Chatter
            }
            _ => LinkKind::Forwarded,
        };
        let (tally, seen) =
            self.links.entry(Link { kind, path: row.path.clone() }).or_insert((Tally::default(), now));
        if now - *seen > MEMORY {
            *tally = Tally::default();
        }
        tally.add(&Tally::of(row));
        *seen = now;
        if self.links.len() > MOST_LINKS {
            self.make_room(now);
        }
    }

    /// Frees a tenth at once, so that the sorting is rare.
    fn make_room(&mut self, now: Instant) {
        self.expire(now);
        let mut links: Vec<_> = std::mem::take(&mut self.links).into_iter().collect();
        links.sort_by_key(|(link, (_, seen))| (link.kind != LinkKind::Dropped, now - *seen));
        if links.len() > MOST_LINKS / 10 * 9 {
            links.truncate(MOST_LINKS / 10 * 9);
            self.crowded_at = Some(now);
        }
        self.links = links.into_iter().collect();
    }

    pub fn expire(&mut self, now: Instant) {
        self.links.retain(|_, (_, seen)| now - *seen <= MEMORY);
    }

    pub fn is_crowded(&self, now: Instant) -> bool {
        self.crowded_at.is_some_and(|then| now - then <= MEMORY)
    }

    pub fn links(&self) -> impl Iterator<Item = (&Link, &Tally)> {
        self.links.iter().map(|(link, (tally, _))| (link, tally))
    }

    pub fn table(&self, filter: &Filter) -> TableView<'_> {
        let text = filter.text.to_lowercase();
        let passes = |Entry { row, words }: &&Entry| {
            row.path.touches(&filter.namespace, &filter.from)
                && (filter.to.is_empty() || row.path.crosses(&filter.from, &filter.to))
                && ["", row.verdict.name()].contains(&&*filter.verdict)
                && ["", row.protocol, row.transport].contains(&&*filter.protocol)
                && text.split_whitespace().all(|word| words.contains(word))
        };
        let mut rows: Vec<_> =
            self.forwarded.iter().chain(&self.denied).filter(passes).map(|entry| &*entry.row).collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.id));
        TableView { matching: rows.len(), rows: rows.into_iter().take(ROWS_SHOWN).collect() }
    }
}
