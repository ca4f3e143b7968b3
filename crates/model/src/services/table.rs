//! Keeps every Service, and works out which frontends a batch of changes touches.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::admission::{Admission, Topic};
use super::backends::Topology;
use super::balanced::{Balanced, BalancedIndex};
use super::claims::{ClaimIndex, EvaluatedClaims};
use super::frontends::{self, Balancing, Claim, Frontend, FrontendKey, HostPort, Rank};
use super::owner::{Owner, is_kubernetes_service};
use super::quota::{Cut, Quotas};
use crate::objects::{Change, EndpointSlice, Name, Node, Service};
use crate::report::Problem;
use crate::settings::{LoadBalancer, Settings};

/// What a load balancer is told on a Service's `healthCheckNodePort`.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    pub service: Name,
    pub local_endpoints: usize,
}

pub struct ServiceTable {
    me: Name,
    topology: Topology,
    defaults: LoadBalancer,
    services: HashMap<Name, (Arc<Owner>, Box<Service>)>,
    slices: HashMap<Arc<Name>, Box<EndpointSlice>>,
    slices_by_service: HashMap<Name, SmallVec<[Arc<Name>; 1]>>,
    /// By veth.
    host_ports: HashMap<Box<str>, (Arc<Owner>, Vec<Claim>)>,

    changed: foldhash::HashSet<Arc<Owner>>,
    admission: Admission,
    claims: ClaimIndex,
    quotas: Quotas,
    health_checks: BTreeMap<Name, (u16, usize)>,
    flawed: BTreeSet<Name>,
    balanced: BalancedIndex,
    with_dsr: HashSet<Name>,
}

impl ServiceTable {
    pub fn new(me: Name, settings: &Settings) -> Self {
        Self {
            topology: Topology { node: me.name.as_str().into(), zone: None },
            services: HashMap::default(),
            slices: HashMap::default(),
            slices_by_service: HashMap::default(),
            host_ports: HashMap::default(),
            changed: Default::default(),
            admission: Admission::new(me.clone(), settings),
            claims: ClaimIndex::default(),
            quotas: Quotas::new(&settings.bpf),
            health_checks: BTreeMap::new(),
            flawed: BTreeSet::new(),
            balanced: BalancedIndex::default(),
            with_dsr: HashSet::new(),
            defaults: settings.load_balancer.clone(),
            me,
        }
    }

    /// Follows the live settings. A former VIP stays reserved, as its process may hold it for a while yet.
    pub fn set_settings(&mut self, settings: &Settings) {
        self.admission.set_settings(settings);
        if self.defaults != settings.load_balancer {
            self.defaults = settings.load_balancer.clone();
            self.changed.extend(self.services.values().map(|(owner, _)| owner.clone()));
        }
    }

    pub fn apply_node(&mut self, change: Change<Node>) {
        for (name, node) in change.into_edits(self.admission.node_names()) {
            if let Some(own) = node.as_ref().filter(|node| name == self.me && node.zone != self.topology.zone)
            {
                self.topology.zone.clone_from(&own.zone);
                self.changed.extend(self.services.values().map(|(owner, _)| owner.clone()));
            }
            self.admission.set_node(name, node.as_ref());
        }
    }

    pub fn apply_service(&mut self, change: Change<Service>) {
        for (name, service) in change.into_edits(self.services.keys()) {
            if self.service(&name) == service.as_ref() {
                continue;
            }
            let (old_owner, old) = self.services.remove(&name).unzip();
            self.changed.extend(old_owner);
            self.admission.replace_service(old.as_deref(), service.as_ref());
            if let Some(service) = service {
                let owner = Arc::new(Owner::service(&name, &service));
                self.changed.insert(owner.clone());
                self.services.insert(name, (owner, Box::new(service)));
            }
        }
    }

    pub fn apply_slice(&mut self, change: Change<EndpointSlice>) {
        for (name, slice) in change.into_edits(self.slices.keys().map(|name| &**name)) {
            if self.slices.get(&name).map(|known| &**known) == slice.as_ref() {
                continue;
            }
            if let Some(old) = self.slices.remove(&name) {
                let siblings = self.slices_by_service.entry(old.service.clone()).or_default();
                siblings.retain(|sibling| **sibling != name);
                if siblings.is_empty() {
                    self.slices_by_service.remove(&old.service);
                }
                self.mark_changed(&old.service);
            }
            if let Some(slice) = slice {
                if is_kubernetes_service(&slice.service) {
                    self.reserve_api_servers(slice.sockets());
                }
                let name = Arc::new(name);
                self.slices_by_service.entry(slice.service.clone()).or_default().push(name.clone());
                self.mark_changed(&slice.service);
                self.slices.insert(name, Box::new(slice));
            }
        }
    }

    /// With no ports, forgets the pod.
    pub fn set_host_ports(&mut self, pod: &Name, veth: &str, addresses: &[IpAddr], ports: &[HostPort]) {
        self.changed.extend(self.host_ports.remove(veth).map(|(owner, _)| owner));
        if !ports.is_empty() {
            let owner = Arc::new(Owner::pod(pod, veth));
            self.changed.insert(owner.clone());
            self.host_ports.insert(veth.into(), (owner, frontends::of_pod(addresses, ports)));
        }
    }

    /// The addresses that this node's devices have now.
    pub fn set_local_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        let addresses: BTreeSet<_> = addresses.into_iter().collect();
        let changed = addresses.symmetric_difference(self.admission.local_addresses());
        let owners = changed.filter_map(|&address| self.claims.winner(&FrontendKey { address, port: None }));
        self.changed.extend(owners.cloned());
        self.admission.set_local_addresses(addresses);
    }

    /// Reserves these API server addresses from now on.
    pub fn reserve_api_servers(&mut self, servers: impl IntoIterator<Item = SocketAddr>) {
        servers.into_iter().for_each(|server| self.admission.add_api_server(server));
    }

    /// Reserves the control plane's ports on these addresses from now on.
    pub fn reserve_vips(&mut self, vips: impl IntoIterator<Item = IpAddr>) {
        vips.into_iter().for_each(|vip| self.admission.add_vip(vip));
    }

    /// The frontends that may have changed since the last call; look them up with [`Self::frontends`]. `None` if no
    /// Service or pod is affected.
    pub fn take_changes(&mut self) -> Option<HashSet<FrontendKey>> {
        let mut changed = std::mem::take(&mut self.changed);
        let stale = self.admission.take_stale();
        changed.extend(stale.into_iter().flat_map(|topics| self.claims.owners_depending_on(topics)).cloned());
        if changed.is_empty() {
            return None;
        }
        // The frontend quota comes first, since it bounds how many claims are built.
        for owner in &changed {
            self.quotas.frontends.request(owner, self.count_claims(owner));
        }
        changed.extend(self.quotas.frontends.rebalance());

        let mut touched = HashSet::new();
        for owner in &changed {
            let evaluated = self.evaluate(owner);
            touched.extend(self.claims.keys_of(owner));
            touched.extend(evaluated.admitted.iter().map(|claim| claim.key));
            self.quotas.request_lists(owner, &evaluated.admitted);
            self.claims.set(owner, evaluated);
            if owner.veth.is_none() {
                self.update_indexes(&owner.name);
            }
        }
        for owner in self.quotas.rebalance_lists() {
            touched.extend(self.claims.keys_of(&owner));
        }
        Some(touched)
    }

    /// What each key should hold, or `None` if nothing claims it. Changes that free entries come first: removals,
    /// then the owners that are cut. Yields one owner at a time, so that a full sync never holds every backend list
    /// at once.
    pub fn frontends(
        &self,
        keys: &HashSet<FrontendKey>,
    ) -> impl Iterator<Item = (FrontendKey, Option<Frontend>)> {
        let unclaimed = keys.iter().filter(|key| !self.serves(key)).map(|key| (*key, None));
        let winners = keys.iter().filter_map(|key| self.claims.winner(key));
        let owners: BTreeSet<_> = winners.map(|owner| (!self.quotas.is_cut(owner), owner)).collect();
        let claimed = owners.into_iter().flat_map(move |(_, owner)| {
            let frontends = self.quotas.fit(owner, self.evaluate(owner).admitted);
            frontends.filter(move |(key, _)| keys.contains(key) && self.claims.winner(key) == Some(owner))
        });
        unclaimed.chain(claimed.map(|(key, frontend)| (key, Some(frontend))))
    }

    /// Every frontend that is served.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = FrontendKey> {
        self.claims.keys()
    }

    pub fn serves(&self, key: &FrontendKey) -> bool {
        self.owner_of(key).is_some()
    }

    pub fn owner_of(&self, key: &FrontendKey) -> Option<&Owner> {
        self.claims.winner(key).map(|owner| &**owner)
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(|(_, service)| &**service)
    }

    pub fn named_service(&self, name: &Name) -> Option<(&Name, &Service)> {
        self.services.get_key_value(name).map(|(name, (_, service))| (name, &**service))
    }

    pub fn services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services.iter().map(|(name, (_, service))| (name, &**service))
    }

    /// The Service behind a frontend; `None` for a pod's host port.
    pub fn service_at(&self, key: &FrontendKey) -> Option<(&Name, &Service)> {
        let owner = self.owner_of(key)?;
        Some((&owner.name, self.service_of(owner)?))
    }

    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.services.values().flat_map(|(_, service)| service.cluster_ips.iter().copied())
    }

    /// By port.
    pub fn health_checks(&self) -> BTreeMap<u16, HealthCheck> {
        let check = |name: &Name, local_endpoints| HealthCheck { service: name.clone(), local_endpoints };
        self.health_checks.iter().map(|(name, (port, count))| (*port, check(name, *count))).collect()
    }

    /// The LoadBalancer addresses whose Services have changed since the last call.
    pub fn take_balanced_changes(&mut self) -> BTreeSet<IpAddr> {
        std::mem::take(&mut self.balanced.changed)
    }

    /// `None` unless a Service has the address, and it is ours to announce.
    pub fn balanced(&self, address: IpAddr) -> Option<Balanced> {
        self.balanced
            .get(address)
            .filter(|_| self.defaults.pools.contains(address) && !self.admission.is_taken(address))
    }

    pub fn uses_dsr(&self) -> bool {
        !self.with_dsr.is_empty()
    }

    /// The owners that do not fit in the maps.
    pub fn cuts(&self) -> impl Iterator<Item = Cut<'_>> {
        self.quotas.cuts()
    }

    /// One refused claim for each of at most `limit` owners. Namespaces take turns, so that one cannot fill the
    /// list.
    pub fn refusals(&self, limit: usize) -> impl Iterator<Item = (&Owner, Problem)> {
        let mut turns = HashMap::<_, usize>::default();
        let mut all: Vec<_> = self.claims.refusals().collect();
        all.sort_by_cached_key(|(owner, ..)| {
            *turns.entry(owner.quota_namespace()).and_modify(|turn| *turn += 1).or_default()
        });
        all.into_iter().take(limit).map(|(owner, refusal, key)| (owner, refusal.explain(owner, key)))
    }

    /// What could not be read, in Services and in their slices.
    pub fn flaws(&self) -> impl Iterator<Item = (&Name, &Service, &String)> {
        let services = self.flawed.iter().filter_map(|name| Some((name, self.service(name)?)));
        services
            .flat_map(|(name, service)| self.flaws_of(name, service).map(move |flaw| (name, service, flaw)))
    }

    fn flaws_of<'a>(
        &'a self,
        name: &Name,
        service: &'a Service,
    ) -> impl Iterator<Item = &'a String> + use<'a> {
        service.flaws.iter().chain(self.slices_of(name).into_iter().flat_map(|slice| &slice.flaws))
    }

    fn update_indexes(&mut self, name: &Name) {
        self.flawed.remove(name);
        self.health_checks.remove(name);
        self.balanced.remove(name);
        self.with_dsr.remove(name);
        let Some((_, service)) = self.services.get(name) else { return };
        if self.flaws_of(name, service).next().is_some() {
            self.flawed.insert(name.clone());
        }
        if !service.load_balancer_ips.is_empty() {
            let balanced = Balanced::of(service, &self.slices_of(name), &self.topology);
            self.balanced.insert(name, &service.load_balancer_ips, &balanced);
        }
        if service
            .ports
            .iter()
            .any(|port| Balancing::of(service, port.protocol, &self.defaults) == Balancing::Dsr)
        {
            self.with_dsr.insert(name.clone());
        }
        let is_admitted =
            |key: &FrontendKey| self.admission.evaluate(*key, Rank::NodePort, Some(service)).is_ok();
        if let Some((port, _)) =
            frontends::health_check_key(service).filter(is_admitted).and_then(|key| key.port)
        {
            // Terminating endpoints still serve, but the load balancer should move on.
            let endpoints = self.slices_of(name).into_iter().flat_map(|slice| &slice.endpoints);
            let local = endpoints.filter(|endpoint| endpoint.ready && self.topology.hosts(endpoint));
            let count = local.map(|endpoint| endpoint.address).collect::<HashSet<_>>().len();
            self.health_checks.insert(name.clone(), (port, count));
        }
    }

    fn mark_changed(&mut self, service: &Name) {
        self.changed.extend(self.services.get(service).map(|(owner, _)| owner.clone()));
    }

    /// `None` for a pod, and for a Service that was deleted or recreated.
    fn service_of(&self, owner: &Owner) -> Option<&Service> {
        self.services.get(&owner.name).filter(|(known, _)| **known == *owner).map(|(_, service)| &**service)
    }

    fn host_ports_of(&self, owner: &Owner) -> &[Claim] {
        let entry = owner.veth.as_ref().and_then(|veth| self.host_ports.get(veth));
        entry.filter(|(known, _)| **known == *owner).map_or(&[], |(_, claims)| claims)
    }

    fn count_claims(&self, owner: &Owner) -> usize {
        self.service_of(owner).map_or_else(
            || self.host_ports_of(owner).len(),
            |service| frontends::count_of_service(service, &self.defaults),
        )
    }

    fn evaluate(&self, owner: &Owner) -> EvaluatedClaims {
        let (service, limit) = (self.service_of(owner), self.quotas.frontends.limit(owner));
        let claims = match service {
            Some(service) => frontends::of_service(
                service,
                &self.slices_of(&owner.name),
                &self.topology,
                &self.defaults,
                limit,
            ),
            None => self.host_ports_of(owner).iter().take(limit).cloned().collect(),
        };
        let (mut evaluated, mut seen) = (EvaluatedClaims::default(), foldhash::HashSet::default());
        for claim in claims.into_iter().filter(|claim| seen.insert(claim.key)) {
            evaluated.topics.extend(Topic::of(claim.key, claim.rank));
            if claim.key.port.is_none()
                && claim.rank != Rank::ClusterIp
                && self.admission.is_taken(claim.key.address)
            {
                continue;
            }
            let Err(refusal) = self.admission.evaluate(claim.key, claim.rank, service) else {
                let is_local = || self.admission.local_addresses().contains(&claim.key.address);
                evaluated
                    .admitted
                    .push(Claim { is_held_by_host: claim.rank == Rank::ClusterIp && is_local(), ..claim });
                continue;
            };
            evaluated.refusals.insert((refusal, claim.key));
            evaluated.admitted.extend(refusal.still_served().map(|clients| Claim { clients, ..claim }));
        }
        if let Some(key) = service.and_then(frontends::health_check_key) {
            evaluated.topics.extend(Topic::of(key, Rank::NodePort));
            evaluated
                .refusals
                .extend(self.admission.evaluate(key, Rank::NodePort, service).err().map(|it| (it, key)));
        }
        evaluated
    }

    pub fn slices_of(&self, service: &Name) -> Vec<&EndpointSlice> {
        let names = self.slices_by_service.get(service).into_iter().flatten();
        names.filter_map(|name| self.slices.get(name)).map(|slice| &**slice).collect()
    }
}
