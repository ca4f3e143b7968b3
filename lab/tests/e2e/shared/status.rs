//! `bootlace status` and `bootlace connectivity`, as an operator runs them.

use anyhow::{Result, ensure};
use bootlace_lab::{Run, items, wait_for};
use serde_json::Value;

use super::clusters::{NATIVE, TUNNEL};
use crate::support::*;

#[test]
fn a_healthy_cluster_shows_stages_the_api_path_and_peers() -> Result<()> {
    TUNNEL.test(|lab| {
        let status: Value =
            serde_json::from_str(&lab.bootlace()?.args(["status", "--wait", "--format=json"]).read()?)?;
        assert_eq!((&status["healthy"], items(&status["nodes"]).len()), (&Value::Bool(true), 3));
        for report in items(&status["nodes"]).iter().map(|node| &node["report"]) {
            let (stages, peers) = (items(&report["stages"]), items(&report["peers"]));
            assert!(!stages.is_empty() && stages.iter().all(|stage| stage["done"] == true), "{report}");
            assert!(peers.len() == 2 && peers.iter().all(|peer| peer["reach"] == "reached"), "{report}");
            assert!(
                report["api"]["address"].as_str().is_some_and(|address| address.contains("443")),
                "{report}"
            );
            assert!(report["api"]["foundBy"].as_str().is_some_and(|how| !how.is_empty()), "{report}");
        }
        Ok(())
    })
}

#[test]
fn a_blocked_tunnel_port_is_named() -> Result<()> {
    TUNNEL.alone(|lab| {
        lab.wire().block("udp dport 8472")?;
        await_failing_status(|| lab.bootlace(), &[], &["UDP", "8472"])?;
        lab.wire().heal()
    })
}

#[test]
fn the_node_at_fault_fails_and_its_peers_do_not() -> Result<()> {
    TUNNEL.alone(|lab| {
        let await_only_n3 = |reason: &str| {
            wait_for(&format!("`status` to fail n3 alone, with {reason}"), || {
                let outcome = lab.bootlace()?.args(["status", "--format=json"]).outcome()?;
                let status: Value = serde_json::from_str(&outcome.stdout)?;
                let failing: Vec<_> =
                    items(&status["nodes"]).iter().filter(|node| node["healthy"] == false).collect();
                ensure!(outcome.code == Some(1) && failing.len() == 1, "{status}");
                let problem = &failing[0]["problems"][0];
                ensure!(failing[0]["name"] == "n3" && problem["reason"] == reason, "{status}");
                Ok(problem["message"].to_string())
            })
        };
        let uplink = lab.node(3).net()?;
        uplink.ip("link set eth0 mtu 1350")?;
        await_only_n3("PathMtuTooSmall")?;
        uplink.ip("link set eth0 mtu 1450")?;
        lab.await_healthy()?;

        lab.wire().block("iifname n3 udp dport 8472")?;
        await_only_n3("PodPathBlocked")?;
        // To the rest of the cluster, this is a power cut.
        lab.wire().block("iifname n3")?;
        let message = await_only_n3("NodeLost")?;
        ensure!(
            message.contains("last heartbeat"),
            "its Lease did not tell before its Ready condition: {message}"
        );
        lab.wire().heal()
    })
}

#[test]
fn connectivity_passes_and_cleans_up() -> Result<()> {
    NATIVE.alone(|lab| {
        let api = lab.api()?;
        let inventory = || -> Result<Vec<Value>> {
            let lists = ["namespaces", "pods", "services"].map(|kind| api.list(&format!("/api/v1/{kind}")));
            Ok(lists
                .into_iter()
                .collect::<Result<Vec<_>>>()?
                .concat()
                .iter()
                .map(|it| it["metadata"]["name"].clone())
                .collect())
        };
        let before = inventory()?;

        let result: Value =
            serde_json::from_str(&lab.bootlace()?.args(["connectivity", "--format=json"]).read()?)?;
        assert!(result["passed"] == true && !items(&result["checks"]).is_empty(), "{result}");
        wait_for("the probes to be removed", || {
            let left: Vec<_> = inventory()?.into_iter().filter(|name| !before.contains(name)).collect();
            ensure!(left.is_empty(), "{left:?} are left");
            Ok(())
        })
    })
}
