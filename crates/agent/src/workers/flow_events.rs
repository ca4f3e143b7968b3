//! Reads the datapath's events, and passes them to the observer, which it never waits for.

use std::os::fd::AsFd;
use std::time::Duration;

use bootlace_datapath::bpf::{Events, Maps};
use bootlace_datapath::uptime;
use bootlace_flows::Batch;
use bootlace_model::node::Event;
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Stage};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc;

use super::enrich::{Enricher, PolicyLists};
use crate::shared::Shared;

/// The control loop may have to wait for this many events.
const BATCH: usize = 512;
/// Lets events gather, so that the kernel wakes this thread once for many.
const PAUSE: Duration = Duration::from_millis(100);
const LOSS_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// An event that has waited longer, for an agent to start, may be about an earlier owner of its address.
const TOO_OLD: Duration = Duration::from_secs(60);

pub fn run(observer: &mpsc::Sender<Batch>, maps: &Maps, shared: &Shared) {
    // Until then, pods and Services would go unnamed.
    while !shared.node.read().is_done(Stage::Sync) {
        std::thread::sleep(PAUSE);
    }
    match Events::open(maps) {
        Ok(ring) => Reader::new(ring).run(observer, shared),
        Err(error) => {
            let message = format!("flows are not recorded: {error:#}");
            let problem = Problem::new(Reason::NoFlows, message, "restart this node's agent");
            shared.tell_blocking(Event::Problems("flow-events", vec![problem]));
        }
    }
}

struct Reader {
    ring: Events,
    lists: PolicyLists,
    /// The kernel's count of lost events, as far as it has been passed on.
    lost_in_kernel: u64,
    /// Not passed on yet.
    lost_here: u64,
}

impl Reader {
    fn new(ring: Events) -> Self {
        Self { lost_in_kernel: ring.lost(), lost_here: 0, lists: PolicyLists::default(), ring }
    }

    fn run(mut self, observer: &mpsc::Sender<Batch>, shared: &Shared) {
        let mut next_loss_report = Duration::ZERO;
        while !observer.is_closed() {
            if self.losses().is_none() {
                // An interruption only makes for an empty round.
                let _ = poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            }
            std::thread::sleep(PAUSE);
            // A flood must not keep the losses from being told.
            let end = uptime() + LOSS_REPORT_INTERVAL;
            while self.pass_events_on(observer, shared) && uptime() < end {}
            if next_loss_report <= uptime() {
                self.pass_losses_on(observer);
                next_loss_report = uptime() + LOSS_REPORT_INTERVAL;
            }
        }
    }

    /// Returns whether more may be waiting.
    fn pass_events_on(&mut self, observer: &mpsc::Sender<Batch>, shared: &Shared) -> bool {
        let (mut events, oldest) = (Vec::new(), uptime().saturating_sub(TOO_OLD).as_nanos() as u64);
        let node = shared.node.read();
        let mut enricher = Enricher::new(&node, &mut self.lists);
        let has_more = self.ring.drain(BATCH, |event, payload| {
            match enricher.record(event).filter(|_| event.time >= oldest) {
                Some(record) if enricher.is_probe(&record) => {}
                Some(record) => events.push(bootlace_flows::Event { record, payload: payload.into() }),
                None => self.lost_here += 1,
            }
        });
        let count = events.len() as u64;
        if count > 0 && observer.try_send(Batch { events, ..Batch::default() }).is_err() {
            self.lost_here += count;
        }
        has_more
    }

    fn losses(&self) -> Option<Batch> {
        let lost_in_kernel = self.ring.lost().saturating_sub(self.lost_in_kernel);
        let losses = Batch { events: Vec::new(), lost_in_kernel, lost_in_queue: self.lost_here };
        (lost_in_kernel + self.lost_here > 0).then_some(losses)
    }

    fn pass_losses_on(&mut self, observer: &mpsc::Sender<Batch>) {
        let Some(losses @ Batch { lost_in_kernel, .. }) = self.losses() else { return };
        if observer.try_send(losses).is_ok() {
            self.lost_in_kernel += lost_in_kernel;
            self.lost_here = 0;
        }
    }
}
