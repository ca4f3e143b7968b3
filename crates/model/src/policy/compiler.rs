//! Compiles one node's policy tables incrementally, redoing only the steps that a change affects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::expand::{self, Verdicts};
use super::id_allocator::IdAllocator;
use super::identities::{Identities, Unallocated};
use super::names::{DnsPolicy, ProxiedPod};
use super::precedence::RuleSet;
use super::prefixes::Territory;
use super::rules::{Gathered, Gatherer, Refusal, SubjectKey};
use super::store::Policies;
use super::tables::{LINK_LOCAL, Subject, Tables};
use crate::dns_patterns::Patterns;
use crate::ipcache::{Changes, IpCache};
use crate::nodes::Nodes;
use crate::objects::policy::{Direction, PolicyName, Rule};
use crate::objects::{Name, Profile};
use crate::services::ServiceTable;
use crate::versioned::{Seen, Versioned};

/// A pod on this node, as CNI ADD created it. Its addresses are known before its Pod object lists them.
#[derive(Clone, Copy)]
pub struct LocalEndpoint<'a> {
    pub name: &'a Name,
    /// Distinguishes pods of the same name. Not every runtime provides it.
    pub uid: Option<&'a str>,
    pub addresses: &'a [IpAddr],
    /// The index of its veth.
    pub device: u32,
}

#[derive(Clone, Default, PartialEq)]
pub struct LocalHost {
    pub name: Name,
    pub addresses: Vec<IpAddr>,
    pub exemptions: Vec<Rule>,
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub policies: &'a Policies,
    pub ipcache: &'a IpCache,
    pub nodes: &'a Nodes,
    pub services: &'a ServiceTable,
    pub host: &'a Versioned<LocalHost>,
}

/// A subject, with a pod's veth.
type Local = (SubjectKey, u32);

#[derive(Default)]
pub struct Compiler {
    pub tables: Tables,
    pub dns: Versioned<DnsPolicy>,
    capacity: usize,
    seen_rules: Seen,
    seen_territory: Seen,
    local: HashMap<IpAddr, Local>,
    /// `local` as it was last listed. Most calls are for a remote pod, and comparing this list is cheaper than
    /// rebuilding the map.
    listed: Vec<(IpAddr, Local)>,
    gathered: Gathered,
    identities: Identities,
    rule_sets: IdAllocator<RuleSet>,
    oversized_sets: HashSet<u32>,
    /// Of the rule sets that send anything to the DNS proxy.
    names: HashMap<u32, BTreeSet<Patterns>>,
}

impl Compiler {
    /// `capacity` is the most entries that each table may hold.
    pub fn new(capacity: u32) -> Self {
        Self { capacity: capacity as usize, ..Self::default() }
    }

    /// `changes` must be all of the IP cache's changes since the last call.
    pub fn compile<'a>(
        &mut self,
        inputs: Inputs,
        changes: &Changes,
        pods: impl Iterator<Item = LocalEndpoint<'a>>,
    ) {
        let Inputs { policies, ipcache, nodes, services, host } = inputs;
        let changed_locally = self.update_local(pods, inputs);
        let has_new_rules = self.seen_rules.update(policies.version + host.version())
            || !changed_locally.is_empty()
            || self.local.values().any(|(key, _)| changes.namespaces.contains(key.namespace()))
            || self.gathered.of_services.iter().any(|(rule, was)| rule.resolved(policies, services) != *was);
        let (new_selectors, new_sets) =
            if has_new_rules { self.assign_rule_sets(inputs) } else { (false, false) };

        let relabelled = !changes.namespaces.is_empty() && !self.identities.ignores_peers();
        if relabelled {
            self.identities.forget_namespaces(&changes.namespaces);
        }
        let moved =
            self.seen_territory.update(nodes.version() + host.version()) && self.identities.needs_territory();
        let mut addresses = changes.addresses.iter().chain(&changed_locally);
        let new_identities = new_selectors
            || relabelled
            || moved
            || addresses.try_for_each(|address| self.identify(*address, ipcache)).is_err();
        if new_identities {
            self.reallocate(inputs);
        }

        let mut dns = None;
        if new_identities || new_sets {
            let verdicts;
            (verdicts, self.oversized_sets) =
                expand::verdicts(&self.rule_sets, &self.identities, self.capacity);
            dns = Some(self.note_names(&verdicts));
            self.tables.verdicts.replace(verdicts);
        }
        if dns.is_some() || has_new_rules {
            let pods = self.proxied_pods();
            self.dns.set(DnsPolicy { pods, ..dns.unwrap_or_else(|| self.dns.clone()) });
        }
    }

    /// The policies that select a local endpoint or the host.
    pub fn relevant(&self) -> impl Iterator<Item = &PolicyName> {
        self.gathered.relevant.keys()
    }

    /// Those that affect the local subject at this address.
    pub fn selecting(&self, address: IpAddr, direction: Direction) -> impl Iterator<Item = &PolicyName> {
        let own = self.local.get(&address).map(|(key, _)| (key.clone(), direction));
        let relevant = self.gathered.relevant.iter();
        relevant
            .filter(move |(_, (subjects, _))| own.iter().any(|it| subjects.contains(it)))
            .map(|(name, _)| name)
    }

    /// Whether the rules depend on Services or their slices.
    pub fn follows_services(&self) -> bool {
        !self.gathered.of_services.is_empty()
    }

    /// Whether some pods count as unknown, because the table of identities is full.
    pub fn is_truncated(&self) -> bool {
        self.identities.is_truncated
    }

    /// The policies that exceed a limit. They allow nothing, and what they deny they deny to anyone.
    pub fn refused(&self) -> impl Iterator<Item = (&PolicyName, Refusal)> {
        let is_oversized = |subject: &(SubjectKey, Direction)| {
            let id = self.gathered.sets.get(subject).and_then(|set| self.rule_sets.get(set));
            id.is_some_and(|id| self.oversized_sets.contains(&id))
        };
        self.gathered.relevant.iter().filter_map(move |(name, (subjects, refusal))| {
            let has_no_room = !self.oversized_sets.is_empty() && subjects.iter().any(is_oversized);
            Some((name, refusal.or(has_no_room.then_some(Refusal::TooManyEntries))?))
        })
    }

    /// Returns the addresses whose subject is new, changed or gone.
    fn update_local<'a>(
        &mut self,
        pods: impl Iterator<Item = LocalEndpoint<'a>>,
        inputs: Inputs,
    ) -> Vec<IpAddr> {
        let mut listed = Vec::with_capacity(self.listed.len());
        if let Some(node) = inputs.nodes.get(&inputs.host.name) {
            let addresses = inputs.host.addresses.iter().chain([&LINK_LOCAL]);
            listed.extend(addresses.map(|address| (*address, (SubjectKey::Host(node.labels.clone()), 0))));
        }
        for pod in pods {
            let key = match inputs.ipcache.profile(pod.name, pod.uid) {
                Some(profile) => SubjectKey::Pod(profile.clone()),
                None => SubjectKey::PendingPod(pod.name.namespace.as_str().into()),
            };
            listed.extend(pod.addresses.iter().map(|address| (*address, (key.clone(), pod.device))));
        }
        if listed == self.listed {
            return Vec::new();
        }
        let old = std::mem::replace(&mut self.local, listed.iter().cloned().collect());
        self.listed = listed;
        let gone = old.keys().filter(|address| !self.local.contains_key(address));
        let changed = self.local.iter().filter(|(address, key)| old.get(address) != Some(key));
        changed.map(|(address, _)| address).chain(gone).copied().collect()
    }

    /// Returns whether the peer selectors changed, and whether the rule sets did.
    fn assign_rule_sets(&mut self, Inputs { policies, ipcache, services, host, .. }: Inputs) -> (bool, bool) {
        let gatherer = Gatherer {
            policies,
            ipcache,
            services,
            exemptions: &host.exemptions,
            capacity: self.capacity / 2,
        };
        self.gathered = gatherer.gather(&self.local.values().map(|(key, _)| key).collect());
        let sets = &self.gathered.sets;
        let new_selectors = self.identities.follow(sets.values());
        let new_sets = !self.rule_sets.assign(sets.values().cloned().collect()).is_empty();

        let ids: HashMap<_, _> =
            sets.iter().map(|((key, way), set)| ((key, *way), self.rule_sets.get(set))).collect();
        let subjects = self.local.iter().filter_map(|(address, (key, _))| {
            let [ingress, egress] = Direction::BOTH.map(|direction| *ids.get(&(key, direction))?);
            let is_host = matches!(key, SubjectKey::Host(_));
            // Without its labels, what the Admin tier denies it is not known.
            let is_audited = matches!(key, SubjectKey::Pod(_)) && ipcache.is_audited(key.namespace());
            let subject = Subject { ingress, egress, is_audited, is_host };
            (!is_host || subject.has_rules()).then_some((*address, subject))
        });
        self.tables.subjects.replace(subjects.collect());
        (new_selectors, new_sets)
    }

    fn reallocate(&mut self, Inputs { ipcache, nodes, host, .. }: Inputs) {
        let remote = ipcache.profiles_by_address().filter(|(address, _)| !self.local.contains_key(address));
        let local = self.local.keys().filter_map(|it| Some((*it, profile_at(*it, &self.local, ipcache)?)));
        let pods = remote.chain(local);
        let territory = Territory { nodes, me: &host.name, own_addresses: &host.addresses };
        let table =
            self.identities.reallocate(pods, (ipcache, &territory), &self.tables.identities, self.capacity);
        self.tables.identities.replace(table);
    }

    fn identify(&mut self, address: IpAddr, ipcache: &IpCache) -> Result<(), Unallocated> {
        let entry = self.identities.entry_for(address, profile_at(address, &self.local, ipcache), ipcache)?;
        self.tables.identities.set(address.into(), entry);
        (self.tables.identities.entries().len() <= self.capacity).then_some(()).ok_or(Unallocated)
    }

    /// Returns the DNS policy without its pods.
    fn note_names(&mut self, verdicts: &Verdicts) -> DnsPolicy {
        let mut names: HashMap<u32, BTreeSet<Patterns>> = HashMap::default();
        let (mut filters, mut proxied, mut seen) = (BTreeSet::new(), HashSet::default(), HashSet::default());
        let of_dns = verdicts.iter().filter(|(_, it)| it.lookups.is_some() || !it.by_name.is_empty());
        for (key, verdict) in of_dns.filter(|(_, verdict)| seen.insert(Arc::as_ptr(verdict))) {
            names.entry(key.rule_set).or_default().extend(verdict.names());
            proxied.extend(verdict.lookups.is_some().then_some(key.rule_set));
            filters.extend(verdict.lookups.clone());
        }
        names.retain(|rule_set, _| proxied.contains(rule_set));
        self.names = names;
        DnsPolicy { pods: BTreeMap::new(), filters, ports: expand::proxied_ports(verdicts) }
    }

    fn proxied_pods(&self) -> BTreeMap<IpAddr, ProxiedPod> {
        let proxied = self.local.iter().filter_map(|(address, (_, device))| {
            let names = self.names.get(&self.tables.subjects.get(address)?.egress?)?.clone();
            Some((*address, ProxiedPod { device: *device, names }))
        });
        proxied.collect()
    }
}

/// Local subjects take precedence over the IP cache, which may lag behind.
fn profile_at<'a>(
    address: IpAddr,
    local: &'a HashMap<IpAddr, Local>,
    ipcache: &'a IpCache,
) -> Option<&'a Arc<Profile>> {
    match local.get(&address) {
        Some((SubjectKey::Pod(profile), _)) => Some(profile),
        Some(_) => None,
        None => ipcache.pod_at(address).map(|cached| &cached.pod.profile),
    }
}
