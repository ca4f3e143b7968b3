//! The nodes' health, and the gaps in their flows.

use std::collections::BTreeMap;

use bootlace_model::report::{Problem, Report, Stage};
use serde::{Deserialize, Serialize};

use bootlace_flows::api::relay::{NodeState, NodeStatusEvent};

const MOST_SHOWN: usize = 60;

/// What `bootlace status` finds.
#[derive(Default)]
pub struct Survey {
    /// Those of no single node.
    pub problems: Vec<Problem>,
    pub nodes: Vec<NodeHealth>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeHealth {
    pub name: String,
    /// The DaemonSet is not meant to run here.
    pub left_out: bool,
    pub problems: Vec<Problem>,
    pub report: Option<Report>,
}

#[derive(Default)]
pub struct Nodes {
    pub survey: Survey,
    /// Why no flows come, by node.
    unreachable: BTreeMap<String, String>,
    lost: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    find: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodesView<'a> {
    nodes: Vec<&'a NodeHealth>,
    total: usize,
    unhealthy: usize,
    problems: &'a [Problem],
    stage_titles: BTreeMap<Stage, String>,
    unreachable: &'a BTreeMap<String, String>,
    lost: &'a BTreeMap<String, u64>,
}

impl Nodes {
    pub fn note_status(&mut self, status: NodeStatusEvent) {
        let state = status.state_change();
        for name in status.node_names {
            if state == NodeState::NodeGone {
                self.lost.remove(&name);
            }
            match state {
                NodeState::NodeUnavailable => self.unreachable.insert(name, status.message.clone()),
                _ => self.unreachable.remove(&name),
            };
        }
    }

    pub fn note_loss(&mut self, node: String, events: u64) {
        let lost = self.lost.entry(node).or_default();
        *lost = lost.saturating_add(events);
    }

    pub fn view(&self, search: &Search) -> NodesView<'_> {
        let (all, find) = (&self.survey.nodes, search.find.trim().to_lowercase());
        let mut nodes: Vec<_> = all.iter().filter(|node| node.name.contains(&find)).collect();
        nodes.sort_by_key(|node| {
            (node.problems.is_empty(), !self.unreachable.contains_key(&node.name), &node.name)
        });
        nodes.truncate(MOST_SHOWN);
        NodesView {
            nodes,
            total: all.len(),
            unhealthy: all.iter().filter(|node| !node.problems.is_empty()).count(),
            problems: &self.survey.problems,
            stage_titles: Stage::ALL.map(|stage| (stage, stage.to_string())).into(),
            unreachable: &self.unreachable,
            lost: &self.lost,
        }
    }
}
