//! The elections of one link, in one family.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::candidacy::{Candidacy, Fitness, Link, NodeId, Tag};
use crate::hash;
use crate::host::Mac;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Between probes of a holder: from the next in rank, from the others, and after a miss.
const NEAR_INTERVAL: Duration = millis(200);
const FAR_INTERVAL: Duration = millis(5000);
const RETRY: Duration = millis(100);
const MISSES: u32 = 3;

/// A candidate waits this long for each that is ahead of it, and then asks twice before it claims.
const RANK_STEP: Duration = millis(100);
const VACANCY_STEP: Duration = millis(50);
const VACANCY_PROBES: usize = 2;
/// Between a new holder's announcements. One frame may be lost.
const ANNOUNCE_GAPS: [Duration; 3] = [millis(300), millis(700), millis(2000)];

/// After this silence a node asks witnesses. It counts as alone before a rival could have taken over.
const QUIET: Duration = millis(300);
const ALONE_AFTER_PROBES: u32 = 3;
const ALONE_INTERVAL: Duration = millis(500);
/// It stays so this long after it hears the link again, to find out who has its addresses now.
const RECOVERY: Duration = millis(1000);
/// A node that has just come, or come back, takes nothing from a holder for this long.
const GRACE: Duration = millis(10_000);

/// How often a holder asks whether another host has its address too, if it has few enough.
const CHECK_PERIOD: Duration = millis(10_000);
/// A node's answers to clients have no tag, so a stranger is one whose next answer to a probe lacks it too.
const STRANGER_AFTER: Duration = millis(1000);

/// Bounds a burst, so that the answers fit in everyone's receive buffers.
const FRAMES_AT_ONCE: usize = 128;

/// Any ARP or NDP message says that some host has some address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heard {
    pub address: IpAddr,
    pub mac: Mac,
    pub tag: Option<Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Message {
    /// To one host, or to all.
    Probe(Option<Mac>),
    /// A holder's probe, to all.
    Check,
    /// A gratuitous ARP, or an unsolicited neighbour advertisement.
    Announce,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub index: u32,
    pub mac: Mac,
    pub source: IpAddr,
    pub address: IpAddr,
    pub message: Message,
    pub tag: Tag,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// `lost` is the last holder. A switch may go on answering in its name.
    Vacant {
        probes: usize,
        lost: Option<Mac>,
    },
    Following {
        mac: Mac,
        node: Option<NodeId>,
    },
    Holding {
        announcements: usize,
    },
}

struct Seat {
    candidacy: Candidacy,
    state: State,
    due: Option<Duration>,
}

/// A holder, which is probed for each of its addresses in turn.
struct Watch {
    addresses: BTreeSet<IpAddr>,
    asked: IpAddr,
    unanswered: u32,
    due: Duration,
}

/// A host that is no node, and has one of the addresses.
struct Stranger {
    mac: Mac,
    first_heard: Duration,
    last_heard: Duration,
}

pub(super) struct LinkElection {
    pub link: Link,
    me: NodeId,
    seats: BTreeMap<IpAddr, Seat>,
    timers: BTreeSet<(Duration, IpAddr)>,
    watches: BTreeMap<Mac, Watch>,
    strangers: BTreeMap<IpAddr, Stranger>,
    /// The addresses that this node may have won or lost, or now holds with another fitness.
    changed: BTreeSet<IpAddr>,

    unanswered_witness_probes: u32,
    ask_witnesses_at: Duration,
    /// The end of its recovery, or `Duration::MAX` until that begins.
    alone_until: Option<Duration>,
    grace_until: Duration,
    checked: Option<IpAddr>,
    check_at: Duration,
    /// Checks that are due at once.
    urgent: Vec<IpAddr>,
}

impl LinkElection {
    pub fn new(me: NodeId, link: Link, now: Duration) -> Self {
        let (seats, timers, watches, strangers, changed) = Default::default();
        Self {
            link,
            me,
            seats,
            timers,
            watches,
            strangers,
            changed,
            unanswered_witness_probes: 0,
            ask_witnesses_at: now + QUIET,
            alone_until: None,
            grace_until: now + GRACE,
            checked: None,
            check_at: now,
            urgent: Vec::new(),
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.seats.keys().copied()
    }

    pub fn take_changes(&mut self) -> BTreeSet<IpAddr> {
        std::mem::take(&mut self.changed)
    }

    /// This node's tag, if it holds the address.
    pub fn holding(&self, address: IpAddr) -> Option<Tag> {
        let seat = self.seats.get(&address).filter(|seat| matches!(seat.state, State::Holding { .. }))?;
        Some(self.tag(if self.alone_until.is_some() { Fitness::Alone } else { seat.candidacy.fitness }))
    }

    pub fn set(&mut self, address: IpAddr, link: &Link, candidacy: &Candidacy, is_held: bool, now: Duration) {
        let has_new_mac = std::mem::replace(&mut self.link, link.clone()).mac != link.mac;
        if has_new_mac {
            for held in self.held() {
                self.enter(held, State::Holding { announcements: 0 }, Some(now));
            }
        }
        let state =
            if is_held { State::Holding { announcements: ANNOUNCE_GAPS.len() } } else { State::VACANT };
        let seat =
            self.seats.entry(address).or_insert(Seat { candidacy: candidacy.clone(), state, due: None });
        seat.candidacy.clone_from(candidacy);
        self.changed.insert(address);
        match seat.state {
            State::Holding { .. } => {}
            _ if !candidacy.may_claim => self.remove(address),
            State::Following { node: Some(holder), .. } if !candidacy.admits(holder) => {
                self.vacate(address, None, now)
            }
            State::Vacant { .. } if seat.due.is_none() => self.vacate(address, None, now),
            _ => {}
        }
    }

    pub fn remove(&mut self, address: IpAddr) {
        self.enter(address, State::VACANT, None);
        self.seats.remove(&address);
        self.strangers.remove(&address);
    }

    pub fn receive(&mut self, Heard { address, mac, tag }: Heard, now: Duration) {
        (self.unanswered_witness_probes, self.ask_witnesses_at) = (0, now + QUIET);
        if self.alone_until == Some(Duration::MAX) {
            (self.alone_until, self.grace_until, self.urgent) =
                (Some(now + RECOVERY), now + GRACE, self.held());
        }
        let Some(Seat { candidacy, state, due }) = self.seats.get(&address) else { return };
        let is_admitted = tag.is_none_or(|tag| candidacy.admits(tag.node));
        let yields = match (*state, tag) {
            (State::Holding { .. }, Some(tag)) => {
                (is_admitted, Some(tag)) > (candidacy.admits(self.me), self.holding(address))
            }
            (State::Holding { .. }, None) => false,
            (State::Vacant { lost, .. }, None) if lost == Some(mac) => return,
            // That is its answer to a client, or a stranger that its own check will find.
            (State::Following { node: Some(_), .. }, None) => return,
            _ if !is_admitted => return,
            // It is handing the address over.
            (_, Some(tag)) if tag.fitness < self.probing_fitness(address, now) => return,
            _ => true,
        };
        let (may_claim, is_announcing) = (candidacy.may_claim, due.is_some());
        let is_news = self.note_stranger(address, mac, tag, now);
        if yields && !may_claim {
            self.remove(address);
        } else if yields {
            self.follow(address, mac, tag.map(|tag| tag.node), now);
        } else if !is_announcing && (tag.is_some() || is_news) {
            // The rival may have drawn neighbours to itself.
            self.enter(address, State::Holding { announcements: 0 }, Some(now));
            self.urgent.extend(tag.is_none().then_some(address));
        }
    }

    pub fn advance(&mut self, now: Duration) -> Vec<Frame> {
        let mut frames = Vec::new();
        self.probe_holders(now, &mut frames);
        self.check_link(now, &mut frames);
        while frames.len() < FRAMES_AT_ONCE {
            if let Some(address) = self.urgent.pop() {
                frames.extend(self.holding(address).map(|tag| self.frame(address, Message::Check, tag)));
            } else if let Some(&(_, address)) = self.timers.first().filter(|(due, _)| *due <= now) {
                frames.extend(self.step(address, now));
            } else {
                break;
            }
        }
        if self.check_at <= now {
            frames.extend(self.next_check());
            self.check_at = now + (CHECK_PERIOD / self.seats.len().max(1) as u32).max(NEAR_INTERVAL);
            self.strangers.retain(|_, stranger| now < stranger.last_heard + 3 * CHECK_PERIOD);
        }
        frames
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let urgent = (!self.urgent.is_empty() || !self.changed.is_empty()).then_some(Duration::ZERO);
        let own =
            [urgent, self.timers.first().map(|(due, _)| *due), self.alone_until, Some(self.ask_witnesses_at)];
        let of_watches = self.watches.values().map(|watch| watch.due);
        own.into_iter().flatten().chain(of_watches).chain([self.check_at]).min()
    }

    /// Only the holder, or the node that would be, tells of each.
    pub fn conflicts(&self, now: Duration) -> impl Iterator<Item = (IpAddr, Mac)> {
        let is_ours_to_tell = |address: &IpAddr| {
            self.holding(*address).is_some()
                || self.seats.get(address).is_some_and(|seat| seat.candidacy.rank == 0)
        };
        let certain =
            self.strangers.iter().filter(move |(_, stranger)| now >= stranger.first_heard + STRANGER_AFTER);
        certain
            .filter(move |(address, _)| is_ours_to_tell(address))
            .map(|(address, stranger)| (*address, stranger.mac))
    }

    /// Returns whether this is a stranger that has not been heard lately.
    fn note_stranger(&mut self, address: IpAddr, mac: Mac, tag: Option<Tag>, now: Duration) -> bool {
        let known = self.strangers.get(&address).filter(|stranger| stranger.mac == mac);
        let is_news = known.is_none_or(|stranger| now >= stranger.last_heard + CHECK_PERIOD / 2);
        let first_heard = known.map(|stranger| stranger.first_heard);
        if tag.is_none() {
            self.strangers
                .insert(address, Stranger { mac, first_heard: first_heard.unwrap_or(now), last_heard: now });
        } else if first_heard.is_some() {
            self.strangers.remove(&address);
        }
        is_news
    }

    fn held(&self) -> Vec<IpAddr> {
        self.addresses().filter(|address| self.holding(*address).is_some()).collect()
    }

    fn tag(&self, fitness: Fitness) -> Tag {
        Tag { fitness, node: self.me }
    }

    fn frame(&self, address: IpAddr, message: Message, tag: Tag) -> Frame {
        let Link { index, mac, source, .. } = self.link;
        Frame { index, mac, source, address, message, tag }
    }

    fn probing_fitness(&self, address: IpAddr, now: Duration) -> Fitness {
        let is_settled = self.alone_until.is_none() && now >= self.grace_until;
        let fitness = self.seats.get(&address).filter(|_| is_settled).map(|seat| seat.candidacy.fitness);
        fitness.unwrap_or(Fitness::Alone)
    }

    fn probe(&self, address: IpAddr, to: Option<Mac>, now: Duration) -> Frame {
        self.frame(address, Message::Probe(to), self.tag(self.probing_fitness(address, now)))
    }

    /// Every change of state passes here, which keeps the indexes right.
    fn enter(&mut self, address: IpAddr, state: State, due: Option<Duration>) {
        let Some(seat) = self.seats.get_mut(&address) else { return };
        if let Some(old) = std::mem::replace(&mut seat.due, due) {
            self.timers.remove(&(old, address));
        }
        self.timers.extend(due.map(|due| (due, address)));
        let old = std::mem::replace(&mut seat.state, state);
        if let Some(mac) = old.followed().filter(|mac| state.followed() != Some(*mac))
            && let Some(watch) = self.watches.get_mut(&mac)
        {
            watch.addresses.remove(&address);
        }
        self.changed.insert(address);
    }

    fn follow(&mut self, address: IpAddr, mac: Mac, node: Option<NodeId>, now: Duration) {
        self.enter(address, State::Following { mac, node }, None);
        let new =
            Watch { addresses: BTreeSet::new(), asked: address, unanswered: 0, due: now + NEAR_INTERVAL };
        let watch = self.watches.entry(mac).or_insert(new);
        if watch.addresses.insert(address) {
            watch.due = watch.due.min(now + NEAR_INTERVAL);
            // Heard without a tag, it is asked next.
            if node.is_none() && watch.unanswered == 0 {
                (watch.asked, watch.unanswered, watch.due) = (address, 1, now);
            }
        } else if watch.asked == address && watch.unanswered > 0 {
            let is_near =
                |address| self.seats.get(address).is_some_and(|seat| seat.candidacy.rank < Candidacy::FAR);
            let interval = if watch.addresses.iter().any(is_near) { NEAR_INTERVAL } else { FAR_INTERVAL };
            (watch.unanswered, watch.due) = (0, now + interval);
        }
    }

    fn vacate(&mut self, address: IpAddr, lost: Option<Mac>, now: Duration) {
        let Some(Seat { candidacy, .. }) = self.seats.get(&address) else { return };
        let steps = match candidacy.rank {
            rank if rank < Candidacy::FAR && candidacy.fitness > Fitness::Unfit => rank as u32,
            // Those that do not know their order must not all ask at once.
            _ => {
                2 * Candidacy::FAR as u32
                    + (hash::score(&address.to_string(), &format!("{:?}", self.me)) >> 60) as u32
            }
        };
        self.enter(address, State::Vacant { probes: 0, lost }, Some(now + RANK_STEP * steps));
    }

    fn step(&mut self, address: IpAddr, now: Duration) -> Option<Frame> {
        let announcements = match self.seats.get(&address)?.state {
            State::Vacant { probes, lost } if probes < VACANCY_PROBES => {
                self.enter(address, State::Vacant { probes: probes + 1, lost }, Some(now + VACANCY_STEP));
                return Some(self.probe(address, None, now));
            }
            State::Holding { announcements } => announcements,
            _ => {
                self.strangers.remove(&address);
                0
            }
        };
        let next = ANNOUNCE_GAPS.get(announcements).map(|gap| now + *gap);
        self.enter(address, State::Holding { announcements: announcements + 1 }, next);
        Some(self.frame(address, Message::Announce, self.holding(address)?))
    }

    fn probe_holders(&mut self, now: Duration, frames: &mut Vec<Frame>) {
        self.watches.retain(|_, watch| !watch.addresses.is_empty());
        let (mut asked, mut lost) = (Vec::new(), Vec::new());
        for (mac, watch) in self.watches.iter_mut().filter(|(_, watch)| watch.due <= now) {
            if watch.unanswered == 0 || !watch.addresses.contains(&watch.asked) {
                let later = watch.addresses.range((Excluded(watch.asked), Unbounded));
                watch.asked = later.chain(&watch.addresses).next().copied().unwrap_or(watch.asked);
            }
            if watch.unanswered >= MISSES {
                lost.extend(watch.addresses.iter().map(|address| (*address, *mac)));
                watch.unanswered = 0;
            } else {
                asked.push((watch.asked, *mac));
                watch.unanswered += 1;
            }
            watch.due = now + RETRY;
        }
        frames.extend(asked.into_iter().map(|(address, mac)| self.probe(address, Some(mac), now)));
        lost.into_iter().for_each(|(address, mac)| self.vacate(address, Some(mac), now));
    }

    /// Notices when this node may be cut off from the link.
    fn check_link(&mut self, now: Duration, frames: &mut Vec<Frame>) {
        if self.alone_until.take_if(|until| *until <= now).is_some() {
            self.changed.extend(self.held());
        }
        if now < self.ask_witnesses_at {
            return;
        }
        let is_contested =
            self.seats.values().any(|seat| seat.candidacy.has_rivals && seat.state.followed().is_none());
        self.unanswered_witness_probes =
            if is_contested { self.unanswered_witness_probes.saturating_add(1) } else { 0 };
        let is_alone = self.unanswered_witness_probes >= ALONE_AFTER_PROBES;
        if is_alone && self.alone_until.replace(Duration::MAX).is_none() {
            self.changed.extend(self.held());
        }
        self.ask_witnesses_at = now + if is_alone || !is_contested { ALONE_INTERVAL } else { RETRY };
        if is_contested {
            frames.extend(self.link.witnesses.iter().map(|witness| self.probe(*witness, None, now)));
            frames.extend(self.next_check());
        }
    }

    fn next_check(&mut self) -> Option<Frame> {
        let later = self.seats.range((self.checked.map_or(Unbounded, Excluded), Unbounded));
        let mut addresses = later.chain(&self.seats).map(|(address, _)| *address);
        let (address, tag) = addresses.find_map(|address| Some((address, self.holding(address)?)))?;
        self.checked = Some(address);
        Some(self.frame(address, Message::Check, tag))
    }
}

impl State {
    const VACANT: Self = Self::Vacant { probes: 0, lost: None };

    fn followed(self) -> Option<Mac> {
        if let Self::Following { mac, .. } = self { Some(mac) } else { None }
    }
}
