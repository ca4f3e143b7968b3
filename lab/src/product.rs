//! Bootlace in a lab, installed and used as an operator would.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::artifacts::{self, Product};
use crate::{Lab, Node, Outcome, Pod, Run, wait_for};

pub const HEALTH_PORT: u16 = 9745;
pub const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/bootlace";
pub const AGENTS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=bootlace";

pub fn chart() -> PathBuf {
    artifacts::workspace().join("charts/bootlace")
}

impl Lab {
    /// Loads the image and installs the chart with `values`. It does not wait for the agents.
    pub fn install(&self, values: &Value) -> Result<()> {
        self.load_image(&Product::current()?.image)?;
        self.upgrade(values)
    }

    /// Installs or upgrades the chart, with these values and no earlier ones.
    pub fn upgrade(&self, values: &Value) -> Result<()> {
        let file = self.dir.join("values.json");
        std::fs::write(&file, values.to_string())?;
        self.helm_upgrade()?.arg("--values").arg(file).read().map(drop)
    }

    /// The command that installs or upgrades the chart, to be given values.
    pub fn helm_upgrade(&self) -> Result<Command> {
        let mut helm = self.helm()?;
        helm.args(["upgrade", "--install", "--reset-values", "--namespace=kube-system", "bootlace"])
            .arg(chart());
        // The server refuses unknown fields anyway, and building its OpenAPI documents costs it seconds.
        helm.arg("--disable-openapi-validation");
        Ok(helm)
    }

    /// The `bootlace` command, as on an administrator's laptop.
    pub fn bootlace(&self) -> Result<Command> {
        self.client(&Product::current()?.binary)
    }

    pub fn status(&self) -> Result<Outcome> {
        self.bootlace()?.arg("status").outcome()
    }

    /// Waits until every agent is of the DaemonSet's latest version and ready, and `status` passes.
    pub fn await_healthy(&self) -> Result<()> {
        wait_for("the agents to be ready", || {
            let (set, nodes) = (self.api()?.get(DAEMON_SET)?, self.nodes().len());
            let status = &set["status"];
            let current = status["observedGeneration"] == set["metadata"]["generation"];
            ensure!(
                current && status["updatedNumberScheduled"] == nodes && status["numberReady"] == nodes,
                "{status}"
            );
            self.ensure_nodes_ready()
        })?;
        wait_for("`bootlace status` to pass", || self.bootlace()?.arg("status").read()).map(drop)
    }

    /// Takes the agent's pod off every node, until [`Self::start_agents`].
    pub fn stop_agents(&self) -> Result<()> {
        self.select_nodes_by("bootlace-lab/stopped", json!("true"))?;
        self.await_no_agents()
    }

    /// Removes the chart. What the agents put on the nodes stays there.
    pub fn uninstall(&self) -> Result<()> {
        self.helm()?.args(["uninstall", "--namespace=kube-system", "bootlace"]).read()?;
        self.await_no_agents()
    }

    fn await_no_agents(&self) -> Result<()> {
        wait_for("the agents to go", || {
            let left = self.api()?.list(AGENTS)?.len();
            ensure!(left == 0, "{left} are left");
            Ok(())
        })
    }

    pub fn start_agents(&self) -> Result<()> {
        self.select_nodes_by("bootlace-lab/stopped", Value::Null)
    }

    /// Replaces every agent's pod at once, as after loading a new image under the same tag.
    pub fn restart_agents(&self) -> Result<()> {
        self.api()?.delete(AGENTS)
    }

    fn select_nodes_by(&self, label: &str, value: Value) -> Result<()> {
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {label: value}}}}});
        self.api()?.patch(DAEMON_SET, &patch).map(drop)
    }
}

impl<'a> Node<'a> {
    /// The agent's pod, if it runs.
    pub fn agent(&self) -> Result<Pod<'a>> {
        let pods = self.lab.api()?.list(&format!("{AGENTS}&fieldSelector=spec.nodeName={}", self.name))?;
        let pod = pods.iter().find(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        self.machine.lab.pod_from(pod.with_context(|| format!("{} has no agent", self.name))?)
    }

    /// What the agent answers on its health port, such as to `/readyz` or `/metrics`.
    pub fn agent_page(&self, path: &str) -> Result<String> {
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(20)));
        let request = ureq::Agent::from(config.build()).get(format!("http://127.0.0.1:{HEALTH_PORT}{path}"));
        self.net()?.run(|| Ok(request.call()?.body_mut().read_to_string()?))
    }

    pub fn agent_log(&self) -> String {
        self.pod_logs("kube-system", "bootlace-")
    }

    /// The binary that the agent put on this node, to run there.
    pub fn bootlace(&self) -> Result<Command> {
        self.command(format!("{}/bootlace", self.lab.spec.cni_bin_dir))
    }
}
