//! Turns the reconciler's state into the one report from which everything else speaks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bootlace_datapath::bpf::layout::TALLY_AUDITED;
use bootlace_datapath::uptime;
use bootlace_model::objects::{KubeletStatus, Name, NetworkUnavailable, NodeClaim};
use bootlace_model::reason::Reason;
use bootlace_model::report::Subject;
use bootlace_model::report::{self, Problem, Report, Stage, StageReport};
use tokio::sync::watch;

use super::Reconciler;
use crate::install;
use crate::publish::News;
use crate::serve::metrics::Figures;

/// The report is an annotation, and each problem in it is an Event.
const MAX_PROBLEMS: usize = 20;
const MAX_ANNOUNCED: usize = 100;
/// An ordinary start-up passes through these, so they deserve an Event only if they last.
const PASSING: [Reason; 3] = [Reason::NoPodRange, Reason::KubeletSeesNoNetwork, Reason::NotListed];
const PATIENCE: Duration = Duration::from_secs(20);
/// These warnings of the API client mean that the node acts on stale data.
const STALE_DATA: [Reason; 2] = [Reason::WatchForbidden, Reason::WatchFailed];
const AVAILABLE: &str = "BootlaceIsUp";
const UNAVAILABLE: &str = "BootlaceIsDown";

#[derive(Default)]
pub struct Announced {
    /// The last value of ours that the Node's `NetworkUnavailable` was seen to have.
    unavailable: Option<bool>,
    logged: BTreeSet<String>,
}

/// Wakes the readers only if the value is new.
pub fn offer<T: PartialEq>(outlet: &watch::Sender<T>, value: T) {
    outlet.send_if_modified(|held| {
        *held != value && {
            *held = value;
            true
        }
    });
}

impl Reconciler {
    pub(super) fn make_known(&mut self) {
        let stages = self.stages();
        let condition = self.condition(&stages);
        let mut problems = self.problems();
        let mut counts = BTreeMap::new();
        problems.iter().for_each(|(_, problem)| *counts.entry(problem.reason.to_string()).or_default() += 1);
        if problems.len() > MAX_PROBLEMS {
            let message = format!("there are {} more problems", problems.drain(MAX_PROBLEMS..).len());
            problems
                .push((self.subject(), Problem::new(Reason::MoreProblems, message, "mend the others first")));
        }

        let api_warnings = self
            .api
            .iter()
            .flat_map(|api| &api.warnings)
            .filter(|warning| !STALE_DATA.contains(&warning.reason));
        let report = Report {
            format: report::FORMAT,
            node: self.cluster.me.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_at: self.started_at,
            api: self.api.as_ref().and_then(|api| api.path.clone().ok()),
            pod_cidrs: self.network.usable_blocks().into(),
            pod_mtu: self.network.is_attached().then_some(self.network.plan.pod_mtu),
            encryption: self.encryption.driver.filter(|_| self.settings.encryption.enabled),
            addresses_in_use: self.leases.all().map(|lease| lease.link.addresses.len()).sum(),
            peer_count: self.network.plan.peers.len(),
            peers: self.peers.reach.reports(&self.peers.paths, &self.settings),
            announced: self.peers.announced().into_iter().take(MAX_ANNOUNCED).collect(),
            vips: self.findings.vip.vips.clone(),
            problems: problems.iter().map(|(_, problem)| problem.clone()).collect(),
            warnings: api_warnings
                .chain(&self.findings.firewalls)
                .chain(&self.findings.ports)
                .chain(&self.findings.vip.warnings)
                .cloned()
                .chain(self.flow_warnings())
                .chain(self.peers.paths.warnings())
                .chain(self.services.refusals.iter().map(|(_, refusal)| refusal.clone()))
                .take(MAX_PROBLEMS)
                .collect(),
            stages,
        };
        self.log_changes(&report);

        let blocking = report
            .stages
            .iter()
            .filter(|stage| stage.stage != Stage::Api)
            .filter_map(|stage| stage.problem.clone());
        let complaints = problems.into_iter().chain(blocking.map(|problem| (self.subject(), problem)));
        let complaints = complaints.chain(self.services.refusals.iter().cloned());
        let patience =
            |problem: &Problem| if PASSING.contains(&problem.reason) { PATIENCE } else { Duration::ZERO };
        let complaints = complaints
            .map(|(subject, problem)| (patience(&problem), (subject, problem)))
            .map(|(wait, key)| (key, wait));
        offer(
            &self.outlets.news,
            News { complaints: complaints.collect(), claim: self.claim(), condition, report },
        );
        self.outlets.figures.send_replace(Figures {
            taken_at: uptime(),
            api_failovers: self.api.as_ref().map_or(0, |api| api.failovers),
            maps: self.findings.maps.clone(),
            drops: self.kernel.as_ref().map(|kernel| kernel.maps.drop_counts()).unwrap_or_default(),
            audited: self.kernel.iter().filter_map(|kernel| kernel.maps.tallies.get(&TALLY_AUDITED)).sum(),
            problems: counts,
            addresses: self.leases.all().flat_map(|lease| &lease.link.addresses).copied().collect(),
            programming: self.findings.programming.clone(),
        });
    }

    /// A stage may be done while an earlier one is not: the datapath runs on through an API outage.
    pub(super) fn stages(&self) -> Vec<StageReport> {
        let mut all_done = true;
        let report = |stage| {
            let outcome = self.outcome(stage);
            let problem = outcome.clone().and_then(Result::err).filter(|_| all_done);
            all_done &= outcome == Some(Ok(()));
            StageReport { stage, done: outcome == Some(Ok(())), problem }
        };
        Stage::ALL.map(report).into()
    }

    /// `None` if the stage has not been tried.
    fn outcome(&self, stage: Stage) -> Option<Result<(), Problem>> {
        let unlisted = |kind| {
            Problem::new(
                Reason::NotListed,
                format!("the API server has not listed all {kind} yet"),
                "wait a moment",
            )
        };
        match stage {
            Stage::Kernel => Some(self.kernel.as_ref().map(drop).map_err(Problem::clone)),
            Stage::Api => self.api.as_ref().map(|api| api.path.clone().map(drop)),
            Stage::PodRange => match (self.cluster.missing_for_blocks(), self.cluster.node()) {
                (Some(kind), _) => Some(Err(unlisted(kind))),
                (None, None) => Some(Err(Problem::new(
                    Reason::NodeMissing,
                    format!("there is no Node {}", self.cluster.me),
                    "restart the kubelet, which registers it again",
                ))),
                (None, Some(_)) => self.network.pod_cidrs.clone().map(|pod_cidrs| pod_cidrs.map(drop)),
            },
            Stage::Sync => self
                .cluster
                .missing()
                .map(|kind| Err(unlisted(kind)))
                .or(self.services.synced.then_some(Ok(()))),
            Stage::Datapath => self.network.attached.clone(),
            Stage::CniConfig => self.installed.clone(),
            // The config survives a reboot, so a Ready node proves nothing until we have written it.
            Stage::Kubelet => {
                self.installed.as_ref().and(self.cluster.node()).map(|node| self.judge_kubelet(&node.kubelet))
            }
            Stage::Other => None,
        }
    }

    fn judge_kubelet(&self, verdict: &KubeletStatus) -> Result<(), Problem> {
        let config = install::config_path(&self.settings.cni);
        let (message, fix) = match verdict {
            KubeletStatus::NetworkReady => return Ok(()),
            KubeletStatus::Silent => ("the kubelet has stopped reporting".into(), "see its log"),
            KubeletStatus::NoNetwork(words) => (
                format!(
                    "the agent wrote {}, but the kubelet still reports no CNI ({words})",
                    config.display()
                ),
                "if this lasts over 15 seconds, the runtime reads another CNI config directory: set cni.confPath and \
                 cni.binPath to its conf_dir and bin_dir (`crictl info` shows them)",
            ),
        };
        Err(Problem::new(Reason::KubeletSeesNoNetwork, message, fix))
    }

    fn problems(&self) -> Vec<(Subject, Problem)> {
        let stale_data = self
            .api
            .iter()
            .flat_map(|api| &api.warnings)
            .filter(|warning| STALE_DATA.contains(&warning.reason));
        let own = (self.network.problems.iter().chain(&self.network.plan.problems))
            .chain(stale_data)
            .chain(&self.findings.settings)
            .chain(&self.findings.pool)
            .chain(self.leases.problems())
            .chain(&self.peers.announce_problem)
            .chain(&self.findings.vip.problems)
            .cloned()
            .chain(self.policy.map_problem())
            .chain(self.crowded_flows())
            .chain(self.foreign_condition());
        let mut problems: Vec<_> = own.map(|problem| (self.subject(), problem)).collect();
        problems.extend(self.policy.problems());
        problems.extend(self.services.problems.iter().cloned());

        let table = &self.cluster.services;
        let about = |kind, name: &Name, uid: &str| Subject { kind, name: name.clone(), uid: uid.into() };
        let services =
            table.flaws().map(|(name, service, flaw)| (about("Service", name, &service.uid), flaw));
        let node =
            self.cluster.node().into_iter().flat_map(|node| &node.flaws).map(|flaw| (self.subject(), flaw));
        for (subject, flaw) in services.chain(node) {
            let message = format!("{} {}: {flaw}", subject.kind, subject.name);
            problems.push((
                subject,
                Problem::new(
                    Reason::MalformedObject,
                    message,
                    "correct the object; the rest of it is served",
                ),
            ));
        }
        problems
    }

    fn crowded_flows(&self) -> Option<Problem> {
        self.findings.flows_are_crowded.then(|| {
            let message = "the BPF map flows is over 90% full of established connections, so the busiest clients' \
                           new ones are dropped";
            Problem::new(Reason::MapFull, message, "raise the chart's bpf.flows")
        })
    }

    fn foreign_condition(&self) -> Option<Problem> {
        let held = self.cluster.node()?.network_unavailable.as_ref()?;
        (held.unavailable && self.announced.unavailable == Some(false)).then(|| {
            Problem::new(
                Reason::NetworkUnavailable,
                format!("another controller has set NetworkUnavailable ({:?}), so no pod is scheduled here", held.reason),
                "see the cloud controller's Events on this Node; Bootlace needs its routes only with routingMode: native",
            )
        })
    }

    /// Blocks and key are claimed once they work, and given up only when refused, never because the agent restarted.
    fn claim(&self) -> Option<NodeClaim> {
        let held = &self.cluster.node().filter(|_| self.network.pod_cidrs.is_some())?.claim;
        let settled = self.network.is_attached() || self.network.is_refused();
        let mut wanted = NodeClaim { underlay: self.network.underlay.clone(), ..held.clone() };
        if settled {
            let encryption = &self.settings.encryption;
            wanted.pod_cidrs = self.network.usable_blocks().into();
            wanted.key = self.encryption.key_to_publish(held.key);
            wanted.wireguard_port = wanted.key.and(Some(encryption.port));
            wanted.wireguard_is_optional = wanted.key.is_some() && !encryption.enabled;
        }
        (wanted != *held).then_some(wanted)
    }

    /// Written once for each change of our own mind. A cloud controller also writes this condition, and
    /// answering it would make the Node flap.
    fn condition(&mut self, stages: &[StageReport]) -> Option<(NetworkUnavailable, String)> {
        let is_fatal =
            |stage: &&StageReport| [Stage::Kernel, Stage::PodRange, Stage::Datapath].contains(&stage.stage);
        let fault = stages.iter().filter(is_fatal).find_map(|stage| stage.problem.as_ref());
        let (unavailable, reason, message) = match fault.filter(|fault| fault.reason != Reason::NotListed) {
            Some(fault) => (true, UNAVAILABLE, fault.to_string()),
            None if self.network.is_attached() => {
                (false, AVAILABLE, "Bootlace's datapath is attached".into())
            }
            None => return None,
        };
        let held = self.cluster.node()?.network_unavailable.as_ref();
        if held.is_some_and(|held| held.unavailable == unavailable) {
            self.announced.unavailable = Some(unavailable);
        }
        let is_news = held.is_none() || self.announced.unavailable != Some(unavailable);
        is_news.then(|| (NetworkUnavailable { unavailable, reason: reason.into() }, message))
    }

    fn subject(&self) -> Subject {
        let uid = self.cluster.node().map(|node| node.uid.clone()).unwrap_or_default();
        Subject { kind: "Node", name: self.cluster.me.clone(), uid }
    }

    fn log_changes(&mut self, report: &Report) {
        let before = std::mem::take(&mut self.announced.logged);
        let mut is_new =
            |topic: String| self.announced.logged.insert(topic.clone()) && !before.contains(&topic);
        for stage in &report.stages {
            // By the reason alone: while a stage waits, its details shift every few seconds.
            match &stage.problem {
                Some(problem) if is_new(problem.reason.to_string()) => {
                    tracing::info!("waiting: {}", one_line(problem))
                }
                None if stage.done && is_new(stage.stage.to_string()) => {
                    tracing::info!("done: {}", stage.stage)
                }
                _ => {}
            }
        }
        for peer in report.peers.iter().filter(|peer| is_new(format!("{} {}", peer.node, peer.path))) {
            tracing::info!("the path to node {} is {}: {}", peer.node, peer.path, peer.why);
        }
        let peers = report.peers.iter().filter_map(|peer| peer.problem.as_ref());
        for line in peers.chain(&report.problems).chain(&report.warnings).map(one_line) {
            if is_new(line.clone()) {
                tracing::warn!("{line}");
            }
        }
    }
}

/// A problem may quote what a user or the kubelet wrote.
fn one_line(problem: &Problem) -> String {
    problem.to_string().replace(char::is_control, " ")
}
