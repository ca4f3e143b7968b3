//! A lab with one stack, which the benchmark starts and stops node by node.
//!
//! At first the controller manager and the scheduler are off, so that they do not act on the objects that a run
//! makes up. Until they start, agents are plain pods, from the template of the chart's DaemonSet.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Stack;
use super::process::Process;
use crate::product::DAEMON_SET;
use crate::{Api, Family, Lab, Node, ProxyMode, Run, Service, Spec, items, reference, wait_for};

const CONTROLLERS: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

pub(super) struct Rig {
    pub lab: Lab,
    pub api: Api,
    pub stack: Stack,
}

impl Rig {
    pub fn boot(stack: Stack, nodes: u8) -> Result<Self> {
        let lab = Lab::boot(Spec { nodes, reference_cni: stack != Stack::Bootlace, ..Spec::default() })?;
        lab.namespace("kube-system")?;
        for node in lab.nodes() {
            wait_for("a pod CIDR", || node.pod_cidrs())?;
        }
        CONTROLLERS.iter().try_for_each(|controller| lab.control().stop(controller))?;
        if stack == Stack::Bootlace {
            lab.install(&native_routing())?;
        }
        Ok(Self { api: lab.api()?, lab, stack })
    }

    /// The node that is measured. The API server is on the other.
    pub fn subject(&self) -> Node<'_> {
        self.lab.node(2)
    }

    /// Starts the agent, with the chart's present values, or kube-proxy. It does not wait.
    pub fn start(&self, node: &Node) -> Result<()> {
        match self.stack {
            Stack::Nftables => node.start_kube_proxy(ProxyMode::Nftables, &[]),
            Stack::Iptables => node.start_kube_proxy(ProxyMode::Iptables, &[]),
            Stack::Bootlace => {
                let mut pod = self.api.get(DAEMON_SET)?["spec"]["template"].take();
                pod["metadata"]["name"] = json!(format!("bootlace-{}", node.name));
                pod["spec"]["nodeName"] = json!(node.name);
                self.api.post("/api/v1/namespaces/kube-system/pods", &pod).map(drop)
            }
        }
    }

    /// Stops it, and removes all that it has put in the kernel.
    pub fn wipe(&self, node: &Node) -> Result<()> {
        if self.stack == Stack::Bootlace {
            delete_agent(node)?;
            return node.bootlace()?.arg("cleanup").read().map(drop);
        }
        node.stop("kube-proxy")?;
        node.sh("kube-proxy --cleanup").map(drop)
    }

    /// Makes it an ordinary cluster, with the stack on every node. The subject must be running it.
    pub fn start_the_rest(&self) -> Result<()> {
        if self.stack == Stack::Bootlace {
            // The DaemonSet makes its own.
            delete_agent(&self.subject())?;
        } else {
            self.start(&self.lab.node(1))?;
        }
        CONTROLLERS.iter().try_for_each(|controller| self.lab.control().start(controller))?;
        self.await_all()
    }

    /// Follows [`Self::start_the_rest`]. Only new pods get the tunnel's MTU.
    pub fn switch_to_vxlan(&self) -> Result<()> {
        match self.stack {
            Stack::Bootlace => self.lab.upgrade(&json!({"routingMode": "tunnel"}))?,
            _ => reference::switch_to_vxlan(&self.lab)?,
        }
        self.await_all()
    }

    fn await_all(&self) -> Result<()> {
        if self.stack == Stack::Bootlace { self.lab.await_healthy() } else { self.await_ready() }
    }

    /// Gives these nodes new agents, with these values. It does not wait for them.
    pub fn replace_agents(&self, nodes: &[Node], values: &Value) -> Result<()> {
        self.lab.upgrade(values)?;
        crate::wait::each(nodes, |node| {
            node.agent().map_or(Ok(()), |agent| agent.delete())?;
            self.start(node)
        })
    }

    /// Waits until every node can run pods.
    pub fn await_ready(&self) -> Result<()> {
        for node in self.lab.nodes().iter().filter(|_| self.stack == Stack::Bootlace) {
            wait_for(&format!("the agent on {}", node.name), || {
                let pod = self.api.get(&node.agent()?.api_path())?;
                ensure!(
                    items(&pod["status"]["containerStatuses"]).iter().all(|one| one["ready"] == true),
                    "not ready"
                );
                Ok(())
            })?;
        }
        wait_for("the nodes", || self.lab.ensure_nodes_ready())
    }

    /// The agent or kube-proxy.
    pub fn process(&self, node: &Node) -> Result<Process> {
        Process::find(
            node,
            if self.stack == Stack::Bootlace { &["/usr/bin/bootlace", "agent"] } else { &["kube-proxy"] },
        )
    }

    /// Waits until the lab is nearly idle, or for 30 s at most.
    pub fn settle(&self) -> Result<()> {
        const INTERVAL: Duration = Duration::from_millis(300);
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(30) {
            let machines = self.lab.machines();
            let processes = machines.iter().map(Process::all_on).collect::<Result<Vec<_>>>()?.concat();
            let used = || processes.iter().filter_map(|process| process.cpu().ok()).sum::<Duration>();
            let before = used();
            thread::sleep(INTERVAL);
            if used().checked_sub(before).is_some_and(|spent| spent < INTERVAL / 5) {
                break;
            }
        }
        Ok(())
    }

    /// Makes a NodePort Service for one endpoint, over TCP and UDP. It has no selector, so it comes with its slice.
    pub fn expose(&self, name: &str, endpoint: SocketAddr) -> Result<Service> {
        let both = |port: u16| json!([{"name": "tcp", "port": port}, {"name": "udp", "port": port, "protocol": "UDP"}]);
        let (mut service, mut slice) = (service(name), slice(name, endpoint));
        service["spec"] = json!({"type": "NodePort", "ports": both(Service::PORT)});
        slice["ports"] = both(endpoint.port());
        self.api.apply(&slice)?;
        self.lab.apply_service(&service)
    }
}

/// Its Services can answer before its kubelet has said that it runs.
fn delete_agent(node: &Node) -> Result<()> {
    wait_for("the agent", || node.agent())?.delete()
}

pub(super) fn native_routing() -> Value {
    json!({"routingMode": "native", "autoDirectNodeRoutes": true, "ipv4NativeRoutingCIDR": Family::V4.pod_range()})
}

pub(super) fn service(name: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"ports": [{"name": "tcp", "port": Service::PORT}]},
    })
}

pub(super) fn slice(service: &str, endpoint: SocketAddr) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": service, "namespace": "default", "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "tcp", "port": endpoint.port()}],
        "endpoints": [{"addresses": [endpoint.ip()], "conditions": {"ready": true}}],
    })
}
