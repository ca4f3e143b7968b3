//! What a lab can say about a failure.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Lab, Machine, Run};

impl Machine<'_> {
    /// The output of every run of the pods whose names start with `prefix`. It needs neither the API nor power.
    pub fn pod_logs(&self, namespace: &str, prefix: &str) -> String {
        let wanted = |pod: &PathBuf| {
            pod.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(&format!("{namespace}_{prefix}")))
        };
        let pods = entries(&self.log_dir().join("pods")).into_iter().filter(wanted);
        let runs = pods.flat_map(|pod| entries(&pod)).flat_map(|container| entries(&container));
        let logs: String = runs.filter_map(|run| fs::read_to_string(run).ok()).collect();
        // The runtime starts each line with the time, the stream and a tag.
        let mut lines: Vec<_> = logs.lines().collect();
        lines.sort_by_key(|line| line.split(' ').next());
        lines.iter().filter_map(|line| line.splitn(4, ' ').nth(3)).map(|line| format!("{line}\n")).collect()
    }
}

impl Lab {
    /// Copies every machine's `/var/log` into `dir`, with its addresses and routes and the cluster's objects.
    pub fn save_logs(&self, dir: &Path) -> Result<()> {
        let _ = fs::remove_dir_all(dir);
        fs::create_dir_all(dir)?;
        for machine in self.machines().into_iter().filter(|machine| machine.log_dir().exists()) {
            let copy = dir.join(&machine.name);
            Command::new("cp").args(["-r", "--no-preserve=mode"]).arg(machine.log_dir()).arg(&copy).read()?;
            if let Ok(network) = machine.sh("ip address; ip route; ip -6 route; nft list ruleset") {
                fs::write(copy.join("network.txt"), network)?;
            }
        }
        let mut objects = self.kubectl()?;
        objects.args([
            "get",
            "nodes,pods,services,endpointslices,events",
            "-A",
            "-o=wide",
            "--request-timeout=3s",
        ]);
        Ok(fs::write(dir.join("objects.txt"), objects.outcome()?.text())?)
    }

    /// The end of each agent's log.
    pub fn agent_log_tails(&self) -> String {
        self.nodes()
            .iter()
            .map(|node| tail(&format!("agent on {}", node.name), &node.agent_log(), 30))
            .collect()
    }

    pub(crate) fn service_log_tails(&self) -> String {
        let logs = self.machines().into_iter().flat_map(|machine| {
            entries(&machine.log_dir()).into_iter().chain([machine.dir().join("console.log")])
        });
        logs.map(|log| tail(&log.to_string_lossy(), &fs::read_to_string(&log).unwrap_or_default(), 4))
            .collect()
    }
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn tail(title: &str, log: &str, length: usize) -> String {
    let lines: Vec<_> = log.lines().collect();
    match &lines[lines.len().saturating_sub(length)..] {
        [] => String::new(),
        end => format!("---- {title}\n{}\n", end.join("\n")),
    }
}
