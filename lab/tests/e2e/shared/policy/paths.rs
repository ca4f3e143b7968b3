//! Policy on the paths that do not lead from pod to pod: nodes, the outside, and the API server.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Api, Family, Lab, PORT, Pod, Run, Service, Transport, wait_for};
use serde_json::{Value, json};

use super::{app_is, await_answers, await_silence, ensure_silent, ip_blocks, isolate, pod_in};
use crate::shared::clusters::both_modes;

const NAMESPACE: &str = "policy-paths";
const HOST_PORT: u16 = 18_443;
const NETFILTER_PORT: u16 = 18_444;
const NODE_SERVER_PORT: u16 = 18_446;
const NODE_LOCAL_DNS: &str = "169.254.25.10";

fn node_server(node: u8) -> Value {
    let mut pod = pod_in(NAMESPACE, &format!("on-n{node}"), node);
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["containers"][0]["command"][3] = NODE_SERVER_PORT.to_string().into();
    pod
}

#[test]
fn policy_holds_on_every_ingress_and_egress_path() -> Result<()> {
    both_modes(|lab| {
        lab.namespace(NAMESPACE)?;
        let mut manifest = pod_in(NAMESPACE, "vault", 1);
        let host_port =
            |protocol| json!({"containerPort": PORT, "hostPort": HOST_PORT, "protocol": protocol});
        manifest["spec"]["containers"][0]["ports"] = json!([host_port("TCP"), host_port("UDP")]);
        // Of a kind that the cluster does not have, so only the pod names this workload.
        let owner = json!({"apiVersion": "example.com/v1", "kind": "Safe", "name": "safe", "uid": "1"});
        manifest["metadata"]["ownerReferences"] = json!([owner]);
        let vault = lab.start_pods(&[manifest, node_server(1), node_server(2)])?.remove(0);
        ingress_paths(lab, &vault).context("on ingress")?;
        egress_paths(lab, &vault).context("on egress")?;
        the_live_verdict_agrees(lab, &vault)?;
        lab.api()?.delete(&format!("/api/v1/namespaces/{NAMESPACE}"))
    })
}

fn ingress_paths(lab: &Lab, vault: &Pod) -> Result<()> {
    let (api, outside, [own, other]) = (lab.api()?, lab.outside(), [lab.node(1), lab.node(2)]);
    let mut service = Service::manifest("vault");
    service["metadata"]["namespace"] = NAMESPACE.into();
    service["spec"]["type"] = "LoadBalancer".into();
    // The node's own addresses, so that the outside needs no route to them.
    service["spec"]["externalIPs"] = json!([own.ip_in(Family::V6)]);
    let service = lab.apply_service(&service)?;
    let balanced = json!({"status": {"loadBalancer": {"ingress": [{"ip": own.ip_in(Family::V4)}]}}});
    api.patch(&format!("{}/status", Api::path_of(&service.object)?), &balanced)?;
    let node_port = service.object["spec"]["ports"][0]["nodePort"].as_u64().context("no node port")? as u16;
    // As `portmap` does, it masquerades outside clients behind the node's address.
    own.net()?.nft(&format!(
        "add table ip vault; add chain ip vault in {{ type nat hook prerouting priority -100; }}; \
         add chain ip vault out {{ type nat hook postrouting priority 50; }}; \
         add rule ip vault in meta l4proto {{ tcp, udp }} th dport {NETFILTER_PORT} dnat to {}; \
         add rule ip vault out ct status dnat ip daddr {} masquerade",
        vault.address(),
        vault.ip()
    ))?;

    let at = |node: &bootlace_lab::Node, family, port| SocketAddr::new(node.ip_in(family), port);
    let [direct, disguised] = [
        vec![
            at(&own, Family::V4, node_port),
            at(&own, Family::V6, node_port),
            at(&own, Family::V6, HOST_PORT),
            at(&own, Family::V4, Service::PORT),
            at(&own, Family::V6, Service::PORT),
        ],
        vec![at(&other, Family::V4, node_port), at(&own, Family::V4, NETFILTER_PORT)],
    ];
    let (outsider, far_host) = (outside.net()?, other.net()?);
    direct.iter().chain(&disguised).try_for_each(|target| await_answers(&outsider, *target))?;

    api.apply(&isolate(NAMESPACE, "vault", json!([]), json!([])))?;
    await_silence(&far_host, vault.address())?;
    direct.iter().chain(&disguised).try_for_each(|target| ensure_silent(&outsider, *target))?;
    for target in [vault.address(), service.address(), direct[0], direct[2]] {
        await_answers(&own.net()?, target)?;
        await_answers(&own.net()?.unhooked(), target)?;
    }

    let admitted = ip_blocks([outside.ip_in(Family::V4), outside.ip_in(Family::V6)]);
    api.apply(&isolate(NAMESPACE, "vault", json!([{"from": admitted}]), json!([])))?;
    direct.iter().try_for_each(|target| await_answers(&outsider, *target))?;
    disguised.iter().try_for_each(|target| ensure_silent(&outsider, *target))?;
    own.net()?.nft("delete table ip vault").map(drop)
}

fn egress_paths(lab: &Lab, vault: &Pod) -> Result<()> {
    let (api, net, node, web) = (lab.api()?, vault.net()?, lab.node(1), lab.pod("web-2")?);
    node.net()?.ip(&format!("address add {NODE_LOCAL_DNS}/32 dev lo"))?;
    let dns: IpAddr = NODE_LOCAL_DNS.parse()?;
    let targets = [
        (dns, NODE_SERVER_PORT),
        (lab.node(2).ip(), NODE_SERVER_PORT),
        (lab.internet().ip(), PORT),
        (web.ip_in(Family::V6)?, PORT),
    ]
    .map(SocketAddr::from);
    let kubernetes = api.get("/api/v1/namespaces/default/services/kubernetes")?["spec"]["clusterIP"].take();
    let kubernetes = SocketAddr::new(serde_json::from_value(kubernetes)?, 443);
    let dial_the_api = || net.with_timeout(super::SILENCE).connect(Transport::Tcp, kubernetes).map(drop);

    targets.iter().try_for_each(|target| ensure_silent(&net, *target))?;
    ensure!(dial_the_api().is_err(), "an isolated pod reached the API server");

    let egress = json!([
        {"to": ip_blocks(targets.map(|target| target.ip()))},
        {"to": ip_blocks([node.ip()]), "ports": [{"port": 6443}]},
    ]);
    let friends = json!([{"from": [{"namespaceSelector": {}, "podSelector": app_is("web")}]}]);
    api.apply(&isolate(NAMESPACE, "vault", friends, egress))?;
    targets.iter().try_for_each(|target| await_answers(&net, *target))?;
    wait_for("the API server", || Ok(dial_the_api()?))?;
    ensure_silent(&net, (node.ip(), NODE_SERVER_PORT).into())?;
    ensure_silent(&net, web.address())?;

    // Larger than the MTU in both directions.
    for address in &vault.ips {
        web.net()?.connect(Transport::Udp, (*address, PORT))?.exchange(&[7; 5000])?;
    }
    node.net()?.ip(&format!("address delete {NODE_LOCAL_DNS}/32 dev lo")).map(drop)
}

fn the_live_verdict_agrees(lab: &Lab, vault: &Pod) -> Result<()> {
    let (name, web) = (format!("{NAMESPACE}/vault"), lab.pod("web-2")?);
    let service = lab.api()?.get(&Api::path_of(&Service::manifest("web"))?)?["spec"]["clusterIP"].take();
    for (from, to, code, words) in [
        ("default/web-2", &*name, 0, "by policy-paths/vault ingress[0]"),
        ("default/web-2", "policy-paths/safe", 0, "to pod policy-paths/vault"),
        ("policy-paths/on-n2", &name, 1, "node n2's own sockets have its gateway IP"),
        (&name, "default/web-2", 1, "the client is isolated by policy-paths/vault"),
        (&name, &web.ip_in(Family::V6)?.to_string(), 0, "to pod default/web-2 (fd00:"),
        (&lab.node(1).ip().to_string(), &vault.ip().to_string(), 0, "a pod's own node"),
        (&lab.node(2).ip().to_string(), &name, 1, "denied: node n2"),
        (&name, service.as_str().unwrap_or_default(), 2, "is Service default/web"),
    ] {
        let verdict = lab
            .bootlace()?
            .args(["policy", "verdict", "--port=8080", "--from", from, "--to", to])
            .outcome()?;
        let text = verdict.text();
        ensure!(verdict.code == Some(code) && text.contains(words), "exit {:?}: {text}", verdict.code);
    }
    Ok(())
}
