//! The steps in the browser.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use bootlace_lab::{Browser, Lab, Run, Service, Transport, wait_for};
use serde_json::json;

use crate::shared::spoofing::{TUNNEL_PORT, vxlan};
use crate::support::*;

const PROBE_PORT: u16 = 9747;

/// Whether a real probe was dropped depends on the nodes' timing, so one more comes from a peer that is unknown.
pub fn probes_raise_no_alarm(lab: &Lab, browser: &mut Browser) -> Result<()> {
    let node = lab.node(1);
    let mac = link(&node.net()?, "lace_vxlan")?["address"].take();
    let gateway = node.pod_cidrs()?[0].hosts().next().unwrap();
    let peer = lab.outside().net()?.run(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    for port in [PROBE_PORT, 9000] {
        let to = SocketAddr::new(gateway, port);
        let frame = vxlan(mac.as_str().unwrap_or_default(), [10, 42, 9, 1].into(), to, "ping")?;
        peer.send_to(&frame, (node.ip(), TUNNEL_PORT))?;
    }
    browser.fill("#text", "")?;
    ["Tab", "d"].into_iter().try_for_each(|key| browser.press(key))?;
    browser.await_text("#rows tr.dropped", &["UDP 9000"])?;
    let drops = browser.texts("#rows tr.dropped")?;
    ensure!(drops.len() == 1, "{drops:#?}");
    browser.press("Home")
}

pub fn a_node_ports_connections_count_once(lab: &Lab, browser: &mut Browser) -> Result<()> {
    let [backend] = lab.servers_on("web", [1])?;
    let mut manifest = Service::manifest("web");
    manifest["spec"]["type"] = "NodePort".into();
    let mut service = lab.apply_service(&manifest)?;
    let port: u16 = serde_json::from_value(service.object["spec"]["ports"][0]["nodePort"].take())?;
    // A trial connection would be counted.
    for node in lab.nodes() {
        wait_for("the node to have the backend", || {
            ensure!(node.bootlace()?.arg("services").read()?.contains(&format!("{}:", backend.ip())));
            Ok(())
        })?;
    }
    for node in [1, 2, 2, 2] {
        lab.outside().net()?.ask(Transport::Tcp, (lab.node(node).ip(), port))?;
    }

    browser.click("#chatter", "")?;
    browser.click(".box.workload", "web-0")?;
    // Each SYN-ACK, and each SYN on each node that it passed.
    browser.fill("#text", "syn")?;
    browser.await_text("#flow-count", &["11 flows"])?;
    browser.reload()?;
    let details = browser.await_text("#details", &["begun"])?;
    ensure!(details.contains("\n4 connections begun · serves 8080/TCP"), "{details}");
    browser.press("Escape")
}

pub fn addresses_have_their_announcers(lab: &Lab, browser: &mut Browser) -> Result<()> {
    for (name, pool) in [("near", "default"), ("far", "routed")] {
        let mut service = load_balancer(name);
        service["metadata"]["annotations"] = json!({"bootlace.io/pool": pool});
        service["spec"]["selector"]["app"] = "web".into();
        assigned_addresses(lab, &service)?;
    }
    lab.apply_service(&load_balancer("late"))?;

    browser.click("#show-addresses", "")?;
    for (table, words) in [
        ("vips", &["172.30.0.100", "n1 healthy", "Held"][..]),
        ("balancers", &["172.30.0.150", "default/near 80/TCP, 80/UDP", "by ARP", "Announced"]),
        ("balancers", &["203.0.113.7", "default/far", "n1, n2 by BGP", "Announced"]),
        ("balancers", &["default/late", "No address", "free"]),
        ("sessions", &["n2", "172.30.0.254", "1 route BFD up", "Established"]),
        ("sessions", &["n2", "172.30.0.200", "Down", "Fix"]),
    ] {
        browser.await_text(&format!("#{table} tr"), words)?;
    }
    browser.screenshot("real-addresses")
}

pub fn an_api_outage_leaves_the_last_known_nodes(lab: &Lab, browser: &mut Browser) -> Result<()> {
    browser.click("#show-nodes", "")?;
    lab.node(1).stop("kube-apiserver")?;
    browser.await_text("#pulse", &["No flows"])?;
    let page =
        browser.await_text("body", &["The API server is down", "2 nodes, as last known", "172.30.0.2"])?;
    ensure!(!page.contains("os error"), "{page}");
    browser.screenshot("real-api-down")?;

    lab.node(1).start("kube-apiserver")?;
    browser.await_text("#nodes-shown", &["2 nodes, unhealthy ones first"]).map(drop)
}
