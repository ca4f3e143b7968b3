//! LoadBalancer addresses, as a host on the nodes' link finds them by ARP and NDP.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bootlace_lab::{Families, Family, Lab, Node, Service, Spec, Transport, items, wait_for};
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

        // Under the Local policy the pod that answers tells which node did.
        let before = answering(&local)?;
        lab.stop_agents()?;
        assert_eq!(answering(&local)?, before);
        lab.start_agents()?;
        lab.await_healthy()?;
        assert_eq!(answering(&local)?, before);

        for address in &local {
            let holder = await_holder(lab, *address)?;
            holder.power_off()?;
            let failed = Instant::now();
            await_holder(lab, *address)?;
            eprintln!("{address} moved in {:?}", failed.elapsed());
            anywhere.iter().try_for_each(|address| await_holder(lab, *address).map(drop))?;
            if *address == local[0] {
                holder.power_on()?;
                lab.await_healthy()?;
                wait_for("the address to return", || {
                    ensure!(await_holder(lab, *address)?.name == holder.name);
                    Ok(())
                })?;
            }
        }
        Ok(())
    })
}
