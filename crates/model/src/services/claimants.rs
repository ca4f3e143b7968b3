//! Who has claimed each frontend, who won, and who was refused what.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::admission::Topic;
use super::frontends::{Claim, FrontendKey, Rank};
use super::objection::Objection;
use super::owner::Owner;

/// An owner's claims, judged.
#[derive(Default)]
pub(super) struct Judged {
    pub admitted: Vec<Claim>,
    pub objections: BTreeSet<(Objection, FrontendKey)>,
    pub topics: BTreeSet<Topic>,
}

#[derive(Default)]
pub(super) struct Claimants {
    /// Sorted, so that the first wins.
    by_key: HashMap<FrontendKey, Vec<(Rank, Arc<Owner>)>>,
    by_topic: BTreeMap<Topic, HashSet<Arc<Owner>>>,
    entries: HashMap<Arc<Owner>, Entry>,
    objections: BTreeMap<Arc<Owner>, BTreeSet<(Objection, FrontendKey)>>,
}

/// Where an owner is listed.
struct Entry {
    keys: Box<[FrontendKey]>,
    topics: Box<[Topic]>,
}

impl Claimants {
    /// Replaces all of an owner's claims.
    pub fn set(&mut self, owner: &Arc<Owner>, judged: Judged) {
        self.forget(owner);
        for (objection, key) in judged.objections {
            self.object(owner, objection, key);
        }
        for claim in &judged.admitted {
            let claimants = self.by_key.entry(claim.key).or_insert_with(|| Vec::with_capacity(1));
            let claimant = (claim.rank, owner.clone());
            let position = claimants.partition_point(|other| *other < claimant);
            claimants.insert(position, claimant);
            if let Some((_, loser)) = claimants.get(position.max(1)).cloned() {
                self.object(&loser, Objection::Outranked, claim.key);
            }
        }
        for topic in &judged.topics {
            self.by_topic.entry(*topic).or_default().insert(owner.clone());
        }
        let keys: Box<[_]> = judged.admitted.iter().map(|claim| claim.key).collect();
        if !keys.is_empty() || !judged.topics.is_empty() {
            self.entries.insert(owner.clone(), Entry { keys, topics: judged.topics.into_iter().collect() });
        }
    }

    pub fn winner(&self, key: &FrontendKey) -> Option<&Arc<Owner>> {
        self.by_key.get(key)?.first().map(|(_, owner)| owner)
    }

    pub fn keys_of(&self, owner: &Owner) -> &[FrontendKey] {
        self.entries.get(owner).map_or(&[], |entry| &entry.keys)
    }

    pub fn concerned_with(&self, topics: RangeInclusive<Topic>) -> impl Iterator<Item = &Arc<Owner>> {
        self.by_topic.range(topics).flat_map(|(_, owners)| owners)
    }

    /// The gravest of each owner's.
    pub fn objections(&self) -> impl Iterator<Item = (&Owner, Objection, FrontendKey)> {
        self.objections
            .iter()
            .filter_map(|(owner, all)| all.first().map(|(objection, key)| (&**owner, *objection, *key)))
    }

    fn object(&mut self, owner: &Arc<Owner>, objection: Objection, key: FrontendKey) {
        self.objections.entry(owner.clone()).or_default().insert((objection, key));
    }

    fn forget(&mut self, owner: &Arc<Owner>) {
        self.objections.remove(owner);
        let Some(Entry { keys, topics }) = self.entries.remove(owner) else { return };
        for key in keys {
            let mut claimants = self.by_key.remove(&key).unwrap_or_default();
            claimants.retain(|(_, other)| other != owner);
            let Some((_, winner)) = claimants.first() else { continue };
            if let Some(objections) = self.objections.get_mut(winner) {
                objections.remove(&(Objection::Outranked, key));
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
