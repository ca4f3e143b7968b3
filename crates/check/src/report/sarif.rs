//! `--format sarif`: SARIF 2.1.0, which code scanning services read.

use serde_json::{Value, json};

use super::Report;
use crate::finding::{Finding, Kind, Label};
use crate::redact::clean;

pub fn render(report: &Report) -> Value {
    let rule = |kind: &Kind| json!({ "id": kind.id(), "shortDescription": { "text": kind.summary() }, "help": { "text": kind.explanation() } });
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": {
                "name": "bootlace",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": Kind::ALL.iter().map(rule).collect::<Vec<_>>(),
            } },
            "columnKind": "unicodeCodePoints",
            "results": report.findings.iter().map(result).collect::<Vec<_>>(),
        }],
    })
}

fn result(finding: &Finding) -> Value {
    let links = finding.cycle.iter().map(|link| format!("{}: {}", link.waiter, link.because));
    let layout = finding.layout.iter().map(|(name, value)| format!("{name}: {value}"));
    let lines = [finding.message.clone()]
        .into_iter()
        .chain(links)
        .chain(finding.notes.clone())
        .chain(finding.help.clone())
        .chain(layout);
    let mut locations = finding.labels.iter().enumerate().map(location);
    json!({
        "ruleId": finding.kind.id(),
        "level": finding.severity.name(),
        "message": { "text": lines.map(|line| clean(&line)).collect::<Vec<_>>().join("\n") },
        "locations": Vec::from_iter(locations.next()),
        "relatedLocations": locations.collect::<Vec<_>>(),
    })
}

fn location((id, Label { span, text }): (usize, &Label)) -> Value {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/._-~".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    json!({
        "id": id,
        "message": { "text": if text.is_empty() { "here".into() } else { clean(text) } },
        "physicalLocation": {
            "artifactLocation": { "uri": span.source.name.bytes().map(escape).collect::<String>() },
            "region": { "startLine": span.line(), "startColumn": span.column(), "endColumn": span.column() + span.text().chars().count() },
        },
    })
}
