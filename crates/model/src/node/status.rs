//! Folds the plans and the controllers' conditions into all that the agent says about itself.

use std::collections::{BTreeMap, BTreeSet};

use super::services::malformed;
use super::state::NodeState;
use crate::objects::{NetworkUnavailable, NodeClaim};
use crate::reason::Reason;
use crate::report::{self, Problem, Report, SessionReport, Stage, StageReport, Subject};

/// The report is an annotation, and each problem in it is an Event.
const MAX_PROBLEMS: usize = 20;
const MAX_ANNOUNCED: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    /// Without the agent's version and start.
    pub report: Report,
    /// Set while the Node says otherwise.
    pub claim: Option<NodeClaim>,
    /// Likewise, with its message.
    pub condition: Option<(NetworkUnavailable, String)>,
    /// What deserves a Kubernetes Event.
    pub events: Vec<(Subject, Problem)>,
    /// Of the problems, including those that the report has no room for.
    pub counts: BTreeMap<Reason, u32>,
    /// The last value of ours that the Node's `NetworkUnavailable` was seen to have.
    confirmed_unavailable: Option<bool>,
}

impl NodeState {
    /// `before` is the last that this returned.
    pub fn status(&self, before: &Status) -> Status {
        let stages = self.stages();
        let mut confirmed_unavailable = before.confirmed_unavailable;
        let condition = self.condition(&stages, &mut confirmed_unavailable);
        let all = self.problems().chain(self.foreign_condition(confirmed_unavailable).map(|it| (None, it)));
        let (warnings, mut problems): (Vec<_>, Vec<_>) = all.partition(|(_, problem)| problem.is_warning());

        let mut counts = BTreeMap::new();
        problems.iter().for_each(|(_, problem)| *counts.entry(problem.reason.clone()).or_default() += 1);
        if problems.len() > MAX_PROBLEMS {
            let message = format!("there are {} more problems", problems.drain(MAX_PROBLEMS..).len());
            problems.push((None, Problem::new(Reason::MoreProblems, message, "mend the others first")));
        }
        let blockers =
            stages.iter().filter(|stage| stage.stage != Stage::Api).filter_map(|it| it.problem.clone());
        // A warning gets an Event only if it has an owner to tell.
        let events = (problems.iter().cloned().chain(blockers.map(|problem| (None, problem))))
            .chain(warnings.iter().filter(|(subject, _)| subject.is_some()).cloned())
            .map(|(subject, problem)| (subject.unwrap_or_else(|| self.subject()), problem))
            .collect();

        let report = Report {
            format: report::FORMAT,
            node: self.cluster.me.to_string(),
            api: self.api.as_ref().and_then(|api| api.path.clone().ok()),
            pod_cidrs: self.local().pod_cidrs.clone(),
            pod_mtu: self.is_done(Stage::Datapath).then_some(*self.network.pod_mtu),
            encryption: self.wireguard.map(|(driver, _)| driver).filter(|_| self.settings.encryption.enabled),
            addresses_in_use: self.endpoints.by_address.len(),
            peer_count: self.network.peers.len(),
            peers: self.monitor.reports(&self.network, &self.settings, &self.input_firewalls),
            announced: BTreeSet::from_iter(
                self.announced.iter().take(MAX_ANNOUNCED).map(|(address, _)| *address),
            )
            .into_iter()
            .collect(),
            bgp: self.bgp_sessions.clone(),
            vips: self.vips.clone(),
            problems: problems.into_iter().map(|(_, problem)| problem).collect(),
            warnings: warnings.into_iter().take(MAX_PROBLEMS).map(|(_, warning)| warning).collect(),
            stages,
            ..Report::default()
        };
        Status { report, claim: self.claim(), condition, events, counts, confirmed_unavailable }
    }

    /// What controllers say is wrong with one object.
    pub fn problems_of(&self, subject: &Subject) -> impl Iterator<Item = &Problem> {
        let all = self.controllers.values().flat_map(|(_, conditions)| &conditions.problems);
        all.filter(move |(about, _)| about.as_ref() == Some(subject)).map(|(_, problem)| problem)
    }

    /// With the warnings. The node's own come first, so that tenants' cannot crowd them out.
    fn problems(&self) -> impl Iterator<Item = (Option<Subject>, Problem)> {
        let own = (self.local.problems.iter().chain(self.network.problems()))
            .chain(self.api.iter().flat_map(|api| &api.warnings))
            .chain(self.findings.values().flatten())
            .chain(self.monitor.warnings().take(MAX_PROBLEMS))
            .cloned()
            .chain(self.bgp_sessions.iter().flat_map(SessionReport::problems))
            .chain(self.exhausted_pod_cidrs())
            .chain(self.runtime.problem(&self.settings.cni));
        let of_controllers = self.controllers.values().flat_map(|(_, conditions)| &conditions.problems);
        let flaws = self.cluster.node().into_iter().flat_map(|node| &node.flaws);
        let of_objects =
            (flaws.map(|flaw| malformed(self.subject(), flaw))).chain(self.services.problems.iter().cloned());
        (own.map(|problem| (None, problem)).chain(of_controllers.chain(&self.policy.problems).cloned()))
            .chain(of_objects.map(|(subject, problem)| (Some(subject), problem)))
    }

    fn foreign_condition(&self, confirmed: Option<bool>) -> Option<Problem> {
        let held = self.cluster.node()?.network_unavailable.as_ref()?;
        (held.unavailable && confirmed == Some(false)).then(|| {
            Problem::new(
                Reason::NetworkUnavailable,
                format!("another controller has set NetworkUnavailable ({:?}), so no pod is scheduled here", held.reason),
                "see the cloud controller's Events on this Node; Bootlace needs its routes only with routingMode: native",
            )
        })
    }

    /// Pod CIDRs and key are claimed once they work, and given up only when refused, never because of a restart.
    fn claim(&self) -> Option<NodeClaim> {
        let is_known = self.cluster.unlisted_for_pod_cidrs().is_none() && self.local.verdict.is_some();
        let held = &self.cluster.node().filter(|_| is_known)?.claim;
        let mut wanted = NodeClaim {
            underlay: self.local().underlay.clone(),
            pool_links: self.announce.pool_links.clone(),
            ..held.clone()
        };
        if self.is_done(Stage::Datapath) || self.is_refused() {
            let encryption = &self.settings.encryption;
            wanted.pod_cidrs.clone_from(&self.local().pod_cidrs);
            wanted.key = self.wireguard.map(|(_, key)| key);
            wanted.wireguard_port = wanted.key.and(Some(encryption.port));
            wanted.wireguard_is_optional = wanted.key.is_some() && !encryption.enabled;
        }
        (wanted != *held).then_some(wanted)
    }

    /// Written once for each change of our own verdict. A cloud controller also writes this condition, and
    /// answering it would make the Node flap.
    fn condition(
        &self,
        stages: &[StageReport],
        confirmed: &mut Option<bool>,
    ) -> Option<(NetworkUnavailable, String)> {
        let is_fatal =
            |stage: &&StageReport| [Stage::Kernel, Stage::PodRange, Stage::Datapath].contains(&stage.stage);
        let fault = stages.iter().filter(is_fatal).find_map(|stage| stage.problem.as_ref());
        let (unavailable, message) = match fault.filter(|fault| fault.reason != Reason::NotListed) {
            Some(fault) => (true, fault.to_string()),
            None if self.is_done(Stage::Datapath) => (false, "Bootlace's datapath is attached".into()),
            None => return None,
        };
        let held =
            self.cluster.node().filter(|_| self.cluster.nodes_are_listed())?.network_unavailable.as_ref();
        if held.is_some_and(|held| held.unavailable == unavailable) {
            *confirmed = Some(unavailable);
        }
        let is_due = held.is_none() || *confirmed != Some(unavailable);
        is_due.then(|| (NetworkUnavailable::own(unavailable), message))
    }

    fn subject(&self) -> Subject {
        Subject::core("Node", &self.cluster.me, self.cluster.node().map_or("", |node| &node.uid))
    }
}
