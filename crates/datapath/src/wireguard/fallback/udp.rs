//! The socket, which moves many datagrams of one size in each system call.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::slice::Chunks;

use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use socket2::{Domain, Socket, Type};

use crate::layout::MARK_SEEN;

const SOCKET_BUFFER: usize = 4 << 20;
/// The kernel's limits on one send.
const MOST_SEGMENTS: usize = 64;
const MOST_BYTES: usize = 65_507;

/// It never blocks: one peer's dead link must not hold up the others.
pub struct Udp(Socket);

impl Udp {
    /// For both families, if the kernel has both.
    pub fn bind(port: u16) -> io::Result<Self> {
        let open = |domain| Socket::new(domain, Type::DGRAM.nonblocking(), None);
        let (socket, address) = match open(Domain::IPV6) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                (open(Domain::IPV4)?, SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))
            }
            socket => {
                let socket = socket?;
                socket.set_only_v6(false)?;
                (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
            }
        };
        socket.set_mark(MARK_SEEN)?;
        // These only make it faster.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER);
        let _ = setsockopt(&socket, sockopt::SndBufForce, &SOCKET_BUFFER);
        let _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
        socket.bind(&address.into())?;
        Ok(Self(socket))
    }

    /// A datagram that cannot be sent is lost, as it might be further on. Linux takes an IPv4 address on an
    /// IPv6 socket.
    pub fn send(&self, datagram: &[u8], to: SocketAddr) {
        let _ = self.0.send_to(datagram, &to.into());
    }

    /// Some datagrams and their sender, or `None` if there are none.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(Chunks<'a, u8>, SocketAddr)> {
        let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(libc::c_int));
        let message =
            recvmsg::<SockaddrStorage>(self.0.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())
                .ok()?;
        let size = message.cmsgs().ok()?.find_map(|control| match control {
            ControlMessageOwned::UdpGroSegments(size) => usize::try_from(size).ok(),
            _ => None,
        });
        let (length, sender) = (message.bytes, message.address?);
        let sender = match sender.as_sockaddr_in6() {
            Some(sender) => SocketAddr::new(sender.ip().to_canonical(), sender.port()),
            None => SocketAddr::from(*sender.as_sockaddr_in()?),
        };
        Some((buffer[..length].chunks(size.unwrap_or(length).max(1)), sender))
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Datagrams for one peer that have one size, but for a shorter last one.
pub struct Batch<'a> {
    udp: &'a Udp,
    bytes: Vec<u8>,
    /// The size and the peer.
    run: Option<(usize, SocketAddr)>,
}

impl<'a> Batch<'a> {
    pub fn new(udp: &'a Udp) -> Self {
        Self { udp, bytes: Vec::new(), run: None }
    }

    pub fn push(&mut self, datagram: &[u8], to: SocketAddr) {
        let held = self.bytes.len();
        let fits = self.run.is_some_and(|(size, peer)| {
            let has_room = held + datagram.len() <= MOST_BYTES.min(size * MOST_SEGMENTS);
            peer == to && datagram.len() <= size && held.is_multiple_of(size) && has_room
        });
        if !fits {
            self.flush();
            self.run = Some((datagram.len(), to));
        }
        self.bytes.extend_from_slice(datagram);
    }

    pub fn flush(&mut self) {
        let Some((size, to)) = self.run.take() else { return };
        let send_as_one = || {
            let (parts, size) = ([IoSlice::new(&self.bytes)], size as u16);
            let (control, to) = ([ControlMessage::UdpGsoSegments(&size)], SockaddrStorage::from(to));
            sendmsg(self.udp.0.as_raw_fd(), &parts, &control, MsgFlags::empty(), Some(&to))
        };
        // The kernel refuses to cut datagrams that need fragments, or a checksum that the device cannot do.
        if self.bytes.len() == size || send_as_one().is_err_and(|error| error != Errno::EAGAIN) {
            self.bytes.chunks(size).for_each(|datagram| self.udp.send(datagram, to));
        }
        self.bytes.clear();
    }
}
