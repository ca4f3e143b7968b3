//! Runs one controller while this agent is the leader.

use std::collections::BTreeMap;
use std::time::Duration;

use bootlace_model::objects::Name;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use hyper::StatusCode;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::lease::Role;
use crate::api::Api;
use crate::link::Failure;

const RETRY: Duration = Duration::from_secs(2);
/// So that a burst of changes costs few reconciliations.
const BATCH_TIME: Duration = Duration::from_millis(20);
const QUEUE: usize = 1024;

/// What is wrong, by the setting that turns the controller on.
pub type IpamProblems = BTreeMap<&'static str, Problem>;

pub trait Controller: Sized {
    const SETTING: &str;
    type Event;

    fn is_wanted(settings: &Settings) -> bool;
    /// Starts its watches.
    async fn start(context: &Context, events: mpsc::Sender<Self::Event>) -> anyhow::Result<Self>;
    /// Returns whether the event calls for a reconciliation.
    fn observe(&mut self, settings: &Settings, event: Self::Event) -> bool;
    async fn reconcile(&mut self, context: &Context) -> anyhow::Result<Outcome>;
}

pub enum Outcome {
    Done(Option<Problem>),
    /// Someone else has written the ledger, who may have known newer objects. The controller starts afresh.
    Overtaken,
}

pub struct Context<'a> {
    pub api: &'a Api,
    /// The agent's namespace and node.
    pub identity: &'a Name,
    pub settings: &'a Settings,
    pub problems: &'a watch::Sender<IpamProblems>,
}

impl Context<'_> {
    /// Returns at once if the controller is not wanted.
    pub async fn run<C: Controller>(&self, election: Option<watch::Receiver<Role>>) {
        let Some(mut election) = election.filter(|_| C::is_wanted(self.settings)) else {
            return self.report::<C>(None);
        };
        loop {
            let role = election.borrow_and_update().clone();
            self.report::<C>(if let Role::Forbidden(why) = &role { Some(failed::<C>(why)) } else { None });
            tokio::select! {
                () = self.lead::<C>(), if role == Role::Leader => {}
                changed = election.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn lead<C: Controller>(&self) {
        loop {
            let (sender, events) = mpsc::channel(QUEUE);
            match C::start(self, sender).await {
                Ok(controller) => self.follow(controller, events).await,
                Err(error) => {
                    self.report_failure::<C>(&error);
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Returns when the controller is overtaken.
    async fn follow<C: Controller>(&self, mut controller: C, mut events: mpsc::Receiver<C::Event>) {
        loop {
            let pause = match controller.reconcile(self).await {
                Ok(Outcome::Overtaken) => return,
                Ok(Outcome::Done(problem)) => {
                    self.report::<C>(problem);
                    while let Some(event) = events.recv().await
                        && !controller.observe(self.settings, event)
                    {}
                    BATCH_TIME
                }
                Err(error) => {
                    self.report_failure::<C>(&error);
                    RETRY
                }
            };
            let until = Instant::now() + pause;
            while let Ok(Some(event)) = timeout_at(until, events.recv()).await {
                controller.observe(self.settings, event);
            }
        }
    }

    fn report_failure<C: Controller>(&self, error: &anyhow::Error) {
        if !error.downcast_ref().is_some_and(is_transient) {
            self.report::<C>(Some(failed::<C>(&format!("{error:#}"))));
        }
    }

    fn report<C: Controller>(&self, problem: Option<Problem>) {
        self.problems.send_if_modified(|all| {
            let before = all.remove(C::SETTING);
            all.extend(problem.clone().map(|problem| (C::SETTING, problem)));
            before != problem
        });
    }
}

fn is_transient(failure: &Failure) -> bool {
    matches!(failure, Failure::Connection(_)) || is_outdated(failure)
}

/// Whether a write failed because its object has changed or gone.
pub fn is_outdated(failure: &Failure) -> bool {
    [StatusCode::CONFLICT, StatusCode::NOT_FOUND].into_iter().any(|status| failure.is(status))
}

fn failed<C: Controller>(why: &str) -> Problem {
    Problem::new(
        Reason::PoolFailed,
        format!("nothing can be assigned from {}: {why}", C::SETTING),
        "if rights or versions differ from the chart's, run helm upgrade again",
    )
}
