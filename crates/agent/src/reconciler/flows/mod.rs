//! Reads the datapath's events and passes them to the observer, which it never waits for.

mod witness;

use std::time::Duration;

use bootlace_datapath::bpf::{Events, Maps};
use bootlace_flows::{Batch, Event};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use tokio::sync::mpsc;

use super::{Every, Reconciler};
use witness::{Places, PolicyLists, Witness};

const BATCH: usize = 512;
/// An event that has waited longer, for an agent to start, may be about an earlier holder of its address.
const TOO_OLD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct FlowState {
    tap: Option<Result<Tap, Problem>>,
    /// Cleared whenever the network is planned again.
    pub places: Option<Places>,
    lists: PolicyLists,
}

struct Tap {
    ring: Events,
    /// The kernel's count of lost events, as far as it has been passed on.
    lost_in_kernel: u64,
    /// Not passed on yet.
    lost_here: u64,
    loss_report: Every,
}

impl Reconciler {
    /// Only after the first full sync: until then, pods and Services would go unnamed.
    pub(super) fn pass_flows_on(&mut self, now: Duration) {
        let (Ok(kernel), Some(observer)) = (&self.kernel, &self.outlets.flows.batches) else { return };
        let FlowState { tap, places, lists } = &mut self.flows;
        if self.services.synced
            && let Ok(tap) = tap.get_or_insert_with(|| Tap::open(&kernel.maps))
        {
            let places = places.get_or_insert_with(|| Places::new(&self.cluster, &self.network.plan));
            tap.pass_events_on(Witness::new(&self.cluster, &self.leases, places, lists), observer, now);
            if tap.loss_report.is_due(now) {
                tap.pass_losses_on(observer);
            }
        }
    }

    pub(super) fn flow_warnings(&self) -> impl Iterator<Item = Problem> {
        let unopened = self.flows.tap.as_ref().and_then(|tap| tap.as_ref().err().cloned());
        self.outlets.flows.warnings.borrow().clone().into_iter().chain(unopened)
    }
}

impl Tap {
    fn open(maps: &Maps) -> Result<Self, Problem> {
        let ring = Events::open(maps).map_err(|error| {
            Problem::new(
                Reason::NoFlows,
                format!("flows are not recorded: {error:#}"),
                "restart this node's agent",
            )
        })?;
        let loss_report = Every::new(Duration::from_secs(1));
        Ok(Self { lost_in_kernel: ring.lost(), lost_here: 0, loss_report, ring })
    }

    fn pass_events_on(&mut self, mut witness: Witness, observer: &mpsc::Sender<Batch>, now: Duration) {
        // Returns how many found no room.
        let send = |events: Vec<bootlace_flows::Event>| {
            let count = events.len() as u64;
            let is_sent = count == 0 || observer.try_send(Batch { events, ..Batch::default() }).is_ok();
            if is_sent { 0 } else { count }
        };
        let (mut events, oldest) = (Vec::new(), now.saturating_sub(TOO_OLD).as_nanos() as u64);
        self.ring.drain(|event, payload| {
            match witness.record(event).filter(|_| event.time >= oldest) {
                Some(record) => events.push(Event { record, payload: payload.into() }),
                None => self.lost_here += 1,
            }
            if events.len() == BATCH {
                self.lost_here += send(std::mem::replace(&mut events, Vec::with_capacity(BATCH)));
            }
        });
        self.lost_here += send(events);
    }

    fn pass_losses_on(&mut self, observer: &mpsc::Sender<Batch>) {
        let lost_in_kernel = self.ring.lost().saturating_sub(self.lost_in_kernel);
        let losses = Batch { events: Vec::new(), lost_in_kernel, lost_in_queue: self.lost_here };
        if lost_in_kernel + self.lost_here > 0 && observer.try_send(losses).is_ok() {
            self.lost_in_kernel += lost_in_kernel;
            self.lost_here = 0;
        }
    }
}
