//! `routingMode: auto`: a peer is reached through the tunnel until a native path to it is proven.
//!
//! This decides only where our own new packets go. The datapath keeps both directions of a connection together.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use super::probe::{Outcome, Probe, ProbePath, Transport};
use super::series::{FAST, NEVER, SLOW, Series};
use crate::network::{Facts, Path, Peer, Tunnels};
use crate::objects::Name;
use crate::reason::Reason;
use crate::report::Problem;
use crate::versioned::Table;

const HITS_TO_PROMOTE: u32 = 3;
/// After a fall-back. It doubles with each further one, so a path that flaps is soon left alone.
const HOLD_DOWN: Duration = Duration::from_secs(10);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(320);
/// Stretches the slow interval in a large cluster, which keeps it to 25 peers a second.
const SLOW_PER_PEER: Duration = Duration::from_millis(40);
/// Stretches it again for peers without traffic, once for each so many peers.
const PEERS_PER_IDLE_STRETCH: usize = 1000;
/// Between the first probes of new peers, so that a start in a large cluster causes no burst.
const STAGGER: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Untried,
    Native,
    Unproven,
    Lost,
}

struct Track {
    underlay: IpAddr,
    /// Empty if some family has no native route to try.
    native: Vec<Series>,
    /// Probed only while the peer is native.
    tunnel: Option<Series>,
    state: State,
    held_until: Duration,
    next_hold_down: Duration,
    due: Duration,
}

#[derive(Default)]
pub struct Paths {
    /// The peers that are off the tunnel.
    pub proven: Table<Name, Path>,
    tracks: BTreeMap<Name, Track>,
    queue: BTreeSet<(Duration, Name)>,
    next_start: Duration,
    /// The peers that traffic went to lately.
    busy: HashSet<IpAddr>,
    warnings: BTreeMap<Name, Problem>,
}

impl Paths {
    /// A peer that an earlier run routed natively stays so.
    pub fn set_peer(&mut self, facts: &Facts, pod_mtu: u32, name: &Name, peer: Option<&Peer>, now: Duration) {
        let known = self.take(name);
        let Some(peer) = peer.filter(|peer| facts.settings.paths_vary() && !peer.path.is_encrypted()) else {
            self.proven.set(name.clone(), None);
            self.warnings.remove(name);
            return;
        };
        let mut track = known.unwrap_or_else(|| Track::new(is_routed_natively(facts, peer)));
        track.set_probes(facts, pod_mtu, peer);
        if track.native.iter().any(Series::is_unsent) {
            track.due = self.next_start.max(now);
            self.next_start = track.due + STAGGER;
        }
        self.put(name.clone(), track);
    }

    pub fn set_busy(&mut self, busy: HashSet<IpAddr>) {
        let is_newly_busy =
            |track: &Track| busy.contains(&track.underlay) && !self.busy.contains(&track.underlay);
        let woken =
            self.tracks.iter().filter(|(_, track)| is_newly_busy(track)).map(|(name, _)| name.clone());
        woken.collect::<Vec<_>>().iter().for_each(|name| self.wake(name, |_| ()));
        self.busy = busy;
    }

    pub fn record(&mut self, peer: &Name, probe: &Probe, outcome: Outcome) {
        self.wake(peer, |track| {
            track.native.iter_mut().chain(&mut track.tunnel).for_each(|series| series.record(probe, outcome));
        });
    }

    /// Returns when it is next due.
    pub fn advance(&mut self, now: Duration, mut send: impl FnMut(&Name, Probe)) -> Duration {
        let peers = self.tracks.len();
        while let Some((_, name)) = self.queue.first().filter(|(due, _)| *due <= now).cloned()
            && let Some(mut track) = self.take(&name)
        {
            track.decide(now);
            let is_busy = self.busy.contains(&track.underlay);
            track.due = track.probe(is_busy, slow_interval(peers, is_busy), now, |probe| send(&name, probe));
            self.put(name, track);
        }
        self.queue.first().map_or(NEVER, |(due, _)| *due)
    }

    pub fn why(&self, name: &Name, peer: &Peer) -> &'static str {
        match self.tracks.get(name) {
            None if peer.path == Path::WireGuard => "encryption is on",
            None if peer.path == Path::None => "it has no key of its own",
            None => "routingMode says so",
            Some(track) if track.native.is_empty() => "no route to try natively",
            Some(track) => match track.state {
                State::Untried => "the native path is being tried",
                State::Native => "full-size native probes pass",
                State::Unproven => "native probes are lost",
                State::Lost => "the native path stopped working",
            },
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Problem> {
        self.warnings.values()
    }

    fn wake(&mut self, name: &Name, change: impl FnOnce(&mut Track)) {
        if let Some(mut track) = self.take(name) {
            change(&mut track);
            self.put(name.clone(), Track { due: Duration::ZERO, ..track });
        }
    }

    fn take(&mut self, name: &Name) -> Option<Track> {
        let (name, track) = self.tracks.remove_entry(name)?;
        self.queue.remove(&(track.due, name));
        Some(track)
    }

    fn put(&mut self, name: Name, track: Track) {
        self.proven.set(name.clone(), track.proven());
        match track.warning(&name) {
            Some(warning) => self.warnings.insert(name.clone(), warning),
            None => self.warnings.remove(&name),
        };
        self.queue.insert((track.due, name.clone()));
        self.tracks.insert(name, track);
    }
}

pub(super) fn slow_interval(peers: usize, is_busy: bool) -> Duration {
    let stretch = if is_busy { 1 } else { peers.div_ceil(PEERS_PER_IDLE_STRETCH) };
    SLOW.max(SLOW_PER_PEER.saturating_mul(peers as u32)).saturating_mul(stretch as u32)
}

fn is_routed_natively(facts: &Facts, peer: &Peer) -> bool {
    let is_native = |device| {
        let Tunnels { vxlan, wireguard, .. } = Tunnels::of(facts.host);
        ![vxlan, wireguard].contains(&Some(device))
    };
    let routes = peer.pod_cidrs.iter().map(|cidr| facts.host.own_routes.get(cidr));
    routes.map(|route| route?.next_hops.first()).all(|hop| hop.is_some_and(|hop| is_native(hop.device)))
}

impl Track {
    fn new(is_native: bool) -> Self {
        Self {
            underlay: [0; 4].into(),
            native: Vec::new(),
            tunnel: None,
            state: if is_native { State::Native } else { State::Untried },
            held_until: Duration::ZERO,
            next_hold_down: HOLD_DOWN,
            due: NEVER,
        }
    }

    fn set_probes(&mut self, facts: &Facts, pod_mtu: u32, peer: &Peer) {
        let natively = |probe: Probe| {
            // Some firewalls drop a SYN that has data.
            let size = if probe.transport == Transport::Tcp { 0 } else { pod_mtu };
            Some(Probe {
                path: ProbePath::Native(peer.native_hop(probe.destination)?.address),
                size,
                ..probe
            })
        };
        let echoes = || Probe::along_pod_path(facts.local, peer);
        let native: Option<Vec<_>> = echoes().flat_map(Probe::by_each_transport).map(natively).collect();
        let tunnel = echoes().next().map(|echo| Probe { path: ProbePath::Tunnel, ..echo });
        self.underlay = peer.underlay;
        self.native = Series::carry_over(&self.native, native.unwrap_or_default());
        self.tunnel = Series::carry_over(self.tunnel.as_slice(), tunnel).pop();
        if self.native.is_empty() {
            self.state = State::Unproven;
        }
    }

    fn tunnel_is_down(&self) -> bool {
        self.tunnel.is_some_and(|series| series.has_failed())
    }

    fn proven(&self) -> Option<Path> {
        let path = if self.tunnel_is_down() { Path::Native } else { Path::NativeOrTunnel };
        (self.state == State::Native).then_some(path)
    }

    fn may_promote(&self, now: Duration) -> bool {
        self.state != State::Native && now >= self.held_until && !self.native.is_empty()
    }

    fn decide(&mut self, now: Duration) {
        let failed = self.native.iter().any(Series::has_failed);
        match self.state {
            // What still passes natively would be lost too.
            State::Native if self.tunnel_is_down() => {}
            State::Native if failed => {
                // A path that has held for long starts again from the shortest hold-down.
                if now > self.held_until + LONGEST_HOLD_DOWN {
                    self.next_hold_down = HOLD_DOWN;
                }
                (self.state, self.held_until) = (State::Lost, now + self.next_hold_down);
                self.next_hold_down = LONGEST_HOLD_DOWN.min(2 * self.next_hold_down);
            }
            State::Untried if failed => self.state = State::Unproven,
            _ if self.may_promote(now) && self.native.iter().all(|series| series.hits >= HITS_TO_PROMOTE) => {
                self.state = State::Native;
            }
            _ => {}
        }
        if self.state != State::Native {
            self.tunnel = self.tunnel.map(|series| Series::new(series.probe));
        }
    }

    /// Returns when it is next due.
    fn probe(
        &mut self,
        is_busy: bool,
        slow: Duration,
        now: Duration,
        mut send: impl FnMut(Probe),
    ) -> Duration {
        let is_native = self.state == State::Native;
        let is_promising = self.may_promote(now) && self.native.iter().all(|series| series.hits > 0);
        let all = self.native.iter_mut().chain(self.tunnel.as_mut().filter(|_| is_native));
        let deadlines = all.map(|series| {
            // Each SYN or datagram is a new connection to every firewall on the way, so only echoes are sent often.
            let is_urgent =
                is_promising || (is_native && is_busy && series.probe.transport == Transport::Icmp);
            series.advance(if is_urgent { FAST } else { slow }, now, &mut send)
        });
        deadlines.chain((now < self.held_until).then_some(self.held_until)).min().unwrap_or(NEVER)
    }

    /// Many networks never carry pod addresses, which is no fault. Only a path that stopped gets a warning.
    fn warning(&self, name: &Name) -> Option<Problem> {
        match self.state {
            State::Lost => Some(Problem::new(
                Reason::NativePathLost,
                format!(
                    "the native path to node {name} stopped working, so its traffic goes through the tunnel"
                ),
                "if the node is up, restore the network's route to its pod CIDR; the path is tried again by itself",
            )),
            State::Native if self.tunnel_is_down() => Some(Problem::new(
                Reason::TunnelLost,
                format!(
                    "the tunnel to node {name} does not work, so its traffic has nothing to fall back to"
                ),
                "if the node is up, allow the UDP port tunnelPort between all nodes, in both directions",
            )),
            _ => None,
        }
    }
}
