//! Writes the frontends that changed to the maps, and tells owners what they did not get.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bootlace_datapath::bpf::WriteError;
use bootlace_model::net::is_routable;
use bootlace_model::network::Host;
use bootlace_model::report::Problem;
use bootlace_model::report::Subject;
use bootlace_model::services::{Cut, FrontendKey, Owner};

use super::Reconciler;
use super::kernel::map_problem;

/// Of each kind. Every node sends an Event for each.
const MAX_REPORTED: usize = 100;

#[derive(Default)]
pub struct ServiceState {
    /// Whether the maps have been made equal to the cluster once.
    pub synced: bool,
    /// What does not fit in the maps.
    pub problems: Vec<(Subject, Problem)>,
    /// Claims that were refused. They are their owners' mistakes, so they do not fail `status`.
    pub refusals: Vec<(Subject, Problem)>,
    failed: BTreeMap<FrontendKey, WriteError>,
    retry: bool,
}

impl ServiceState {
    pub fn pools_changed(&mut self) {
        self.retry = true;
    }

    pub fn retry_all(&mut self) {
        self.retry |= !self.failed.is_empty();
    }
}

/// The addresses that a `hostIP` may name. Node-local agents use link-local ones.
pub fn addresses_of(host: &Host) -> impl Iterator<Item = IpAddr> {
    let all = host.devices.iter().flat_map(|device| &device.addresses).map(|own| own.net.addr());
    let link_local = all.filter(|address| address.is_ipv4() && !is_routable(*address));
    host.addresses().map(|(_, own)| own.net.addr()).chain(link_local)
}

impl Reconciler {
    /// Only after every kind is listed: until then, what seems deleted may just not have arrived.
    pub(super) fn program_services(&mut self) {
        let Ok(kernel) = &mut self.kernel else { return };
        let (table, state) = (&mut self.cluster.services, &mut self.services);
        // The first sync can come before the network's, and would remove every hostPort that has a hostIP.
        if !state.synced
            && let Ok(host) = kernel.network.read_host()
        {
            table.set_local_addresses(addresses_of(&host));
        }
        let is_due = std::mem::take(&mut state.retry) || !state.synced;
        let Some(mut keys) = table.take_changes().or_else(|| is_due.then(Default::default)) else { return };
        keys.extend(state.failed.keys());
        state.failed = kernel.service_maps.sync(table, &keys);
        if let Err(error) = kernel.maps.next_generation() {
            tracing::warn!("UDP flows will not notice this change: {error}");
        }
        super::news::offer(&self.outlets.health_checks, table.health_checks());
        let pools = &self.settings.load_balancer.pools;
        let ours =
            table.load_balancers().filter(|(address, _)| pools.iter().any(|pool| pool.contains(*address)));
        let balanced = ours.map(|(address, eligible)| (address, eligible.clone())).collect();
        self.network.stale |= std::mem::replace(&mut self.peers.balanced, balanced) != self.peers.balanced;
        self.network.stale |= !std::mem::replace(&mut state.synced, true);
        self.review_services();
    }

    fn review_services(&mut self) {
        let table = &self.cluster.services;
        let cuts = table.cuts().map(|Cut { owner, map, capacity }| {
            let about = format!("{owner} wants more than its share, and is served only in part");
            (owner, map_problem(&WriteError::Full { map, capacity }, &about))
        });
        let failures = self.services.failed.iter().filter_map(|(key, error)| {
            let owner = table.owner_of(key)?;
            Some((owner, map_problem(error, &format!("{key} of {owner} is not fully served"))))
        });
        let addressed = |(owner, problem)| (self.subject_of(owner), problem);
        let problems = failures.chain(cuts).take(MAX_REPORTED).map(addressed).collect();
        let refusals = table.refusals(MAX_REPORTED).map(addressed).collect();
        (self.services.problems, self.services.refusals) = (problems, refusals);
    }

    fn subject_of(&self, owner: &Owner) -> Subject {
        let uid = match &owner.veth {
            Some(veth) => self.leases.get(veth).and_then(|lease| lease.pod_uid.as_deref()),
            None => self.cluster.services.service(&owner.name).map(|service| &*service.uid),
        };
        Subject { kind: owner.kind(), name: owner.name.clone(), uid: uid.unwrap_or_default().into() }
    }
}
