//! The agent's handle on whichever API server works at the moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bootlace_model::objects::Name;
use bootlace_model::report::{ApiState, Problem};
use hyper::body::Bytes;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::link::{Failure, Link, Request};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Clones share one connection. The tasks behind it run until the runtime ends.
#[derive(Clone)]
pub struct Api {
    link: watch::Sender<Option<Link>>,
    state: watch::Sender<ApiState>,
    /// When a list last showed that etcd had been restored.
    restored_at: watch::Sender<Option<Instant>>,
    /// The names of the CustomResourceDefinitions, once they are watched.
    pub(crate) crds: watch::Sender<BTreeSet<Name>>,
    warnings: Arc<Mutex<BTreeMap<&'static str, Problem>>>,
}

impl Api {
    /// Without a server, for the reason `why`.
    pub(crate) fn unconnected(why: Problem) -> Self {
        let state = ApiState {
            path: Err(why),
            server: None,
            addresses: BTreeSet::new(),
            warnings: vec![],
            failovers: 0,
        };
        Self {
            link: watch::Sender::new(None),
            state: watch::Sender::new(state),
            restored_at: watch::Sender::new(None),
            crds: watch::Sender::default(),
            warnings: Arc::default(),
        }
    }

    pub fn state(&self) -> watch::Receiver<ApiState> {
        self.state.subscribe()
    }

    /// Sends one request, waiting briefly for a server if there is none. Failover abandons it.
    pub(crate) async fn call(&self, request: Request) -> Result<Bytes, Failure> {
        let found = timeout(REQUEST_TIMEOUT, self.connected()).await;
        let (link, replaced) = found.map_err(|_| Failure::connection("no API server is reachable"))?;
        let call = async {
            let answer = link.call(request, REQUEST_TIMEOUT).await;
            // Here, so that no caller can retry too soon.
            if let Err(failure) = &answer {
                tokio::time::sleep(failure.asked_wait()).await;
            }
            answer
        };
        tokio::select! {
            answer = call => answer,
            () = replaced => Err(Failure::connection("the API server in use was lost")),
        }
    }

    /// Waits for a server. The future beside it completes when that server is given up.
    pub(crate) async fn connected(&self) -> (Link, impl Future<Output = ()> + use<>) {
        let mut links = self.link.subscribe();
        loop {
            let current = links.borrow_and_update().clone();
            if let Some(link) = current {
                return (link, async move { drop(links.changed().await) });
            }
            let _ = links.changed().await;
        }
    }

    pub(crate) fn set_link(&self, link: Option<Link>) {
        self.link.send_replace(link);
    }

    /// Tells every watch that etcd was restored between two moments, unless another has told them already.
    pub(crate) fn note_restore(&self, after: Instant, before: Instant) {
        if *self.restored_at.borrow() <= Some(after) {
            tracing::warn!("etcd was restored to an earlier state, so everything is listed again");
            self.restored_at.send_replace(Some(before));
        }
    }

    /// Completes once a restore is known that may have come after `moment`.
    pub(crate) fn restored_after(&self, moment: Instant) -> impl Future<Output = ()> + use<> {
        let mut restored_at = self.restored_at.subscribe();
        async move { drop(restored_at.wait_for(|at| *at > Some(moment)).await) }
    }

    pub(crate) fn has_crd(&self, name: &str) -> bool {
        self.crds.borrow().contains(&Name::new("", name))
    }

    pub(crate) fn crd_exists(&self, name: String) -> impl Future<Output = ()> + use<> {
        let (mut crds, name) = (self.crds.subscribe(), Name::new("", &name));
        async move { drop(crds.wait_for(|all| all.contains(&name)).await) }
    }

    /// Wakes the readers of the state only if the edit changed it.
    pub(crate) fn edit_state(&self, edit: impl FnOnce(&mut ApiState)) {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            edit(state);
            *state != before
        });
    }

    /// Sets or clears the one warning about a topic.
    pub(crate) fn set_warning(&self, topic: &'static str, warning: Option<Problem>) {
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        match warning {
            Some(warning) if warnings.get(topic) == Some(&warning) => return,
            Some(warning) => {
                tracing::warn!("{warning}");
                warnings.insert(topic, warning)
            }
            None => warnings.remove(topic),
        };
        self.edit_state(|state| state.warnings = warnings.values().cloned().collect());
    }
}
