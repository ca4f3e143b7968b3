//! The client of the local agent's socket.

use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::de::DeserializeOwned;

use crate::protocol::{Envelope, Refusal, Reply, Request, SOCKET, VERSION};

/// Long enough for a node that starts all its pods at once, and well below the kubelet's timeout.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("the Bootlace agent does not answer on {SOCKET} ({0}); see the log of its pod on this node")]
    Absent(#[source] io::Error),
    #[error("{SOCKET} is for root alone; run this with sudo")]
    NotRoot,
    #[error("the agent's answer cannot be read ({0}); use the binary of the agent's own release")]
    Unreadable(#[source] serde_json::Error),
    #[error(transparent)]
    Refused(Refusal),
}

pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T, AskError> {
    ask_about(request, None)
}

/// Also passes a network namespace by descriptor, so that the agent needs no access to the runtime's paths.
pub fn ask_about<T: DeserializeOwned>(request: &Request, netns: Option<BorrowedFd>) -> Result<T, AskError> {
    let answer = exchange(request, netns).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => AskError::NotRoot,
        _ => AskError::Absent(error),
    })?;
    serde_json::from_str::<Reply<T>>(&answer).map_err(AskError::Unreadable)?.map_err(AskError::Refused)
}

fn exchange(request: &Request, netns: Option<BorrowedFd>) -> io::Result<String> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, request })?;
    line.push(b'\n');

    let mut stream = UnixStream::connect(SOCKET)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    stream.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    let fds = netns.map(|fd| [fd.as_raw_fd()]);
    let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
    let sent = sendmsg::<()>(
        stream.as_raw_fd(),
        &[IoSlice::new(&line)],
        rights.as_slice(),
        MsgFlags::empty(),
        None,
    )?;
    stream.write_all(&line[sent..])?;

    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer)?;
    if answer.ends_with('\n') { Ok(answer) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
