//! Other software undoes the agent's work, and the agent mends it or says why not.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Drift, Lab, Node, PORT, Run, Service, Transport, wait_for};

use super::clusters::{NATIVE, TUNNEL};
use crate::support::*;

/// Every way in and out of n2's pod.
fn await_traffic(lab: &Lab, service: SocketAddr) -> Result<()> {
    let pods = web_pods(lab)?;
    let (pod, host) = (pods[2].net()?, lab.node(2).net()?);
    wait_for("traffic to pass", || {
        ensure_mesh(&pods)?;
        reach(&pod, Transport::Tcp, (lab.internet().ip(), PORT), "internet")?;
        reach(&host, Transport::Tcp, pods[2].address(), &pods[2].name)?;
        reach(&host, Transport::Tcp, pods[0].address(), &pods[0].name)?;
        [&pod, &host].iter().try_for_each(|net| net.ask(Transport::Udp, service).map(drop))?;
        Ok(())
    })
}

fn web(lab: &Lab) -> Result<SocketAddr> {
    Ok(lab.apply_service(&Service::manifest("web"))?.address())
}

fn mends(lab: &Lab, node: &Node, drift: Drift, service: SocketAddr) -> Result<()> {
    let intact = drift.state(node)?;
    drift.inject(node)?;
    wait_for("the node to be as before", || {
        let state = drift.state(node)?;
        ensure!(state == intact, "it was\n{intact}and is\n{state}");
        Ok(())
    })
    .and_then(|()| await_traffic(lab, service))
    .with_context(|| format!("after {}", drift.title()))
}

#[test]
fn every_kind_of_drift_is_mended_by_the_same_agent() -> Result<()> {
    TUNNEL.alone(|lab| {
        let (node, service) = (lab.node(2), web(lab)?);
        let started = local_report(&node)?["startedAt"].take();
        Drift::ALL.into_iter().try_for_each(|drift| mends(lab, &node, drift, service))?;
        // Again at once, before the agent can watch the directories that it has just made.
        let intact = Drift::PinsDeleted.state(&node)?;
        for _ in 0..3 {
            Drift::PinsDeleted.inject(&node)?;
            wait_for("the pins", || {
                ensure!(Drift::PinsDeleted.state(&node)? == intact);
                Ok(())
            })?;
        }
        ensure!(local_report(&node)?["startedAt"] == started, "the agent restarted");

        // It pinned the very maps and links that are in use, and stored its pods again.
        crash(&node.agent()?)?;
        await_traffic(lab, service)?;
        let [pod] = lab.servers_on("healed", [2])?;
        ensure_mesh(&[&web_pods(lab)?[..], std::slice::from_ref(&pod)].concat())?;
        pod.delete()
    })
}

#[test]
fn an_agent_that_restarts_without_the_api_goes_on_mending() -> Result<()> {
    NATIVE.alone(|lab| {
        let (node, service) = (lab.node(2), web(lab)?);
        let (agent, gateways) =
            (node.agent()?, node.sh("ip -4 route show default; ip -6 route show default")?);
        let addresses = node.sh("ip -6 -brief address show dev eth0 scope global | awk '{print $3}'")?;
        node.net()?.nft(
            "add table inet cut; add chain inet cut in { type filter hook input priority 0; }; \
             add rule inet cut in tcp sport 6443 drop",
        )?;
        crash(&agent)?;

        node.sh("ip link set eth0 down; ip link set eth0 up")?;
        node.net()?.ip(&format!("address replace {} dev eth0 nodad", addresses.trim()))?;
        for route in gateways.lines() {
            node.net()?.ip(&format!("route replace {route}"))?;
        }
        await_traffic(lab, service).context("after the uplink went down and up")?;
        for drift in [Drift::RoutesFlushed, Drift::HostDeviceDeleted, Drift::PinsDeleted] {
            mends(lab, &node, drift, service)?;
        }
        await_failing_status(|| node.bootlace(), &["--local"], &["API server"])?;
        node.net()?.nft("delete table inet cut").map(drop)
    })
}

#[test]
fn pods_survive_a_wiped_or_full_run_directory() -> Result<()> {
    NATIVE.alone(|lab| {
        let (node, service) = (lab.node(2), web(lab)?);
        lab.stop_agents()?;
        node.sh("rm -r /run/bootlace; mkdir /run/bootlace; mount -t tmpfs -o size=4k full /run/bootlace")?;
        node.sh("head -c 4096 /dev/zero > /run/bootlace/filler")?;
        lab.start_agents()?;
        await_failing_status(|| node.bootlace(), &["--local"], &["/run/bootlace", "No space left"])?;
        await_traffic(lab, service)?;

        let [pod] = lab.servers_on("late", [2])?;
        crash(&node.agent()?)?;
        await_failing_status(|| node.bootlace(), &["--local"], &["/run/bootlace", "No space left"])?;
        ensure_mesh(&[&web_pods(lab)?[..], std::slice::from_ref(&pod)].concat())?;

        node.sh("mount -o remount,size=16m /run/bootlace; rm /run/bootlace/filler")?;
        wait_for("the agent to recover", || node.bootlace()?.args(["status", "--local"]).read())?;
        pod.delete()
    })
}
