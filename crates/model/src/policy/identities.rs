//! Maps addresses to identities. Peers that the node's rules cannot tell apart share one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use ipnet::IpNet;

use super::id_allocator::IdAllocator;
use super::ranges::{Position, position, position_after, prefixes_between};
use crate::ipcache::IpCache;
use crate::net::Protocol;
use crate::objects::network_policy::{Peer, PeerSelector};
use crate::objects::{NamedPort, Profile};

/// How many distinct `from` and `to` lists the policies of one node's pods may have. It bounds an identity's size.
pub const MAX_PEER_SELECTORS: usize = 4095;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    pub selectors: FixedBitSet,
    /// The pod's named ports that an egress rule refers to.
    pub ports: Vec<NamedPort>,
}

pub type PortNames = BTreeSet<(Protocol, Box<str>)>;

#[derive(Default)]
pub struct Identities {
    pub selectors: IdAllocator<PeerSelector>,
    pub ids: IdAllocator<Arc<Identity>>,
    port_names: PortNames,
    /// For the addresses from each position up to the next: the selectors whose `ipBlock`s contain them.
    segments: BTreeMap<Position, Arc<Identity>>,
    /// `segments` as prefixes and identity numbers.
    blocks: HashMap<IpNet, u32>,
    /// The selector cache: which selectors match each profile. Only a new selector is evaluated against all
    /// profiles.
    selected: HashMap<Arc<Profile>, FixedBitSet>,
    /// The selectors that are not in `selected` yet.
    unevaluated: Vec<u32>,
}

/// An address needs an identity that has no number yet.
pub struct UnallocatedIdentity;

fn empty_selector_set() -> FixedBitSet {
    FixedBitSet::with_capacity(MAX_PEER_SELECTORS + 1)
}

impl Identities {
    /// Returns whether [`Self::reallocate`] must follow.
    pub fn set_selectors(&mut self, selectors: HashSet<PeerSelector>, port_names: PortNames) -> bool {
        let changed = self.selectors.assign(selectors);
        if !changed.is_empty() {
            self.segments = segments(&self.selectors);
        }
        self.unevaluated.extend(&changed);
        std::mem::replace(&mut self.port_names, port_names) != self.port_names || !changed.is_empty()
    }

    pub fn forget_namespaces(&mut self, namespaces: &HashSet<Box<str>>) {
        self.selected.retain(|profile, _| !namespaces.contains(&profile.namespace));
    }

    /// Whether no rule depends on the peer.
    pub fn ignores_peers(&self) -> bool {
        self.selectors.iter().next().is_none() && self.port_names.is_empty()
    }

    /// Allocates a number for every identity in use. Returns the whole table.
    pub fn reallocate<'a>(
        &mut self,
        pods: impl Iterator<Item = (IpAddr, &'a Arc<Profile>)>,
        ipcache: &IpCache,
    ) -> HashMap<IpNet, u32> {
        let (mut cached, unevaluated) =
            (std::mem::take(&mut self.selected), std::mem::take(&mut self.unevaluated));
        let new: Vec<_> = self.selectors.iter().filter(|(_, id)| unevaluated.contains(id)).collect();
        // Pods with one profile in one segment are equivalent, so each such group is evaluated once.
        let mut groups: HashMap<_, Vec<IpAddr>> = HashMap::new();
        for (address, profile) in pods.take_while(|_| !self.ignores_peers()) {
            groups
                .entry((profile, self.segment_of(address).map(|(start, _)| *start)))
                .or_default()
                .push(address);
        }

        let mut in_use: HashSet<_> =
            self.segments.values().filter(|identity| !identity.selectors.is_clear()).cloned().collect();
        let mut members = Vec::new();
        for ((profile, segment), addresses) in groups {
            let selected =
                self.selected.entry(profile.clone()).or_insert_with(|| match cached.remove(profile) {
                    Some(mut selected) => {
                        unevaluated.iter().for_each(|id| selected.remove(*id as usize));
                        selected.extend(selecting(new.iter().copied(), profile, ipcache));
                        selected
                    }
                    None => selection(self.selectors.iter(), profile, ipcache),
                });
            let around = segment.and_then(|start| self.segments.get(&start));
            let Some(identity) = distinct_identity(selected.clone(), profile, around, &self.port_names)
            else {
                continue;
            };
            let shared = in_use.get(&identity).cloned().unwrap_or_else(|| identity.into());
            in_use.insert(shared.clone());
            members.push((shared, addresses));
        }
        self.ids.assign(in_use);

        let ends = self.segments.keys().skip(1).copied().map(Some).chain([None]);
        self.blocks = (self.segments.iter().zip(ends))
            .filter_map(|((start, identity), end)| Some((*start, end, self.ids.get(identity)?)))
            .flat_map(|(start, end, id)| prefixes_between(start, end).map(move |prefix| (prefix, id)))
            .collect();
        let mut table = self.blocks.clone();
        for (identity, addresses) in members {
            let Some(id) = self.ids.get(&identity) else { continue };
            table.extend(addresses.into_iter().map(|address| (address.into(), id)));
        }
        table
    }

    /// What the table should hold for exactly this address.
    pub fn entry_for(
        &self,
        address: IpAddr,
        profile: Option<&Arc<Profile>>,
        ipcache: &IpCache,
    ) -> Result<Option<u32>, UnallocatedIdentity> {
        let around = self.segment_of(address).map(|(_, identity)| identity);
        let identity = profile.filter(|_| !self.ignores_peers()).and_then(|profile| {
            let selected = selection(self.selectors.iter(), profile, ipcache);
            distinct_identity(selected, profile, around, &self.port_names)
        });
        match identity {
            Some(identity) => self.ids.get(&identity.into()).map(Some).ok_or(UnallocatedIdentity),
            None => Ok(self.blocks.get(&address.into()).copied()),
        }
    }

    fn segment_of(&self, address: IpAddr) -> Option<(&Position, &Arc<Identity>)> {
        self.segments.range(..=position(address)).next_back()
    }
}

fn selecting<'a>(
    selectors: impl Iterator<Item = (&'a PeerSelector, u32)>,
    profile: &Profile,
    ipcache: &IpCache,
) -> impl Iterator<Item = usize> {
    let namespace_labels = ipcache.namespace_labels(&profile.namespace);
    selectors
        .filter(move |(peers, _)| peers.iter().any(|peer| peer.selects(profile, namespace_labels)))
        .map(|(_, id)| id as usize)
}

fn selection<'a>(
    selectors: impl Iterator<Item = (&'a PeerSelector, u32)>,
    profile: &Profile,
    ipcache: &IpCache,
) -> FixedBitSet {
    let mut selected = empty_selector_set();
    selected.extend(selecting(selectors, profile, ipcache));
    selected
}

/// `None` if the pod needs no entry, because the `ipBlock` segment `around` it gives the same identity.
fn distinct_identity(
    mut selectors: FixedBitSet,
    profile: &Profile,
    around: Option<&Arc<Identity>>,
    port_names: &PortNames,
) -> Option<Identity> {
    let is_named = |port: &&NamedPort| port_names.contains(&(port.protocol, port.name.clone()));
    let ports: Vec<_> = profile.ports.iter().filter(is_named).cloned().collect();
    let is_plain = around.map_or(selectors.is_clear(), |around| selectors.is_subset(&around.selectors));
    around.inspect(|around| selectors.union_with(&around.selectors));
    (!is_plain || !ports.is_empty()).then_some(Identity { selectors, ports })
}

/// Splits the address space wherever an `ipBlock` or an `except` starts or ends.
fn segments(selectors: &IdAllocator<PeerSelector>) -> BTreeMap<Position, Arc<Identity>> {
    // For each `ipBlock`: its selector, and a count that is zero while the sweep is inside it and outside its
    // exceptions.
    let mut blocks: Vec<(usize, i32)> = Vec::new();
    let mut edges: BTreeMap<Position, Vec<(usize, i32)>> = BTreeMap::new();
    for (peers, selector) in selectors.iter() {
        for peer in peers.iter() {
            let Peer::Block { range, except } = peer else { continue };
            for (range, step) in except.iter().map(|hole| (hole, 1)).chain([(range, -1)]) {
                let ends = [(Some(position(range.network())), step), (position_after(range), -step)];
                for (at, step) in ends.into_iter().filter_map(|(at, step)| Some((at?, step))) {
                    edges.entry(at).or_default().push((blocks.len(), step));
                }
            }
            blocks.push((selector as usize, 1));
        }
    }

    let mut open_blocks = vec![0; MAX_PEER_SELECTORS + 1];
    let mut current = Identity { selectors: empty_selector_set(), ports: Vec::new() };
    let mut seen: HashSet<Arc<Identity>> = HashSet::new();
    let cross = |(at, steps): (Position, Vec<(usize, i32)>)| {
        for (block, step) in steps {
            let (selector, outside) = &mut blocks[block];
            open_blocks[*selector] += i32::from(*outside + step == 0) - i32::from(*outside == 0);
            *outside += step;
            current.selectors.set(*selector, open_blocks[*selector] > 0);
        }
        let shared = seen.get(&current).cloned().unwrap_or_else(|| current.clone().into());
        seen.insert(shared.clone());
        (at, shared)
    };
    edges.into_iter().map(cross).collect()
}
