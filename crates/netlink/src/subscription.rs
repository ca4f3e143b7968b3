//! A non-blocking socket in some of the kernel's multicast groups.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use netlink_packet_core::{NetlinkBuffer, NetlinkDeserializable, NetlinkMessage, NetlinkPayload};
use netlink_sys::Socket;
use nix::sys::socket::{setsockopt, sockopt};

/// Holds the notifications of some thousand routes that are added at once.
const BUFFER_BYTES: usize = 8 << 20;

pub struct Subscription<M> {
    socket: Socket,
    messages: PhantomData<M>,
}

/// Notifications overran the socket's buffer, so the subscriber must read the state anew.
#[derive(Debug, PartialEq)]
pub struct Lost;

impl<M: NetlinkDeserializable> Subscription<M> {
    pub fn open(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        // This takes CAP_NET_ADMIN. With the default size, notifications are only lost sooner.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES);
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket, messages: PhantomData })
    }

    /// Visits each waiting message with its header's flags. The kernel queues a request's notifications before
    /// it answers, so these include the effects of all that the caller has done.
    pub fn drain(&mut self, mut visit: impl FnMut(M, u16)) -> Result<(), Lost> {
        let mut outcome = Ok(());
        loop {
            let datagram = match self.socket.recv_from_full() {
                Ok((datagram, _)) => datagram,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return outcome,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    outcome = Err(Lost);
                    continue;
                }
                Err(_) => return Err(Lost),
            };
            for bytes in crate::split(&datagram) {
                match NetlinkMessage::<M>::deserialize(bytes).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(message)) => {
                        visit(message, NetlinkBuffer::new(bytes).flags())
                    }
                    Ok(_) => {}
                    // A dump skips the same object.
                    Err(error) => tracing::debug!("skipped a netlink notification: {error}"),
                }
            }
        }
    }
}

impl<M> AsFd for Subscription<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<M> AsRawFd for Subscription<M> {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
