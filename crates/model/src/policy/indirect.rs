//! Replaces the peers that refer to CIDR groups and Services by what those hold.

use std::collections::BTreeSet;

use super::store::Policies;
use crate::labels::{Labels, Test};
use crate::objects::policy::{Action, Attribute, Block, Peer, PodSelector, Reference, Rule};
use crate::objects::{Name, Service};
use crate::services::ServiceTable;

impl Rule {
    pub(super) fn refers_to_services(&self) -> bool {
        self.peers.iter().any(|peers| peers.iter().any(|peer| matches!(peer, Peer::Services { .. })))
    }

    /// The same rule with direct peers alone. Where not all of them are known, a denial is for anyone.
    pub(super) fn resolved(&self, policies: &Policies, services: &ServiceTable) -> Self {
        let is_indirect = |peer: &Peer| matches!(peer, Peer::CidrGroups { .. } | Peer::Services { .. });
        let Some(peers) = self.peers.as_ref().filter(|peers| peers.iter().any(is_indirect)) else {
            return self.clone();
        };
        let (mut direct, mut is_complete) = (Vec::new(), true);
        for peer in peers.iter() {
            match peer {
                Peer::CidrGroups { groups, except } => {
                    let all = policies.cidr_groups.iter();
                    for (_, group) in all.filter(|(name, group)| groups.means(name, &group.labels)) {
                        is_complete &= group.flaws.is_empty();
                        let block = |range: &_| Block { range: *range, except: except.clone() };
                        direct.extend(group.ranges.iter().map(block).map(Peer::Outside));
                    }
                }
                Peer::Services { namespace, services: reference } => {
                    for (name, service) in referred_to(namespace, reference, services) {
                        // The slices of headless Services are not watched.
                        is_complete &= !(service.selector.is_empty() && service.cluster_ips.is_empty());
                        direct.extend(backends(name, service, services));
                    }
                }
                other => direct.push(other.clone()),
            }
        }
        Self { peers: (is_complete || self.action == Action::Allow).then(|| direct.into()), ..self.clone() }
    }
}

impl Reference {
    fn means(&self, name: &Name, labels: &Labels) -> bool {
        match self {
            Self::Named(wanted) => **wanted == name.name,
            Self::Selected(selector) => selector.matches(labels),
        }
    }
}

/// Sorted, so that equal Services give equal peers.
fn referred_to<'a>(
    namespace: &str,
    reference: &Reference,
    table: &'a ServiceTable,
) -> Vec<(&'a Name, &'a Service)> {
    if let (Reference::Named(name), false) = (reference, namespace.is_empty()) {
        return table.named_service(&Name::new(namespace, name)).into_iter().collect();
    }
    let is_meant = |(name, service): &(&Name, &Service)| {
        (namespace.is_empty() || *name.namespace == *namespace) && reference.means(name, &service.labels)
    };
    let mut found: Vec<_> = table.services().filter(is_meant).collect();
    found.sort_unstable_by_key(|(name, _)| *name);
    found
}

/// By its selector if it has one, so that a rollout changes no rule.
fn backends(name: &Name, service: &Service, table: &ServiceTable) -> Vec<Peer> {
    if service.selector.is_empty() {
        let endpoints = table.slices_of(name).into_iter().flat_map(|slice| &slice.endpoints);
        let addresses = BTreeSet::from_iter(endpoints.map(|endpoint| endpoint.address));
        return addresses.into_iter().map(Block::whole).map(Peer::Block).collect();
    }
    let mut pods = PodSelector::of_namespace(&name.namespace);
    let requirement =
        |(key, value): (&str, &str)| (Attribute::Label(key.into()), Test::In(vec![value.into()]));
    pods.0.extend(service.selector.iter().map(requirement));
    vec![Peer::Pods(pods)]
}
