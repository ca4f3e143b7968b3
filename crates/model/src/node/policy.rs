//! Plans the policy tables of this node's pods, and of the node itself.

use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};

use super::cluster::Cluster;
use super::conditions::map_full;
use super::services::malformed;
use crate::endpoints::{Endpoint, Endpoints};
use crate::host::Host;
use crate::policy::{
    Compiler, Inputs, LocalHost, MAX_PEER_SELECTORS, Policies, Policy, PolicyName, Refusal, Resource,
    exemptions,
};
use crate::reason::Reason;
use crate::report::{Problem, Subject};
use crate::settings::Settings;
use crate::versioned::{Seen, Versioned};

/// Every node sends an Event for each.
const MAX_FOREIGN_REPORTED: usize = 20;

pub struct PolicyPlan {
    pub compiler: Compiler,
    pub problems: Vec<(Option<Subject>, Problem)>,
    host: Versioned<LocalHost>,
    capacity: u32,
    seen: Seen,
    seen_host: Seen,
    seen_services: Seen,
}

pub struct Surroundings<'a> {
    pub settings: &'a Versioned<Settings>,
    pub host: &'a Host,
    pub endpoints: &'a Endpoints,
    /// The addresses by which this node reaches the API.
    pub api_addresses: &'a Versioned<BTreeSet<SocketAddr>>,
}

impl PolicyPlan {
    pub fn new(capacity: u32) -> Self {
        let (problems, host, seen, seen_host, seen_services) = Default::default();
        Self { compiler: Compiler::new(capacity), problems, host, capacity, seen, seen_host, seen_services }
    }

    /// Returns the addresses that may belong to other pods than before.
    pub fn update(&mut self, cluster: &mut Cluster, surroundings: &Surroundings) -> HashSet<IpAddr> {
        self.describe_host(cluster, surroundings);
        let endpoints = surroundings.endpoints;
        let has_new_backends =
            self.seen_services.update(cluster.services_version()) && self.compiler.follows_services();
        let of_cluster = cluster.workloads_version() + cluster.nodes.version();
        if !self.seen.update(of_cluster + endpoints.version() + self.host.version()) && !has_new_backends {
            return HashSet::new();
        }
        let changes = cluster.ipcache.take_changes();
        let Cluster { policies, ipcache, nodes, services, .. } = cluster;
        let inputs = Inputs { policies, ipcache, nodes, services, host: &self.host };
        self.compiler.tables.forget_changes();
        self.compiler.compile(inputs, &changes, endpoints.all.values().map(Endpoint::for_policy));
        self.problems = self.review(policies);
        changes.addresses
    }

    fn describe_host(
        &mut self,
        cluster: &Cluster,
        Surroundings { settings, host, api_addresses, .. }: &Surroundings,
    ) {
        let of_host = host.shared_devices_version() + host.underlay_version() + api_addresses.version();
        let of_cluster = cluster.nodes.version() + cluster.api_servers.version();
        if !self.seen_host.update(of_host + of_cluster + settings.version()) {
            return;
        }
        let on_devices = host.devices.values().flat_map(|device| &device.addresses).map(|own| own.net.addr());
        let is_reachable = |address: &IpAddr| match address {
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
            IpAddr::V4(v4) => !v4.is_loopback(),
        };
        let addresses = BTreeSet::from_iter(on_devices.chain(host.locally_routed()).filter(is_reachable));
        let exemptions =
            cluster.node().map(|it| exemptions::of_node(it, settings, &cluster.api_servers, api_addresses));
        self.host.set(LocalHost {
            name: cluster.me.clone(),
            addresses: addresses.into_iter().collect(),
            exemptions: exemptions.unwrap_or_default(),
        });
    }

    fn review(&self, policies: &Policies) -> Vec<(Option<Subject>, Problem)> {
        let mut problems = Vec::new();
        if self.compiler.is_truncated() {
            problems.push((
                None,
                map_full("policies take some pods for unknown", "policy_identities", self.capacity),
            ));
        }
        for (name, why) in self.compiler.refused() {
            problems.push((policies.get(name).map(|policy| subject(name, policy)), self.explain(name, why)));
        }
        for (name, policy) in self.compiler.relevant().filter_map(|name| Some((name, policies.get(name)?))) {
            let mut report = |reason, words, fix| {
                let message = format!("{} {}: {words}", name.kind, name.name);
                problems.push((Some(subject(name, policy)), Problem::new(reason, message, fix)));
            };
            for flaw in &policy.flaws {
                let fix = "correct the policy; that part of it allows nothing, and denies all that it might";
                report(Reason::MalformedObject, flaw, fix);
            }
            for part in &policy.unsupported {
                let fix =
                    "that part of it allows nothing; take the condition out if peers and ports are enough";
                report(Reason::PolicyNotEnforced, part, fix);
            }
        }
        for (name, policy) in policies.foreign().take(MAX_FOREIGN_REPORTED) {
            let message = format!("{} {} is not enforced", name.kind, name.name);
            let fix =
                "rewrite it as a NetworkPolicy, ClusterNetworkPolicy or CiliumNetworkPolicy, and delete it";
            problems
                .push((Some(subject(name, policy)), Problem::new(Reason::PolicyNotEnforced, message, fix)));
        }
        for (name, group) in &policies.cidr_groups {
            let subject = || Subject::of(Resource::CIDR_GROUPS, name, &group.uid);
            problems.extend(
                group
                    .flaws
                    .iter()
                    .map(|flaw| malformed(subject(), flaw))
                    .map(|(subject, problem)| (Some(subject), problem)),
            );
        }
        problems
    }

    fn explain(&self, PolicyName { name, kind }: &PolicyName, why: Refusal) -> Problem {
        let (cause, fix) = match why {
            Refusal::TooManyPeerSelectors => (
                format!(
                    "the policies of this node's pods have over {MAX_PEER_SELECTORS} distinct `from` and `to` lists"
                ),
                "merge rules that have the same ports",
            ),
            Refusal::TooManyEntries => (
                format!("with its pods' other policies it does not fit in {} entries", self.capacity),
                "use port ranges and fewer distinct peers, or raise the chart's bpf.policy",
            ),
        };
        let message = format!("{kind} {name} denies all that it should allow: {cause}");
        Problem::new(Reason::PolicyNotProgrammed, message, fix)
    }
}

fn subject(PolicyName { name, kind }: &PolicyName, policy: &Policy) -> Subject {
    Subject::of(kind.resource(), name, &policy.uid)
}
