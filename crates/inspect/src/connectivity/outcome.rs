//! The results, by check and family.

use bootlace_model::net::Family;
use bootlace_model::report::Problem;
use serde::Serialize;

use super::matrix::{CHECKS, Planned};
use crate::probe::Results;
use crate::text::{count, explained, some_of, table};

const FORMAT: u32 = 1;
const MOST_FAILURES: usize = 3;

/// The output of `--format json`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    format: u32,
    pub passed: bool,
    pub nodes: Vec<String>,
    pub nodes_in_cluster: usize,
    /// What kept probes from being sent.
    pub problems: Vec<Problem>,
    /// What the cluster lacks, or the command was not told, each with the reason.
    pub untested: Vec<String>,
    /// Only those that apply to the cluster.
    checks: Vec<Tally>,
}

#[derive(Serialize)]
struct Tally {
    id: &'static str,
    family: String,
    passed: bool,
    probes: usize,
    failures: Vec<Failure>,
}

#[derive(Serialize)]
struct Failure {
    from: String,
    to: String,
    target: String,
    why: String,
}

impl Outcome {
    pub(super) fn new() -> Self {
        let (nodes, problems, untested, checks) = Default::default();
        Self { format: FORMAT, passed: false, nodes, nodes_in_cluster: 0, problems, untested, checks }
    }

    /// A probe passes only if its client says so.
    pub(super) fn record(&mut self, from: &str, planned: &[Planned], results: &Results) {
        for (index, Planned { check, family, toward, probe }) in planned.iter().enumerate() {
            let row = self.position(check, *family).unwrap_or_else(|| {
                let family = family.to_string();
                self.checks.push(Tally { id: check, family, passed: true, probes: 0, failures: Vec::new() });
                self.checks.len() - 1
            });
            let tally = &mut self.checks[row];
            tally.probes += 1;
            if !results.passed.contains(&index) {
                let why = results.failed.iter().find(|(_, indices)| indices.contains(&index));
                let why = why.map_or("the client gave no result".into(), |(why, _)| why.clone());
                tally.failures.push(Failure {
                    from: from.into(),
                    to: toward.clone(),
                    target: probe.target(),
                    why,
                });
                tally.passed = false;
            }
        }
    }

    pub(super) fn conclude(&mut self) {
        self.checks.sort_by_key(|it| (CHECKS.iter().position(|check| check.id == it.id), it.family.clone()));
        self.passed =
            self.problems.is_empty() && !self.checks.is_empty() && self.checks.iter().all(|it| it.passed);
    }

    fn position(&self, id: &str, family: Family) -> Option<usize> {
        self.checks.iter().position(|tally| tally.id == id && tally.family == family.to_string())
    }

    pub fn lines(&self) -> Vec<String> {
        let problems = self.problems.iter().flat_map(|problem| explained("error", problem));
        if self.checks.is_empty() {
            return problems.collect();
        }
        let cell = |id, family| match self.position(id, family).map(|row| &self.checks[row]) {
            None => "-".into(),
            Some(tally) if tally.passed => format!("ok ({})", tally.probes),
            Some(tally) => format!("FAILED ({} of {})", tally.failures.len(), tally.probes),
        };
        let rows =
            CHECKS.iter().map(|it| [it.title.into(), cell(it.id, Family::V4), cell(it.id, Family::V6)]);
        let header = ["CHECK", "IPv4", "IPv6"].map(String::from);
        let mut lines = table(&[header].into_iter().chain(rows).collect::<Vec<_>>());
        lines.push(String::new());
        lines.extend(self.untested.iter().map(|what| format!("not tested: {what}")));
        lines.extend(problems);
        for check in &CHECKS {
            let failures: Vec<_> =
                self.checks.iter().filter(|it| it.id == check.id).flat_map(|it| &it.failures).collect();
            if failures.is_empty() {
                continue;
            }
            lines.push(format!("error: {}", check.title));
            let shown = failures.iter().take(MOST_FAILURES);
            lines.extend(
                shown.map(|Failure { from, to, target, why }| format!("  {from} to {to} ({target}): {why}")),
            );
            if failures.len() > MOST_FAILURES {
                lines.push(format!("  and {} more", failures.len() - MOST_FAILURES));
            }
            lines.push(format!("  fix: {}", check.advice));
        }
        lines.push(self.summary());
        lines
    }

    fn summary(&self) -> String {
        let probes = count(self.checks.iter().map(|tally| tally.probes).sum(), "probe");
        let names = some_of(&self.nodes.iter().map(String::as_str).collect::<Vec<_>>());
        let tested = format!("{} of {} ({names})", self.nodes.len(), count(self.nodes_in_cluster, "node"));
        match self.checks.iter().map(|tally| tally.failures.len()).sum::<usize>() {
            0 if self.passed => format!("All {probes} passed on {tested}."),
            0 => format!("The test is incomplete, though {probes} passed on {tested}."),
            failed => format!("{failed} of {probes} failed on {tested}."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Probe;

    fn outcome(passed: &[usize]) -> Outcome {
        let probe =
            || Planned { check: "pod-to-api", family: Family::V4, toward: "b".into(), probe: Probe::Api };
        let mut outcome = Outcome::new();
        outcome.record("a", &[probe(), probe()], &Results { passed: passed.into(), ..Results::default() });
        outcome.conclude();
        outcome
    }

    #[test]
    fn silence_is_never_a_pass() {
        assert!(outcome(&[0, 1]).passed);
        let half = outcome(&[0]);
        assert!(!half.passed && half.lines().iter().any(|line| line.contains("FAILED (1 of 2)")));
        let mut empty = Outcome::new();
        empty.conclude();
        assert!(!empty.passed);
    }
}
