//! LoadBalancer addresses, as a client beyond the gateway finds them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::statistics::Estimate;
use super::{Bench, Figure, Stack, Unit};
use crate::router::{NODES_ASN, Router};
use crate::{Lab, Netns, Node, Service, Spec, Transport, wait_for};

const BY_ARP: [u8; 4] = [172, 30, 0, 100];
const BY_BGP: [u8; 4] = [203, 0, 113, 1];
const MOST_SAMPLES: usize = 7;
const BATCH: usize = 250;
const TIMEOUT: Duration = Duration::from_millis(20);

pub(super) fn measure(bench: &mut Bench) -> Result<()> {
    let lab = Lab::boot(Spec::default())?;
    Router::Bird.start(&lab)?;
    // The first node has the API server and the backend, and never loses power.
    let others = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["n1"]}]});
    let pools = json!([
        {"name": "many", "addresses": "100.64.0.0/21", "announce": "both"},
        {"name": "arp", "addresses": IpAddr::from(BY_ARP), "autoAssign": false, "nodeSelector": others},
        {"name": "bgp", "addresses": IpAddr::from(BY_BGP), "autoAssign": false, "nodeSelector": others, "announce": "bgp"},
    ]);
    lab.install(&json!({"loadBalancer": {"pools": pools}, "bgp": {"localASN": NODES_ASN, "peers": [Router::Bird.peer(&lab)]}}))?;
    lab.await_healthy()?;
    lab.servers_on("web", [1])?;
    if bench.wants(&[Figure::Failover]) {
        failover(bench, &lab)?;
    }
    if bench.wants(&[Figure::LoadBalancers]) { scale(bench, &lab) } else { Ok(()) }
}

fn add_service(lab: &Lab, name: &str, pool: &str) -> Result<()> {
    let mut service = Service::manifest("web");
    service["metadata"] = json!({"name": name, "annotations": {"bootlace.io/pool": pool}});
    (service["spec"]["type"], service["spec"]["allocateLoadBalancerNodePorts"]) =
        ("LoadBalancer".into(), false.into());
    lab.api()?.post("/api/v1/namespaces/default/services", &service).map(drop)
}

fn announced_by(node: &Node, prefix: &str) -> Result<usize> {
    Ok(node.agent_page("/metrics")?.matches(&format!("bootlace_l2_announced{{address=\"{prefix}")).count())
}

fn failover(bench: &mut Bench, lab: &Lab) -> Result<()> {
    ["arp", "bgp"].iter().try_for_each(|pool| add_service(lab, pool, pool))?;
    let (client, mut outages) = (lab.internet().net()?.with_timeout(TIMEOUT), [Vec::new(), Vec::new()]);
    for _ in 0..bench.samples().min(MOST_SAMPLES) {
        Router::Bird.await_route(lab, IpAddr::from(BY_BGP), &[2, 3])?;
        lab.await_healthy()?;
        let holds =
            |node: &Node| announced_by(node, &IpAddr::from(BY_ARP).to_string()).is_ok_and(|count| count == 1);
        let holder = wait_for("a holder", || lab.nodes().into_iter().find(holds).context("there is none"))?;
        sleep(Duration::from_secs(2));
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let (client, is_over) = (&client, &is_over);
            let clients = [BY_ARP, BY_BGP]
                .map(|address| scope.spawn(move || outage(client, (address, Service::PORT).into(), is_over)));
            let cut = holder.power_off();
            sleep(Duration::from_secs(3));
            is_over.store(true, Relaxed);
            for (client, samples) in clients.into_iter().zip(&mut outages) {
                samples.push(client.join().ok().flatten().context("no outage began and ended within 3 s")?);
            }
            cut
        })?;
        holder.power_on()?;
    }
    for (how, samples) in ["ARP", "BGP with BFD"].into_iter().zip(outages) {
        let longest = samples.iter().copied().fold(0.0, f64::max);
        bench.record(
            Stack::Bootlace,
            &format!("Outage after a power cut, {how}"),
            Unit::Seconds,
            Estimate::median(samples),
        )?;
        bench.record(
            Stack::Bootlace,
            &format!("Outage after a power cut, {how}, the longest"),
            Unit::Seconds,
            longest,
        )?;
    }
    wait_for("every node to be back", || {
        lab.nodes().iter().try_for_each(|node| announced_by(node, "").map(drop))
    })?;
    lab.await_healthy()
}

/// In seconds, from the start of the first connection that failed to the end of the last.
fn outage(client: &Netns, target: SocketAddr, is_over: &AtomicBool) -> Option<f64> {
    let (mut first, mut last) = (None, None);
    while !is_over.load(Relaxed) {
        let began = Instant::now();
        if client.ask(Transport::Tcp, target).is_err() {
            (first, last) = (first.or(Some(began)), Some(Instant::now()));
        }
        sleep(Duration::from_millis(2));
    }
    Some((last.filter(|last| last.elapsed() > 10 * TIMEOUT)? - first?).as_secs_f64())
}

fn scale(bench: &mut Bench, lab: &Lab) -> Result<()> {
    for total in (1..=4).map(|batches| batches * BATCH) {
        let began = Instant::now();
        (total - BATCH..total).try_for_each(|number| add_service(lab, &format!("lb-{number}"), "many"))?;
        let created = began.elapsed();
        wait_for("every address to be announced", || {
            let routes = Router::Bird.routes(lab)?;
            let routed = routes.values().filter(|hops| hops.len() == 3).count();
            let held = lab.nodes().iter().map(|node| announced_by(node, "100.64.")).sum::<Result<usize>>()?;
            ensure!((routed, held) == (total, total), "{routed} are routed, and {held} held");
            Ok(())
        })?;
        let name = format!("LoadBalancer Services {} to {total}", total - BATCH + 1);
        bench.record(Stack::Bootlace, &format!("{name}, created"), Unit::Seconds, created.as_secs_f64())?;
        bench.record(
            Stack::Bootlace,
            &format!("{name}, announced too"),
            Unit::Seconds,
            began.elapsed().as_secs_f64(),
        )?;
    }
    Ok(())
}
