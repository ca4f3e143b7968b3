//! The agent's end of the socket on which the CNI plugin and `status --local` ask.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bootlace_cni::protocol::{Envelope, MAX_REQUEST, Refusal, Request, VERSION};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use crate::cni;
use crate::shared::Shared;

const PATIENCE: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Each of `listeners` replaces the one before, whose file was deleted.
pub async fn run(
    mut listeners: mpsc::UnboundedReceiver<std::os::unix::net::UnixListener>,
    shared: Arc<Shared>,
) {
    let mut next = listeners.recv().await;
    while let Some(Ok(listener)) = next.map(UnixListener::from_std) {
        next = tokio::select! {
            next = listeners.recv() => next,
            () = accept(listener, &shared) => None,
        };
    }
}

async fn accept(listener: UnixListener, shared: &Arc<Shared>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(stream, shared.clone()))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn converse(mut stream: UnixStream, shared: Arc<Shared>) {
    let reply = match tokio::time::timeout(PATIENCE, read_request(&stream)).await {
        Ok(Ok((request, netns))) => tokio::task::spawn_blocking(move || cni::answer(request, netns, &shared))
            .await
            .unwrap_or_else(|error| Err(Refusal::for_now(error.to_string()))),
        Ok(Err(error)) => Err(Refusal::for_good(format!("{error:#}"))),
        Err(_) => return,
    };
    // A plugin that has given up is followed by a DEL.
    let _ = stream.write_all(format!("{}\n", json!(reply)).as_bytes()).await;
}

async fn read_request(stream: &UnixStream) -> anyhow::Result<(Request, Option<OwnedFd>)> {
    ensure!(stream.peer_cred()?.uid() == 0, "only root may ask");
    let (mut line, mut descriptors) = (Vec::new(), Vec::new());
    while !line.ends_with(b"\n") {
        let read =
            stream.async_io(Interest::READABLE, || receive(stream, &mut line, &mut descriptors)).await?;
        ensure!(read > 0, "the request is cut short");
        ensure!(line.len() <= MAX_REQUEST, "the request is over the limit of 1 MiB");
    }
    let envelope: Envelope<Value> = serde_json::from_slice(&line).context("the request is unreadable")?;
    ensure!(
        envelope.version == VERSION,
        "this agent speaks version {VERSION} of the protocol, not {}",
        envelope.version
    );
    Ok((
        serde_json::from_value(envelope.request).context("this agent does not know the request")?,
        descriptors.pop(),
    ))
}

#[expect(unsafe_code, reason = "nix returns received descriptors as plain numbers")]
fn receive(stream: &UnixStream, line: &mut Vec<u8>, descriptors: &mut Vec<OwnedFd>) -> io::Result<usize> {
    let (mut chunk, mut control) = ([0; 4096], nix::cmsg_space!([RawFd; 1]));
    let mut buffers = [IoSliceMut::new(&mut chunk)];
    let message =
        recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just installed these descriptors for us, and nothing else knows them.
            descriptors.extend(received.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    let length = message.bytes;
    line.extend_from_slice(&chunk[..length]);
    Ok(length)
}
