//! Packet rates, each as a share of a reference that is measured in turns with it.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::load::{Generator, PORT, Path, RUN, Traffic};
use super::rig::{Rig, native_routing};
use super::statistics::Estimate;
use super::{Bench, Figure, Measurement, Stack, Unit};
use crate::{Api, Node, Pod, Service, Transport, wait_for};

/// What every path is measured with. Between pods on two nodes, it is all kinds.
const USUAL: [Traffic; 3] = [Traffic::RoundTrips, Traffic::Connections, Traffic::Throughput];

fn title(traffic: Traffic) -> &'static str {
    match traffic {
        Traffic::RoundTrips => "Round trips/s",
        Traffic::Connections => "Connections/s",
        Traffic::Throughput => "Throughput",
        Traffic::Resets => "Connections/s closed by a reset",
        Traffic::Lookups => "UDP lookups/s",
    }
}

fn expose(rig: &Rig, pod: &Pod) -> Result<Service> {
    rig.expose(&pod.name, SocketAddr::new(pod.ip(), PORT))
}

/// Measures paths against two hosts on the same switch that have no pod network at all.
struct Comparison<'a> {
    rig: &'a Rig,
    bare: Path<'a>,
}

impl Comparison<'_> {
    fn record(&self, bench: &mut Bench, name: &str, path: Path, kinds: &[Traffic]) -> Result<()> {
        self.rig.settle()?;
        kinds.iter().try_for_each(|&traffic| {
            let (pairs, services) =
                (path.paired_with(self.bare, traffic, bench.samples())?, bench.options.services);
            let name = format!("{} as a share of bare hosts', {name}, {services} Services", title(traffic));
            bench.keep(share(name, self.rig.stack, &pairs))
        })
    }
}

pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let (outside, control) = (rig.lab.outside(), rig.lab.control());
    let (from_outside, _server) = (Generator::on(&outside)?, Generator::on(&control)?);
    let bare = Path::open(&from_outside, &outside.net()?, SocketAddr::new(control.ip(), PORT))?;
    let comparison = Comparison { rig, bare };
    if bench.wants(&[Figure::Rates, Figure::Paths, Figure::Policy, Figure::Shortcuts]) {
        routed_natively(bench, &comparison, &from_outside)?;
    }
    if bench.wants(&[Figure::Tunnel]) {
        rig.switch_to_vxlan()?;
        let [client, server] = rig.lab.servers_on("tunnelled", [2, 1])?;
        let (generator, _server) = (Generator::inside(&client)?, Generator::inside(&server)?);
        let path = Path::open(&generator, &client.net()?, expose(rig, &server)?.address())?;
        comparison.record(bench, "through VXLAN", path, &Traffic::ALL)?;
    }
    Ok(())
}

fn routed_natively(bench: &mut Bench, comparison: &Comparison, from_outside: &Generator) -> Result<()> {
    let rig = comparison.rig;
    let (node, other_node, outside) = (rig.subject(), rig.lab.node(1), rig.lab.outside());
    let pods = rig.lab.servers_on("load", [2, 2, 1])?;
    let [pod, near, far] = &pods;
    let (from_pod, from_node) = (Generator::inside(pod)?, Generator::on(&node)?);
    let servers = [Generator::inside(near)?, Generator::inside(far)?, Generator::on(&other_node)?];
    let (to_near, to_far) = (expose(rig, near)?, expose(rig, far)?);

    let of_pod = |target| Path::open(&from_pod, &pod.net()?, target);
    let node_port = |service: &Service| {
        let port = serde_json::from_value(service.object["spec"]["ports"][0]["nodePort"].clone())?;
        Path::open(from_outside, &outside.net()?, SocketAddr::new(node.ip(), port))
    };
    // kube-proxy takes a while over new Services, and would disturb the first figures.
    let (across, within) = (of_pod(to_far.address())?, of_pod(to_near.address())?);
    if bench.wants(&[Figure::Rates]) {
        comparison.record(bench, "across nodes", across, &Traffic::ALL)?;
    }
    if bench.wants(&[Figure::Paths]) {
        for (name, path) in [
            ("within a node", within),
            ("masqueraded to the outside", of_pod(SocketAddr::new(outside.ip(), PORT))?),
            ("NodePort to a pod on that node", node_port(&to_near)?),
            ("NodePort to a pod on another", node_port(&to_far)?),
            ("node to node", Path::open(&from_node, &node.net()?, SocketAddr::new(other_node.ip(), PORT))?),
        ] {
            comparison.record(bench, name, path, &USUAL)?;
        }
        let (name, path) = ("NodePort to a pod on another, with a firewall", node_port(&to_far)?);
        behind_a_firewall(&node, || comparison.record(bench, name, path, &USUAL))?;
    }
    if rig.stack == Stack::Bootlace && bench.wants(&[Figure::Policy]) {
        bench.attempt("policy", |bench| {
            isolated(rig, pod, far, || comparison.record(bench, "with policy", across, &USUAL))
        });
    }
    if rig.stack == Stack::Bootlace && bench.wants(&[Figure::Shortcuts]) {
        let mut values = native_routing();
        values["socketLB"] = json!({"hostNamespaceOnly": false});
        values["loadBalancer"] = json!({"mode": "dsr"});
        rig.lab.upgrade(&values)?;
        rig.lab.await_healthy()?;
        comparison.record(bench, "across nodes with socket LB", across, &USUAL)?;
        comparison.record(bench, "NodePort to a pod on another with DSR", node_port(&to_far)?, &USUAL)?;
    }
    // A `ptp` pod's veth has the address that Flannel's bridge needs.
    drop((from_pod, servers));
    pods.iter().try_for_each(Pod::delete)
}

/// Does `work` while the node has one rule for forwarded packets, which matches none.
fn behind_a_firewall(node: &Node, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let net = node.net()?;
    net.nft("table inet own { chain forward { type filter hook forward priority 0; tcp dport 1 drop; }; }")?;
    let outcome = work();
    net.nft("delete table inet own").and(outcome)
}

/// Does `work` while a policy lets the pods send and receive only the load, and only among themselves.
fn isolated(rig: &Rig, client: &Pod, server: &Pod, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (pods, ports) = (json!({"matchLabels": {"app": "load"}}), json!([{"port": PORT}]));
    let policy = rig.api.apply(&json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "load", "namespace": "default"},
        "spec": {
            "podSelector": pods,
            "ingress": [{"from": [{"podSelector": pods}], "ports": ports}],
            "egress": [{"to": [{"podSelector": pods}], "ports": ports}],
        },
    }))?;
    // One connection that only the client's node can deny, and one that only the server's can.
    let denied = [
        (client.net()?, SocketAddr::new(rig.lab.outside().ip(), crate::PORT)),
        (client.node.net()?, server.address()),
    ];
    let enforced = denied.iter().try_for_each(|(net, target)| {
        wait_for("the policy to be enforced", || {
            let answer = net.with_timeout(Duration::from_millis(300)).ask(Transport::Tcp, *target);
            ensure!(answer.is_err(), "{target} still answers");
            Ok(())
        })
    });
    let outcome = enforced.and_then(|()| work());
    rig.api.delete(&Api::path_of(&policy)?).and(outcome)
}

/// Two pairs of nodes take turns, one recording flows and one not. Then they swap roles, so that whatever else
/// sets them apart cancels out.
pub(super) fn flows(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let nodes = rig.lab.nodes();
    let sides = [&nodes[..2], &nodes[2..]];
    let record_on = |side: usize| {
        for (n, nodes) in sides.into_iter().enumerate() {
            let mut values = native_routing();
            values["hubble"] = json!({"enabled": n == side});
            rig.replace_agents(nodes, &values)?;
        }
        rig.await_ready()
    };
    record_on(0)?;
    let pods = rig.lab.servers_on("load", [1, 2, 3, 4])?;
    let generators = pods.iter().map(Generator::inside).collect::<Result<Vec<_>>>()?;
    let (mut pairs, mut cpu) = (USUAL.map(|_| Vec::new()), [Vec::new(), Vec::new()]);
    for on in [0, 1] {
        if on == 1 {
            record_on(on)?;
        }
        let path = |side: usize| {
            let (server, client) = (2 * side, 2 * side + 1);
            Path::open(&generators[client], &pods[client].net()?, expose(rig, &pods[server])?.address())
        };
        let (with, without) = (path(on)?, path(1 - on)?);
        rig.settle()?;
        for (traffic, pairs) in USUAL.into_iter().zip(&mut pairs) {
            let count = bench.samples() * if traffic == Traffic::Connections { 3 } else { 1 };
            pairs.push(with.paired_with(without, traffic, count)?);
        }
        cpu[0].push(cpu_per_connection(rig, sides[on], with)?);
        cpu[1].push(cpu_per_connection(rig, sides[1 - on], without)?);
    }

    for (traffic, rounds) in USUAL.into_iter().zip(pairs) {
        let mean = |a: f64, b: f64| (a * b).sqrt();
        let crossed = rounds[0].iter().zip(&rounds[1]).map(|(a, b)| (mean(a.0, b.0), mean(a.1, b.1)));
        let name = format!("{} with flows, as a share of without", title(traffic));
        bench.keep(share(name, rig.stack, &crossed.collect::<Vec<_>>()))?;
    }
    for (state, seconds) in ["with", "without"].into_iter().zip(cpu) {
        let name = format!("Both agents' CPU for each connection at full rate, {state} flows");
        bench.record(rig.stack, &name, Unit::Seconds, Estimate::median(seconds))?;
    }
    Ok(())
}

/// What the rates leave out: agents read the flows on another CPU than the load's.
fn cpu_per_connection(rig: &Rig, nodes: &[Node], path: Path) -> Result<f64> {
    let agents = nodes.iter().map(|node| rig.process(node)).collect::<Result<Vec<_>>>()?;
    let used = || agents.iter().map(|agent| agent.cpu()).sum::<Result<Duration>>();
    rig.settle()?;
    let before = used()?;
    let rates = (0..5).map(|_| path.rate(Traffic::Connections)).sum::<Result<f64>>()?;
    // They may be behind.
    thread::sleep(Duration::from_millis(300));
    Ok((used()? - before).as_secs_f64() / (rates * RUN.as_secs_f64()))
}

fn share(name: String, stack: Stack, pairs: &[(f64, f64)]) -> Measurement {
    let estimate = Estimate::median(pairs.iter().map(|(own, reference)| own / reference));
    let rate = Estimate::median(pairs.iter().map(|(own, _)| *own)).value;
    Measurement { name, stack, unit: Unit::Share, estimate, rate: Some(rate) }
}
