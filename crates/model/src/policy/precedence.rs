//! Which of the rules that match a connection decides it.

use std::sync::Arc;

use super::matching::Match;
use super::ports::ProtocolPort;
use crate::dns_patterns::Patterns;
use crate::net::Protocol;
use crate::objects::policy::{Action, Condition, Rule, RuleName, Tier};

pub(super) const DNS_PORTS: [(u16, Protocol); 2] = [(53, Protocol::Udp), (53, Protocol::Tcp)];

/// What one end's policies say of a peer and a port. The default is a denial for want of any rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub allowed: bool,
    /// `None` if no rule decides.
    pub rule: Option<Arc<RuleName>>,
    /// These allow it all the same, if the pod has looked the address up by one of their names.
    pub by_name: Vec<(Patterns, Arc<RuleName>)>,
    /// It is allowed through the DNS proxy, which refuses other names than these.
    pub lookups: Option<Patterns>,
}

impl Verdict {
    /// The rule by which a connection passed, given the name that its server was looked up by.
    pub fn allowing_rule(&self, name: Option<&str>) -> Option<&Arc<RuleName>> {
        let by_name = self.by_name.iter().find(|(names, _)| name.is_some_and(|name| names.matches(name)));
        by_name.map(|(_, rule)| rule).or(self.rule.as_ref().filter(|_| self.allowed))
    }

    pub fn names(&self) -> Option<Patterns> {
        (!self.by_name.is_empty()).then(|| Patterns::union(self.by_name.iter().map(|(names, _)| names)))
    }

    /// A namespace's audit mode does not lift a denial of the Admin tier.
    pub fn is_firm(&self) -> bool {
        !self.allowed && self.rule.as_ref().is_some_and(|rule| rule.tier == Tier::Admin)
    }

    fn by(rule: &Rule) -> Self {
        Self { allowed: rule.action == Action::Allow, rule: Some(rule.name.clone()), ..Self::default() }
    }
}

/// The rules of one subject in one direction.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct RuleSet {
    /// In the order of evaluation.
    pub rules: Vec<Rule>,
    pub is_isolated: bool,
    /// It has rules by name and no DNS rule, so the answers of every resolver that it may reach count.
    pub learns_from_any_resolver: bool,
}

impl RuleSet {
    pub fn new(mut rules: Vec<Rule>, is_isolated: bool) -> Self {
        // The sort is stable, which keeps the order within a policy.
        rules.sort_by(|a, b| rank(a).cmp(&rank(b)).then_with(|| a.name.policy.cmp(&b.name.policy)));
        let has = |is_meant: fn(&Condition) -> bool| rules.iter().flat_map(|it| &it.condition).any(is_meant);
        let learns_from_any_resolver =
            has(|it| matches!(it, Condition::Named(_))) && !has(|it| matches!(it, Condition::Lookup(_)));
        Self { rules, is_isolated, learns_from_any_resolver }
    }

    /// `matching` are those of its rules that match the peer and `port`, in order.
    pub fn decide(&self, matching: &[(Match, &Rule)], port: ProtocolPort) -> Verdict {
        let mut conditional = Vec::new();
        let mut verdict = self.first(matching, &mut conditional);
        if verdict.allowed {
            let has_dns_rule = matching.iter().any(|(is_match, rule)| {
                *is_match == Match::Yes && matches!(rule.condition, Some(Condition::Lookup(_)))
            });
            let is_dns = self.learns_from_any_resolver && DNS_PORTS.map(ProtocolPort::from).contains(&port);
            verdict.lookups = (has_dns_rule || is_dns).then(Patterns::any);
            return verdict;
        }
        let mut lookups = Vec::new();
        for rule in conditional {
            match &rule.condition {
                Some(Condition::Named(names)) => verdict.by_name.push((names.clone(), rule.name.clone())),
                Some(Condition::Lookup(names)) => lookups.push((names, rule)),
                None => {}
            }
        }
        let Some((_, first)) = lookups.first() else { return verdict };
        Verdict {
            lookups: Some(Patterns::union(lookups.iter().map(|(names, _)| *names))),
            ..Verdict::by(first)
        }
    }

    /// The verdict without the rules that have a condition. Those that come before it go to `conditional`.
    fn first<'a>(&self, matching: &[(Match, &'a Rule)], conditional: &mut Vec<&'a Rule>) -> Verdict {
        for (position, &(is_match, rule)) in matching.iter().enumerate() {
            let next_tiers = || {
                let rest = &matching[position..];
                &rest[rest.partition_point(|(_, other)| other.name.tier == rule.name.tier)..]
            };
            match (rule.action, is_match) {
                _ if rule.name.tier == Tier::Baseline && self.is_isolated => break,
                (_, Match::No) | (Action::Allow, Match::Maybe) => {}
                (Action::Allow, Match::Yes) if rule.condition.is_some() => conditional.push(rule),
                (Action::Allow | Action::Deny, _) => return Verdict::by(rule),
                (Action::Pass, Match::Yes) => return self.first(next_tiers(), conditional),
                // It must be allowed whether or not this rule matches.
                (Action::Pass, Match::Maybe) => match self.first(next_tiers(), &mut Vec::new()) {
                    Verdict { allowed: true, .. } => {}
                    denial => return denial,
                },
            }
        }
        Verdict { allowed: !self.is_isolated, ..Verdict::default() }
    }
}

/// The NetworkPolicy tier has no priorities. There, any denial goes before every allowance.
fn rank(rule: &Rule) -> (Tier, u16) {
    match rule.name.tier {
        Tier::NetworkPolicy => (Tier::NetworkPolicy, (rule.action != Action::Deny).into()),
        tier => (tier, rule.name.priority),
    }
}
