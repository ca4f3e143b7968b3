//! Whatever the tables of refusals say of the cluster's components.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde_json::Value as Json;

use crate::finding::{Finding, Severity, quoted};
use crate::plan::{App, Component, Plan, Role};
use crate::refusals::condition::{ClusterFact, Path};
use crate::refusals::{self, Entry, Subject, TABLES};
use crate::setting::{Lookup, Setting};
use crate::value::{Origin, Value};
use crate::version::Versions;
use crate::world::World;

struct Judge<'a> {
    plan: &'a Plan,
    /// The first component of each subject, which is what other tables see of it.
    first: BTreeMap<Subject, &'a Component>,
}

pub fn check(world: &World, plan: &Plan) {
    let judge = Judge {
        plan,
        first: plan.components.iter().rev().map(|component| (component.subject, component)).collect(),
    };
    for entry in refusals::entries().filter(|entry| !entry.refusal.when.is_empty()) {
        let components =
            plan.components.iter().filter(|component| Some(component.subject) == entry.table.subject);
        components
            .filter_map(|component| judge.refusal(entry, component))
            .for_each(|finding| world.report(finding));
    }
}

fn text_of(json: &Json) -> String {
    json.as_str().map_or_else(|| json.to_string(), str::to_owned)
}

fn lookup(component: &Component, path: &str) -> Setting<Value> {
    let setting = component.values.lookup(path);
    let table = TABLES.iter().find(|table| table.subject == Some(component.subject));
    match table.and_then(|table| Some((&table.component, table.defaults.get(path)?))) {
        Some((name, default)) => {
            setting.or(Value::string(&text_of(default), &Origin::default_of(name)), name)
        }
        None => setting,
    }
}

impl Judge<'_> {
    fn refusal(&self, entry: Entry, component: &Component) -> Option<Finding> {
        let (refusal, has) = (entry.refusal, component.versions);
        let refusing = Versions::parse(&refusal.versions);
        if has.end <= refusing.first || refusing.end <= has.first {
            return None;
        }
        let read = |path: &Path| self.read(component, path);
        let evidence: Vec<_> =
            refusal.when.iter().map(|clause| clause.evidence(&read)).collect::<Option<_>>()?;
        let evidence: Vec<_> = evidence.into_iter().flatten().collect();

        let mut finding = entry.finding();
        // A finding is about its subject's own file, even where only defaults lead to it.
        if !evidence.iter().any(|(path, setting)| matches!(path, Path::Own(_)) && setting.is_written())
            && !matches!(component.subject, Subject::Ranges)
        {
            finding = finding.label(&component.origin, "");
        }
        finding = evidence.iter().fold(finding, |finding, (path, setting)| cite(finding, path, setting));
        finding.notes.dedup();
        if has.first < refusing.first || refusing.end < has.end {
            let doubt =
                format!("that holds for versions {refusing}, and the files do not tell which is in use");
            finding = finding.at_most(Severity::Warning).note(doubt);
        }
        let edits: Vec<_> = refusal
            .set
            .iter()
            .map(|(path, value)| component.values.lookup(path).set(text_of(value)))
            .collect();
        Some(Finding {
            log: refusal.log.example(),
            ..finding.note(entry.source()).suggest(&refusal.fix, edits)
        })
    }

    fn read(&self, own: &Component, path: &Path) -> Setting<Value> {
        match path {
            Path::Own(path) => lookup(own, path),
            Path::Other(subject, path) => match self.first.get(subject) {
                Some(other) if path.is_empty() => {
                    Setting::known("", Value::string("true", &other.origin), &other.origin)
                }
                Some(other) => lookup(other, path),
                None => Setting::unknown(path),
            },
            Path::Cluster(fact) => self.fact(*fact),
        }
    }

    fn fact(&self, fact: ClusterFact) -> Setting<Value> {
        let plan = self.plan;
        let flag = |setting: &Setting<bool>, wanted: bool| {
            setting.map(|on| Value::string(&(*on == wanted).to_string(), &setting.origin))
        };
        let ranges = |setting: &Setting<Vec<IpNet>>| {
            setting.map(|all| {
                Value::list(
                    all.iter().map(|range| Value::string(&range.to_string(), &setting.origin)),
                    &setting.origin,
                )
            })
        };
        let cilium = plan.cnis.iter().find(|cni| cni.app == App::Cilium).and_then(|cni| cni.routing.as_ref());
        let native = cilium.map_or(Setting::unknown("routingMode"), |routing| routing.native.clone());
        match fact {
            ClusterFact::Platform => Setting::known(
                "the platform",
                Value::string(plan.platform.name(), &plan.origin),
                &plan.origin,
            ),
            ClusterFact::Pods => ranges(&plan.pods),
            ClusterFact::Services => ranges(&plan.services),
            ClusterFact::KubeProxy => flag(&plan.kube_proxy, true),
            ClusterFact::Native => flag(&native, true),
            ClusterFact::Tunnel => flag(&native, false),
            ClusterFact::Servicelb => flag(&plan.servicelb, true),
            ClusterFact::Workers => {
                let has_workers = plan.nodes.iter().any(|node| node.role == Role::Agent);
                flag(&Setting::known("workers", has_workers, &Origin::Assumed), true)
            }
        }
    }
}

/// Points at one of the settings that make a condition hold, or says what stands in for it.
fn cite(finding: Finding, path: &Path, setting: &Setting<Value>) -> Finding {
    let (name, text) = (&setting.name, setting.get().and_then(Value::text));
    match (path, &setting.origin) {
        (Path::Cluster(fact), _) => match fact {
            ClusterFact::Platform => finding.label(&setting.origin, text.unwrap_or("")),
            ClusterFact::Pods => finding.at(setting, "the cluster's pod range"),
            ClusterFact::Services => finding.at(setting, "the cluster's Service range"),
            ClusterFact::KubeProxy => finding.at(setting, "kube-proxy runs"),
            ClusterFact::Native => finding.at(setting, "pod traffic leaves without a tunnel"),
            ClusterFact::Tunnel => finding.at(setting, "pod traffic is tunnelled"),
            ClusterFact::Servicelb => finding.at(setting, "ServiceLB stays on"),
            ClusterFact::Workers => finding.note("the files show no worker"),
        },
        (Path::Other(_, path), origin) if path.is_empty() => finding.label(origin, "installed here"),
        (_, Origin::Default(product)) if !setting.is_unset() => {
            finding.note(format!("`{name}` has {}, the default of {product}", quoted(text.unwrap_or(""))))
        }
        _ => finding.at(setting, ""),
    }
}
