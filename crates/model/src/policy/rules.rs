//! Gathers the rules of each local endpoint, and expands them into policy map keys.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::id_allocator::IdAllocator;
use super::identities::{Identities, Identity, MAX_PEER_SELECTORS, PortNames};
use super::store::Policies;
use super::tables::{PolicyKey, PortPrefix, WILDCARD_IDENTITY};
use crate::objects::network_policy::{Direction, PeerSelector, Policy, Port};
use crate::objects::{Name, NamedPort, Profile};

/// Why a policy allows nothing on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooManyPeerSelectors,
    /// Together with its pod's other policies, it needs more entries than the policy map has free.
    TooManyEntries,
}

/// All that policy can see of a local endpoint. Endpoints with equal keys get the same rules.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum EndpointKey {
    Labelled(Arc<Profile>),
    /// Its Pod has not arrived yet, so only its namespace is known. Any policy there isolates it, and none allows
    /// it anything.
    Pending(Box<str>),
}

impl EndpointKey {
    fn namespace(&self) -> &str {
        match self {
            Self::Labelled(profile) => &profile.namespace,
            Self::Pending(namespace) => namespace,
        }
    }
}

/// A policy, and the local endpoints that it selects.
pub struct Relevant<'a> {
    pub name: &'a Name,
    pub policy: &'a Policy,
    endpoints: Vec<&'a EndpointKey>,
    pub is_admitted: bool,
}

/// The policies that select any of `endpoints`, and their peer selectors. The smallest are admitted first, so that
/// a huge policy harms only its own pods.
pub fn relevant<'a>(
    policies: &'a Policies,
    endpoints: impl Iterator<Item = &'a EndpointKey>,
) -> (Vec<Relevant<'a>>, HashSet<PeerSelector>) {
    let mut by_namespace: BTreeMap<&str, HashSet<&EndpointKey>> = BTreeMap::new();
    endpoints.for_each(|endpoint| _ = by_namespace.entry(endpoint.namespace()).or_default().insert(endpoint));

    let mut found = Vec::new();
    for (namespace, endpoints) in by_namespace {
        for (name, policy) in policies.of_namespace(namespace) {
            let is_selected = |endpoint: &&EndpointKey| match endpoint {
                EndpointKey::Labelled(profile) => policy.pods.matches(&profile.labels),
                EndpointKey::Pending(_) => true,
            };
            let endpoints: Vec<_> = endpoints.iter().copied().filter(is_selected).collect();
            found.extend((!endpoints.is_empty()).then_some(Relevant {
                name,
                policy,
                endpoints,
                is_admitted: true,
            }));
        }
    }

    let selectors_of = |policy: &'a Policy| {
        let rules = Direction::BOTH.into_iter().filter_map(|direction| policy.rules(direction)).flatten();
        rules.filter_map(|rule| rule.peers.as_ref())
    };
    found.sort_by_cached_key(|relevant| selectors_of(relevant.policy).count());
    let mut selectors = HashSet::new();
    for relevant in &mut found {
        let new: HashSet<_> = selectors_of(relevant.policy).filter(|new| !selectors.contains(*new)).collect();
        relevant.is_admitted = selectors.len() + new.len() <= MAX_PEER_SELECTORS;
        if relevant.is_admitted {
            selectors.extend(new.into_iter().cloned());
        }
    }
    (found, selectors)
}

/// The named ports of egress rules, which are resolved on the peer.
pub fn egress_port_names(relevant: &[Relevant]) -> PortNames {
    let rules = relevant.iter().filter_map(|relevant| relevant.policy.egress.as_ref()).flatten();
    let name = |port: &Port| match port {
        Port::Named(protocol, name) => Some((*protocol, name.clone())),
        Port::Any | Port::Range(..) => None,
    };
    rules.flat_map(|rule| &rule.ports).filter_map(name).collect()
}

/// What an endpoint allows in one direction: the ports for each peer selector's ID, or with `None` for any peer.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct RuleSet(BTreeMap<Option<u32>, BTreeSet<Port>>);

/// The rule set of each endpoint, for each direction in which it is isolated.
pub fn rule_sets<'a>(
    relevant: &[Relevant<'a>],
    selectors: &IdAllocator<PeerSelector>,
) -> HashMap<(&'a EndpointKey, Direction), RuleSet> {
    let mut sets: HashMap<_, RuleSet> = HashMap::new();
    for (relevant, direction) in
        relevant.iter().flat_map(|one| Direction::BOTH.map(|direction| (one, direction)))
    {
        let Some(rules) = relevant.policy.rules(direction) else { continue };
        let admitted = rules.iter().filter(|_| relevant.is_admitted);
        let numbered: Vec<_> = admitted
            .filter_map(|rule| match &rule.peers {
                Some(peers) => Some((Some(selectors.get(peers)?), &rule.ports)),
                None => Some((None, &rule.ports)),
            })
            .collect();
        for &endpoint in &relevant.endpoints {
            let set = sets.entry((endpoint, direction)).or_default();
            let EndpointKey::Labelled(profile) = endpoint else { continue };
            for (selector, ports) in &numbered {
                let allowed = set.0.entry(*selector).or_default();
                for port in *ports {
                    match (port, direction) {
                        (Port::Named(..), Direction::Ingress) => {
                            allowed.extend(resolve(port, &profile.ports))
                        }
                        _ => _ = allowed.insert(port.clone()),
                    }
                }
            }
        }
    }
    sets
}

fn resolve(wanted: &Port, ports: &[NamedPort]) -> impl Iterator<Item = Port> {
    let matching = ports.iter().filter(move |port| {
        matches!(wanted, Port::Named(protocol, name) if *protocol == port.protocol && *name == port.name)
    });
    matching.map(|port| Port::Range(port.protocol, port.number, port.number))
}

/// Expands as many rule sets as fit in `capacity`, the smallest first. Also returns those that did not fit.
pub fn allowed_keys(
    sets: &IdAllocator<RuleSet>,
    identities: &Identities,
    capacity: usize,
) -> (HashMap<PolicyKey, ()>, HashSet<u32>) {
    let mut members: HashMap<Option<u32>, Vec<(&Identity, u32)>> = HashMap::new();
    for (identity, id) in identities.ids.iter() {
        let selectors = identity.selectors.ones().map(|selector| Some(selector as u32));
        selectors
            .chain([None])
            .for_each(|selector| members.entry(selector).or_default().push((identity, id)));
    }
    let expand_set = |set, rule_set| expand(set, rule_set, &members);

    let mut sized: Vec<_> =
        sets.iter().map(|(set, id)| (expand_set(set, id).take(capacity + 1).count(), id, set)).collect();
    sized.sort_unstable_by_key(|(size, id, _)| (*size, *id));
    let (mut allowed, mut refused) = (HashMap::new(), HashSet::new());
    for (size, id, set) in sized {
        if allowed.len() + size <= capacity {
            allowed.extend(expand_set(set, id).map(|grant| (grant, ())));
        } else {
            refused.insert(id);
        }
    }
    (allowed, refused)
}

fn expand<'a>(
    set: &'a RuleSet,
    rule_set: u32,
    members: &'a HashMap<Option<u32>, Vec<(&Identity, u32)>>,
) -> impl Iterator<Item = PolicyKey> {
    let each_port = set.0.iter().flat_map(|(selector, ports)| ports.iter().map(move |port| (selector, port)));
    each_port.flat_map(move |(selector, port)| {
        let members = members.get(selector).map_or(&[][..], Vec::as_slice);
        let pairs: Vec<(u32, Port)> = match (port, selector) {
            (Port::Named(..), _) => (members.iter())
                .flat_map(|(identity, id)| resolve(port, &identity.ports).map(|port| (*id, port)))
                .collect(),
            (_, Some(_)) => members.iter().map(|(_, id)| (*id, port.clone())).collect(),
            (_, None) => vec![(WILDCARD_IDENTITY, port.clone())],
        };
        let keys =
            move |(identity, port)| prefixes(&port).map(move |ports| PolicyKey { rule_set, identity, ports });
        pairs.into_iter().flat_map(keys)
    })
}

fn prefixes(port: &Port) -> impl Iterator<Item = Option<PortPrefix>> + use<> {
    let range = match *port {
        Port::Range(protocol, first, last) => Some(PortPrefix::covering(protocol, first, last)),
        Port::Any | Port::Named(..) => None,
    };
    range.into_iter().flatten().map(Some).chain((*port == Port::Any).then_some(None))
}
