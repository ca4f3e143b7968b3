//! LoadBalancer addresses and the VIP by BGP, against real routers. Clients come from beyond one that does ECMP.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use bootlace_lab::router::{NODES_ASN, Router};
use bootlace_lab::{Families, Lab, Pod, Run, Service, Spec, Transport, wait_for};
use serde_json::{Value, json};

use crate::support::*;

const VIP: [u8; 4] = [203, 0, 113, 200];

fn values(peers: &[Value]) -> Value {
    let pool =
        json!({"name": "routed", "addresses": ["203.0.113.0/25", "2001:db8:1::/120"], "announce": "bgp"});
    json!({
        "loadBalancer": {"pools": [pool], "algorithm": "maglev", "mode": "dsr"},
        "bgp": {"localASN": NODES_ASN, "peers": peers, "advertisePodCIDR": true, "communities": ["65000:7", "4200000001:1:2"]},
        "vip": {"address": IpAddr::from(VIP), "announce": "bgp"},
    })
}

fn await_routes(lab: &Lab, addresses: &[IpAddr], nodes: &[u8]) -> Result<()> {
    Router::ALL
        .iter()
        .try_for_each(|router| addresses.iter().try_for_each(|it| router.await_route(lab, *it, nodes)))
}

#[test]
fn three_routers_learn_the_routes_and_no_request_fails_as_nodes_change() -> Result<()> {
    own_cluster(Spec { families: Families::Dual, servers: 2, ..Spec::default() }, |lab| {
        Router::ALL.iter().try_for_each(|router| router.start(lab))?;
        let peers = Router::ALL.map(|router| router.peer(lab));
        lab.install(&values(&peers))?;
        lab.await_healthy()?;
        let old_backends = lab.servers_on("web", [1, 2])?;
        let web = assigned_addresses(lab, &load_balancer("web"))?;
        await_routes(lab, &web, &[1, 2, 3])?;
        Router::GoBgp.await_route(lab, lab.node(3).pod_cidrs()?[0], &[3])?;
        let shown =
            lab.switch().sh(&format!("birdc show route all {}/32; birdc show bfd sessions", web[0]))?;
        ensure!(
            shown.contains("(65000,7)")
                && shown.contains("(4200000001, 1, 2)")
                && shown.matches(" Up ").count() == 3,
            "{shown}"
        );
        let shown = lab.bootlace()?.args(["bgp", "--node=n3"]).read()?;
        ensure!(
            shown.matches("established").count() == 3 && shown.contains(&format!("{}/32", web[0])),
            "{shown}"
        );

        let client = lab.internet().net()?;
        let mut traffic = Traffic::default();
        // Enough that each node is the way in for some.
        for address in web.iter().cycle().take(8) {
            traffic.add(
                "beyond the router",
                &client,
                SocketAddr::new(*address, Service::PORT),
                Expect::NoLoss,
            )?;
        }
        ensure!(client.ask(Transport::Tcp, (web[0], Service::PORT))?.source() == lab.internet().ip());
        traffic.survives("an upgrade", || {
            let learnt = || Router::ALL.iter().map(|router| router.routes(lab)).collect::<Result<Vec<_>>>();
            let before = learnt()?;
            lab.stop_agents()?;
            ensure!(learnt()? == before, "the routes went with the agents");
            lab.start_agents().and_then(|()| lab.await_healthy())
        })?;
        for (verb, nodes) in [("cordon", &[1, 2][..]), ("uncordon", &[1, 2, 3])] {
            traffic.survives(verb, || {
                lab.kubectl()?.args([verb, "n3"]).read().and_then(|_| await_routes(lab, &web, nodes))
            })?;
        }
        drop(traffic);
        roll_out(lab, &old_backends, web[0])?;

        let mut local = load_balancer("web");
        (local["metadata"]["name"], local["spec"]["externalTrafficPolicy"]) =
            ("local".into(), "Local".into());
        await_routes(lab, &assigned_addresses(lab, &local)?, &[1, 2])?;
        the_vip_follows_the_api_servers(lab)?;

        let mut talks = Vec::new();
        for address in web.iter().cycle().take(30) {
            talks.push(
                client
                    .with_timeout(Duration::from_secs(30))
                    .connect(Transport::Tcp, (*address, Service::PORT))?,
            );
        }
        lab.node(3).power_off()?;
        // Sooner than the hold time, so it is BFD's doing.
        bootlace_lab::within(Duration::from_secs(15), "BFD to end the routes", || {
            [Router::Bird, Router::Frr].iter().try_for_each(|router| {
                let hops = router.routes(lab)?.remove(&web[0].into()).unwrap_or_default();
                ensure!(hops.len() == 2, "{router:?} has {hops:?}");
                Ok(())
            })
        })?;
        talks.iter_mut().try_for_each(|talk| talk.exchange(b"still there?").map(drop))?;
        mistakes_are_explained(lab, peers)
    })
}

/// Replaces the backends under a stream of new connections.
fn roll_out(lab: &Lab, old: &[Pod], address: IpAddr) -> Result<()> {
    let (client, is_over) =
        (lab.internet().net()?.with_timeout(Duration::from_secs(15)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                client.ask(Transport::Tcp, (address, Service::PORT))?;
                std::thread::sleep(Duration::from_millis(5));
            }
            anyhow::Ok(())
        });
        let replaced = old.iter().zip(1..).try_for_each(|(pod, node)| {
            lab.start_pod(&Pod::manifest("web", &format!("new-{node}"), node))?;
            // As a preStop hook would, it waits until no node picks it.
            lab.api()?.patch(&pod.api_path(), &json!({"metadata": {"labels": {"app": null}}}))?;
            for node in lab.nodes() {
                let is_gone = || {
                    ensure!(!node.bootlace()?.arg("services").read()?.contains(&format!("{}:", pod.ip())));
                    Ok(())
                };
                wait_for("the backend to leave", is_gone)?;
            }
            pod.delete()
        });
        is_over.store(true, Relaxed);
        replaced.and(load.join().unwrap())
    })
}

/// Its process has the sessions of its family on these nodes, and so has carried the agents' routes.
fn the_vip_follows_the_api_servers(lab: &Lab) -> Result<()> {
    let vip = IpAddr::from(VIP);
    Router::Bird.await_route(lab, vip, &[1, 2])?;
    let status = lab.status()?.text();
    ensure!(status.contains(&format!("VIP {vip} is announced by BGP from n1, n2.")), "{status}");
    lab.node(2).stop("kube-apiserver")?;
    Router::Bird.await_route(lab, vip, &[1])?;
    for client in [lab.internet().net()?, lab.node(2).net()?] {
        wait_for("the API server", || Ok(client.connect(Transport::Tcp, (vip, 6443))?))?;
    }
    lab.node(2).start("kube-apiserver")?;
    Router::Bird.await_route(lab, vip, &[1, 2])
}

fn mistakes_are_explained(lab: &Lab, [bird, frr, gobgp]: [Value; 3]) -> Result<()> {
    let mut values = values(&[
        json!({"address": bird["address"], "asn": bird["asn"]}),
        json!({"address": frr["address"], "asn": 65_001}),
        gobgp,
        json!({"address": "172.30.0.99", "asn": 65_002, "passwordSecret": "router"}),
    ]);
    values["vip"] = json!({});
    lab.upgrade(&values)?;
    let causes = ["as when it wants a password", "has ASN 4200000001, not 65001", "no route to the router"];
    wait_for("`bgp` to give the causes", || {
        let outcome = lab.bootlace()?.args(["bgp", "--node=n1"]).outcome()?;
        let text = outcome.text();
        ensure!(outcome.code == Some(1) && causes.iter().all(|cause| text.contains(cause)), "{text}");
        Ok(())
    })?;
    await_failing_status(|| lab.bootlace(), &["--node=n1"], &causes)
}
