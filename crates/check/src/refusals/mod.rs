//! What each component refuses, and what it logs when it fails. `README.md` gives the format of the tables.

pub mod condition;
mod pattern;
mod subject;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::finding::{Finding, Kind, Severity};
use crate::source::Source;
use crate::syntax::yaml;
use condition::Clause;
use pattern::{Index, Patterns};
pub use subject::Subject;

const FILES: [&str; 10] = [
    include_str!("cilium.yaml"),
    include_str!("cilium-chart.yaml"),
    include_str!("rancher.yaml"),
    include_str!("kubernetes.yaml"),
    include_str!("installers.yaml"),
    include_str!("kube-vip.yaml"),
    include_str!("metallb.yaml"),
    include_str!("flannel.yaml"),
    include_str!("calico.yaml"),
    include_str!("runtime.yaml"),
];

pub static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let parse = |text| yaml::parse(&Source::virtual_file("", text)).expect("the tables are YAML");
    let documents = FILES.into_iter().flat_map(parse).filter_map(|document| document.to_json());
    documents.map(|table| serde_json::from_value(table).expect("the tables keep to their format")).collect()
});

static LOG_LINES: LazyLock<Index<Entry>> =
    LazyLock::new(|| Index::new(entries().map(|entry| (&entry.refusal.log, entry))));

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub component: String,
    pub subject: Option<Subject>,
    repository: String,
    #[serde(default)]
    pub defaults: BTreeMap<String, Json>,
    refusals: Vec<Refusal>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refusal {
    says: String,
    pub fix: String,
    source: String,
    #[serde(default)]
    pub when: Vec<Clause>,
    #[serde(default)]
    pub versions: String,
    #[serde(default)]
    pub log: Patterns,
    #[serde(default)]
    pub set: BTreeMap<String, Json>,
    kind: Option<Kind>,
    severity: Option<Severity>,
    #[serde(default)]
    pub effect: bool,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub table: &'static Table,
    pub refusal: &'static Refusal,
}

pub fn entries() -> impl Iterator<Item = Entry> {
    TABLES.iter().flat_map(|table| table.refusals.iter().map(move |refusal| Entry { table, refusal }))
}

/// The refusal that explains a log line, and where in the line it starts. Causes beat effects.
pub fn explain(line: &str) -> Option<(Entry, usize)> {
    let hits = LOG_LINES.search(line).into_iter();
    hits.max_by_key(|hit| (!hit.item.refusal.effect, hit.length)).map(|hit| (hit.item, hit.start))
}

impl Entry {
    pub fn finding(self) -> Finding {
        let Refusal { says, fix, kind, severity, .. } = self.refusal;
        Finding::new(kind.unwrap_or(Kind::InvalidValue), severity.unwrap_or(Severity::Error), says).help(fix)
    }

    pub fn source(self) -> String {
        match &self.refusal.source {
            url if url.starts_with("https://") => format!("source: {url}"),
            path => format!("source: {path} in {}", self.table.repository),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::version::Versions;

    #[test]
    fn every_refusal_can_be_met() {
        for Entry { table, refusal } in entries() {
            let Refusal { says, when, versions, log, .. } = refusal;
            assert!(
                !when.is_empty() || log.example().is_some(),
                "{says}: neither a condition nor a log line"
            );
            assert!(when.is_empty() || table.subject.is_some(), "{says}: no subject");
            assert_eq!(versions.is_empty(), Versions::parse(versions) == Versions::ANY, "{says}");
        }
    }

    #[test]
    fn no_log_line_is_taken_for_another() {
        for Entry { refusal, .. } in entries() {
            let Some(line) = refusal.log.example() else { continue };
            let (found, _) = explain(&format!("2026-01-01T00:00:00Z level=fatal msg=\"{line}\"")).unwrap();
            assert_eq!(found.refusal.log.example(), Some(line));
        }
    }
}
