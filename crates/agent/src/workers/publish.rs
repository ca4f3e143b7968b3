//! Tells the API server the node's status. Writes only on change, and retries until done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bootlace_cluster::Api;
use bootlace_model::node::Status;
use bootlace_model::reason::Severity;
use bootlace_model::report::{Problem, Report, Subject};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::Identity;

/// Between rounds, so that a burst of changes costs one write.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);
/// How long a problem that every start-up passes through must last to deserve an Event.
const PATIENCE: Duration = Duration::from_secs(20);

/// Paces a write whose effect comes back through a watch, which takes a moment.
struct Echoed<T>(Option<(T, Instant)>);

impl<T: PartialEq + Clone> Echoed<T> {
    fn is_due(&mut self, wanted: &T) -> bool {
        let recent = self.0.as_ref().is_some_and(|(written, at)| written == wanted && at.elapsed() < RETRY);
        if !recent {
            self.0 = Some((wanted.clone(), Instant::now()));
        }
        !recent
    }
}

pub async fn run(api: Api, Identity { node, pod }: Identity, mut source: watch::Receiver<Status>) {
    let node = &*node.name;
    let (mut claims, mut conditions, mut published) = (Echoed(None), Echoed(None), Report::default());
    // When each Event is due; `None` once it is sent.
    let mut events: BTreeMap<(Subject, Problem), Option<Instant>> = BTreeMap::new();
    let mut failures = Failures::default();
    let mut reachable = api.state();

    while reachable.wait_for(|state| state.path.is_ok()).await.is_ok() {
        let status = source.borrow_and_update().clone();
        if let Some(claim) = status.claim.as_ref().filter(|claim| claims.is_due(*claim)) {
            failures.note("the Node's annotations", api.publish_claim(node, claim).await);
        }
        if let Some((condition, message)) = status.condition.as_ref().filter(|it| conditions.is_due(*it)) {
            failures.note("NetworkUnavailable", api.set_network_unavailable(node, condition, message).await);
        }
        if status.report != published
            && failures.note("the report", api.publish_report(&pod, &status.report).await)
        {
            published.clone_from(&status.report);
        }
        events.retain(|event, _| status.events.contains(event));
        for event @ (subject, problem) in &status.events {
            let patience =
                if problem.reason.severity() == Severity::Transient { PATIENCE } else { Duration::ZERO };
            let due = events.entry(event.clone()).or_insert_with(|| Some(Instant::now() + patience));
            if due.is_some_and(|due| due <= Instant::now())
                && failures.note("an Event", api.warn(node, subject, problem).await)
            {
                *due = None;
            }
        }

        let is_written = status.claim.is_none() && status.condition.is_none() && status.report == published;
        let is_done = is_written && events.values().all(Option::is_none);
        sleep(PAUSE).await;
        tokio::select! {
            changed = source.changed() => if changed.is_err() { return },
            () = sleep(RETRY), if !is_done => {}
        }
    }
}

/// Logs a failure once, not at every retry.
#[derive(Default)]
struct Failures(BTreeMap<&'static str, String>);

impl Failures {
    /// Returns whether the write succeeded.
    fn note(&mut self, what: &'static str, outcome: anyhow::Result<()>) -> bool {
        let Err(error) = outcome else {
            self.0.remove(what);
            return true;
        };
        let cause = format!("{error:#}");
        if self.0.insert(what, cause.clone()).as_ref() != Some(&cause) {
            tracing::warn!("could not write {what}, and will retry: {cause}");
        }
        false
    }
}
