//! Writes Bootlace's own routes.

use std::net::IpAddr;

use anyhow::Context;
use bootlace_model::host::{OWN_METRIC, Route};
use bootlace_netlink::tolerate;
use ipnet::IpNet;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
    RouteVia,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::Network;

impl Network {
    /// Replaces any of ours to the same destination.
    pub fn add_route(&mut self, route: &Route) -> anyhow::Result<()> {
        let added = self.0.request(Message::NewRoute(encode(route)), NLM_F_CREATE | NLM_F_REPLACE);
        added.map(drop).with_context(|| format!("adding the route to {}", route.destination))
    }

    /// Removes whatever has that destination and our metric. Succeeds if it is gone already.
    pub fn remove_route(&mut self, destination: IpNet) -> anyhow::Result<()> {
        let mut message = encode(&Route::own(destination, None, None));
        let header = &mut message.header;
        (header.protocol, header.kind, header.scope) =
            (RouteProtocol::Unspec, RouteType::Unspec, RouteScope::NoWhere);
        let removed = tolerate(self.0.request(Message::DelRoute(message), 0), &[libc::ESRCH, libc::ENODEV]);
        removed.with_context(|| format!("removing the route to {destination}"))
    }
}

pub(super) fn address_family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

pub(super) fn encode(route: &Route) -> RouteMessage {
    let (destination, hop) = (route.destination.network(), route.next_hops.first());
    let gateway = hop.and_then(|hop| hop.gateway);
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = address_family(destination);
    header.destination_prefix_length = route.destination.prefix_len();
    header.table = RouteHeader::RT_TABLE_MAIN;
    header.protocol = RouteProtocol::Kernel;
    header.kind = if hop.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
    if hop.is_some() && gateway.is_none() {
        header.scope = RouteScope::Link;
    }
    // The host reaches this gateway already, if perhaps by this very flag.
    if gateway.is_some_and(|gateway| gateway.is_ipv4()) {
        header.flags = RouteFlags::Onlink;
    }
    let via = |gateway| match gateway {
        IpAddr::V6(v6) if destination.is_ipv4() => RouteAttribute::Via(RouteVia::Inet6(v6)),
        same_family => RouteAttribute::Gateway(same_family.into()),
    };
    let attributes = [
        Some(RouteAttribute::Destination(destination.into())),
        Some(RouteAttribute::Priority(OWN_METRIC)),
        hop.map(|hop| RouteAttribute::Oif(hop.device)),
        gateway.map(via),
        route.source.map(|source| RouteAttribute::PrefSource(source.into())),
        route.mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)])),
    ];
    message.attributes = attributes.into_iter().flatten().collect();
    message
}
