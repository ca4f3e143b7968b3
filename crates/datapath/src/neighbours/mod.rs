//! Sends and hears ARP and NDP on every link, past the kernel's own neighbour code.

mod frame;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use bootlace_model::announce::{Frame, Heard};
use bootlace_model::net::Family;
use nix::sys::socket::{LinkAddr, MsgFlags, SockaddrLike, recvfrom, sendto, setsockopt, sockopt};
use socket2::{Domain, SockFilter, Socket, Type};

use self::frame::{ADVERTISEMENT, SOLICITATION};

/// A failover of a thousand addresses fits.
const RECEIVE_BUFFER: usize = 4 << 20;
const LONGEST_FRAME: usize = 256;

pub struct NeighbourSocket(Socket);

impl NeighbourSocket {
    pub fn open(family: Family) -> io::Result<Self> {
        let protocol = if family == Family::V4 { libc::ETH_P_ARP } else { libc::ETH_P_IPV6 } as u16;
        let socket =
            Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(i32::from(protocol.to_be()).into()))?;
        if family == Family::V6 {
            socket.attach_filter(&only_ndp())?;
        }
        setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
        Ok(Self(socket))
    }

    pub fn send(&self, frame: &Frame) -> io::Result<()> {
        send_frame(&self.0, frame.index, &frame::encode(frame).ok_or(ErrorKind::InvalidInput)?)
    }

    /// The next frame that waits, with its device. What is no neighbour's message gives `Some(None)`.
    pub fn receive(&self) -> Option<Option<(u32, Heard)>> {
        let mut buffer = [0; LONGEST_FRAME];
        let (size, from) = recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut buffer).ok()?;
        // A frame of a VLAN that the host has no device for counts as another host's.
        let from = from.filter(|from| from.pkttype() != libc::PACKET_OTHERHOST);
        Some(from.map(|from| from.ifindex() as u32).zip(frame::decode(&buffer[..size])))
    }
}

impl AsFd for NeighbourSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Through a packet socket, out of the device with this index.
pub fn send_frame(socket: &Socket, index: u32, frame: &[u8]) -> io::Result<()> {
    sendto(socket.as_raw_fd(), frame, &link_address(index)?, MsgFlags::empty())?;
    Ok(())
}

/// Classic BPF for `icmp6 and (ip6[40] == 135 or ip6[40] == 136)`.
fn only_ndp() -> [SockFilter; 7] {
    const NEXT_HEADER: u32 = 20;
    const ICMP_TYPE: u32 = 54;
    let load = |offset| SockFilter::new((libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16, 0, 0, offset);
    let skip = |value: u8, if_equal, if_not| {
        SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, if_equal, if_not, value.into())
    };
    let keep = |bytes: usize| SockFilter::new(libc::BPF_RET as u16, 0, 0, bytes as u32);
    [
        load(NEXT_HEADER),
        skip(libc::IPPROTO_ICMPV6 as u8, 0, 4),
        load(ICMP_TYPE),
        skip(SOLICITATION, 1, 0),
        skip(ADVERTISEMENT, 0, 1),
        keep(LONGEST_FRAME),
        keep(0),
    ]
}

#[expect(unsafe_code, reason = "nix has no safe way to make a link-layer address")]
fn link_address(index: u32) -> io::Result<LinkAddr> {
    let raw = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_ifindex: index as _,
        sll_protocol: 0,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer is to a whole, initialised `sockaddr_ll`, which is copied.
    unsafe { LinkAddr::from_raw((&raw const raw).cast(), None) }.ok_or(ErrorKind::InvalidInput.into())
}
