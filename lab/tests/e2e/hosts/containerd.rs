//! Other versions and settings of containerd.

use anyhow::{Result, ensure};
use bootlace_lab::tools::GoModule;
use bootlace_lab::{Families, Node, Pod, wait_for};
use serde_json::json;

use crate::services::fixture::Cluster;
use crate::services::{every_path_works, pair};
use crate::support::*;

const CONFIG: &str = "/etc/containerd/config.toml";

fn restart(node: &Node, command: &[&str]) -> Result<()> {
    node.stop("containerd")?;
    node.add_service("containerd", command.iter().copied())?;
    wait_for("containerd", || node.sh("ctr --connect-timeout 1s version")).map(drop)
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn version_2_runs_beside_1_6() -> Result<()> {
    own_cluster(pair(Families::Dual), |lab| {
        let (node, dir) = (lab.node(2), GoModule::CONTAINERD_2.dir());
        lab.load_image(&bootlace_lab::artifacts::Product::current()?.image)?;
        restart(&node, &["sh", "-c", &format!("PATH={}:$PATH exec containerd", dir.display())])?;
        wait_for("the kubelet to see version 2", || {
            let version = node.object()?["status"]["nodeInfo"]["containerRuntimeVersion"].to_string();
            ensure!(version.contains("://2."), "{version}");
            Ok(())
        })?;
        lab.upgrade(&json!({}))?;
        lab.await_healthy()?;
        let cluster = Cluster::new(lab)?;
        every_path_works(&cluster)?;
        cluster.far.delete()?;
        ensure_holds_only(&node, &[])
    })
}

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn debians_config_is_named_and_one_value_mends_it() -> Result<()> {
    own_cluster(pair(Families::Ipv4), |lab| {
        let debians = std::fs::read_to_string(bootlace_lab::tools::unpacked(CONFIG))?;
        for node in lab.nodes() {
            // The lab's own lines say which image sandboxes run, and keep containerd off the host's settings.
            let own = node.read(CONFIG)?;
            let own =
                own.lines().skip(2).take_while(|line| !line.starts_with('[')).collect::<Vec<_>>().join("\n");
            node.write(CONFIG, debians.replacen("cri\"]\n", &format!("cri\"]\n{own}\n"), 1))?;
            node.sh("mount -t tmpfs writable /usr/lib/cni")?;
            restart(&node, &["containerd"])?;
        }
        lab.install(&json!({}))?;
        lab.await_healthy()?;
        let stuck = lab.api()?.apply(&Pod::manifest("stuck", "stuck", 2))?;
        await_failing_status(|| lab.bootlace(), &[], &["default/stuck", "/usr/lib/cni", "cni.binPath"])?;

        lab.upgrade(&json!({"cni": {"binPath": "/usr/lib/cni"}}))?;
        let [near] = lab.servers_on("near", [1])?;
        let far = wait_for("the pod to start", || {
            lab.pod_from(&lab.api()?.get(&bootlace_lab::Api::path_of(&stuck)?)?)
        })?;
        lab.await_healthy()?;
        ensure_mesh(&[near, far])
    })
}
