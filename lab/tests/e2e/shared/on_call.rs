//! What an operator reaches for at night: `trace`, `bundle`, exported flows and logs in JSON.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bootlace_lab::{Pod, Run, Transport, wait_for};
use serde_json::{Value, json};

use super::clusters::{NATIVE, TUNNEL};
use crate::support::metric;

const SECRET: &str = "hunter2";

/// The names of its files, and all of their text.
fn unpack(archive: &Path) -> Result<[String; 2]> {
    Ok([
        Command::new("tar").arg("-tzf").arg(archive).read()?,
        Command::new("tar").arg("-xzOf").arg(archive).read()?,
    ])
}

#[test]
fn a_trace_names_each_step_and_follows_the_maps_where_they_lag() -> Result<()> {
    TUNNEL.alone(|lab| {
        let trace = |arguments: &str| lab.bootlace()?.arg("trace").args(arguments.split(' ')).outcome();
        let text = trace("--from default/web-0 --to default/web --port 80")?.stdout;
        let steps = ["delivered: pod default/web-0", "Service default/web picks", "straight into the pod", "through VXLAN"];
        ensure!(steps.iter().all(|step| text.contains(step)), "{text}");
        let closed = trace("--from default/web-0 --to default/web --port 81")?;
        ensure!(closed.code == Some(1) && closed.stdout.contains("refuses 81/TCP"), "{}", closed.text());
        let outward = trace(&format!("--from default/web-0 --to {} --port 80", lab.internet().ip()))?;
        ensure!(outward.code == Some(0) && outward.stdout.contains("masqueraded"), "{}", outward.text());

        let (agent, client, server) = (lab.node(2).agent()?, lab.pod("web-0")?, lab.pod("web-2")?);
        let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}});
        let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "lag", "namespace": "default"}, "spec": spec});
        agent.signal(nix::sys::signal::Signal::SIGSTOP)?;
        lab.api()?.apply(&policy)?;
        let stale = trace("--from default/web-0 --to default/web-2 --port 8080")?;
        let answer = client.net()?.ask(Transport::Tcp, server.address());
        lab.api()?.delete(&bootlace_lab::Api::path_of(&policy)?)?;
        agent.signal(nix::sys::signal::Signal::SIGCONT)?;
        ensure!(answer.is_ok() && stale.code == Some(0) && stale.stdout.contains("say otherwise"), "{}", stale.text());
        Ok(())
    })
}

#[test]
fn a_bundle_has_every_node_or_says_why_not_and_holds_no_secret() -> Result<()> {
    NATIVE.alone(|lab| {
        let mut manifest = Pod::manifest("secretive", "secretive", 1);
        manifest["metadata"]["namespace"] = "kube-system".into();
        manifest["spec"]["containers"][0]["env"] = json!([{"name": "PASSWORD", "value": SECRET}]);
        let (pod, directory) = (lab.start_pod(&manifest)?, tempfile::tempdir()?);
        let (archive, node) = (directory.path().join("report.tar.gz"), lab.node(1));
        lab.node(3).stop("kubelet")?;
        let said = lab.bootlace()?.args(["bundle", "-o"]).arg(&archive).outcome()?;
        lab.node(3).start("kubelet")?;
        ensure!(said.code == Some(0) && said.stderr.contains("missing: nodes/n3/state"), "{}", said.text());

        let [names, text] = unpack(&archive)?;
        let files = [
            "status.txt",
            "cluster.json",
            "n1/routes.txt",
            "n2/rules.txt",
            "n2/links.txt",
            "n1/map-frontends.txt",
            "n2/bootlace-",
        ];
        ensure!(files.iter().all(|file| names.contains(file)), "{names}");
        let token = node.agent()?.read("/var/run/secrets/kubernetes.io/serviceaccount/token")?;
        ensure!(["secretive", "routingMode", "lace_host"].iter().all(|word| text.contains(word)));
        ensure!(![SECRET, &token, "PRIVATE KEY"].iter().any(|secret| text.contains(secret)));
        let doctor = lab.bootlace()?.args(["doctor", "--format=json", "--from"]).arg(&archive).outcome()?;
        ensure!(doctor.code == Some(0), "{}", doctor.text());
        std::fs::File::options().write(true).open(&archive)?.set_len(2000)?;
        let cut_short = lab.bootlace()?.args(["doctor", "--from"]).arg(&archive).outcome()?;
        ensure!(
            cut_short.code == Some(2) && cut_short.stderr.contains("report.tar.gz"),
            "{}",
            cut_short.text()
        );

        let offline = [
            "bundle",
            "-o",
            "/run/offline.tar.gz",
            "--kubeconfig",
            "/dev/null",
            "--server",
            "https://127.0.0.1:1",
        ];
        node.bootlace()?.args(offline).read()?;
        let [names, text] = unpack(&node.path("/run/offline.tar.gz")?)?;
        ensure!(
            ["local/report.json", "local/map-ranges.txt", ".0.log"].iter().all(|file| names.contains(file)),
            "{names}"
        );
        ensure!(text.contains("the cluster's status, objects and nodes: cannot reach"), "{text}");
        pod.delete()
    })
}

#[test]
fn exported_flows_outlast_the_agent_and_a_full_disk_costs_only_them() -> Result<()> {
    NATIVE.alone(|lab| {
        let (node, file) = (lab.node(1), "/run/export/flows.log");
        node.sh("mkdir -p /run/export && mount -t tmpfs -o size=256k export /run/export")?;
        let mut values = NATIVE.values();
        let to_web = r#"{"destination_pod": ["default/web-2"]}"#;
        values["hubble"]["export"] =
            json!({"static": {"enabled": true, "filePath": file, "allowList": [to_web]}});
        values["logFormat"] = "json".into();
        lab.upgrade(&values)?;
        lab.await_healthy()?;
        let (client, server) = (lab.pod("web-0")?.net()?, lab.pod("web-2")?.address());
        let lines = || {
            node.read(file)?
                .lines()
                .map(|line| Ok(serde_json::from_str(line)?))
                .collect::<Result<Vec<Value>>>()
        };
        let await_more = |than: usize| {
            wait_for("flows to be exported", || {
                client.ask(Transport::Tcp, server)?;
                lines()
                    .and_then(|lines| if lines.len() > than { Ok(lines) } else { anyhow::bail!("none yet") })
            })
        };
        let first = await_more(0)?;
        ensure!(first.iter().all(|line| line["flow"]["destination"]["pod_name"] == "web-2"), "{first:?}");
        let log = lab.kubectl()?.args(["logs", "-n", "kube-system", &node.agent()?.name]).read()?;
        let log = log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        ensure!(log.iter().any(|line| line["level"] == "INFO" && line["message"].is_string()), "{log:?}");

        node.sh("cat /dev/zero > /run/export/filler || true")?;
        wait_for("lost flows to be counted", || {
            client.ask(Transport::Tcp, server)?;
            ensure!(metric(&node, "bootlace_flow_export_lost_total")? > 0);
            Ok(())
        })?;
        wait_for("`status` to pass with a warning", || {
            let status = lab.bootlace()?.arg("status").read()?;
            ensure!(
                status.contains("flows cannot be written") && status.contains("No space left"),
                "{status}"
            );
            Ok(())
        })?;
        let whole = lines()?.len();
        node.sh("rm /run/export/filler")?;
        await_more(whole)?;

        lab.upgrade(&NATIVE.values())?;
        lab.await_healthy()?;
        ensure!(lines()?.starts_with(&first), "the first flows are gone");
        node.sh("umount --lazy /run/export").map(drop)
    })
}
