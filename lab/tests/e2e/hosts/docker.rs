//! Docker's daemon on a node.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use bootlace_lab::{Families, PORT, Transport, wait_for};
use serde_json::json;

use crate::services::probe::served;
use crate::services::{every_path_works, installed, pair};
use crate::support::own_cluster;

#[test]
#[ignore = "`cargo xtask hosts` runs it"]
fn containers_and_pods_reach_each_other() -> Result<()> {
    own_cluster(pair(Families::Ipv4), |lab| {
        // Docker makes DROP the policy only if it is the one to turn forwarding on.
        let node = lab.node(1);
        node.add_service("docker", ["dockerd", "--storage-driver=vfs", "--oom-score-adjust=0"])?;
        wait_for("Docker", || node.sh("docker version"))?;
        ensure!(node.sh("iptables -S FORWARD")?.starts_with("-P FORWARD DROP"));

        let cluster = installed(lab, &json!({}))?;
        every_path_works(&cluster)?;
        node.sh(&format!(
            "ctr --namespace=k8s.io images export /run/lab.tar localhost/lab:1; docker load --input /run/lab.tar
             docker run --detach --name=box --publish=7000:{PORT} localhost/lab:1 lab-helper serve box {PORT}"
        ))?;
        let published = SocketAddr::new(node.ip(), 7000);
        for client in [&cluster.outside.net, &cluster.pod.net, &cluster.far.net()?] {
            ensure!(
                wait_for("the container", || Ok(client.ask(Transport::Tcp, published)?))?.server == "box"
            );
        }

        for backend in [&cluster.near, &cluster.far, &cluster.far_host] {
            let web = cluster.primary().service(json!({"type": "NodePort"}), &[backend])?;
            served(&[&cluster.host], web.cluster_ip(), &[&backend.name])?;
            for target in [web.cluster_ip(), web.node_port(1), web.node_port(2), backend.address()] {
                let answer =
                    node.sh(&format!("docker exec box nc -w 3 {} {}", target.ip(), target.port()))?;
                ensure!(answer.starts_with(&format!("{} ", backend.name)), "{target} said {answer:?}");
            }
        }
        node.sh("docker rm --force box")?;
        lab.await_healthy()
    })
}
