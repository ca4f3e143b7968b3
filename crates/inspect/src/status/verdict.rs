//! What `status` finds.

use bootlace_model::report::{Problem, Report};
use serde::Serialize;

const FORMAT: u32 = 1;

/// The output of `--format json`.
#[derive(Serialize)]
pub struct Verdict {
    pub format: u32,
    pub healthy: bool,
    /// Those of no single node.
    pub problems: Vec<Problem>,
    pub nodes: Vec<NodeVerdict>,
}

impl Verdict {
    pub fn new(problems: Vec<Problem>, nodes: Vec<NodeVerdict>) -> Self {
        let healthy = problems.is_empty() && nodes.iter().all(|node| node.healthy);
        Self { format: FORMAT, healthy, problems, nodes }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeVerdict {
    pub name: String,
    pub healthy: bool,
    /// The DaemonSet is not meant to run here, so nothing is checked.
    pub left_out: bool,
    /// The first missing thing comes first.
    pub problems: Vec<Problem>,
    /// Only a report that the running agent wrote.
    pub report: Option<Report>,
    /// How far the node has come. A fault at an earlier step often causes those at later ones.
    #[serde(skip)]
    pub step: Step,
}

impl NodeVerdict {
    pub(super) fn left_out(name: String) -> Self {
        Self { name, healthy: true, left_out: true, problems: Vec::new(), report: None, step: Step::Agent }
    }

    pub(super) fn without_report(name: String, problem: Problem) -> Self {
        Self {
            name,
            healthy: false,
            left_out: false,
            problems: vec![problem],
            report: None,
            step: Step::Agent,
        }
    }

    pub(super) fn fail(&mut self, problem: Problem) {
        self.healthy = false;
        self.problems.push(problem);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Agent,
    Stage(usize),
    Running,
}
