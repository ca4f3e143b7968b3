//! `routingMode: auto`: a peer is reached through the tunnel until a native path to it is proven.
//!
//! This decides only where our own new packets go. The datapath keeps both directions of a connection together.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use super::{FAST, Probe, Probes, SLOW, Transport, Way};
use crate::network::{Facts, Path, Peer, Plan, Route, Tunnels};
use crate::objects::Name;
use crate::reason::Reason;
use crate::report::Problem;

const HITS_TO_PROMOTE: u32 = 3;
/// After a fall-back. It doubles with each further one, so a path that flaps is soon left alone.
const HOLD_DOWN: Duration = Duration::from_secs(10);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(320);
/// Stretches the slow interval in a large cluster, which keeps it to 25 peers a second.
const SLOW_PER_PEER: Duration = Duration::from_millis(40);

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
    probes: Vec<Probe>,
    through_tunnel: Option<Probe>,
    state: State,
    /// Known only while the peer is native.
    tunnel_is_down: bool,
    held_until: Duration,
    next_hold_down: Duration,
}

#[derive(Default)]
pub struct Paths(BTreeMap<Name, Track>);

impl Paths {
    /// `plan` has every peer on the tunnel still. A peer that an earlier run routed natively stays so.
    pub fn set_peers(&mut self, facts: &Facts, plan: &Plan, tunnels: Tunnels) {
        let is_native = |route: &&Route| {
            route.via.is_some_and(|via| ![tunnels.vxlan, tunnels.wireguard].contains(&Some(via.device)))
        };
        let routed: HashSet<_> =
            facts.host.own_routes.iter().filter(is_native).map(|route| route.destination).collect();
        let mut known = std::mem::take(&mut self.0);
        for peer in plan.peers.iter().filter(|peer| facts.settings.paths_vary() && peer.path == Path::Tunnel)
        {
            let natively = |probe: Probe| {
                let (address, _) = facts.native_way(&peer.name, probe.destination)?;
                // Some firewalls drop a SYN that has data.
                let size = if probe.transport == Transport::Tcp { 0 } else { plan.pod_mtu };
                Some(Probe { way: Way::Native(address), size, ..probe })
            };
            let echoes = || Probe::along_pod_path(facts, peer);
            let probes: Option<Vec<_>> = echoes().flat_map(Probe::by_each_transport).map(natively).collect();
            let mut track = known.remove(&peer.name).unwrap_or_else(|| Track {
                underlay: peer.underlay,
                probes: Vec::new(),
                through_tunnel: None,
                tunnel_is_down: false,
                state: if peer.pod_cidrs.iter().all(|block| routed.contains(block)) {
                    State::Native
                } else {
                    State::Untried
                },
                held_until: Duration::ZERO,
                next_hold_down: HOLD_DOWN,
            });
            (track.underlay, track.probes) = (peer.underlay, probes.unwrap_or_default());
            track.through_tunnel = echoes().next().map(|echo| Probe { way: Way::Tunnel, ..echo });
            if track.probes.is_empty() {
                track.state = State::Unproven;
            }
            self.0.insert(peer.name.clone(), track);
        }
    }

    /// `busy` holds the peers that traffic went to lately. Returns whether any peer's path has changed.
    pub fn advance(&mut self, probes: &mut Probes, busy: &HashSet<IpAddr>, now: Duration) -> bool {
        let slow = SLOW.max(SLOW_PER_PEER.saturating_mul(self.0.len() as u32));
        let mut changed = false;
        for track in self.0.values_mut().filter(|track| !track.probes.is_empty()) {
            let before = track.proven();
            track.advance(probes, before.is_some() && busy.contains(&track.underlay), slow, now);
            changed |= before != track.proven();
        }
        changed
    }

    /// `None` for a peer that stays on the tunnel.
    pub fn proven(&self, peer: &Name) -> Option<Path> {
        self.0.get(peer)?.proven()
    }

    pub(super) fn why(&self, peer: &Peer) -> &'static str {
        match self.0.get(&peer.name) {
            None if peer.path == Path::WireGuard => "encryption is on",
            None if peer.path == Path::None => "it has no key of its own",
            None => "routingMode says so",
            Some(track) if track.probes.is_empty() => "no route to try natively",
            Some(track) => match track.state {
                State::Untried => "the native path is being tried",
                State::Native => "full-size native probes pass",
                State::Unproven => "native probes are lost",
                State::Lost => "the native path stopped working",
            },
        }
    }

    /// Many networks never carry pod addresses, and that is no news. One that stopped is.
    pub fn warnings(&self) -> impl Iterator<Item = Problem> {
        self.0.iter().filter_map(|(name, track)| match track.state {
            State::Lost => Some(Problem::new(
                Reason::NativePathLost,
                format!("the native path to node {name} stopped working, so its traffic goes through the tunnel"),
                "if the node is up, restore the network's route to its pod block; the path is tried again by itself",
            )),
            State::Native if track.tunnel_is_down => Some(Problem::new(
                Reason::TunnelLost,
                format!("the tunnel to node {name} does not work, so its traffic has nothing to fall back to"),
                "if the node is up, allow the UDP port tunnelPort between all nodes, in both directions",
            )),
            _ => None,
        })
    }
}

impl Track {
    fn proven(&self) -> Option<Path> {
        let path = if self.tunnel_is_down { Path::Native } else { Path::NativeOrTunnel };
        (self.state == State::Native).then_some(path)
    }

    fn advance(&mut self, probes: &mut Probes, is_busy: bool, slow: Duration, now: Duration) {
        let may_promote = self.state != State::Native && now >= self.held_until;
        let is_promising = may_promote && self.probes.iter().all(|probe| probes.standing(probe).hits > 0);
        // Each SYN or datagram is a new connection to every firewall on the way, so only echoes are sent often.
        let mut watch = |probe: &Probe| {
            let is_urgent = is_promising || (is_busy && probe.transport == Transport::Icmp);
            probes.watch(*probe, if is_urgent { FAST } else { slow }, now)
        };
        let standings: Vec<_> = self.probes.iter().map(&mut watch).collect();
        let tunnel = self.through_tunnel.as_ref().filter(|_| self.state == State::Native).map(watch);
        self.tunnel_is_down = tunnel.is_some_and(|standing| standing.has_failed());
        let failed = standings.iter().any(|standing| standing.has_failed());
        match self.state {
            // What still passes natively would be lost too.
            State::Native if self.tunnel_is_down => {}
            State::Native if failed => {
                // A path that held for long is forgiven its past.
                if now > self.held_until + LONGEST_HOLD_DOWN {
                    self.next_hold_down = HOLD_DOWN;
                }
                (self.state, self.held_until) = (State::Lost, now + self.next_hold_down);
                self.next_hold_down = LONGEST_HOLD_DOWN.min(2 * self.next_hold_down);
            }
            State::Untried if failed => self.state = State::Unproven,
            _ if may_promote && standings.iter().all(|standing| standing.hits >= HITS_TO_PROMOTE) => {
                self.state = State::Native;
            }
            _ => {}
        }
    }
}
