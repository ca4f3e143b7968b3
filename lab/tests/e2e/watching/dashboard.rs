//! The chart's dashboard, against a Prometheus that scrapes the agents.

use std::fs;

use anyhow::{Context, Result, bail};
use bootlace_lab::product::HEALTH_PORT;
use bootlace_lab::{Lab, Run, items, tools, wait_for};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::shared::flows::scenario::Scenario;
use crate::shared::flows::tools::{Background, HUBBLE_METRICS_PORT};

/// On the switch's loopback.
const ADDRESS: &str = "127.0.0.1:9090";

pub struct Prometheus {
    _process: Background,
    _dir: TempDir,
}

impl Prometheus {
    /// With the jobs and the label that the chart's ServiceMonitors give.
    pub fn start(lab: &Lab) -> Result<Self> {
        let job = |name: &str, port: u16| {
            let targets = lab.nodes().into_iter().map(
                |node| json!({"targets": [format!("{}:{port}", node.ip())], "labels": {"node": node.name}}),
            );
            json!({"job_name": name, "static_configs": Vec::from_iter(targets)})
        };
        let jobs = [job("bootlace-agent", HEALTH_PORT), job("bootlace-hubble", HUBBLE_METRICS_PORT)];
        let dir = tempfile::tempdir()?;
        let config = dir.path().join("prometheus.yml");
        fs::write(&config, json!({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}).to_string())?;
        let mut command = lab.switch().net()?.command(tools::find("prometheus")?);
        command.args(["--web.listen-address", ADDRESS, "--config.file"]).arg(config);
        command.arg("--storage.tsdb.path").arg(dir.path().join("data"));
        Ok(Self { _process: Background::start(&mut command)?, _dir: dir })
    }
}

/// The value of each series.
fn query(lab: &Lab, expression: &str) -> Result<Vec<f64>> {
    let mut promtool = lab.switch().net()?.command(tools::find("promtool")?);
    promtool.args(["query", "instant", "--format=json", &format!("http://{ADDRESS}"), expression]);
    let series: Value = serde_json::from_str(&promtool.read()?)?;
    items(&series).iter().map(|one| Ok(one["value"][1].as_str().context("no value")?.parse()?)).collect()
}

/// Each of the cluster's two nodes has one BGP session that is down.
pub fn every_query_has_data(lab: &Lab, scenario: &Scenario) -> Result<()> {
    let map = lab.api()?.get("/api/v1/namespaces/kube-system/configmaps/bootlace-dashboard")?;
    let dashboard: Value = serde_json::from_str(map["data"]["bootlace.json"].as_str().context("no file")?)?;
    let panels = items(&dashboard["panels"]);
    let await_values = |target: &Value, nodes: &str, are_right: &dyn Fn(&[f64]) -> bool| {
        let expression = target["expr"].as_str().context("no query")?;
        let expression = expression.replace("$node", nodes).replace("$__rate_interval", "10m");
        wait_for(&expression, || {
            let values = query(lab, &expression)?;
            if !are_right(&values) {
                // A rate needs a counter to grow after its first scrape.
                scenario.traffic()?;
                bail!("it gives {values:?}");
            }
            Ok(())
        })
    };
    for target in panels.iter().flat_map(|panel| items(&panel["targets"])) {
        await_values(target, ".*", &|values| values.iter().any(|value| value.is_finite()))?;
    }
    for (title, nodes, expected) in [
        ("Unhealthy nodes", ".*", 2.0),
        ("Agents down", ".*", 0.0),
        ("BGP sessions down", ".*", 2.0),
        ("BGP sessions down", "n2", 1.0),
        ("VIP holders", "n2", 1.0),
    ] {
        let panel = panels.iter().find(|panel| panel["title"] == title).context(title)?;
        await_values(&panel["targets"][0], nodes, &|values| values == [expected])?;
    }
    Ok(())
}
