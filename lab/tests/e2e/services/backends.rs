//! Which backend a client gets.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{PORT, wait_for};
use serde_json::{Value, json};

use super::fixture::{Site, both_protocols, merged};
use super::probe::{Client, all_reach, combinations, connected, refused, seen_as, served, settles, silent};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    affinity_holds_until_its_backend_leaves,
    affinity_ends_after_its_timeout,
    internal_policy_local_stays_on_the_node,
    external_policy_local_keeps_the_clients_address,
    external_policy_local_holds_for_a_pod_that_dials_another_node,
    traffic_distribution_prefers_the_zone_or_the_node,
    hints_count_only_if_every_endpoint_has_them,
    terminating_endpoints_serve_when_no_other_can,
    an_endpoint_in_two_slices_stays_while_one_lists_it,
    a_pod_reaches_itself_through_its_service,
];

/// Each client keeps to one backend for each transport.
pub fn sticks(clients: &[&Client], target: SocketAddr) -> Result<()> {
    settles(&format!("clients of {target} to stick"), || {
        for (client, transport) in combinations(clients, &[Tcp, Udp]) {
            let servers = client.servers(transport, target, 1)?;
            ensure!(servers.len() == 1, "{transport:?} from {} reached {servers:?}", client.name);
        }
        Ok(())
    })
}

fn affinity_holds_until_its_backend_leaves(site: Site) -> Result<()> {
    let web = site
        .service(json!({"type": "LoadBalancer", "sessionAffinity": "ClientIP"}), &[&site.near, &site.far])?;
    sticks(&site.inside(), web.cluster_ip())?;
    sticks(&site.everyone(), web.load_balancer())?;
    for only in [&site.near, &site.far] {
        web.set_backends(&[only])?;
        served(&site.everyone(), web.load_balancer(), &[&only.name])?;
    }
    // Affinity keeps each client on `far` when `near` returns.
    web.set_backends(&[&site.near, &site.far])?;
    served(&[&site.host], site.service(json!({}), &[&site.far])?.cluster_ip(), &["far"])?;
    served(&site.everyone(), web.load_balancer(), &["far"])
}

fn affinity_ends_after_its_timeout(site: Site) -> Result<()> {
    let spec =
        json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}});
    let web = site.service(spec, &[&site.near, &site.far, &site.far_host, &site.caller])?;
    let ask = || site.pod.ask(Tcp, web.cluster_ip()).map(|answer| answer.server);
    let first = wait_for("the Service", ask)?;
    wait_for("a client that paused to get another backend", || {
        // The datapath's clock counts whole seconds.
        sleep(Duration::from_secs(2));
        ensure!(ask()? != first, "it is still {first}");
        Ok(())
    })
}

fn internal_policy_local_stays_on_the_node(site: Site) -> Result<()> {
    let web = site
        .service(json!({"type": "NodePort", "internalTrafficPolicy": "Local"}), &[&site.near, &site.far])?;
    served(&site.inside(), web.cluster_ip(), &["near"])?;
    served(&site.everyone(), web.node_port(1), &["near", "far"])?;
    web.set_backends(&[&site.far])?;
    refused(&site.inside(), web.cluster_ip())
}

pub fn external_policy_local_keeps_the_clients_address(site: Site) -> Result<()> {
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let web = site.service(spec, &[&site.near, &site.far_host])?;
    for (target, server) in
        [(web.load_balancer(), "near"), (web.node_port(1), "near"), (web.node_port(2), "far-host")]
    {
        served(&[&site.outside], target, &[server])?;
        seen_as(&[&site.outside], target, site.outside_ip())?;
    }
    // Without a local backend the node drops the packet, so that the load balancer retries elsewhere. The node's own
    // clients are not external.
    web.set_backends(&[&site.far])?;
    for target in [web.load_balancer(), web.node_port(1)] {
        served(&site.inside(), target, &["far"])?;
        silent(&[&site.outside], target)?;
    }
    Ok(())
}

fn external_policy_local_holds_for_a_pod_that_dials_another_node(site: Site) -> Result<()> {
    let web = site
        .service(json!({"type": "NodePort", "externalTrafficPolicy": "Local"}), &[&site.near, &site.far])?;
    served(&site.inside(), web.node_port(2), &["far"])
}

fn traffic_distribution_prefers_the_zone_or_the_node(site: Site) -> Result<()> {
    for preference in ["PreferClose", "PreferSameNode"] {
        let mut web = site.bare_service(json!({"spec": {"trafficDistribution": preference}}))?;
        web.select(&[&site.near, &site.far])?;
        served(&site.inside(), web.cluster_ip(), &["near"])?;
        web.label(&site.near, false)?;
        served(&site.inside(), web.cluster_ip(), &["far"])?;
    }
    Ok(())
}

fn hints_count_only_if_every_endpoint_has_them(site: Site) -> Result<()> {
    let hinted =
        |pod, zone: &str| merged(site.endpoint(pod), json!({"hints": {"forZones": [{"name": zone}]}}));
    let web = site.bare_service(
        json!({"metadata": {"annotations": {"service.kubernetes.io/topology-mode": "Auto"}}}),
    )?;
    web.set_endpoints(&[hinted(&site.near, "z2"), hinted(&site.far, "z1")])?;
    served(&site.inside(), web.cluster_ip(), &["far"])?;
    web.set_endpoints(&[site.endpoint(&site.near), hinted(&site.far, "z1")])?;
    served(&site.inside(), web.cluster_ip(), &["near", "far"])
}

fn terminating_endpoints_serve_when_no_other_can(site: Site) -> Result<()> {
    let terminating = |serving: bool| -> Value {
        merged(
            site.endpoint(&site.far),
            json!({"conditions": {"ready": false, "serving": serving, "terminating": true}}),
        )
    };
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    let target = web.node_port(1);
    served(&site.everyone(), target, &["far"])?;
    let mut streams = connected(&site.everyone(), Tcp, target)?;

    web.set_endpoints(&[terminating(true), site.endpoint(&site.near)])?;
    served(&site.everyone(), target, &["near"])?;
    web.set_endpoints(&[terminating(true)])?;
    served(&site.everyone(), target, &["far"])?;
    web.set_endpoints(&[terminating(false)])?;
    refused(&site.everyone(), target)?;

    all_reach(&mut streams, "far")
}

fn an_endpoint_in_two_slices_stays_while_one_lists_it(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.near, &site.far])?;
    web.set_slice("more", both_protocols(PORT), &[site.endpoint(&site.far), site.endpoint(&site.far_host)])?;
    served(&site.inside(), web.cluster_ip(), &["near", "far", "far-host"])?;
    site.api
        .delete(&format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{}-main", web.name))?;
    served(&site.inside(), web.cluster_ip(), &["far", "far-host"])
}

pub fn a_pod_reaches_itself_through_its_service(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "LoadBalancer"}), &[&site.caller])?;
    for target in [web.cluster_ip(), web.node_port(1), web.node_port(2), web.load_balancer()] {
        served(&site.pods(), target, &["caller"])?;
    }
    seen_as(&[&site.per_packet], web.cluster_ip(), web.cluster_ip().ip())
}
