//! Elects the node that answers ARP or NDP for each address, by asking the link itself. No sockets and no clock.
//!
//! Candidates probe an address as any neighbour would. Its holder's BPF program answers, so that agent may be away.
//! When nobody answers, the best ranked candidate claims it. Nothing is stored in the API, and a node that comes
//! back finds the addresses taken.
//!
//! A probe carries its sender's fitness, and a less fit holder ignores it while it goes on answering clients.
//! That is how an address is handed over, with no gap.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::candidacy::{Candidacy, NodeId, Tag};
use super::link::LinkElection;
pub use super::link::{Frame, Heard, Message};
use crate::host::Mac;
use crate::net::Family;
use crate::reason::Reason;
use crate::report::Problem;
use crate::versioned::Table;

const MAX_CONFLICTS: usize = 10;

/// What the BPF program answers with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Announcement {
    pub mac: Mac,
    pub tag: Tag,
}

pub struct Election {
    me: NodeId,
    /// By device and family.
    links: BTreeMap<(u32, Family), LinkElection>,
    /// By device and address.
    pub held: Table<(u32, IpAddr), Announcement>,
}

impl Election {
    /// `held` is what an earlier run answers for. It stays until [`Self::set`] says otherwise.
    pub fn resume(me: NodeId, held: BTreeMap<(u32, IpAddr), Announcement>) -> Self {
        let mut election = Self { me, links: BTreeMap::new(), held: Table::default() };
        election.held.replace(held);
        election
    }

    /// With `is_all`, addresses that are not among `candidacies` are given up.
    pub fn set(&mut self, mut candidacies: BTreeMap<IpAddr, Option<Candidacy>>, is_all: bool, now: Duration) {
        if is_all {
            let known = self.links.values().flat_map(LinkElection::addresses);
            known.for_each(|address| _ = candidacies.entry(address).or_default());
        }
        for (address, candidacy) in candidacies {
            let links = candidacy.as_ref().map_or(&[][..], |candidacy| &candidacy.links);
            for ((index, _), election) in &mut self.links {
                if links.iter().all(|link| link.index != *index) {
                    election.remove(address);
                }
            }
            for (link, candidacy) in links.iter().zip(std::iter::repeat(&candidacy).flatten()) {
                let new = || LinkElection::new(self.me, link.clone(), now);
                let election = self.links.entry((link.index, Family::of(address))).or_insert_with(new);
                election.set(address, link, candidacy, self.held.contains_key(&(link.index, address)), now);
            }
        }
        self.publish();
        self.links.retain(|_, election| election.addresses().next().is_some());
        if is_all {
            let links = &self.links;
            self.held.retain(|&(index, address), _| {
                links.get(&(index, Family::of(address))).is_some_and(|it| it.holding(address).is_some())
            });
        }
    }

    pub fn receive(&mut self, index: u32, heard: Heard, now: Duration) {
        // Two cards of this node may be on one link.
        let is_own = self.links.values().any(|election| election.link.mac == heard.mac);
        if let Some(election) = self.links.get_mut(&(index, Family::of(heard.address))).filter(|_| !is_own) {
            election.receive(heard, now);
        }
    }

    /// Call it after all that has been received. The frames must be sent after [`Self::held`] is in force.
    pub fn advance(&mut self, now: Duration) -> Vec<Frame> {
        let frames = self.links.values_mut().flat_map(|election| election.advance(now)).collect();
        self.publish();
        frames
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.links.values().filter_map(LinkElection::next_deadline).min()
    }

    pub fn families(&self) -> impl Iterator<Item = Family> {
        self.links.keys().map(|(_, family)| *family)
    }

    pub fn problems(&self, now: Duration) -> Vec<Problem> {
        let conflicts = self.links.values().flat_map(|election| election.conflicts(now));
        let explain = |(address, mac): (IpAddr, Mac)| {
            let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
            Problem::new(
                Reason::AddressClaimedElsewhere,
                format!(
                    "the host with MAC address {mac} claims the LoadBalancer address {address}, so clients may reach it instead"
                ),
                "take the address from that host, or out of loadBalancer.pools; if it is a node, stop MetalLB or \
                 kube-vip there, or let the agents' upgrade finish",
            )
        };
        conflicts.take(MAX_CONFLICTS).map(explain).collect()
    }

    fn publish(&mut self) {
        for ((index, _), election) in &mut self.links {
            for address in election.take_changes() {
                let announcement =
                    election.holding(address).map(|tag| Announcement { mac: election.link.mac, tag });
                self.held.set((*index, address), announcement);
            }
        }
    }
}
