//! The agent stays with a real API server, whichever of them works.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Node, Spec, Transport, within};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn a_hung_server_is_left_and_so_is_one_without_power() -> Result<()> {
    own_cluster(Spec { nodes: 4, servers: 3, ..Spec::default() }, |lab| {
        lab.install(&json!({}))?;
        lab.await_healthy()?;
        let worker = lab.node(4);
        let in_use = || {
            let address = server_in_use(&worker)?;
            let found = lab.servers().into_iter().find(|server| server.ip() == address.ip());
            found.with_context(|| format!("the worker uses {address}"))
        };

        let hung = in_use()?;
        hung.signal("kube-apiserver", Signal::SIGSTOP)?;
        within(Duration::from_secs(5), "the agent to leave the hung server", || {
            ensure!(in_use()?.number != hung.number, "it has not moved");
            Ok(())
        })?;
        hung.signal("kube-apiserver", Signal::SIGCONT)?;

        let cut = Instant::now();
        in_use()?.power_off()?;
        let service = service_for(lab, "made-after-the-cut", &lab.outside())?;
        let net = worker.net()?.with_timeout(Duration::from_millis(300));
        within(Duration::from_secs(10).saturating_sub(cut.elapsed()), "the new Service to work", || {
            reach(&net, Transport::Tcp, service.address(), "outside").map(drop)
        })
    })
}

fn server_in_use(node: &Node) -> Result<SocketAddr> {
    let report = local_report(node)?;
    let address: SocketAddr =
        report["api"]["address"].as_str().context("the agent has no API server")?.parse()?;
    if address.ip() != Family::V4.cluster_ip(1) {
        return Ok(address);
    }
    // The kernel knows where the ClusterIP led.
    let sockets = node.sh("ss -Htnp state established 'dport = :6443' | grep bootlace")?;
    Ok(sockets.split_whitespace().nth(3).context("no peer")?.parse()?)
}
