//! What the chart offers to Prometheus and Grafana.

use std::fs;
use std::process::Command;

use bootlace_lab::tools;
use serde_json::{Value, json};

use crate::chart::{defaults, find, objects, render, settings};
use crate::control_plane::{CHART, run};

const EVERYTHING: &str = "--namespace net --set prometheus.serviceMonitor.enabled=true,prometheus.rules.enabled=true \
    --set hubble.metrics.enabled={drop},hubble.metrics.serviceMonitor.enabled=true,dashboards.enabled=true";

fn selects(selector: &Value, labels: &Value) -> bool {
    selector.as_object().unwrap().iter().all(|(key, value)| labels[key] == *value)
}

fn promtool() -> Command {
    Command::new(tools::find("promtool").unwrap())
}

#[test]
fn nothing_is_offered_unasked_and_the_agent_hears_nothing_of_it() {
    assert!(!render("").unwrap().contains("monitoring.coreos.com"));
    let mut expected = defaults();
    expected.hubble.metrics.enabled = vec!["drop".into()];
    assert_eq!(settings(EVERYTHING), expected);
}

#[test]
fn each_monitor_leads_through_its_own_service_to_the_agents_port() {
    let objects = objects(&format!(
        "{EVERYTHING} --set healthPort=1111,hubble.metrics.port=2222 \
         --set prometheus.serviceMonitor.namespace=watch,prometheus.serviceMonitor.labels.release=stack"
    ));
    let pods = &find(&objects, "DaemonSet", "bootlace")["spec"]["template"]["metadata"]["labels"];
    for (name, port, release) in
        [("bootlace-agent", 1111, json!("stack")), ("bootlace-hubble", 2222, json!(null))]
    {
        let monitor = find(&objects, "ServiceMonitor", name);
        let (metadata, spec) = (&monitor["metadata"], &monitor["spec"]);
        assert_eq!((&metadata["namespace"], &metadata["labels"]["release"]), (&json!("watch"), &release));
        assert_eq!(spec["namespaceSelector"]["matchNames"], json!(["net"]));
        assert_eq!(spec["endpoints"][0]["relabelings"][0]["targetLabel"], "node");

        let services = objects.iter().filter(|object| object["kind"] == "Service");
        let chosen =
            |service: &&Value| selects(&spec["selector"]["matchLabels"], &service["metadata"]["labels"]);
        let [service] = services.filter(chosen).collect::<Vec<_>>()[..] else { panic!("not one Service") };
        assert_eq!(service["spec"]["ports"], json!([{"name": spec["endpoints"][0]["port"], "port": port}]));
        assert!(selects(&service["spec"]["selector"], pods));
    }
}

#[test]
fn a_monitor_of_no_metrics_is_refused() {
    let message = render("--set hubble.metrics.serviceMonitor.enabled=true").unwrap_err();
    assert!(message.contains("list some in hubble.metrics.enabled"), "{message}");
}

#[test]
fn the_rendered_alerts_are_valid() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, find(&objects(EVERYTHING), "PrometheusRule", "bootlace")["spec"].to_string()).unwrap();
    let said = run(promtool().args(["check", "rules", "--lint-fatal"]).arg(file.path())).unwrap();
    assert!(said.contains("7 rules found"), "{said}");
}

#[test]
fn each_alert_fires_at_its_fault_and_not_before() {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/alerts.test.yaml");
    run(promtool().args(["test", "rules", cases])).unwrap_or_else(|failures| panic!("{failures}"));
}

/// `lab/tests/e2e/watching` runs its queries.
#[test]
fn the_dashboard_is_the_charts_file_under_the_label_that_grafana_seeks() {
    assert!(!render("").unwrap().contains("bootlace-dashboard"));
    let map = |values: &str| {
        let objects = objects(&format!("--namespace net --set dashboards.enabled=true,{values}"));
        find(&objects, "ConfigMap", "bootlace-dashboard").clone()
    };
    let plain = map("dashboards.label=null,dashboards.labelValue=null");
    assert_eq!(
        plain["data"]["bootlace.json"],
        fs::read_to_string(format!("{CHART}/dashboard.json")).unwrap()
    );
    assert_eq!(plain["metadata"]["labels"]["grafana_dashboard"], "1");
    assert_eq!(plain["metadata"]["namespace"], "net");

    let values = ["namespace=watch", "label=board", "labelValue=2", "annotations.folder=Net"];
    let moved = &map(&values.map(|value| format!("dashboards.{value}")).join(","))["metadata"];
    assert_eq!(
        [&moved["namespace"], &moved["labels"]["board"], &moved["annotations"]["folder"]],
        ["watch", "2", "Net"]
    );
}
