//! The Kubernetes conformance tests that exercise a datapath. As there, the endpoint controller writes the
//! slices, except where the test is about slices.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use anyhow::{Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{PORT, Service, wait_for};
use serde_json::{Value, json};

use super::addresses::{host_port_pod, loopback};
use super::backends::sticks;
use super::fixture::{SECOND_PORT, Site, family_name};
use super::probe::{refused, seen_as, served, served_over, settles, silent};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    pods_and_nodes_reach_pods,
    a_service_serves_a_basic_endpoint,
    a_service_serves_multiport_endpoints,
    one_port_serves_two_protocols_apart,
    session_affinity_works_and_can_be_switched,
    a_service_changes_to_and_from_external_name,
    several_slices_hold_several_ports_and_addresses,
    host_ports_differ_by_address_and_protocol,
    the_api_server_proxies_to_a_pod_and_a_service,
];

pub fn pods_and_nodes_reach_pods(site: Site) -> Result<()> {
    for pod in [&site.near, &site.far] {
        let target = SocketAddr::new(site.ip(pod), PORT);
        served(&site.inside(), target, &[&pod.name])?;
        seen_as(&site.pods(), target, site.ip(&site.caller))?;
    }
    Ok(())
}

fn a_service_serves_a_basic_endpoint(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({"spec": {"type": "NodePort"}}))?;
    web.select(&[])?;
    for (pod, selected, servers) in [
        (&site.near, true, &["near"][..]),
        (&site.far, true, &["near", "far"]),
        (&site.near, false, &["far"]),
    ] {
        web.label(pod, selected)?;
        served(&site.inside(), web.cluster_ip(), servers)?;
        served(&site.everyone(), web.node_port(2), servers)?;
    }
    web.label(&site.far, false)?;
    refused(&site.inside(), web.cluster_ip())
}

fn two_ports() -> Value {
    json!([{"name": "first", "port": 80, "targetPort": PORT}, {"name": "second", "port": 81, "targetPort": SECOND_PORT}])
}

fn a_service_serves_multiport_endpoints(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({"spec": {"ports": two_ports()}}))?;
    web.select(&[&site.far])?;
    served_over(&[Tcp], &site.inside(), web.cluster_ip(), &["far"])?;
    served_over(&[Tcp], &site.inside(), (web.cluster_ip().ip(), 81).into(), &["far-second"])
}

fn one_port_serves_two_protocols_apart(site: Site) -> Result<()> {
    let tcp = json!({"name": "tcp", "protocol": "TCP", "port": Service::PORT, "targetPort": PORT});
    let udp = json!({"name": "udp", "protocol": "UDP", "port": Service::PORT, "targetPort": SECOND_PORT});
    let mut web = site.bare_service(json!({"spec": {"ports": [tcp, udp]}}))?;
    web.select(&[&site.far])?;
    served_over(&[Tcp], &site.inside(), web.cluster_ip(), &["far"])?;
    served_over(&[Udp], &site.inside(), web.cluster_ip(), &["far-second"])?;

    for (port, kept, gone, server) in [(tcp, Tcp, Udp, "far"), (udp, Udp, Tcp, "far-second")] {
        web.change(json!({"spec": {"ports": [port]}}))?;
        served_over(&[kept], &site.inside(), web.cluster_ip(), &[server])?;
        settles("the other protocol to go", || {
            ensure!(site.inside().iter().all(|client| client.ask(gone, web.cluster_ip()).is_err()));
            Ok(())
        })?;
    }
    Ok(())
}

fn session_affinity_works_and_can_be_switched(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({"spec": {"type": "NodePort"}}))?;
    web.select(&[&site.near, &site.far])?;
    let spreads = |targets: [SocketAddr; 2]| {
        served(&site.inside(), targets[0], &["near", "far"])?;
        served(&site.everyone(), targets[1], &["near", "far"])
    };
    let targets = [web.cluster_ip(), web.node_port(1)];
    spreads(targets)?;

    web.change(json!({"spec": {"sessionAffinity": "ClientIP"}}))?;
    sticks(&site.inside(), targets[0])?;
    sticks(&site.everyone(), targets[1])?;
    web.change(json!({"spec": {"sessionAffinity": "None", "sessionAffinityConfig": null}}))?;
    spreads(targets)
}

fn a_service_changes_to_and_from_external_name(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({}))?;
    web.select(&[&site.far])?;
    served(&site.inside(), web.cluster_ip(), &["far"])?;
    for kind in ["NodePort", "ClusterIP"] {
        let old_ip = web.cluster_ip();
        let old_port = (web.object["spec"]["type"] == "NodePort").then(|| web.node_port(1));
        web.change(json!({"spec": {"type": "ExternalName", "externalName": "example.com"}}))?;
        silent(&site.inside(), old_ip)?;
        old_port.map_or(Ok(()), |port| refused(&site.everyone(), port))?;

        web.change(
            json!({"spec": {"type": kind, "externalName": null, "ipFamilies": [family_name(site.family)]}}),
        )?;
        served(&site.inside(), web.cluster_ip(), &["far"])?;
        if kind == "NodePort" {
            // On an update, the API server gives each protocol a port of its own.
            served_over(&[Tcp], &site.everyone(), web.node_port(1), &["far"])?;
        }
    }
    Ok(())
}

fn several_slices_hold_several_ports_and_addresses(site: Site) -> Result<()> {
    let web = site.bare_service(json!({"spec": {"ports": two_ports()}}))?;
    let second = SocketAddr::new(web.cluster_ip().ip(), 81);
    web.set_slice("a", json!([{"name": "first", "port": PORT}]), &[site.endpoint(&site.far)])?;
    web.set_slice("b", json!([{"name": "second", "port": SECOND_PORT}]), &[site.endpoint(&site.far)])?;
    served_over(&[Tcp], &site.inside(), web.cluster_ip(), &["far"])?;
    served_over(&[Tcp], &site.inside(), second, &["far-second"])?;

    web.set_slice("c", json!([{"name": "second", "port": PORT}]), &[site.endpoint(&site.near)])?;
    served_over(&[Tcp], &site.inside(), second, &["far-second", "near"])?;
    served_over(&[Tcp], &site.inside(), web.cluster_ip(), &["far"])
}

fn host_ports_differ_by_address_and_protocol(site: Site) -> Result<()> {
    let (port, node) = (7000 + u16::from(site.fresh_number()), site.node_ip(1));
    let claims = [(loopback(site.family), "TCP", Tcp), (node, "TCP", Tcp), (node, "UDP", Udp)];
    let manifests: Vec<_> = (claims.iter().enumerate())
        .map(|(position, (address, protocol, _))| {
            let claim = json!({"hostIP": address, "hostPort": port, "protocol": protocol});
            host_port_pod(&format!("port-{port}-{position}"), &[claim])
        })
        .collect();
    for (pod, (address, _, transport)) in site.lab.start_pods(&manifests)?.iter().zip(claims) {
        let clients = if address.is_loopback() { &[&site.host][..] } else { &site.everyone() };
        served_over(&[transport], clients, (address, port).into(), &[&pod.name])?;
    }
    // The node's other addresses are not claimed.
    refused(&site.inside(), (site.gateway_ip(1)?, port).into())
}

fn the_api_server_proxies_to_a_pod_and_a_service(site: Site) -> Result<()> {
    let listener = site.far.net()?.run(|| Ok(TcpListener::bind("[::]:0")?))?;
    let port = listener.local_addr()?.port();
    let mut web = site.bare_service(json!({"spec": {"ports": [{"port": 80, "targetPort": port}]}}))?;
    web.select(&[&site.far])?;
    let paths = [format!("{}:{port}/proxy/", site.far.api_path()), format!("{}:80/proxy/", web.path())];
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nfar");
        }
    });
    for path in paths {
        let page = wait_for(&path, || site.api.get(&path))?;
        ensure!(page == "far", "{path} gave {page}");
    }
    Ok(())
}
