//! The nodes' health, and the gaps in their flows.

use std::collections::{BTreeMap, BTreeSet};

use bootlace_flows::api::relay::{NodeState, NodeStatusEvent};
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Report, SessionReport, Stage};
use serde::{Deserialize, Serialize};

use crate::clock::Millis;

const MOST_SHOWN: usize = 60;

/// What `bootlace status` finds.
#[derive(Default)]
pub struct Survey {
    /// Those of no single node.
    pub problems: Vec<Problem>,
    pub nodes: Vec<NodeHealth>,
    /// By node, as `bootlace bgp` has them.
    pub sessions: Vec<(String, SessionReport)>,
}

impl Survey {
    pub(crate) fn reports(&self) -> impl Iterator<Item = (&str, &Report)> {
        self.nodes.iter().filter_map(|node| Some((&*node.name, node.report.as_ref()?)))
    }
}

pub fn is_api_outage(problem: &Problem) -> bool {
    [Reason::ClusterUnreachable, Reason::RequestFailed].contains(&problem.reason)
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
    /// The last that the API server answered.
    pub survey: Survey,
    surveyed_at: Option<Millis>,
    is_api_down: bool,
    /// Those whose flows come.
    connected: BTreeSet<String>,
    /// Why no flows come, by node.
    unreachable: BTreeMap<String, String>,
    lost: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    find: String,
}

impl Search {
    pub fn text(&self) -> String {
        self.find.trim().to_lowercase()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodesView<'a> {
    nodes: Vec<&'a NodeHealth>,
    total: usize,
    unhealthy: usize,
    problems: &'a [Problem],
    stage_titles: BTreeMap<Stage, String>,
    surveyed_at: Option<Millis>,
    is_api_down: bool,
    connected: usize,
    unreachable: &'a BTreeMap<String, String>,
    lost: &'a BTreeMap<String, u64>,
}

impl Nodes {
    pub fn note_survey(&mut self, survey: Survey, now: Millis) {
        self.is_api_down = survey.problems.iter().any(is_api_outage);
        if !self.is_api_down {
            (self.survey, self.surveyed_at) = (survey, Some(now));
        }
    }

    pub fn note_status(&mut self, status: NodeStatusEvent) {
        let why = status.message.split(" (os error ").next().unwrap_or_default();
        for name in &status.node_names {
            self.connected.remove(name);
            self.unreachable.remove(name);
            match status.state_change() {
                NodeState::NodeConnected => drop(self.connected.insert(name.clone())),
                NodeState::NodeGone => drop(self.lost.remove(name)),
                _ => drop(self.unreachable.insert(name.clone(), why.into())),
            }
        }
    }

    pub fn note_loss(&mut self, node: String, events: u64) {
        let lost = self.lost.entry(node).or_default();
        *lost = lost.saturating_add(events);
    }

    pub fn view(&self, search: &Search) -> NodesView<'_> {
        let (all, find) = (&self.survey.nodes, search.text());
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
            surveyed_at: self.surveyed_at,
            is_api_down: self.is_api_down,
            connected: self.connected.len(),
            unreachable: &self.unreachable,
            lost: &self.lost,
        }
    }
}
