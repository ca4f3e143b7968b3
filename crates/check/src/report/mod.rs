//! The outcome of a check, in each output format.

mod address_map;
mod json;
pub(crate) mod mermaid;
mod sarif;
mod text;

use std::collections::HashSet;

use crate::finding::{Finding, Kind, Severity};
use crate::fix::{self, FixedFile};

pub struct Report {
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// The name of each cluster that was judged.
    pub clusters: Vec<String>,
    /// How many findings comments in the files silenced.
    pub ignored: usize,
}

impl Report {
    pub(crate) fn new(mut findings: Vec<Finding>, clusters: Vec<String>) -> Self {
        findings.sort_by_key(|finding| (std::cmp::Reverse(finding.severity), finding.kind));
        // Clusters that share a file share what is wrong with it.
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.identity(), finding.message.clone())));
        let all = findings.len();
        findings
            .retain(|finding| finding.kind == Kind::UnreadableInput || !crate::ignore::is_ignored(finding));
        Self { ignored: all - findings.len(), findings, clusters }
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }

    /// 0 without errors, 1 with, 2 if the input could not be read.
    pub fn exit_code(&self) -> u8 {
        let is_unreadable = self.findings.iter().any(|finding| finding.kind == Kind::UnreadableInput);
        if is_unreadable { 2 } else { u8::from(self.count(Severity::Error) > 0) }
    }

    /// The files that the unambiguous fixes change.
    pub fn fixed_files(&self) -> Vec<FixedFile> {
        fix::fixed_files(&self.findings)
    }

    pub fn to_text(&self, colour: bool) -> String {
        text::render(self, colour)
    }

    pub fn to_json(&self) -> String {
        format!("{:#}\n", json::render(self))
    }

    pub fn to_sarif(&self) -> String {
        format!("{:#}\n", sarif::render(self))
    }
}

/// Whether `--fix` would change something for this finding.
fn is_fixable(finding: &Finding) -> bool {
    finding.automatic && !fix::patches(finding).is_empty()
}
