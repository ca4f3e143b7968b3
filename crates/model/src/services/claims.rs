//! Indexes claims by frontend, topic and owner, and resolves conflicts between them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::admission::Topic;
use super::frontends::{Claim, FrontendKey, Rank};
use super::owner::Owner;
use super::refusal::Refusal;

/// An owner's claims after admission.
#[derive(Default)]
pub(super) struct EvaluatedClaims {
    pub admitted: Vec<Claim>,
    pub refusals: BTreeSet<(Refusal, FrontendKey)>,
    pub topics: BTreeSet<Topic>,
}

#[derive(Default)]
pub(super) struct ClaimIndex {
    by_key: HashMap<FrontendKey, Claimants>,
    by_topic: BTreeMap<Topic, HashSet<Arc<Owner>>>,
    entries: HashMap<Arc<Owner>, Entry>,
    refusals: BTreeMap<Arc<Owner>, BTreeSet<(Refusal, FrontendKey)>>,
}

/// Sorted, so that the first wins. Nearly always there is only that one.
type Claimants = SmallVec<[(Rank, Arc<Owner>); 1]>;

/// The keys under which an owner is indexed.
struct Entry {
    keys: Box<[FrontendKey]>,
    topics: Box<[Topic]>,
}

impl ClaimIndex {
    /// Replaces all of an owner's claims.
    pub fn set(&mut self, owner: &Arc<Owner>, evaluated: EvaluatedClaims) {
        self.forget(owner);
        for (refusal, key) in evaluated.refusals {
            self.refuse(owner, refusal, key);
        }
        for claim in &evaluated.admitted {
            let claimants = self.by_key.entry(claim.key).or_default();
            let claimant = (claim.rank, owner.clone());
            let position = claimants.partition_point(|other| *other < claimant);
            claimants.insert(position, claimant);
            // Services that share an address all claim its undefined ports, to the same effect.
            if let Some((_, loser)) =
                claimants.get(position.max(1)).filter(|_| claim.key.port.is_some()).cloned()
            {
                self.refuse(&loser, Refusal::Conflict, claim.key);
            }
        }
        for topic in &evaluated.topics {
            self.by_topic.entry(*topic).or_default().insert(owner.clone());
        }
        let keys: Box<[_]> = evaluated.admitted.iter().map(|claim| claim.key).collect();
        if !keys.is_empty() || !evaluated.topics.is_empty() {
            self.entries
                .insert(owner.clone(), Entry { keys, topics: evaluated.topics.into_iter().collect() });
        }
    }

    pub fn winner(&self, key: &FrontendKey) -> Option<&Arc<Owner>> {
        self.by_key.get(key)?.first().map(|(_, owner)| owner)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = FrontendKey> {
        self.by_key.keys().copied()
    }

    pub fn keys_of(&self, owner: &Owner) -> &[FrontendKey] {
        self.entries.get(owner).map_or(&[], |entry| &entry.keys)
    }

    pub fn owners_depending_on(&self, topics: RangeInclusive<Topic>) -> impl Iterator<Item = &Arc<Owner>> {
        self.by_topic.range(topics).flat_map(|(_, owners)| owners)
    }

    /// Each owner's most severe refusal.
    pub fn refusals(&self) -> impl Iterator<Item = (&Owner, Refusal, FrontendKey)> {
        self.refusals
            .iter()
            .filter_map(|(owner, all)| all.first().map(|(refusal, key)| (&**owner, *refusal, *key)))
    }

    fn refuse(&mut self, owner: &Arc<Owner>, refusal: Refusal, key: FrontendKey) {
        self.refusals.entry(owner.clone()).or_default().insert((refusal, key));
    }

    fn forget(&mut self, owner: &Arc<Owner>) {
        self.refusals.remove(owner);
        let Some(Entry { keys, topics }) = self.entries.remove(owner) else { return };
        for key in keys {
            let mut claimants = self.by_key.remove(&key).unwrap_or_default();
            claimants.retain(|(_, other)| other != owner);
            let Some((_, winner)) = claimants.first() else { continue };
            if let Some(refusals) = self.refusals.get_mut(winner) {
                refusals.remove(&(Refusal::Conflict, key));
            }
            self.by_key.insert(key, claimants);
        }
        for topic in topics {
            let mut owners = self.by_topic.remove(&topic).unwrap_or_default();
            owners.remove(owner);
            self.by_topic.extend((!owners.is_empty()).then_some((topic, owners)));
        }
    }
}
