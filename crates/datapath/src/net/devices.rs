//! The node's own devices, and the operations on devices that pods' veths share with them.

use std::io;
use std::net::IpAddr;

use anyhow::{Context, anyhow};
use bootlace_model::host::{Device, DeviceKind, HOST_DEVICE, Host, VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::net::is_routable;
use bootlace_netlink::tolerate;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkMessage};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth, LinkVxlan, LinkWireguard};

use super::routes::address_family;
use super::{Network, tun};
use crate::layout::{FIRST_TUNNEL_SOURCE_PORT, GATEWAY_MAC, LAST_TUNNEL_SOURCE_PORT};

pub(crate) const HOST_DEVICE_PEER: &str = "lace_idle";
/// Linux 5.10 drops an injected packet that is larger than its device's MTU.
pub(super) const LARGEST_MTU: u32 = 65_535;

impl Network {
    /// Returns the device's index.
    pub fn ensure_host_device(&mut self, host: &Host, gateway_ips: &[IpAddr]) -> anyhow::Result<u32> {
        let held = host.device(HOST_DEVICE);
        let index = match held {
            Some(device) => device.index,
            None => {
                let peer = LinkUnspec::new_with_name(HOST_DEVICE_PEER).arp(false).multicast(false);
                let device = veth(HOST_DEVICE, LARGEST_MTU, peer).arp(false).multicast(false);
                self.create(HOST_DEVICE, device.build())?
            }
        };
        for name in [HOST_DEVICE, HOST_DEVICE_PEER] {
            if !host.device(name).is_some_and(|device| device.up) {
                self.bring_up(name).with_context(|| format!("bringing {name} up"))?;
            }
        }
        let addresses = held.iter().flat_map(|device| &device.addresses).map(|address| address.net.addr());
        let addresses: Vec<_> = addresses.filter(|address| is_routable(*address)).collect();
        for missing in gateway_ips.iter().filter(|wanted| !addresses.contains(wanted)) {
            self.add_address(index, *missing)?;
        }
        for stale in addresses.iter().filter(|address| !gateway_ips.contains(address)) {
            self.0.request(Message::DelAddress(address_message(index, *stale)), 0)?;
        }
        Ok(index)
    }

    /// Returns the device's index. It stays down until [`Self::open_tunnel`], so that it receives nothing
    /// before its programs are attached.
    pub fn ensure_tunnel(&mut self, host: &Host, port: u16, mtu: u32) -> anyhow::Result<u32> {
        match host.device(VXLAN_DEVICE) {
            Some(device) if device.kind == DeviceKind::Vxlan { port } => {
                if device.mtu != mtu {
                    self.change(LinkUnspec::new_with_index(device.index).mtu(mtu))?;
                }
                return Ok(device.index);
            }
            Some(_) => self.delete_device(VXLAN_DEVICE)?,
            None => {}
        }
        let device = LinkMessageBuilder::<LinkVxlan>::new(VXLAN_DEVICE)
            .collect_metadata(true)
            .learning(false)
            .port_range(FIRST_TUNNEL_SOURCE_PORT as u16, LAST_TUNNEL_SOURCE_PORT as u16)
            .port(port);
        self.create(
            VXLAN_DEVICE,
            device.address(GATEWAY_MAC.into()).mtu(mtu).arp(false).multicast(false).build(),
        )
    }

    pub fn open_tunnel(&mut self, port: u16) -> anyhow::Result<()> {
        self.bring_up(VXLAN_DEVICE).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => anyhow!(
                "UDP port {port} is taken, perhaps by flannel or Cilium; remove their VXLAN device, or set tunnelPort"
            ),
            _ => anyhow!("bringing {VXLAN_DEVICE} up: {error}"),
        })
    }

    /// The kernel's WireGuard device if it has that, else a TUN device. A new one is down.
    pub fn ensure_wireguard(&mut self, host: &Host, mtu: u32) -> anyhow::Result<Device> {
        let device = match host.device(WIREGUARD_DEVICE) {
            Some(device) => device.clone(),
            None => {
                let request = Message::NewLink(LinkWireguard::new(WIREGUARD_DEVICE).build());
                match self.0.request(request, NLM_F_CREATE | NLM_F_EXCL) {
                    Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                        tun::open(WIREGUARD_DEVICE).context(
                            "encryption needs CONFIG_WIREGUARD, or else CONFIG_TUN and /dev/net/tun",
                        )?;
                    }
                    created => drop(created.with_context(|| format!("creating {WIREGUARD_DEVICE}"))?),
                }
                self.require_device(WIREGUARD_DEVICE)?
            }
        };
        // WireGuard pads a packet up to this, so a larger one would not fit the network.
        if device.mtu != mtu {
            self.change(LinkUnspec::new_with_index(device.index).mtu(mtu))?;
        }
        Ok(Device { mtu, ..device })
    }

    pub fn bring_up(&mut self, name: &str) -> io::Result<()> {
        self.change(LinkUnspec::new_with_name(name).up())
    }

    /// Succeeds if the device is gone already. The kernel takes tens of milliseconds over it.
    pub fn delete_device(&mut self, name: &str) -> anyhow::Result<()> {
        let deleted = self.0.request(Message::DelLink(LinkUnspec::new_with_name(name).build()), 0);
        tolerate(deleted, &[libc::ENODEV]).with_context(|| format!("deleting {name}"))
    }

    /// Returns the device's index.
    pub(super) fn create(&mut self, name: &str, device: LinkMessage) -> anyhow::Result<u32> {
        self.0.request(Message::NewLink(device), NLM_F_CREATE | NLM_F_EXCL).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) => {
                    anyhow!("{name} cannot be created: the kernel lacks CONFIG_VETH or CONFIG_VXLAN")
                }
                _ => anyhow!("creating {name}: {error}"),
            }
        })?;
        Ok(self.require_device(name)?.index)
    }

    pub(super) fn require_device(&mut self, name: &str) -> anyhow::Result<Device> {
        self.find_device(name)?.with_context(|| format!("the device {name} is gone"))
    }

    pub(super) fn change(&mut self, device: LinkMessageBuilder<LinkUnspec>) -> io::Result<()> {
        self.0.request(Message::SetLink(device.build()), 0).map(drop)
    }

    pub(super) fn add_address(&mut self, index: u32, address: IpAddr) -> anyhow::Result<()> {
        let added = self
            .0
            .request(Message::NewAddress(address_message(index, address)), NLM_F_CREATE | NLM_F_REPLACE);
        added.map(drop).map_err(|error| match error.raw_os_error() {
            Some(libc::EACCES | libc::EOPNOTSUPP) if address.is_ipv6() => {
                anyhow!("{address} cannot be added: IPv6 is off; set net.ipv6.conf.default.disable_ipv6=0")
            }
            _ => anyhow!("adding {address}: {error}"),
        })
    }
}

/// The MAC address goes in the request that creates the device: systemd rewrites one that was left random.
pub(super) fn veth(
    name: &str,
    mtu: u32,
    peer: LinkMessageBuilder<LinkUnspec>,
) -> LinkMessageBuilder<LinkVeth> {
    let peer = InfoData::Veth(InfoVeth::Peer(peer.mtu(mtu).build()));
    LinkVeth::new(name, "").set_info_data(peer).address(GATEWAY_MAC.into()).mtu(mtu)
}

pub(super) fn address_message(index: u32, address: IpAddr) -> AddressMessage {
    let flags = if address.is_multicast() { AddressFlags::Mcautojoin } else { AddressFlags::Nodad };
    let mut message = AddressMessage::default();
    message.header.family = address_family(address);
    message.header.index = index;
    message.header.prefix_len = ipnet::IpNet::from(address).prefix_len();
    message.attributes = vec![
        AddressAttribute::Local(address),
        AddressAttribute::Address(address),
        AddressAttribute::Flags(flags | AddressFlags::Noprefixroute),
    ];
    message
}
