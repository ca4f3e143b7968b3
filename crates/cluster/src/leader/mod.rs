//! The cluster-wide duties, which the agent that holds the Lease does for all.
//!
//! Each round of a duty reads its ledger, then the objects, then swaps the ledger, and only then
//! patches an object. Of two agents that both believe they hold the Lease, one loses the swap and
//! starts again.

mod lb_ipam;
mod ledger;
mod node_ipam;

use std::collections::BTreeMap;
use std::time::Duration;

use bootlace_model::objects::Name;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use hyper::StatusCode;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::api::Api;
use crate::lease::Standing;
use crate::link::Failure;
use crate::watch::{self as watches, Collection};

/// The name of both the Lease and the ConfigMap.
const NAME: &str = "bootlace-addresses";
const RETRY: Duration = Duration::from_secs(2);
const QUEUE: usize = 64;

/// What is wrong, by the setting that asks for the duty.
pub type IpamProblems = BTreeMap<&'static str, Problem>;

trait Duty {
    const SETTING: &str;
    /// News only says when to look. Decisions are made from fresh lists.
    type News;
    /// What a finished round leaves for judging news.
    type Settled;

    fn is_wanted(settings: &Settings) -> bool;
    fn follow(api: &Api, news: mpsc::Sender<Self::News>);
    async fn round(holder: &Holder) -> anyhow::Result<(Self::Settled, Option<Problem>)>;
    fn needs_a_round(settings: &Settings, news: Self::News, settled: &Self::Settled) -> bool;
}

impl Api {
    /// Takes part in assigning pod blocks and LoadBalancer addresses, as the agent on `node`. Without
    /// pools it does nothing. The sender lives as long as the receiver.
    pub fn assign_addresses(
        &self,
        namespace: &str,
        node: &str,
        settings: &Settings,
    ) -> watch::Receiver<IpamProblems> {
        let (problems, receiver) = watch::channel(IpamProblems::new());
        // By the node's name, so that a replaced pod need not wait for its own Lease to run out.
        let identity = Name::new(namespace, node);
        let holder = Holder { api: self.clone(), identity, settings: settings.clone(), problems };
        let is_wanted = node_ipam::Blocks::is_wanted(settings) || lb_ipam::Ingress::is_wanted(settings);
        tokio::spawn(async move {
            tokio::select! {
                () = holder.compete(), if is_wanted => {}
                () = holder.problems.closed() => {}
            }
        });
        receiver
    }
}

struct Holder {
    api: Api,
    identity: Name,
    settings: Settings,
    problems: watch::Sender<IpamProblems>,
}

impl Holder {
    async fn compete(&self) {
        let standing = self.api.compete(NAME, &self.identity);
        tokio::join!(
            self.serve::<node_ipam::Blocks>(standing.clone()),
            self.serve::<lb_ipam::Ingress>(standing)
        );
    }

    async fn serve<D: Duty>(&self, mut standing: watch::Receiver<Standing>) {
        while D::is_wanted(&self.settings) {
            let now = standing.borrow_and_update().clone();
            self.report::<D>(if let Standing::Refused(why) = &now { Some(failed::<D>(why)) } else { None });
            tokio::select! {
                () = self.lead::<D>(), if now == Standing::Holder => {}
                changed = standing.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn lead<D: Duty>(&self) {
        let (sender, mut news) = mpsc::channel(QUEUE);
        D::follow(&self.api, sender);
        loop {
            match D::round(self).await {
                Ok((settled, problem)) => {
                    self.report::<D>(problem);
                    while news
                        .recv()
                        .await
                        .is_some_and(|news| !D::needs_a_round(&self.settings, news, &settled))
                    {
                    }
                    while news.try_recv().is_ok() {}
                }
                Err(error) => {
                    if !error.downcast_ref().is_some_and(is_passing) {
                        self.report::<D>(Some(failed::<D>(&format!("{error:#}"))));
                    }
                    let _ = timeout(RETRY, async { while news.recv().await.is_some() {} }).await;
                }
            }
        }
    }

    async fn list<T>(&self, collection: Collection<T>) -> Result<Vec<(Name, T)>, Failure> {
        let (link, replaced) = self.api.connected().await;
        tokio::select! {
            listing = watches::list(&link, &collection) => Ok(listing?.objects),
            () = replaced => Err(Failure::silence()),
        }
    }

    fn report<D: Duty>(&self, problem: Option<Problem>) {
        self.problems.send_if_modified(|all| {
            let before = all.remove(D::SETTING);
            all.extend(problem.clone().map(|problem| (D::SETTING, problem)));
            before != problem
        });
    }
}

fn is_passing(failure: &Failure) -> bool {
    matches!(failure, Failure::Connection(_))
        || [StatusCode::CONFLICT, StatusCode::NOT_FOUND].into_iter().any(|status| failure.is(status))
}

fn failed<D: Duty>(why: &str) -> Problem {
    Problem::new(
        Reason::PoolFailed,
        format!("nothing can be assigned from {}: {why}", D::SETTING),
        "if rights or versions differ from the chart's, run helm upgrade again",
    )
}
