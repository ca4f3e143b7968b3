//! The raw sockets of one session.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use bootlace_datapath::neighbours::send_frame;
use nix::libc;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn6, SockaddrStorage, recvmsg, sendmsg,
    setsockopt, sockopt,
};
use socket2::{Domain, InterfaceIndexOrAddress, Protocol, Socket, Type};
use tokio::io::unix::AsyncFd;

use super::link::Link;
use crate::packet::{self, Advertisement, Envelope, HOP_LIMIT};

/// The traffic class for network control, which queues favour under load.
const NETWORK_CONTROL: u32 = 0xc0;
/// Room for the largest advertisement: 255 IPv6 addresses.
pub const BUFFER: usize = 4096;

pub struct Sockets<'a> {
    link: &'a Link,
    vrrp: AsyncFd<Socket>,
    /// It has no protocol, so it receives nothing.
    frames: Socket,
}

impl<'a> Sockets<'a> {
    pub fn open(link: &'a Link) -> io::Result<Self> {
        let domain = if link.source.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 };
        let protocol = Protocol::from(i32::from(packet::PROTOCOL));
        let vrrp = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
        vrrp.bind_device_by_index_v4(link.index.try_into().ok())?;
        // Unicast nodes listen to the group too, so that they can report a node that was left on multicast.
        match packet::group(link.source) {
            IpAddr::V4(group) => {
                vrrp.set_ttl_v4(HOP_LIMIT.into())?;
                vrrp.set_multicast_ttl_v4(HOP_LIMIT.into())?;
                vrrp.set_multicast_loop_v4(false)?;
                vrrp.set_tos_v4(NETWORK_CONTROL)?;
                vrrp.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(link.index))?;
            }
            IpAddr::V6(group) => {
                vrrp.set_unicast_hops_v6(HOP_LIMIT.into())?;
                vrrp.set_multicast_hops_v6(HOP_LIMIT.into())?;
                vrrp.set_multicast_loop_v6(false)?;
                vrrp.set_tclass_v6(NETWORK_CONTROL)?;
                setsockopt(&vrrp, sockopt::Ipv6RecvHopLimit, &true)?;
                setsockopt(&vrrp, sockopt::Ipv6RecvPacketInfo, &true)?;
                vrrp.join_multicast_v6(&group, link.index)?;
            }
        }
        Ok(Self {
            link,
            vrrp: register(vrrp)?,
            frames: Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?,
        })
    }

    /// Tries every destination, and gives the last error.
    pub fn advertise(&self, advertisement: &Advertisement) -> io::Result<()> {
        let mut result = Ok(());
        for &destination in &self.link.destinations {
            result = self.advertise_to(destination, advertisement).and(result);
        }
        result
    }

    pub fn advertise_to(&self, destination: IpAddr, advertisement: &Advertisement) -> io::Result<()> {
        self.send(&advertisement.encode(self.link.source, destination), destination)
    }

    pub fn announce(&self, vip: IpAddr) -> io::Result<()> {
        send_frame(&self.frames, self.link.index, &packet::announcement(vip, self.link.mac))
    }

    /// Waits for packets that came after the last wait.
    pub async fn arrival(&self) -> io::Result<()> {
        self.vrrp.readable().await?.clear_ready();
        Ok(())
    }

    /// The next waiting packet, if there is one.
    pub fn receive<'b>(&self, buffer: &'b mut [u8; BUFFER]) -> io::Result<Option<(Envelope, &'b [u8])>> {
        let mut control = nix::cmsg_space!(libc::in6_pktinfo, libc::c_int);
        let mut slices = [IoSliceMut::new(buffer)];
        let fd = self.vrrp.as_raw_fd();
        let message = match recvmsg::<SockaddrIn6>(fd, &mut slices, Some(&mut control), MsgFlags::empty()) {
            Err(nix::Error::EAGAIN) => return Ok(None),
            message => message?,
        };
        let length = message.bytes;
        if self.link.source.is_ipv4() {
            return Ok(split_ipv4(&buffer[..length]));
        }
        let unknown = Ipv6Addr::UNSPECIFIED;
        let source = message.address.map_or(unknown, |address| address.ip()).into();
        let mut envelope = Envelope { source, destination: unknown.into(), hop_limit: 0 };
        for control in message.cmsgs()? {
            match control {
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    envelope.destination = info.ipi6_addr.s6_addr.into()
                }
                ControlMessageOwned::Ipv6HopLimit(limit) => envelope.hop_limit = limit as u8,
                _ => {}
            }
        }
        Ok(Some((envelope, &buffer[..length])))
    }

    /// The source is set on each packet, because a socket bound to it would hear no multicast.
    fn send(&self, bytes: &[u8], destination: IpAddr) -> io::Result<()> {
        let to = SockaddrStorage::from(SocketAddr::new(destination, 0));
        let send = |source| {
            sendmsg(self.vrrp.as_raw_fd(), &[IoSlice::new(bytes)], &[source], MsgFlags::empty(), Some(&to))
        };
        let (ipv4, ipv6);
        send(match self.link.source {
            IpAddr::V4(source) => {
                ipv4 = libc::in_pktinfo {
                    ipi_ifindex: self.link.index as _,
                    ipi_spec_dst: libc::in_addr { s_addr: source.to_bits().to_be() },
                    ipi_addr: libc::in_addr { s_addr: 0 },
                };
                ControlMessage::Ipv4PacketInfo(&ipv4)
            }
            IpAddr::V6(source) => {
                let ipi6_addr = libc::in6_addr { s6_addr: source.octets() };
                ipv6 = libc::in6_pktinfo { ipi6_ifindex: self.link.index, ipi6_addr };
                ControlMessage::Ipv6PacketInfo(&ipv6)
            }
        })?;
        Ok(())
    }
}

/// A raw IPv4 socket delivers the IP header, which the kernel has already checked.
fn split_ipv4(packet: &[u8]) -> Option<(Envelope, &[u8])> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let address =
        |at: usize| Ipv4Addr::new(header[at], header[at + 1], header[at + 2], header[at + 3]).into();
    let envelope = Envelope { source: address(12), destination: address(16), hop_limit: header[8] };
    Some((envelope, packet.get(usize::from(header[0] & 0x0f) * 4..)?))
}

#[expect(unsafe_code, reason = "tokio cannot know that a value owns its descriptor")]
fn register(socket: Socket) -> io::Result<AsyncFd<Socket>> {
    // SAFETY: a `Socket` owns one descriptor and keeps it open until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}
