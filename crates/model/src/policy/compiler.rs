//! Compiles one node's policy tables incrementally, redoing only the steps that a change affects.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::id_allocator::IdAllocator;
use super::identities::{Identities, UnallocatedIdentity};
use super::rules::{self, EndpointKey, Refusal, RuleSet};
use super::store::Policies;
use super::tables::{Subject, Tables};
use crate::ipcache::{Changes, IpCache};
use crate::objects::network_policy::Direction;
use crate::objects::{Name, Profile};

/// A pod on this node, as CNI ADD created it. Its addresses are known before its Pod object lists them.
#[derive(Clone, Copy)]
pub struct LocalEndpoint<'a> {
    pub name: &'a Name,
    /// Distinguishes pods of the same name. Not every runtime provides it.
    pub uid: Option<&'a str>,
    pub addresses: &'a [IpAddr],
}

impl LocalEndpoint<'_> {
    pub fn profile<'d>(&self, ipcache: &'d IpCache) -> Option<&'d Arc<Profile>> {
        let pod = &ipcache.pod(self.name)?.pod;
        self.uid.is_none_or(|uid| *uid == *pod.uid).then_some(&pod.profile)
    }
}

pub struct Compiler {
    pub tables: Tables,
    capacity: usize,
    revision: u64,
    endpoints: HashMap<IpAddr, EndpointKey>,
    /// `endpoints` as the caller last listed them. Most calls are for a remote pod, and comparing this list is
    /// cheaper than rebuilding the map.
    listed: Vec<(IpAddr, EndpointKey)>,
    identities: Identities,
    rule_sets: IdAllocator<RuleSet>,
    /// The policies that select a local endpoint, and whether their peer selectors fit within the limit.
    relevant: BTreeMap<Name, bool>,
    oversized_sets: HashSet<u32>,
}

impl Compiler {
    /// `capacity` is the most entries that [`Tables::allowed`] may hold.
    pub fn new(capacity: u32) -> Self {
        Self {
            tables: Tables::default(),
            capacity: capacity as usize,
            revision: 0,
            endpoints: HashMap::new(),
            listed: Vec::new(),
            identities: Identities::default(),
            rule_sets: IdAllocator::default(),
            relevant: BTreeMap::new(),
            oversized_sets: HashSet::new(),
        }
    }

    /// `changes` must be all of the IP cache's changes since the last call.
    pub fn compile<'a>(
        &mut self,
        policies: &Policies,
        ipcache: &IpCache,
        changes: &Changes,
        local: impl Iterator<Item = LocalEndpoint<'a>>,
    ) {
        let changed_locally = self.update_endpoints(local, ipcache);
        let (mut new_selectors, mut new_sets) = (false, false);
        if std::mem::replace(&mut self.revision, policies.revision) != self.revision
            || !changed_locally.is_empty()
        {
            (new_selectors, new_sets) = self.assign_rule_sets(policies);
        }

        let relabelled = !changes.namespaces.is_empty() && !self.identities.ignores_peers();
        if relabelled {
            self.identities.forget_namespaces(&changes.namespaces);
        }
        let mut addresses = changes.addresses.iter().chain(&changed_locally);
        let new_identities = new_selectors
            || relabelled
            || addresses.try_for_each(|address| self.identify(*address, ipcache)).is_err();
        if new_identities {
            let remote = ipcache.addresses().filter(|address| !self.endpoints.contains_key(address));
            let pods = (remote.chain(self.endpoints.keys().copied()))
                .filter_map(|address| Some((address, profile_at(address, &self.endpoints, ipcache)?)));
            self.tables.identities.replace(self.identities.reallocate(pods, ipcache));
        }

        if new_identities || new_sets {
            let allowed;
            (allowed, self.oversized_sets) =
                rules::allowed_keys(&self.rule_sets, &self.identities, self.capacity);
            self.tables.allowed.replace(allowed);
        }
    }

    /// The policies that select a local endpoint.
    pub fn relevant(&self) -> impl Iterator<Item = &Name> {
        self.relevant.keys()
    }

    /// The policies that exceed a limit. They still isolate their pods, but allow nothing.
    pub fn refused<'a>(&'a self, policies: &'a Policies) -> BTreeMap<&'a Name, Refusal> {
        let mut refused = BTreeMap::new();
        for (address, endpoint) in self.endpoints.iter().take_while(|_| !self.oversized_sets.is_empty()) {
            let (EndpointKey::Labelled(profile), Some(subject)) =
                (endpoint, self.tables.subjects.get(address))
            else {
                continue;
            };
            for (direction, set) in Direction::BOTH.into_iter().zip([subject.ingress, subject.egress]) {
                if set.is_some_and(|set| self.oversized_sets.contains(&set)) {
                    let isolating = policies.isolating(profile, direction);
                    refused.extend(isolating.map(|(name, _)| (name, Refusal::TooManyEntries)));
                }
            }
        }
        let unadmitted = self.relevant.iter().filter(|(_, is_admitted)| !**is_admitted);
        refused.extend(unadmitted.map(|(name, _)| (name, Refusal::TooManyPeerSelectors)));
        refused
    }

    /// Returns the addresses whose endpoint is new, changed or gone.
    fn update_endpoints<'a>(
        &mut self,
        local: impl Iterator<Item = LocalEndpoint<'a>>,
        ipcache: &IpCache,
    ) -> Vec<IpAddr> {
        let mut listed = Vec::with_capacity(self.listed.len());
        for pod in local {
            let key = match pod.profile(ipcache) {
                Some(profile) => EndpointKey::Labelled(profile.clone()),
                None => EndpointKey::Pending(pod.name.namespace.clone()),
            };
            listed.extend(pod.addresses.iter().map(|address| (*address, key.clone())));
        }
        if listed == self.listed {
            return Vec::new();
        }
        let old = std::mem::replace(&mut self.endpoints, listed.iter().cloned().collect());
        self.listed = listed;
        let gone = old.keys().filter(|address| !self.endpoints.contains_key(address));
        let changed = self.endpoints.iter().filter(|(address, key)| old.get(address) != Some(key));
        changed.map(|(address, _)| address).chain(gone).copied().collect()
    }

    /// Returns whether the peer selectors changed, and whether the rule sets did.
    fn assign_rule_sets(&mut self, policies: &Policies) -> (bool, bool) {
        let (relevant, selectors) = rules::relevant(policies, self.endpoints.values());
        let new_selectors = self.identities.set_selectors(selectors, rules::egress_port_names(&relevant));
        let sets = rules::rule_sets(&relevant, &self.identities.selectors);
        let new_sets = !self.rule_sets.assign(sets.values().cloned().collect()).is_empty();

        let ids: HashMap<_, _> = sets.iter().map(|(key, set)| (*key, self.rule_sets.get(set))).collect();
        let subjects = self.endpoints.iter().map(|(address, endpoint)| {
            let [ingress, egress] = Direction::BOTH.map(|direction| *ids.get(&(endpoint, direction))?);
            (*address, Subject { ingress, egress })
        });
        self.tables.subjects.replace(subjects.collect());
        self.relevant = relevant.iter().map(|one| (one.name.clone(), one.is_admitted)).collect();
        (new_selectors, new_sets)
    }

    fn identify(&mut self, address: IpAddr, ipcache: &IpCache) -> Result<(), UnallocatedIdentity> {
        let profile = profile_at(address, &self.endpoints, ipcache);
        let entry = self.identities.entry_for(address, profile, ipcache)?;
        self.tables.identities.set(address.into(), entry);
        Ok(())
    }
}

/// Local endpoints take precedence over the IP cache, which may lag behind.
fn profile_at<'a>(
    address: IpAddr,
    endpoints: &'a HashMap<IpAddr, EndpointKey>,
    ipcache: &'a IpCache,
) -> Option<&'a Arc<Profile>> {
    match endpoints.get(&address) {
        Some(EndpointKey::Labelled(profile)) => Some(profile),
        Some(EndpointKey::Pending(_)) => None,
        None => ipcache.pod_at(address).map(|cached| &cached.pod.profile),
    }
}
