//! Reads the host's devices, addresses and routes into the model, and hears when they change.

use std::io;
use std::net::IpAddr;

use bootlace_model::network::{Address, Device, Host};
use ipnet::IpNet;
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use rtnetlink::sys::{Socket, SocketAddr};

use super::Network;
use bootlace_netlink::split;

/// A lone address that expires this soon is a VIP whose holder keeps renewing it.
const VIP_LIFETIME_SECONDS: u32 = 5;

impl Network {
    pub fn read_host(&mut self) -> io::Result<Host> {
        let mut devices: Vec<_> = self
            .0
            .dump(Message::GetLink(LinkMessage::default()))?
            .into_iter()
            .filter_map(read_device)
            .collect();
        for (index, address) in self.read_addresses()? {
            if let Some(device) = devices.iter_mut().find(|device| device.index == index) {
                device.addresses.push(address);
            }
        }
        let (own_routes, routes) = self.read_routes()?;
        Ok(Host { devices, routes, own_routes })
    }

    /// Without its addresses.
    pub fn find_device(&mut self, name: &str) -> io::Result<Option<Device>> {
        let mut query = LinkMessage::default();
        query.attributes.push(LinkAttribute::IfName(name.into()));
        match self.0.request(Message::GetLink(query), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            answers => Ok(answers?.into_iter().find_map(read_device)),
        }
    }

    /// Each with the index of its device.
    pub(super) fn read_addresses(&mut self) -> io::Result<Vec<(u32, Address)>> {
        let messages = self.0.dump(Message::GetAddress(AddressMessage::default()))?.into_iter();
        let read = |message| match message {
            Message::NewAddress(message) => Some((message.header.index, read_address(&message)?)),
            _ => None,
        };
        Ok(messages.filter_map(read).collect())
    }
}

fn read_device(message: Message) -> Option<Device> {
    let Message::NewLink(LinkMessage { header, attributes, .. }) = message else { return None };
    let mut device = Device {
        index: header.index,
        up: header.flags.contains(LinkFlags::Up),
        loopback: header.flags.contains(LinkFlags::Loopback),
        has_link_header: matches!(header.link_layer_type, LinkLayerType::Ether | LinkLayerType::Loopback),
        ..Device::default()
    };
    for attribute in attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::Address(mac) => device.mac = mac.try_into().unwrap_or_default(),
            LinkAttribute::Mtu(mtu) => device.mtu = mtu,
            LinkAttribute::Controller(_) => device.is_port = true,
            LinkAttribute::LinkInfo(infos) => {
                device.vxlan_port = infos.iter().find_map(vxlan_port);
                device.is_wireguard = infos.contains(&LinkInfo::Kind(InfoKind::Wireguard));
            }
            _ => {}
        }
    }
    Some(device)
}

fn vxlan_port(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vxlan(settings)) = info else { return None };
    settings.iter().find_map(|setting| if let InfoVxlan::Port(port) = setting { Some(*port) } else { None })
}

fn read_address(message: &AddressMessage) -> Option<Address> {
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
    let is_temporary = net.addr().is_ipv6() && flags.contains(AddressFlags::Secondary);
    Some(Address { net, fleeting: is_vip || is_temporary })
}

/// The kernel's news of devices, addresses and routes.
pub struct HostChanges {
    socket: Socket,
    /// The lone addresses last heard of. A VIP is renewed several times a second, which is no news.
    renewed: Vec<IpNet>,
}

impl HostChanges {
    pub fn subscribe() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE;
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups as u32))?;
        Ok(Self { socket, renewed: Vec::new() })
    }

    /// Blocks until something may have changed. Lost news, an error here, counts as a change.
    pub fn wait(&mut self) {
        while let Ok((datagram, _)) = self.socket.recv_from_full() {
            if split(&datagram).filter(|bytes| self.is_news(bytes)).count() > 0 {
                return;
            }
        }
    }

    /// Forgets the news that has come so far, for a caller about to read everything.
    pub fn skip_pending(&mut self) {
        let mut datagram = Vec::with_capacity(64 * 1024);
        while self.socket.recv(&mut datagram, libc::MSG_DONTWAIT).is_ok() {
            split(&datagram).for_each(|bytes| _ = self.is_news(bytes));
            datagram.clear();
        }
    }

    fn is_news(&mut self, bytes: &[u8]) -> bool {
        let Ok(NetlinkPayload::InnerMessage(message)) =
            NetlinkMessage::deserialize(bytes).map(|message| message.payload)
        else {
            return true;
        };
        match message {
            Message::NewAddress(message) | Message::DelAddress(message)
                if message.header.scope == AddressScope::Link && message.header.prefix_len < 128 =>
            {
                false
            }
            Message::NewAddress(message) => match read_address(&message).filter(|address| address.fleeting) {
                Some(vip) if self.renewed.contains(&vip.net) => false,
                vip => {
                    self.renewed.extend(vip.map(|vip| vip.net));
                    true
                }
            },
            Message::DelAddress(message) => {
                let gone = read_address(&message).map(|address| address.net);
                self.renewed.retain(|net| Some(*net) != gone);
                true
            }
            Message::NewRoute(route) | Message::DelRoute(route) => super::routes::is_in_main_table(&route),
            _ => true,
        }
    }
}
