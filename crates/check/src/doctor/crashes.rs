//! Network components that are down for a reason that no rule knows, each with its own last error.

use std::collections::BTreeMap;

use super::components::{self, crash, is_failing};
use super::logs::{Explained, Line};
use crate::finding::{Finding, Kind, Severity, count, some_of};
use crate::read::of_kind;
use crate::value::Value;

/// The pods of each network component that are not ready, those that crash first.
pub fn failing(objects: &[Value]) -> BTreeMap<&'static str, Vec<&Value>> {
    let mut failing: BTreeMap<_, Vec<&Value>> = BTreeMap::new();
    for pod in of_kind(objects, "Pod").filter(|pod| is_failing(pod)) {
        components::of_object(pod).into_iter().for_each(|name| failing.entry(name).or_default().push(pod));
    }
    failing.values_mut().for_each(|pods| pods.sort_by_key(|pod| crash(pod).is_none()));
    failing
}

/// What shows that cluster DNS has no endpoint, if something does.
pub fn dns_without_endpoint(objects: &[Value]) -> Option<&Value> {
    let is_dns = |name: &str| {
        name.starts_with("kube-dns")
            || (name.contains("coredns") && !name.contains("autoscaler") && !name.contains("helm-install"))
    };
    let all_down = |kind: &'static str, is_up: fn(&Value) -> bool| {
        let own: Vec<&Value> =
            of_kind(objects, kind).filter(|object| is_dns(object.text_at("metadata.name"))).collect();
        (!own.is_empty()).then(|| own.first().copied().filter(|_| !own.iter().any(|object| is_up(object))))
    };
    all_down("EndpointSlice", |slice| {
        slice.items_at("endpoints").iter().any(|endpoint| endpoint.text_at("conditions.ready") != "false")
    })
    .or_else(|| {
        all_down("Endpoints", |endpoints| {
            endpoints.items_at("subsets").iter().any(|subset| subset.at("addresses").is_some())
        })
    })
    .or_else(|| {
        all_down("Deployment", |deployment| {
            deployment.at("status").is_none_or(|status| status.at("readyReplicas").is_some_and(Value::is_on))
        })
    })
    .or_else(|| all_down("Pod", |pod| !is_failing(pod)))
    .flatten()
}

/// How grave a line is by its own words, if it is an error at all.
fn severity(line: &str) -> Option<Severity> {
    let lower = line.to_ascii_lowercase();
    let klog = |level: char| {
        line.split(' ').take(8).any(|word| {
            word.len() == 5 && word.strip_prefix(level).is_some_and(|date| date.parse::<u16>().is_ok())
        })
    };
    let has = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    if has(&["fatal", "panic"]) || klog('F') {
        return Some(Severity::Error);
    }
    let is_calm = has(&["level=info", "level=debug", "\"level\":\"info\"", "[info]"]) || klog('I');
    (klog('E')
        || (!is_calm
            && has(&[
                "error",
                "failed",
                "denied",
                "refused",
                "unable to",
                "cannot ",
                "timeout",
                "timed out",
            ])))
    .then_some(Severity::Warning)
}

/// The last of the gravest lines.
fn last_error<'a, 'b>(lines: impl Iterator<Item = &'b Line<'a>>) -> Option<(Severity, &'b Line<'a>)>
where
    'a: 'b,
{
    let errors = lines.filter(|line| !line.text.to_ascii_lowercase().contains("restarting failed container"));
    errors.filter_map(|line| Some((severity(line.text)?, line))).max_by_key(|(severity, _)| *severity)
}

fn quote(finding: Finding, line: &Line) -> Finding {
    finding.label(&line.origin(0), "its last error").log(&line.text[..line.text.floor_char_boundary(400)])
}

pub fn explain(objects: &[Value], lines: &[Line], explained: Explained, findings: &mut Vec<Finding>) {
    let has_error = |findings: &[Finding]| findings.iter().any(|finding| finding.severity == Severity::Error);
    let has_cause = has_error(findings);
    for (name, pods) in failing(objects) {
        let (pod, pod_name) = (pods[0], pods[0].text_at("metadata.name"));
        let Some(status) = crash(pod) else { continue };
        let names_it = |finding: &Finding| {
            finding.severity == Severity::Error
                && (finding.message.contains(name)
                    || matches!(finding.kind, Kind::ApiUnreachable | Kind::BootCycle | Kind::NoServiceProxy))
        };
        if explained.pods.contains(pod_name)
            || explained.components.contains(name)
            || findings.iter().any(names_it)
        {
            continue;
        }
        let crashing: Vec<&str> =
            pods.iter().filter(|pod| crash(pod).is_some()).map(|pod| pod.text_at("metadata.name")).collect();
        let reasons = ["state.waiting.reason", "state.terminated.reason", "lastState.terminated.reason"]
            .iter()
            .filter_map(|path| status.at(path)?.text());
        let reasons: Vec<&str> = reasons.filter(|reason| *reason != "Error").collect();
        let how = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", ")) };
        let finding =
            Finding::error(Kind::Unhealthy, format!("{name} keeps failing{how}: {}", some_of(&crashing)));
        let own =
            || lines.iter().filter(|line| line.pod == Some(pod_name) && !line.text.starts_with("back-off"));
        let line = last_error(own())
            .map(|(_, line)| line)
            .or_else(|| own().next_back())
            .or_else(|| Some(last_error(lines.iter().filter(|line| line.pod.is_none()))?.1));
        let finding = line
            .map_or(finding.clone(), |line| quote(finding, line))
            .label(&pod.origin_at("metadata.name"), "this pod");
        let namespace =
            Some(pod.text_at("metadata.namespace")).filter(|name| !name.is_empty()).unwrap_or("NAMESPACE");
        let container =
            status.at("name").and_then(Value::text).map_or(String::new(), |name| format!(" -c {name}"));
        findings.push(finding.help(format!("no rule knows this failure; `kubectl -n {namespace} logs {pod_name}{container} --previous` shows what led to it")));
    }
    if !has_cause {
        findings.extend(explained.effects);
    }
    let Some(evidence) = dns_without_endpoint(objects) else { return };
    let symptom = "cluster DNS has no endpoint";
    match findings.iter_mut().find(|finding| finding.severity == Severity::Error) {
Some(cause) => cause.notes.push(format!("also, {symptom}")),
None => findings.push(Finding::error(Kind::DnsFailure, symptom).label(&evidence.origin_at("metadata.name"), "").help("see why CoreDNS's pods are not Ready: `kubectl -n kube-system describe pods -l k8s-app=kube-dns`")), }
}

/// For a log of which no line is known.
pub fn unknown_log(lines: &[Line]) -> Finding {
    let help = "give the cluster's objects along with it; `bootlace doctor --help` says how";
    match last_error(lines.iter()) {
        Some((severity, line)) => {
            quote(Finding::new(Kind::Unhealthy, severity, "the log has an error that no rule knows"), line)
                .help(help)
        }
        None => Finding::new(
            Kind::Unhealthy,
            Severity::Note,
            format!("read {} of log, and knew none as a failure", count(lines.len(), "line")),
        )
        .help(help),
    }
}
