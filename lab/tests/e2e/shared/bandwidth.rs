//! Pods' bandwidth annotations.
//!
//! A busy machine can only slow a sender, so the upper bound is exact here. The lower one is met by the best of
//! several tries.

use std::io::Read;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bootlace_lab::{Netns, Pod, Run, Service, Transport, wait_for};
use serde_json::json;

use super::clusters::TUNNEL;
use crate::support::metric;

const BITS_PER_SECOND: f64 = 8e6;
const SAMPLE: usize = 1 << 20;

/// The echo is as fast as the slower of the two directions.
fn share_of_limit(client: &Netns, server: SocketAddr) -> Result<f64> {
    let mut talk = client.with_timeout(Duration::from_secs(20)).connect(Transport::Tcp, server)?;
    talk.exchange(b"?")?;
    let (mut socket, began) = (&talk.socket, Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(move || std::io::Write::write_all(&mut socket, &vec![0; SAMPLE]));
        socket.read_exact(&mut vec![0; SAMPLE])
    })?;
    Ok(8.0 * SAMPLE as f64 / began.elapsed().as_secs_f64() / BITS_PER_SECOND)
}

fn ensure_limited(what: &str, client: &Netns, server: SocketAddr) -> Result<()> {
    let share = wait_for(&format!("{what} to reach its limit"), || {
        let share = share_of_limit(client, server)?;
        ensure!(share > 0.85, "it got {share:.2} of it");
        Ok(share)
    })?;
    println!("{what}: {share:.2} of the limit");
    ensure!(share < 1.15, "{what} got {share:.2} times its limit");
    Ok(())
}

#[test]
fn limits_hold_on_every_path_and_against_the_pod_itself() -> Result<()> {
    TUNNEL.test(|lab| {
        let manifests = ["ingress", "egress"].map(|direction| {
            let mut pod = Pod::manifest(direction, &format!("limited-{direction}"), 1);
            pod["metadata"]["annotations"] = json!({format!("kubernetes.io/{direction}-bandwidth"): "8M"});
            pod
        });
        let pods = lab.start_pods(&manifests)?;
        for (pod, app) in pods.iter().zip(["ingress", "egress"]) {
            let mut service = Service::manifest(app);
            service["spec"]["type"] = "NodePort".into();
            let port = serde_json::from_value(
                lab.apply_service(&service)?.object["spec"]["ports"][0]["nodePort"].take(),
            )?;
            for (from, client, server) in [
                ("its own node's pod", lab.pod("web-0")?.net()?, pod.address()),
                ("another node's pod", lab.pod("web-2")?.net()?, pod.address()),
                ("outside", lab.outside().net()?, SocketAddr::new(lab.node(1).ip(), port)),
                ("its node", lab.node(1).net()?, pod.address()),
            ] {
                ensure_limited(&format!("{app} with {from}"), &client, server)?;
                client.connect(Transport::Udp, server)?.exchange(&[1; 1200])?;
            }
            lab.pod("web-2")?.net()?.connect(Transport::Udp, pod.address())?.exchange(&[1; 4000])?;
        }

        let dropped = || metric(&lab.node(1), r#"bootlace_drops_total{reason="bandwidth"}"#);
        ensure!(dropped()? == 0, "shaped traffic was policed too");
        pods[1].net()?.command("tc").args(["qdisc", "delete", "dev", "eth0", "root"]).read()?;
        // The policer's burst is over a third of one sample.
        share_of_limit(&lab.pod("web-0")?.net()?, pods[1].address())?;
        let share = share_of_limit(&lab.pod("web-0")?.net()?, pods[1].address())?;
        ensure!(share < 1.7 && dropped()? > 0, "without its qdisc the pod got {share:.2} times its limit");
        pods.iter().try_for_each(Pod::delete)
    })
}
