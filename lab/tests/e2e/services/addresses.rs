//! Each kind of address at which a Service or a pod is reached.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Family, PORT, Pod, Run, Service, items};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::fixture::{Site, Web, load_balancer_ip, merged};
use super::probe::{Client, all_reach, connected, refused, seen_as, served, served_over, settles, silent};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    pods_leave_the_cluster_with_their_nodes_address,
    a_cluster_ip_keeps_a_pods_address,
    a_cluster_ip_reaches_host_network_backends,
    a_service_has_an_address_in_each_family,
    a_node_port_is_served_on_every_node,
    a_node_port_reaches_host_network_backends,
    the_host_reaches_a_node_port_on_loopback,
    a_load_balancer_address_is_served,
    a_proxying_load_balancer_is_not_bypassed,
    source_ranges_shut_out_everyone_else_nodes_included,
    the_health_check_counts_only_ready_local_endpoints,
    external_ips_are_served_only_inside_the_allowed_ranges,
    a_nodes_address_as_external_ip_gives_up_only_that_port,
    a_host_port_follows_its_pod,
    another_proxys_service_is_left_alone,
    headless_and_external_name_services_are_left_alone,
    a_service_without_backends_refuses_at_once,
    an_undefined_port_of_a_cluster_ip_is_refused_and_counted,
    the_services_command_shows_what_the_maps_hold,
];

pub fn pods_leave_the_cluster_with_their_nodes_address(site: Site) -> Result<()> {
    let internet = SocketAddr::new(site.lab.internet().ip_in(site.family), PORT);
    served(&site.pods(), internet, &["internet"])?;
    seen_as(&site.pods(), internet, site.node_ip(1))
}

pub fn a_cluster_ip_keeps_a_pods_address(site: Site) -> Result<()> {
    for backend in [&site.near, &site.far] {
        let web = site.service(json!({}), &[backend])?;
        served(&site.inside(), web.cluster_ip(), &[&backend.name])?;
        seen_as(&site.pods(), web.cluster_ip(), site.ip(&site.caller))?;
    }
    Ok(())
}

pub fn a_cluster_ip_reaches_host_network_backends(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far_host])?;
    served(&site.inside(), web.cluster_ip(), &["far-host"])?;
    seen_as(&[&site.host], web.cluster_ip(), site.node_ip(1))?;
    let beside_it = [
        Client::new("its own node", site.lab.node(2).net()?),
        Client::new("a pod on its node", site.far.net()?),
        Client::new("a pod on its node without socket hooks", site.far.net()?.unhooked()),
    ];
    served(&beside_it.each_ref(), web.cluster_ip(), &["far-host"])
}

fn a_service_has_an_address_in_each_family(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({"spec": {"ipFamilyPolicy": "PreferDualStack"}}))?;
    web.select(&[&site.far])?;
    let addresses: Vec<IpAddr> = serde_json::from_value(web.object["spec"]["clusterIPs"].clone())?;
    ensure!(addresses.len() == site.lab.spec.families.all().len(), "it has {addresses:?}");
    addresses.into_iter().try_for_each(|ip| served(&site.inside(), (ip, Service::PORT).into(), &["far"]))
}

pub fn a_node_port_is_served_on_every_node(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    served(&site.everyone(), web.node_port(1), &["far"])?;
    served(&site.everyone(), web.node_port(2), &["far"])?;
    seen_as(&[&site.outside], web.node_port(1), site.gateway_ip(1)?)?;
    seen_as(&[&site.outside], web.node_port(2), site.outside_ip())
}

pub fn a_node_port_reaches_host_network_backends(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far_host])?;
    served(&site.everyone(), web.node_port(1), &["far-host"])?;
    served(&site.everyone(), web.node_port(2), &["far-host"])?;
    seen_as(&[&site.outside], web.node_port(1), site.node_ip(1))
}

pub fn loopback(family: Family) -> IpAddr {
    if family == Family::V4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

fn the_host_reaches_a_node_port_on_loopback(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.near, &site.far])?;
    let target = SocketAddr::new(loopback(site.family), web.node_port(1).port());
    served_over(&[Tcp], &[&site.host], target, &["near", "far"])?;
    // A pod's loopback is its own.
    refused(&site.pods(), target)
}

pub fn a_load_balancer_address_is_served(site: Site) -> Result<()> {
    let spec = json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false});
    let web = site.service(spec, &[&site.near, &site.far, &site.far_host])?;
    served(&site.everyone(), web.load_balancer(), &["near", "far", "far-host"])
}

/// The ports of a Service that would capture the test server of the host beyond the gateway.
pub fn on_the_servers_port() -> Value {
    json!([{"name": "tcp", "protocol": "TCP", "port": PORT}, {"name": "udp", "protocol": "UDP", "port": PORT}])
}

fn a_proxying_load_balancer_is_not_bypassed(site: Site) -> Result<()> {
    let balancer = SocketAddr::new(site.fresh_internet_ip()?, PORT);
    let web = site.service(json!({"type": "LoadBalancer", "ports": on_the_servers_port()}), &[&site.far])?;
    web.set_ingress(json!({"ip": balancer.ip(), "ipMode": "VIP"}))?;
    served(&site.inside(), balancer, &["far"])?;
    web.set_ingress(json!({"ip": balancer.ip(), "ipMode": "Proxy"}))?;
    served(&site.inside(), balancer, &["internet"])
}

fn source_ranges_shut_out_everyone_else_nodes_included(site: Site) -> Result<()> {
    let only =
        |client: IpAddr| json!({"type": "LoadBalancer", "loadBalancerSourceRanges": [IpNet::from(client)]});
    let mut web = site.service(only(site.outside_ip()), &[&site.far])?;
    served(&[&site.outside], web.load_balancer(), &["far"])?;
    silent(&site.inside(), web.load_balancer())?;
    // The ranges are about the balancer's address alone.
    served(&site.everyone(), web.node_port(1), &["far"])?;

    web.change(json!({"spec": only(site.ip(&site.caller))}))?;
    served(&site.pods(), web.load_balancer(), &["far"])?;
    silent(&[&site.outside, &site.host], web.load_balancer())?;

    web.change(json!({"spec": only(site.node_ip(1))}))?;
    served(&[&site.host], web.load_balancer(), &["far"])
}

/// Asks as a cloud's load balancer does, and expects this many local endpoints.
fn health_check_says(site: Site, web: &Web, node: u8, endpoints: u64) -> Result<()> {
    settles(&format!("the health check on n{node} to count {endpoints}"), || {
        let mut socket = site.outside.net.connect(Tcp, web.health_check(node))?.socket;
        socket.write_all(b"GET /healthz HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n")?;
        let mut reply = String::new();
        socket.read_to_string(&mut reply)?;
        let (head, body) = reply.split_once("\r\n\r\n").context("not HTTP")?;
        let body: Value = serde_json::from_str(body)?;
        let status = if endpoints > 0 { "HTTP/1.1 200" } else { "HTTP/1.1 503" };
        let counted = body["localEndpoints"] == endpoints && body["service"]["name"] == *web.name;
        ensure!(head.starts_with(status) && counted, "it says {reply}");
        Ok(())
    })
}

fn the_health_check_counts_only_ready_local_endpoints(site: Site) -> Result<()> {
    let web =
        site.service(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}), &[&site.near])?;
    health_check_says(site, &web, 1, 1)?;
    health_check_says(site, &web, 2, 0)?;

    // The balancer is told to leave, and what it still sends is served.
    let draining = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    web.set_endpoints(&[merged(site.endpoint(&site.near), draining), site.endpoint(&site.far)])?;
    health_check_says(site, &web, 1, 0)?;
    health_check_says(site, &web, 2, 1)?;
    served(&[&site.outside], web.load_balancer(), &["near"])?;

    site.api.delete(&web.path())?;
    refused(&[&site.outside], web.health_check(1))
}

fn external_ips_are_served_only_inside_the_allowed_ranges(site: Site) -> Result<()> {
    let (ours, theirs) = (load_balancer_ip(site.family, site.fresh_number()), site.fresh_internet_ip()?);
    site.service(json!({"externalIPs": [theirs, ours], "ports": on_the_servers_port()}), &[&site.far])?;
    served(&site.everyone(), (ours, PORT).into(), &["far"])?;
    served(&site.inside(), (theirs, PORT).into(), &["internet"])
}

fn a_nodes_address_as_external_ip_gives_up_only_that_port(site: Site) -> Result<()> {
    let node = site.node_ip(2);
    site.service(json!({"externalIPs": [node]}), &[&site.near])?;
    served(&site.everyone(), (node, Service::PORT).into(), &["near"])?;
    served(&site.everyone(), (node, PORT).into(), &["far-host"])
}

/// A pod on n1 with these entries in its `ports`, each leading to the test server.
pub fn host_port_pod(name: &str, ports: &[Value]) -> Value {
    let mut pod = Pod::manifest(name, name, 1);
    let ports = ports.iter().map(|port| merged(json!({"containerPort": PORT}), port.clone()));
    pod["spec"]["containers"][0]["ports"] = ports.collect();
    pod
}

pub fn a_host_port_follows_its_pod(site: Site) -> Result<()> {
    let port = 7000 + u16::from(site.fresh_number());
    let ports = ["TCP", "UDP"].map(|protocol| json!({"hostPort": port, "protocol": protocol}));
    let [first, second] = ["first", "second"].map(|which| format!("{which}-{port}"));
    let target = SocketAddr::new(site.node_ip(1), port);

    let pod = site.lab.start_pod(&host_port_pod(&first, &ports))?;
    served(&site.everyone(), target, &[&first])?;
    seen_as(&[&site.outside], target, site.outside_ip())?;
    refused(&site.everyone(), (site.node_ip(2), port).into())?;
    let mut flows = connected(&site.everyone(), Udp, target)?;

    pod.delete()?;
    refused(&site.everyone(), target)?;
    site.lab.start_pod(&host_port_pod(&second, &ports))?;
    all_reach(&mut flows, &second)
}

/// What `bootlace services` lists on a node.
pub fn listed(site: Site, node: u8) -> Result<Vec<Value>> {
    let text = site.lab.node(node).bootlace()?.args(["services", "--format", "json"]).read()?;
    Ok(items(&serde_json::from_str::<Value>(&text)?["frontends"]).to_vec())
}

fn another_proxys_service_is_left_alone(site: Site) -> Result<()> {
    let mut web = site.service(json!({}), &[&site.far])?;
    let hand_to =
        |proxy: Value| json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": proxy}}});
    served(&site.inside(), web.cluster_ip(), &["far"])?;
    web.change(hand_to(json!("other")))?;
    silent(&site.inside(), web.cluster_ip())?;
    web.change(hand_to(Value::Null))?;
    served(&site.inside(), web.cluster_ip(), &["far"])
}

fn headless_and_external_name_services_are_left_alone(site: Site) -> Result<()> {
    let address = load_balancer_ip(site.family, site.fresh_number());
    let unaddressed = json!({"type": "ExternalName", "externalName": "example.com", "ipFamilyPolicy": null, "ipFamilies": null});
    for spec in [json!({"clusterIP": "None"}), unaddressed] {
        site.service(merged(spec, json!({"externalIPs": [address]})), &[&site.far])?;
    }
    // Once a later Service works, the agent has seen those two.
    served(&[&site.host], site.service(json!({}), &[&site.far])?.cluster_ip(), &["far"])?;
    silent(&site.inside(), (address, Service::PORT).into())
}

pub fn a_service_without_backends_refuses_at_once(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "LoadBalancer"}), &[])?;
    refused(&site.inside(), web.cluster_ip())?;
    let targets = [web.node_port(1), web.node_port(2), web.load_balancer()];
    targets.into_iter().try_for_each(|target| refused(&site.everyone(), target))
}

fn an_undefined_port_of_a_cluster_ip_is_refused_and_counted(site: Site) -> Result<()> {
    let drops = || site.metric(1, r#"bootlace_drops_total{reason="undefined_port"}"#);
    let (web, before) = (site.service(json!({}), &[&site.far])?, drops()?);
    refused(&site.inside(), (web.cluster_ip().ip(), 81).into())?;
    settles("the drops to be counted", || {
        ensure!(drops()? > before);
        Ok(())
    })
}

fn the_services_command_shows_what_the_maps_hold(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far])?;
    served(&[&site.host], web.cluster_ip(), &["far"])?;
    let (frontend, backend) = (web.cluster_ip(), SocketAddr::new(site.ip(&site.far), PORT));
    let own = || -> Result<Vec<Value>> {
        Ok(listed(site, 1)?.into_iter().filter(|one| one["address"] == json!(frontend.ip())).collect())
    };
    let held = own()?;
    for protocol in ["TCP", "UDP"] {
        let found = held.iter().find(|one| one["protocol"] == protocol && one["port"] == frontend.port());
        ensure!(found.is_some_and(|one| one["backends"] == json!([backend])), "it lists {held:?}");
    }
    let table = site.lab.node(1).bootlace()?.arg("services").read()?;
    let has_both = |line: &str| line.contains(&frontend.to_string()) && line.contains(&backend.to_string());
    ensure!(table.lines().any(has_both), "no line has {frontend} and {backend}:\n{table}");

    site.api.delete(&web.path())?;
    settles("the Service to leave the maps", || {
        ensure!(own()?.is_empty());
        Ok(())
    })
}
