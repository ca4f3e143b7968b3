//! Plans the frontends, and what follows from them: health checks, and the addresses to announce.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::conditions::map_full;
use crate::endpoints::Endpoints;
use crate::host::Host;
use crate::reason::Reason;
use crate::report::{Problem, Subject};
use crate::services::{Balanced, Cut, FrontendKey, HealthCheck, Owner, ServiceTable};
use crate::settings::Settings;
use crate::versioned::{Journal, Seen, Table, Versioned};

/// Of each kind. Every node sends an Event for each.
const MAX_REPORTED: usize = 100;

#[derive(Default)]
pub struct ServicePlan {
    /// The frontends that changed. The [`ServiceTable`] has what they should hold.
    pub frontends: Journal<FrontendKey>,
    /// By port.
    pub health_checks: Versioned<BTreeMap<u16, HealthCheck>>,
    /// The addresses in `loadBalancer.pools` that Services have.
    pub balanced: Table<IpAddr, Balanced>,
    pub uses_dsr: Versioned<bool>,
    /// What does not fit in the maps or cannot be read, and, as warnings, the claims that were refused.
    pub problems: Vec<(Subject, Problem)>,
    seen_host: Seen,
    seen_settings: Seen,
}

impl ServicePlan {
    pub fn update(
        &mut self,
        table: &mut ServiceTable,
        settings: &Versioned<Settings>,
        host: &Host,
        endpoints: &Endpoints,
    ) {
        if self.seen_host.update(host.shared_devices_version()) {
            table.set_local_addresses(host.host_ips());
        }
        let settings_changed = self.seen_settings.update(settings.version());
        if settings_changed {
            table.set_settings(settings);
        }
        let Some(keys) = table.take_changes().or_else(|| settings_changed.then(Default::default)) else {
            return;
        };
        keys.into_iter().for_each(|key| self.frontends.record(key));
        self.health_checks.set(table.health_checks());

        self.uses_dsr.set(table.uses_dsr());
        // The first time, it may hold a checkpoint's addresses.
        if settings_changed {
            self.balanced.retain(|address, _| table.balanced(*address).is_some());
        }
        for address in table.take_balanced_changes() {
            self.balanced.set(address, table.balanced(address));
        }
        self.problems = review(table, endpoints);
    }
}

pub fn subject_of(owner: &Owner, table: &ServiceTable, endpoints: &Endpoints) -> Subject {
    let uid = match &owner.veth {
        Some(veth) => endpoints.on_device(veth).and_then(|endpoint| endpoint.pod_uid.as_deref()),
        None => table.service(&owner.name).map(|service| &*service.uid),
    };
    Subject::core(owner.kind(), &owner.name, uid.unwrap_or_default())
}

pub fn malformed(subject: Subject, flaw: &str) -> (Subject, Problem) {
    let message = format!("{} {}: {flaw}", subject.kind, subject.name);
    (subject, Problem::new(Reason::MalformedObject, message, "correct the object; the rest of it is served"))
}

fn review(table: &ServiceTable, endpoints: &Endpoints) -> Vec<(Subject, Problem)> {
    let cuts = table.cuts().take(MAX_REPORTED).map(|Cut { owner, map, capacity }| {
        (
            owner,
            map_full(
                &format!("{owner} wants more than its share, and is served only in part"),
                map,
                capacity,
            ),
        )
    });
    let of_owners = cuts.chain(table.refusals(MAX_REPORTED));
    let flaws = table
        .flaws()
        .take(MAX_REPORTED)
        .map(|(name, service, flaw)| malformed(Subject::core("Service", name, &service.uid), flaw));
    of_owners.map(|(owner, problem)| (subject_of(owner, table, endpoints), problem)).chain(flaws).collect()
}
