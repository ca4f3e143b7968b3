//! Tries candidates concurrently, each source with a head start over the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::reason::Reason;
use bootlace_model::report::{ApiPath, Problem};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper::StatusCode;
use tokio::time::{Instant, sleep_until, timeout};

use super::candidates::{Candidate, Source};
use crate::account::Account;
use crate::link::{Failure, Link, Request};

const HEAD_START: Duration = Duration::from_millis(200);
/// The mean pause between rounds. It never grows: a node must notice at once that the server is back.
const RETRY: Duration = Duration::from_millis(500);
/// A search that lasts longer is reported, even if some candidates have not failed yet.
const PATIENCE: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const READY_TIMEOUT: Duration = Duration::from_secs(3);
/// Needs the token to be accepted and etcd to work.
const TRIAL_PATH: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";

pub struct Found {
    pub candidate: Candidate,
    pub link: Link,
}

impl Found {
    pub fn path(&self) -> ApiPath {
        let address = match self.candidate.source {
            Source::Loopback => self.link.peer.to_string(),
            _ => self.candidate.to_string(),
        };
        ApiPath { address, found_by: self.candidate.source.to_string() }
    }
}

/// Goes on until a server answers, asking for the candidates anew in each round.
pub async fn first_to_answer(
    account: &Arc<Account>,
    candidates: impl Fn() -> Vec<Candidate>,
    report: impl Fn(Problem),
) -> Found {
    let began = Instant::now();
    let mut attempts = FuturesUnordered::new();
    let mut running = BTreeSet::new();
    let mut failures = BTreeMap::new();
    loop {
        let round = candidates();
        let due = due(&round, &failures, began.elapsed());
        let mut groups = due.chunk_by(|a, b| a.source == b.source).peekable();
        loop {
            let group = groups.next().unwrap_or_default();
            let mut fresh = BTreeSet::new();
            for candidate in group.iter().filter(|candidate| running.insert((*candidate).clone())) {
                fresh.insert(candidate.clone());
                let candidate = candidate.clone();
                attempts.push(async move { (attempt(account, candidate.clone()).await, candidate) });
            }
            let is_last = groups.peek().is_none();
            let pause = if is_last { RETRY.mul_f32(0.5 + fastrand::f32()) } else { HEAD_START };
            let deadline = Instant::now() + pause;
            // A head start ends early when all who had it have failed.
            while is_last || !fresh.is_empty() {
                let (result, candidate) = tokio::select! {
                    Some(outcome) = attempts.next() => outcome,
                    () = sleep_until(deadline) => break,
                };
                running.remove(&candidate);
                fresh.remove(&candidate);
                match result {
                    Ok(found) => return found,
                    Err(failure) => failures.insert(candidate, failure.to_string()),
                };
            }
            if is_last {
                break;
            }
        }
        if began.elapsed() > PATIENCE || round.iter().all(|candidate| failures.contains_key(candidate)) {
            report(not_found(round, &failures));
        }
    }
}

/// The ClusterIP may lead through this agent's own datapath, so it must not win by mere speed.
fn due(round: &[Candidate], failures: &BTreeMap<Candidate, String>, elapsed: Duration) -> Vec<Candidate> {
    let is_direct = |candidate: &&Candidate| candidate.source != Source::ClusterIp;
    let is_last_resort =
        elapsed > PATIENCE || round.iter().filter(is_direct).all(|it| failures.contains_key(it));
    round.iter().filter(|candidate| is_last_resort || is_direct(candidate)).cloned().collect()
}

/// One try of all direct candidates, for a server that calls itself ready.
pub async fn any_ready(account: &Arc<Account>, candidates: Vec<Candidate>) -> Option<Found> {
    let ready = |candidate| async {
        let found = timeout(READY_TIMEOUT, attempt(account, candidate)).await.ok()?.ok()?;
        is_ready(&found.link).await.then_some(found)
    };
    let attempts: FuturesUnordered<_> =
        candidates.into_iter().filter(|candidate| candidate.source != Source::ClusterIp).map(ready).collect();
    attempts.filter_map(std::future::ready).next().await
}

pub async fn is_ready(link: &Link) -> bool {
    link.call(Request::get("/readyz"), READY_TIMEOUT).await.is_ok()
}

/// Tries every address of one candidate. If all fail, the first one's failure is returned.
pub async fn attempt(account: &Arc<Account>, candidate: Candidate) -> Result<Found, Failure> {
    let open = |(index, peer)| async move {
        let trial = async {
            let link = Link::open(peer, account.clone()).await?;
            match link.call(Request::get(TRIAL_PATH), ANSWER_TIMEOUT).await {
                Err(failure) if !is_from_a_working_server(&failure) => Err(failure),
                _ => Ok(link),
            }
        };
        (index, trial.await)
    };
    let mut trials: FuturesUnordered<_> =
        candidate.resolve().await?.into_iter().enumerate().map(open).collect();
    let mut first_failure = Failure::silence();
    while let Some((index, trial)) = trials.next().await {
        match trial {
            Ok(link) => return Ok(Found { candidate, link }),
            Err(failure) if index == 0 => first_failure = failure,
            Err(_) => {}
        }
    }
    Err(first_failure)
}

/// Another server would say the same, and the watches report missing rights in better words.
fn is_from_a_working_server(failure: &Failure) -> bool {
    [StatusCode::FORBIDDEN, StatusCode::NOT_FOUND, StatusCode::TOO_MANY_REQUESTS]
        .into_iter()
        .any(|status| failure.is(status))
}

fn not_found(mut candidates: Vec<Candidate>, failures: &BTreeMap<Candidate, String>) -> Problem {
    candidates.sort();
    let why = |candidate| failures.get(candidate).map_or("no answer", String::as_str);
    let lines: Vec<_> = candidates
        .chunk_by(|a, b| a.source == b.source && failures.get(a) == failures.get(b))
        .map(|alike| {
            let addresses: Vec<_> = alike.iter().map(ToString::to_string).collect();
            format!("{} ({}): {}", addresses.join(", "), alike[0].source, why(&alike[0]))
        })
        .collect();
    let tried = if lines.is_empty() { "this node holds no address of one".into() } else { lines.join("; ") };
    Problem::new(
        Reason::ApiNotFound,
        format!("no API server answers: {tried}"),
        "start an API server, or open the way from this node to one; the agent keeps trying",
    )
}

#[cfg(test)]
mod tests {
    use super::super::candidates::{Hint, Places, gather};
    use super::*;

    #[test]
    fn the_cluster_ip_waits_for_the_others_to_fail_or_stall() {
        let places = Places { cluster_ip: "10.43.0.1:443".parse().ok(), ..Places::default() };
        let round = gather(&Hint::new("10.0.0.1", None, None), &places, &[], Source::Saved);
        let (none, failed) = (BTreeMap::new(), [(round[0].clone(), "refused".into())].into());
        assert_eq!(due(&round, &none, Duration::ZERO), round[..1]);
        assert_eq!(due(&round, &failed, Duration::ZERO), round);
        assert_eq!(due(&round, &none, PATIENCE * 2), round);
    }
}
