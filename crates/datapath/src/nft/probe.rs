//! Tests whether the host's firewall forwards what a pod sends, with a datagram.
//!
//! Our table counts it before and after everyone else's filters, and then drops it. So this holds for any firewall,
//! and nothing leaves the node.

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::Context;
use etherparse::PacketBuilder;
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use socket2::{Domain, Socket, Type};

use super::rules::{PROBE_PORTS, PROBES_PASSED, PROBES_SENT};
use super::socket::Nftables;
use super::table::TABLE;
use crate::layout::GATEWAY_MAC;
use crate::net::HOST_DEVICE_PEER;

const HOPS: u8 = 64;

pub struct ForwardingProbe {
    socket: Socket,
    /// What is sent here comes in on `lace_host`.
    device: LinkAddr,
}

impl ForwardingProbe {
    pub fn open() -> anyhow::Result<Self> {
        let mut entries = getifaddrs()?.filter(|it| it.interface_name == HOST_DEVICE_PEER);
        let device = entries.find_map(|it| it.address?.as_link_addr().copied());
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        Ok(Self { socket, device: device.with_context(|| format!("{HOST_DEVICE_PEER} is gone"))? })
    }

    /// False too if it never gets as far as the firewall. The kernel forwards it within `sendto`, as a rule.
    pub fn is_stopped(&self, nftables: &mut Nftables, from: IpAddr, to: IpAddr) -> anyhow::Result<bool> {
        let ethernet = PacketBuilder::ethernet2(GATEWAY_MAC, GATEWAY_MAC);
        let ip = match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), HOPS),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), HOPS),
            _ => anyhow::bail!("{from} and {to} differ in family"),
        };
        let mut frame = Vec::new();
        ip.udp(PROBE_PORTS.0, PROBE_PORTS.1).write(&mut frame, &[])?;

        let mut is_counted = |chain, comment| {
            let before = nftables.probe_count(chain, comment)?;
            sendto(self.socket.as_raw_fd(), &frame, &self.device, MsgFlags::empty())?;
            anyhow::Ok(nftables.probe_count(chain, comment)? > before)
        };
        // Reading a chain costs more than a probe, and the first is the shorter.
        Ok(!is_counted("forwarded", PROBES_PASSED)? && is_counted("forward", PROBES_SENT)?)
    }
}

impl Nftables {
    fn probe_count(&mut self, chain: &str, comment: &str) -> anyhow::Result<u64> {
        let rules = self.rules(Inet, TABLE, Some(chain))?;
        rules
            .iter()
            .find(|rule| rule.comment == comment)
            .map(|rule| rule.packets)
            .context("our table is gone")
    }
}
