//! Maps addresses to identities. Peers that the node's rules cannot tell apart share one.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::id_allocator::IdAllocator;
use super::matching::{Match, Who};
use super::precedence::RuleSet;
use super::prefixes::{Prefixes, Selection, Territory, without_redundant};
use super::tables::{PeerKey, Tracked, WILDCARD_IDENTITY};
use crate::ipcache::IpCache;
use crate::objects::policy::{Action, Peer, PeerSelector, Port, Rule};
use crate::objects::{NamedPort, Profile};

/// How many distinct `from` and `to` lists the policies of one node's pods may have. It bounds an identity's size.
pub const MAX_PEER_SELECTORS: usize = 4095;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SelectorKey {
    peers: PeerSelector,
    /// Its rule does not allow, so it also concerns the peers that it may match.
    minds_doubt: bool,
}

impl SelectorKey {
    pub fn of(rule: &Rule) -> Option<Self> {
        Some(Self { peers: rule.peers.clone()?, minds_doubt: rule.action != Action::Allow })
    }

    fn selects(&self, who: Who) -> Match {
        match self.peers.iter().map(|peer| peer.selects(who)).max() {
            Some(Match::Maybe) if self.minds_doubt => Match::Maybe,
            Some(Match::Yes) => Match::Yes,
            _ => Match::No,
        }
    }

    /// Whether it matches anyone but known pods.
    fn needs_territory(&self) -> bool {
        self.minds_doubt || self.peers.iter().any(|peer| !matches!(peer, Peer::Pods(_)))
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub selection: Selection,
    pub ports: Ports,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub enum Ports {
    #[default]
    None,
    /// Those of a pod's named ports that an egress rule refers to.
    OfPod(Vec<NamedPort>),
    /// Of an unknown pod, where an egress rule denies a named port.
    Unknown,
}

#[derive(Default, PartialEq)]
struct PortNames {
    all: BTreeSet<Box<str>>,
    are_denied: bool,
}

/// Every pod has an entry while any rule depends on peers. So a new selector mostly changes what identities mean,
/// and not who has them.
#[derive(Default)]
pub struct Identities {
    pub selectors: IdAllocator<SelectorKey>,
    pub ids: HashMap<Identity, u32>,
    /// Some pods have no entry, for want of room, and count as unknown.
    pub is_truncated: bool,
    port_names: PortNames,
    prefixes: Prefixes,
    /// The selector cache. Only a new selector is evaluated against all profiles.
    selected: HashMap<Arc<Profile>, Selection>,
    /// The selectors that are not in `selected` yet, or no longer exist.
    changed: HashSet<u32>,
}

/// The change needs [`Identities::reallocate`].
pub struct Unallocated;

impl Identities {
    /// Returns whether [`Self::reallocate`] must follow.
    pub fn follow<'a>(&mut self, sets: impl Iterator<Item = &'a RuleSet>) -> bool {
        let (mut selectors, mut port_names) = (HashSet::default(), PortNames::default());
        for rule in sets.flat_map(|set| &set.rules) {
            selectors.extend(SelectorKey::of(rule));
            for port in &rule.ports {
                let Port::Named(_, name) = port else { continue };
                port_names.all.insert(name.clone());
                port_names.are_denied |= rule.action != Action::Allow;
            }
        }
        self.changed.extend(self.selectors.assign(selectors));
        std::mem::replace(&mut self.port_names, port_names) != self.port_names || !self.changed.is_empty()
    }

    pub fn forget_namespaces(&mut self, namespaces: &std::collections::HashSet<Box<str>>) {
        self.selected.retain(|profile, _| !namespaces.contains(&profile.namespace));
    }

    /// Whether no rule depends on the peer.
    pub fn ignores_peers(&self) -> bool {
        self.selectors.iter().next().is_none() && self.port_names.all.is_empty()
    }

    /// Whether any rule depends on the nodes, their addresses or their pod CIDRs.
    pub fn needs_territory(&self) -> bool {
        self.port_names.are_denied || self.selectors.iter().any(|(key, _)| key.needs_territory())
    }

    /// Returns the whole table. `held` is the last one, whose numbers are kept for as many addresses as can be.
    pub fn reallocate<'a>(
        &mut self,
        pods: impl Iterator<Item = (IpAddr, &'a Arc<Profile>)>,
        (ipcache, territory): (&IpCache, &Territory),
        held: &Tracked<PeerKey, u32>,
        capacity: usize,
    ) -> HashMap<PeerKey, u32> {
        let mut classes = Classes::default();
        let mut members = self.classify_prefixes(territory, &mut classes);
        let room = capacity.saturating_sub(members.len());
        let (mut cached, changed) = (std::mem::take(&mut self.selected), std::mem::take(&mut self.changed));
        let new: Vec<_> = self.selectors.iter().filter(|(_, id)| changed.contains(id)).collect();

        // Pods with one profile in the same blocks are equivalent, so each such group is evaluated once.
        let (mut groups, mut of_pods) = (HashMap::default(), Vec::new());
        let ignores_peers = self.ignores_peers();
        for (address, profile) in pods.take_while(|_| !ignores_peers) {
            let around = self.prefixes.around(address);
            let class =
                groups.entry((Arc::as_ptr(profile), std::ptr::from_ref(around))).or_insert_with(|| {
                    let who = Who::pod(profile, ipcache);
                    let selected = self.selected.entry(profile.clone()).or_insert_with(|| {
                        match cached.remove(profile) {
                            Some(known) => known.without(&changed).union(&select(new.iter().copied(), who)),
                            None => select(self.selectors.iter(), who),
                        }
                    });
                    classes.number(identity_of_pod(profile, selected.union(around), &self.port_names))
                });
            of_pods.push((PeerKey::from(address), *class));
        }
        self.is_truncated = of_pods.len() > room;
        if self.is_truncated {
            let is_plain: HashSet<_> =
                classes.0.iter().filter(|(it, _)| it.selection.is_empty()).map(|it| *it.1).collect();
            of_pods.sort_unstable_by_key(|(key, class)| (is_plain.contains(class), key.net));
        }
        members.extend(of_pods.into_iter().take(room));

        let ids = classes.assign(&members, held);
        self.ids = classes.0.into_iter().map(|(identity, class)| (identity, ids[class])).collect();
        members.into_iter().map(|(key, class)| (key, ids[class])).collect()
    }

    /// What the table should hold for exactly this address.
    pub fn entry_for(
        &self,
        address: IpAddr,
        profile: Option<&Arc<Profile>>,
        ipcache: &IpCache,
    ) -> Result<Option<u32>, Unallocated> {
        if self.is_truncated || self.prefixes.names(address) {
            return Err(Unallocated);
        }
        let Some(profile) = profile.filter(|_| !self.ignores_peers()) else { return Ok(None) };
        let selection = select(self.selectors.iter(), Who::pod(profile, ipcache));
        let identity =
            identity_of_pod(profile, selection.union(self.prefixes.around(address)), &self.port_names);
        self.ids.get(&identity).map(|id| Some(*id)).ok_or(Unallocated)
    }

    fn classify_prefixes(&mut self, territory: &Territory, classes: &mut Classes) -> Vec<(PeerKey, usize)> {
        let selectors: Vec<_> = self.selectors.iter().filter(|(key, _)| key.needs_territory()).collect();
        let peers: Vec<_> = selectors.iter().map(|(key, id)| (*id, &*key.peers)).collect();
        let territory = self.needs_territory().then_some(territory);
        let entries;
        (self.prefixes, entries) =
            Prefixes::new(&peers, territory, |who| select(selectors.iter().copied(), who));
        let classify = |(key, selection, is_unknown_pod): (_, _, bool)| {
            let ports =
                if is_unknown_pod && self.port_names.are_denied { Ports::Unknown } else { Ports::None };
            (key, classes.number(Identity { selection, ports }))
        };
        let members = entries.into_iter().map(classify).collect();
        without_redundant(members, classes.number(Identity::default()))
    }
}

fn select<'a>(selectors: impl Iterator<Item = (&'a SelectorKey, u32)>, who: Who) -> Selection {
    selectors.map(|(key, id)| (id, key.selects(who))).collect()
}

fn identity_of_pod(profile: &Profile, selection: Selection, names: &PortNames) -> Identity {
    let ports = profile.ports.iter().filter(|port| names.all.contains(&port.name)).cloned().collect();
    Identity { selection, ports: Ports::OfPod(ports) }
}

/// The distinct identities, numbered from 0 as they are met.
#[derive(Default)]
struct Classes(HashMap<Identity, usize>);

impl Classes {
    fn number(&mut self, identity: Identity) -> usize {
        let next = self.0.len();
        *self.0.entry(identity).or_insert(next)
    }

    /// Gives each class the ID that most of its members have, unless a larger share of another class has that too.
    fn assign(&self, members: &[(PeerKey, usize)], held: &Tracked<PeerKey, u32>) -> Vec<u32> {
        let mut votes: HashMap<(usize, u32), usize> = HashMap::default();
        for (class, id) in members.iter().filter_map(|(key, class)| Some((*class, *held.get(key)?))) {
            *votes.entry((class, id)).or_default() += 1;
        }
        let mut votes = Vec::from_iter(votes);
        votes.sort_unstable_by_key(|&(pair, count)| (std::cmp::Reverse(count), pair));

        let (mut ids, mut taken) = (vec![None; self.0.len()], HashSet::from_iter([WILDCARD_IDENTITY]));
        if let Some(nobody) = self.0.get(&Identity::default()) {
            ids[*nobody] = Some(WILDCARD_IDENTITY);
        }
        for ((class, id), _) in votes {
            if ids[class].is_none() && taken.insert(id) {
                ids[class] = Some(id);
            }
        }
        let mut free = (1..).filter(|id| !taken.contains(id));
        ids.into_iter().filter_map(|id| id.or_else(|| free.next())).collect()
    }
}
