//! The start-up stages: which are done, and which may run.

use super::conditions::Progress;
use super::state::NodeState;
use crate::host::HOST_DEVICE;
use crate::objects::KubeletStatus;
use crate::reason::Reason;
use crate::report::{Problem, Stage, StageReport};

impl NodeState {
    pub fn is_done(&self, stage: Stage) -> bool {
        self.progress(stage) == Progress::Done
    }

    pub fn progress_of(&self, controller: &str) -> Option<&Progress> {
        self.controllers.get(controller).map(|(_, conditions)| &conditions.progress)
    }

    /// Whether the controllers of `stage` have all that they need.
    pub fn may_reconcile(&self, stage: Stage) -> bool {
        match stage {
            Stage::Sync => self.cluster.unlisted().is_none(),
            Stage::Datapath => {
                // Refused pod CIDRs must give back the routes and the addresses that they had.
                let has_work = !self.local().pod_cidrs.is_empty() || self.host.device(HOST_DEVICE).is_some();
                self.local.verdict.is_some() && (self.is_restored() || self.is_done(Stage::Sync)) && has_work
            }
            Stage::CniConfig => self.is_done(Stage::Datapath) || self.is_refused(),
            _ => true,
        }
    }

    /// Whether this node has no pod CIDR that it may use.
    pub fn is_refused(&self) -> bool {
        matches!(self.local.verdict, Some(Err(_)))
    }

    /// A stage may be done while an earlier one is not: the datapath runs on through an API outage.
    pub fn stages(&self) -> Vec<StageReport> {
        let mut all_done = true;
        let report = |stage| {
            let progress = self.progress(stage);
            let done = progress == Progress::Done;
            let problem = match progress {
                Progress::Blocked(problem) if all_done => Some(problem),
                _ => None,
            };
            all_done &= done;
            StageReport { stage, done, problem }
        };
        Stage::ALL.map(report).into()
    }

    fn progress(&self, stage: Stage) -> Progress {
        let of = |outcome: Option<Result<(), &Problem>>| match outcome {
            None => Progress::Waiting,
            Some(Err(problem)) => Progress::Blocked(problem.clone()),
            Some(Ok(())) => Progress::Done,
        };
        match stage {
            Stage::Api => of(self.api.as_ref().map(|api| api.path.as_ref().map(drop))),
            Stage::PodRange => match (self.cluster.unlisted_for_pod_cidrs(), self.cluster.node()) {
                (Some(kind), _) => not_listed(kind),
                (None, None) => Progress::Blocked(Problem::new(
                    Reason::NodeMissing,
                    format!("there is no Node {}", self.cluster.me),
                    "restart the kubelet, which registers it again",
                )),
                (None, Some(_)) => of(self.local.verdict.as_ref().map(|verdict| verdict.as_ref().copied())),
            },
            Stage::Sync if let Some(kind) = self.cluster.unlisted() => not_listed(kind),
            Stage::Datapath if self.local().pod_cidrs.is_empty() => Progress::Waiting,
            Stage::CniConfig if !self.is_done(Stage::Datapath) => Progress::Waiting,
            // The config survives a reboot, so a Ready node proves nothing until we have written it.
            Stage::Kubelet if self.progress(Stage::CniConfig) == Progress::Waiting => Progress::Waiting,
            Stage::Kubelet => {
                self.cluster.node().map_or(Progress::Waiting, |node| self.of_kubelet(&node.kubelet))
            }
            _ => self.of_controllers(stage),
        }
    }

    fn of_controllers(&self, stage: Stage) -> Progress {
        let all = || self.controllers.values().filter(|(own, _)| *own == stage).map(|(_, it)| &it.progress);
        let blocked = all().find(|progress| matches!(progress, Progress::Blocked(_)));
        let undone = blocked.or_else(|| all().find(|progress| **progress == Progress::Waiting));
        undone.or_else(|| all().next()).cloned().unwrap_or(Progress::Waiting)
    }

    fn of_kubelet(&self, status: &KubeletStatus) -> Progress {
        let (message, fix) = match status {
            KubeletStatus::NetworkReady => return Progress::Done,
            KubeletStatus::Silent => ("the kubelet has stopped reporting".into(), "see its log"),
            KubeletStatus::NoNetwork(words) => (
                format!(
                    "the agent wrote {}, but the kubelet still reports no CNI ({words})",
                    self.settings.cni.config_file().display()
                ),
                "if this lasts over 15 seconds, the runtime reads another CNI config directory: set cni.confPath and \
                 cni.binPath to its conf_dir and bin_dir (`crictl info` shows them)",
            ),
        };
        Progress::Blocked(Problem::new(Reason::KubeletSeesNoNetwork, message, fix))
    }
}

fn not_listed(kind: &str) -> Progress {
    let message = format!("the API server has not listed all {kind} yet");
    Progress::Blocked(Problem::new(Reason::NotListed, message, "wait a moment"))
}
