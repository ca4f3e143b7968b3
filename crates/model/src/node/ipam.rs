//! Whether a new pod can be connected now, and at which addresses.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::cluster::Cluster;
use super::state::NodeState;
use crate::network::RangeKind;
use crate::objects::Name;
use crate::pod_ipam::Shortage;
use crate::reason::Reason;
use crate::report::{Problem, Stage};

#[derive(Debug, PartialEq)]
pub enum NotAdmitted {
    /// The same request may succeed in a moment.
    Yet(String),
    Exhausted(Problem),
}

impl NodeState {
    /// Fails until pods can be connected, with the stage that is missing.
    pub fn require_datapath(&self) -> Result<(), NotAdmitted> {
        if self.is_done(Stage::Sync) && self.is_done(Stage::Datapath) {
            return Ok(());
        }
        let waiting = self.stages().into_iter().find(|stage| !stage.done);
        let (stage, problem) = waiting.map_or((Stage::Datapath, None), |it| (it.stage, it.problem));
        let why = problem.map(|problem| format!(": {problem}")).unwrap_or_default();
        Err(NotAdmitted::Yet(format!("Bootlace is waiting for \"{stage}\"{why}")))
    }

    /// Returns an address from each pod CIDR.
    pub fn admit(&self, pod: &Name, uid: Option<&str>, now: Duration) -> Result<Vec<IpAddr>, NotAdmitted> {
        self.require_datapath()?;
        // Where no policy could select a pod, its labels decide nothing, so it need not wait for the API server.
        let Cluster { policies, ipcache, .. } = &self.cluster;
        let is_known =
            ipcache.profile(pod, uid).is_some() && ipcache.namespace_labels(&pod.namespace).is_some();
        if policies.may_select_pods_of(&pod.namespace) && !is_known {
            return Err(NotAdmitted::Yet(format!(
                "Bootlace has not heard of pod {:?} from the API server yet, and policies go by its labels",
                pod.to_string()
            )));
        }
        let pick = |cidr| {
            self.pick(cidr, pod, now).map_err(|shortage| match shortage {
                Shortage::Quarantined => {
                    NotAdmitted::Yet(format!("the only free addresses of {cidr} were in use a moment ago"))
                }
                Shortage::Exhausted => NotAdmitted::Exhausted(exhausted(cidr)),
            })
        };
        self.local().pod_cidrs.iter().map(pick).collect()
    }

    pub(super) fn exhausted_pod_cidrs(&self) -> impl Iterator<Item = Problem> {
        let is_full =
            |cidr: &&IpNet| self.pick(cidr, &Name::default(), Duration::MAX) == Err(Shortage::Exhausted);
        // A contested CIDR is reported already, and may take long to search.
        self.local()
            .pod_cidrs
            .iter()
            .filter(|_| self.local.problems.is_empty())
            .filter(is_full)
            .map(exhausted)
    }

    fn pick(&self, cidr: &IpNet, pod: &Name, now: Duration) -> Result<IpAddr, Shortage> {
        // After a reboot every Pod still lists its old address. Each may have its own back.
        let is_reserved = |address: IpAddr| {
            self.cluster.ipcache.holders(address).iter().any(|holder| holder.name != *pod)
                || self.network.kind_of(address) != RangeKind::LocalPods
        };
        self.endpoints.pick(cidr, now.as_secs(), is_reserved)
    }
}

fn exhausted(cidr: &IpNet) -> Problem {
    Problem::new(
        Reason::PodRangeExhausted,
        format!("pod CIDR {cidr} has no free address, so no further pod can start here"),
        "lower the kubelet's maxPods, or give nodes larger pod CIDRs",
    )
}
