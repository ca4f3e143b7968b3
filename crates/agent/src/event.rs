//! What can wake the reconciler, and the relays that tell it.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bootlace_cni::protocol::{Attachment, Connected, NewPod, Reply};
use bootlace_datapath::net::HostChanges;
use bootlace_model::objects::Update;
use bootlace_model::report::ApiState;
use bootlace_model::report::Problem;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::MissedTickBehavior;

const TICK: Duration = Duration::from_millis(100);
/// Changes to the host's network come in bursts, a pod's own among them.
const SETTLING_TIME: Duration = Duration::from_millis(100);

pub type Events = mpsc::Sender<Event>;

pub enum Event {
    /// With the time of its arrival.
    Cluster(Box<Update>, Instant),
    Api(ApiState),
    Settings(Box<crate::settings::Current>),
    PoolProblems(Vec<Problem>),
    /// The `healthCheckNodePort`s that cannot be opened.
    PortProblems(Vec<Problem>),
    Vips(crate::vip::Findings),
    HostChanged,
    Tick,
    Call(Call, oneshot::Sender<Reply<Option<Connected>>>),
}

/// What the CNI plugin wants done.
pub enum Call {
    Add(NewPod, OwnedFd),
    Check(Attachment, OwnedFd),
    /// The veth is gone already.
    Release(Attachment),
    Keep(Vec<Attachment>),
    Ready,
}

pub fn relay_updates(mut updates: mpsc::Receiver<Update>, events: &Events) {
    let events = events.clone();
    tokio::spawn(async move {
        while let Some(update) = updates.recv().await
            && events.send(Event::Cluster(Box::new(update), Instant::now())).await.is_ok()
        {}
    });
}

pub fn relay_state<T: Clone + Send + Sync + 'static>(
    mut state: watch::Receiver<T>,
    events: &Events,
    wrap: fn(T) -> Event,
) {
    let events = events.clone();
    tokio::spawn(async move {
        loop {
            let current = state.borrow_and_update().clone();
            if events.send(wrap(current)).await.is_err() || state.changed().await.is_err() {
                return;
            }
        }
    });
}

pub fn relay_host_changes(events: &Events) -> io::Result<()> {
    let (mut changes, events) = (HostChanges::subscribe()?, events.clone());
    let relay = move || {
        while !events.is_closed() {
            changes.wait();
            std::thread::sleep(SETTLING_TIME);
            changes.skip_pending();
            let _ = events.blocking_send(Event::HostChanged);
        }
    };
    std::thread::Builder::new().name("host-changes".into()).spawn(relay).map(drop)
}

pub fn keep_time(events: &Events) {
    let events = events.clone();
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while events.send(Event::Tick).await.is_ok() {
            ticks.tick().await;
        }
    });
}
