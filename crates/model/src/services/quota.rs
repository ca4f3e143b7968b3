//! Divides the Service maps' capacity by max-min fairness: among namespaces, then among a namespace's Services and
//! pods, then among an owner's lists. The result depends only on the requests, never on their order.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::frontends::{Claim, Frontend, FrontendKey};
use super::owner::Owner;
use crate::settings::Capacities;

/// An owner that is over its quota in one map, and so is only partly programmed.
#[derive(Debug, PartialEq)]
pub struct Cut<'a> {
    pub owner: &'a Owner,
    pub map: &'static str,
    pub capacity: u32,
}

pub(super) struct Quotas {
    pub frontends: MapQuota,
    backends: MapQuota,
    members: MapQuota,
    source_ranges: MapQuota,
}

impl Quotas {
    pub fn new(capacities: &Capacities) -> Self {
        Self {
            frontends: MapQuota::new("frontends", capacities.frontends),
            backends: MapQuota::new("backends", capacities.backends),
            members: MapQuota::new("members", capacities.members()),
            source_ranges: MapQuota::new("source_ranges", capacities.source_ranges),
        }
    }

    /// Requests entries for the backend and source range lists of `claims`.
    pub fn request_lists(&mut self, owner: &Arc<Owner>, claims: &[Claim]) {
        self.backends.request(owner, backend_counts(claims).sum());
        self.members.request(owner, member_counts(claims).sum());
        self.source_ranges.request(owner, range_counts(claims).sum());
    }

    /// Returns the owners whose list quotas have changed.
    pub fn rebalance_lists(&mut self) -> BTreeSet<Arc<Owner>> {
        [&mut self.backends, &mut self.members, &mut self.source_ranges]
            .into_iter()
            .flat_map(MapQuota::rebalance)
            .collect()
    }

    /// Truncates the lists of `claims` to their owner's quota.
    pub fn fit(
        &self,
        owner: &Owner,
        claims: Vec<Claim>,
    ) -> impl Iterator<Item = (FrontendKey, Frontend)> + use<> {
        let members = max_min(self.members.limit(owner), member_counts(&claims));
        let usable = (backend_counts(&claims).zip(member_counts(&claims)).zip(members))
            .map(|((backends, requested), granted)| backends - (requested - granted));
        let backends = max_min(self.backends.limit(owner), usable);
        let ranges = max_min(self.source_ranges.limit(owner), range_counts(&claims));
        claims.into_iter().enumerate().map(move |(index, claim)| {
            let frontend = Frontend {
                clients: claim.clients,
                balancing: claim.balancing,
                is_held_by_host: claim.is_held_by_host,
                backends: claim.backends[..backends[2 * index]].into(),
                outside_backends: claim.outside_backends.map(|all| all[..backends[2 * index + 1]].into()),
                affinity_seconds: claim.affinity_seconds,
                source_ranges: claim.source_ranges.map(|all| all[..ranges[index]].into()),
            };
            (claim.key, frontend)
        })
    }

    pub fn cuts(&self) -> impl Iterator<Item = Cut<'_>> {
        self.all().flat_map(MapQuota::cuts)
    }

    pub fn is_cut(&self, owner: &Owner) -> bool {
        self.all().any(|quota| quota.cuts.contains_key(owner))
    }

    fn all(&self) -> impl Iterator<Item = &MapQuota> {
        [&self.frontends, &self.backends, &self.members, &self.source_ranges].into_iter()
    }
}

fn list_lengths(claim: &Claim) -> [usize; 2] {
    [claim.backends.len(), claim.outside_backends.as_ref().map_or(0, |list| list.len())]
}

/// Two for each claim.
fn backend_counts(claims: &[Claim]) -> impl Iterator<Item = usize> {
    claims.iter().flat_map(list_lengths)
}

/// Two for each claim.
fn member_counts(claims: &[Claim]) -> impl Iterator<Item = usize> {
    let has_members = |claim: &Claim| claim.key.has_members(claim.affinity_seconds.is_some());
    claims.iter().flat_map(move |claim| if has_members(claim) { list_lengths(claim) } else { [0; 2] })
}

fn range_counts(claims: &[Claim]) -> impl Iterator<Item = usize> {
    claims.iter().map(|claim| claim.source_ranges.as_ref().map_or(0, |ranges| ranges.len()))
}

/// The quotas of one map.
pub(super) struct MapQuota {
    map: &'static str,
    capacity: u32,
    requested: usize,
    namespaces: BTreeMap<Box<str>, NamespaceDemand>,
    /// The quota of each owner that gets less than it requested.
    cuts: BTreeMap<Arc<Owner>, usize>,
    is_balanced: bool,
}

#[derive(Default)]
struct NamespaceDemand {
    requested: usize,
    owners: BTreeMap<Arc<Owner>, usize>,
}

impl MapQuota {
    fn new(map: &'static str, capacity: u32) -> Self {
        Self {
            map,
            capacity,
            requested: 0,
            namespaces: BTreeMap::new(),
            cuts: BTreeMap::new(),
            is_balanced: true,
        }
    }

    pub fn request(&mut self, owner: &Arc<Owner>, entries: usize) {
        let namespace = self.namespaces.entry(owner.quota_namespace().into()).or_default();
        let before = if entries > 0 {
            namespace.owners.insert(owner.clone(), entries)
        } else {
            namespace.owners.remove(owner)
        };
        let before = before.unwrap_or(0);
        namespace.requested = namespace.requested - before + entries;
        self.requested = self.requested - before + entries;
        self.is_balanced &= before == entries;
        if namespace.requested == 0 {
            self.namespaces.remove(owner.quota_namespace());
        }
    }

    /// Returns the owners whose limit has changed. Costs nothing while everything fits.
    pub fn rebalance(&mut self) -> Vec<Arc<Owner>> {
        if std::mem::replace(&mut self.is_balanced, true) {
            return Vec::new();
        }
        let cuts = if self.requested > self.capacity as usize { self.divide() } else { BTreeMap::new() };
        let before = std::mem::replace(&mut self.cuts, cuts);
        let has_changed = |owner: &&Arc<Owner>| before.get(*owner) != self.cuts.get(*owner);
        before.keys().chain(self.cuts.keys()).filter(has_changed).cloned().collect()
    }

    pub fn limit(&self, owner: &Owner) -> usize {
        self.cuts.get(owner).copied().unwrap_or(usize::MAX)
    }

    fn divide(&self) -> BTreeMap<Arc<Owner>, usize> {
        let shares =
            max_min(self.capacity as usize, self.namespaces.values().map(|namespace| namespace.requested));
        let short =
            self.namespaces.values().zip(shares).filter(|(namespace, share)| *share < namespace.requested);
        short
            .flat_map(|(namespace, share)| {
                namespace.owners.iter().zip(max_min(share, namespace.owners.values().copied()))
            })
            .filter(|((_, requested), granted)| granted < *requested)
            .map(|((owner, _), granted)| (owner.clone(), round_down(granted)))
            .collect()
    }

    fn cuts(&self) -> impl Iterator<Item = Cut<'_>> {
        self.cuts.keys().map(|owner| Cut { owner, map: self.map, capacity: self.capacity })
    }
}

/// Grants the smaller demands in full, and the others equally. What cannot be divided goes to the earlier ones.
fn max_min(capacity: usize, demands: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut grants: Vec<_> = demands.collect();
    let mut ascending = grants.clone();
    ascending.sort_unstable();
    let mut left = capacity;
    for (served, demand) in ascending.into_iter().enumerate() {
        let waiting = grants.len() - served;
        let (level, remainder) = (left / waiting, left % waiting);
        if demand > level {
            for (position, grant) in grants.iter_mut().filter(|grant| **grant > level).enumerate() {
                *grant = level + usize::from(position < remainder);
            }
            break;
        }
        left -= demand;
    }
    grants
}

/// Rounds down by less than a sixteenth, so that a huge Service is not rewritten whenever a small one changes.
fn round_down(grant: usize) -> usize {
    let dropped_bits = grant.checked_ilog2().unwrap_or(0).saturating_sub(4);
    grant >> dropped_bits << dropped_bits
}

#[test]
fn small_demands_are_met_and_large_ones_share_the_rest() {
    for (capacity, demands, grants) in [
        (10, vec![1, 2, 3], vec![1, 2, 3]),
        (10, vec![100, 1, 0, 4], vec![5, 1, 0, 4]),
        (10, vec![100, 1, 50, 7], vec![3, 1, 3, 3]),
        (9, vec![5, 100, 2], vec![4, 3, 2]),
        (2, vec![0, 1, 9, 1], vec![0, 1, 1, 0]),
        (0, vec![3], vec![0]),
    ] {
        assert_eq!(max_min(capacity, demands.iter().copied()), grants, "{capacity} for {demands:?}");
    }
    assert_eq!([0, 31, 33, 1023].map(round_down), [0, 31, 32, 992]);
}
