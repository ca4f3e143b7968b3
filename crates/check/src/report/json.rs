//! `--format json`.

use serde_json::{Value, json};

use super::{Report, is_fixable};
use crate::finding::Finding;
use crate::redact::clean;

pub fn render(report: &Report) -> Value {
    json!({
        "version": 1,
        "clusters": report.clusters.iter().map(|name| clean(name)).collect::<Vec<_>>(),
        "findings": report.findings.iter().map(finding).collect::<Vec<_>>(),
        "ignored": report.ignored,
    })
}

fn finding(finding: &Finding) -> Value {
    let span = finding.span();
    let labels = finding.labels.iter().map(|label| {
        json!({ "file": label.span.source.name, "line": label.span.line(), "column": label.span.column(), "message": clean(&label.text) })
    });
    let links = finding
        .cycle
        .iter()
        .map(|link| json!({ "step": clean(&link.waiter), "waits_because": clean(&link.because) }));
    let ranges = finding
        .regions
        .iter()
        .map(|r| json!({ "name": clean(&r.name), "cidr": r.range.to_string(), "overlaps": r.clashes }));
    let layout = finding
        .layout
        .iter()
        .map(|(name, value)| json!({ "setting": clean(name), "value": value.trim_matches(['[', ']']) }));
    json!({
        "kind": finding.kind.id(),
        "severity": finding.severity.name(),
        "message": clean(&finding.message),
        "file": span.map(|span| &span.source.name),
        "line": span.map(|span| span.line()),
        "column": span.map(|span| span.column()),
        "cluster": clean(&finding.cluster),
        "labels": labels.collect::<Vec<_>>(),
        "loop": links.collect::<Vec<_>>(),
        "ranges": ranges.collect::<Vec<_>>(),
        "proposed_layout": layout.collect::<Vec<_>>(),
        "log": finding.log.as_deref().map(clean),
        "notes": finding.notes.iter().map(|note| clean(note)).collect::<Vec<_>>(),
        "help": finding.help.as_deref().map(clean),
        "fixable": is_fixable(finding),
    })
}
