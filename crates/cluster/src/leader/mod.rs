//! The leader-elected controllers, which the agent that holds the Lease runs for the whole cluster.
//!
//! Each reads its ledger, then the objects, then swaps the ledger, and only then patches an
//! object. Of two agents that both believe they hold the Lease, one loses the swap and starts again. For the
//! same reason a reconciliation may be cancelled at any point.

mod controller;
mod lb_ipam;
mod lease;
mod ledger;
mod node_ipam;

use bootlace_model::objects::Name;
use bootlace_model::settings::Current;
use tokio::sync::watch;

pub use self::controller::IpamProblems;
use self::controller::{Context, Controller};
use self::lb_ipam::LoadBalancerIpam;
use self::node_ipam::NodeIpam;
use crate::api::Api;

impl Api {
    /// Takes part in assigning pod CIDRs and LoadBalancer addresses, as the agent on `node`, for as long as the
    /// settings are listed and have pools. The sender lives as long as the receiver.
    pub fn assign_addresses(
        &self,
        namespace: &str,
        node: &str,
        settings: watch::Receiver<Current>,
    ) -> watch::Receiver<IpamProblems> {
        let (problems, receiver) = watch::channel(IpamProblems::new());
        // By the node's name, so that a replaced pod need not wait for its own Lease to run out.
        let (api, identity) = (self.clone(), Name::new(namespace, node));
        tokio::spawn(async move {
            tokio::select! {
                () = follow_settings(&api, &identity, settings, &problems) => {}
                () = problems.closed() => {}
            }
        });
        receiver
    }
}

/// Restarts the controllers whenever the settings change. The election goes on meanwhile.
async fn follow_settings(
    api: &Api,
    identity: &Name,
    mut source: watch::Receiver<Current>,
    problems: &watch::Sender<IpamProblems>,
) {
    let mut election = None;
    loop {
        let Current { settings, is_listed, .. } = source.borrow_and_update().clone();
        let is_wanted =
            is_listed && (NodeIpam::is_wanted(&settings) || LoadBalancerIpam::is_wanted(&settings));
        election = is_wanted.then(|| election.unwrap_or_else(|| lease::compete(api, identity)));
        let context = Context { api, identity, settings: &settings, problems };
        let controllers = async {
            tokio::join!(
                context.run::<NodeIpam>(election.clone()),
                context.run::<LoadBalancerIpam>(election.clone())
            );
            std::future::pending().await
        };
        tokio::select! {
            () = controllers => {}
            Ok(()) = source.changed() => {}
        }
    }
}
