//! LoadBalancer addresses, as a host on the nodes' link finds them by ARP and NDP.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Families, Family, Lab, Netns, Node, Run, Service, Spec, Transport, items, wait_for};
use serde_json::{Value, json};

use crate::support::*;

fn expose(lab: &Lab, app: &str, traffic_policy: &str) -> Result<Vec<IpAddr>> {
    let mut manifest = load_balancer(app);
    manifest["spec"]["externalTrafficPolicy"] = json!(traffic_policy);
    let addresses = assigned_addresses(lab, &manifest)?;
    ensure!(addresses.len() == 2, "a dual-stack Service got {addresses:?}");
    Ok(addresses)
}

/// Waits until exactly one running node announces `address`, and the outside host is served there.
fn await_holder(lab: &Lab, address: IpAddr) -> Result<Node<'_>> {
    wait_for(&format!("one node to serve {address}"), || {
        let announces = |report: Value| items(&report["announced"]).contains(&json!(address));
        let mut holders = lab.nodes();
        holders.retain(|node| node.is_on() && local_report(node).is_ok_and(announces));
        ensure!(holders.len() == 1, "{} nodes announce it", holders.len());
        lab.outside()
            .net()?
            .with_timeout(Duration::from_millis(200))
            .ask(Transport::Udp, (address, Service::PORT))?;
        Ok(holders.remove(0))
    })
}

#[test]
fn a_load_balancer_is_reached_through_an_agent_outage_and_a_node_failure() -> Result<()> {
    own_cluster(Spec { families: Families::Dual, ..Spec::default() }, |lab| {
        let pools = [Family::V4, Family::V6].map(|family| format!("{}-{}", family.lan(150), family.lan(159)));
        lab.install(&json!({"loadBalancer": {"pools": pools}}))?;
        lab.await_healthy()?;
        // None on n1, so that the API server's node is never the one to fail.
        lab.servers_on("local", [2, 3])?;
        lab.servers_on("anywhere", [1])?;
        let (local, anywhere) = (expose(lab, "local", "Local")?, expose(lab, "anywhere", "Cluster")?);

        let outside = lab.outside().net()?;
        let answering = |addresses: &[IpAddr]| -> Result<Vec<String>> {
            outside.ip("neighbour flush dev eth0")?;
            addresses
                .iter()
                .map(|address| Ok(outside.ask(Transport::Tcp, (*address, Service::PORT))?.server))
                .collect()
        };
        for address in local.iter().chain(&anywhere) {
            let holder = await_holder(lab, *address)?;
            assert!(!(local.contains(address) && holder.is_server()), "n1 has no backend for {address}");
        }
        assert_eq!(outside.ask(Transport::Tcp, (local[0], Service::PORT))?.source(), lab.outside().ip());

        let balancer = lab.internet().net()?;
        let port =
            lab.api()?.get("/api/v1/namespaces/default/services/local")?["spec"]["healthCheckNodePort"]
                .take();
        let port: u16 = serde_json::from_value(port)?;
        let health = || [1, 2].map(|node| health_check(&balancer, (lab.node(node).ip(), port)).ok());

        // Under the Local policy the pod that answers tells which node did.
        let before = answering(&local)?;
        lab.stop_agents()?;
        assert_eq!((answering(&local)?, health()), (before.clone(), [Some(503), Some(200)]));
        lab.start_agents()?;
        lab.await_healthy()?;
        assert_eq!((answering(&local)?, health()), (before, [Some(503), Some(200)]));

        let first = await_holder(lab, local[0])?;
        let second = lab.node(5 - first.number);
        lab.kubectl()?.args(["cordon", &first.name]).read()?;
        local.iter().try_for_each(|address| await_move(lab, *address, &second))?;
        lab.kubectl()?.args(["uncordon", &first.name]).read()?;
        assert_eq!(metric(&second, &format!(r#"bootlace_l2_announced{{address="{}"}}"#, local[0]))?, 1);

        second.power_off()?;
        local.iter().try_for_each(|address| await_move(lab, *address, &first))?;
        anywhere.iter().try_for_each(|address| await_holder(lab, *address).map(drop))?;
        second.power_on()?;
        wait_for("the node to be back", || second.bootlace()?.args(["status", "--local"]).read())?;
        lab.await_healthy()?;
        local.iter().try_for_each(|address| {
            ensure!(await_holder(lab, *address)?.name == first.name);
            Ok(())
        })?;

        outside.ip(&format!("address add {}/32 dev eth0", anywhere[0]))?;
        await_failing_status(
            || lab.bootlace(),
            &[],
            &[&format!("02:00:00:00:00:c8 claims the LoadBalancer address {}", anywhere[0])],
        )
    })
}

fn await_move(lab: &Lab, address: IpAddr, to: &Node) -> Result<()> {
    wait_for(&format!("{address} to move to {}", to.name), || {
        ensure!(await_holder(lab, address)?.name == to.name);
        Ok(())
    })
}

fn health_check(from: &Netns, target: (IpAddr, u16)) -> Result<u16> {
    let (mut socket, mut response) = (from.connect(Transport::Tcp, target)?.socket, String::new());
    socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: node\r\n\r\n")?;
    socket.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("no body")?;
    ensure!(serde_json::from_str::<Value>(body)?["service"]["name"] == "local", "{response}");
    Ok(head.split(' ').nth(1).context("no status")?.parse()?)
}
