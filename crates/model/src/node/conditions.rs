//! What one part of the agent says about its own work.

use crate::reason::Reason;
use crate::report::{Problem, Subject};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conditions {
    pub progress: Progress,
    /// Faults that leave the rest of its work done. One without a subject is about the Node.
    pub problems: Vec<(Option<Subject>, Problem)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Progress {
    /// It has not run yet.
    Waiting,
    /// Its stage is not done until this is mended.
    Blocked(Problem),
    #[default]
    Done,
}

impl Conditions {
    pub fn waiting() -> Self {
        Self { progress: Progress::Waiting, problems: Vec::new() }
    }

    pub fn blocked(problem: Problem) -> Self {
        Self { progress: Progress::Blocked(problem), problems: Vec::new() }
    }

    pub fn with(problems: impl IntoIterator<Item = Problem>) -> Self {
        Self { progress: Progress::Done, problems: problems.into_iter().map(|it| (None, it)).collect() }
    }

    /// Whether anything failed that another try may mend.
    pub fn has_errors(&self) -> bool {
        matches!(self.progress, Progress::Blocked(_)) || self.problems.iter().any(|(_, it)| !it.is_warning())
    }
}

impl From<Result<(), Problem>> for Conditions {
    fn from(outcome: Result<(), Problem>) -> Self {
        outcome.map_or_else(Self::blocked, |()| Self::default())
    }
}

/// `effect` says what does not work because of it.
pub fn map_full(effect: &str, map: &str, capacity: u32) -> Problem {
    let value = match map {
        "members" => "backends",
        "source_ranges" => "sourceRanges",
        "pod_namespaces" => "pods",
        "gateways" => "ranges",
        "announcements" => "frontends",
        "policy_subjects" | "policy_identities" | "policy_grants" => "policy",
        same => same,
    };
    Problem::new(
        Reason::MapFull,
        format!("{effect}: the BPF map {map} is full, at {capacity} entries"),
        format!("raise the chart's bpf.{value}"),
    )
}
