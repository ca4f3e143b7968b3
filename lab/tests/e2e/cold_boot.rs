//! A cluster with no kube-proxy comes up by itself, whatever it has been told about its API server.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::product::{AGENTS, DAEMON_SET};
use bootlace_lab::{Families, Family, Lab, Layout, Pod, Run, Spec, Transport, tools, wait_for};
use serde_json::{Value, json};

use crate::release;
use crate::support::*;

/// A server and a worker.
fn pair(layout: Layout) -> Spec {
    Spec { nodes: 2, layout, ..Spec::default() }
}

#[test]
fn kubeadm_from_the_flat_manifest() -> Result<()> {
    own_cluster(pair(Layout::Kubeadm), |lab| {
        let dist = release::dist()?;
        comes_up_within(10, lab, || {
            lab.load_image(&dist.image)?;
            lab.kubectl()?.args(["apply", "--filename"]).arg(&dist.manifest).read()?;
            lab.client(&release::unpacked()?.join("bootlace"))?.args(["status", "--wait"]).read().map(drop)
        })
    })
}

/// The lab has no Helm controller, so the test installs the embedded chart as its job would.
#[test]
fn rke2_from_the_embedded_chart() -> Result<()> {
    own_cluster(pair(Layout::Rke2), |lab| {
        let dist = release::dist()?;
        comes_up_within(10, lab, || {
            lab.load_image(&dist.image)?;
            let chart = release::embedded_chart(dist)?;
            lab.helm()?.args(["install", "--namespace=kube-system", "bootlace"]).arg(chart).read().map(drop)
        })
    })
}

#[test]
fn talos_with_a_read_only_host_and_no_programs() -> Result<()> {
    own_cluster(pair(Layout::Talos), |lab| {
        let node = lab.node(2);
        ensure!(node.write("/etc/anything", "").is_err() && !node.path("/usr/bin/sh")?.exists());
        comes_up(lab, json!({}))?;
        let status = std::fs::read_to_string(node.agent()?.proc_dir()?.join("status"))?;
        let held =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:\t")?, 16).ok());
        const SYS_MODULE_AND_SYS_BOOT: u64 = 1 << 16 | 1 << 22;
        ensure!(held.is_some_and(|held| held & SYS_MODULE_AND_SYS_BOOT == 0), "{status}");

        // Where CoreDNS finds the host's resolver.
        let resolver = std::net::IpAddr::from([169, 254, 116, 108]);
        node.net()?.ip(&format!("address add {resolver} dev lo scope host"))?;
        node.add_service("resolver", ["lab-helper", "serve", "resolver", "53"])?;
        let [pod] = lab.servers_on("coredns", [2])?;
        reach(&pod.net()?, Transport::Udp, (resolver, 53), "resolver").map(drop)
    })
}

#[test]
fn ipv6_only_with_no_values_and_through_a_token_rotation() -> Result<()> {
    own_cluster(Spec { families: Families::Ipv6, ..pair(Layout::Kubeadm) }, |lab| {
        comes_up(lab, json!({}))?;
        a_rotated_token_is_read_again(lab)
    })
}

#[test]
fn the_oldest_kubernetes_with_no_values() -> Result<()> {
    let spec = Spec { kubernetes: tools::OLDEST_KUBERNETES.into(), ..pair(Layout::Kubeadm) };
    // Kubelets before 1.27 ask the runtime every 5 s and report every 10 s, even while they start.
    own_cluster(spec, |lab| comes_up_within(20, lab, || lab.install(&json!({}))))
}

#[test]
fn hint_is_the_cluster_ip() -> Result<()> {
    let values = json!({"k8sServiceHost": Family::V4.cluster_ip(1), "k8sServicePort": 443});
    own_cluster(pair(Layout::K3s), |lab| comes_up(lab, values))
}

#[test]
fn hint_is_a_vip_that_nobody_holds_and_a_cloud_has_set_network_unavailable() -> Result<()> {
    let values = json!({"k8sServiceHost": Family::V4.lan(100), "k8sServicePort": 6443});
    own_cluster(pair(Layout::Kubeadm), |lab| {
        let node = lab.node(2);
        declare_network_unavailable(lab, &node)?;
        comes_up(lab, values)?;
        wait_for("the taint to go", || {
            let taints = node.object()?["spec"]["taints"].to_string();
            ensure!(!taints.contains("network-unavailable"), "{taints}");
            Ok(())
        })
    })
}

#[test]
fn k3s_with_no_values_and_a_cloud_controller_that_never_comes() -> Result<()> {
    own_cluster(Spec { external_cloud: true, ..pair(Layout::K3s) }, |lab| {
        comes_up(lab, json!({}))?;
        for node in lab.nodes() {
            let object = node.object()?;
            assert!(
                object["spec"]["taints"].to_string().contains("cloudprovider.kubernetes.io/uninitialized")
            );
            assert!(!object["status"]["addresses"].to_string().contains("InternalIP"));
        }
        Ok(())
    })
}

#[test]
fn hint_is_a_name_in_cluster_dns_and_every_node_reboots_with_the_api_server_last() -> Result<()> {
    own_cluster(Spec { layout: Layout::Rke2, ..Spec::default() }, |lab| {
        comes_up(
            lab,
            json!({"k8sServiceHost": "kubernetes.default.svc.cluster.local", "k8sServicePort": 443}),
        )?;
        lab.servers_on("app", [2, 3])?;
        let names = ["peer", "reader", "app-0", "app-1"];

        let nodes = lab.nodes();
        nodes.iter().try_for_each(|node| node.power_off())?;
        for worker in &nodes[1..] {
            let failures = |log: String| log.matches("Unable to register node").count();
            worker.power_on()?;
            let before = failures(worker.read("/var/log/kubelet.log")?);
            wait_for("the kubelet to miss the API server", || {
                ensure!(failures(worker.read("/var/log/kubelet.log")?) > before, "it has not tried yet");
                Ok(())
            })?;
        }
        nodes[0].power_on()?;

        // The API lists the old addresses for a while, so only traffic shows that the pods are back.
        let pods = wait_for("the pods to reach each other", || {
            let pods = names.iter().map(|name| lab.pod(name)).collect::<Result<Vec<_>>>()?;
            ensure_mesh(&pods).map(|()| pods)
        })?;
        lab.await_healthy()?;
        for node in &nodes {
            let own: Vec<_> = pods.iter().filter(|pod| pod.node.number == node.number).collect();
            wait_for("no address to be leaked", || ensure_holds_only(node, &own))?;
        }
        Ok(())
    })
}

fn comes_up(lab: &Lab, values: Value) -> Result<()> {
    comes_up_within(10, lab, || lab.install(&values))
}

/// Nodes turn Ready within `seconds` of the agents starting, and a pod can then use the API.
fn comes_up_within(seconds: i64, lab: &Lab, install: impl FnOnce() -> Result<()>) -> Result<()> {
    for node in lab.nodes() {
        assert!(node.condition("Ready")?["message"].to_string().contains("cni plugin not initialized"));
    }
    install()?;
    lab.await_healthy()?;

    for agent in lab.api()?.list(AGENTS)? {
        let (node, container) = (lab.pod_from(&agent)?.node, &agent["status"]["containerStatuses"][0]);
        let started = unix_time(&container["state"]["running"]["startedAt"])?;
        let took = unix_time(&node.condition("Ready")?["lastTransitionTime"])? - started;
        assert!(took <= seconds, "{} was Ready {took} s after its agent started", node.name);
        assert_eq!(container["restartCount"], 0);
        assert_eq!(node.condition("NetworkUnavailable")?["status"], "False");
    }

    let pods = lab.start_pods(&[daemon_set_reader(lab)?, Pod::manifest("peer", "peer", 1)])?;
    let kubernetes = (lab.spec.families.primary().cluster_ip(1), 443).into();
    assert_eq!(get_from_pod(&pods[0], kubernetes, DAEMON_SET)?["metadata"]["name"], "bootlace");
    reach(&pods[0].net()?, Transport::Tcp, pods[1].address(), "peer").map(drop)
}

/// A pod on the worker that may read DaemonSets, as the kured reboot daemon does.
fn daemon_set_reader(lab: &Lab) -> Result<Value> {
    let (api, rbac) = (lab.api()?, "rbac.authorization.k8s.io/v1");
    let metadata = json!({"name": "reader", "namespace": "kube-system"});
    let rule = json!({"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get"]});
    api.apply(&json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": [rule]}))?;
    api.apply(&json!({
        "apiVersion": rbac,
        "kind": "RoleBinding",
        "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": "default"}],
    }))?;
    let mut pod = Pod::manifest("reader", "reader", 2);
    pod["spec"]["automountServiceAccountToken"] = json!(true);
    Ok(pod)
}

fn unix_time(timestamp: &Value) -> Result<i64> {
    let timestamp = timestamp.as_str().context("no timestamp")?;
    Ok(Command::new("date").args(["+%s", "--date", timestamp]).read()?.trim().parse()?)
}

fn a_rotated_token_is_read_again(lab: &Lab) -> Result<()> {
    let node = lab.node(2);
    let started = local_report(&node)?["startedAt"].take();
    lab.rotate_tokens()?;
    let service = service_for(lab, "made-after-the-rotation", &lab.outside())?;
    let net = node.net()?.with_timeout(Duration::from_millis(300));
    wait_for("the new Service to work", || reach(&net, Transport::Tcp, service.address(), "outside"))?;
    assert_eq!(local_report(&node)?["startedAt"], started, "the agent restarted");
    Ok(())
}
