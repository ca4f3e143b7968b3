//! Logs what is new in the node's status.

use std::collections::BTreeSet;
use std::net::IpAddr;

use bootlace_model::report::{Problem, Report};

/// The topics of the last report.
#[derive(Default)]
pub struct Log(BTreeSet<String>);

impl Log {
    pub fn record(&mut self, report: &Report) {
        let before = std::mem::take(&mut self.0);
        let mut is_new = |topic: String| self.0.insert(topic.clone()) && !before.contains(&topic);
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
        for address in
            report.announced.iter().map(IpAddr::to_string).filter(|address| is_new(address.clone()))
        {
            tracing::info!("announcing {address}");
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
