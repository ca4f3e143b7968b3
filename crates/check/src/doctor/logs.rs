//! Lines in logs that confirm a finding, or that are one where the objects are missing.

use std::collections::{HashMap, HashSet};

use super::Snapshot;
use super::components::{self, container_statuses, is_failing};
use crate::finding::{Finding, Kind, Severity};
use crate::net::Endpoint;
use crate::plan::Plan;
use crate::read::of_kind;
use crate::refusals;
use crate::source::Span;
use crate::value::{Origin, Value};

/// A line of a log, or of a message in an object.
pub struct Line<'a> {
    pub text: &'a str,
    pub span: &'a Span,
    /// Whose it is, if that is known.
    pub pod: Option<&'a str>,
}

impl Line<'_> {
    /// The line from an offset into its text, where it is written as it reads.
    pub fn origin(&self, from: usize) -> Origin {
        let is_as_written = std::ptr::eq(self.span.text(), self.text);
        Origin::Written(if is_as_written {
            self.span.part(from..self.text.len().min(from + 100))
        } else {
            self.span.clone()
        })
    }
}

/// Everything that the cluster's components say, the logs last.
pub fn lines(snapshot: &Snapshot) -> Vec<Line<'_>> {
    let objects = &snapshot.objects;
    let failing: HashMap<&str, &Value> = of_kind(objects, "Pod")
        .filter(|pod| is_failing(pod))
        .map(|pod| (pod.text_at("metadata.name"), pod))
        .collect();
    let served: HashSet<&str> = of_kind(objects, "Service")
        .filter(|service| service.at("status.loadBalancer.ingress").is_some())
        .map(|service| service.text_at("metadata.name"))
        .collect();
    let mut messages: Vec<(&Value, Option<&str>)> = Vec::new();
    for object in objects {
        let name = object.text_at("metadata.name");
        match object.text_at("kind") {
            // An Event outlasts its cause.
            "Event" => {
                let about = object.at("involvedObject").or(object.at("regarding")).unwrap_or(object);
                let (kind, name) = (about.text_at("kind"), about.text_at("name"));
                let is_current = match kind {
                    "Pod" => failing.contains_key(name) || !snapshot.is_listed("Pod"),
                    "Service" => !served.contains(name),
                    _ => true,
                };
                messages.extend(
                    object
                        .at("message")
                        .or(object.at("note"))
                        .filter(|_| is_current)
                        .map(|message| (message, (kind == "Pod").then_some(name))),
                );
            }
            "Pod" if failing.contains_key(name) => {
                let states =
                    ["lastState.terminated.message", "state.terminated.message", "state.waiting.message"];
                let unready = container_statuses(object).filter(|status| status.text_at("ready") != "true");
                messages.extend(
                    unready
                        .flat_map(|status| states.iter().filter_map(|path| status.at(path)))
                        .map(|message| (message, Some(name))),
                );
            }
            "HelmRelease" | "Installation" | "TigeraStatus" => {
                let is_bad = |condition: &&Value| {
                    matches!(
                        (condition.text_at("type"), condition.text_at("status")),
                        ("Ready" | "Released", "False") | ("Degraded", "True")
                    )
                };
                messages.extend(
                    object
                        .items_at("status.conditions")
                        .iter()
                        .filter(is_bad)
                        .filter_map(|condition| Some((condition.at("message")?, None))),
                );
            }
            _ => {}
        }
    }
    let of_objects = messages
        .into_iter()
        .filter_map(|(message, pod)| Some((message.text()?, message.origin.span()?, pod)));
    let of_objects =
        of_objects.flat_map(|(text, span, pod)| text.lines().map(move |text| Line { text, span, pod }));
    let of_logs = snapshot.logs.iter().map(|span| Line {
        text: span.text(),
        span,
        pod: span.source.name.strip_prefix("log/").and_then(|path| path.split('/').nth(1)),
    });
    of_objects.chain(of_logs).collect()
}

/// The address in `dial tcp 10.43.0.1:443: i/o timeout`, or the name in `lookup kubernetes.default.svc`.
pub fn failed_dial(line: &str) -> Option<Endpoint> {
    let rest = line.split_once("dial tcp")?.1.trim_start_matches([':', ' ']);
    Endpoint::parse(rest.trim_start_matches("lookup ").split(' ').next()?.trim_end_matches([':', '"']))
}

/// The part of a long line that matters.
pub fn excerpt(line: &Span, from: &str) -> Origin {
    let start = line.text().find(from).unwrap_or(usize::from(line.text().starts_with('"')));
    let length = line.text()[start..]
        .find(['"', '\\'])
        .filter(|&length| length >= from.len())
        .unwrap_or(line.text().len() - start);
    Origin::Written(line.part(start..start + length.min(100)))
}

/// The pods and components whose failure a known line explains.
#[derive(Default)]
pub struct Explained<'a> {
    pub pods: HashSet<&'a str>,
    pub components: HashSet<&'a str>,
    /// What lines with many possible causes show, for when nothing better is found.
    pub effects: Vec<Finding>,
}

/// Adds what known lines show, or marks the findings that foresaw them. `is_over` says that the cluster is well now.
pub fn confirm<'a>(
    lines: &[Line<'a>],
    plan: &Plan,
    is_over: bool,
    findings: &mut Vec<Finding>,
) -> Explained<'a> {
    let (mut explained, mut seen, mut effects, foreseen) =
        (Explained::default(), HashSet::new(), Vec::new(), findings.len());
    for line in lines.iter().rev() {
        let known = refusals::explain(line.text);
        let dialled =
            dial(plan, line).filter(|_| !is_over && known.is_none_or(|(entry, _)| entry.refusal.effect));
        let (sighting, origin, entry) = match (dialled, known) {
            (Some(finding), _) => (finding, excerpt(line.span, "dial tcp"), None),
            (None, Some((entry, start))) => {
                (entry.finding().note(entry.source()), line.origin(start), Some(entry))
            }
            (None, None) => continue,
        };
        let is_effect = entry.is_some_and(|entry| entry.refusal.effect);
        if !is_effect {
            explained.pods.extend(line.pod);
            explained.components.extend(entry.map(|entry| &*entry.table.component));
        }
        if !seen.insert((sighting.kind, entry.map(|_| sighting.message.clone()))) {
            continue;
        }
        // A dial that fails because a VIP is down belongs to that VIP's loop.
        let foresees = |finding: &&mut Finding| match entry {
            Some(entry) => finding.log.as_ref().is_some_and(|log| entry.refusal.log.matches(log)),
            None => {
                finding.kind == sighting.kind || (sighting.topic.is_some() && finding.kind == Kind::BootCycle)
            }
        };
        match findings[..foreseen].iter_mut().find(foresees) {
            _ if is_effect => effects.extend((!is_over).then(|| sighting.label(&origin, ""))),
            _ if is_over => findings.push(
                sighting
                    .label(&origin, "")
                    .at_most(Severity::Warning)
                    .note("the network's pods are all ready, so this may be over"),
            ),
            Some(finding) => {
                *finding = Finding {
                    severity: Severity::Error,
                    log: None,
                    ..finding.clone().label(&origin, "it is happening")
                }
            }
            None => findings.push(sighting.label(&origin, "")),
        }
    }
    explained.effects = effects;
    explained
}

fn dial(plan: &Plan, line: &Line) -> Option<Finding> {
    let (text, endpoint) = (line.text, failed_dial(line.text)?);
    let is_first_address =
        endpoint.address().is_some() && (endpoint.host.ends_with(".1") || endpoint.host.ends_with("::1"));
    let is_cluster_ip = endpoint.port == Some(443)
        && plan
            .cluster_ip()
            .map_or(is_first_address && !endpoint.is_loopback(), |ip| endpoint.address() == Some(ip));
    let is_cni = ["Unable to contact k8s api-server", "Build config failed", "subsys=k8s", "k8s-client"]
        .iter()
        .any(|sign| text.contains(sign));
    if text.contains("plndr-") {
        let finding = Finding::error(
            Kind::BootCycle,
            format!("kube-vip cannot take its lease through {endpoint}, so the VIP stays down"),
        );
        let help =
            "give kube-vip the node's own API server, or let the CNI dial an address that needs no VIP";
        return (is_cluster_ip || plan.vips.iter().any(|vip| vip.holds(&endpoint)))
            .then(|| finding.help(help));
    }
    let is_from_cni = components::named(line.pod.unwrap_or(&line.span.source.name))
        .is_some_and(|name| !matches!(name, "CoreDNS" | "MetalLB"));
    if !is_cni && (!is_from_cni || !is_cluster_ip) {
        return None;
    }
    let safe = plan.safe_api_address().map_or(
        "127.0.0.1:6443 on RKE2, 127.0.0.1:6444 on k3s, 127.0.0.1:7445 on Talos, else the control-plane endpoint".into(),
        |safe| safe.to_string(),
    );
    let finding = match () {
        () if is_cluster_ip && plan.kube_proxy.is_true() => Finding::error(
            Kind::ApiUnreachable,
            format!("the CNI cannot reach the ClusterIP {endpoint}, although kube-proxy is installed"),
        )
        .note("see whether kube-proxy runs on that node, and reaches the API itself"),
        () if is_cluster_ip => Finding::error(
            Kind::ApiUnreachable,
            format!("the CNI dials the API at the ClusterIP {endpoint}, which nothing serves"),
        ),
        () => Finding::error(Kind::ApiUnreachable, format!("the CNI cannot reach the API at {endpoint}"))
            .topic("another address"),
    };
    Some(finding.help(format!(
        "set `k8sServiceHost` and `k8sServicePort` to an address that needs nothing else: {safe}"
    )))
}
