//! What Bootlace's own agents report, on their pods and in their logs.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::components::crash;
use super::logs::Line;
use crate::finding::{Finding, Kind, Severity, some_of};
use crate::read::of_kind;
use crate::value::{Origin, Value};

const REPORT_ANNOTATION: &str = "bootlace.io/report";

/// One finding for each reason, however many nodes have it.
pub fn explain(objects: &[Value], lines: &[Line]) -> Vec<Finding> {
    let mut by_reason: BTreeMap<String, (Finding, Vec<&str>)> = BTreeMap::new();
    let mut has_reports = false;
    // The report of an agent that has crashed is from before that.
    for pod in of_kind(objects, "Pod").filter(|pod| crash(pod).is_none()) {
        let written =
            pod.at("metadata.annotations").and_then(|annotations| annotations.get(REPORT_ANNOTATION)?.text());
        let Some(report) = written.and_then(|text| serde_json::from_str::<Json>(text).ok()) else { continue };
        has_reports = true;
        let items = |key: &str| report[key].as_array().into_iter().flatten();
        let nested = ["stages", "peers"].into_iter().flat_map(items).filter_map(|item| item.get("problem"));
        let errors = nested.chain(items("problems")).map(|problem| (Severity::Error, problem));
        for (severity, problem) in errors.chain(items("warnings").map(|problem| (Severity::Warning, problem)))
        {
            let [Some(reason), Some(message), Some(fix)] =
                ["reason", "message", "fix"].map(|key| problem[key].as_str())
            else {
                continue;
            };
            let finding =
                || finding(severity, &format!("{reason}: {message}"), fix, &pod.origin_at("metadata.name"));
            by_reason
                .entry(reason.to_owned())
                .or_insert_with(|| (finding(), Vec::new()))
                .1
                .push(pod.text_at("spec.nodeName"));
        }
    }
    if !has_reports {
        return lines.iter().rev().find_map(logged).into_iter().collect();
    }
    let on_nodes = |(finding, mut nodes): (Finding, Vec<&str>)| {
        nodes.dedup();
        finding
            .note(format!("reported on {}; `bootlace status` tells which node is at fault", some_of(&nodes)))
    };
    by_reason.into_values().map(on_nodes).collect()
}

fn finding(severity: Severity, message: &str, fix: &str, origin: &Origin) -> Finding {
    Finding::new(Kind::AgentProblem, severity, format!("Bootlace reports {message}"))
        .label(origin, "")
        .help(fix)
}

/// An agent logs a problem as `MESSAGE. Fix: FIX.`
fn logged(line: &Line) -> Option<Finding> {
    let (message, fix) = line.text.split_once(". Fix: ")?;
    let message = ["waiting: ", "WARN ", "INFO "]
        .iter()
        .find_map(|mark| message.split_once(mark))
        .map_or(message, |(_, rest)| rest);
    Some(finding(
        Severity::Error,
        &format!("that {}", message.trim()),
        fix.trim_end_matches('.'),
        &line.origin(0),
    ))
}
