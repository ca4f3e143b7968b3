//! Runs one controller while this agent is the leader.

use std::collections::BTreeMap;
use std::time::Duration;

use bootlace_model::objects::Name;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use hyper::StatusCode;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::lease::Role;
use crate::api::Api;
use crate::link::Failure;

const RETRY: Duration = Duration::from_secs(2);
const QUEUE: usize = 64;

/// What is wrong, by the setting that turns the controller on.
pub type IpamProblems = BTreeMap<&'static str, Problem>;

pub trait Controller {
    const SETTING: &str;
    /// An event only says when to reconcile. Decisions are made from fresh lists.
    type Event;
    /// What a reconciliation saw, by which later events are filtered.
    type Observed;

    fn is_wanted(settings: &Settings) -> bool;
    fn watch(api: &Api, events: mpsc::Sender<Self::Event>);
    async fn reconcile(context: &Context) -> anyhow::Result<(Self::Observed, Option<Problem>)>;
    fn is_relevant(settings: &Settings, event: Self::Event, observed: &Self::Observed) -> bool;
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
        let (sender, mut events) = mpsc::channel(QUEUE);
        C::watch(self.api, sender);
        loop {
            match C::reconcile(self).await {
                Ok((observed, problem)) => {
                    self.report::<C>(problem);
                    while let Some(event) = events.recv().await
                        && !C::is_relevant(self.settings, event, &observed)
                    {}
                    while events.try_recv().is_ok() {}
                }
                Err(error) => {
                    if !error.downcast_ref().is_some_and(is_transient) {
                        self.report::<C>(Some(failed::<C>(&format!("{error:#}"))));
                    }
                    let _ = timeout(RETRY, async { while events.recv().await.is_some() {} }).await;
                }
            }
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
    matches!(failure, Failure::Connection(_))
        || [StatusCode::CONFLICT, StatusCode::NOT_FOUND].into_iter().any(|status| failure.is(status))
}

fn failed<C: Controller>(why: &str) -> Problem {
    Problem::new(
        Reason::PoolFailed,
        format!("nothing can be assigned from {}: {why}", C::SETTING),
        "if rights or versions differ from the chart's, run helm upgrade again",
    )
}
