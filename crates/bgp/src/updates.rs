//! Builds UPDATE messages.

use std::net::IpAddr;

use bootlace_model::bgp::Community;
use bootlace_model::net::Family;
use ipnet::IpNet;
use rustbgpd_wire::{
    Afi, AsPath, AsPathSegment, EncodeError, Ipv4NlriEntry, Ipv4Prefix, Ipv4UnicastMode, Ipv6Prefix,
    LargeCommunity, MpReachNlri, MpUnreachNlri, NlriEntry, Origin, PathAttribute, Prefix, Safi,
    UpdateMessage,
};

use crate::Config;

/// So many IPv6 routes leave half of a message for the attributes.
pub const ROUTES_PER_MESSAGE: usize = 120;
const LOCAL_PREFERENCE: u32 = 100;

pub fn afi(family: Family) -> Afi {
    if family == Family::V4 { Afi::Ipv4 } else { Afi::Ipv6 }
}

/// What all routes of one message have in common.
pub struct Path<'a> {
    pub config: &'a Config,
    pub next_hop: IpAddr,
    pub med: u32,
    pub communities: &'a [Community],
    pub has_four_byte_asns: bool,
}

impl Path<'_> {
    /// The routes must be of the next hop's family.
    pub fn announce(&self, routes: &[IpNet]) -> Result<UpdateMessage, EncodeError> {
        let is_internal = self.config.is_internal();
        let segments = (!is_internal).then(|| AsPathSegment::AsSequence(vec![self.config.local_asn]));
        let (mut standard, mut large) = (Vec::new(), Vec::new());
        for community in self.communities {
            match *community {
                Community::Standard([asn, value]) => standard.push(u32::from(asn) << 16 | u32::from(value)),
                Community::Large([global_admin, local_data1, local_data2]) => {
                    large.push(LargeCommunity { global_admin, local_data1, local_data2 });
                }
            }
        }
        let (next_hop, reach) = match self.next_hop {
            IpAddr::V4(address) => (Some(PathAttribute::NextHop(address)), None),
            IpAddr::V6(_) => (None, Some(PathAttribute::MpReachNlri(Box::new(self.reach(routes))))),
        };
        // In the order of their type codes.
        let attributes = [
            Some(PathAttribute::Origin(Origin::Igp)),
            Some(PathAttribute::AsPath(AsPath { segments: segments.into_iter().collect() })),
            next_hop,
            (self.med > 0).then_some(PathAttribute::Med(self.med)),
            is_internal.then_some(PathAttribute::LocalPref(LOCAL_PREFERENCE)),
            (!standard.is_empty()).then_some(PathAttribute::Communities(standard)),
            reach,
            (!large.is_empty()).then_some(PathAttribute::LargeCommunities(large)),
        ];
        let attributes: Vec<_> = attributes.into_iter().flatten().collect();
        UpdateMessage::try_build(
            &ipv4(routes),
            &[],
            &attributes,
            self.has_four_byte_asns,
            false,
            Ipv4UnicastMode::Body,
        )
    }

    fn reach(&self, routes: &[IpNet]) -> MpReachNlri {
        MpReachNlri {
            afi: Afi::Ipv6,
            safi: Safi::Unicast,
            next_hop: self.next_hop,
            link_local_next_hop: None,
            announced: ipv6(routes),
            flowspec_announced: Vec::new(),
            evpn_announced: Vec::new(),
            bgpls_announced: Vec::new(),
            vpn_announced: Vec::new(),
            labeled_announced: Vec::new(),
            rtc_announced: Vec::new(),
        }
    }
}

/// With no routes, it is the family's End-of-RIB marker.
pub fn withdraw(family: Family, routes: &[IpNet]) -> Result<UpdateMessage, EncodeError> {
    let unreach = (family == Family::V6).then(|| {
        PathAttribute::MpUnreachNlri(Box::new(MpUnreachNlri {
            afi: Afi::Ipv6,
            safi: Safi::Unicast,
            withdrawn: ipv6(routes),
            flowspec_withdrawn: Vec::new(),
            evpn_withdrawn: Vec::new(),
            bgpls_withdrawn: Vec::new(),
            vpn_withdrawn: Vec::new(),
            labeled_withdrawn: Vec::new(),
            rtc_withdrawn: Vec::new(),
        }))
    });
    UpdateMessage::try_build(&[], &ipv4(routes), unreach.as_slice(), true, false, Ipv4UnicastMode::Body)
}

fn ipv4(routes: &[IpNet]) -> Vec<Ipv4NlriEntry> {
    let entry = |route: &IpNet| match route {
        IpNet::V4(net) => {
            Some(Ipv4NlriEntry { path_id: 0, prefix: Ipv4Prefix::new(net.addr(), net.prefix_len()) })
        }
        IpNet::V6(_) => None,
    };
    routes.iter().filter_map(entry).collect()
}

fn ipv6(routes: &[IpNet]) -> Vec<NlriEntry> {
    let entry = |route: &IpNet| match route {
        IpNet::V6(net) => {
            Some(NlriEntry { path_id: 0, prefix: Prefix::V6(Ipv6Prefix::new(net.addr(), net.prefix_len())) })
        }
        IpNet::V4(_) => None,
    };
    routes.iter().filter_map(entry).collect()
}
