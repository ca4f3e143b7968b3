//! Turns rtnetlink's messages into the model's types. Each function gives `None` for what the model leaves out.

use std::net::IpAddr;

use bootlace_model::host::{
    Address, Device, DeviceKind, Mac, Neighbour, NextHop, Route, RouteKind, Rule, RuleAction, Selector,
};
use bootlace_model::net::Family;
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags, RouteType,
    RouteVia,
};
use rtnetlink::packet_route::rule::{self, RuleAttribute, RuleFlags, RuleMessage};

/// A lone address that expires this soon is a VIP whose holder keeps renewing it.
const VIP_LIFETIME_SECONDS: u32 = 5;

/// Without its addresses.
pub fn device(LinkMessage { header, attributes, .. }: &LinkMessage) -> Option<Device> {
    let mut device = Device {
        index: header.index,
        kind: if header.flags.contains(LinkFlags::Loopback) {
            DeviceKind::Loopback
        } else {
            DeviceKind::Physical
        },
        up: header.flags.contains(LinkFlags::Up),
        has_link_header: matches!(header.link_layer_type, LinkLayerType::Ether | LinkLayerType::Loopback),
        ..Device::default()
    };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name.clone_from(name),
            LinkAttribute::Address(mac) => device.mac = mac[..].try_into().unwrap_or_default(),
            LinkAttribute::Mtu(mtu) => device.mtu = *mtu,
            LinkAttribute::Controller(index) => device.master = Some(*index),
            LinkAttribute::LinkInfo(infos) => device.kind = device_kind(infos).unwrap_or(device.kind),
            _ => {}
        }
    }
    // A bridge announces its ports in a family of its own, and a wireless event has no MTU.
    (header.interface_family == AddressFamily::Unspec && device.mtu > 0).then_some(device)
}

fn device_kind(infos: &[LinkInfo]) -> Option<DeviceKind> {
    let kind =
        infos.iter().find_map(|info| if let LinkInfo::Kind(kind) = info { Some(kind) } else { None })?;
    Some(match kind {
        InfoKind::Bond => DeviceKind::Bond,
        InfoKind::Bridge => DeviceKind::Bridge,
        InfoKind::Dummy => DeviceKind::Dummy,
        InfoKind::IpVlan | InfoKind::IpVtap => DeviceKind::IpVlan,
        InfoKind::MacVlan | InfoKind::MacVtap => DeviceKind::MacVlan,
        InfoKind::Tun => DeviceKind::Tun,
        InfoKind::Veth => DeviceKind::Veth,
        InfoKind::Vlan => DeviceKind::Vlan,
        InfoKind::Vrf => DeviceKind::Vrf,
        InfoKind::Vxlan => DeviceKind::Vxlan { port: infos.iter().find_map(vxlan_port).unwrap_or(0) },
        InfoKind::Wireguard => DeviceKind::WireGuard,
        _ => DeviceKind::Other,
    })
}

fn vxlan_port(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vxlan(settings)) = info else { return None };
    settings.iter().find_map(|setting| if let InfoVxlan::Port(port) = setting { Some(*port) } else { None })
}

/// With its device's index.
pub fn address(message: &AddressMessage) -> Option<(u32, Address)> {
    let (mut local, mut peer): (Option<IpAddr>, Option<IpAddr>) = (None, None);
    let (mut flags, mut lifetime) = (AddressFlags::empty(), u32::MAX);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(ip) => local = Some(*ip),
            AddressAttribute::Address(ip) => peer = Some(*ip),
            AddressAttribute::Flags(set) => flags = *set,
            AddressAttribute::CacheInfo(info) => lifetime = info.ifa_valid,
            _ => {}
        }
    }
    let net = IpNet::new(local.or(peer)?, message.header.prefix_len).ok()?;
    let is_vip = net.prefix_len() == net.max_prefix_len() && lifetime <= VIP_LIFETIME_SECONDS;
    // For IPv6 this flag marks a privacy address.
    let (has_flag, is_ipv4) = (flags.contains(AddressFlags::Secondary), net.addr().is_ipv4());
    let address =
        Address { net, is_secondary: has_flag && is_ipv4, is_temporary: is_vip || (has_flag && !is_ipv4) };
    Some((message.header.index, address))
}

pub fn route(RouteMessage { header, attributes, .. }: &RouteMessage) -> Option<Route> {
    let kind = match header.kind {
        RouteType::Unicast => RouteKind::Unicast,
        RouteType::Local => RouteKind::Local,
        RouteType::Throw => RouteKind::Throw,
        RouteType::Unreachable | RouteType::BlackHole | RouteType::Prohibit => RouteKind::Unreachable,
        _ => return None,
    };
    let mut destination = family(header.address_family)?.unspecified();
    let (mut table, mut metric, mut source, mut mtu) = (header.table.into(), 0, None, None);
    // Each with whether it is dead.
    let mut hops = Vec::new();
    for attribute in attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = ip(address)?,
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(device) => {
                hops.push((next_hop(*device, attributes), header.flags.contains(RouteFlags::Dead)))
            }
            RouteAttribute::MultiPath(all) => hops.extend(all.iter().map(|hop| {
                (next_hop(hop.interface_index, &hop.attributes), hop.flags.contains(RouteNextHopFlags::Dead))
            })),
            RouteAttribute::Metrics(metrics) => {
                mtu = metrics
                    .iter()
                    .find_map(|metric| if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None });
            }
            _ => {}
        }
    }
    // Every device has link-local and multicast routes, and a cloned route is only a cached path MTU.
    let is_link_scoped =
        matches!(destination, IpAddr::V6(v6) if v6.is_unicast_link_local() || v6.is_multicast());
    if is_link_scoped || header.flags.contains(RouteFlags::Cloned) {
        return None;
    }
    let destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
    let mut route = Route { table, destination, metric, kind, next_hops: Vec::new(), source, mtu };
    if kind == RouteKind::Unicast {
        // Ours to a pod may count as dead until the pod's side is up.
        let is_own = route.is_own();
        route
            .next_hops
            .extend(hops.into_iter().filter(|(_, is_dead)| is_own || !is_dead).map(|(hop, _)| hop));
    }
    Some(route)
}

fn next_hop(device: u32, attributes: &[RouteAttribute]) -> NextHop {
    let gateway = attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    });
    NextHop { device, gateway }
}

pub fn rule(RuleMessage { header, attributes, .. }: &RuleMessage) -> Option<Rule> {
    let mut selector = Selector { is_narrower: header.tos != 0, ..Selector::default() };
    let (mut priority, mut table, mut goto, mut suppress_prefix_length) = (0, header.table.into(), 0, None);
    let (mut mark, mut mask) = (None, None);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Priority(number) => priority = *number,
            RuleAttribute::Table(number) => table = *number,
            RuleAttribute::Goto(number) => goto = *number,
            RuleAttribute::SuppressPrefixLen(length) => suppress_prefix_length = u8::try_from(*length).ok(),
            RuleAttribute::Source(address) => selector.source = IpNet::new(*address, header.src_len).ok(),
            RuleAttribute::Destination(address) => {
                selector.destination = IpNet::new(*address, header.dst_len).ok()
            }
            RuleAttribute::Iifname(name) => selector.input_device = Some(name.clone()),
            RuleAttribute::Oifname(name) => selector.output_device = Some(name.clone()),
            RuleAttribute::FwMark(value) => mark = Some(*value),
            RuleAttribute::FwMask(value) => mask = Some(*value),
            RuleAttribute::UidRange(users) => selector.is_narrower |= users.start > 0,
            RuleAttribute::L3MDev(_)
            | RuleAttribute::TunId(_)
            | RuleAttribute::IpProtocol(_)
            | RuleAttribute::SourcePortRange(_)
            | RuleAttribute::DestinationPortRange(_) => selector.is_narrower = true,
            _ => {}
        }
    }
    selector.mark = mark.or(mask).map(|_| (mark.unwrap_or(0), mask.unwrap_or(u32::MAX)));
    let action = match header.action {
        rule::RuleAction::ToTable => RuleAction::Lookup { table, suppress_prefix_length },
        rule::RuleAction::Goto => RuleAction::Goto(goto),
        rule::RuleAction::Nop => RuleAction::Nop,
        _ => RuleAction::Unreachable,
    };
    let is_inverted = header.flags.contains(RuleFlags::Invert);
    Some(Rule { family: family(header.family)?, priority, selector, is_inverted, action })
}

/// With its MAC address, if the entry is permanent.
pub fn neighbour(
    NeighbourMessage { header, attributes, .. }: &NeighbourMessage,
) -> Option<(Neighbour, Option<Mac>)> {
    family(header.family)?;
    let (mut address, mut mac) = (None, None);
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => address = Some(IpAddr::V4(*v4)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => address = Some(IpAddr::V6(*v6)),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok(),
            _ => {}
        }
    }
    Some(((header.ifindex, address?), mac.filter(|_| header.state == NeighbourState::Permanent)))
}

fn family(family: AddressFamily) -> Option<Family> {
    match family {
        AddressFamily::Inet => Some(Family::V4),
        AddressFamily::Inet6 => Some(Family::V6),
        _ => None,
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}
