//! A cluster made by the real kubeadm, with the commands of docs/platforms/kubeadm.md.

use std::fs;

use anyhow::{Context, Result, ensure};
use bootlace_lab::artifacts::Product;
use bootlace_lab::dist::Dist;
use bootlace_lab::{Family, Lab, Node, PORT, Run, Spec, artifacts, wait_for};

use crate::support::{Slot, explain_failure};

/// The lab's machines share a kernel, its cgroups and two cores, and their user is root.
const PRELUDE: &str = r#"sudo() { "$@"; }; cd /var/lib/bootlace-files; PATH=$PATH:$PWD; export KUBECONFIG=/etc/kubernetes/admin.conf
    kubeadm() { command kubeadm "$@" --ignore-preflight-errors=SystemVerification,NumCPU,Swap; }"#;

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn two_control_planes_behind_the_vip_and_a_worker() -> Result<()> {
    let _slot = Slot::wait();
    explain_failure(&Lab::boot_for_kubeadm(Spec::default())?, |lab| {
        let page = fs::read_to_string(artifacts::workspace().join("docs/platforms/kubeadm.md"))?;
        let page = page.replace("192.0.2.100", &Family::V4.lan(100).to_string());
        let blocks: Vec<_> =
            page.split("```").skip(1).step_by(2).filter_map(|it| Some(it.split_once('\n')?.1)).collect();
        let [prepare, config, vip, init, install] = blocks[..] else {
            anyhow::bail!("the page has other blocks")
        };

        let (product, dir) = (Product::current()?, tempfile::tempdir()?);
        let dist = Dist::write(&product, &artifacts::IMAGE.parse()?, dir.path())?;
        let run = |node: &Node, script: &str| node.sh(&format!("{PRELUDE}\n{script}"));
        for node in lab.nodes() {
            node.write(
                "/var/lib/bootlace-files/kubeadm.yaml",
                format!("{config}{}", Lab::kubelet_document()),
            )?;
            for file in [&dist.image, &dist.manifest, &product.binary] {
                fs::copy(
                    file,
                    node.path("/var/lib/bootlace-files")?.join(file.file_name().context("a file")?),
                )?;
            }
            run(&node, prepare)?;
        }
        let printed = run(&lab.node(1), &format!("{vip}{init}"))?.replace("\\\n", "");
        let joins: Vec<_> = printed.lines().filter(|line| line.trim().starts_with("kubeadm join")).collect();
        let [as_control_plane, as_worker] = joins[..] else { anyhow::bail!("kubeadm printed {printed}") };
        run(&lab.node(2), &format!("{vip}sudo {as_control_plane}"))?;
        run(&lab.node(3), &format!("sudo {as_worker}"))?;
        run(&lab.node(1), install)?;

        let outside = format!("--outside={}:{PORT}", lab.internet().ip());
        let connectivity = || lab.bootlace()?.args(["connectivity", &outside]).outcome();
        lab.kubectl()?
            .args(["-n", "kube-system", "rollout", "status", "deployment/coredns", "--timeout=90s"])
            .read()?;
        let passed = connectivity()?;
        ensure!(
            passed.code == Some(0) && !passed.stdout.contains("not tested: cluster DNS"),
            "{}",
            passed.text()
        );

        lab.kubectl()?.args(["-n", "kube-system", "scale", "deployment/coredns", "--replicas=0"]).read()?;
        wait_for("CoreDNS to go", || {
            ensure!(lab.api()?.list("/api/v1/pods?labelSelector=k8s-app=kube-dns")?.is_empty());
            Ok(())
        })?;
        let failed = connectivity()?;
        ensure!(
            failed.code == Some(1) && failed.stdout.contains("error: pod to cluster DNS"),
            "{}",
            failed.text()
        );
        Ok(())
    })
}
