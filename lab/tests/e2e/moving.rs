//! A running cluster moves to Bootlace by the steps of docs/moving.md.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Lab, Node, Pod, ProxyMode, Run, Service, Spec, Transport, wait_for};
use serde_json::json;

use crate::support::{allocated_ips, ensure_mesh, load_balancer, own_cluster};

const NETWORK_LABEL: &str = "example.com/network";

#[test]
fn pods_reach_each_other_at_every_step_there_and_back() -> Result<()> {
    let spec =
        Spec { nodes: 2, reference_cni: true, kube_proxy: Some(ProxyMode::Nftables), ..Spec::default() };
    own_cluster(spec, |lab| {
        let service = lab.apply_service(&Service::manifest("web"))?;
        let all_reachable = |pods: &[Pod], step: &str| {
            let ask = |pod: &Pod| {
                wait_for("the Service", || Ok(pod.net()?.ask(Transport::Tcp, service.address())?))
            };
            ensure_mesh(pods)
                .and_then(|()| pods.iter().try_for_each(|pod| ask(pod).map(drop)))
                .context(step.to_owned())
        };
        let old = start(lab, "old", &[1, 2])?;
        all_reachable(&old, "at the start")?;
        let mut streams = Vec::new();
        for target in [old[1].address(), service.address()] {
            streams.push(old[0].net()?.connect(Transport::Tcp, target)?);
        }

        let mut values = json!({
            "routingMode": "native",
            "ipv4NativeRoutingCIDR": Family::V4.pod_range(),
            "cni": {"exclusive": true},
            "nodeSelector": {NETWORK_LABEL: "bootlace"},
        });
        let label = |node: u8, value| {
            lab.api()?
                .patch(&lab.node(node).api_path(), &json!({"metadata": {"labels": {NETWORK_LABEL: value}}}))
        };
        [1, 2].into_iter().try_for_each(|node| label(node, json!("bootlace")).map(drop))?;
        lab.install(&values)?;
        lab.await_healthy()?;
        let mut new = start(lab, "new", &[1, 2])?;
        ensure!(
            allocated_ips(&lab.node(1))? == new[0].ips.iter().copied().collect(),
            "Bootlace did not connect the new pod"
        );
        all_reachable(&[&old[..], &new].concat(), "with pods of both kinds")?;
        streams.iter_mut().try_for_each(|stream| stream.exchange(b"still here").map(drop))?;

        values["routingMode"] = "tunnel".into();
        lab.upgrade(&values)?;
        lab.await_healthy()?;
        all_reachable(&[&old[..], &new].concat(), "with pods of both kinds, and a tunnel")?;
        old.iter().try_for_each(Pod::delete)?;
        for node in lab.nodes() {
            node.stop("kube-proxy")?;
            node.sh("kube-proxy --cleanup")?;
        }
        all_reachable(&new, "on Bootlace alone")?;

        values["routingMode"] = "native".into();
        lab.upgrade(&values)?;
        lab.await_healthy()?;
        for (node, place) in lab.nodes().iter().zip(0..) {
            node.start("kube-proxy")?;
            new[place].delete()?;
            label(node.number, json!(null))?;
            wait_for("the agent to go", || node.bootlace()?.arg("cleanup").read())?;
            new[place] = start(lab, "back", &[node.number])?.remove(0);
            all_reachable(&new, &format!("with {} moved back", node.name))?;
        }
        Ok(())
    })
}

/// Cilium and MetalLB cannot run here. Their stand-in has what matters to the move: a pool of its own on nodes without
/// pod CIDRs, VXLAN on 8472, masquerade, Services without kube-proxy, and a node that answers for a Service's address.
#[test]
fn from_a_cni_with_its_own_pool_node_by_node_and_keeping_the_load_balancers_address() -> Result<()> {
    own_cluster(Spec { nodes: 2, assign_pod_cidrs: false, ..Spec::default() }, |lab| {
        lab.nodes().iter().try_for_each(|node| install_stand_in(lab, node))?;
        let (service, address) = (lab.apply_service(&load_balancer("web"))?, Family::V4.lan(155));
        let path = "/api/v1/namespaces/default/services/web";
        let ingress = json!([{"ip": address}]);
        lab.api()?
            .patch(&format!("{path}/status"), &json!({"status": {"loadBalancer": {"ingress": ingress}}}))?;
        let speaker = lab.node(1).net()?;
        speaker.ip(&format!("address add {address}/32 dev eth0"))?;
        let all_reachable = |pods: &[Pod], step: &str| {
            let outside = lab.outside().net()?;
            wait_for("pods to reach each other", || ensure_mesh(pods)).context(step.to_owned())?;
            for pod in pods {
                wait_for("the Service", || Ok(pod.net()?.ask(Transport::Tcp, service.address())?))
                    .context(step.to_owned())?;
            }
            wait_for("the load balancer", || Ok(outside.ask(Transport::Tcp, (address, Service::PORT))?))
                .context(step.to_owned())
        };
        let mut pods = start(lab, "old", &[1, 2])?;
        let frontends = [service.address().ip(), address];
        serve_by_stand_in(lab, frontends, &pods[1])?;
        all_reachable(&pods, "at the start")?;

        let spare =
            format!("insert rule ip old leaving ct status ! dnat ip daddr {} return", Family::V4.pod_range());
        lab.nodes().iter().try_for_each(|node| node.net()?.nft(&spare).map(drop))?;
        let mut values =
            json!({"ipam": {"pool": [Family::V4.pod_range()]}, "ipv4NativeRoutingCIDR": "10.99.0.0/16"});
        lab.install(&values)?;
        wait_for("`doctor` to name the port", || {
            let report = lab.bootlace()?.arg("doctor").outcome()?.text();
            ensure!(report.contains("error[agent-problem]") && report.contains("tunnelPort"), "{report}");
            Ok(())
        })?;
        values["tunnelPort"] = 8473.into();
        lab.upgrade(&values)?;
        lab.await_healthy()?;
        all_reachable(&pods, "with both installed")?;

        for (node, place) in lab.nodes().iter().zip(0..) {
            pods[place].delete()?;
            pods[place] = start(lab, "new", &[node.number])?.remove(0);
            ensure!(
                allocated_ips(node)? == pods[place].ips.iter().copied().collect(),
                "Bootlace did not connect the new pod"
            );
            serve_by_stand_in(lab, frontends, &pods[place])?;
            all_reachable(&pods, &format!("with {} moved", node.name))?;
        }

        values["loadBalancer"] =
            json!({"pools": [format!("{}-{}", Family::V4.lan(150), Family::V4.lan(159))]});
        lab.upgrade(&values)?;
        speaker.ip(&format!("address delete {address}/32 dev eth0"))?;
        for node in lab.nodes() {
            node.net()?.nft("delete table ip old")?;
            node.sh("ip link delete cilium_vxlan; rm /etc/cni/net.d/05-cilium.conflist")?;
        }
        lab.await_healthy()?;
        lab.outside().net()?.ip("neighbour flush dev eth0")?;
        all_reachable(&pods, "on Bootlace alone")?;
        let status = lab.api()?.get(path)?["status"].take();
        ensure!(
            status["loadBalancer"]["ingress"][0]["ip"] == ingress[0]["ip"]
                && status["conditions"][0]["reason"] == "Assigned",
            "{status}"
        );
        Ok(())
    })
}

fn install_stand_in(lab: &Lab, node: &Node) -> Result<()> {
    let (own, peer, net) = (node.number, lab.node(3 - node.number), node.net()?);
    ["ptp", "host-local", "loopback"].into_iter().try_for_each(|plugin| node.install_cni_plugin(plugin))?;
    let ipam = json!({"type": "host-local", "subnet": format!("10.99.{own}.0/24"), "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/cni/ipam"});
    let config = json!({"cniVersion": "1.0.0", "name": "cilium", "plugins": [{"type": "ptp", "mtu": 1450, "ipam": ipam}]});
    node.write("/etc/cni/net.d/05-cilium.conflist", config.to_string())?;
    net.sysctl("ipv4/ip_forward", "1")?;
    net.ip(&format!(
        "link add cilium_vxlan up type vxlan id 2 dstport 8472 local {} remote {}",
        node.ip(),
        peer.ip()
    ))?;
    net.ip(&format!("address add 10.99.{own}.254/32 dev cilium_vxlan"))?;
    net.ip(&format!("route add 10.99.{0}.0/24 via 10.99.{0}.254 dev cilium_vxlan onlink", peer.number))?;
    net.nft(
        "add table ip old; add chain ip old services { type nat hook prerouting priority -100; }; \
             add chain ip old leaving { type nat hook postrouting priority 100; }; \
             add rule ip old leaving ct status dnat masquerade; \
             add rule ip old leaving ip saddr 10.99.0.0/16 ip daddr != 10.99.0.0/16 masquerade",
    )
    .map(drop)
}

/// Has the stand-in send a Service's traffic to one pod, as its agents would after a change of endpoints.
fn serve_by_stand_in(lab: &Lab, [cluster_ip, address]: [IpAddr; 2], backend: &Pod) -> Result<()> {
    let rule = format!(
        "ip daddr {{ {cluster_ip}, {address} }} tcp dport {} dnat to {}",
        Service::PORT,
        backend.address()
    );
    lab.nodes().iter().try_for_each(|node| {
        node.net()?.nft(&format!("flush chain ip old services; add rule ip old services {rule}")).map(drop)
    })
}

fn start<'a>(lab: &'a Lab, name: &str, nodes: &[u8]) -> Result<Vec<Pod<'a>>> {
    let manifest = |node: &u8| Pod::manifest("web", &format!("{name}-{node}"), *node);
    lab.start_pods(&nodes.iter().map(manifest).collect::<Vec<_>>())
}
