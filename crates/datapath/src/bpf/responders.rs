//! Tells the programs what to answer by themselves: ARP and NDP, BFD, health checks and peers' probes.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use bootlace_model::announce::{Announcement, Fitness, NodeId, Tag};
use bootlace_model::bgp::Peer;
use zerocopy::FromBytes;

use super::maps::Maps;
use super::sys::RawMap;
use super::table::WriteError;
use crate::layout::*;
use crate::uptime;

/// A device and an address.
type Place = (u32, IpAddr);

fn key_of((ifindex, address): Place) -> announcement_key {
    announcement_key { address: address.into(), ifindex }
}

fn encode(Announcement { mac: bytes, tag: Tag { fitness, node } }: Announcement) -> announcement {
    announcement { mac: mac { bytes }, tag: tag { fitness: fitness as u8, node: node.0 } }
}

impl Maps {
    pub fn set_announcement(&self, place: Place, wanted: Option<Announcement>) -> Result<(), WriteError> {
        self.announcements.put(&key_of(place), wanted.map(encode))
    }

    pub fn set_announcements(&self, all: &BTreeMap<Place, Announcement>) -> Result<(), WriteError> {
        self.announcements
            .replace_all(all.iter().map(|(place, wanted)| (key_of(*place), encode(*wanted))).collect())
    }

    pub fn has_announcement(&self, place: Place, wanted: Announcement) -> bool {
        self.announcements.get(&key_of(place)) == Some(encode(wanted))
    }

    pub fn read_announcements(&self) -> BTreeMap<Place, Announcement> {
        let mut all = BTreeMap::new();
        // After a failed read the election decides afresh.
        let _ = self.announcements.scan(|key, announcement { mac, tag }| {
            let tag = Tag {
                fitness: Fitness::from_number(tag.fitness).unwrap_or(Fitness::Fit),
                node: NodeId(tag.node),
            };
            all.insert((key.ifindex, key.address.into()), Announcement { mac: mac.bytes, tag });
        });
        all
    }

    /// Fills a new map from the one that the running programs read, whose values may end after the MAC address.
    pub fn inherit_announcements(&self) -> anyhow::Result<()> {
        for path in self.predecessors(self.announcements.name)? {
            RawMap::open(&path)?.scan(|key, value| {
                let (Ok(key), Ok((mac, rest))) =
                    (announcement_key::read_from_bytes(key), mac::read_from_prefix(value))
                else {
                    return;
                };
                let tag =
                    tag::read_from_bytes(rest).unwrap_or(tag { fitness: Fitness::Fit as u8, node: [0; 3] });
                // What no longer fits is reported at the next election.
                let _ = self.announcements.set(&key, &announcement { mac, tag });
            })?;
        }
        Ok(())
    }

    /// A session that exists stays as it is.
    pub fn set_bfd_peers(&self, peers: &[Peer], local_asn: u32) -> Result<(), WriteError> {
        let entry = |peer: &Peer| {
            let held = self.bfd_sessions.get(&peer.address.into());
            let new = || bfd_session { discriminator: fastrand::u32(1..), ..Default::default() };
            let is_multihop = (peer.ebgp_multihop.is_some() || peer.asn == local_asn).into();
            (peer.address.into(), bfd_session { is_multihop, ..held.unwrap_or_else(new) })
        };
        self.bfd_sessions.replace_all(peers.iter().filter(|peer| peer.bfd).map(entry).collect())
    }

    /// `None` if BFD with that router is not answered.
    pub fn bfd_is_up(&self, peer: IpAddr) -> Option<bool> {
        let until = self.bfd_sessions.get(&peer.into())?.up_until;
        Some(until != 0 && until.wrapping_sub(uptime().as_millis() as u32).cast_signed() > 0)
    }

    /// By port.
    pub fn set_health_responses(
        &self,
        all: impl Iterator<Item = (u16, HealthResponse)>,
    ) -> Result<(), WriteError> {
        self.health_checks
            .replace_all(all.map(|(port, response)| (port.to_be(), response)).collect::<HashMap<_, _>>())
    }

    pub fn has_health_response(&self, port: u16, response: &HealthResponse) -> bool {
        self.health_checks.get(&port.to_be()).as_ref() == Some(response)
    }

    /// Until then, peers are told that this node reaches the API server.
    pub fn set_in_sync_until(&self, time: Duration) {
        // An array's entry can always be written.
        let _ = self.in_sync_until.set(&0, &(time.as_secs() as u32));
    }
}
