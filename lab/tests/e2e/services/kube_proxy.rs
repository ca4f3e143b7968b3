//! Holds kube-proxy in step with a test, so that UDP beside it has one right outcome.
//!
//! Two things race with a check otherwise. The host's datagrams meet kube-proxy's rules first, and those lag behind
//! the API. And each sync deletes the conntrack entries of UDP flows to any NodePort whose reply comes from no
//! endpoint, which loses a datagram in flight from a pod to another node's NodePort.

use anyhow::{Result, ensure};
use bootlace_lab::{Family, PORT, Service, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use super::fixture::{Cluster, slice};

/// Lets kube-proxy apply every change so far, and then freezes it until the next call.
pub fn sync_and_freeze(cluster: &Cluster) -> Result<()> {
    let signal = |signal| cluster.lab.nodes().iter().try_for_each(|node| node.signal("kube-proxy", signal));
    signal(Signal::SIGCONT)?;
    // A sync writes its rules before it cleans up conntrack. Only the next sync's rules show that it has finished.
    await_a_sync(cluster)?;
    await_a_sync(cluster)?;
    signal(Signal::SIGSTOP)
}

/// Renames a port in a Service and in its slice. Watches keep their order, so its rule comes after all earlier changes.
fn await_a_sync(cluster: &Cluster) -> Result<()> {
    let (port, mut service) = (format!("p{}", fastrand::u32(..)), Service::manifest("marker"));
    service["spec"] = json!({"ports": [{"name": port, "port": Service::PORT}]});
    let endpoint = json!({"addresses": [cluster.far.ip()]});
    cluster.api.apply(&service)?;
    cluster.api.apply(&slice(
        "marker",
        "marker",
        Family::V4,
        json!([{"name": port, "port": PORT}]),
        &[endpoint],
    ))?;
    cluster.lab.nodes().iter().try_for_each(|node| {
        wait_for("kube-proxy to sync", || {
            ensure!(node.sh("iptables-save -t nat")?.contains(&format!("marker:{port} -> ")), "it has not");
            Ok(())
        })
    })
}
