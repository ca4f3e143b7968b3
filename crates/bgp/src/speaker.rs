//! Keeps a session with each router, in a task of its own.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::report::SessionReport;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::dial::dial;
use crate::{Advertisement, Config, Down, Session};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(4);

/// Dropping it ends the sessions without a word, so the routers keep the routes for a successor.
#[derive(Default)]
pub struct Speaker {
    peers: BTreeMap<IpAddr, Running>,
    changed: Arc<Notify>,
}

struct Running {
    config: Config,
    /// `None` makes the task cease.
    wanted: watch::Sender<Option<Arc<Advertisement>>>,
    report: watch::Receiver<SessionReport>,
    task: Option<AbortHandle>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl Speaker {
    pub fn set(&mut self, config: Config, advertisement: Arc<Advertisement>) {
        let address = config.peer.ip();
        if let Some(running) = self.peers.get(&address).filter(|running| running.config == config) {
            running.wanted.send_replace(Some(advertisement));
            return;
        }
        let (wanted, source) = watch::channel(Some(advertisement));
        let (outlet, report) = watch::channel(SessionReport::down(
            address,
            config.peer_asn,
            "it is connecting",
            "wait a moment",
        ));
        let task =
            Task { config: config.clone(), wanted: source, report: outlet, changed: self.changed.clone() };
        self.peers.insert(
            address,
            Running { config, wanted, report, task: Some(tokio::spawn(task.run()).abort_handle()) },
        );
    }

    /// Ends a session for another process to take it up.
    pub fn hand_over(&mut self, peer: IpAddr) {
        self.peers.remove(&peer);
    }

    /// Ends the other sessions for good.
    pub fn retain(&mut self, keep: impl Fn(IpAddr) -> bool) {
        for (_, mut running) in self.peers.extract_if(.., |peer, _| !keep(*peer)) {
            running.task = None;
            running.wanted.send_replace(None);
        }
    }

    pub fn sessions(&self) -> Vec<SessionReport> {
        self.peers.values().map(|running| running.report.borrow().clone()).collect()
    }

    /// Waits until [`Self::sessions`] may have changed.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}

struct Task {
    config: Config,
    wanted: watch::Receiver<Option<Arc<Advertisement>>>,
    report: watch::Sender<SessionReport>,
    changed: Arc<Notify>,
}

impl Task {
    async fn run(mut self) {
        let mut pause = FIRST_RETRY;
        while self.wanted.borrow().is_some() {
            let Err(Down { why, fix }) = self.converse().await;
            pause = if self.report.borrow().established { FIRST_RETRY } else { LAST_RETRY.min(2 * pause) };
            self.tell(SessionReport::down(self.config.peer.ip(), self.config.peer_asn, &why, fix));
            sleep(pause).await;
        }
    }

    async fn converse(&mut self) -> Result<Infallible, Down> {
        let (mut stream, began) = (dial(&self.config).await?, Instant::now());
        let local = stream.local_addr().map_err(|_| Down::of_closing(false))?.ip();
        let wanted = self.wanted.borrow_and_update().clone().ok_or(Down::of_closing(false))?;
        let mut session = Session::new(self.config.clone(), local, wanted, Duration::ZERO)?;
        let (mut buffer, mut outcome) = (vec![0; 16 * 1024], Ok(()));
        loop {
            let flushed = self.flush(&mut stream, &mut session).await;
            outcome.and(flushed)?;
            if session.is_established() {
                self.tell(session.report());
            }
            let wait =
                session.deadline().map_or(Duration::MAX, |deadline| deadline.saturating_sub(began.elapsed()));
            outcome = tokio::select! {
                // After a stall, what has come in counts before the hold timer does.
                biased;
                Ok(()) = self.wanted.changed() => match self.wanted.borrow_and_update().clone() {
                    Some(wanted) => session.advertise(wanted),
                    None => Err(session.cease()),
                },
                read = stream.read(&mut buffer) => match read {
                    Ok(size @ 1..) => session.receive(&buffer[..size], began.elapsed()),
                    _ => Err(Down::of_closing(session.is_established())),
                },
                () = sleep(wait) => Ok(()),
            };
            outcome = outcome.and_then(|()| session.tick(began.elapsed()));
        }
    }

    async fn flush(&self, stream: &mut TcpStream, session: &mut Session) -> Result<(), Down> {
        let patience = Duration::from_secs(self.config.hold_time.into());
        let written = timeout(patience, stream.write_all(&session.take_output())).await;
        let written =
            written.map_err(|_| Down::new("the router has stopped reading", "see the router's log"))?;
        written.map_err(|_| Down::of_closing(session.is_established()))
    }

    fn tell(&self, report: SessionReport) {
        if report != *self.report.borrow() {
            if report.established && !self.report.borrow().established {
                tracing::info!("BGP with {} is established", report.peer);
            }
            self.report.send_replace(report);
            self.changed.notify_one();
        }
    }
}
