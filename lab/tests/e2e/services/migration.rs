//! Bootlace beside other parts: kube-proxy, the `portmap` plugin and a mesh's sidecar.

use std::io::ErrorKind::{ConnectionRefused, PermissionDenied};
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Families, PORT, ProxyMode, Spec, wait_for};
use serde_json::json;

use super::addresses::{self, host_port_pod};
use super::fixture::Site;
use super::probe::{all_reach, connected, refused, served, served_over};
use super::sockets::peer_on_the_wire;
use super::{
    backends, checks, concurrently, conformance, flows, host, installed, kube_proxy, packets, pair, serially,
};
use crate::support::own_cluster;

#[test]
fn beside_kube_proxy_portmap_and_a_sidecar() -> Result<()> {
    own_cluster(Spec { kube_proxy: Some(ProxyMode::Iptables), ..pair(Families::Ipv4) }, |lab| {
        lab.nodes().iter().try_for_each(|node| node.install_cni_plugin("portmap"))?;
        let values = json!({"cni": {"chainingMode": "portmap"}});
        let mut cluster = installed(lab, &values)?;

        cluster.after_change = kube_proxy::sync_and_freeze;
        let checks = checks![
            a_sidecar_gets_the_services_address,
            portmap_serves_host_ports,
            conformance::pods_and_nodes_reach_pods,
            addresses::pods_leave_the_cluster_with_their_nodes_address,
            addresses::a_cluster_ip_keeps_a_pods_address,
            addresses::a_node_port_is_served_on_every_node,
            addresses::a_node_port_reaches_host_network_backends,
            addresses::a_load_balancer_address_is_served,
            a_service_without_backends_refuses,
            backends::external_policy_local_keeps_the_clients_address,
            backends::a_pod_reaches_itself_through_its_service,
            flows::a_udp_flow_moves_only_when_its_backend_leaves,
            packets::large_transfers_and_fragmented_datagrams_pass,
        ];
        serially(&cluster, checks)?;

        cluster.after_change = |_| Ok(());
        serially(
            &cluster,
            checks![kube_proxy_leaves_without_a_reset, host::a_link_local_dns_cache_on_the_node_is_reached],
        )
    })
}

fn portmap_serves_host_ports(site: Site) -> Result<()> {
    let ports = ["TCP", "UDP"].map(|protocol| json!({"hostPort": 7000, "protocol": protocol}));
    site.lab.start_pod(&host_port_pod("mapped", &ports))?;
    served(&site.everyone(), (site.node_ip(1), 7000).into(), &["mapped"])?;
    ensure!(
        site.lab.node(1).sh("iptables-save -t nat; nft list ruleset")?.contains("dport 7000"),
        "portmap wrote no rule"
    );
    ensure!(
        addresses::listed(site, 1)?.iter().all(|frontend| frontend["port"] != 7000),
        "Bootlace serves it too"
    );
    Ok(())
}

/// The host's datagrams meet kube-proxy's REJECT rule first, which fails the send.
fn a_service_without_backends_refuses(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "LoadBalancer"}), &[])?;
    for target in [web.cluster_ip(), web.node_port(1), web.node_port(2), web.load_balancer()] {
        refused(&site.pods(), target)?;
        if target != web.cluster_ip() {
            refused(&[&site.outside], target)?;
        }
        let [tcp, udp] = [Tcp, Udp].map(|it| site.host.net.ask(it, target).map_err(|error| error.kind()));
        ensure!(
            tcp == Err(ConnectionRefused) && matches!(udp, Err(ConnectionRefused | PermissionDenied)),
            "at {target} the host gets {tcp:?} and {udp:?}"
        );
    }
    Ok(())
}

/// A mesh redirects a pod's connections by the address that they were made to.
fn a_sidecar_gets_the_services_address(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far])?;
    served(&site.inside(), web.cluster_ip(), &["far"])?;
    site.pod.net.nft(&format!(
        "add table ip mesh; add chain ip mesh out {{ type nat hook output priority -100; }}; \
         add rule ip mesh out ip daddr {} tcp dport 80 redirect to {PORT}",
        web.cluster_ip().ip()
    ))?;
    served_over(&[Tcp], &[&site.pod], web.cluster_ip(), &["caller"])?;
    let peer = wait_for("a connection", || {
        peer_on_the_wire(&site.host, &site.host.net.connect(Tcp, web.cluster_ip())?)
    })?;
    ensure!(peer == SocketAddr::new(site.ip(&site.far), PORT), "the host's socket is connected to {peer}");
    Ok(())
}

fn kube_proxy_leaves_without_a_reset(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    kube_proxy::sync_and_freeze(&site)?;
    served(&site.everyone(), web.node_port(1), &["far"])?;
    let mut streams = connected(&site.inside(), Tcp, web.cluster_ip())?;
    streams.extend(connected(&site.everyone(), Tcp, web.node_port(1))?);
    let mut hosts_flow = connected(&[&site.host], Udp, web.cluster_ip())?;
    for node in site.lab.nodes() {
        node.stop("kube-proxy")?;
        node.sh("kube-proxy --cleanup")?;
    }
    all_reach(&mut streams, "far")?;

    // What kube-proxy translated keeps its backend until the command in docs/moving.md.
    web.set_backends(&[&site.near])?;
    served(&site.inside(), web.cluster_ip(), &["near"])?;
    all_reach(&mut hosts_flow, "far")?;
    site.lab.node(1).sh("conntrack --delete --proto udp --dst-nat")?;
    all_reach(&mut hosts_flow, "near")?;
    concurrently(&site, host::EVERY_PATH)
}
