//! The control-plane VIP, and the addresses of LoadBalancer Services.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bootlace_lab::artifacts::Product;
use bootlace_lab::{Families, Family, Lab, Layout, Node, Run, Spec, Transport, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

fn vip() -> IpAddr {
    Family::V4.lan(100)
}

#[test]
fn a_static_pod_vip_carries_a_cluster_from_nothing_and_through_failures() -> Result<()> {
    let spec = Spec { servers: 2, control_plane_endpoint: Some(vip()), ..Spec::default() };
    own_cluster(spec, |lab| {
        assert!(lab.api()?.list("/api/v1/nodes")?.is_empty());
        lab.load_image(&Product::current()?.image)?;
        add_static_pods(lab)?;
        lab.nodes().iter().try_for_each(Node::await_registration)?;
        // Only the mirror pods tell the agents that the pool's first address is the VIP.
        lab.install(&json!({"loadBalancer": {"pools": ["172.30.0.100-172.30.0.101"]}}))?;
        lab.await_healthy()?;
        await_healthy_candidates(lab)?;
        wait_for("`status` to name the holder", || {
            ensure_status(
                lab,
                &format!(
                    "VIP {} is held by {} (healthy), and balanced over 2 API servers.",
                    vip(),
                    holder(lab)?.name
                ),
            )
        })?;
        assert_eq!(assigned_addresses(lab, &load_balancer("web"))?, [Family::V4.lan(101)]);

        reboot_all(lab)?;
        assert_eq!(assigned_addresses(lab, &load_balancer("web"))?, [Family::V4.lan(101)]);
        // A holder that gets no CPU for a third of a second rightly loses the address, and a machine that
        // runs other clusters can do that to it. A move caused by etcd would happen on every try.
        let stays = || stays_while_etcd_is_stopped(lab);
        stays().or_else(|_| stays()).or_else(|_| stays())?;
        spreads_connections(lab)?;
        leaves_a_holder_without_etcd(lab)?;
        follows_the_api_server(lab)
    })
}

#[test]
fn the_charts_vip_lets_workers_join_and_survives_a_reboot_on_rke2() -> Result<()> {
    let spec = Spec {
        nodes: 2,
        layout: Layout::Rke2,
        families: Families::Dual,
        control_plane_endpoint: Some(vip()),
        ..Spec::default()
    };
    own_cluster(spec, |lab| {
        let (server, worker) = (lab.node(1), lab.node(2));
        // As on RKE2, the server's own kubelet uses loopback.
        server.point_kubelet_at("127.0.0.1")?;
        server.await_registration()?;
        assert!(worker.object().is_err());
        let pools = ["172.30.0.100/30", "fd00:30::100/120"];
        lab.install(&json!({"vip": {"address": vip()}, "loadBalancer": {"pools": pools}}))?;
        worker.await_registration()?;
        lab.await_healthy()?;
        await_status(lab, "is held by n1 (listening, readiness unknown).")?;
        let pods = lab.api()?.list(&format!("{PODS}?labelSelector=app.kubernetes.io/name=bootlace-vip"))?;
        assert_eq!(pods.iter().map(|pod| &pod["spec"]["nodeName"]).collect::<Vec<_>>(), ["n1"]);

        let addresses = assigned_addresses(lab, &load_balancer("web"))?;
        assert_eq!(addresses, [Family::V4.lan(101), "fd00:30::100".parse()?]);
        let mut greedy = load_balancer("greedy");
        greedy["spec"]["loadBalancerIP"] = json!(vip());
        lab.apply_service(&greedy)?;
        await_warning(lab, &["172.30.0.100 is the API server's address"])?;

        reboot_all(lab)?;
        assert_eq!(assigned_addresses(lab, &load_balancer("web"))?, addresses);
        Ok(())
    })
}

#[test]
fn status_names_a_missing_holder_a_certificate_without_the_vip_and_a_boot_cycle() -> Result<()> {
    own_cluster(Spec { nodes: 1, ..Spec::default() }, |lab| {
        let node = lab.node(1);
        let label = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": null}}});
        lab.api()?.patch(&node.api_path(), &label)?;
        lab.install(&json!({"vip": {"address": vip()}}))?;
        await_failing_status(|| lab.bootlace(), &[], &["no node reports holding VIP 172.30.0.100"])?;
        node.await_registration()?;
        await_status(lab, "warning on n1: the API certificate does not name VIP 172.30.0.100")?;

        // By a name, which the certificate does have.
        node.write("/etc/hosts", format!("127.0.0.1 localhost\n{} kubernetes\n", vip()))?;
        node.point_kubelet_at("kubernetes")?;
        lab.restart_agents()?;
        let words = ["the kubelet dials VIP 172.30.0.100", "bootlace vip manifest --address 172.30.0.100"];
        await_failing_status(|| lab.bootlace(), &[], &words)?;

        // The fix, as `status` gives it.
        add_static_pods(lab)?;
        await_status(lab, "is held by n1 (healthy)")?;
        lab.upgrade(&json!({}))?;
        wait_for("the chart's VIP to go", || {
            let pods =
                lab.api()?.list(&format!("{PODS}?labelSelector=app.kubernetes.io/name=bootlace-vip"))?;
            ensure!(
                matches!(&pods[..], [only] if only["metadata"]["name"] == "bootlace-vip-n1"),
                "it is still there"
            );
            Ok(())
        })?;
        await_status(lab, "is held by n1 (healthy)")?;

        // The static pod outlives the rest.
        lab.uninstall()?;
        node.bootlace()?.arg("cleanup").read()?;
        let left = node.sh("ls /run/bootlace /run/bootlace/vip")?;
        ensure!(left.starts_with("/run/bootlace:\nvip\n\n") && left.contains("172.30.0.100.lock"), "{left}");
        Ok(())
    })
}

/// Every change of holder or of health is a line in the logs.
fn stays_while_etcd_is_stopped(lab: &Lab) -> Result<()> {
    let log = || {
        let all: String = lab.servers().iter().map(|it| it.pod_logs("kube-system", "bootlace-vip")).collect();
        // The servers rightly notice that etcd is gone, and the backup rightly stops offering itself.
        let is_expected = |line: &str| {
            ["API server has lost etcd", "API server reaches etcd", "new connections go"]
                .iter()
                .any(|it| line.contains(it))
        };
        all.split_inclusive('\n').filter(|line| !is_expected(line)).collect::<String>()
    };
    await_healthy_candidates(lab)?;
    let (before, old_log) = (wait_for("one holder", || holder(lab))?.number, log());
    assert!(old_log.contains("this node holds"), "{old_log}");
    lab.control().signal("etcd", Signal::SIGSTOP)?;
    // Each failure takes the server's 2 s timeout, so this outlasts a fall in health and a takeover.
    for _ in 0..3 {
        wait_for("the API server to miss etcd", || match lab.api()?.get("/readyz") {
            Ok(_) => bail!("it is ready"),
            Err(error) => format!("{error:#}").contains("etcd failed").then_some(()).ok_or(error),
        })?;
        std::thread::sleep(Duration::from_secs(1));
    }
    let (after, new_log) = (holder(lab), log());
    lab.control().signal("etcd", Signal::SIGCONT)?;
    ensure!(new_log == old_log && after?.number == before, "the logs grew from\n{old_log}\nto\n{new_log}");
    Ok(())
}

fn spreads_connections(lab: &Lab) -> Result<()> {
    let (holder, client) = (wait_for("one holder", || holder(lab))?, lab.outside().net()?);
    let rule = format!(
        "ip saddr {} ip daddr {} tcp dport 6443 tcp flags syn",
        holder.ip(),
        lab.node(3 - holder.number).ip()
    );
    let passed_on = Counter::new(lab.switch().net()?, "bridge", "forward", &[&rule])?;
    wait_for("the other server to get its share", || {
        let before = passed_on.packets()?;
        (0..20).try_for_each(|_| client.connect(Transport::Tcp, (vip(), 6443)).map(drop))?;
        let share = passed_on.packets()? - before;
        ensure!((8..=12).contains(&share), "it got {share} of 20");
        Ok(())
    })
}

fn leaves_a_holder_without_etcd(lab: &Lab) -> Result<()> {
    let old = wait_for("one holder", || holder(lab))?;
    lab.wire().block(&format!("ip saddr {} tcp dport 2379", old.ip()))?;
    wait_for("the VIP to move", || {
        ensure!(holder(lab)?.number != old.number);
        Ok(())
    })?;
    lab.wire().heal()?;
    wait_for("etcd to be back", || {
        ensure!(local_report(&old)?["warnings"] == json!([]));
        Ok(())
    })
}

fn await_healthy_candidates(lab: &Lab) -> Result<()> {
    lab.servers().iter().try_for_each(|server| {
        wait_for("every server's VIP process to be healthy", || {
            let vips = local_report(server)?["vips"].take();
            ensure!(vips[0]["health"] == "healthy", "{vips}");
            Ok(())
        })
    })
}

fn follows_the_api_server(lab: &Lab) -> Result<()> {
    let old = wait_for("one holder", || holder(lab))?;
    let new = lab.node(3 - old.number);
    old.stop("kube-apiserver")?;
    wait_for("the VIP to move", || {
        ensure!(holder(lab)?.number == new.number, "{} still has it", old.name);
        let url = format!("--server=https://{}", SocketAddr::new(vip(), 6443));
        lab.kubectl()?.args([&url, "get", "--raw=/readyz", "--request-timeout=2s"]).read()
    })?;
    await_status(lab, &format!("is held by {} (healthy), and balanced over 1 API server.", new.name))?;
    await_status(lab, &format!("warning on {}: this node fails the health check", old.name))
}

fn add_static_pods(lab: &Lab) -> Result<()> {
    let manifest =
        lab.bootlace()?.args(["vip", "manifest", "--address", &vip().to_string(), "--balance"]).read()?;
    // The kubelet would take a temporary file in its folder for a second pod of that name, and start neither.
    let draft = "/etc/kubernetes/bootlace-vip.yaml";
    lab.servers().iter().try_for_each(|server| {
        server.write(draft, &manifest)?;
        server.sh(&format!("mv {draft} {}", Node::MANIFESTS)).map(drop)
    })
}

/// The API goes on calling the nodes Ready for a while, so only the agents themselves show that they are back.
fn reboot_all(lab: &Lab) -> Result<()> {
    let nodes = lab.nodes();
    nodes.iter().try_for_each(|node| node.power_off())?;
    nodes.iter().try_for_each(|node| node.power_on())?;
    for node in &nodes {
        wait_for(&format!("{} to be healthy again", node.name), || {
            node.bootlace()?.args(["status", "--local"]).read()
        })?;
    }
    lab.await_healthy()?;
    wait_for("one holder", || holder(lab)).map(drop)
}

/// The one node whose kernel has the VIP.
fn holder(lab: &Lab) -> Result<Node<'_>> {
    let mut holders = Vec::new();
    for node in lab.nodes() {
        if node.net()?.ip("-brief address")?.contains(&format!("{}/32", vip())) {
            holders.push(node);
        }
    }
    ensure!(holders.len() == 1, "{} nodes hold the VIP", holders.len());
    Ok(holders.remove(0))
}

fn await_status(lab: &Lab, words: &str) -> Result<()> {
    wait_for(&format!("`status` to pass and say {words:?}"), || ensure_status(lab, words))
}

fn ensure_status(lab: &Lab, words: &str) -> Result<()> {
    let text = lab.bootlace()?.arg("status").read()?;
    ensure!(text.contains(words), "{text}");
    Ok(())
}
