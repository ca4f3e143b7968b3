//! A stream of marked datagrams, and a capture on the switch that looks for the mark.

use std::io::Read;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use bootlace_lab::{Lab, Netns, wait_for};
use etherparse::{LaxSlicedPacket, TransportSlice};
use nix::libc::ETH_P_ALL;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

const MARKER: &[u8] = b"for pods' eyes only";
const WIREGUARD_PORT: u16 = 51871;
/// Traffic between `outside` and a node is not encrypted.
const OUTSIDE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 200];
const PAUSE: Duration = Duration::from_millis(20);

/// Its threads end with it.
pub struct Capture(Arc<Seen>);

#[derive(Default)]
struct Seen {
    senders: Mutex<Vec<(Socket, SocketAddr)>>,
    encrypted: AtomicU64,
    /// The first frame that had the mark.
    leak: Mutex<Option<String>>,
    rounds: AtomicU64,
    /// How often the capture has found nothing left to read.
    emptied: AtomicU64,
}

impl Capture {
    pub fn start(lab: &Lab) -> Result<Self> {
        let all = Protocol::from(i32::from((ETH_P_ALL as u16).to_be()));
        let mut tap = lab.switch().net()?.unhooked().socket(Domain::PACKET, Type::RAW, all)?;
        tap.set_nonblocking(true)?;
        setsockopt(&tap, sockopt::RcvBufForce, &(64 << 20))?;
        let seen = Arc::new(Seen::default());
        let (for_the_tap, for_the_senders) = (Arc::downgrade(&seen), Arc::downgrade(&seen));
        thread::spawn(move || {
            let mut frame = vec![0; 1 << 16];
            while let Some(seen) = for_the_tap.upgrade() {
                match tap.read(&mut frame) {
                    Ok(length) => seen.inspect(&frame[..length]),
                    Err(_) => {
                        seen.emptied.fetch_add(1, Ordering::Relaxed);
                        thread::sleep(PAUSE);
                    }
                }
            }
        });
        thread::spawn(move || {
            while let Some(seen) = for_the_senders.upgrade() {
                // Errors do not matter: only the capture is checked.
                for (socket, target) in &*seen.senders.lock().unwrap() {
                    let _ = socket.send_to(MARKER, &(*target).into());
                }
                seen.rounds.fetch_add(1, Ordering::Relaxed);
                thread::sleep(PAUSE);
            }
        });
        Ok(Self(seen))
    }

    /// Sends to each target from now on, whether or not it exists yet.
    pub fn send(&self, from: &Netns, targets: &[SocketAddr]) -> Result<()> {
        for target in targets {
            let socket = from.socket(Domain::for_address(*target), Type::DGRAM, Protocol::UDP)?;
            socket.set_nonblocking(true)?;
            self.0.senders.lock().unwrap().push((socket, *target));
        }
        Ok(())
    }

    /// Lets every sender send some more, and checks all that has crossed the switch so far.
    pub fn ensure_no_leak(&self, during: &str) -> Result<()> {
        self.catch_up()?;
        let leak = self.0.leak.lock().unwrap();
        ensure!(leak.is_none(), "cleartext during {during}: {}", leak.as_deref().unwrap_or_default());
        Ok(())
    }

    pub fn has_seen_the_mark(&self) -> bool {
        self.0.leak.lock().unwrap().is_some()
    }

    pub fn forget_the_mark(&self) -> Result<()> {
        self.catch_up()?;
        *self.0.leak.lock().unwrap() = None;
        Ok(())
    }

    pub fn encrypted_frames(&self) -> u64 {
        self.0.encrypted.load(Ordering::Relaxed)
    }

    /// Waits for ten more rounds of the senders, and then until the capture has read all that they sent.
    fn catch_up(&self) -> Result<()> {
        for (what, counter, more) in [("senders", &self.0.rounds, 10), ("capture", &self.0.emptied, 2)] {
            let enough = counter.load(Ordering::Relaxed) + more;
            wait_for(what, || {
                ensure!(counter.load(Ordering::Relaxed) >= enough, "too slow");
                Ok(())
            })?;
        }
        Ok(())
    }
}

impl Seen {
    fn inspect(&self, frame: &[u8]) {
        let packet = LaxSlicedPacket::from_ethernet(frame).ok();
        match packet.as_ref().and_then(|packet| packet.transport.as_ref()) {
            // The kubelets' and agents' TLS is most of what passes, and the mark is only ever sent over UDP.
            Some(TransportSlice::Tcp(_)) => return,
            Some(TransportSlice::Udp(udp)) if udp.destination_port() == WIREGUARD_PORT => {
                self.encrypted.fetch_add(1, Ordering::Relaxed);
            }
            _ => {}
        }
        let is_outsides = frame.chunks(6).take(2).any(|mac| mac == OUTSIDE_MAC);
        if !is_outsides && frame.windows(MARKER.len()).any(|bytes| bytes == MARKER) {
            self.leak.lock().unwrap().get_or_insert_with(|| format!("{frame:02x?}"));
        }
    }
}
