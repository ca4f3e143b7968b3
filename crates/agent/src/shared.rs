//! What the control loop shares with the other threads, and how they reach it.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bootlace_cni::protocol::{Connected, NewPod, Reply};
use bootlace_datapath::bpf::Maps;
use bootlace_model::node::{Event, NodeState, Status};
use bootlace_model::services::HealthCheck;
use bootlace_model::versioned::Version;
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot, watch};

use crate::figures::Figures;

const INBOX_SIZE: usize = 1024;

pub type HealthChecks = std::collections::BTreeMap<u16, HealthCheck>;

pub enum Message {
    /// With the time of its arrival.
    Event(Event, Instant),
    /// CNI ADD, with the pod's network namespace.
    Add(NewPod, OwnedFd, oneshot::Sender<Reply<Connected>>),
    /// Asks whether pods can be connected, once all that the kernel has notified of is dealt with.
    Settle(oneshot::Sender<Reply<()>>),
}

pub struct Shared {
    /// Only the loop writes it. A first sync can hold it for seconds, so no asynchronous task may wait for it.
    pub node: RwLock<NodeState>,
    /// Empty until the programs are loaded.
    pub maps: OnceLock<Arc<Maps>>,
    pub inbox: mpsc::Sender<Message>,
    pub status: watch::Sender<Status>,
    pub figures: watch::Sender<Figures>,
    pub health_checks: watch::Sender<HealthChecks>,
    pub vip_reports: watch::Sender<Version>,
}

impl Shared {
    pub fn new(node: NodeState) -> (Arc<Self>, mpsc::Receiver<Message>) {
        let (inbox, receiver) = mpsc::channel(INBOX_SIZE);
        let (maps, status, figures, health_checks, vip_reports) = Default::default();
        (
            Arc::new(Self {
                node: RwLock::new(node),
                maps,
                inbox,
                status,
                figures,
                health_checks,
                vip_reports,
            }),
            receiver,
        )
    }

    /// Returns false once the loop has ended.
    pub async fn tell(&self, event: Event) -> bool {
        self.inbox.send(Message::Event(event, Instant::now())).await.is_ok()
    }

    /// Likewise, from a worker's thread. It must not hold [`Self::node`].
    pub fn tell_blocking(&self, event: Event) -> bool {
        self.inbox.blocking_send(Message::Event(event, Instant::now())).is_ok()
    }

    /// Tells the loop what `source` holds, now and after each change.
    pub fn relay<T: Clone + Send + Sync + 'static>(
        self: &Arc<Self>,
        mut source: watch::Receiver<T>,
        wrap: fn(T) -> Event,
    ) {
        let shared = self.clone();
        tokio::spawn(async move {
            loop {
                let current = source.borrow_and_update().clone();
                if !shared.tell(wrap(current)).await || source.changed().await.is_err() {
                    return;
                }
            }
        });
    }
}

/// Wakes the readers only if the value is new.
pub fn offer<T: PartialEq>(outlet: &watch::Sender<T>, value: T) {
    outlet.send_if_modified(|held| {
        let is_new = *held != value;
        *held = value;
        is_new
    });
}
