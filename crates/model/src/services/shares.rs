//! Shares the room in the Service maps by max-min fairness: among namespaces, then among a namespace's Services
//! and pods, then among an owner's lists. The outcome depends on what is wanted, never on the order of asking.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::frontends::{Claim, Frontend, FrontendKey};
use super::owner::Owner;
use crate::settings::Capacities;

/// An owner that gets less of a map than it wants.
#[derive(Debug, PartialEq)]
pub struct Cut<'a> {
    pub owner: &'a Owner,
    pub map: &'static str,
    pub capacity: u32,
}

pub(super) struct Room {
    pub frontends: Shares,
    backends: Shares,
    members: Shares,
    source_ranges: Shares,
}

impl Room {
    pub fn new(capacities: &Capacities) -> Self {
        Self {
            frontends: Shares::new("frontends", capacities.frontends),
            backends: Shares::new("backends", capacities.backends),
            members: Shares::new("members", capacities.members()),
            source_ranges: Shares::new("source_ranges", capacities.source_ranges),
        }
    }

    /// Asks for room for the lists of `claims`.
    pub fn want_lists(&mut self, owner: &Arc<Owner>, claims: &[Claim]) {
        self.backends.want(owner, backend_counts(claims).sum());
        self.members.want(owner, member_counts(claims).sum());
        self.source_ranges.want(owner, range_counts(claims).sum());
    }

    /// Returns the owners whose lists are now cut otherwise.
    pub fn settle_lists(&mut self) -> BTreeSet<Arc<Owner>> {
        [&mut self.backends, &mut self.members, &mut self.source_ranges]
            .into_iter()
            .flat_map(Shares::settle)
            .collect()
    }

    /// Cuts the lists of `claims` to what their owner is granted.
    pub fn fit(
        &self,
        owner: &Owner,
        claims: Vec<Claim>,
    ) -> impl Iterator<Item = (FrontendKey, Frontend)> + use<> {
        let members = max_min(self.members.limit(owner), member_counts(&claims));
        let usable = (backend_counts(&claims).zip(member_counts(&claims)).zip(members))
            .map(|((backends, wanted), granted)| backends - (wanted - granted));
        let backends = max_min(self.backends.limit(owner), usable);
        let ranges = max_min(self.source_ranges.limit(owner), range_counts(&claims));
        claims.into_iter().enumerate().map(move |(index, claim)| {
            let frontend = Frontend {
                clients: claim.clients,
                backends: claim.backends[..backends[2 * index]].into(),
                outside_backends: claim.outside_backends.map(|all| all[..backends[2 * index + 1]].into()),
                affinity_seconds: claim.affinity_seconds,
                source_ranges: claim.source_ranges.map(|all| all[..ranges[index]].into()),
            };
            (claim.key, frontend)
        })
    }

    pub fn cuts(&self) -> impl Iterator<Item = Cut<'_>> {
        self.all().flat_map(Shares::cuts)
    }

    pub fn is_cut(&self, owner: &Owner) -> bool {
        self.all().any(|shares| shares.cuts.contains_key(owner))
    }

    fn all(&self) -> impl Iterator<Item = &Shares> {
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

/// The room in one map.
pub(super) struct Shares {
    map: &'static str,
    capacity: u32,
    wanted: usize,
    tenants: BTreeMap<Box<str>, Tenant>,
    /// What is granted, where that is less than is wanted.
    cuts: BTreeMap<Arc<Owner>, usize>,
    is_settled: bool,
}

#[derive(Default)]
struct Tenant {
    wanted: usize,
    owners: BTreeMap<Arc<Owner>, usize>,
}

impl Shares {
    fn new(map: &'static str, capacity: u32) -> Self {
        Self { map, capacity, wanted: 0, tenants: BTreeMap::new(), cuts: BTreeMap::new(), is_settled: true }
    }

    pub fn want(&mut self, owner: &Arc<Owner>, entries: usize) {
        let tenant = self.tenants.entry(owner.tenant().into()).or_default();
        let before = if entries > 0 {
            tenant.owners.insert(owner.clone(), entries)
        } else {
            tenant.owners.remove(owner)
        };
        let before = before.unwrap_or(0);
        tenant.wanted = tenant.wanted - before + entries;
        self.wanted = self.wanted - before + entries;
        self.is_settled &= before == entries;
        if tenant.wanted == 0 {
            self.tenants.remove(owner.tenant());
        }
    }

    /// Returns the owners whose limit has changed. Costs nothing while everything fits.
    pub fn settle(&mut self) -> Vec<Arc<Owner>> {
        if std::mem::replace(&mut self.is_settled, true) {
            return Vec::new();
        }
        let cuts = if self.wanted > self.capacity as usize { self.divide() } else { BTreeMap::new() };
        let before = std::mem::replace(&mut self.cuts, cuts);
        let has_changed = |owner: &&Arc<Owner>| before.get(*owner) != self.cuts.get(*owner);
        before.keys().chain(self.cuts.keys()).filter(has_changed).cloned().collect()
    }

    pub fn limit(&self, owner: &Owner) -> usize {
        self.cuts.get(owner).copied().unwrap_or(usize::MAX)
    }

    fn divide(&self) -> BTreeMap<Arc<Owner>, usize> {
        let shares = max_min(self.capacity as usize, self.tenants.values().map(|tenant| tenant.wanted));
        let short = self.tenants.values().zip(shares).filter(|(tenant, share)| *share < tenant.wanted);
        short
            .flat_map(|(tenant, share)| {
                tenant.owners.iter().zip(max_min(share, tenant.owners.values().copied()))
            })
            .filter(|((_, wanted), granted)| granted < *wanted)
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

/// Gives up less than a sixteenth, so that a huge Service is not rewritten whenever a small one changes.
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
