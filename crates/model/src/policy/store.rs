//! Every policy of the cluster, and the CIDR groups that they may refer to.

use std::collections::BTreeMap;

use super::matching::{Match, Who};
use crate::objects::policy::{CidrGroup, Kind, Policy, PolicyName, Spec, Subjects};
use crate::objects::{Change, Name};
use crate::versioned::Version;

#[derive(Clone, Default)]
pub struct Policies {
    enforced: BTreeMap<PolicyName, Policy>,
    foreign: BTreeMap<PolicyName, Policy>,
    pub cidr_groups: BTreeMap<Name, CidrGroup>,
    pub(super) version: Version,
}

impl Policies {
    pub fn apply(&mut self, kind: Kind, change: Change<Policy>) {
        let all = if Kind::ENFORCED.contains(&kind) { &mut self.enforced } else { &mut self.foreign };
        let of_kind = all.keys().filter(|key| key.kind == kind).map(|key| &key.name);
        for (name, policy) in change.into_edits(of_kind) {
            set(all, PolicyName { name, kind }, policy, &mut self.version);
        }
    }

    pub fn apply_cidr_group(&mut self, change: Change<CidrGroup>) {
        for (name, group) in change.into_edits(self.cidr_groups.keys()) {
            set(&mut self.cidr_groups, name, group, &mut self.version);
        }
    }

    pub fn get(&self, name: &PolicyName) -> Option<&Policy> {
        self.enforced.get(name)
    }

    /// Those of the kinds that Bootlace does not enforce.
    pub fn foreign(&self) -> impl Iterator<Item = (&PolicyName, &Policy)> {
        self.foreign.iter()
    }

    /// Whether the labels of a pod in this namespace could decide anything.
    pub fn may_select_pods_of(&self, namespace: &str) -> bool {
        self.specs_for(namespace).any(|(_, spec)| matches!(spec.subjects, Subjects::Pods(_)))
    }

    /// The cluster-wide specs, and those of this namespace.
    pub(super) fn specs_for<'a>(
        &'a self,
        namespace: &str,
    ) -> impl Iterator<Item = (&'a PolicyName, &'a Spec)> {
        let scopes = [""].into_iter().chain((!namespace.is_empty()).then_some(namespace));
        let policies = scopes.flat_map(move |scope| {
            let first = PolicyName { name: Name::new(scope, ""), kind: Kind::NetworkPolicy };
            self.enforced.range(first..).take_while(move |(key, _)| *key.name.namespace == *scope)
        });
        policies.flat_map(|(name, policy)| policy.specs.iter().map(move |spec| (name, spec)))
    }

    /// The specs that apply to a pod or a node.
    pub(super) fn selecting<'a>(&'a self, who: Who<'a>) -> impl Iterator<Item = (&'a PolicyName, &'a Spec)> {
        let namespace = if let Who::Pod(profile, _) = who { &*profile.namespace } else { "" };
        self.specs_for(namespace).filter(move |(_, spec)| spec.selects(who) != Match::No)
    }
}

impl Spec {
    pub(super) fn selects(&self, who: Who) -> Match {
        match (&self.subjects, who) {
            (Subjects::Pods(selector), _) => selector.matches(who),
            (Subjects::Nodes(selector), Who::Node { labels, .. }) => selector.matches(labels).into(),
            (Subjects::Nodes(_), _) => Match::No,
        }
    }
}

fn set<K: Ord, V: PartialEq>(all: &mut BTreeMap<K, V>, key: K, value: Option<V>, version: &mut Version) {
    if all.get(&key) != value.as_ref() {
        version.bump();
    }
    match value {
        Some(value) => all.insert(key, value),
        None => all.remove(&key),
    };
}
