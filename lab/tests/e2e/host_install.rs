//! What the agent puts on the host, and what it says when the runtime does not use it.

use anyhow::Result;
use bootlace_lab::{Api, Pod, Spec, Transport, wait_for};
use serde_json::json;

use crate::support::*;

const CONF: &str = "/var/lib/rancher/k3s/agent/etc/cni/net.d";
const BIN: &str = "/var/lib/rancher/k3s/data/cni";

#[test]
fn other_cni_directories_and_a_config_that_wins_are_named_and_can_be_set_right() -> Result<()> {
    let (cni_conf_dir, cni_bin_dir) = (CONF.into(), BIN.into());
    own_cluster(Spec { nodes: 1, reference_cni: true, cni_conf_dir, cni_bin_dir, ..Spec::default() }, |lab| {
        let (node, foreign) = (lab.node(1), format!("{CONF}/00-other.conflist"));
        let config = node.sh(&format!("cd {CONF}; cat 10-reference.conflist; rm 10-reference.conflist"))?;
        let checksum = || node.sh(&format!("cksum {BIN}/loopback"));
        let loopback = checksum()?;

        lab.install(&json!({}))?;
        await_failing_status(|| lab.bootlace(), &[], &["kubelet", "/etc/cni/net.d", "cni.confPath"])?;
        assert!(lab.ensure_nodes_ready().is_err());

        // The runtime has another CNI's config, so the kubelet is content.
        node.write(&foreign, &config)?;
        wait_for("the node to be Ready", || lab.ensure_nodes_ready())?;
        let [stray] = lab.servers_on("stray", [1])?;
        await_failing_status(|| lab.bootlace(), &[], &["stray-0", "another CNI", "cni.confPath"])?;
        stray.delete()?;

        // It reads our config, and looks for the plugin elsewhere.
        lab.upgrade(&json!({"cni": {"confPath": CONF, "exclusive": true}}))?;
        lab.await_healthy()?;
        let stuck = lab.api()?.apply(&Pod::manifest("stuck", "stuck", 1))?;
        await_failing_status(|| lab.bootlace(), &[], &["default/stuck", "/opt/cni/bin", "cni.binPath"])?;
        lab.api()?.delete(&Api::path_of(&stuck)?)?;

        lab.upgrade(&json!({"cni": {"confPath": CONF, "binPath": BIN}}))?;
        wait_for("the new agent", || node.sh(&format!("ls {BIN}/bootlace")))?;
        node.sh(&format!("mv {foreign}?* {foreign}"))?;
        await_failing_status(|| lab.bootlace(), &[], &["00-other.conflist", "cni.exclusive"])?;
        assert_eq!(node.read(&foreign)?, config);

        lab.upgrade(&json!({"cni": {"confPath": CONF, "binPath": BIN, "exclusive": true}}))?;
        lab.await_healthy()?;
        assert!(node.read(&foreign).is_err());
        assert_eq!(node.sh(&format!("cat {foreign}?*"))?, config, "the config was not kept");
        assert_eq!(checksum()?, loopback);

        let pods = lab.servers_on("app", [1, 1])?;
        ensure_holds_only(&node, &pods.each_ref())?;
        reach(&node.net()?, Transport::Tcp, pods[0].address(), &pods[0].name)?;
        ensure_mesh(&pods)
    })
}
