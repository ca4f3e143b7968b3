//! Traffic that runs in the background while a test disturbs the cluster.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Answer, Connection, Netns, Transport, wait_for};

const PAYLOAD: &[u8] = &[7; 1000];
/// Between two exchanges on one path.
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    /// Nothing is tried twice, so one lost datagram fails.
    NoLoss,
    /// Packets may be lost for a while, but nothing is reset or refused.
    NoReset,
    /// Nothing ever answers.
    Denied,
}

/// A client and an address. It keeps a TCP stream and a UDP flow open, and makes new ones all the time.
struct Path {
    net: Netns,
    target: SocketAddr,
    expect: Expect,
    /// Each with the name of its server.
    open: Vec<(Connection, String)>,
}

impl Path {
    fn open(net: &Netns, target: SocketAddr, expect: Expect) -> Result<Self> {
        let mut path = Self { net: net.clone(), target, expect, open: Vec::new() };
        for transport in [Tcp, Udp].into_iter().filter(|_| expect != Expect::Denied) {
            let mut connection = path.connect(transport)?;
            let server = expect.answer(|| connection.exchange(PAYLOAD))?.server;
            path.open.push((connection, server));
        }
        Ok(path)
    }

    fn connect(&self, transport: Transport) -> io::Result<Connection> {
        let timeout = match (self.expect, transport) {
            // How long an answer may take on a busy machine.
            (Expect::NoLoss, _) => Duration::from_secs(15),
            (Expect::NoReset, Udp) => Duration::from_secs(1),
            (Expect::NoReset, _) => Duration::from_secs(90),
            (Expect::Denied, _) => INTERVAL,
        };
        self.net.with_timeout(timeout).connect(transport, self.target)
    }

    fn exercise(&mut self) -> Result<()> {
        for ((connection, server), transport) in self.open.iter_mut().zip([Tcp, Udp]) {
            // TCP retransmits by itself.
            let expect = if transport == Tcp { Expect::NoLoss } else { self.expect };
            let answer = expect.answer(|| connection.exchange(PAYLOAD));
            let now = answer.with_context(|| format!("on an open {transport:?} connection"))?.server;
            ensure!(now == *server, "an open {transport:?} connection moved from {server} to {now}");
        }
        for transport in [Tcp, Udp] {
            let ask = || self.connect(transport)?.exchange(b"?");
            if self.expect != Expect::Denied {
                self.expect.answer(ask).with_context(|| format!("on a new {transport:?} connection"))?;
            } else if let outcome = ask()
                && !outcome.as_ref().is_err_and(is_loss)
            {
                bail!("{transport:?} was not dropped: {outcome:?}");
            }
        }
        Ok(())
    }
}

impl Expect {
    fn answer(self, mut ask: impl FnMut() -> io::Result<Answer>) -> Result<Answer> {
        Ok(wait_for("the path to come back", || match ask() {
            Err(error) if self == Self::NoReset && is_loss(&error) => Err(error.into()),
            outcome => Ok(outcome),
        })??)
    }
}

fn is_loss(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable)
}

/// One thread for each path, so that a stalled path hides nothing on the others. They end when this is dropped.
#[derive(Default)]
pub struct Traffic {
    shared: Arc<Shared>,
    /// How often each path has been exercised.
    rounds: Vec<Arc<AtomicU32>>,
}

#[derive(Default)]
struct Shared {
    stopped: AtomicBool,
    failure: OnceLock<String>,
}

impl Traffic {
    /// The target must already answer, or be denied.
    pub fn add(&mut self, client: &str, net: &Netns, target: SocketAddr, expect: Expect) -> Result<()> {
        let name = format!("from {client} to {target}");
        let mut path = Path::open(net, target, expect).context(name.clone())?;
        let (shared, rounds) = (self.shared.clone(), Arc::<AtomicU32>::default());
        self.rounds.push(rounds.clone());
        thread::spawn(move || {
            while !shared.stopped.load(Relaxed) {
                if let Err(error) = path.exercise() {
                    shared.failure.get_or_init(|| format!("{name}: {error:#}"));
                    return;
                }
                rounds.fetch_add(1, Relaxed);
                sleep(INTERVAL);
            }
        });
        Ok(())
    }

    /// Runs `step`, and fails unless every path behaved as expected during it and once more afterwards.
    pub fn survives<T>(&self, name: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let counts = || self.rounds.iter().map(|rounds| rounds.load(Relaxed)).collect::<Vec<_>>();
        let began = Instant::now();
        let value = step().with_context(|| name.to_owned())?;
        let at_end = counts();
        wait_for(&format!("traffic after {name}"), || {
            let has_run_again = counts().iter().zip(&at_end).all(|(now, then)| *now > then + 1);
            ensure!(has_run_again || self.shared.failure.get().is_some(), "a path has stalled");
            Ok(())
        })?;
        if let Some(failure) = self.shared.failure.get() {
            bail!("traffic failed during {name}, {failure}");
        }
        println!("traffic survived {name} ({:.0?})", began.elapsed());
        Ok(value)
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
    }
}
