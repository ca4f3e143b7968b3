//! Netlink, for every protocol family: blocking requests, and subscriptions to the kernel's notifications.
//!
//! The kernel does a request's work inside `send`, so there is nothing to wait for, and no runtime is needed.
#![cfg(target_os = "linux")]

mod subscription;

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

pub use subscription::{Lost, Subscription};

const DUMP_ATTEMPTS: usize = 20;

pub struct Netlink<M> {
    socket: Socket,
    sequence: u32,
    messages: PhantomData<M>,
}

struct Answers<M> {
    messages: Vec<M>,
    /// The kernel's table changed midway, so entries may be missing.
    interrupted: bool,
}

impl<M: NetlinkSerializable + NetlinkDeserializable> Netlink<M> {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(10, 0))?;
        Ok(Self { socket, sequence: 0, messages: PhantomData })
    }

    pub fn request(&mut self, message: M, flags: u16) -> io::Result<Vec<M>> {
        self.send_all(vec![(message, flags | NLM_F_ACK)])
    }

    /// Sends the messages in one datagram, and waits for each that asks for an acknowledgement.
    pub fn send_all(&mut self, messages: Vec<(M, u16)>) -> io::Result<Vec<M>> {
        Ok(self.exchange(messages)?.messages)
    }

    /// Never a partial table, which a caller would take for deletions.
    pub fn dump(&mut self, message: M) -> io::Result<Vec<M>>
    where
        M: Clone,
    {
        for _ in 0..DUMP_ATTEMPTS {
            let answers = self.exchange(vec![(message.clone(), NLM_F_DUMP)])?;
            if !answers.interrupted {
                return Ok(answers.messages);
            }
        }
        Err(io::Error::other("the kernel's table changes faster than it can be read"))
    }

    fn exchange(&mut self, messages: Vec<(M, u16)>) -> io::Result<Answers<M>> {
        self.sequence = self.sequence.wrapping_add(1);
        let is_answered = |flags: u16| flags & NLM_F_ACK != 0 || flags & NLM_F_DUMP == NLM_F_DUMP;
        let mut awaited = messages.iter().filter(|(_, flags)| is_answered(*flags)).count();
        self.socket.send(&serialize(messages, self.sequence), 0)?;

        let mut answers = Answers { messages: Vec::new(), interrupted: false };
        while awaited > 0 {
            for bytes in split(&self.socket.recv_from_full()?.0) {
                let header = NetlinkBuffer::new(bytes);
                // Anything else is left over from a request that failed halfway.
                if header.sequence_number() != self.sequence {
                    continue;
                }
                answers.interrupted |= header.flags() & NLM_F_DUMP_INTR != 0;
                match NetlinkMessage::<M>::deserialize(bytes).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(message)) => answers.messages.push(message),
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => return Err(error.to_io()),
                    Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => {
                        awaited = awaited.saturating_sub(1)
                    }
                    Ok(_) => {}
                    // Another program's exotic device or rule must not hide the rest.
                    Err(error) => tracing::debug!("skipped a netlink message: {error}"),
                }
            }
        }
        Ok(answers)
    }
}

impl<M> AsFd for Netlink<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn serialize<M: NetlinkSerializable>(messages: Vec<(M, u16)>, sequence: u32) -> Vec<u8> {
    let mut datagram = Vec::new();
    for (message, flags) in messages {
        let mut message =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        message.header.flags = flags | NLM_F_REQUEST;
        message.header.sequence_number = sequence;
        message.finalize();
        let start = datagram.len();
        datagram.resize(start + message.buffer_len().next_multiple_of(4), 0);
        message.serialize(&mut datagram[start..]);
    }
    datagram
}

/// The messages of one datagram.
pub fn split(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = datagram.get(..length)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Treats the errors in `harmless` as success.
pub fn tolerate<T>(result: io::Result<T>, harmless: &[i32]) -> io::Result<()> {
    match result {
        Err(error) if !error.raw_os_error().is_some_and(|code| harmless.contains(&code)) => Err(error),
        _ => Ok(()),
    }
}
