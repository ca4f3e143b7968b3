//! A report for tests to spoil.

use bootlace_model::report::{ApiPath, PeerReport, Reach, Report, Stage, StageReport};

pub fn healthy_report(node: &str) -> Report {
    let peer = PeerReport {
        node: "peer".into(),
        why: String::new(),
        underlay: [10, 0, 0, 2].into(),
        path: "tunnel".into(),
        reach: Reach::Reached,
        problem: None,
    };
    Report {
        node: node.into(),
        version: "0.1.0".into(),
        started_at: 60,
        stages: Stage::ALL.map(|stage| StageReport { stage, done: true, problem: None }).into(),
        api: Some(ApiPath { address: "127.0.0.1:6443".into(), found_by: "a loopback port".into() }),
        pod_cidrs: vec!["10.42.0.0/24".parse().unwrap()],
        peer_count: 1,
        peers: vec![peer],
        ..Report::default()
    }
}
