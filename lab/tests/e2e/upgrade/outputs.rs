//! What scripts and dashboards read: JSON, exit codes and metrics. The old release's real output is the reference.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use bootlace_lab::artifacts::Product;
use bootlace_lab::product::HEALTH_PORT;
use bootlace_lab::{Lab, Run, Service, released, wait_for};
use serde_json::{Deserializer, Value, json};

use super::manual;
use crate::shared::flows::tools::{HUBBLE_METRICS_PORT, scrape};
use crate::support::{await_failing_status, load_balancer};

/// Each is run with `--format=json`. Together they must cover every command to which the manual gives that flag.
const WHILE_HEALTHY: &[&str] = &[
    "status --wait",
    "status --local",
    "services",
    "connectivity --sample=2",
    "policy verdict --from=default/client --to=default/vault --port=8080",
    "policy verdict --from=default/stranger --to=default/vault --port=8080",
    "observe --last=50 --verdict=dropped --to-pod=default/vault",
    "observe --last=50 --verdict=forwarded --to-service=default/cluster",
    "doctor",
    "check crates/check/tests/cases/k3s-flannel-none-no-cni/broken",
    "check crates/check/tests/cases/kubeadm-kpr-no-api-host/broken",
    "check crates/check/tests/cases/hetzner-pod-range-over-node-subnets/broken",
];
const WITH_A_PROBLEM: &[&str] = &["status", "status --local"];

/// One fact a line: an exit code, a JSON field with its type, or a metric with its labels.
type Facts = BTreeSet<String>;

pub struct Outputs {
    healthy: Facts,
    with_a_problem: Facts,
}

impl Outputs {
    pub fn record(lab: &Lab, old: &Product) -> Result<Self> {
        for command in manual::commands_with_json()? {
            let is_run = WHILE_HEALTHY.iter().any(|line| line.starts_with(&command));
            ensure!(is_run, "`{command}` prints JSON, and is not compared");
        }
        let healthy = facts(lab, old, WHILE_HEALTHY)?;
        let with_a_problem = with_a_problem(lab, || facts(lab, old, WITH_A_PROBLEM))?;
        for metric in manual::metrics()? {
            let is_seen = with_a_problem.iter().any(|fact| fact.starts_with(&format!("metric {metric}")));
            ensure!(is_seen, "the old agent has no sample of {metric}, so it is not compared");
        }
        println!("recorded {} facts of the old release", healthy.union(&with_a_problem).count());
        Ok(Self { healthy, with_a_problem })
    }

    pub fn ensure_kept_by(&self, lab: &Lab, new: &Product) -> Result<()> {
        // Which flows and samples there are varies from one look to the next.
        let ensure_shows = |wanted: &Facts, commands| {
            let mut missing = wanted.clone();
            wait_for("the old release's output", || {
                let found = facts(lab, new, commands)?;
                missing.retain(|fact| !found.contains(fact));
                ensure!(missing.is_empty(), "these are gone: {missing:#?}");
                Ok(())
            })
        };
        ensure_shows(&self.healthy, WHILE_HEALTHY)?;
        with_a_problem(lab, || ensure_shows(&self.with_a_problem, WITH_A_PROBLEM))
    }
}

/// Runs `work` while every agent reports a malformed Service.
fn with_a_problem<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (api, mut manifest) = (lab.api()?, load_balancer("malformed"));
    manifest["spec"]["loadBalancerClass"] = "example.com/other".into();
    let Service { object, .. } = lab.apply_service(&manifest)?;
    let path = bootlace_lab::Api::path_of(&object)?;
    // The API server validates this annotation, except when it comes with a change of status.
    let annotations = json!({"service.beta.kubernetes.io/load-balancer-source-ranges": "the office"});
    api.patch(&format!("{path}/status"), &json!({"metadata": {"annotations": annotations}}))?;
    await_failing_status(|| lab.bootlace(), &[], &["the office"])?;
    wait_for("the problem to be counted", || {
        ensure!(lab.node(2).agent_page("/metrics")?.contains("MalformedObject"), "it is not");
        Ok(())
    })?;
    let value = work()?;
    api.delete(&path)?;
    lab.await_healthy().map(|()| value)
}

fn facts(lab: &Lab, product: &Product, commands: &[&str]) -> Result<Facts> {
    let mut facts = Facts::new();
    for &line in commands {
        let is_local = line == "services" || line.ends_with("--local");
        let mut command = if is_local { lab.node(2).bootlace()? } else { lab.client(&product.binary)? };
        let outcome =
            command.current_dir(released::source()).args(line.split(' ')).arg("--format=json").outcome()?;
        let documents =
            Deserializer::from_str(&outcome.stdout).into_iter().collect::<Result<Vec<Value>, _>>();
        let documents = documents.ok().filter(|documents| !documents.is_empty());
        for document in documents.with_context(|| format!("`{line}` printed no JSON: {outcome:?}"))? {
            add_fields(&mut facts, &format!("`{line}` prints "), &document);
        }
        facts.insert(format!("`{line}` exits with {:?}", outcome.code));
    }
    // n2 has the clients, and n3 drops what is denied.
    for (node, port) in [(2, HEALTH_PORT), (3, HEALTH_PORT), (3, HUBBLE_METRICS_PORT)] {
        facts.extend(scrape(lab, &lab.node(node), port)?.lines().filter_map(metric_with_labels));
    }
    Ok(facts)
}

/// A field that was null may be anything later.
fn add_fields(facts: &mut Facts, path: &str, value: &Value) {
    facts.insert(path.to_owned());
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(elements) => {
            elements.iter().for_each(|element| add_fields(facts, &format!("{path}[]"), element));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| add_fields(facts, &format!("{path}.{name}"), field));
            "object"
        }
    };
    facts.insert(format!("{path}: {kind}"));
}

fn metric_with_labels(line: &str) -> Option<String> {
    let (series, _value) = line.rsplit_once(' ').filter(|_| !line.starts_with('#'))?;
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let labels: BTreeSet<_> =
        labels.split("\",").filter_map(|label| Some(label.split_once('=')?.0)).collect();
    Some(format!("metric {name} {labels:?}"))
}
