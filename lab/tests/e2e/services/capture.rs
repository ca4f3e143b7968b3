//! With default values, a tenant captures no address or port that is someone else's.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bootlace_lab::PORT;
use serde_json::json;

use super::addresses::{host_port_pod, listed, on_the_servers_port};
use super::fixture::Site;
use super::probe::served;
use super::{Check, checks};
use crate::support::await_warning;

pub const CHECKS: &[Check] = checks![
    a_foreign_external_ip_is_served_only_to_packets_from_the_network,
    a_host_ip_is_served_while_the_node_has_it,
    the_api_servers_port_is_refused,
];

fn a_foreign_external_ip_is_served_only_to_packets_from_the_network(site: Site) -> Result<()> {
    let target = SocketAddr::new(site.fresh_internet_ip()?, PORT);
    site.outside.net.ip(&format!("route add {} via {}", target.ip(), site.node_ip(1)))?;
    let web =
        site.service(json!({"externalIPs": [target.ip()], "ports": on_the_servers_port()}), &[&site.far])?;
    served(&[&site.outside], target, &["far"])?;
    served(&site.inside(), target, &["internet"])?;
    await_warning(site.lab, &[&web.name, "externalIPs.allowedCIDRs"]).map(drop)
}

fn a_host_ip_is_served_while_the_node_has_it(site: Site) -> Result<()> {
    let target = SocketAddr::new(site.fresh_internet_ip()?, PORT);
    let ports =
        ["TCP", "UDP"].map(|protocol| json!({"hostIP": target.ip(), "hostPort": PORT, "protocol": protocol}));
    site.lab.start_pod(&host_port_pod("taker", &ports))?;
    let event = await_warning(site.lab, &["Pod default/taker", "does not have that address"])?;
    ensure!(event["involvedObject"]["kind"] == "Pod", "{event}");
    served(&site.inside(), target, &["internet"])?;

    for (change, server) in [("add", "taker"), ("delete", "internet")] {
        site.host.net.ip(&format!("address {change} {} dev lo", target.ip()))?;
        served(&site.inside(), target, &[server])?;
    }
    Ok(())
}

fn the_api_servers_port_is_refused(site: Site) -> Result<()> {
    let web =
        site.bare_service(json!({"spec": {"externalIPs": [site.node_ip(1)], "ports": [{"port": 6443}]}}))?;
    await_warning(site.lab, &[&web.name, "reserved for the API server"])?;
    served(&[&site.host], site.service(json!({}), &[&site.far])?.cluster_ip(), &["far"])?;
    let held = listed(site, 1)?;
    ensure!(held.iter().all(|frontend| frontend["address"] != json!(site.node_ip(1))), "n1 holds {held:?}");
    Ok(())
}
