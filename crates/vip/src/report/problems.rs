//! Reports in words. They hold no counts or times, so they change only when the problem does.

use std::net::IpAddr;

use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, VipReport};

use super::{IgnoreReason, Process, Reading, Role};
use crate::health::Health;

pub fn problems_of(reading: &anyhow::Result<Reading>) -> Vec<Problem> {
    match reading {
        Ok(reading) => reading.problems(),
        Err(error) => vec![Problem::new(
            Reason::VipReportUnreadable,
            printable(&format!("{error:#}")),
            "run the same release of the VIP and the agent, or delete the file",
        )],
    }
}

impl Reading {
    pub fn for_status(&self) -> VipReport {
        let present = (self.process == Process::Running).then_some(&self.report);
        VipReport {
            address: self.report.address,
            held_here: present.is_some_and(|report| report.role == Role::Holder),
            holder: present.and_then(|report| report.holder),
            health: present.and_then(|report| report.health).map(|health| health.to_string()),
            bgp: present.map(|report| report.bgp.clone()).unwrap_or_default(),
            balanced_over: present.map(|report| report.balanced_over.clone()).unwrap_or_default(),
        }
    }

    /// `dialled` holds the addresses of the API server that this node's kubelet uses.
    pub fn boot_cycle(&self, dialled: &[IpAddr]) -> Option<Problem> {
        let vip = self.report.address;
        (self.process == Process::Running && !self.is_independent && dialled.contains(&vip)).then(|| {
            Problem::new(
                Reason::VipBootCycle,
                format!(
                    "the kubelet dials VIP {vip}, which only a DaemonSet provides here, so after all \
                     control-plane nodes reboot each would wait for the other"
                ),
                format!(
                    "on each control-plane node, save the output of `bootlace vip manifest --address {vip}` \
                     as a static pod, then unset vip.address"
                ),
            )
        })
    }

    fn problems(&self) -> Vec<Problem> {
        let report = &self.report;
        let vip = report.address;
        let down = |how: &str, fix: &str| {
            let message = format!("the process for VIP {vip} has {how}, so this node cannot hold it");
            vec![Problem::new(Reason::VipProcessDown, message, fix)]
        };
        match self.process {
            Process::Gone => {
                return down("died", "see its log, or delete its report if the VIP is no longer wanted");
            }
            Process::Stalled => return down("stopped responding", "restart it"),
            Process::Running => {}
        }
        let fault = report.fault.as_ref().map(|why| {
            let message = format!("this node cannot serve VIP {vip}: {}", printable(why));
            Problem::new(
                Reason::VipUnusable,
                message,
                "check the VIP's address and interface against this node's",
            )
        });
        let certificate = (report.certificate_names_vip == Some(false)).then(|| {
            Problem::new(
                Reason::VipNotInCertificate,
                format!("the API certificate does not name VIP {vip}, so clients that dial that address will refuse it"),
                "add it to certSANs (kubeadm) or tls-san (RKE2, k3s)",
            )
        });
        let recent = report.ignored.iter().filter(|(_, ignored)| ignored.recent);
        let ignored = recent.map(|(reason, ignored)| reason.explain(vip, ignored.from));
        let unbalanced = report.balancing_fault.as_ref().map(|why| {
            let message = format!("this node does not balance connections to VIP {vip}: {}", printable(why));
            Problem::new(
                Reason::VipNotBalanced,
                message,
                "turn forwarding on, with nftables' nat, fib and numgen in the kernel",
            )
        });
        // With a router in each rack, a node reaches only some of those that are listed.
        let has_session = report.bgp.iter().any(|session| session.established);
        let unrouted = report.bgp.iter().filter(|_| !has_session).find_map(|session| session.problem.clone());
        [fault, self.health_problem(), certificate, unbalanced, unrouted]
            .into_iter()
            .flatten()
            .chain(ignored)
            .collect()
    }

    fn health_problem(&self) -> Option<Problem> {
        let report = &self.report;
        let (vip, detail) =
            (report.address, printable(report.health_detail.as_deref().unwrap_or("no answer")));
        let consequence = match report.role {
            Role::Holder => "and it keeps the address only until a node is healthier",
            Role::Backup | Role::Waiting => "so it is the last choice to hold the address",
        };
        let is_failing = report.health == Some(Health::Failing);
        let detail = if is_failing { &detail } else { "its API server does not reach etcd" };
        (is_failing || report.lacks_etcd).then(|| {
            let message = format!("this node fails the health check of VIP {vip} ({detail}), {consequence}");
            Problem::new(Reason::VipHealthFailing, message, "check its API server")
        })
    }
}

impl IgnoreReason {
    pub(crate) fn explain(self, vip: IpAddr, from: IpAddr) -> Problem {
        let (why, fix) = match self {
            Self::Malformed => ("they are malformed", "find what sends IP protocol 112 there"),
            Self::WrongVersion => {
                ("they are not VRRP version 3", "set that version there, or change --router-id")
            }
            Self::BadChecksum => ("their checksum is wrong", "check the link, and that no NAT lies between"),
            Self::OffLink => (
                "their hop limit is not 255",
                "keep all nodes on one link, and give keepalived unicast_ttl 255",
            ),
            Self::OtherCluster => {
                ("another cluster uses the same router id", "give one a different --router-id")
            }
            Self::OtherRouterId => (
                "they claim it under another router id, so two nodes hold it",
                "use one --router-id everywhere",
            ),
            Self::UnknownPeer => {
                ("that is not a listed peer, so two nodes may hold it", "add it with --peer")
            }
        };
        let reason = if matches!(self, Self::OtherRouterId | Self::UnknownPeer) {
            Reason::VipContested
        } else {
            Reason::VipAdvertsIgnored
        };
        Problem::new(reason, format!("VIP {vip} ignores advertisements from {from} because {why}"), fix)
    }
}

fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Ignored, Report};
    use crate::settings::tests::parse;

    #[test]
    fn only_present_trouble_is_reported_and_only_harm_is_more_than_a_warning() {
        let from = IpAddr::from([10, 0, 0, 1]);
        let report = Report {
            role: Role::Backup,
            holder: Some(from),
            health: Some(Health::Listening),
            ignored: [(IgnoreReason::OffLink, Ignored { count: 3, from, recent: false })].into(),
            ..Report::new(&parse("--address 10.0.0.9").unwrap())
        };
        let mut reading = Reading { report, process: Process::Running, is_independent: true };
        assert_eq!(reading.for_status().health.unwrap(), "listening, readiness unknown");
        assert_eq!(reading.problems(), []);

        reading.report.fault = Some("a\x1b[2Jb".into());
        reading.report.health = Some(Health::Failing);
        reading.report.certificate_names_vip = Some(false);
        for reason in [IgnoreReason::OtherCluster, IgnoreReason::OtherRouterId] {
            reading.report.ignored.insert(reason, Ignored { count: 1, from, recent: true });
        }
        let problems = reading.problems();
        assert_eq!(problems.len(), 5);
        for (words, is_mild) in [
            (r"a\u{1b}[2Jb", false),
            ("health", true),
            ("tls-san", true),
            ("another cluster", true),
            ("two nodes hold it", false),
        ] {
            let problem = problems.iter().find(|problem| problem.to_string().contains(words));
            assert_eq!(problem.map(Problem::is_warning), Some(is_mild), "{words}");
        }

        reading.process = Process::Stalled;
        assert!(matches!(&reading.problems()[..], [only] if only.message.contains("stopped responding")));
        assert_eq!(reading.for_status().holder, None);
    }
}
