//! Follows the network's plan, and says which probes are due.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::paths::Paths;
use super::probe::{Outcome, Purpose, Request};
use super::reach::Reachability;
use super::series::NEVER;
use super::staleness::Staleness;
use crate::firewall::Firewall;
use crate::network::{Facts, Path, Plan};
use crate::objects::Name;
use crate::report::{PeerReport, Problem};
use crate::settings::Settings;
use crate::versioned::{Seen, Table};

/// Deadlines are rounded up to this, so that one wake-up serves many peers.
const ROUND_MILLIS: u64 = 100;

#[derive(Default)]
pub struct Monitor {
    paths: Paths,
    reach: Reachability,
    staleness: Staleness,
    /// Zero after any change.
    due: Duration,
    seen_peers: Seen,
    /// This node's own addresses and MTU, which every probe depends on.
    seen_own: Option<(Vec<IpAddr>, Vec<IpNet>, u32)>,
}

impl Monitor {
    pub fn follow(&mut self, facts: &Facts, plan: &Plan, now: Duration) {
        let own = Some((facts.local.underlay.clone(), facts.local.pod_cidrs.clone(), *plan.pod_mtu));
        let is_all = std::mem::replace(&mut self.seen_own, own) != self.seen_own;
        let known = || self.reach.peers().chain(plan.peers.keys()).cloned();
        let names = plan.peers.changes(&mut self.seen_peers).or_all_if(is_all).keys(known);
        for name in &names {
            let peer = plan.peers.get(name);
            self.paths.set_peer(facts, *plan.pod_mtu, name, peer, now);
            self.reach.set_peer(facts.me, name, peer.is_some());
        }
        if !names.is_empty() {
            self.reach.resample(facts.local, plan);
            self.due = Duration::ZERO;
        }
    }

    /// Says whether it is worth asking peers if they reach the API server.
    pub fn suspect_staleness(&mut self, is_suspected: bool) {
        if std::mem::replace(&mut self.staleness.is_suspected, is_suspected) != is_suspected {
            self.due = Duration::ZERO;
        }
    }

    pub fn record(&mut self, Request { peer, purpose, probe }: &Request, outcome: Outcome) {
        match purpose {
            Purpose::PathSelection => self.paths.record(peer, probe, outcome),
            Purpose::Reachability => self.reach.record(peer, probe, outcome),
            Purpose::Staleness => self.staleness.record(peer, probe, outcome),
        }
        self.due = Duration::ZERO;
    }

    /// The underlay addresses of the peers that native traffic went to lately. They are probed more often.
    pub fn set_busy(&mut self, busy: HashSet<IpAddr>) {
        self.paths.set_busy(busy);
        self.due = Duration::ZERO;
    }

    /// Draws conclusions from the outcomes so far, and returns the probes to send now.
    pub fn advance(&mut self, now: Duration) -> Vec<Request> {
        let mut requests = Vec::new();
        if self.is_due(now) {
            let mut send =
                |purpose, peer: &Name, probe| requests.push(Request { peer: peer.clone(), purpose, probe });
            self.due = (self
                .staleness
                .advance(&self.reach, now, |peer, probe| send(Purpose::Staleness, peer, probe)))
            .min(self.reach.advance(now, |peer, probe| send(Purpose::Reachability, peer, probe)))
            .min(self.paths.advance(now, |peer, probe| send(Purpose::PathSelection, peer, probe)));
        }
        requests
    }

    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.due
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let millis = || (self.due.as_nanos().div_ceil(1_000_000) as u64).next_multiple_of(ROUND_MILLIS);
        (self.due != NEVER).then(|| Duration::from_millis(millis()))
    }

    /// The peers that are off the tunnel.
    pub fn proven(&self) -> &Table<Name, Path> {
        &self.paths.proven
    }

    /// Whether this node is cut off from the API server while a peer is not.
    pub fn is_stale(&self) -> bool {
        self.staleness.is_stale()
    }

    pub fn is_isolated(&self) -> bool {
        self.reach.is_isolated()
    }

    pub fn reports(&self, plan: &Plan, settings: &Settings, firewalls: &[Firewall]) -> Vec<PeerReport> {
        let sample =
            self.reach.sample.iter().filter_map(|(name, it)| Some((name, plan.peers.get(name)?, it)));
        let reports = sample.map(|(name, peer, watched)| PeerReport {
            node: name.to_string(),
            underlay: peer.underlay,
            path: peer.path.to_string(),
            why: self.paths.why(name, peer).into(),
            reach: watched.reach(),
            problem: watched.problem(name, peer, settings, firewalls),
        });
        reports.collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Problem> {
        self.paths.warnings()
    }
}
