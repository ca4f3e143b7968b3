//! Who has talked to whom, and which of the drops between them have been mended since.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::clock::{MEMORY, Millis, SECOND};
use crate::place::{Kind, Path};
use crate::ports::Port;
use crate::row::{Row, Verdict};

pub const MOST_LINKS: usize = 10_000;
/// How long drops must have ceased, so that a line on which only some connections fail stays red.
pub const QUIET: Millis = 5 * SECOND;
/// For each link.
const MOST_PORTS: usize = 4;
const DNS_PORT: u16 = 53;

#[derive(Default)]
pub struct Links {
    histories: BTreeMap<Link, History>,
    /// When links last had to go early.
    crowded_at: Option<Millis>,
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
    /// Those that nothing shows to be mended.
    pub drops: u64,
    /// Drops of a kind of connection that has got through since.
    pub mended: u64,
    /// The first few that were dialled.
    pub ports: BTreeSet<Port>,
    /// One of `drops` if there are any, else one of `mended`.
    #[serde(serialize_with = "shared_row")]
    pub latest_drop: Option<Arc<Row>>,
}

fn shared_row<S: Serializer>(row: &Option<Arc<Row>>, serializer: S) -> Result<S::Ok, S::Error> {
    row.as_deref().serialize(serializer)
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        let rank = |tally: &Self| (tally.drops > 0, tally.latest_drop.as_ref().map(|row| row.id));
        if rank(other) > rank(self) {
            self.latest_drop.clone_from(&other.latest_drop);
        }
        self.connections += other.connections;
        self.drops += other.drops;
        self.mended += other.mended;
        other.ports.iter().for_each(|port| self.add_port(*port));
    }

    fn add_port(&mut self, port: Port) {
        if self.ports.len() < MOST_PORTS {
            self.ports.insert(port);
        }
    }
}

#[derive(Default)]
struct History {
    seen: Millis,
    tally: Tally,
    /// Of a link of drops, the oldest first. Its tally is their sum.
    failures: Vec<Failure>,
}

/// The drops on one port of a link.
struct Failure {
    drops: u64,
    latest: Arc<Row>,
    seen: Millis,
    has_got_through: bool,
}

impl History {
    fn add_drop(&mut self, row: &Arc<Row>, seen: Millis) {
        let same_port = self.failures.iter().position(|failure| failure.latest.port() == row.port());
        // In a scan, each new port takes over the oldest one's count.
        let replaced = same_port.or((self.failures.len() == MOST_PORTS).then_some(0));
        let drops = replaced.map_or(0, |position| self.failures.remove(position).drops) + 1;
        self.failures.push(Failure { drops, latest: row.clone(), seen, has_got_through: false });
    }

    fn sum_failures(&mut self, now: Millis) {
        self.failures.retain(|failure| now.saturating_sub(failure.seen) <= MEMORY);
        self.tally = Tally::default();
        for Failure { drops, latest, seen, has_got_through } in &self.failures {
            let is_mended = *has_got_through && now.saturating_sub(*seen) >= QUIET;
            let (drops, mended) = if is_mended { (0, *drops) } else { (*drops, 0) };
            let (ports, latest_drop) = ([latest.port()].into(), Some(latest.clone()));
            self.tally.add(&Tally { connections: 0, drops, mended, ports, latest_drop });
        }
    }
}

impl Links {
    /// The row ages from `seen`.
    pub fn record(&mut self, row: &Arc<Row>, seen: Millis, now: Millis) {
        if row.got_through {
            self.mend(row);
        }
        let kind = match row.verdict {
            Verdict::Dropped => LinkKind::Dropped,
            _ if row.is_duplicate => return,
            _ if row.port == DNS_PORT || row.protocol == "DNS" || row.path.client.kind == Kind::Nodes => {
                LinkKind::Chatter
            }
            _ => LinkKind::Forwarded,
        };
        let history = self.histories.entry(Link { kind, path: row.path.clone() }).or_default();
        if seen.saturating_sub(history.seen) > MEMORY {
            *history = History::default();
        }
        history.seen = history.seen.max(seen);
        if kind == LinkKind::Dropped {
            history.add_drop(row, seen);
            history.sum_failures(now);
        } else {
            history.tally.connections += u64::from(row.starts_connection);
            history.tally.add_port(row.port());
        }
        if self.histories.len() > MOST_LINKS {
            self.make_room(now);
        }
    }

    fn mend(&mut self, success: &Row) {
        let path = Path { client: success.path.client.clone(), service: None, server: None };
        let of_client =
            (self.histories.range_mut(Link { kind: LinkKind::Dropped, path }..)).take_while(|(link, _)| {
                link.kind == LinkKind::Dropped && link.path.client == success.path.client
            });
        for failure in of_client.flat_map(|(_, history)| &mut history.failures) {
            failure.has_got_through |= is_same_attempt(&failure.latest, success);
        }
    }

    /// Frees a tenth at once, so that the sorting is rare.
    fn make_room(&mut self, now: Millis) {
        self.advance(now);
        let mut links: Vec<_> = std::mem::take(&mut self.histories).into_iter().collect();
        links.sort_by_key(|(_, history)| (history.tally.drops == 0, now.saturating_sub(history.seen)));
        if links.len() > MOST_LINKS / 10 * 9 {
            links.truncate(MOST_LINKS / 10 * 9);
            self.crowded_at = Some(now);
        }
        self.histories = links.into_iter().collect();
    }

    /// Forgets what is too old, and settles which drops are mended.
    pub fn advance(&mut self, now: Millis) {
        self.histories.retain(|link, history| {
            if link.kind == LinkKind::Dropped {
                history.sum_failures(now);
            }
            now.saturating_sub(history.seen) <= MEMORY
        });
    }

    pub fn is_crowded(&self, now: Millis) -> bool {
        self.crowded_at.is_some_and(|then| now.saturating_sub(then) <= MEMORY)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Link, &Tally)> {
        self.histories.iter().map(|(link, history)| (link, &history.tally))
    }
}

/// For two rows of one client.
fn is_same_attempt(drop: &Row, success: &Row) -> bool {
    let dialled = |row: &Row| row.frontend.map(|frontend| (frontend.port(), row.transport));
    let had_no_backend = drop.frontend == Some(drop.server);
    (drop.path.server == success.path.server && drop.port() == success.port())
        || (had_no_backend && drop.service == success.service && dialled(drop) == dialled(success))
}
