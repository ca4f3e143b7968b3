//! One agent in a cluster of thousands of Nodes and their Pods, which exist only in the API.

use std::net::SocketAddr;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::process::{Process, programming_time};
use super::rig::{self, Rig};
use super::seed::{multiply, octets};
use super::statistics::Estimate;
use super::{Bench, Unit, services};
use crate::{Api, PORT, Pod, wait_for};

const PODS_PER_NODE: usize = 4;
/// The last byte of the address of a node's first pod.
const FIRST_POD: usize = 10;
/// Between changes to Nodes, which the agent would otherwise take in together.
const PAUSE: Duration = Duration::from_millis(100);
/// As in the agent's probing.
const FIRST_PROBES: Duration = Duration::from_secs(22);
const STAGGER: Duration = Duration::from_millis(5);

pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let mut sizes: Vec<usize> = bench.options.nodes.iter().map(|&size| size.into()).collect();
    sizes.sort_unstable();
    sizes.dedup();
    // Native routes to nodes that are on no link would be refused, so this takes the chart's defaults.
    rig.lab.upgrade(&json!({}))?;
    // The first is dialled at each start, and the second follows the churning pods.
    services::seed(rig, 0..2)?;
    let mut seeded = 0;
    for size in sizes {
        if seeded > 0 {
            rig.wipe(&rig.subject())?;
        }
        seed(rig, seeded..size)?;
        seeded = size;
        bench.say(&format!("the cluster has {size} Nodes"));
        at_size(bench, rig, size)?;
    }
    Ok(())
}

fn at_size(bench: &mut Bench, rig: &Rig, size: usize) -> Result<()> {
    let (node, samples, idle) = (rig.subject(), bench.samples(), bench.idle_time() / 3);
    let mut record = |what: &str, unit: Unit, value: f64| {
        bench.record(rig.stack, &format!("{size} Nodes, {} Pods: {what}", size * PODS_PER_NODE), unit, value)
    };
    // The API server is on another node, and nothing else here hears of other nodes' objects.
    let kubelet = Process::find(&node, &["kubelet"])?;
    rig.settle()?;
    let (requests_before, received) = (requests(rig)?, kubelet.received()?);
    record("cold start", Unit::Seconds, services::cold_start(rig, 1)?.as_secs_f64())?;
    rig.settle()?;
    let agent = rig.process(&node)?;
    record("CPU to start", Unit::Seconds, agent.cpu()?.as_secs_f64())?;
    record("received to start", Unit::Bytes, kubelet.received()? - received)?;
    record("API requests to start", Unit::Count, requests(rig)? - requests_before)?;

    // Until then it tries the path to each peer for the first time, and the sampled ones often.
    thread::sleep(FIRST_PROBES.max(STAGGER * size as u32 + PAUSE * 30));
    // Seconds that passed, seconds of the agent's CPU, and bytes.
    let spent_on = |work: &dyn Fn() -> Result<()>| -> Result<[f64; 3]> {
        let (start, cpu, received) = (Instant::now(), agent.cpu()?, kubelet.received()?);
        work().and_then(|()| rig.settle())?;
        let cpu = agent.cpu()? - cpu;
        Ok([start.elapsed().as_secs_f64(), cpu.as_secs_f64(), kubelet.received()? - received])
    };
    let [idle_time, idle_cpu, idle_bytes] = spent_on(&|| {
        thread::sleep(idle);
        Ok(())
    })?;
    record("CPU when idle", Unit::Cores, idle_cpu / idle_time)?;
    let mut cost_of = |what: &str, rounds: usize, round: &dyn Fn(usize) -> Result<()>| {
        let [time, cpu, bytes] = spent_on(&|| (0..rounds).try_for_each(round))?;
        let each = |spent: f64, idle: f64| (spent - idle * time / idle_time).max(0.0) / rounds as f64;
        record(&format!("CPU for {what}"), Unit::Seconds, each(cpu, idle_cpu))?;
        record(&format!("received for {what}"), Unit::Bytes, each(bytes, idle_bytes))
    };
    cost_of("a pod elsewhere that comes and goes", 10 * samples, &|round| {
        let pod = add_pod(rig, round % size, PODS_PER_NODE)?;
        let endpoint = SocketAddr::new(serde_json::from_value(pod["status"]["podIP"].clone())?, PORT);
        rig.api.apply(&rig::slice(&services::name(1), endpoint))?;
        rig.api.delete(&format!("{}?gracePeriodSeconds=0", Api::path_of(&pod)?))
    })?;
    cost_of("a Node that comes and goes", samples, &|_| {
        let path = Api::path_of(&add_node(rig, size)?)?;
        thread::sleep(PAUSE);
        rig.api.delete(&path)?;
        thread::sleep(PAUSE);
        Ok(())
    })?;
    record("resident memory", Unit::Bytes, agent.resident()?[0])
}

/// Neither figure includes the API server's time: one is the agent's own histogram, and the other its CPU time.
pub(super) fn arrival(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let (node, samples) = (rig.subject(), bench.samples());
    let size = bench.options.nodes.iter().copied().max().map_or(1, usize::from);
    seed_nodes(rig, 0..size)?;
    rig.replace_agents(std::slice::from_ref(&node), &json!({}))?;
    wait_for("the agent", || node.agent_page("/readyz"))?;
    rig.settle()?;

    let agent = rig.process(&node)?;
    // CPU seconds and elapsed seconds, of the work and a pause in which the agent finishes its part.
    let watch = |work: &dyn Fn() -> Result<()>| -> Result<[f64; 2]> {
        let (start, before) = (Instant::now(), agent.cpu()?);
        work()?;
        thread::sleep(3 * PAUSE);
        Ok([(agent.cpu()? - before).as_secs_f64(), start.elapsed().as_secs_f64()])
    };
    let idle = (0..samples).map(|_| watch(&|| Ok(())).map(|[cpu, time]| cpu / time));
    let idle = Estimate::median(idle.collect::<Result<Vec<_>>>()?).value;

    let arrive = |n| add_node(rig, n).map(drop);
    let leave = |n| rig.api.delete(&format!("/api/v1/nodes/{}", words(n)[0]));
    for (what, change) in [("arrives", &arrive as &dyn Fn(usize) -> Result<()>), ("leaves", &leave)] {
        let (mut programmed, mut used) = (Vec::new(), Vec::new());
        for n in size..size + samples {
            programmed.push(programming_time(&node, || {
                let [cpu, time] = watch(&|| change(n))?;
                used.push((cpu - idle * time).max(0.0));
                Ok(())
            })?);
        }
        for (figure, seconds) in [("until programmed", programmed), ("CPU", used)] {
            let name = format!("{size} Nodes: a Node {what}, {figure}");
            bench.record(rig.stack, &name, Unit::Seconds, Estimate::median(seconds))?;
        }
        // A quick agent that had ignored the Node would have no route to it.
        let route = node.net()?.ip(&format!("route get {}{FIRST_POD}", words(size + samples - 1)[2]));
        ensure!(what == "leaves" || route?.contains("lace_"), "the last Node's pods have no route");
    }
    Ok(())
}

/// How many requests the API server has finished.
fn requests(rig: &Rig) -> Result<f64> {
    let metrics = rig.api.get("/metrics")?;
    let lines = metrics.as_str().unwrap_or_default().lines();
    let counters = lines.filter(|line| line.starts_with("apiserver_request_total{"));
    counters.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
}

/// What tells a Node, and its Pods, from the others: its name, and the starts of its address and its pod CIDR.
pub(super) fn words(n: usize) -> [String; 3] {
    [format!("node-{n:05}"), format!("198.18.{}", octets(n)), format!("10.{}.", octets(n))]
}

pub(super) fn seed_nodes(rig: &Rig, numbers: Range<usize>) -> Result<()> {
    copy(rig, &add_node(rig, numbers.start)?, "minions", numbers)
}

fn seed(rig: &Rig, numbers: Range<usize>) -> Result<()> {
    seed_nodes(rig, numbers.clone())?;
    (0..PODS_PER_NODE).try_for_each(|position| {
        copy(rig, &add_pod(rig, numbers.start, position)?, "pods/default", numbers.clone())
    })
}

fn copy(rig: &Rig, object: &Value, folder: &str, numbers: Range<usize>) -> Result<()> {
    let key = format!("/registry/{folder}/{}", object["metadata"]["name"].as_str().unwrap_or_default());
    multiply(rig, (&Api::path_of(object)?, &key), numbers, |n| words(n).into())
}

/// A Node with a real kubelet's status, as its agent would have marked it.
fn add_node(rig: &Rig, n: usize) -> Result<Value> {
    let (words, mut status) = (words(n), rig.lab.node(1).object()?["status"].take());
    let (name, address, cidr) = (&words[0], &words[1], format!("{}0/24", words[2]));
    status["addresses"] =
        json!([{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]);
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"},
            "annotations": {"bootlace.io/underlay": address, "bootlace.io/pod-blocks": cidr},
        },
        "spec": {"podCIDRs": [cidr]},
        "status": status,
    });
    rig.api.post("/api/v1/nodes", &node)
}

fn add_pod(rig: &Rig, node: usize, position: usize) -> Result<Value> {
    let pod = Pod::manifest(&format!("app-{position}"), &format!("{}-{position}", words(node)[0]), 1);
    pretend_running(rig, pod, node, FIRST_POD + position)
}

/// Creates a Pod on a made-up Node, with the address in that Node's pod CIDR that ends in `last_byte`.
pub(super) fn pretend_running(rig: &Rig, mut pod: Value, node: usize, last_byte: usize) -> Result<Value> {
    let [name, address, cidr] = words(node);
    pod["spec"]["nodeName"] = json!(name);
    let path = Api::path_of(&pod)?;
    rig.api.post(path.rsplit_once('/').map_or(&path, |(collection, _)| collection), &pod)?;
    let ip = format!("{cidr}{last_byte}");
    let status =
        json!({"status": {"phase": "Running", "hostIP": address, "podIP": ip, "podIPs": [{"ip": ip}]}});
    rig.api.patch(&format!("{path}/status"), &status)
}
