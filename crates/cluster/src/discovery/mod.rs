//! Finds an API server, keeps it while it works, and finds another when it does not.

mod candidates;
pub mod kubelet;
mod race;
mod saved;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::net::is_routable;
use bootlace_model::objects::{Change, EndpointSlice, Name};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use self::candidates::{Candidate, Hint, Source};
pub use self::candidates::{Places, dialled_by_kubelet};
use self::race::Found;
use crate::account::Account;
use crate::api::Api;
use crate::link::{Failure, Link, Request};
use crate::watch::{self as watches, Collection};

/// A hung server is left after at most the sum of these two.
const PROBE_INTERVAL: Duration = Duration::from_millis(1500);
const PROBE_TIMEOUT: Duration = Duration::from_millis(2500);
/// Needs no etcd, and the server's flow control never queues it.
const PROBE_PATH: &str = "/livez?exclude=etcd";
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);
const READINESS_INTERVAL: Duration = Duration::from_secs(10);
const HINT_INTERVAL: Duration = Duration::from_secs(60);
/// Nothing announces a change to DNS or to the kubelet's kubeconfig.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(60);
/// Keeps a server that accepts and then drops every connection from causing a busy loop.
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct ApiOptions {
    /// `k8sServiceHost`; empty if unset.
    pub hint_host: String,
    pub hint_port: Option<u16>,
    /// Holds `token` and `ca.crt`.
    pub service_account_dir: PathBuf,
    /// Where the servers' addresses are saved for the next run.
    pub state_dir: PathBuf,
}

impl Api {
    /// Starts looking for a server and returns at once. Call it inside a tokio runtime.
    pub fn start(options: ApiOptions) -> anyhow::Result<Self> {
        Self::start_in(options, Places::of_this_node())
    }

    /// Like [`Self::start`], looking only in the given places.
    pub fn start_in(options: ApiOptions, places: Places) -> anyhow::Result<Self> {
        let (account, api) =
            (Account::open(options.service_account_dir.clone())?, Self::unconnected(searching()));
        tokio::spawn(run(api.clone(), account, options, places));
        Ok(api)
    }
}

fn searching() -> Problem {
    Problem::new(Reason::ApiSearching, "the search for an API server has only begun", "wait a few seconds")
}

struct Discovery {
    api: Api,
    account: Arc<Account>,
    options: ApiOptions,
    places: Places,
    hint: Hint,
    /// The servers' own addresses: from disk at first, later from the cluster.
    endpoints: watch::Sender<Endpoints>,
}

struct Endpoints {
    addresses: Vec<SocketAddr>,
    source: Source,
}

async fn run(api: Api, account: Account, options: ApiOptions, places: Places) {
    let saved = Endpoints { addresses: saved::load(&options.state_dir), source: Source::Saved };
    let discovery = Discovery {
        hint: Hint::new(&options.hint_host, options.hint_port, places.cluster_ip),
        endpoints: watch::Sender::new(saved),
        account: Arc::new(account),
        api,
        options,
        places,
    };
    tokio::join!(
        discovery.stay_connected(),
        discovery.follow_endpoints(),
        discovery.check_hint(),
        discovery.list_addresses()
    );
}

impl Discovery {
    fn candidates(&self) -> Vec<Candidate> {
        let endpoints = self.endpoints.borrow();
        candidates::gather(&self.hint, &self.places, &endpoints.addresses, endpoints.source)
    }

    async fn stay_connected(&self) {
        let mut found = self.search(None).await;
        self.adopt(&found);
        loop {
            let next = tokio::select! {
                better = self.readier_than(&found) => better,
                failure = failure_of(&found.link) => {
                    tracing::warn!("lost the API server at {}: {failure}", found.path().address);
                    let Some(next) = self.replace(&found).await else { continue };
                    next
                }
            };
            if next.link.peer != found.link.peer {
                self.api.edit_state(|state| state.failovers += 1);
            }
            found = next;
            self.adopt(&found);
        }
    }

    /// Searches, unless the old connection answers first: a server that is only overloaded should
    /// not have every node connect anew and restart its watches.
    async fn replace(&self, lost: &Found) -> Option<Found> {
        let recovery = async {
            if lost.link.call(Request::get(PROBE_PATH), RECOVERY_TIMEOUT).await.is_err() {
                self.api.set_link(None);
                std::future::pending::<()>().await;
            }
        };
        let search = async {
            sleep(RECONNECT_PAUSE).await;
            self.search(Some(&lost.candidate)).await
        };
        tokio::select! {
            found = search => Some(found),
            () = recovery => {
                tracing::info!("the API server at {} answers again", lost.path().address);
                self.api.edit_state(|state| state.path = Ok(lost.path()));
                None
            }
        }
    }

    /// Searches until a server answers. The one that was just lost gets no head start.
    async fn search(&self, lost: Option<&Candidate>) -> Found {
        let candidates = || {
            let mut candidates = self.candidates();
            candidates.sort_by_key(|candidate| lost.is_some_and(|lost| lost.same_address(candidate)));
            candidates
        };
        let report = |problem: Problem| {
            self.api.edit_state(|state| {
                if state.path.as_ref().err() != Some(&problem) {
                    tracing::warn!("{problem}");
                }
                state.path = Err(problem);
            });
        };
        race::first_to_answer(&self.account, candidates, report).await
    }

    fn adopt(&self, found: &Found) {
        let path = found.path();
        tracing::info!("using the API server at {}, found by {}", path.address, path.found_by);
        let peer = Some(found.link.peer)
            .filter(|peer| is_routable(peer.ip()) && Some(*peer) != self.places.cluster_ip);
        self.api.edit_state(|state| {
            state.path = Ok(path);
            state.addresses.insert(found.link.peer);
            let known = state.server.or(peer.map(|peer| peer.ip()));
            state.server = server_address(known, &self.endpoints.borrow().addresses);
        });
        self.api.set_link(Some(found.link.clone()));
    }

    /// A server that is cut off from etcd, or shutting down, still answers the probe while its watches
    /// fall silent. It is kept until another one is ready.
    async fn readier_than(&self, current: &Found) -> Found {
        loop {
            sleep(READINESS_INTERVAL).await;
            if race::is_ready(&current.link).await {
                continue;
            }
            if let Some(found) = race::any_ready(&self.account, self.candidates()).await {
                return found;
            }
        }
    }

    async fn follow_endpoints(&self) {
        let (sender, mut changes) = mpsc::channel(1);
        tokio::spawn(watches::follow(self.api.clone(), Collection::api_servers(), sender, |change| change));
        let mut slices = BTreeMap::<Name, EndpointSlice>::new();
        while let Some(change) = changes.recv().await {
            match change {
                Change::Applied(name, slice) => drop(slices.insert(name, slice)),
                Change::Deleted(name) => drop(slices.remove(&name)),
                Change::Listed(all) => slices = all.into_iter().collect(),
            }
            let addresses = Vec::from_iter(slices.values().flat_map(EndpointSlice::sockets));
            // The last server to shut down takes itself off the list, and will come back.
            if !addresses.is_empty() {
                self.learn(addresses);
            }
        }
    }

    fn learn(&self, current: Vec<SocketAddr>) {
        self.api.edit_state(|state| state.server = server_address(state.server, &current));
        let addresses = saved::remember(current, &self.endpoints.borrow().addresses);
        let failure = saved::store(&self.options.state_dir, &addresses).err().map(|error| {
            let dir = self.options.state_dir.display();
            let message = format!("the API servers' addresses cannot be saved in {dir}: {error}");
            Problem::new(
                Reason::ApiEndpointsNotSaved,
                message,
                "make that folder writable, or free some space",
            )
        });
        self.api.set_warning("saved endpoints", failure);
        self.endpoints.send_replace(Endpoints { addresses, source: Source::Endpoints });
    }

    /// Tells the agent which addresses no Service may capture, also those that are not in use now.
    async fn list_addresses(&self) {
        let is_known =
            |candidate: &Candidate| !matches!(candidate.source, Source::Loopback | Source::ClusterIp);
        loop {
            for candidate in self.candidates().into_iter().filter(is_known) {
                let addresses = candidate.resolve().await.unwrap_or_default();
                self.api.edit_state(|state| state.addresses.extend(addresses));
            }
            sleep(RESOLVE_INTERVAL).await;
        }
    }

    /// Losing the race does not make the hint wrong, so it is tried on its own once a server is known.
    async fn check_hint(&self) {
        let warn = |message: Option<String>| {
            let fix = "remove k8sServiceHost and k8sServicePort; Bootlace finds the API server by itself";
            self.api
                .set_warning("hint", message.map(|message| Problem::new(Reason::WrongApiHint, message, fix)));
        };
        let hint = match &self.hint {
            Hint::None => return,
            Hint::Circular(host) => {
                return warn(Some(format!(
                    "k8sServiceHost is {host}, which works only once the pod network is up, so it is ignored"
                )));
            }
            Hint::Address(candidate) => candidate,
        };
        loop {
            let (_, replaced) = self.api.connected().await;
            let failure = race::attempt(&self.account, hint.clone()).await.err();
            warn(
                failure
                    .map(|failure| format!("k8sServiceHost {hint} is no way to the API server: {failure}")),
            );
            let _ = tokio::time::timeout(HINT_INTERVAL, replaced).await;
        }
    }
}

/// Completes when the server stops answering. Any answer counts: TCP keepalives would not notice a
/// process that hangs.
async fn failure_of(link: &Link) -> Failure {
    let probes = async {
        loop {
            sleep(PROBE_INTERVAL).await;
            match link.call(Request::get(PROBE_PATH), PROBE_TIMEOUT).await {
                Err(failure @ Failure::Connection(_)) => return failure,
                Err(failure) if failure.is(hyper::StatusCode::UNAUTHORIZED) => return failure,
                _ => {}
            }
        }
    };
    tokio::select! {
        failure = probes => failure,
        () = link.closed() => Failure::connection("it closed the connection"),
    }
}

/// Prefers a server's own address to the one dialled, which may be a VIP on this very node.
fn server_address(known: Option<IpAddr>, endpoints: &[SocketAddr]) -> Option<IpAddr> {
    let own = || endpoints.iter().map(SocketAddr::ip).filter(|address| is_routable(*address));
    own().find(|address| Some(*address) == known).or_else(|| own().next()).or(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_address_is_a_real_one_and_stays_put() {
        let ip = |text: &str| Some(text.parse::<IpAddr>().unwrap());
        let endpoints =
            ["127.0.0.1:6443", "10.0.0.1:6443", "10.0.0.2:6443"].map(|text| text.parse().unwrap());
        assert_eq!(server_address(ip("10.0.0.100"), &endpoints), ip("10.0.0.1"));
        assert_eq!(server_address(ip("10.0.0.2"), &endpoints), ip("10.0.0.2"));
        assert_eq!(server_address(ip("10.0.0.100"), &[]), ip("10.0.0.100"));
        assert_eq!(server_address(None, &endpoints[..1]), None);
    }
}
