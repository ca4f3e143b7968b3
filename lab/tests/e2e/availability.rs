//! Traffic depends on neither the agent nor the API server.
//!
//! This is the longest test, and it mostly waits. Tests start in the order of their names, so it starts early.

use std::net::SocketAddr;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bootlace_lab::artifacts::{DRILL_TAG, Product};
use bootlace_lab::{Families, Lab, Node, PORT, Run, wait_for};
use serde_json::{Value, json};

use crate::services::fixture::{Cluster, both_protocols, merged};
use crate::services::probe::{Client, served, silent};
use crate::services::{installed, pair, tunnel};
use crate::support::{Expect, Traffic, crash, local_report, own_cluster};

const KILLS: u32 = 20;
const OUTAGE: Duration = Duration::from_secs(60);

#[test]
fn connections_survive_crashes_upgrades_and_an_api_outage() -> Result<()> {
    let next_release = Product::layout_drill()?;
    own_cluster(pair(Families::Dual), |lab| {
        lab.nodes().iter().try_for_each(Node::restart_containers_without_delay)?;
        let cluster = installed(lab, &tunnel())?;
        lab.load_image(&next_release.image)?;
        let one_at_a_time =
            merged(tunnel(), json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 1}}}));
        let upgraded = merged(one_at_a_time.clone(), json!({"image": {"tag": DRILL_TAG}}));
        let rolled_back = merged(one_at_a_time, json!({"bpf": {"flows": 100_000}}));

        let traffic = open_traffic(&cluster)?;
        traffic.survives("killing the agents", || kill_agents(lab))?;
        traffic.survives("deleting their pods", || replace_agents(lab))?;
        traffic.survives("an upgrade to a larger conntrack entry", || replace_conntrack(lab, &upgraded))?;
        traffic.survives("a rollback to a smaller table", || replace_conntrack(lab, &rolled_back))?;
        traffic.survives("an API outage", || outage(&cluster))
    })
}

/// Every other kill finds the agent ready. The rest catch it somewhere in its start-up.
fn kill_agents(lab: &Lab) -> Result<()> {
    let kill_often = |node: &Node| {
        let agent = node.agent()?;
        for round in 0..KILLS {
            if round % 2 == 0 {
                wait_for("the agent to be ready", || node.agent_page("/readyz").map(drop))?;
            }
            crash(&agent)?;
        }
        wait_for("the kubelet to count the restarts", || {
            let restarts =
                lab.api()?.get(&agent.api_path())?["status"]["containerStatuses"][0]["restartCount"].take();
            ensure!(restarts == KILLS, "it counts {restarts}");
            Ok(())
        })
    };
    let nodes = lab.nodes();
    thread::scope(|scope| {
        let threads: Vec<_> = nodes.iter().map(|node| scope.spawn(|| kill_often(node))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    lab.await_healthy()
}

fn replace_agents(lab: &Lab) -> Result<()> {
    lab.stop_agents()?;
    lab.start_agents()?;
    lab.await_healthy()
}

fn replace_conntrack(lab: &Lab, values: &Value) -> Result<()> {
    let pins = || {
        lab.nodes()
            .iter()
            .map(|node| node.sh("ls /sys/fs/bpf/bootlace/maps | grep ^flows"))
            .collect::<Result<Vec<_>>>()
    };
    let before = pins()?;
    lab.upgrade(values)?;
    lab.await_healthy()?;
    let after = pins()?;
    let replaced = before.iter().zip(&after).all(|(old, new)| old != new && new.lines().count() == 1);
    ensure!(replaced, "the conntrack tables were {before:?} and are {after:?}");
    Ok(())
}

/// n1's agent lives through it. n2's restarts in the middle, and so has only the maps to go by.
fn outage(cluster: &Cluster) -> Result<()> {
    let (lab, server) = (cluster.lab, cluster.lab.node(1));
    let doomed = cluster.primary().service(json!({}), &[&cluster.near])?;
    let clients = [&cluster.pod, &Client::new("n2", lab.node(2).net()?)];
    served(&clients, doomed.cluster_ip(), &["near"])?;
    let agent = lab.node(2).agent()?;
    let started = local_report(&server)?["startedAt"].take();

    // A real controller manager exits when it cannot renew its leader lease, and its successor gives each Node
    // a new grace period. The lab's has no election: it would find every Node's lease expired and mark them all
    // NotReady, which a kubelet corrects only after its watches' back-off of a minute or more.
    lab.control().stop("kube-controller-manager")?;
    server.stop("kube-apiserver")?;
    let began = Instant::now();
    crash(&agent)?;
    delete_from_etcd(lab, &format!("/registry/services/specs/default/{}", doomed.name))?;
    sleep(OUTAGE.saturating_sub(began.elapsed()));
    served(&clients, doomed.cluster_ip(), &["near"])?;

    server.start("kube-apiserver")?;
    silent(&clients, doomed.cluster_ip()).context("a deletion during the outage was missed")?;
    println!("the deletion was applied {:.0?} after the API server started", began.elapsed() - OUTAGE);
    wait_for("the API server", || cluster.api.get("/readyz"))?;
    lab.control().start("kube-controller-manager")?;

    // Nothing on the nodes is restarted.
    let late = cluster.primary().service(json!({}), &[&cluster.far])?;
    served(&clients, late.cluster_ip(), &["far"])?;
    for node in lab.nodes() {
        wait_for("the agent to recover", || node.bootlace()?.args(["status", "--local"]).read())?;
    }
    ensure!(local_report(&server)?["startedAt"] == started, "n1's agent restarted");
    lab.await_healthy()
}

/// As another API server would, out of the agents' sight.
fn delete_from_etcd(lab: &Lab, key: &str) -> Result<()> {
    let etcd = SocketAddr::new(lab.control().ip(), 2379);
    let request = format!(r#"{{\"key\": \"$(printf {key} | base64 -w0)\"}}"#);
    let reply = lab
        .control()
        .sh(&format!(r#"busybox wget -qO- --post-data "{request}" {etcd}/v3/kv/deleterange"#))?;
    ensure!(reply.contains(r#""deleted":"1""#), "etcd says {reply}");
    Ok(())
}

fn open_traffic(cluster: &Cluster) -> Result<Traffic> {
    let mut traffic = Traffic::default();
    for site in cluster.sites() {
        // An agent that acted on some of the slices before it had read them all would move a flow.
        let spread = site.bare_service(json!({}))?;
        for pod in [&site.near, &site.far, &site.far_host] {
            spread.set_slice(&pod.name, both_protocols(PORT), &[site.endpoint(pod)])?;
        }
        served(&site.inside(), spread.cluster_ip(), &["near", "far", "far-host"])?;
        // For these n1 only forwards.
        let remote = site.service(json!({"type": "NodePort"}), &[&site.far])?;
        served(&[&cluster.outside], remote.node_port(1), &["far"])?;
        served(&[&cluster.outside], remote.node_port(2), &["far"])?;

        let internet = cluster.lab.internet().ip_in(site.family);
        let direct =
            [site.ip(&site.far), internet].map(|address| (&cluster.pod, SocketAddr::new(address, PORT)));
        let inside = cluster
            .inside()
            .into_iter()
            .flat_map(|client| [(client, spread.cluster_ip()), (client, remote.cluster_ip())]);
        let outside = [1, 2].map(|node| (&cluster.outside, remote.node_port(node)));
        for (client, target) in direct.into_iter().chain(inside).chain(outside) {
            traffic.add(client.name, &client.net, target, Expect::NoLoss)?;
        }
    }
    Ok(traffic)
}
