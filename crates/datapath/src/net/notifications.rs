//! Hears from rtnetlink when the host's network changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bootlace_model::host::HostEvent;
use bootlace_netlink::{Lost, Subscription};
use rtnetlink::packet_core::{DecodeError, NLM_F_REPLACE, NetlinkDeserializable, NetlinkHeader};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::decode;

const GROUPS: [u32; 12] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
    libc::RTNLGRP_NEXTHOP,
];
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;

#[derive(Debug)]
pub enum Notification {
    Host(HostEvent),
    /// A rule or a next hop object changed, and with it perhaps many routes.
    Rerouted,
    /// A qdisc or a filter left this device.
    FilterRemoved(u32),
    /// Forwarding or `rp_filter` was set on this device, or with `None` on all.
    Sysctl(Option<u32>),
}

pub struct Notifications(Subscription<Decoded>);

impl Notifications {
    pub fn subscribe() -> io::Result<Self> {
        Subscription::open(NETLINK_ROUTE, &GROUPS).map(Self)
    }

    /// Visits all that have come, without waiting.
    pub fn drain(&mut self, mut visit: impl FnMut(Notification)) -> Result<(), Lost> {
        self.0.drain(|Decoded(notification), _| notification.into_iter().for_each(&mut visit))
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

struct Decoded(Option<Notification>);

impl NetlinkDeserializable for Decoded {
    type Error = DecodeError;

    /// The library lacks netconf and next hops, and cannot parse every kind of filter.
    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let index_at = |offset: usize| {
            let index = i32::from_ne_bytes(*payload.get(offset..)?.first_chunk()?);
            u32::try_from(index).ok()
        };
        Ok(Self(match header.message_type {
            RTM_NEWNEXTHOP | RTM_DELNEXTHOP | libc::RTM_NEWRULE | libc::RTM_DELRULE => {
                Some(Notification::Rerouted)
            }
            // `tcm_ifindex`.
            libc::RTM_DELQDISC | libc::RTM_DELTFILTER => index_at(4).map(Notification::FilterRemoved),
            // The first attribute is `NETCONFA_IFINDEX`, which is negative for `all` and `default`.
            libc::RTM_NEWNETCONF => Some(Notification::Sysctl(index_at(8))),
            libc::RTM_NEWLINK..=libc::RTM_DELNEIGH => {
                host_event(Message::deserialize(header, payload)?, header.flags).map(Notification::Host)
            }
            _ => None,
        }))
    }
}

fn host_event(message: Message, flags: u16) -> Option<HostEvent> {
    Some(match message {
        Message::NewLink(link) => HostEvent::Device(decode::device(&link)?),
        // In the bridge family, it only says that a port has left its bridge.
        Message::DelLink(link) if link.header.interface_family == AddressFamily::Unspec => {
            HostEvent::DeviceGone(link.header.index)
        }
        Message::NewAddress(address) => {
            decode::address(&address).map(|(index, it)| HostEvent::Address(index, it))?
        }
        Message::DelAddress(address) => {
            decode::address(&address).map(|(index, it)| HostEvent::AddressGone(index, it.net))?
        }
        Message::NewRoute(route) => {
            HostEvent::Route { route: decode::route(&route)?, replaces: flags & NLM_F_REPLACE != 0 }
        }
        Message::DelRoute(route) => HostEvent::RouteGone(decode::route(&route)?),
        Message::NewNeighbour(entry) => {
            decode::neighbour(&entry).map(|(it, mac)| HostEvent::Neighbour(it, mac))?
        }
        Message::DelNeighbour(entry) => HostEvent::Neighbour(decode::neighbour(&entry)?.0, None),
        _ => return None,
    })
}
