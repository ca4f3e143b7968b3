//! `routingMode: auto`: native where that is proven, the tunnel where it is not.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Connection, Families, Family, Lab, Node, PORT, Run, Spec, Transport, items, wait_for};
use serde_json::json;

use crate::support::*;

fn await_path(from: &Node, path: &str, why: &str) -> Result<()> {
    wait_for(&format!("{} to use the {path} path", from.name), || {
        let report = local_report(from)?;
        let peer = items(&report["peers"]).first().context("no peer")?;
        ensure!(peer["path"] == path && peer["why"] == why, "{peer}");
        Ok(())
    })
}

/// What a cloud controller does: `verb` is `add` or `delete`.
fn cloud_route(lab: &Lab, verb: &str, node: &Node) -> Result<()> {
    for cidr in node.pod_cidrs()? {
        lab.switch()
            .net()?
            .ip(&format!("route {verb} {cidr} via {}", node.ip_in(Family::of(cidr.addr()))))?;
    }
    Ok(())
}

/// Between pod addresses, it passes only the connections whose start it has seen in both directions.
fn add_stateful_firewall(lab: &Lab) -> Result<()> {
    let [v4, v6] = [Family::V4, Family::V6].map(Family::pod_range);
    let rules = format!(
        "add table inet stateful; add chain inet stateful pods; \
         add chain inet stateful through {{ type filter hook forward priority 10; }}; \
         add rule inet stateful through ip saddr {v4} jump pods; \
         add rule inet stateful through ip6 saddr {v6} jump pods; \
         add rule inet stateful pods ct state invalid drop; \
         add rule inet stateful pods ct state new tcp flags != syn drop"
    );
    lab.switch().net()?.nft(&rules).map(drop)
}

fn carry(streams: &mut [Connection]) -> Result<()> {
    Ok(streams.iter_mut().try_for_each(|stream| stream.exchange(&[0; 5000]).map(drop))?)
}

#[test]
fn a_missing_cloud_route_costs_speed_and_no_connection() -> Result<()> {
    let like_hetzner =
        Spec { nodes: 2, families: Families::Dual, routed: true, mtu: 1450, ..Spec::default() };
    own_cluster(like_hetzner, |lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        // Each direction is chosen alone, which the strictest filter must not mind.
        lab.nodes().iter().try_for_each(|node| node.net()?.sysctl("ipv4/conf/all/rp_filter", "1"))?;
        add_stateful_firewall(lab)?;
        lab.install(&json!({}))?;
        lab.await_healthy()?;
        let [client, server] = lab.servers_on("web", [1, 2])?;
        await_path(&n1, "tunnel", "native probes are lost")?;

        let connect = || {
            let mut streams = Vec::new();
            for net in [client.net()?, n1.net()?] {
                for family in [Family::V4, Family::V6] {
                    let patient = net.with_timeout(std::time::Duration::from_secs(60));
                    streams.push(patient.connect(Transport::Tcp, (server.ip_in(family)?, PORT))?);
                }
            }
            anyhow::Ok(streams)
        };
        let mut streams = connect()?;
        carry(&mut streams)?;

        lab.nodes().iter().try_for_each(|node| cloud_route(lab, "add", node))?;
        lab.nodes().iter().try_for_each(|node| await_path(node, "native", "full-size native probes pass"))?;
        // The probes of the tunnel are shorter.
        let tunnelled =
            Counter::new(lab.switch().net()?, "inet", "forward", &["udp dport 8472 udp length > 500"])?;
        let mut native = connect()?;
        carry(&mut native)?;
        assert_eq!(tunnelled.packets()?, 0);
        streams.extend(native);
        carry(&mut streams)?;

        cloud_route(lab, "delete", &n2)?;
        let removed = Instant::now();
        await_path(&n1, "tunnel", "the native path stopped working")?;
        eprintln!("fell back to the tunnel in {:?}", removed.elapsed());
        carry(&mut streams)?;
        wait_for("status to name the lost path", || {
            let status = lab.bootlace()?.arg("status").read()?;
            ensure!(status.contains("the native path to node n2 stopped working"), "{status}");
            Ok(())
        })?;

        // The firewall has seen the start of some of these, and must not see them again after a gap.
        cloud_route(lab, "add", &n2)?;
        await_path(&n1, "native", "full-size native probes pass")?;
        carry(&mut streams)?;

        lab.switch().net()?.nft("add rule inet stateful pods meta l4proto tcp drop")?;
        lab.nodes()
            .iter()
            .try_for_each(|node| await_path(node, "tunnel", "the native path stopped working"))?;
        ensure_mesh(&[client, server])
    })
}
