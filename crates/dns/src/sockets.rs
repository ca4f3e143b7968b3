//! Transparent sockets, which can have any address.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};

use crate::exchange::Ends;

const BACKLOG: i32 = 1024;

/// It shares its address with the proxy that this one replaces.
fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_ip_transparent_v4(true)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(kind == Type::STREAM)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into()).map(|()| socket)
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = bind(address, Type::STREAM)?;
    socket.set_tcp_nodelay(true)?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub async fn connect_tcp_as_pod(ends: Ends) -> io::Result<TcpStream> {
    let socket = bind(ends.pod, Type::STREAM)?;
    socket.set_tcp_nodelay(true)?;
    // Only the pod knows when it will use this port again, so nothing may linger on it.
    socket.set_linger(Some(Duration::ZERO))?;
    TcpSocket::from_std_stream(socket.into()).connect(ends.resolver).await
}

pub fn connect_udp_as_pod(ends: Ends) -> io::Result<UdpSocket> {
    let socket = bind(ends.pod, Type::DGRAM)?;
    socket.connect(&ends.resolver.into()).and_then(|()| UdpSocket::from_std(socket.into()))
}

/// A datagram socket that answers as whichever address was dialled.
pub struct AnyAddress {
    socket: UdpSocket,
    port: u16,
}

impl AnyAddress {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = bind(address, Type::DGRAM)?;
        match address {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
        }
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, port: address.port() })
    }

    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
        let receive = || {
            let (mut data, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::in6_pktinfo));
            let fd = self.socket.as_raw_fd();
            let message = recvmsg::<SockaddrStorage>(fd, &mut data, Some(&mut control), MsgFlags::empty())?;
            let dialled = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    Some(IpAddr::from(info.ipi_addr.s_addr.to_ne_bytes()))
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
                _ => None,
            });
            let pod = message.address.and_then(|address| {
                let v4 = address.as_sockaddr_in().map(|it| SocketAddr::from(*it));
                v4.or_else(|| address.as_sockaddr_in6().map(|it| (it.ip(), it.port()).into()))
            });
            let (pod, dialled) = pod.zip(dialled).ok_or(io::ErrorKind::InvalidData)?;
            Ok((message.bytes, Ends { pod, resolver: (dialled, self.port).into() }))
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }

    /// Like any datagram, it may be lost.
    pub fn reply(&self, ends: Ends, bytes: &[u8]) {
        let send = |source: ControlMessage| {
            let (fd, to) = (self.socket.as_raw_fd(), SockaddrStorage::from(ends.pod));
            let _ = sendmsg(fd, &[IoSlice::new(bytes)], &[source], MsgFlags::empty(), Some(&to));
        };
        let raw = |address: Ipv4Addr| libc::in_addr { s_addr: u32::from_ne_bytes(address.octets()) };
        match ends.resolver.ip() {
            IpAddr::V4(source) => send(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: raw(source),
                ipi_addr: raw(Ipv4Addr::UNSPECIFIED),
            })),
            IpAddr::V6(source) => send(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                ipi6_ifindex: 0,
                ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
            })),
        }
    }
}
