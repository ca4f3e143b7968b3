//! Common steps and assertions.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{
    Answer, Api, Lab, Machine, Netns, Node, PORT, Pod, Run, Service, Transport, items, wait_for,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

pub const TCP_AND_UDP: [Transport; 2] = [Transport::Tcp, Transport::Udp];

/// The standing pods of a shared cluster: two on n1, and one on n2.
pub fn web_pods(lab: &Lab) -> Result<[Pod<'_>; 3]> {
    Ok([lab.pod("web-0")?, lab.pod("web-1")?, lab.pod("web-2")?])
}

/// Asks once, and checks who answered.
pub fn reach(
    from: &Netns,
    transport: Transport,
    target: impl Into<SocketAddr>,
    server: &str,
) -> Result<Answer> {
    let target = target.into();
    let answer =
        from.ask(transport, target).with_context(|| format!("{transport:?} to {server} at {target}"))?;
    ensure!(answer.server == server, "{target} is {}, not {server}", answer.server);
    Ok(answer)
}

/// Checks that every pod reaches every other, in each family and under its own address.
pub fn ensure_mesh(pods: &[Pod]) -> Result<()> {
    for (client, server) in pods.iter().flat_map(|a| pods.iter().map(move |b| (a, b))) {
        for (&source, &target) in client.ips.iter().zip(&server.ips) {
            for transport in TCP_AND_UDP {
                let answer = reach(&client.net()?, transport, (target, PORT), &server.name);
                let seen = answer.with_context(|| format!("from {}", client.name))?.source();
                ensure!(seen == source, "{} saw {} as {seen}", server.name, client.name);
            }
        }
    }
    Ok(())
}

/// Makes a Service that leads to a machine's test server. No controller is involved.
pub fn service_for(lab: &Lab, name: &str, backend: &Machine) -> Result<Service> {
    let mut service = Service::manifest(name);
    service["spec"]["selector"] = Value::Null;
    lab.api()?.apply(&json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": name}},
        "addressType": if backend.ip().is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": [{"addresses": [backend.ip()]}],
        "ports": [{"name": "tcp", "protocol": "TCP", "port": PORT}, {"name": "udp", "protocol": "UDP", "port": PORT}],
    }))?;
    lab.apply_service(&service)
}

pub fn load_balancer(name: &str) -> Value {
    let mut service = Service::manifest(name);
    service["spec"]["type"] = json!("LoadBalancer");
    service
}

/// Applies a Service, and waits until Bootlace has assigned its addresses.
pub fn assigned_addresses(lab: &Lab, service: &Value) -> Result<Vec<IpAddr>> {
    lab.apply_service(service)?;
    wait_for("the Service's addresses", || {
        let status = lab.api()?.get(&Api::path_of(service)?)?["status"].take();
        ensure!(status["conditions"][0]["status"] == "True", "{status}");
        let ingress = items(&status["loadBalancer"]["ingress"]).iter();
        ingress.map(|entry| Ok(entry["ip"].as_str().context("no address")?.parse()?)).collect()
    })
}

/// Waits until `bootlace status` fails, and says all of `words`.
pub fn await_failing_status(
    bootlace: impl Fn() -> Result<Command>,
    args: &[&str],
    words: &[&str],
) -> Result<()> {
    wait_for(&format!("`status` to fail and name {words:?}"), || {
        let status = bootlace()?.arg("status").args(args).outcome()?;
        let text = status.text();
        ensure!(
            status.code == Some(1) && words.iter().all(|word| text.contains(word)),
            "exit {:?}:\n{text}",
            status.code
        );
        Ok(())
    })
}

/// Kills an agent, and waits until the kubelet has started the next. It needs no API server.
pub fn crash(agent: &Pod) -> Result<()> {
    let before = agent.node.agent_log().len();
    agent.signal(Signal::SIGKILL)?;
    wait_for("the next agent to start", || {
        ensure!(agent.node.agent_log().len() != before);
        agent.node.agent_page("/healthz").map(drop)
    })
}

/// The agent's report, from `bootlace status --local` on its node.
pub fn local_report(node: &Node) -> Result<Value> {
    let status = node.bootlace()?.args(["status", "--local", "--format=json"]).outcome()?;
    let document: Value = serde_json::from_str(&status.stdout).with_context(|| status.text())?;
    let report = document["nodes"][0]["report"].clone();
    ensure!(report.is_object(), "no report in {}", status.stdout);
    Ok(report)
}

/// One sample of the agent's own metrics.
pub fn metric(node: &Node, series: &str) -> Result<u64> {
    let page = node.agent_page("/metrics")?;
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.with_context(|| format!("{} has no metric {series}:\n{page}", node.name))
}

/// As a cloud's route controller does. Returns the condition.
pub fn declare_network_unavailable(lab: &Lab, node: &Node) -> Result<Value> {
    let mut conditions = items(&node.object()?["status"]["conditions"]).to_vec();
    conditions.retain(|condition| condition["type"] != "NetworkUnavailable");
    conditions.push(json!({"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}));
    let stored = lab
        .api()?
        .patch(&format!("{}/status", node.api_path()), &json!({"status": {"conditions": conditions}}))?;
    let found = items(&stored["status"]["conditions"])
        .iter()
        .find(|condition| condition["reason"] == "NoRouteCreated");
    found.cloned().context("the condition was not stored")
}

/// Waits for a warning Event whose message has all of `words`.
pub fn await_warning(lab: &Lab, words: &[&str]) -> Result<Value> {
    wait_for(&format!("an Event that names {words:?}"), || {
        let events = lab.api()?.list("/api/v1/events?fieldSelector=type=Warning")?;
        let messages: Vec<_> =
            events.iter().map(|event| event["message"].as_str().unwrap_or_default()).collect();
        let found = messages.iter().position(|message| words.iter().all(|word| message.contains(word)));
        Ok(events[found.with_context(|| format!("there are only {messages:#?}"))?].clone())
    })
}

/// The pod addresses in a node's IP allocation files.
pub fn allocated_ips(node: &Node) -> Result<BTreeSet<IpAddr>> {
    let mut text = String::new();
    // The directory comes with the first allocation.
    for file in fs::read_dir(node.path("/run/bootlace/leases")?).into_iter().flatten() {
        text += &fs::read_to_string(file?.path())?;
    }
    let cidrs = node.pod_cidrs()?;
    let words = text.split(|character: char| !character.is_ascii_hexdigit() && !".:".contains(character));
    let addresses = words.filter_map(|word| word.parse::<IpAddr>().ok());
    Ok(addresses.filter(|address| cidrs.iter().any(|cidr| cidr.contains(address))).collect())
}

/// Checks that a node has an IP allocation and a device for each of these pods, and no others.
pub fn ensure_holds_only(node: &Node, pods: &[&Pod]) -> Result<()> {
    let (allocated, in_use) =
        (allocated_ips(node)?, pods.iter().flat_map(|pod| pod.ips.clone()).collect::<BTreeSet<_>>());
    ensure!(allocated == in_use, "{} has allocated {allocated:?}, but its pods have {in_use:?}", node.name);
    let links: Value = serde_json::from_str(&node.net()?.ip("-json link")?)?;
    let names = items(&links).iter().filter_map(|link| link["ifname"].as_str());
    let devices: Vec<_> =
        names.filter(|name| name.starts_with("lace") && !name.starts_with("lace_")).collect();
    ensure!(
        devices.len() == pods.len(),
        "{} has {} pods, and the devices {devices:?}",
        node.name,
        pods.len()
    );
    Ok(())
}

/// A device as `ip -json link` describes it.
pub fn link(net: &Netns, device: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&net.ip(&format!("-json link show dev {device}"))?)?[0].take())
}

/// Counts the packets that pass a netfilter hook, until it is dropped.
pub struct Counter {
    net: Netns,
    table: String,
}

impl Counter {
    /// `family` is `inet` on a host, or `bridge` on the switch. A packet counts once for each match.
    pub fn new(net: Netns, family: &str, hook: &str, matches: &[&str]) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let table = format!("{family} counter{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let rules: String =
            matches.iter().map(|it| format!("add rule {table} watch {it} counter name seen; ")).collect();
        net.nft(&format!(
            "add table {table}; add counter {table} seen; \
             add chain {table} watch {{ type filter hook {hook} priority -10; }}; {rules}"
        ))?;
        Ok(Self { net, table })
    }

    pub fn packets(&self) -> Result<u64> {
        let listing = self.net.nft(&format!("list counter {} seen", self.table))?;
        Ok(listing
            .split_whitespace()
            .skip_while(|&word| word != "packets")
            .nth(1)
            .context("no count")?
            .parse()?)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        let _ = self.net.nft(&format!("delete table {}", self.table));
    }
}
