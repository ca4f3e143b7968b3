//! Compiles the NetworkPolicies for this node's pods, and writes what changed.

use bootlace_cni::protocol::{Refusal as CniRefusal, Reply};
use bootlace_datapath::bpf::WriteError;
use bootlace_model::objects::Name;
use bootlace_model::policy::{Compiler, LocalEndpoint, MAX_PEER_SELECTORS, Refusal};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::report::Subject;
use bootlace_model::settings::Settings;

use super::Reconciler;
use super::kernel::map_problem;

pub struct PolicyState {
    pub compiler: Compiler,
    /// Whether pods, namespaces or policies have changed since the last compilation.
    pub stale: bool,
    /// `None` until the maps have been written once.
    written: Option<Result<(), WriteError>>,
    retry: bool,
    problems: Vec<(Subject, Problem)>,
}

impl PolicyState {
    pub fn new(settings: &Settings) -> Self {
        let compiler = Compiler::new(settings.bpf.policy);
        Self { compiler, stale: true, written: None, retry: false, problems: Vec::new() }
    }

    pub fn rewrite(&mut self) {
        (self.retry, self.stale) = (true, true);
    }

    pub fn retry(&mut self) {
        self.retry |= matches!(self.written, Some(Err(_)));
        self.stale |= self.retry;
    }

    pub fn problems(&self) -> impl Iterator<Item = (Subject, Problem)> {
        self.problems.iter().cloned()
    }

    pub fn map_problem(&self) -> Option<Problem> {
        let error = self.written.as_ref()?.as_ref().err()?;
        Some(map_problem(error, "some traffic that NetworkPolicies allow is denied"))
    }
}

impl Reconciler {
    /// Only after every kind is listed: until then, the last run's tables stay in force.
    pub(super) fn program_policy(&mut self) {
        let (Ok(kernel), state) = (&mut self.kernel, &mut self.policy) else { return };
        if !std::mem::take(&mut state.stale) {
            return;
        }
        let (policies, ipcache) = (&self.cluster.policies, &mut self.cluster.ipcache);
        let changes = ipcache.take_changes();
        state.compiler.compile(policies, ipcache, &changes, self.leases.all().map(|lease| lease.as_local()));
        self.holders.changed.extend(changes.addresses);

        let tables = &mut state.compiler.tables;
        if tables.has_changes() || state.written.is_none() || std::mem::take(&mut state.retry) {
            state.written =
                Some(kernel.policy_maps.write(tables, self.settings.policy_audit_mode, &kernel.maps));
        }

        let about = |name: &Name| {
            let uid = policies.get(name).map(|policy| policy.uid.clone()).unwrap_or_default();
            Subject { kind: "NetworkPolicy", name: name.clone(), uid }
        };
        let refused = state.compiler.refused(policies).into_iter();
        state.problems =
            refused.map(|(name, why)| (about(name), refusal_problem(name, why, &self.settings))).collect();
        for name in state.compiler.relevant() {
            for flaw in policies.get(name).iter().flat_map(|policy| &policy.flaws) {
                let message = format!("NetworkPolicy {name}: {flaw}");
                let fix = "correct the policy; that part of it allows nothing";
                state.problems.push((about(name), Problem::new(Reason::MalformedObject, message, fix)));
            }
        }
    }

    /// Where its namespace has no policy, a pod's labels decide nothing, so it need not wait for the API server.
    pub(super) fn require_labels(&self, pod: &LocalEndpoint) -> Reply<()> {
        let has_policies = self.cluster.policies.of_namespace(&pod.name.namespace).next().is_some();
        if has_policies && pod.profile(&self.cluster.ipcache).is_none() {
            return Err(CniRefusal::for_now(format!(
                "Bootlace has not heard of pod {:?} from the API server yet, and NetworkPolicies go by its labels",
                pod.name.to_string()
            )));
        }
        Ok(())
    }
}

fn refusal_problem(policy: &Name, why: Refusal, settings: &Settings) -> Problem {
    let (cause, fix) = match why {
        Refusal::TooManyPeerSelectors => (
            format!(
                "the policies of this node's pods have over {MAX_PEER_SELECTORS} distinct `from` and `to` lists"
            ),
            "merge rules that have the same ports",
        ),
        Refusal::TooManyEntries => (
            format!("with its pods' other policies it does not fit in {} entries", settings.bpf.policy),
            "use port ranges and fewer distinct peers, or raise the chart's bpf.policy",
        ),
    };
    Problem::new(
        Reason::PolicyNotProgrammed,
        format!("NetworkPolicy {policy} denies all that it should allow: {cause}"),
        fix,
    )
}
