//! Every NetworkPolicy of the cluster.

use std::collections::BTreeMap;

use crate::objects::network_policy::{Direction, Policy};
use crate::objects::{Change, Name, Profile};

#[derive(Default)]
pub struct Policies {
    all: BTreeMap<Name, Policy>,
    /// Rises with every change.
    pub(super) revision: u64,
}

impl Policies {
    pub fn apply(&mut self, change: Change<Policy>) {
        for (name, policy) in change.into_edits(self.all.keys()) {
            self.revision += u64::from(self.all.get(&name) != policy.as_ref());
            match policy {
                Some(policy) => self.all.insert(name, policy),
                None => self.all.remove(&name),
            };
        }
    }

    pub fn get(&self, name: &Name) -> Option<&Policy> {
        self.all.get(name)
    }

    pub fn of_namespace<'a>(&'a self, namespace: &str) -> impl Iterator<Item = (&'a Name, &'a Policy)> {
        let from_here = self.all.range(Name::new(namespace, "")..);
        from_here.take_while(move |(name, _)| *name.namespace == *namespace)
    }

    /// The policies that isolate such a pod.
    pub fn isolating<'a>(
        &'a self,
        profile: &Profile,
        direction: Direction,
    ) -> impl Iterator<Item = (&'a Name, &'a Policy)> {
        self.of_namespace(&profile.namespace).filter(move |(_, policy)| {
            policy.rules(direction).is_some() && policy.pods.matches(&profile.labels)
        })
    }
}
