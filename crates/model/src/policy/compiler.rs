//! Keeps one node's tables equal to the cluster's policies, redoing only the steps that a change touches.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::identities::{Identities, Unnumbered};
use super::numbers::Numbers;
use super::rules::{self, Refusal, RuleSet, Tenant};
use super::store::Policies;
use super::tables::{Subject, Tables};
use crate::ipcache::{Changes, IpCache};
use crate::objects::network_policy::Direction;
use crate::objects::{Name, Profile};

/// A pod that the node has connected. It has its addresses before its Pod lists them.
#[derive(Clone, Copy)]
pub struct LocalEndpoint<'a> {
    pub name: &'a Name,
    /// Tells it from an earlier or later pod of the same name. Not every runtime gives it.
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
    tenants: HashMap<IpAddr, Tenant>,
    identities: Identities,
    rule_sets: Numbers<RuleSet>,
    /// The policies that select a pod of this node, and whether their audiences were admitted.
    relevant: BTreeMap<Name, bool>,
    overfull_sets: HashSet<u32>,
}

impl Compiler {
    /// `capacity` is the most grants that the tables may hold.
    pub fn new(capacity: u32) -> Self {
        Self {
            tables: Tables::default(),
            capacity: capacity as usize,
            revision: 0,
            tenants: HashMap::new(),
            identities: Identities::default(),
            rule_sets: Numbers::default(),
            relevant: BTreeMap::new(),
            overfull_sets: HashSet::new(),
        }
    }

    /// `changes` must be all that the directory has seen since the last call.
    pub fn compile<'a>(
        &mut self,
        policies: &Policies,
        ipcache: &IpCache,
        changes: &Changes,
        local: impl Iterator<Item = LocalEndpoint<'a>>,
    ) {
        let moved = self.take_tenants(local, ipcache);
        let (mut new_audiences, mut new_sets) = (false, false);
        if std::mem::replace(&mut self.revision, policies.revision) != self.revision || !moved.is_empty() {
            (new_audiences, new_sets) = self.assign_rule_sets(policies);
        }

        let relabelled = !changes.namespaces.is_empty() && !self.identities.is_blind();
        if relabelled {
            self.identities.forget_namespaces(&changes.namespaces);
        }
        let mut addresses = changes.addresses.iter().chain(&moved);
        let new_identities = new_audiences
            || relabelled
            || addresses.try_for_each(|address| self.identify(*address, ipcache)).is_err();
        if new_identities {
            let remote = ipcache.addresses().filter(|address| !self.tenants.contains_key(address));
            let pods = (remote.chain(self.tenants.keys().copied()))
                .filter_map(|address| Some((address, profile_at(address, &self.tenants, ipcache)?)));
            self.tables.identities.replace(self.identities.renumber(pods, ipcache));
        }

        if new_identities || new_sets {
            let allowed;
            (allowed, self.overfull_sets) = rules::allowed(&self.rule_sets, &self.identities, self.capacity);
            self.tables.allowed.replace(allowed);
        }
    }

    /// The policies that select a pod of this node.
    pub fn relevant(&self) -> impl Iterator<Item = &Name> {
        self.relevant.keys()
    }

    /// The policies that isolate a pod of this node, and fail to allow it what they should.
    pub fn refused<'a>(&'a self, policies: &'a Policies) -> BTreeMap<&'a Name, Refusal> {
        let mut refused = BTreeMap::new();
        for (address, tenant) in self.tenants.iter().take_while(|_| !self.overfull_sets.is_empty()) {
            let (Tenant::Known(profile), Some(subject)) = (tenant, self.tables.subjects.get(address)) else {
                continue;
            };
            for (direction, set) in Direction::BOTH.into_iter().zip([subject.ingress, subject.egress]) {
                if set.is_some_and(|set| self.overfull_sets.contains(&set)) {
                    let culprits = policies.isolating(profile, direction);
                    refused.extend(culprits.map(|(name, _)| (name, Refusal::TooManyEntries)));
                }
            }
        }
        let unadmitted = self.relevant.iter().filter(|(_, is_admitted)| !**is_admitted);
        refused.extend(unadmitted.map(|(name, _)| (name, Refusal::TooManyPeerSelectors)));
        refused
    }

    /// Returns the addresses whose tenant is another.
    fn take_tenants<'a>(
        &mut self,
        local: impl Iterator<Item = LocalEndpoint<'a>>,
        ipcache: &IpCache,
    ) -> Vec<IpAddr> {
        let mut earlier = std::mem::take(&mut self.tenants);
        let mut moved = Vec::new();
        for pod in local {
            let tenant = match pod.profile(ipcache) {
                Some(profile) => Tenant::Known(profile.clone()),
                None => Tenant::Unknown(pod.name.namespace.clone()),
            };
            for address in pod.addresses {
                moved.extend((earlier.remove(address).as_ref() != Some(&tenant)).then_some(address));
                self.tenants.insert(*address, tenant.clone());
            }
        }
        moved.extend(earlier.into_keys());
        moved
    }

    /// Returns whether the audiences, and whether the rule sets, are others than before.
    fn assign_rule_sets(&mut self, policies: &Policies) -> (bool, bool) {
        let (relevant, audiences) = rules::relevant(policies, self.tenants.values());
        let new_audiences = self.identities.attend_to(audiences, rules::egress_port_names(&relevant));
        let sets = rules::rule_sets(&relevant, &self.identities.audiences);
        let new_sets = !self.rule_sets.renew(sets.values().cloned().collect()).is_empty();

        let numbers: HashMap<_, _> = sets.iter().map(|(key, set)| (*key, self.rule_sets.get(set))).collect();
        let subjects = self.tenants.iter().map(|(address, tenant)| {
            let [ingress, egress] = Direction::BOTH.map(|direction| *numbers.get(&(tenant, direction))?);
            (*address, Subject { ingress, egress })
        });
        self.tables.subjects.replace(subjects.collect());
        self.relevant = relevant.iter().map(|one| (one.name.clone(), one.is_admitted)).collect();
        (new_audiences, new_sets)
    }

    fn identify(&mut self, address: IpAddr, ipcache: &IpCache) -> Result<(), Unnumbered> {
        let profile = profile_at(address, &self.tenants, ipcache);
        let entry = self.identities.entry_for(address, profile, ipcache)?;
        self.tables.identities.set(address.into(), entry);
        Ok(())
    }
}

/// The node knows better than the API who has its own addresses.
fn profile_at<'a>(
    address: IpAddr,
    tenants: &'a HashMap<IpAddr, Tenant>,
    ipcache: &'a IpCache,
) -> Option<&'a Arc<Profile>> {
    match tenants.get(&address) {
        Some(Tenant::Known(profile)) => Some(profile),
        Some(Tenant::Unknown(_)) => None,
        None => ipcache.pod_at(address).map(|cached| &cached.pod.profile),
    }
}
