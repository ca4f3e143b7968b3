//! Gathers the rules of each local subject, within the node's limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::identities::{MAX_PEER_SELECTORS, SelectorKey};
use super::matching::{Match, Who};
use super::ports::ProtocolPort;
use super::precedence::RuleSet;
use super::store::Policies;
use crate::ipcache::IpCache;
use crate::labels::Labels;
use crate::objects::Profile;
use crate::objects::policy::{Action, Direction, Peer, PolicyName, Port, Rule, Spec};
use crate::services::ServiceTable;

/// Why a policy allows nothing on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooManyPeerSelectors,
    /// Together with its pod's other policies, it needs more entries than the policy maps have free.
    TooManyEntries,
}

/// All that policy can see of a local subject. Those with equal keys get the same rules.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SubjectKey {
    Pod(Arc<Profile>),
    /// Its Pod has not arrived yet, so only its namespace is known.
    PendingPod(Box<str>),
    Host(Labels),
}

impl SubjectKey {
    pub fn namespace(&self) -> &str {
        match self {
            Self::Pod(profile) => &profile.namespace,
            Self::PendingPod(namespace) => namespace,
            Self::Host(_) => "",
        }
    }

    fn who<'a>(&'a self, ipcache: &'a IpCache) -> Who<'a> {
        match self {
            Self::Pod(profile) => Who::pod(profile, ipcache),
            Self::PendingPod(_) => Who::UnknownPod,
            Self::Host(labels) => Who::Node { labels, is_local: true },
        }
    }
}

/// A subject in one direction.
pub type Side = (SubjectKey, Direction);

/// The outcome for a node's subjects.
#[derive(Default)]
pub struct Gathered {
    /// A subject has none for a direction that no policy affects.
    pub sets: HashMap<Side, RuleSet>,
    /// The policies that select a subject, each with those subjects and with why it is not admitted.
    pub relevant: BTreeMap<PolicyName, (Vec<Side>, Option<Refusal>)>,
    /// The rules that depend on Services, as written and as resolved.
    pub of_services: Vec<(Rule, Rule)>,
}

/// A spec, with its rules resolved and the subjects that it may select.
struct Relevant<'a> {
    name: &'a PolicyName,
    spec: &'a Spec,
    rules: Vec<Rule>,
    subjects: Vec<(&'a SubjectKey, Match)>,
}

pub struct Gatherer<'a> {
    pub policies: &'a Policies,
    pub ipcache: &'a IpCache,
    pub services: &'a ServiceTable,
    pub exemptions: &'a [Rule],
    /// How many address ranges the rules may name.
    pub capacity: usize,
}

impl Gatherer<'_> {
    pub fn gather(&self, subjects: &HashSet<&SubjectKey>) -> Gathered {
        let mut gathered = Gathered::default();
        let mut relevant = self.relevant(subjects);
        // The cluster's own come first, and then the smallest, so that a huge policy harms only its own pods.
        relevant.sort_by_cached_key(|it| (it.name.kind.is_namespaced(), it.rules.len() + ranges(&it.rules)));

        let mut budget = Budget { selectors: HashSet::default(), ranges: self.capacity };
        budget.spend(self.exemptions);
        let mut parts: HashMap<_, (Vec<Rule>, bool)> = HashMap::default();
        for Relevant { name, spec, mut rules, subjects } in relevant {
            let pairs = spec.rules.iter().zip(&rules).filter(|(written, _)| written.refers_to_services());
            gathered.of_services.extend(pairs.map(|(written, resolved)| (written.clone(), resolved.clone())));
            let refusal = budget.spend(&rules);
            if refusal.is_some() {
                rules = rules.into_iter().filter_map(without_peers).collect();
            }
            let (selected, refused) = gathered.relevant.entry(name.clone()).or_default();
            *refused = refused.or(refusal);
            for direction in Direction::BOTH.into_iter().filter(|direction| spec.affects(*direction)) {
                for &(subject, is_match) in &subjects {
                    selected.push((subject.clone(), direction));
                    let (own, is_in_doubt) = parts.entry((subject, direction)).or_default();
                    *is_in_doubt |= is_match == Match::Maybe;
                    let of_direction = rules.iter().filter(|rule| rule.name.direction == direction);
                    own.extend(of_direction.map(|rule| for_subject(rule, subject)));
                    let set = gathered.sets.entry((subject.clone(), direction)).or_default();
                    set.is_isolated |= spec.isolates.contains(&direction);
                }
            }
        }

        for ((subject, direction), set) in &mut gathered.sets {
            let (mut rules, is_in_doubt) = parts.remove(&(subject, *direction)).unwrap_or_default();
            if let SubjectKey::Host(_) = subject {
                rules.extend(self.exemptions.iter().filter(|it| it.name.direction == *direction).cloned());
            }
            // A pod that a policy may select is cut off until that is known.
            *set = RuleSet::new(if is_in_doubt { Vec::new() } else { rules }, set.is_isolated || is_in_doubt);
        }
        gathered
    }

    fn relevant<'a>(&'a self, subjects: &HashSet<&'a SubjectKey>) -> Vec<Relevant<'a>> {
        let mut by_namespace: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for &subject in subjects {
            for scope in HashSet::from_iter(["", subject.namespace()]) {
                by_namespace.entry(scope).or_default().push((subject, subject.who(self.ipcache)));
            }
        }
        let mut found = Vec::new();
        for (scope, candidates) in by_namespace {
            for (name, spec) in self.policies.specs_for(scope).filter(|(it, _)| *it.name.namespace == *scope)
            {
                let matches = candidates.iter().map(|(subject, who)| (*subject, spec.selects(*who)));
                let subjects: Vec<_> = matches.filter(|(_, is_match)| *is_match != Match::No).collect();
                if !subjects.is_empty() {
                    let rules =
                        spec.rules.iter().map(|it| it.resolved(self.policies, self.services)).collect();
                    found.push(Relevant { name, spec, rules, subjects });
                }
            }
        }
        found
    }
}

struct Budget {
    selectors: HashSet<SelectorKey>,
    ranges: usize,
}

impl Budget {
    /// Spends nothing on rules that do not fit.
    fn spend(&mut self, rules: &[Rule]) -> Option<Refusal> {
        let is_new = |rule: &&Rule| SelectorKey::of(rule).is_some_and(|key| !self.selectors.contains(&key));
        let new: Vec<_> = rules.iter().filter(is_new).cloned().collect();
        let selectors: HashSet<_> = new.iter().filter_map(SelectorKey::of).collect();
        if self.selectors.len() + selectors.len() > MAX_PEER_SELECTORS {
            return Some(Refusal::TooManyPeerSelectors);
        }
        let Some(left) = self.ranges.checked_sub(ranges(&new)) else { return Some(Refusal::TooManyEntries) };
        self.ranges = left;
        self.selectors.extend(selectors);
        None
    }
}

fn ranges(rules: &[Rule]) -> usize {
    let count = |peer: &Peer| match peer {
        Peer::Block(block) | Peer::Outside(block) => 1 + block.except.len(),
        _ => 0,
    };
    rules.iter().flat_map(|rule| rule.peers.as_deref()).flatten().map(count).sum()
}

/// What is left of a rule whose peers cannot be told apart: no allowance, and a denial for anyone.
fn without_peers(rule: Rule) -> Option<Rule> {
    (rule.action != Action::Allow).then_some(Rule { action: Action::Deny, peers: None, ..rule })
}

/// An ingress rule's named ports are the subject's own.
fn for_subject(rule: &Rule, subject: &SubjectKey) -> Rule {
    if rule.name.direction == Direction::Egress {
        return rule.clone();
    }
    let own = if let SubjectKey::Pod(profile) = subject { &profile.ports[..] } else { &[] };
    let ports = rule.ports.iter().flat_map(|port| match port {
        Port::Named(..) => port.ranges(own).map(|range| ProtocolPort(range.start).into()).collect(),
        numbered => vec![numbered.clone()],
    });
    Rule { ports: ports.collect(), ..rule.clone() }
}
