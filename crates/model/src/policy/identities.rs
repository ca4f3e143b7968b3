//! Sorts addresses into identities: what is left of a peer when only the node's rules look at it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use ipnet::IpNet;

use super::numbers::Numbers;
use super::ranges::{Position, position, position_after, prefixes_between};
use super::rules::MAX_PEER_SELECTORS;
use crate::ipcache::IpCache;
use crate::net::Protocol;
use crate::objects::network_policy::{Peer, PeerSelector};
use crate::objects::{NamedPort, Profile};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity {
    pub audiences: FixedBitSet,
    /// The pod's ports that an egress rule calls by name.
    pub ports: Vec<NamedPort>,
}

pub type PortNames = BTreeSet<(Protocol, Box<str>)>;

#[derive(Default)]
pub struct Identities {
    pub audiences: Numbers<PeerSelector>,
    pub numbers: Numbers<Arc<Identity>>,
    port_names: PortNames,
    /// From each position up to the next: the audiences whose `ipBlock`s hold these addresses.
    segments: BTreeMap<Position, Arc<Identity>>,
    /// The same as table entries.
    blocks: HashMap<IpNet, u32>,
    /// Which audiences select each profile, so that only a new audience has to be tried on all of them.
    selected: HashMap<Arc<Profile>, FixedBitSet>,
    /// The audiences of which `selected` knows nothing.
    untried: Vec<u32>,
}

/// An address has an identity that has no number yet.
pub struct Unnumbered;

fn nobody() -> FixedBitSet {
    FixedBitSet::with_capacity(MAX_PEER_SELECTORS + 1)
}

impl Identities {
    /// Returns whether [`Self::renumber`] must follow.
    pub fn attend_to(&mut self, audiences: HashSet<PeerSelector>, port_names: PortNames) -> bool {
        let changed = self.audiences.renew(audiences);
        if !changed.is_empty() {
            self.segments = segments(&self.audiences);
        }
        self.untried.extend(&changed);
        std::mem::replace(&mut self.port_names, port_names) != self.port_names || !changed.is_empty()
    }

    pub fn forget_namespaces(&mut self, namespaces: &HashSet<Box<str>>) {
        self.selected.retain(|profile, _| !namespaces.contains(&profile.namespace));
    }

    /// Whether no rule looks at who a peer is.
    pub fn is_blind(&self) -> bool {
        self.audiences.iter().next().is_none() && self.port_names.is_empty()
    }

    /// Gives every identity that is in use a number. Returns the whole table.
    pub fn renumber<'a>(
        &mut self,
        pods: impl Iterator<Item = (IpAddr, &'a Arc<Profile>)>,
        ipcache: &IpCache,
    ) -> HashMap<IpNet, u32> {
        let (mut earlier, untried) = (std::mem::take(&mut self.selected), std::mem::take(&mut self.untried));
        let new: Vec<_> = self.audiences.iter().filter(|(_, number)| untried.contains(number)).collect();
        // Pods of one profile in one segment are alike, so each such group is looked at once.
        let mut groups: HashMap<_, Vec<IpAddr>> = HashMap::new();
        for (address, profile) in pods.take_while(|_| !self.is_blind()) {
            groups
                .entry((profile, self.segment_of(address).map(|(start, _)| *start)))
                .or_default()
                .push(address);
        }

        let mut in_use: HashSet<_> =
            self.segments.values().filter(|identity| !identity.audiences.is_clear()).cloned().collect();
        let mut members = Vec::new();
        for ((profile, segment), addresses) in groups {
            let selected =
                self.selected.entry(profile.clone()).or_insert_with(|| match earlier.remove(profile) {
                    Some(mut selected) => {
                        untried.iter().for_each(|number| selected.remove(*number as usize));
                        selected.extend(selecting(new.iter().copied(), profile, ipcache));
                        selected
                    }
                    None => selection(self.audiences.iter(), profile, ipcache),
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
        self.numbers.renew(in_use);

        let ends = self.segments.keys().skip(1).copied().map(Some).chain([None]);
        self.blocks = (self.segments.iter().zip(ends))
            .filter_map(|((start, identity), end)| Some((*start, end, self.numbers.get(identity)?)))
            .flat_map(|(start, end, number)| prefixes_between(start, end).map(move |prefix| (prefix, number)))
            .collect();
        let mut table = self.blocks.clone();
        for (identity, addresses) in members {
            let Some(number) = self.numbers.get(&identity) else { continue };
            table.extend(addresses.into_iter().map(|address| (address.into(), number)));
        }
        table
    }

    /// What the table should hold for exactly this address.
    pub fn entry_for(
        &self,
        address: IpAddr,
        profile: Option<&Arc<Profile>>,
        ipcache: &IpCache,
    ) -> Result<Option<u32>, Unnumbered> {
        let around = self.segment_of(address).map(|(_, identity)| identity);
        let identity = profile.filter(|_| !self.is_blind()).and_then(|profile| {
            let selected = selection(self.audiences.iter(), profile, ipcache);
            distinct_identity(selected, profile, around, &self.port_names)
        });
        match identity {
            Some(identity) => self.numbers.get(&identity.into()).map(Some).ok_or(Unnumbered),
            None => Ok(self.blocks.get(&address.into()).copied()),
        }
    }

    fn segment_of(&self, address: IpAddr) -> Option<(&Position, &Arc<Identity>)> {
        self.segments.range(..=position(address)).next_back()
    }
}

fn selecting<'a>(
    audiences: impl Iterator<Item = (&'a PeerSelector, u32)>,
    profile: &Profile,
    ipcache: &IpCache,
) -> impl Iterator<Item = usize> {
    let namespace_labels = ipcache.namespace_labels(&profile.namespace);
    audiences
        .filter(move |(peers, _)| peers.iter().any(|peer| peer.selects(profile, namespace_labels)))
        .map(|(_, number)| number as usize)
}

fn selection<'a>(
    audiences: impl Iterator<Item = (&'a PeerSelector, u32)>,
    profile: &Profile,
    ipcache: &IpCache,
) -> FixedBitSet {
    let mut selected = nobody();
    selected.extend(selecting(audiences, profile, ipcache));
    selected
}

/// `None` if the pod is no more than the addresses `around` it.
fn distinct_identity(
    mut audiences: FixedBitSet,
    profile: &Profile,
    around: Option<&Arc<Identity>>,
    port_names: &PortNames,
) -> Option<Identity> {
    let is_named = |port: &&NamedPort| port_names.contains(&(port.protocol, port.name.clone()));
    let ports: Vec<_> = profile.ports.iter().filter(is_named).cloned().collect();
    let is_plain = around.map_or(audiences.is_clear(), |around| audiences.is_subset(&around.audiences));
    around.inspect(|around| audiences.union_with(&around.audiences));
    (!is_plain || !ports.is_empty()).then_some(Identity { audiences, ports })
}

/// Cuts the address space wherever a block or an exception starts or ends.
fn segments(audiences: &Numbers<PeerSelector>) -> BTreeMap<Position, Arc<Identity>> {
    // For each block: its audience, and how many of its own edges keep the sweep outside of it.
    let mut blocks: Vec<(usize, i32)> = Vec::new();
    let mut edges: BTreeMap<Position, Vec<(usize, i32)>> = BTreeMap::new();
    for (peers, audience) in audiences.iter() {
        for peer in peers.iter() {
            let Peer::Block { range, except } = peer else { continue };
            for (range, step) in except.iter().map(|hole| (hole, 1)).chain([(range, -1)]) {
                let ends = [(Some(position(range.network())), step), (position_after(range), -step)];
                for (at, step) in ends.into_iter().filter_map(|(at, step)| Some((at?, step))) {
                    edges.entry(at).or_default().push((blocks.len(), step));
                }
            }
            blocks.push((audience as usize, 1));
        }
    }

    let mut open_blocks = vec![0; MAX_PEER_SELECTORS + 1];
    let mut current = Identity { audiences: nobody(), ports: Vec::new() };
    let mut seen: HashSet<Arc<Identity>> = HashSet::new();
    let cross = |(at, steps): (Position, Vec<(usize, i32)>)| {
        for (block, step) in steps {
            let (audience, outside) = &mut blocks[block];
            open_blocks[*audience] += i32::from(*outside + step == 0) - i32::from(*outside == 0);
            *outside += step;
            current.audiences.set(*audience, open_blocks[*audience] > 0);
        }
        let shared = seen.get(&current).cloned().unwrap_or_else(|| current.clone().into());
        seen.insert(shared.clone());
        (at, shared)
    };
    edges.into_iter().map(cross).collect()
}
