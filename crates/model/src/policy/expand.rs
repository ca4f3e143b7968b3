//! Expands rule sets into the policy map's verdicts.
//!
//! The wildcard identity gets the verdicts for a peer that no selector matches. Any other identity gets entries only
//! where its own differ.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::id_allocator::IdAllocator;
use super::identities::{Identities, Identity, Ports, SelectorKey};
use super::matching::Match;
use super::ports::{PortPrefix, ProtocolPort};
use super::precedence::{DNS_PORTS, RuleSet, Verdict};
use super::tables::{PolicyKey, WILDCARD_IDENTITY};
use crate::net::Protocol;
use crate::objects::policy::{Port, Tier};

pub type Verdicts = HashMap<PolicyKey, Arc<Verdict>>;
/// The verdict from each point up to the next.
type Steps = BTreeMap<u32, Arc<Verdict>>;

/// Expands as many rule sets as fit in `capacity`: the host's first, and then the smallest. Also returns those that
/// did not fit, and so deny all but a node's exemptions.
pub fn verdicts(
    sets: &IdAllocator<RuleSet>,
    identities: &Identities,
    capacity: usize,
) -> (Verdicts, HashSet<u32>) {
    let mut members: HashMap<Option<u32>, Vec<(&Identity, u32)>> = HashMap::default();
    for (identity, id) in identities.ids.iter().filter(|(_, id)| **id != WILDCARD_IDENTITY) {
        let selectors = identity.selection.selectors().map(Some).chain([None]);
        selectors.for_each(|selector| members.entry(selector).or_default().push((identity, *id)));
    }
    let expand = |set: &RuleSet, id, limit| Expander::new(set, identities).expand(id, &members, limit);

    let mut expanded: Vec<_> = sets.iter().map(|(set, id)| (expand(set, id, capacity), id, set)).collect();
    let exemptions = |set: &RuleSet| set.rules.partition_point(|rule| rule.name.tier == Tier::Exempt);
    expanded.sort_unstable_by_key(|(entries, id, set)| {
        (exemptions(set) == 0, entries.as_ref().map_or(usize::MAX, Vec::len), *id)
    });
    let (mut all, mut refused) = (Verdicts::default(), HashSet::default());
    for (entries, id, set) in expanded {
        let entries = entries.filter(|entries| all.len() + entries.len() <= capacity).or_else(|| {
            refused.insert(id);
            expand(&RuleSet::new(set.rules[..exemptions(set)].to_vec(), true), id, usize::MAX)
        });
        all.extend(entries.into_iter().flatten());
    }
    (all, refused)
}

struct Expander<'a> {
    set: &'a RuleSet,
    /// The positions of the rules with each selector, or with `None` of those for anyone.
    by_selector: HashMap<Option<u32>, Vec<usize>>,
    has_named_ports: bool,
}

impl<'a> Expander<'a> {
    fn new(set: &'a RuleSet, identities: &Identities) -> Self {
        let mut by_selector: HashMap<_, Vec<_>> = HashMap::default();
        for (position, rule) in set.rules.iter().enumerate() {
            let selector = SelectorKey::of(rule).and_then(|key| identities.selectors.get(&key));
            by_selector.entry(selector).or_default().push(position);
        }
        let has_named_ports = set.rules.iter().flat_map(|rule| &rule.ports).any(is_named);
        Self { set, by_selector, has_named_ports }
    }

    /// `None` if there are over `limit` entries.
    fn expand(
        &self,
        rule_set: u32,
        members: &HashMap<Option<u32>, Vec<(&Identity, u32)>>,
        limit: usize,
    ) -> Option<Vec<(PolicyKey, Arc<Verdict>)>> {
        let mut entries = Vec::new();
        let mut add = |identity, differing: &[(PortPrefix, Arc<Verdict>)]| {
            let entry = |(ports, verdict): &(PortPrefix, Arc<Verdict>)| {
                (PolicyKey { rule_set, identity, ports: *ports }, verdict.clone())
            };
            entries.extend(differing.iter().map(entry));
            (entries.len() <= limit).then_some(())
        };
        let wildcard = self.steps(&self.matching(&Identity::default()), &Ports::None);
        add(WILDCARD_IDENTITY, &differences(&wildcard, &Steps::from([(0, Arc::default())])))?;

        let selectors = self.by_selector.keys().filter(|selector| selector.is_some() || self.has_named_ports);
        let concerned = selectors.filter_map(|selector| members.get(selector)).flatten();
        // Identities that differ only in what other rule sets select get the same entries.
        let mut known = HashMap::default();
        for (id, identity) in concerned.map(|(identity, id)| (*id, *identity)).collect::<HashMap<_, _>>() {
            let view =
                (self.matching(identity), if self.has_named_ports { &identity.ports } else { &Ports::None });
            let differing = known
                .entry(view)
                .or_insert_with_key(|(matching, ports)| differences(&self.steps(matching, ports), &wildcard));
            add(id, differing)?;
        }
        Some(entries)
    }

    /// The positions of the rules whose peers match.
    fn matching(&self, identity: &Identity) -> BTreeMap<usize, Match> {
        let selection = &identity.selection;
        let selectors =
            selection.selectors().map(|id| (Some(id), selection.get(id))).chain([(None, Match::Yes)]);
        let rules_of = |(selector, is_match)| {
            self.by_selector.get(&selector).into_iter().flatten().map(move |position| (*position, is_match))
        };
        selectors.flat_map(rules_of).collect()
    }

    /// Sweeps the ports, and decides wherever a rule's range starts or ends.
    fn steps(&self, matching: &BTreeMap<usize, Match>, ports: &Ports) -> Steps {
        let mut edges = BTreeMap::from([(0, Vec::new())]);
        for (&position, &is_match) in matching {
            for (range, certainty) in
                self.set.rules[position].ports.iter().flat_map(|port| ranges(port, ports))
            {
                let key = (position, is_match.min(certainty));
                edges.entry(range.start).or_default().push((key, 1));
                edges.entry(range.end).or_default().push((key, -1));
            }
        }
        for dns in DNS_PORTS.map(ProtocolPort::from).into_iter().filter(|_| self.set.learns_from_any_resolver)
        {
            [dns.0, dns.0 + 1].into_iter().for_each(|edge| _ = edges.entry(edge).or_default());
        }
        edges.remove(&ProtocolPort::ALL.end);

        let (mut open, mut steps) = (BTreeMap::<_, i32>::new(), Steps::new());
        for (point, changes) in edges {
            changes.into_iter().for_each(|(key, step)| *open.entry(key).or_default() += step);
            open.retain(|_, count| *count > 0);
            let rules: Vec<_> =
                open.keys().map(|&(position, is_match)| (is_match, &self.set.rules[position])).collect();
            let verdict = self.set.decide(&rules, ProtocolPort(point));
            if steps.values().next_back().is_none_or(|last| **last != verdict) {
                steps.insert(point, verdict.into());
            }
        }
        steps
    }
}

fn is_named(port: &Port) -> bool {
    matches!(port, Port::Named(..))
}

/// Any port of an unknown pod may have a name.
fn ranges(port: &Port, ports: &Ports) -> Vec<(Range<u32>, Match)> {
    match (port, ports) {
        (Port::Named(protocol, _), Ports::Unknown) => {
            let protocols = Protocol::ALL.into_iter().filter(|it| protocol.is_none_or(|named| named == *it));
            let all = protocols.flat_map(|it| Vec::from_iter(Port::all_of(it as u8).ranges(&[])));
            all.map(|range| (range, Match::Maybe)).collect()
        }
        (_, Ports::OfPod(named)) => port.ranges(named).map(|range| (range, Match::Yes)).collect(),
        _ => port.ranges(&[]).map(|range| (range, Match::Yes)).collect(),
    }
}

/// The entries that make `own` out of `fallback`. A step that differs anywhere is written whole.
fn differences(own: &Steps, fallback: &Steps) -> Vec<(PortPrefix, Arc<Verdict>)> {
    let ends = own.keys().skip(1).copied().chain([ProtocolPort::ALL.end]);
    let mut entries = Vec::new();
    for ((&start, verdict), end) in own.iter().zip(ends) {
        let at_start = fallback.range(..=start).next_back();
        let mut overlapping = at_start.into_iter().chain(fallback.range(start..end));
        if overlapping.any(|(_, other)| other != verdict) {
            entries.extend(PortPrefix::covering(start..end).map(|prefix| (prefix, verdict.clone())));
        }
    }
    entries
}

/// The ports on which pods reach the DNS proxy.
pub fn proxied_ports(verdicts: &Verdicts) -> BTreeSet<u16> {
    let proxied = verdicts.iter().filter(|(_, verdict)| verdict.lookups.is_some());
    // Neighbouring ports with one verdict share a prefix.
    let ports =
        proxied.flat_map(|(key, _)| (0..1 << key.ports.free_bits).map(|step| key.ports.first.port() + step));
    ports.collect()
}
