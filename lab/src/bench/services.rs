//! What many Services cost: to start with, to change, and to hold. The client is the node itself.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Result, ensure};
use serde_json::json;

use super::process::since_boot;
use super::rig::{self, Rig};
use super::seed::{multiply, octets};
use super::statistics::Estimate;
use super::{Bench, Figure, Stack, Unit};
use crate::{Api, Machine, Netns, PORT, Service, Transport, wait_for};

/// kube-proxy needs minutes for the largest clusters.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Leaves an ordinary cluster with all its Services.
pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    let (node, stack, count) = (rig.subject(), rig.stack, usize::from(bench.options.services));
    if stack == Stack::Bootlace && bench.wants(&[Figure::Memory]) {
        rig.start(&node)?;
        wait_for("the agent", || node.agent_page("/readyz"))?;
        memory(bench, rig, 0)?;
        rig.wipe(&node)?;
    }
    let mut seeded = 0;
    if bench.wants(&[Figure::EndpointChange]) {
        seeded = count / 10;
        seed(rig, 0..seeded)?;
        cold_start(rig, seeded)?;
        endpoint_change(bench, rig, seeded)?;
        rig.wipe(&node)?;
    }
    seed(rig, seeded..count)?;
    bench.say(&format!("the cluster has {count} Services"));
    let mut starts = vec![cold_start(rig, count)?.as_secs_f64()];
    if bench.wants(&[Figure::ColdStart]) {
        while starts.len() < bench.options.starts.into() {
            rig.wipe(&node)?;
            starts.push(cold_start(rig, count)?.as_secs_f64());
        }
        bench.record(
            stack,
            &format!("Cold start, {count} Services"),
            Unit::Seconds,
            Estimate::median(starts),
        )?;
    }
    if bench.wants(&[Figure::Memory]) {
        memory(bench, rig, count)?;
    }
    if bench.wants(&[Figure::EndpointChange]) {
        endpoint_change(bench, rig, count)?;
    }

    rig.start_the_rest()?;
    await_answer(&rig.lab.node(1).net()?, address(count - 1)?, "outside", Duration::from_millis(100))?;
    if bench.wants(&[Figure::Idle]) {
        rig.settle()?;
        let process = rig.process(&node)?;
        let before = process.cpu()?;
        thread::sleep(bench.idle_time());
        let cores = (process.cpu()? - before).div_duration_f64(bench.idle_time());
        bench.record(stack, &format!("CPU when idle, {count} Services"), Unit::Cores, cores)?;
    }
    Ok(())
}

fn memory(bench: &mut Bench, rig: &Rig, services: usize) -> Result<()> {
    rig.settle()?;
    let process = rig.process(&rig.subject())?;
    let [now, peak] = process.resident()?;
    let maps = (rig.stack == Stack::Bootlace).then(|| process.map_memory()).transpose()?;
    let figures = [("Resident memory", now), ("Peak resident memory", peak)];
    (figures.into_iter().chain(maps.map(|bytes| ("BPF maps", bytes)))).try_for_each(|(name, bytes)| {
        bench.record(rig.stack, &format!("{name}, {services} Services"), Unit::Bytes, bytes)
    })
}

pub(super) fn name(n: usize) -> String {
    format!("service-{n:05}")
}

fn cluster_ip(n: usize) -> String {
    format!("10.43.{}", octets(n))
}

fn address(n: usize) -> Result<SocketAddr> {
    Ok(SocketAddr::new(cluster_ip(n).parse()?, Service::PORT))
}

fn test_server(host: &Machine) -> SocketAddr {
    SocketAddr::new(host.ip(), PORT)
}

/// Adds Services that each have one port, and the test server `outside` as their one endpoint.
pub(super) fn seed(rig: &Rig, numbers: Range<usize>) -> Result<()> {
    let (first, ip) = (name(numbers.start), cluster_ip(numbers.start));
    let (mut service, slice) = (rig::service(&first), rig::slice(&first, test_server(&rig.lab.outside())));
    service["spec"]["clusterIP"] = json!(ip);
    rig.api.apply(&service)?;
    rig.api.apply(&slice)?;
    // The addresses come first, or the API server would make the missing ones itself.
    for (path, key) in [
        (format!("/apis/networking.k8s.io/v1/ipaddresses/{ip}"), format!("/registry/ipaddresses/{ip}")),
        (Api::path_of(&service)?, format!("/registry/services/specs/default/{first}")),
        (Api::path_of(&slice)?, format!("/registry/endpointslices/default/{first}")),
    ] {
        multiply(rig, (&path, &key), numbers.clone(), |n| vec![name(n), cluster_ip(n)])?;
    }
    Ok(())
}

/// Starts the stack on a clean node. Returns its process's age when the last, the middle and the first Service answer.
pub(super) fn cold_start(rig: &Rig, services: usize) -> Result<Duration> {
    let node = rig.subject();
    rig.settle()?;
    rig.start(&node)?;
    for n in [services - 1, services / 2, 0] {
        await_answer(&node.net()?, address(n)?, "outside", Duration::from_millis(10))?;
    }
    Ok(since_boot()? - rig.process(&node)?.started()?)
}

/// The clock starts before the write to the API server, whose own time is therefore included.
fn endpoint_change(bench: &mut Bench, rig: &Rig, services: usize) -> Result<()> {
    // kube-proxy takes seconds for a change, and holds back one that comes within a second of the last.
    let (changes, pause) = match rig.stack {
        Stack::Bootlace => (bench.samples(), Duration::from_millis(100)),
        _ => (bench.samples().min(5), Duration::from_millis(1100)),
    };
    let (net, mut seconds) = (rig.subject().net()?, Vec::new());
    let change = |n: usize, backend: &Machine| {
        let slice = rig::slice(&name(n), test_server(backend));
        let (path, patch) = (Api::path_of(&slice)?, json!({"endpoints": slice["endpoints"]}));
        thread::scope(|scope| {
            let start = Instant::now();
            let write = scope.spawn(|| rig.api.patch(&path, &patch));
            let answered = await_answer(&net, address(n)?, &backend.name, Duration::from_secs(1));
            let took = start.elapsed();
            write.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            answered.map(|()| took)
        })
    };
    rig.settle()?;
    let backends = [rig.lab.internet(), rig.lab.outside()];
    // No cold start asks this Service, so it may be left with either backend.
    let n = services / 4;
    for backend in backends.iter().cycle().take(changes) {
        thread::sleep(pause);
        seconds.push(change(n, backend)?.as_secs_f64());
    }
    let name = format!("Endpoint change to first connection, {services} Services");
    bench.record(rig.stack, &name, Unit::Seconds, Estimate::median(seconds))
}

/// Dials until `server` answers, ever less often, so that it is late by a few percent at most and takes little CPU.
fn await_answer(net: &Netns, target: SocketAddr, server: &str, timeout: Duration) -> Result<()> {
    let (net, start) = (net.with_timeout(timeout), Instant::now());
    while !net.ask(Transport::Tcp, target).is_ok_and(|answer| answer.server == server) {
        ensure!(start.elapsed() < LONGEST_WAIT, "{server} never answered at {target}");
        thread::sleep((start.elapsed() / 50).clamp(Duration::from_micros(200), Duration::from_millis(10)));
    }
    Ok(())
}
