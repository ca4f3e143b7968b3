//! Runs the plans and the controllers until none has anything left to do.

use std::time::Duration;

use bootlace_datapath::net::Network;
use bootlace_datapath::uptime;
use bootlace_model::node::{Conditions, Event, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Stage};

use crate::controllers::{Backoff, Context, Early, Kernel, Runner};
use crate::notifications::Sources;
use crate::store::checkpoint;
use crate::workers::Workers;

/// A controller's writes are inputs of others, so a change takes a few rounds. More mean a fight.
const MAX_ROUNDS: usize = 6;
const DRIFT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the API server has to list everything before the last run's state is taken up.
const RESTORE_AFTER: Duration = Duration::from_secs(1);

pub struct Engine {
    pub network: Network,
    pub sources: Sources,
    runners: Vec<Runner>,
    workers: Workers,
    /// Until the kernel has taken the programs.
    early: Option<Early>,
    kernel_retry: Backoff,
    restore_at: Option<Duration>,
    next_drift_check: Duration,
    drift_checks: usize,
}

impl Engine {
    pub fn new(
        network: Network,
        sources: Sources,
        runners: Vec<Runner>,
        early: Early,
        workers: Workers,
    ) -> Self {
        Self {
            network,
            sources,
            runners,
            workers,
            early: Some(early),
            kernel_retry: Backoff::default(),
            restore_at: None,
            next_drift_check: Duration::ZERO,
            drift_checks: 0,
        }
    }

    /// Starts the controllers and workers that need the programs, or reports why not and tries again later.
    pub fn adopt(&mut self, node: &mut NodeState, kernel: anyhow::Result<Kernel>) {
        let now = uptime();
        let started = kernel.and_then(|kernel| {
            self.workers.start(&kernel.maps, node)?;
            self.runners
                .extend(self.early.take().map(|early| kernel.into_runners(early)).unwrap_or_default());
            self.runners.iter_mut().for_each(|runner| runner.register(node, now));
            self.restore_at = Some(now + RESTORE_AFTER);
            Ok(())
        });
        self.kernel_retry.record(started.is_err(), now);
        let fix = "use Linux 5.10 or later with that feature; docs/limits.md lists all that Bootlace needs";
        let outcome =
            started.map_err(|error| Problem::new(Reason::KernelUnsupported, format!("{error:#}"), fix));
        node.handle(Event::Reconciled("kernel", Stage::Kernel, Conditions::from(outcome)), now);
    }

    /// Returns false if work is left.
    pub fn converge(&mut self, node: &mut NodeState) -> bool {
        self.run_timers(node);
        self.refresh(node);
        if self.next_drift_check <= uptime() {
            self.check_drift(node);
        }
        for _ in 0..MAX_ROUNDS {
            self.run_controllers(node);
            let now = uptime();
            node.advance(now).into_iter().for_each(|action| self.workers.perform(action, node));
            node.plan(now);
            if self.next_run(node).is_none_or(|at| at > now) {
                return true;
            }
        }
        false
    }

    /// Brings the model of the host, and the plans, up to date.
    pub fn refresh(&mut self, node: &mut NodeState) {
        self.sources.drain(&mut node.host, &mut self.network);
        node.plan(uptime());
    }

    pub fn next_deadline(&self, node: &NodeState) -> Duration {
        let timers = [self.next_run(node), node.next_deadline(), self.kernel_retry.at, self.restore_at];
        timers.into_iter().flatten().fold(self.next_drift_check, Duration::min)
    }

    fn next_run(&self, node: &NodeState) -> Option<Duration> {
        self.runners.iter().filter_map(|runner| runner.due_at(node, &self.sources.notified)).min()
    }

    fn run_timers(&mut self, node: &mut NodeState) {
        let now = uptime();
        if self.kernel_retry.at.is_some_and(|at| at <= now) {
            let kernel = Kernel::open(&node.settings);
            self.adopt(node, kernel);
        }
        if self.restore_at.take_if(|at| *at <= now).is_some() && node.cluster.unlisted().is_some() {
            match checkpoint::load(&self.workers.map_ids()) {
                Ok(Some(checkpoint)) => {
                    tracing::info!(
                        "going on from the last run's state until the API server has listed everything"
                    );
                    node.handle(Event::Restored(Box::new(checkpoint)), now);
                }
                Ok(None) => {}
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
    }

    fn run_controllers(&mut self, node: &mut NodeState) {
        for position in 0..self.runners.len() {
            let (runner, notified, now) = (&mut self.runners[position], &self.sources.notified, uptime());
            if runner.due_at(node, notified).is_some_and(|at| at <= now) {
                let mut events = Vec::new();
                runner.run(
                    &mut Context { node, notified, network: &mut self.network, events: &mut events },
                    now,
                );
                events.into_iter().for_each(|event| node.handle(event, now));
                // The kernel has queued its notifications by now, so the next controller sees what this one did.
                self.refresh(node);
            }
        }
    }

    fn check_drift(&mut self, node: &NodeState) {
        self.sources.watch_directories(&node.settings.cni);
        let mut cx = Context {
            node,
            notified: &self.sources.notified,
            network: &mut self.network,
            events: &mut Vec::new(),
        };
        self.runners.iter_mut().for_each(|runner| runner.check_drift(&mut cx, self.drift_checks));
        self.drift_checks += 1;
        self.next_drift_check = uptime() + DRIFT_CHECK_INTERVAL;
    }
}
