//! Where pod CIDRs come from, and that none takes addresses from the network around it.

use anyhow::Result;
use bootlace_lab::{Lab, PORT, Pod, Spec, Transport, wait_for};
use ipnet::IpNet;
use serde_json::json;

use crate::support::*;

#[test]
fn without_pod_cidrs_status_asks_for_a_pool_and_the_pool_works() -> Result<()> {
    own_cluster(Spec { nodes: 2, assign_pod_cidrs: false, ..Spec::default() }, |lab| {
        lab.install(&json!({}))?;
        await_failing_status(|| lab.bootlace(), &[], &["podCIDR", "ipam.pool"])?;
        assert!(lab.node(2).ensure_ready().is_err());

        let pool: IpNet = "10.99.0.0/16".parse()?;
        lab.upgrade(&json!({"ipam": {"pool": [pool]}}))?;
        lab.add_node()?;
        lab.await_healthy()?;
        let pods = lab.servers_on("app", [1, 2, 3])?;
        assert!(pods.iter().all(|pod| pool.contains(&pod.ip())));
        ensure_mesh(&pods)?;
        a_node_that_turns_up_inside_a_cidr_in_use_keeps_its_address(lab, &pods)
    })
}

#[test]
fn a_pod_cidr_that_covers_the_nodes_network_is_refused() -> Result<()> {
    own_cluster(Spec { nodes: 2, assign_pod_cidrs: false, ..Spec::default() }, |lab| {
        let (safe, unsafe_, cidr) = (lab.node(1), lab.node(2), "172.30.0.0/25");
        for (node, cidr) in [(&safe, "10.42.0.0/24"), (&unsafe_, cidr)] {
            lab.api()?.patch(&node.api_path(), &json!({"spec": {"podCIDR": cidr, "podCIDRs": [cidr]}}))?;
        }
        lab.install(&json!({}))?;

        let event = await_warning(lab, &[cidr, "172.30.0.0/24"])?;
        assert_eq!(event["involvedObject"]["kind"], "Node");
        await_failing_status(|| lab.bootlace(), &[], &[cidr, "172.30.0.0/24"])?;
        wait_for("the other node to be Ready", || safe.ensure_ready())?;
        assert!(unsafe_.ensure_ready().is_err());
        assert_eq!(unsafe_.condition("NetworkUnavailable")?["status"], "True");
        // The binary comes at once, but the config only with a datapath.
        assert_eq!(unsafe_.sh("ls /etc/cni/net.d; test -x /opt/cni/bin/bootlace")?, "");

        // An address inside the refused CIDR is still on the LAN, for both nodes and for pods.
        let ([pod], neighbour) = (lab.servers_on("app", [1])?, lab.spec.families.primary().lan(100));
        lab.outside().net()?.ip(&format!("address add {neighbour}/24 dev eth0"))?;
        for net in [safe.net()?, unsafe_.net()?, pod.net()?] {
            assert!(!net.ip("route show table all")?.contains(cidr));
            reach(&net, Transport::Tcp, (neighbour, PORT), "outside")?;
        }
        Ok(())
    })
}

fn a_node_that_turns_up_inside_a_cidr_in_use_keeps_its_address(lab: &Lab, pods: &[Pod]) -> Result<()> {
    let (owner, cidr) = (lab.node(2), lab.node(2).pod_cidrs()?[0]);
    let address = cidr.hosts().last().unwrap();
    register_behind_the_gateway(lab, address)?;

    let (cidr, shown) = (cidr.to_string(), address.to_string());
    await_warning(lab, &[&cidr, &shown])?;
    await_failing_status(|| owner.bootlace(), &["--local"], &[&cidr, &shown])?;
    for pod in pods {
        for net in [pod.node.net()?, pod.net()?] {
            wait_for("a host route", || reach(&net, Transport::Tcp, (address, PORT), "internet"))?;
        }
    }
    owner.ensure_ready()?;
    ensure_mesh(pods)
}

/// Gives the internet host another address, and registers it as a Node with that address.
fn register_behind_the_gateway(lab: &Lab, address: std::net::IpAddr) -> Result<()> {
    lab.internet().net()?.add_address(address, "eth0")?;
    lab.switch().net()?.ip(&format!("route add {address} via {}", lab.internet().ip()))?;
    let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "latecomer"}, "status": status});
    lab.api()?.post("/api/v1/nodes", &node).map(drop)
}
