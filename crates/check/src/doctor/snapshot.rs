//! What is known of a cluster: objects and logs, whether fetched just now or saved by `kubectl`.

use std::io::Read;

use std::rc::Rc;

use serde_json::Value as Json;

use super::components::{self, container_statuses};
use super::parts::{Part, parts};
use super::{describe, listing};
use crate::plan::App;
use crate::refusals;
use crate::source::{Source, Span, SyntaxError};
use crate::syntax::{emit, yaml};
use crate::value::Value;
use crate::{Error, files, limits};

/// An address that did not answer.
pub struct Outage {
    pub server: String,
    /// The kubeconfig that gave it.
    pub source: String,
    pub failure: String,
}

/// A container whose log may tell why it fails.
pub struct LogSource {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// Whether it is waiting to restart, so that the log is its last run's.
    pub previous: bool,
}

#[derive(Default)]
pub struct Snapshot {
    pub(super) objects: Vec<Value>,
    /// The kinds of which it holds a whole list, so that what is absent does not exist.
    pub(super) listed: Vec<String>,
    pub(super) logs: Vec<Span>,
    pub(super) outages: Vec<Outage>,
    pub(super) gaps: Vec<String>,
    pub(super) unreadable: Vec<SyntaxError>,
}

impl Snapshot {
    /// Adds saved output: `kubectl get -o yaml` or `-o json`, `kubectl describe node` and logs, in any mixture.
    pub fn add_saved(&mut self, name: &str, input: impl Read) -> Result<(), Error> {
        let source = Source::new(name, name, &files::read_at_most(input, name, limits::SNAPSHOT_BYTES)?);
        for (part, range) in parts(&source.text) {
            let span = source.span(range);
            match part {
                Part::Yaml | Part::Json => {
                    match yaml::parse_text(span.text(), &|range| (span.part(range), true)) {
                        Ok(documents) => documents.iter().for_each(|document| self.add_document(document)),
                        Err(error) => self.unreadable.push(error),
                    }
                }
                Part::Description => {
                    self.objects
                        .extend(describe::node(&span).into_iter().chain(listing::described_pod(&span)));
                    self.logs.extend(span.lines());
                }
                Part::Log => {
                    self.objects.extend(span.lines().filter_map(|line| listing::row(&line)));
                    self.logs.extend(span.lines());
                }
            }
        }
        Ok(())
    }

    fn add_document(&mut self, document: &Value) {
        let Some(items) = document.at("items").filter(|_| document.text_at("kind").ends_with("List")) else {
            return self.objects.extend(
                Some(document.clone()).filter(|object| !matches!(object.text_at("kind"), "" | "Secret")),
            );
        };
        for item in items.items() {
            self.mark_listed(item.text_at("kind"));
            self.add_document(item);
        }
    }

    /// Says that every object of this kind has been added.
    pub fn mark_listed(&mut self, kind: &str) {
        if !self.is_listed(kind) {
            self.listed.push(kind.to_owned());
        }
    }

    pub fn is_listed(&self, kind: &str) -> bool {
        self.listed.iter().any(|listed| listed == kind)
    }

    /// Adds an object from the API server, without the parts that no rule reads.
    pub fn add_object(&mut self, kind: &str, mut object: Json) {
        let text = |pointer: &str| object.pointer(pointer).and_then(Json::as_str).unwrap_or("").to_owned();
        let (namespace, name) = (text("/metadata/namespace"), text("/metadata/name"));
        let is_ready = |condition: &Json| condition["type"] == "Ready" && condition["status"] == "True";
        let is_well = object["status"]["conditions"]
            .as_array()
            .is_some_and(|conditions| conditions.iter().any(is_ready));
        let is_dull = match kind {
            "Pod" => {
                namespace != "kube-system"
                    && components::of(&namespace, &name).is_none()
                    && (is_well || text("/status/phase") == "Succeeded")
            }
            "Service" => {
                text("/spec/type") != "LoadBalancer" && (&*namespace, &*name) != ("default", "kubernetes")
            }
            "Event" => {
                text("/reason") != "FailedToCreateRoute" && refusals::explain(&text("/message")).is_none()
            }
            "Ingress" => text("/spec/ingressClassName") != "cilium",
            _ => false,
        };
        if is_dull || !object.is_object() {
            return;
        }
        let bulk = [
            ("/metadata", "managedFields"),
            ("/metadata/annotations", "kubectl.kubernetes.io/last-applied-configuration"),
            ("/status", "images"),
            ("/spec", "chartContent"),
        ];
        for (parent, key) in bulk {
            object.pointer_mut(parent).and_then(Json::as_object_mut).map(|map| map.remove(key));
        }
        object["kind"] = kind.into();
        let label: Vec<String> = [kind.to_ascii_lowercase(), namespace, name]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect();
        match yaml::parse(&Source::virtual_file(&label.join("/"), &emit::to_yaml(&object))) {
            Ok(documents) => self.objects.extend(documents),
            Err(error) => self.add_gap(&label.join("/"), &error.cause),
        }
    }

    pub fn add_log(&mut self, source: &LogSource, text: &str) {
        let log: Rc<Source> = Source::virtual_file(
            &format!("log/{}/{}/{}", source.namespace, source.pod, source.container),
            text,
        );
        self.logs.extend(log.whole().lines());
    }

    pub fn add_outage(&mut self, outage: Outage) {
        self.outages.push(outage);
    }

    /// Records that something could not be read.
    pub fn add_gap(&mut self, what: &str, why: &str) {
        self.gaps.push(format!("could not read {what}: {why}"));
    }

    /// The namespace of Cilium's DaemonSet, where its ConfigMap is too.
    pub fn cilium_namespace(&self) -> Option<&str> {
        let is_cilium = |object: &&Value| crate::read::workload::app(object) == Some(App::Cilium);
        crate::read::of_kind(&self.objects, "DaemonSet")
            .find(is_cilium)
            .map(|set| set.text_at("metadata.namespace"))
    }

    /// The logs worth fetching: of a few pods that have run and are not ready, the network's own first.
    pub fn wanted_logs(&self) -> Vec<LogSource> {
        const MOST: usize = 12;
        let mut wanted: Vec<LogSource> =
            crate::read::of_kind(&self.objects, "Pod").filter_map(failing_container).collect();
        let workload = |source: &LogSource| {
            source.pod.rsplit_once('-').map_or(source.pod.clone(), |(workload, _)| workload.to_owned())
        };
        wanted.sort_by_key(|source| {
            (components::of(&source.namespace, &source.pod).is_none(), workload(source))
        });
        wanted.dedup_by_key(|source| workload(source));
        wanted.truncate(MOST);
        wanted
    }
}

fn failing_container(pod: &Value) -> Option<LogSource> {
    let name = pod.text_at("metadata.name");
    // kube-vip has no probe, and so counts as ready while it fails.
    let fails = |status: &&Value| {
        (status.text_at("ready") != "true" || name.contains("kube-vip"))
            && status.text_at("state.terminated.exitCode") != "0"
    };
    let status = container_statuses(pod).find(fails)?;
    let previous = status.at("state.waiting").is_some();
    (!previous || status.at("lastState.terminated").is_some()).then(|| LogSource {
        namespace: pod.text_at("metadata.namespace").to_owned(),
        pod: name.to_owned(),
        container: status.text_at("name").to_owned(),
        previous,
    })
}
