//! Keeps the routes to pods, peers and Services.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::versioned::{Changes, Seen, Version};
use ipnet::IpNet;

use super::controller::{Context, Controller, failure};
use crate::notifications::Notified;

#[derive(Default)]
pub struct Routes {
    failed: BTreeSet<IpNet>,
    seen_planned: Seen,
    seen_pods: Seen,
    seen_held: Seen,
    seen_common: Seen,
}

/// What every route depends on.
fn common_version(node: &NodeState) -> Version {
    node.local().version() + node.network.pod_mtu.version() + node.tunnels_version() + node.restored_version()
}

impl Routes {
    /// The destinations whose route may be wrong.
    fn suspects(&mut self, node: &NodeState) -> BTreeSet<IpNet> {
        let (planned, pods, held) = (&node.network.routes, &node.endpoints.by_address, &node.host.own_routes);
        let changes = (planned.changes(&mut self.seen_planned).union(held.changes(&mut self.seen_held)))
            .union(pods.changes(&mut self.seen_pods).map(IpNet::from))
            .union(Changes::Keys(std::mem::take(&mut self.failed)))
            .or_all_if(self.seen_common.update(common_version(node)));
        changes
            .keys(|| planned.keys().chain(held.keys()).copied().chain(pods.keys().copied().map(IpNet::from)))
    }
}

impl Controller for Routes {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        let tables = node.network.routes.version()
            + node.endpoints.by_address.version()
            + node.host.own_routes.version();
        tables + common_version(node)
    }

    fn reconcile(&mut self, Context { node, network, .. }: &mut Context) -> Conditions {
        let tunnels = node.tunnels().that_are_up(&node.host);
        let suspects = self.suspects(node).into_iter().map(|to| (to, node.route_to(to, tunnels)));
        let mut wrong: Vec<_> =
            suspects.filter(|(to, wanted)| node.host.own_routes.get(to) != wanted.as_ref()).collect();
        // Narrow routes first, and removals last, so that no packet takes a wider route meanwhile.
        wrong.sort_by_key(|(to, wanted)| (wanted.is_none(), Reverse(to.prefix_len())));

        let (mut conditions, mut first_error) = (Conditions::default(), None);
        for (to, wanted) in wrong {
            let outcome = match wanted {
                Some(route) => network.add_route(&route),
                None if node.is_restored() => Ok(()),
                None => network.remove_route(to),
            };
            let Err(error) = outcome else { continue };
            self.failed.insert(to);
            match node.endpoints.at(to.addr()) {
                Some(pod) if network.is_gone(&pod.link.device) => {}
                Some(pod) => {
                    conditions.problems.push((Some(pod.subject()), failure(Reason::RouteFailed, &error)))
                }
                None => _ = first_error.get_or_insert(error),
            }
        }
        conditions.problems.extend(first_error.map(|error| (None, failure(Reason::RouteFailed, &error))));
        conditions
    }
}
