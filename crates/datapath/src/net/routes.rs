//! Routes in the main table.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use anyhow::Context;
use bootlace_model::net::Family;
use bootlace_model::network::{Route, Via};
use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric, RouteProtocol,
    RouteScope, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::Network;
use bootlace_netlink::tolerate;

/// Marks a route as ours. A protocol number of our own would be the usual mark, but systemd-networkd
/// deletes every foreign route whose protocol is not `kernel`.
const OWN_METRIC: u32 = 8472;

impl Network {
    /// Ours, and the others by rising metric.
    pub(super) fn read_routes(&mut self) -> io::Result<(Vec<Route>, Vec<Route>)> {
        let messages = self.0.dump(Message::GetRoute(RouteMessage::default()))?;
        let mut all: Vec<_> = messages.iter().filter_map(read_route).collect();
        all.sort_by_key(|(metric, _)| *metric);
        let with = |own: bool| {
            all.iter().filter(|(metric, _)| (*metric == OWN_METRIC) == own).map(|(_, route)| *route).collect()
        };
        Ok((with(true), with(false)))
    }

    /// Turns the routes of ours that are `held` into those `wanted`. One failure does not stop the rest.
    pub fn ensure_routes(&mut self, held: &[Route], wanted: &HashSet<Route>) -> anyhow::Result<()> {
        let destinations: HashSet<_> = wanted.iter().map(|route| route.destination).collect();
        let held: HashSet<_> = held.iter().collect();
        let mut outcome = Ok(());
        // Narrow ones first: they shield a node's address from the block that covers it.
        let mut missing: Vec<_> = wanted.iter().filter(|route| !held.contains(route)).collect();
        missing.sort_by_key(|route| std::cmp::Reverse(route.destination.prefix_len()));
        for route in missing {
            outcome = outcome.and(self.add_route(route));
        }
        for route in held.into_iter().filter(|route| !destinations.contains(&route.destination)) {
            let removed =
                tolerate(self.0.request(Message::DelRoute(message(route)), 0), &[libc::ESRCH, libc::ENODEV]);
            outcome =
                outcome.and(removed.with_context(|| format!("removing the route to {}", route.destination)));
        }
        outcome
    }

    pub(super) fn add_route(&mut self, route: &Route) -> anyhow::Result<()> {
        let added = self.0.request(Message::NewRoute(message(route)), NLM_F_CREATE | NLM_F_REPLACE);
        added.map(drop).with_context(|| format!("adding the route to {}", route.destination))
    }
}

pub(super) fn is_in_main_table(route: &RouteMessage) -> bool {
    route.header.table == RouteHeader::RT_TABLE_MAIN
}

pub(super) fn address_family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn message(route: &Route) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = address_family(route.destination.addr());
    header.destination_prefix_length = route.destination.prefix_len();
    header.table = RouteHeader::RT_TABLE_MAIN;
    header.protocol = RouteProtocol::Kernel;
    header.kind = if route.via.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
    if route.via.is_some_and(|via| via.gateway.is_none()) {
        header.scope = RouteScope::Link;
    }
    // The host reaches this gateway already, if perhaps by this very flag.
    if route.via.is_some_and(|via| via.gateway.is_some_and(|gateway| gateway.is_ipv4())) {
        header.flags = RouteFlags::Onlink;
    }
    let attributes = [
        Some(RouteAttribute::Destination(route.destination.network().into())),
        Some(RouteAttribute::Priority(OWN_METRIC)),
        route.via.map(|via| RouteAttribute::Oif(via.device)),
        route.via.and_then(|via| via.gateway).map(|gateway| RouteAttribute::Gateway(gateway.into())),
        route.source.map(|source| RouteAttribute::PrefSource(source.into())),
        route.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])),
    ];
    message.attributes = attributes.into_iter().flatten().collect();
    message
}

/// With its metric. Of several next hops the first stands for all.
fn read_route(message: &Message) -> Option<(u32, Route)> {
    let Message::NewRoute(message) = message else { return None };
    let mut destination = match message.header.address_family {
        AddressFamily::Inet if is_in_main_table(message) => Family::V4.unspecified(),
        AddressFamily::Inet6 if is_in_main_table(message) => Family::V6.unspecified(),
        _ => return None,
    };
    let (mut metric, mut device, mut source, mut mtu) = (0, None, None, None);
    let mut gateway = gateway_among(&message.attributes);
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(index) => device = Some(*index),
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::MultiPath(hops) => {
                device = hops.first().map(|hop| hop.interface_index);
                gateway = hops.first().and_then(|hop| gateway_among(&hop.attributes));
            }
            RouteAttribute::Metrics(metrics) => {
                mtu = metrics
                    .iter()
                    .find_map(|metric| if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None });
            }
            _ => {}
        }
    }
    let destination = IpNet::new(destination, message.header.destination_prefix_length).ok()?;
    let via =
        device.filter(|_| message.header.kind == RouteType::Unicast).map(|device| Via { device, gateway });
    Some((metric, Route { destination, via, source, mtu }))
}

fn gateway_among(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| {
        if let RouteAttribute::Gateway(address) = attribute { ip(address) } else { None }
    })
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}
