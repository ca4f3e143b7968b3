//! Plans the policy tables of this node's pods.

use std::collections::HashSet;
use std::net::IpAddr;

use super::cluster::Cluster;
use crate::endpoints::{Endpoint, Endpoints};
use crate::objects::Name;
use crate::policy::{Compiler, MAX_PEER_SELECTORS, Policies, Refusal};
use crate::reason::Reason;
use crate::report::{Problem, Subject};
use crate::versioned::Seen;

pub struct PolicyPlan {
    pub compiler: Compiler,
    pub problems: Vec<(Subject, Problem)>,
    capacity: u32,
    seen: Seen,
}

impl PolicyPlan {
    pub fn new(capacity: u32) -> Self {
        Self { compiler: Compiler::new(capacity), problems: Vec::new(), capacity, seen: Seen::default() }
    }

    /// Returns the addresses that may belong to other pods than before.
    pub fn update(&mut self, cluster: &mut Cluster, endpoints: &Endpoints) -> HashSet<IpAddr> {
        if !self.seen.update(cluster.workloads_version() + endpoints.version()) {
            return HashSet::new();
        }
        let changes = cluster.ipcache.take_changes();
        let local = endpoints.all.values().map(Endpoint::for_policy);
        self.compiler.tables.forget_changes();
        self.compiler.compile(&cluster.policies, &cluster.ipcache, &changes, local);
        self.problems = self.review(&cluster.policies);
        changes.addresses
    }

    fn review(&self, policies: &Policies) -> Vec<(Subject, Problem)> {
        let about = |name: &Name| {
            let uid = policies.get(name).map(|policy| policy.uid.clone()).unwrap_or_default();
            Subject { kind: "NetworkPolicy", name: name.clone(), uid }
        };
        let refused = self.compiler.refused(policies).into_iter();
        let mut problems: Vec<_> =
            refused.map(|(name, why)| (about(name), self.explain(name, why))).collect();
        for name in self.compiler.relevant() {
            for flaw in policies.get(name).iter().flat_map(|policy| &policy.flaws) {
                let message = format!("NetworkPolicy {name}: {flaw}");
                let fix = "correct the policy; that part of it allows nothing";
                problems.push((about(name), Problem::new(Reason::MalformedObject, message, fix)));
            }
        }
        problems
    }

    fn explain(&self, policy: &Name, why: Refusal) -> Problem {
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
        let message = format!("NetworkPolicy {policy} denies all that it should allow: {cause}");
        Problem::new(Reason::PolicyNotProgrammed, message, fix)
    }
}
