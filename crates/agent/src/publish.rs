//! Tells the API server what the reconciler has made known. Writes only on change, and retries until done.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bootlace_cluster::Api;
use bootlace_model::objects::{NetworkUnavailable, NodeClaim};
use bootlace_model::report::Subject;
use bootlace_model::report::{Problem, Report};
use tokio::sync::watch;

use crate::Identity;

/// Between rounds, so that a burst of changes costs one write.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct News {
    pub report: Report,
    /// Set while the Node says otherwise.
    pub claim: Option<NodeClaim>,
    /// Likewise, with its message.
    pub condition: Option<(NetworkUnavailable, String)>,
    /// Each with how long it must last to deserve an Event.
    pub complaints: BTreeMap<(Subject, Problem), Duration>,
}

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

pub async fn run(api: Api, identity: Identity, mut source: watch::Receiver<News>) {
    let node = &*identity.node.name;
    let (mut claims, mut conditions, mut published) = (Echoed(None), Echoed(None), Report::default());
    // When each complaint was first seen; `None` once its Event is sent.
    let mut heard: BTreeMap<(Subject, Problem), Option<Instant>> = BTreeMap::new();
    let mut failures = Failures::default();
    let mut reachable = api.state();

    while reachable.wait_for(|state| state.path.is_ok()).await.is_ok() {
        let news = source.borrow_and_update().clone();
        if let Some(claim) = news.claim.filter(|claim| claims.is_due(claim)) {
            failures.note("the Node's annotations", api.publish_claim(node, &claim).await);
        }
        if let Some((condition, message)) = news.condition.filter(|condition| conditions.is_due(condition)) {
            failures
                .note("NetworkUnavailable", api.set_network_unavailable(node, &condition, &message).await);
        }
        if news.report != published
            && failures.note("the report", api.publish_report(&identity.pod, &news.report).await)
        {
            published = news.report;
        }
        heard.retain(|complaint, _| news.complaints.contains_key(complaint));
        for (complaint, patience) in &news.complaints {
            let since = heard.entry(complaint.clone()).or_insert_with(|| Some(Instant::now()));
            let is_due = since.is_some_and(|since| since.elapsed() >= *patience);
            if is_due && failures.note("an Event", api.warn(node, &complaint.0, &complaint.1).await) {
                *since = None;
            }
        }
        tokio::time::sleep(PAUSE).await;
        if let Ok(Err(_reconciler_gone)) = tokio::time::timeout(RETRY, source.changed()).await {
            return;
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
