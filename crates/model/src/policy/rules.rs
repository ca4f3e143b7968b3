//! Gathers the rules that apply to each of the node's pods, and spells them out as grants.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::identities::{Identities, Identity, PortNames};
use super::numbers::Numbers;
use super::store::Policies;
use super::tables::{PolicyKey, PortPrefix, WILDCARD_IDENTITY};
use crate::objects::network_policy::{Direction, PeerSelector, Policy, Port};
use crate::objects::{Name, NamedPort, Profile};

/// How many distinct `from` and `to` lists the policies of one node's pods may have. It bounds an identity's size.
pub const MAX_PEER_SELECTORS: usize = 4095;

/// Why a policy allows nothing on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooManyPeerSelectors,
    /// With the other policies of the same pod, it needs more grants than there is room for.
    TooManyEntries,
}

/// One of the node's pods, as far as policies can tell it from the others.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Tenant {
    Known(Arc<Profile>),
    /// Any policy of this namespace may isolate it, and none is known to allow it anything.
    Unknown(Box<str>),
}

impl Tenant {
    fn namespace(&self) -> &str {
        match self {
            Self::Known(profile) => &profile.namespace,
            Self::Unknown(namespace) => namespace,
        }
    }
}

/// A policy, and the tenants that it selects.
pub struct Relevant<'a> {
    pub name: &'a Name,
    pub policy: &'a Policy,
    tenants: Vec<&'a Tenant>,
    pub is_admitted: bool,
}

/// The policies that select any of `tenants`, and their audiences. The smallest are admitted first, so that a
/// huge policy harms only its own pods.
pub fn relevant<'a>(
    policies: &'a Policies,
    tenants: impl Iterator<Item = &'a Tenant>,
) -> (Vec<Relevant<'a>>, HashSet<PeerSelector>) {
    let mut by_namespace: BTreeMap<&str, HashSet<&Tenant>> = BTreeMap::new();
    tenants.for_each(|tenant| _ = by_namespace.entry(tenant.namespace()).or_default().insert(tenant));

    let mut found = Vec::new();
    for (namespace, tenants) in by_namespace {
        for (name, policy) in policies.of_namespace(namespace) {
            let is_selected = |tenant: &&Tenant| match tenant {
                Tenant::Known(profile) => policy.pods.matches(&profile.labels),
                Tenant::Unknown(_) => true,
            };
            let tenants: Vec<_> = tenants.iter().copied().filter(is_selected).collect();
            found.extend((!tenants.is_empty()).then_some(Relevant {
                name,
                policy,
                tenants,
                is_admitted: true,
            }));
        }
    }

    let audiences_of = |policy: &'a Policy| {
        let rules = Direction::BOTH.into_iter().filter_map(|direction| policy.rules(direction)).flatten();
        rules.filter_map(|rule| rule.peers.as_ref())
    };
    found.sort_by_cached_key(|relevant| audiences_of(relevant.policy).count());
    let mut audiences = HashSet::new();
    for relevant in &mut found {
        let new: HashSet<_> = audiences_of(relevant.policy).filter(|new| !audiences.contains(*new)).collect();
        relevant.is_admitted = audiences.len() + new.len() <= MAX_PEER_SELECTORS;
        if relevant.is_admitted {
            audiences.extend(new.into_iter().cloned());
        }
    }
    (found, audiences)
}

/// The names that must be looked up on the peer.
pub fn egress_port_names(relevant: &[Relevant]) -> PortNames {
    let rules = relevant.iter().filter_map(|relevant| relevant.policy.egress.as_ref()).flatten();
    let name = |port: &Port| match port {
        Port::Named(protocol, name) => Some((*protocol, name.clone())),
        Port::Any | Port::Range(..) => None,
    };
    rules.flat_map(|rule| &rule.ports).filter_map(name).collect()
}

/// What a pod may do in one direction: ports, by the number of the audience that may use them, or for anyone.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct RuleSet(BTreeMap<Option<u32>, BTreeSet<Port>>);

/// The rule set of each tenant and direction that is isolated.
pub fn rule_sets<'a>(
    relevant: &[Relevant<'a>],
    audiences: &Numbers<PeerSelector>,
) -> HashMap<(&'a Tenant, Direction), RuleSet> {
    let mut sets: HashMap<_, RuleSet> = HashMap::new();
    for (relevant, direction) in
        relevant.iter().flat_map(|one| Direction::BOTH.map(|direction| (one, direction)))
    {
        let Some(rules) = relevant.policy.rules(direction) else { continue };
        let admitted = rules.iter().filter(|_| relevant.is_admitted);
        let numbered: Vec<_> = admitted
            .filter_map(|rule| match &rule.peers {
                Some(peers) => Some((Some(audiences.get(peers)?), &rule.ports)),
                None => Some((None, &rule.ports)),
            })
            .collect();
        for &tenant in &relevant.tenants {
            let set = sets.entry((tenant, direction)).or_default();
            let Tenant::Known(profile) = tenant else { continue };
            for (audience, ports) in &numbered {
                let allowed = set.0.entry(*audience).or_default();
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

/// Spells out as many rule sets as fit in `capacity`, the smallest first. Also returns those that did not fit.
pub fn allowed(
    sets: &Numbers<RuleSet>,
    identities: &Identities,
    capacity: usize,
) -> (HashMap<PolicyKey, ()>, HashSet<u32>) {
    let mut members: HashMap<Option<u32>, Vec<(&Identity, u32)>> = HashMap::new();
    for (identity, number) in identities.numbers.iter() {
        let audiences = identity.audiences.ones().map(|audience| Some(audience as u32));
        audiences
            .chain([None])
            .for_each(|audience| members.entry(audience).or_default().push((identity, number)));
    }
    let spell = |set, rule_set| spell_out(set, rule_set, &members);

    let mut sized: Vec<_> = sets
        .iter()
        .map(|(set, number)| (spell(set, number).take(capacity + 1).count(), number, set))
        .collect();
    sized.sort_unstable_by_key(|(size, number, _)| (*size, *number));
    let (mut allowed, mut refused) = (HashMap::new(), HashSet::new());
    for (size, number, set) in sized {
        if allowed.len() + size <= capacity {
            allowed.extend(spell(set, number).map(|grant| (grant, ())));
        } else {
            refused.insert(number);
        }
    }
    (allowed, refused)
}

fn spell_out<'a>(
    set: &'a RuleSet,
    rule_set: u32,
    members: &'a HashMap<Option<u32>, Vec<(&Identity, u32)>>,
) -> impl Iterator<Item = PolicyKey> {
    let each_port = set.0.iter().flat_map(|(audience, ports)| ports.iter().map(move |port| (audience, port)));
    each_port.flat_map(move |(audience, port)| {
        let members = members.get(audience).map_or(&[][..], Vec::as_slice);
        let pairs: Vec<(u32, Port)> = match (port, audience) {
            (Port::Named(..), _) => (members.iter())
                .flat_map(|(identity, number)| resolve(port, &identity.ports).map(|port| (*number, port)))
                .collect(),
            (_, Some(_)) => members.iter().map(|(_, number)| (*number, port.clone())).collect(),
            (_, None) => vec![(WILDCARD_IDENTITY, port.clone())],
        };
        let allowed =
            move |(identity, port)| prefixes(&port).map(move |ports| PolicyKey { rule_set, identity, ports });
        pairs.into_iter().flat_map(allowed)
    })
}

fn prefixes(port: &Port) -> impl Iterator<Item = Option<PortPrefix>> + use<> {
    let range = match *port {
        Port::Range(protocol, first, last) => Some(PortPrefix::covering(protocol, first, last)),
        Port::Any | Port::Named(..) => None,
    };
    range.into_iter().flatten().map(Some).chain((*port == Port::Any).then_some(None))
}
