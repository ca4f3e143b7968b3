//! Decides when each controller runs.

use std::time::Duration;

use bootlace_model::node::{Conditions, Event, NodeState, Progress};
use bootlace_model::report::Stage;
use bootlace_model::versioned::Seen;

use super::controller::{Context, Controller};
use crate::notifications::Notified;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(8);

pub struct Runner {
    name: &'static str,
    stage: Stage,
    /// It runs only while the controllers of these names have their work done.
    after: &'static [&'static str],
    controller: Box<dyn Controller>,
    seen: Seen,
    retry: Backoff,
}

impl Runner {
    pub fn new(name: &'static str, stage: Stage, controller: impl Controller + 'static) -> Self {
        let controller = Box::new(controller);
        Self { name, stage, after: &[], controller, seen: Seen::default(), retry: Backoff::default() }
    }

    pub fn after(self, after: &'static [&'static str]) -> Self {
        Self { after, ..self }
    }

    /// Makes its stage wait for its next run, which is then due.
    pub fn register(&mut self, node: &mut NodeState, now: Duration) {
        self.seen = Seen::default();
        node.handle(Event::Reconciled(self.name, self.stage, Conditions::waiting()), now);
    }

    /// `None` if nothing calls for a run. Zero if its inputs have changed.
    pub fn due_at(&self, node: &NodeState, notified: &Notified) -> Option<Duration> {
        let is_current = self.seen.is(self.controller.inputs(node, notified));
        if is_current { self.retry.at } else { Some(Duration::ZERO) }.filter(|_| self.may_run(node))
    }

    pub fn run(&mut self, cx: &mut Context, now: Duration) {
        self.seen.update(self.controller.inputs(cx.node, cx.notified));
        let conditions = self.controller.reconcile(cx);
        self.retry.record(conditions.has_errors(), now);
        cx.events.push(Event::Reconciled(self.name, self.stage, conditions));
    }

    pub fn check_drift(&mut self, cx: &mut Context, turn: usize) {
        let is_settled =
            self.retry.at.is_none() && self.seen.is(self.controller.inputs(cx.node, cx.notified));
        if is_settled && self.may_run(cx.node) && self.controller.has_drifted(cx, turn) {
            tracing::debug!("controller {} found a difference", self.name);
            self.seen = Seen::default();
        }
    }

    fn may_run(&self, node: &NodeState) -> bool {
        node.may_reconcile(self.stage)
            && self.after.iter().all(|name| node.progress_of(name) == Some(&Progress::Done))
    }
}

/// Doubles the wait after each failure.
#[derive(Default)]
pub struct Backoff {
    /// `None` after a success.
    pub at: Option<Duration>,
    wait: Duration,
}

impl Backoff {
    pub fn record(&mut self, has_failed: bool, now: Duration) {
        self.wait = if has_failed { (2 * self.wait).clamp(FIRST_RETRY, LAST_RETRY) } else { Duration::ZERO };
        self.at = has_failed.then_some(now + self.wait);
    }
}

#[test]
fn the_wait_doubles_up_to_a_limit_and_a_success_resets_it() {
    let mut backoff = Backoff::default();
    let mut after = |has_failed| {
        backoff.record(has_failed, Duration::ZERO);
        backoff.at.map(|at| at.as_millis())
    };
    assert_eq!([true; 9].map(&mut after), [100, 200, 400, 800, 1600, 3200, 6400, 8000, 8000].map(Some));
    assert_eq!([false, true].map(after), [None, Some(100)]);
}

#[test]
fn a_controller_that_has_run_is_due_again_once_its_stage_waits_for_it() {
    use bootlace_model::objects::Name;
    use bootlace_model::settings::{Live, resolve};

    let settings = resolve("{}", Live::Unlisted, None).0;
    let mut node = NodeState::new(Name::new("", "n1"), settings, Default::default(), Default::default());
    let (mut runner, notified) =
        (Runner::new("any", Stage::Kernel, super::tunnels::Tunnels), Notified::default());
    runner.seen.update(runner.controller.inputs(&node, &notified));
    assert_eq!(runner.due_at(&node, &notified), None);

    runner.register(&mut node, Duration::ZERO);
    assert_eq!(runner.due_at(&node, &notified), Some(Duration::ZERO));
}
