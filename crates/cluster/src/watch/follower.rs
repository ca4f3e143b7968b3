//! Follows one collection from one server to the next, and through restores of etcd.

use std::time::Duration;

use bootlace_model::objects::Change;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use http_body_util::BodyExt;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::collection::{Answer, Collection, Freshness, OnRefusal};
use super::list::{Position, cached_version, list};
use super::resync::{Cost, is_later};
use crate::api::Api;
use crate::convert::Converted;
use crate::link::{Failure, Link, escape};

/// The server ends each watch after one to two times this, so that a silent one cannot last.
const WATCH_SECONDS: u64 = 300;
const WATCH_GRACE: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// An attempt that lasted this long had worked, so the next failure starts the back-off anew.
const STEADY: Duration = Duration::from_secs(10);
/// The same for an attempt that ended in a failure.
const SLOWEST_REFUSAL: Duration = Duration::from_secs(120);
/// How long a server may answer 429 before that is reported.
const SHEDDING: Duration = Duration::from_secs(60);
/// How soon an API that the cluster lacks is asked for again. A new connection also does that.
const ABSENT_RETRY: Duration = Duration::from_secs(600);
/// This many take about half a minute.
const MOST_ABSENCES: u32 = 24;
const HINT_RETRY: Duration = Duration::from_secs(60);

/// Sends a collection's changes until the receiver is dropped.
pub async fn follow<T, U>(
    api: Api,
    collection: Collection<T>,
    out: mpsc::Sender<U>,
    wrap: impl Fn(Change<T>) -> U + Send + Sync + 'static,
) {
    let mut follower = Follower {
        api: api.clone(),
        collection,
        out: out.clone(),
        wrap: Box::new(wrap),
        absences: 0,
        has_listed: false,
        position: None,
        had_a_break: false,
        listed_at: Instant::now(),
        cost: Cost::default(),
        next_list: None,
    };
    let forever = async {
        loop {
            let (link, replaced) = api.connected().await;
            tokio::select! {
                () = follower.follow_on(&link) => {}
                () = replaced => {}
            }
        }
    };
    tokio::select! {
        () = forever => {}
        () = out.closed() => {}
    }
}

struct Follower<T, U> {
    api: Api,
    collection: Collection<T>,
    out: mpsc::Sender<U>,
    wrap: Box<dyn Fn(Change<T>) -> U + Send + Sync>,
    /// How many lists in a row found no API, though its CRD exists.
    absences: u32,
    has_listed: bool,
    /// `None` while there is nothing to watch from.
    position: Option<Position>,
    /// Whether the position may belong to another history than the server's, since etcd may have been restored.
    had_a_break: bool,
    /// When the last list began.
    listed_at: Instant,
    cost: Cost,
    next_list: Option<Instant>,
}

impl<T, U> Follower<T, U> {
    /// Never completes, and may be dropped at any point: the position moves only after a send.
    async fn follow_on(&mut self, link: &Link) {
        let (mut pause, on_refusal) = (FIRST_RETRY, self.collection.on_refusal);
        let mut worked_at = Instant::now();
        self.had_a_break = true;
        loop {
            let began = Instant::now();
            let outcome = self.list_and_watch(link).await;
            let has_worked = began.elapsed() > if outcome.is_ok() { STEADY } else { SLOWEST_REFUSAL };
            if has_worked || outcome.is_ok() {
                worked_at = Instant::now();
            }
            match &outcome {
                Ok(()) | Err(Failure::Connection(_)) => {}
                Err(failure) if failure.is(StatusCode::GONE) || failure.is(StatusCode::NOT_FOUND) => {
                    self.position = None;
                }
                Err(_) if on_refusal == OnRefusal::Ignore && pause == LONGEST_RETRY => {
                    sleep(HINT_RETRY).await
                }
                Err(_) if on_refusal == OnRefusal::Ignore => {}
                Err(failure)
                    if on_refusal == OnRefusal::WarnAndClear && failure.is(StatusCode::FORBIDDEN) =>
                {
                    self.warn(Some(self.problem(failure)));
                    // Not at the first refusal: rights that were just granted take a moment to apply.
                    if pause == LONGEST_RETRY {
                        self.position = None;
                        self.send(Change::Listed(Vec::new())).await;
                    }
                }
                // A server sheds load while its caches fill, which can take most of a minute.
                Err(failure)
                    if failure.is(StatusCode::TOO_MANY_REQUESTS) && worked_at.elapsed() < SHEDDING => {}
                // A server that is starting refuses for a moment, which is worth no warning.
                Err(failure) if pause < LONGEST_RETRY && !failure.is(StatusCode::FORBIDDEN) => {}
                Err(failure) => self.warn(Some(self.problem(failure))),
            }
            sleep(outcome.err().as_ref().map(Failure::asked_wait).unwrap_or_default()).await;
            pause = if has_worked { FIRST_RETRY } else { LONGEST_RETRY.min(pause * 2) };
            sleep_until(began + pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        }
    }

    async fn list_and_watch(&mut self, link: &Link) -> Result<(), Failure> {
        if self.position.is_none() || self.next_list.is_some_and(|due| due <= Instant::now()) {
            match self.list(link).await {
                Ok(None) => {}
                Ok(Some(wait)) => {
                    self.pause(wait).await;
                    return Ok(());
                }
                // Changes must go on arriving while a busy server refuses lists.
                Err(failure) if self.position.is_some() => match failure.asked_wait() {
                    Duration::ZERO => (self.had_a_break, self.next_list) = (true, None),
                    wait => (self.had_a_break, self.next_list) = (false, Some(Instant::now() + wait)),
                },
                Err(failure) => return Err(failure),
            }
        }
        let seconds = fastrand::u64(WATCH_SECONDS..2 * WATCH_SECONDS);
        timeout(Duration::from_secs(seconds) + WATCH_GRACE, self.watch(link, seconds)).await.unwrap_or(Ok(()))
    }

    /// Ends early once a CRD for the collection exists.
    async fn pause(&mut self, wait: Duration) {
        let Some(crd) = self.collection.crd.clone().filter(|_| wait == ABSENT_RETRY) else {
            return sleep(wait).await;
        };
        if self.api.has_crd(&crd) {
            // Servers take some seconds to serve a new one.
            self.absences += 1;
            self.warn((self.absences > MOST_ABSENCES).then(|| self.unknown_version(&crd)));
            return sleep(HINT_RETRY.min(FIRST_RETRY * self.absences)).await;
        }
        self.warn(None);
        self.absences = 0;
        let _ = timeout(wait, self.api.crd_exists(crd)).await;
    }

    /// If no watch can follow, returns how long to wait before the next list.
    async fn list(&mut self, link: &Link) -> Result<Option<Duration>, Failure> {
        let began = Instant::now();
        // Read first: a list that is current cannot then be older, unless etcd has gone back.
        let cached = match self.collection.freshness {
            Freshness::Current => cached_version(link, &self.collection).await,
            Freshness::Cached => None,
        };
        let listing = list(link, &self.collection).await;
        self.collection.freshness = Freshness::Current;
        let listing = listing?;
        let cost = Cost { objects: listing.items, time: began.elapsed() };
        // A server that does not serve a CRD's kind must not lift its policies.
        let is_unserved =
            listing.position.is_none() && self.collection.crd.iter().any(|crd| self.api.has_crd(crd));
        if !(is_unserved && self.has_listed) {
            self.has_listed = true;
            self.send(Change::Listed(listing.objects)).await;
        }

        let is_ahead =
            |version: &str| listing.position.as_ref().is_some_and(|now| is_later(version, &now.version));
        if self.position.as_ref().is_some_and(|position| is_ahead(&position.version)) {
            self.api.note_restore(self.listed_at, began);
        }
        let is_cache_stale = cached.is_some_and(|version| is_ahead(&version));
        let period = cost.period().mul_f32(0.5 + fastrand::f32() / 2.0);
        self.next_list = self.collection.resyncs.then(|| Instant::now() + period);
        (self.listed_at, self.cost, self.had_a_break) = (began, cost, false);
        // A watch is served from the cache, and would replay what the restore undid.
        self.position = listing.position.filter(|_| !is_cache_stale);
        if self.position.is_some() {
            self.absences = 0;
            return Ok(None);
        }
        if is_cache_stale || self.collection.crd.is_none() {
            self.warn(is_cache_stale.then(|| self.stale_cache()));
        }
        Ok(Some(if is_cache_stale { cost.spread() } else { ABSENT_RETRY }))
    }

    /// Ends with the server's answer, or when a list is due.
    async fn watch(&mut self, link: &Link, seconds: u64) -> Result<(), Failure> {
        let Some(Position { path, version }) = &self.position else { return Ok(()) };
        let query = format!(
            "{path}?watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}{}",
            escape(version),
            self.collection.selectors()
        );
        let began = Instant::now();
        let had_a_break = std::mem::replace(&mut self.had_a_break, true);
        let mut body = link.stream(self.collection.request(query, Answer::Events)).await?;
        self.warn(None);
        // Drawn only now that a server answers, or all nodes' lists would be due at the end of an outage.
        if had_a_break {
            let soon = Instant::now() + self.cost.spread().mul_f32(fastrand::f32());
            self.next_list = Some(self.next_list.map_or(soon, |due| due.min(soon)));
        }

        let mut restored = std::pin::pin!(self.api.restored_after(self.listed_at));
        let mut line = Vec::new();
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                () = sleep_until(self.next_list.unwrap_or(began)), if self.next_list.is_some() => return Ok(()),
                () = &mut restored => {
                    self.next_list = Some(began);
                    return Ok(());
                }
            };
            let Some(frame) = frame else { break };
            let data = frame?.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    self.take_event(&String::from_utf8_lossy(&std::mem::take(&mut line))).await?;
                }
            }
        }
        // A watch that lasted as long as it asked to was no break. The second allows for the clocks' drift.
        self.had_a_break = began.elapsed().as_secs() + 1 < seconds;
        Ok(())
    }

    async fn take_event(&mut self, line: &str) -> Result<(), Failure> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            object: &'a RawValue,
        }
        // Resuming would meet the same line again; a list gets past it.
        let event: Event = serde_json::from_str(line).inspect_err(|_| self.position = None)?;
        if event.r#type == "ERROR" {
            let failure =
                Failure::from_status(StatusCode::INTERNAL_SERVER_ERROR, None, event.object.get().as_bytes());
            self.position.take_if(|_| !failure.is(StatusCode::TOO_MANY_REQUESTS));
            return Err(failure);
        }
        let Some(Converted { name, version, object }) = (self.collection.convert)(event.object.get()) else {
            return Ok(());
        };
        match (event.r#type, object) {
            ("ADDED" | "MODIFIED", Some(object)) => self.send(Change::Applied(name, object)).await,
            ("MODIFIED" | "DELETED", _) => self.send(Change::Deleted(name)).await,
            _ => {}
        }
        if let Some(position) = self.position.as_mut().filter(|_| !version.is_empty()) {
            position.version = version;
        }
        Ok(())
    }

    async fn send(&mut self, change: Change<T>) {
        // `follow` ends when the receiver is gone.
        let _ = self.out.send((self.wrap)(change)).await;
    }

    fn warn(&self, problem: Option<Problem>) {
        self.api.set_warning(self.collection.what, problem);
    }

    fn problem(&self, failure: &Failure) -> Problem {
        let message = format!("{} cannot be watched: {failure}", self.collection.what);
        if failure.is(StatusCode::FORBIDDEN) {
            Problem::new(
                Reason::WatchForbidden,
                message,
                "restore the chart's roles and their bindings with helm upgrade",
            )
        } else {
            Problem::new(Reason::WatchFailed, message, "look at the logs of the API server and etcd")
        }
    }

    fn unknown_version(&self, crd: &str) -> Problem {
        let message = format!("{crd} cannot be watched: its CRD serves no version that Bootlace knows");
        Problem::new(Reason::WatchFailed, message, "upgrade Bootlace, or delete the CRD if nothing uses it")
    }

    fn stale_cache(&self) -> Problem {
        let what = self.collection.what;
        let message =
            format!("{what} cannot be watched: the API server's cache is from before a restore of etcd");
        Problem::new(Reason::WatchFailed, message, "restart every API server")
    }
}
