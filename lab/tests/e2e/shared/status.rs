//! `bootlace status` and `bootlace connectivity`, as an operator runs them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use bootlace_lab::{Api, Lab, Run, Service, items, wait_for};
use serde_json::{Value, json};

use super::clusters::{NATIVE, TUNNEL};
use crate::services::fixture::merged;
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

/// With dnsmasq, on a host beside the cluster.
fn serve_cluster_dns(lab: &Lab) -> Result<Service> {
    let record = "--host-record=kubernetes.default.svc.cluster.local,10.43.0.1";
    lab.outside().add_service("dns", ["dnsmasq", "--no-daemon", "--no-resolv", "--local=/#/", record])?;
    let metadata = json!({"name": "kube-dns", "namespace": "kube-system", "labels": {"kubernetes.io/service-name": "kube-dns"}});
    let ports = json!([{"protocol": "UDP", "port": 53}]);
    lab.api()?.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": "IPv4",
        "endpoints": [{"addresses": [lab.outside().ip()]}],
        "ports": ports,
    }))?;
    let spec = json!({"clusterIP": "10.43.0.10", "ports": ports});
    lab.apply_service(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
}

#[test]
fn connectivity_tells_what_works_from_what_does_not_and_cleans_up() -> Result<()> {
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
        let dns = serve_cluster_dns(lab)?;
        lab.upgrade(&merged(
            NATIVE.values(),
            json!({"loadBalancer": {"pools": ["172.30.0.150", "fd00:30::96"]}}),
        ))?;
        let before = inventory()?;

        let connectivity = |arguments: &[&str]| -> Result<Value> {
            let outcome =
                lab.bootlace()?.args(["connectivity", "--format=json"]).args(arguments).outcome()?;
            let result: Value = serde_json::from_str(&outcome.stdout)?;
            ensure!(outcome.code == Some((result["passed"] != true).into()), "{}", outcome.text());
            Ok(result)
        };
        let ids = |result: &Value, passed: bool| -> BTreeSet<String> {
            let checks = items(&result["checks"]).iter().filter(|check| check["passed"] == passed);
            checks.filter_map(|check| Some(check["id"].as_str()?.into())).collect()
        };
        let result = connectivity(&["--outside=198.51.100.10:8080", "--outside=[2001:db8::a]:8080"])?;
        assert!(result["passed"] == true && result["untested"] == json!([]), "{result}");
        assert_eq!(ids(&result, true).len(), 16, "{result}");

        api.delete("/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices/kube-dns")?;
        let result = connectivity(&["--node=n1", "--outside=198.51.100.10:81"])?;
        assert_eq!(
            ids(&result, false),
            ["pod-to-dns", "pod-to-outside"].map(String::from).into(),
            "{result}"
        );
        api.delete(&Api::path_of(&dns.object)?)?;
        lab.upgrade(&NATIVE.values())?;
        wait_for("the probes to be removed", || {
            let left: Vec<_> = inventory()?.into_iter().filter(|name| !before.contains(name)).collect();
            ensure!(left.is_empty(), "{left:?} are left");
            Ok(())
        })
    })
}
