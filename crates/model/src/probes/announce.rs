//! Elects the node that answers ARP and NDP for each LoadBalancer address.
//!
//! For each address the nodes of a link stand in an order that all of them compute alike. A node answers if
//! all before it are dead. It probes only its nearest living predecessor, so nothing is stored in the API, and
//! no node is probed by all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::probe::{Outcome, Probe};
use super::rendezvous;
use super::series::{FAST, NEVER, Series};
use crate::network::{LocalNode, Peer};
use crate::objects::Name;
use crate::services::Eligible;
use crate::versioned::Versioned;

/// If this many in a row are dead, a second node answering does less harm than none.
const PREDECESSORS: usize = 8;

#[derive(Default)]
pub struct Announcer {
    pub held: Versioned<BTreeSet<IpAddr>>,
    /// The peers on this node's link. A node on another would never hear the ARP request.
    neighbours: BTreeMap<Name, Probe>,
    /// Of the addresses that this node may answer for.
    elections: BTreeMap<IpAddr, Election>,
    watched: BTreeMap<Name, Series>,
}

struct Election {
    /// The address, as it is hashed.
    subject: String,
    eligible: Eligible,
    own_score: u64,
    /// The nodes before us with their scores, nearest first.
    predecessors: BTreeMap<u64, Name>,
}

impl Election {
    fn consider(&mut self, peer: &Name) {
        let score = rendezvous::score(&self.subject, &peer.name);
        if score > self.own_score && is_eligible(&self.eligible, peer) {
            self.predecessors.insert(score, peer.clone());
        }
        if self.predecessors.len() > PREDECESSORS {
            self.predecessors.pop_last();
        }
    }

    fn rank(&mut self, neighbours: &BTreeMap<Name, Probe>) {
        self.predecessors.clear();
        neighbours.keys().for_each(|peer| self.consider(peer));
    }
}

fn is_eligible(eligible: &Eligible, node: &Name) -> bool {
    eligible.as_ref().is_none_or(|nodes| nodes.contains(&node.name))
}

impl Announcer {
    pub fn set_peer(&mut self, local: &LocalNode, name: &Name, peer: Option<&Peer>) {
        let on_link = peer.filter(|peer| peer.native_hop(peer.underlay).is_some_and(|hop| hop.is_direct()));
        // The gateway IP exists only once a node's datapath does, so a node that is still booting counts as dead.
        match on_link.and_then(|peer| Probe::along_pod_path(local, peer).next()) {
            Some(probe) if self.neighbours.insert(name.clone(), probe).is_none() => {
                self.elections.values_mut().for_each(|election| election.consider(name));
            }
            None if self.neighbours.remove(name).is_some() => {
                let had_it =
                    |election: &&mut Election| election.predecessors.values().any(|peer| peer == name);
                self.elections
                    .values_mut()
                    .filter(had_it)
                    .for_each(|election| election.rank(&self.neighbours));
            }
            _ => {}
        }
    }

    /// `None` if no Service has the address any more.
    pub fn set_address(&mut self, me: &Name, address: IpAddr, eligible: Option<&Eligible>) {
        self.elections.remove(&address);
        if let Some(eligible) = eligible.filter(|eligible| is_eligible(eligible, me)).cloned() {
            let subject = address.to_string();
            let own_score = rendezvous::score(&subject, &me.name);
            let mut election = Election { subject, eligible, own_score, predecessors: BTreeMap::new() };
            election.rank(&self.neighbours);
            self.elections.insert(address, election);
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.elections.keys().copied()
    }

    pub fn record(&mut self, peer: &Name, probe: &Probe, outcome: Outcome) {
        if let Some(series) = self.watched.get_mut(peer) {
            series.record(probe, outcome);
        }
    }

    /// Returns when it is next due.
    pub fn advance(&mut self, now: Duration, mut send: impl FnMut(&Name, Probe)) -> Duration {
        let (before, mut held) = (std::mem::take(&mut self.watched), BTreeSet::new());
        for (address, election) in &self.elections {
            let (mut all_dead, mut one_lives) = (true, false);
            // The first loss starts the probes further ahead, so that several deaths take no longer than one.
            for (peer, probe) in
                election.predecessors.values().filter_map(|it| self.neighbours.get_key_value(it))
            {
                let known = before.get(peer).filter(|series| series.probe == *probe);
                let series = *self
                    .watched
                    .entry(peer.clone())
                    .or_insert(known.copied().unwrap_or(Series::new(*probe)));
                all_dead &= series.has_failed();
                one_lives = series.hits > 0;
                if one_lives {
                    break;
                }
            }
            held.extend((all_dead || (!one_lives && self.held.contains(address))).then_some(*address));
        }
        self.held.set(held);
        let advance =
            |(peer, series): (&Name, &mut Series)| series.advance(FAST, now, &mut |probe| send(peer, probe));
        self.watched.iter_mut().map(advance).min().unwrap_or(NEVER)
    }
}
