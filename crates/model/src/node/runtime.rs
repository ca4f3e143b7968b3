//! Notices a container runtime that does not call our plugin.
//!
//! The kubelet reports the network as ready once the runtime has loaded any CNI config. That may be another CNI's,
//! from another folder, or ours while the runtime looks for the plugin elsewhere.

use std::collections::BTreeMap;
use std::time::Duration;

use super::event::Action;
use crate::objects::{Change, Name, Pod};
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::Cni;

/// The kubelet tries a sandbox again within this time, so an older failure has been repeated by then.
const PATIENCE: Duration = Duration::from_secs(15);
/// An ADD can come this long before the watch delivers its Pod.
const WATCH_LAG: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct RuntimeCheck {
    /// This node's pods that have no address, each with its UID and when it was first seen.
    waiting: BTreeMap<Name, (Box<str>, Duration)>,
    configured_at: Option<Duration>,
    last_add: Option<Duration>,
    last_asked: Option<(Name, Duration)>,
    /// Stands until that pod goes, or an ADD comes.
    evidence: Option<(Name, Evidence)>,
}

enum Evidence {
    ConnectedByAnother,
    SandboxFailed(String),
}

impl RuntimeCheck {
    pub fn set_configured(&mut self, is_configured: bool, now: Duration) {
        self.configured_at = is_configured.then(|| self.configured_at.unwrap_or(now));
    }

    pub fn record_add(&mut self, now: Duration) {
        (self.last_add, self.evidence) = (Some(now), None);
    }

    pub fn observe(&mut self, me: &Name, change: &Change<Pod>, now: Duration) {
        match change {
            Change::Applied(name, pod) => {
                self.set_pod(name, Some(pod).filter(|pod| *pod.node == me.name), now)
            }
            Change::Deleted(name) => self.set_pod(name, None, now),
            Change::Listed(pods) => {
                let local: BTreeMap<_, _> = pods
                    .iter()
                    .filter(|(_, pod)| *pod.node == me.name)
                    .map(|(name, pod)| (name, pod))
                    .collect();
                self.waiting.retain(|name, _| local.contains_key(name));
                self.evidence.take_if(|(name, _)| !local.contains_key(name));
                local.into_iter().for_each(|(name, pod)| self.set_pod(name, Some(pod), now));
            }
        }
    }

    fn set_pod(&mut self, name: &Name, pod: Option<&Pod>, now: Duration) {
        let since = self
            .waiting
            .remove(name)
            .filter(|(uid, _)| pod.is_some_and(|pod| pod.uid == *uid))
            .map(|it| it.1);
        match pod {
            None => _ = self.evidence.take_if(|(about, _)| about == name),
            Some(pod) if pod.addresses.is_empty() => {
                self.waiting.insert(name.clone(), (pod.uid.clone(), since.unwrap_or(now)));
            }
            Some(_) => {
                let came_after_config = |since: &Duration| self.configured_at.is_some_and(|at| at < *since);
                if since.filter(came_after_config).is_some_and(|since| !self.has_called_around(since)) {
                    self.evidence = Some((name.clone(), Evidence::ConnectedByAnother));
                }
            }
        }
    }

    fn has_called_around(&self, time: Duration) -> bool {
        self.last_add.is_some_and(|at| at + WATCH_LAG >= time)
    }

    /// A pod also waits for volumes and for much else, so only the kubelet's words tell.
    pub fn record_failure(&mut self, pod: Name, words: String) {
        let is_missing = |plugin| words.contains(&format!("failed to find plugin \"{plugin}\""));
        // Multus calls our plugin, and also fails for a pod's own mistakes.
        let is_of = |plugin| words.contains(&format!("plugin type=\"{plugin}"));
        let is_of_another_cni =
            is_of("") && !["bootlace", "loopback", "portmap", "multus"].into_iter().any(is_of);
        let is_unserved = self.waiting.get(&pod).is_some_and(|(_, since)| !self.has_called_around(*since));
        if is_unserved && (is_missing("bootlace") || is_missing("loopback") || is_of_another_cni) {
            self.evidence = Some((pod, Evidence::SandboxFailed(words)));
        }
    }

    /// The next pod to ask about, and when. They take turns.
    fn next_question(&self) -> Option<(&Name, &str, Duration)> {
        let configured_at = self.configured_at.filter(|_| self.evidence.is_none())?;
        let suspects = || self.waiting.iter().filter(|(_, (_, since))| !self.has_called_around(*since));
        let (last, asked_at) = self.last_asked.as_ref().map(|(name, at)| (name, *at)).unzip();
        let (name, (uid, since)) =
            suspects().find(|(name, _)| Some(*name) > last).or_else(|| suspects().next())?;
        // A pod that waits for something else is asked about ever less often.
        let pause =
            |asked_at: Duration| asked_at + asked_at.saturating_sub(*since).clamp(PATIENCE, 40 * PATIENCE);
        Some((name, uid, (configured_at.max(*since) + PATIENCE).max(asked_at.map(pause).unwrap_or_default())))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.next_question().map(|(.., at)| at)
    }

    pub fn advance(&mut self, now: Duration) -> Option<Action> {
        let (name, uid, _) = self.next_question().filter(|(.., at)| *at <= now)?;
        let action = Action::AskAboutSandbox(name.clone(), uid.into());
        self.last_asked = Some((name.clone(), now));
        Some(action)
    }

    pub fn problem(&self, cni: &Cni) -> Option<Problem> {
        let message = match self.evidence.as_ref()? {
            (pod, Evidence::ConnectedByAnother) => {
                format!(
                    "pod {pod} got its address from another CNI, so the runtime does not read {}",
                    cni.conf_path
                )
            }
            (pod, Evidence::SandboxFailed(words)) => format!(
                "pod {pod} cannot start, and the runtime has not called the plugin in {}: {words:.400}",
                cni.bin_path
            ),
        };
        let fix = "set cni.confPath and cni.binPath to the runtime's conf_dir and bin_dir (`crictl info` shows them), \
                   then recreate the pod";
        Some(Problem::new(Reason::CniNotUsed, message, fix))
    }
}
