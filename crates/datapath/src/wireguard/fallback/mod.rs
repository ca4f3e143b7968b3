//! WireGuard for kernels that lack it: boringtun between a TUN device and a UDP socket.
//!
//! One thread encrypts, one decrypts, and one does the handshakes and timers, so that neither delays traffic.
//! The kernel hands over, and takes back, up to 64 KiB of one TCP connection in each system call.

mod gate;
mod handshakes;
mod inbound;
mod offload;
mod outbound;
mod peers;
mod udp;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, PoisonError, RwLock, mpsc};
use std::thread::{self, JoinHandle};

use bootlace_model::host::Device;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Config, PrivateKey};
use crate::net::tun;
use peers::Peers;
use udp::Udp;

/// Holds any packet, with the headers of either side.
const BUFFER_SIZE: usize = (1 << 16) + 128;
/// How many reads may pass before what they gave is sent on.
const ROUND: usize = 64;
const HANDSHAKE_BACKLOG: usize = 1024;

pub struct Fallback {
    device: u32,
    port: u16,
    shared: Arc<Shared>,
    /// Closing it ends the threads.
    stop: Option<PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    tun: File,
    udp: Udp,
    peers: RwLock<Arc<Peers>>,
    stopped: PipeReader,
}

impl Fallback {
    pub fn start(device: &Device, key: &PrivateKey, config: &Config) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let shared = Arc::new(Shared {
            udp: Udp::bind(config.port)?,
            tun: tun::open(&device.name)?,
            peers: RwLock::new(Peers::new(key, config, None).into()),
            stopped,
        });
        let mut fallback =
            Self { device: device.index, port: config.port, shared, stop: Some(stop), threads: Vec::new() };
        let (handshakes, waiting) = mpsc::sync_channel(HANDSHAKE_BACKLOG);
        fallback.spawn("wg-encrypt", outbound::run)?;
        fallback.spawn("wg-decrypt", move |shared| inbound::run(shared, &handshakes))?;
        fallback.spawn("wg-handshakes", move |shared| handshakes::run(shared, &waiting))?;
        Ok(fallback)
    }

    pub fn serves(&self, device: u32, port: u16) -> bool {
        (self.device, self.port) == (device, port) && !self.threads.iter().any(JoinHandle::is_finished)
    }

    pub fn configure(&self, key: &PrivateKey, config: &Config) {
        let peers = Peers::new(key, config, Some(&self.shared.peers()));
        *self.shared.peers.write().unwrap_or_else(PoisonError::into_inner) = peers.into();
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce(&Shared) + Send + 'static) -> io::Result<()> {
        let shared = self.shared.clone();
        self.threads.push(thread::Builder::new().name(name.into()).spawn(move || work(&shared))?);
        Ok(())
    }
}

impl Drop for Fallback {
    /// Waits, so that the port and the device are free afterwards.
    fn drop(&mut self) {
        self.stop = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn peers(&self) -> Arc<Peers> {
        self.peers.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Blocks until `source` can be read. Returns false if it is time to stop.
    fn wait_for(&self, source: BorrowedFd) -> bool {
        let mut watched = [self.stopped.as_fd(), source].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // After an interruption the caller finds nothing to read, and comes back.
        let _ = poll(&mut watched, PollTimeout::NONE);
        watched[0].any() == Some(false)
    }
}
