//! A running cluster moves from `ptp` and kube-proxy to Bootlace, and back, by the steps of docs/moving.md.

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Lab, Pod, ProxyMode, Run, Service, Spec, Transport, wait_for};
use serde_json::json;

use crate::support::{allocated_ips, ensure_mesh, own_cluster};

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

fn start<'a>(lab: &'a Lab, name: &str, nodes: &[u8]) -> Result<Vec<Pod<'a>>> {
    let manifest = |node: &u8| Pod::manifest("web", &format!("{name}-{node}"), *node);
    lab.start_pods(&nodes.iter().map(manifest).collect::<Vec<_>>())
}
