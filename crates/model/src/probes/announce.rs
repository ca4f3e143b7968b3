//! Which LoadBalancer addresses this node answers ARP and NDP for.
//!
//! For each address the nodes of a link stand in an order that all of them compute alike. A node answers if
//! all before it are dead. It probes only its nearest living predecessor, so nothing is stored in the API, and
//! no node is probed by all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::{FAST, Probe, Probes, rendezvous_score};
use crate::network::{Facts, Peer};
use crate::services::Eligible;

/// If this many in a row are dead, a second node answering does less harm than none.
const PREDECESSORS: usize = 8;

#[derive(Default)]
pub struct Announcer {
    /// The probes of the nodes before us, nearest first.
    predecessors: BTreeMap<IpAddr, Vec<Probe>>,
    held: BTreeSet<IpAddr>,
}

impl Announcer {
    /// `held` is what an earlier run answers for. It stands until the probes say otherwise.
    pub fn resume(held: BTreeSet<IpAddr>) -> Self {
        Self { held, ..Self::default() }
    }

    pub fn held(&self) -> &BTreeSet<IpAddr> {
        &self.held
    }

    pub fn set_addresses(&mut self, facts: &Facts, peers: &[Peer], addresses: &BTreeMap<IpAddr, Eligible>) {
        // A node on another link would never hear the question. Each link has an order of its own.
        let is_on_link =
            |peer: &&Peer| facts.host.route_to(peer.underlay).is_some_and(|(_, via)| via.gateway.is_none());
        let neighbours: Vec<_> = peers.iter().filter(|_| !addresses.is_empty()).filter(is_on_link).collect();
        self.predecessors.clear();
        for (address, eligible) in addresses {
            let may_answer = |node: &str| eligible.as_ref().is_none_or(|nodes| nodes.contains(node));
            if !may_answer(&facts.me.name) {
                continue;
            }
            let subject = address.to_string();
            let own_score = rendezvous_score(&subject, &facts.me.name);
            let rivals = neighbours.iter().filter(|peer| may_answer(&peer.name.name));
            let scored = rivals.map(|peer| (rendezvous_score(&subject, &peer.name.name), peer));
            let ahead: BTreeMap<_, _> = scored.filter(|(score, _)| *score > own_score).collect();
            // The gateway IP exists only once a node's datapath does, so a node that is still booting is dead.
            let probes = ahead.values().filter_map(|peer| Probe::along_pod_path(facts, peer).next());
            self.predecessors.insert(*address, probes.take(PREDECESSORS).collect());
        }
    }

    /// Returns whether [`Self::held`] has changed.
    pub fn advance(&mut self, probes: &mut Probes, now: Duration) -> bool {
        let mut is_ours = |address: &IpAddr, ahead: &[Probe]| {
            let mut all_dead = true;
            // The first miss starts the probes further ahead, so that several deaths take no longer than one.
            for standing in ahead.iter().map(|probe| probes.watch(*probe, FAST, now)) {
                if standing.ever_answered && standing.misses == 0 {
                    return false;
                }
                all_dead &= standing.has_failed();
            }
            all_dead || self.held.contains(address)
        };
        let held = self
            .predecessors
            .iter()
            .filter(|(address, ahead)| is_ours(address, ahead))
            .map(|(address, _)| *address)
            .collect();
        std::mem::replace(&mut self.held, held) != self.held
    }
}
