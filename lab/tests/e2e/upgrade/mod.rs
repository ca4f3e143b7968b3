//! From the last release to the working tree, by Helm and under traffic. `cargo xtask upgrade` runs these.

mod manual;
mod outputs;
mod workload;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bootlace_lab::artifacts::Product;
use bootlace_lab::{Families, Family, Lab, Run, Spec, released, wait_for};
use serde_json::{Value, json};

use self::outputs::Outputs;
use self::workload::Workload;
use crate::support::{Expect, ensure_bulk_bypasses_device, own_cluster};

const TAG: &str = env!("CARGO_PKG_VERSION");

#[test]
#[ignore = "`cargo xtask upgrade` runs it"]
fn encrypted_with_a_values_file() -> Result<()> {
    upgrade(true, |lab, values| {
        let mut values = values.clone();
        values["image"]["tag"] = TAG.into();
        lab.upgrade(&values)
    })
}

/// Helm then gives the new templates the old chart's defaults, and none of the new one's.
#[test]
#[ignore = "`cargo xtask upgrade` runs it"]
fn unencrypted_with_reuse_values() -> Result<()> {
    upgrade(false, |lab, _| {
        let mut helm = lab.helm()?;
        helm.args(["upgrade", "--namespace=kube-system", "--reuse-values", "bootlace"]);
        helm.arg(bootlace_lab::product::chart()).arg(format!("--set-string=image.tag={TAG}")).read().map(drop)
    })
}

#[test]
#[ignore = "`cargo xtask upgrade` runs it"]
fn the_tunnel_carries_large_transfers_between_releases() -> Result<()> {
    let old = released::product();
    let values = |tag: &str| json!({"image": {"tag": tag}, "routingMode": "tunnel", "updateStrategy": {"type": "OnDelete"}});
    own_cluster(Spec { nodes: 2, families: Families::Dual, ..Spec::default() }, |lab| {
        install_old(lab, &old, &values(released::COMMIT))?;
        lab.await_healthy()?;
        let [upgraded, waiting] = lab.servers_on("web", [1, 2])?;

        lab.upgrade(&values(TAG))?;
        upgraded.node.agent()?.delete()?;
        wait_for("the new agent", || upgraded.node.agent_page("/readyz"))?;
        ensure!(fs::read(waiting.node.path("/opt/cni/bin/bootlace")?)? == fs::read(&old.binary)?);
        for (client, server) in [(&upgraded, &waiting), (&waiting, &upgraded)] {
            for family in [Family::V4, Family::V6] {
                ensure_bulk_bypasses_device(lab, &client.net()?, server.ip_in(family)?, upgraded.node.ip())?;
            }
        }
        Ok(())
    })
}

/// Loads both releases' images too.
fn install_old(lab: &Lab, old: &Product, values: &Value) -> Result<()> {
    lab.load_image(&old.image)?;
    lab.load_image(&Product::current()?.image)?;
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, values.to_string())?;
    let mut install = lab.helm()?;
    install.args(["install", "--namespace=kube-system", "bootlace"]).arg(old_chart());
    install.arg("--values").arg(file.path()).read().map(drop)
}

fn old_chart() -> PathBuf {
    released::source().join("charts/bootlace")
}

fn upgrade(encrypted: bool, helm_upgrade: impl Fn(&Lab, &Value) -> Result<()>) -> Result<()> {
    let (old, new) = (released::product(), Product::current()?);
    let families = [Family::V4, Family::V6];
    let values = json!({
        "image": {"tag": released::COMMIT},
        "encryption": {"enabled": encrypted, "podCIDRs": families.map(Family::pod_range)},
        "loadBalancer": {"pools": families.map(|family| format!("{}-{}", family.lan(150), family.lan(159)))},
        "vip": {"address": workload::vip()},
        "hubble": {"metrics": {"enabled": ["drop", "tcp", "flow"]}},
        // So that old and new agents carry traffic between them.
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": 1}},
    });
    own_cluster(Spec { families: Families::Dual, ..Spec::default() }, |lab| {
        install_old(lab, &old, &values)?;
        await_release(lab, &old)?;

        let workload = Workload::start(lab)?;
        // The WireGuard fallback runs in the agent, so it pauses while that is replaced.
        let pauses = encrypted && !lab.node(1).net()?.ip("-details link show lace_wg")?.contains("wireguard");
        let traffic = workload.traffic(if pauses { Expect::NoReset } else { Expect::NoLoss })?;
        let outputs = traffic.survives("the old release", || Outputs::record(lab, &old))?;
        let before = workload.identities()?;

        traffic.survives("the upgrade", || {
            helm_upgrade(lab, &values)?;
            await_release(lab, &new)
        })?;
        let after = workload.identities()?;
        ensure!(after == before, "the upgrade changed\n{before:#}\nto\n{after:#}");
        traffic.survives("the comparison of outputs", || outputs.ensure_kept_by(lab, &new))?;
        traffic.survives("the old command line", || {
            lab.client(&old.binary)?.args(["status", "--wait"]).read()
        })?;
        traffic.survives("changes after the upgrade", || workload.change())
    })
}

/// Waits until the agents and the VIP run this build, and its `status` passes.
fn await_release(lab: &Lab, product: &Product) -> Result<()> {
    let binary = fs::read(&product.binary)?;
    lab.await_healthy()?;
    for node in lab.nodes() {
        let installed = fs::read(node.path("/opt/cni/bin/bootlace")?)?;
        ensure!(installed == binary, "{} has another binary than {}", node.name, product.binary.display());
    }
    wait_for("the VIP's rollout", || {
        let set = lab.api()?.get("/apis/apps/v1/namespaces/kube-system/daemonsets/bootlace-vip")?;
        let status = &set["status"];
        let is_current = status["observedGeneration"] == set["metadata"]["generation"];
        ensure!(
            is_current && status["updatedNumberScheduled"] == 1 && status["numberAvailable"] == 1,
            "{status}"
        );
        lab.client(&product.binary)?.arg("status").read().map(drop)
    })
}
