//! `encryption.enabled`: one cluster goes through every change while marked datagrams flow and the switch captures.

mod wire;

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Families, Lab, Node, PORT, Pod, Run, Service, Spec, Transport, items, wait_for};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::{Value, json};

use crate::support::*;
use wire::Capture;

const KEY: &str = "bootlace.io/wireguard-key";
const KEY_FILE: &str = "/var/lib/bootlace/wireguard-key.json";
const NODE_PORT: u16 = 30_080;

/// In `auto` mode on one link, so that every path would be native if it could.
fn values(enabled: bool) -> Value {
    json!({"encryption": {"enabled": enabled}, "updateStrategy": {"rollingUpdate": {"maxUnavailable": 3}}})
}

/// Where the first pod of each pod CIDR will listen. The controller manager may skip some.
fn first_pods() -> Vec<SocketAddr> {
    let addresses = (0..6).flat_map(|cidr| [format!("10.42.{cidr}.2"), format!("fd00:42:0:{cidr}::2")]);
    addresses.map(|address| SocketAddr::new(address.parse::<IpAddr>().unwrap(), PORT)).collect()
}

fn key_of(node: &Node) -> Result<String> {
    Ok(node.object()?["metadata"]["annotations"][KEY].as_str().context("the Node has no key")?.into())
}

fn await_mesh(pods: &[Pod]) -> Result<()> {
    wait_for("the pods to reach each other", || ensure_mesh(pods))
}

#[test]
fn no_cleartext_crosses_the_switch() -> Result<()> {
    own_cluster(Spec { nodes: 2, families: Families::Dual, mtu: 1450, ..Spec::default() }, |lab| {
        let capture = Capture::start(lab)?;
        let mut pods = start_up(lab, &capture)?;
        capture.ensure_no_leak("start-up")?;
        pods.push(join(lab, &capture)?);
        await_mesh(&pods)?;
        capture.ensure_no_leak("a node's join")?;
        rotate_keys(lab, &pods)?;
        capture.ensure_no_leak("key rotation")?;
        enforce_a_policy(lab, &pods)?;
        capture.ensure_no_leak("a policy")?;
        lab.node(1).net()?.ip("link delete lace_wg")?;
        await_mesh(&pods[..2])?;
        capture.ensure_no_leak("the device's repair")?;
        crash_without_the_api(lab, &pods)?;
        capture.ensure_no_leak("an agent's crash")?;
        tamper_without_agents(lab, &capture)?;
        await_mesh(&pods[..2])?;
        capture.ensure_no_leak("the agents' absence")?;
        ensure!(capture.encrypted_frames() > 1000, "only {} frames of WireGuard", capture.encrypted_frames());

        // The control: the same senders and the same capture, without encryption.
        lab.upgrade(&values(false))?;
        wait_for("encryption to end", || {
            for node in lab.nodes() {
                ensure!(
                    key_of(&node).is_err() && link(&node.net()?, "lace_wg").is_err(),
                    "not on {}",
                    node.name
                );
            }
            ensure!(capture.has_seen_the_mark(), "the capture sees no mark");
            Ok(())
        })?;
        await_mesh(&pods[..2])?;

        // And back, from paths that may be native by now.
        roll_out_to_one_node(lab, &pods)?;
        lab.restart_agents()?;
        lab.await_healthy()?;
        await_mesh(&pods[..2])?;
        capture.forget_the_mark()?;
        assert!(link(&lab.node(2).net()?, "lace_vxlan").is_err());
        capture.ensure_no_leak("a return to encryption")
    })
}

/// Only n1 gets encryption, and another port for it. It must stay in touch with the rest.
fn roll_out_to_one_node(lab: &Lab, pods: &[Pod]) -> Result<()> {
    let mut paused = values(true);
    paused["encryption"]["port"] = 51872.into();
    paused["updateStrategy"] = json!({"type": "OnDelete"});
    lab.upgrade(&paused)?;
    lab.api()?.delete(&lab.node(1).agent()?.api_path())?;
    wait_for("all nodes to have a key", || lab.nodes().iter().try_for_each(|node| key_of(node).map(drop)))?;
    await_mesh(&pods[..2])?;
    let paths = wait_for("n2 to be healthy", || {
        lab.node(2).bootlace()?.args(["status", "--local"]).read()?;
        Ok(items(&local_report(&lab.node(2))?["peers"])
            .iter()
            .map(|peer| peer["path"].clone())
            .collect::<Vec<_>>())
    })?;
    ensure!(paths[0] == "wireguard" && paths[1] != "wireguard", "n2's paths to n1 and n3 are {paths:?}");
    Ok(())
}

/// n1 sends from its first pod on, while n2 has a pod CIDR and no agent yet.
fn start_up<'a>(lab: &'a Lab, capture: &Capture) -> Result<Vec<Pod<'a>>> {
    let (n1, n2) = (lab.node(1), lab.node(2));
    let mut only_n1 = values(true);
    only_n1["nodeSelector"] = json!({"kubernetes.io/hostname": "n1"});
    only_n1["updateStrategy"] = json!({"type": "OnDelete"});
    lab.install(&only_n1)?;
    let mut manifest = Service::manifest("far");
    manifest["spec"]["type"] = "NodePort".into();
    manifest["spec"]["ports"][1]["nodePort"] = NODE_PORT.into();
    let service = lab.apply_service(&manifest)?;
    let [near] = lab.servers_on("near", [1])?;
    for net in [near.net()?, n1.net()?] {
        capture.send(&net, &first_pods())?;
        capture.send(&net, &[service.address()])?;
    }
    capture.send(&lab.outside().net()?, &[(n1.ip(), NODE_PORT).into()])?;
    capture.ensure_no_leak("a peer's absence")?;

    let everywhere =
        json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": null}}}}});
    lab.api()?.patch(bootlace_lab::product::DAEMON_SET, &everywhere)?;
    let [far] = lab.servers_on("far", [2])?;
    capture.send(&far.net()?, &first_pods())?;
    let pods = vec![near, far];
    await_mesh(&pods)?;
    for (client, target) in [
        (pods[0].net()?, service.address()),
        (n1.net()?, pods[1].address()),
        (lab.outside().net()?, (n1.ip(), NODE_PORT).into()),
    ] {
        wait_for("the far pod", || reach(&client, Transport::Udp, target, "far-0"))?;
    }

    assert_eq!(link(&pods[0].net()?, "eth0")?["mtu"], 1390);
    assert_eq!(n2.path(KEY_FILE)?.metadata()?.permissions().mode() & 0o777, 0o600);
    let in_the_kernel = n1.net()?.ip("-details link show lace_wg")?.contains("wireguard");
    let words = if in_the_kernel { "in the kernel on 2 nodes" } else { "(the fallback) on 2 nodes" };
    wait_for("status to say what encrypts", || {
        let status = lab.bootlace()?.arg("status").read()?;
        ensure!(status.contains(words) && !status.contains("warning"), "{status}");
        Ok(pods.clone())
    })
}

fn join<'a>(lab: &'a Lab, capture: &Capture) -> Result<Pod<'a>> {
    lab.add_node()?;
    let [late] = lab.servers_on("late", [3])?;
    ensure!(first_pods().contains(&late.address()), "nothing was being sent to {}", late.address());
    capture.send(&late.net()?, &first_pods())?;
    Ok(late)
}

fn rotate_keys(lab: &Lab, pods: &[Pod]) -> Result<()> {
    let patient = pods[0].net()?.with_timeout(Duration::from_secs(60));
    let mut stream = patient.connect(Transport::Tcp, pods[1].address())?;
    let old = lab.nodes().iter().map(key_of).collect::<Result<Vec<_>>>()?;
    lab.kubectl()?.args(["annotate", "nodes", "--all", &format!("{KEY}-")]).read()?;
    for node in lab.nodes() {
        let new = wait_for("a new key", || key_of(&node))?;
        ensure!(!old.contains(&new), "{} kept its key", node.name);
    }
    stream.exchange(&[0; 100_000])?;
    await_mesh(pods)
}

fn enforce_a_policy(lab: &Lab, pods: &[Pod]) -> Result<()> {
    let [near, far, late] = pods else { unreachable!() };
    let app = |name: &str| json!({"matchLabels": {"app": name}});
    lab.api()?.apply(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "only-near", "namespace": "default"},
        "spec": {"podSelector": app("late"), "ingress": [{"from": [{"podSelector": app("near")}]}]},
    }))?;
    let hasty = far.net()?.with_timeout(Duration::from_millis(500));
    for target in late.ips.iter().map(|ip| (*ip, PORT)) {
        wait_for("the policy", || {
            let answer = hasty.ask(Transport::Tcp, target).map_err(|error| error.kind());
            ensure!(answer == Err(ErrorKind::TimedOut), "{answer:?}");
            reach(&near.net()?, Transport::Tcp, target, &late.name)?;
            reach(&late.net()?, Transport::Tcp, far.address(), &far.name)
        })?;
    }
    Ok(())
}

/// Traffic comes back with the agent, under the same key, before any sync.
fn crash_without_the_api(lab: &Lab, pods: &[Pod]) -> Result<()> {
    let (n1, n2) = (lab.node(1), lab.node(2));
    let (key, agent) = (key_of(&n2)?, n2.agent()?);
    n1.signal("kube-apiserver", SIGSTOP)?;
    let outcome = agent.signal(SIGKILL).and_then(|()| await_mesh(&pods[..2]));
    n1.signal("kube-apiserver", SIGCONT)?;
    outcome?;
    wait_for("the agent's first sync", || n2.bootlace()?.args(["status", "--local"]).read())?;
    assert_eq!(key_of(&n2)?, key);
    Ok(())
}

fn tamper_without_agents(lab: &Lab, capture: &Capture) -> Result<()> {
    let (n1, n2) = (lab.node(1), lab.node(2));
    lab.stop_agents()?;
    n1.net()?.ip("link delete lace_wg")?;
    capture.ensure_no_leak("the device's absence")?;
    let route = format!("{} via {}", n2.pod_cidrs()?[0], n2.ip());
    n1.net()?.ip(&format!("route add {route}"))?;
    capture.ensure_no_leak("a route around the device")?;
    n1.net()?.ip(&format!("route delete {route}"))?;

    // It takes the pod's network with it, so that pod falls silent.
    let n3 = lab.node(3);
    n3.bootlace()?.arg("cleanup").read()?;
    assert!(link(&n3.net()?, "lace_wg").is_err() && !n3.path(KEY_FILE)?.exists());
    lab.start_agents()
}
