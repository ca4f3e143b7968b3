//! One node, `n1`, with controllers that never fail and a clock that moves only when told to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bootlace_model::endpoints::{Attachment, Endpoint, PodLink};
use bootlace_model::host::{HOST_DEVICE, Route, VXLAN_DEVICE, WIREGUARD_DEVICE, pod_device_name};
use bootlace_model::key::PublicKey;
use bootlace_model::network::Path;
use bootlace_model::node::{Action, Conditions, Event, NodeState, NotAdmitted};
use bootlace_model::objects::{Name, Update};
use bootlace_model::probes::{Outcome, ProbePath, Request};
use bootlace_model::reason::Reason;
use bootlace_model::report::{ApiPath, ApiState, Encryption, Problem, Stage};
use bootlace_model::settings::{Current, Live, resolve};
use ipnet::IpNet;
use serde_json::Value;

use crate::cluster::{self, Objects, name};
use crate::host::{Kernel, option};
use crate::show;

const STEP: Duration = Duration::from_millis(100);
const STAGES: [(&str, Stage); 4] = [
    ("kernel", Stage::Kernel),
    ("maps", Stage::Sync),
    ("datapath", Stage::Datapath),
    ("config", Stage::CniConfig),
];

pub struct World {
    node: NodeState,
    kernel: Kernel,
    objects: Objects,
    settings: Current,
    /// Whether the agent has listed the objects, and so hears of changes.
    is_watching: bool,
    /// By peer: `all`, `native`, `api` if it has no API server either, or a size from which on probes are lost.
    losses: BTreeMap<Name, String>,
    now: Duration,
}

fn key(number: u8) -> PublicKey {
    PublicKey([number; 32])
}

fn yaml(text: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(text)?)
}

impl World {
    pub fn new() -> Self {
        let settings = resolve("{}", Live::Unlisted, None).0;
        let node = NodeState::new(name("n1"), settings.clone(), Default::default(), Default::default());
        let (objects, losses) = Default::default();
        Self {
            node,
            kernel: Kernel::new(),
            objects,
            settings,
            is_watching: false,
            losses,
            now: Duration::from_secs(1000),
        }
    }

    /// Returns what the command prints.
    pub fn run(&mut self, command: &str) -> Result<Vec<String>> {
        let (words, body) = command.split_at(command.find('{').unwrap_or(command.len()));
        let mut output = Vec::new();
        match words.split_whitespace().collect::<Vec<_>>()[..] {
            ["settings"] => {
                self.settings = resolve(&yaml(body)?.to_string(), Live::Unlisted, None).0;
                self.tell(Event::Settings(Box::new(self.settings.clone())));
            }
            ["link", device, address, ref options @ ..] => self.kernel.link(device, address, options)?,
            ["unlink", device] => self.kernel.remove_device(device),
            ["route", destination, ref options @ ..] => self.kernel.route(destination, options)?,
            ["rule", "lookup", table] => self.kernel.rule(table.parse()?),
            ["node", node, address, pod_cidr, ref options @ ..] => {
                let key = option(options, "key").map(str::parse).transpose()?.map(key);
                let mut object = cluster::node(node, address, pod_cidr, key);
                if !body.is_empty() {
                    cluster::merge(&mut object, yaml(body)?);
                }
                self.apply("Node", node, object)?;
            }
            ["apply", kind, object] => self.apply(kind, object, yaml(body)?)?,
            ["delete", kind, object] => {
                self.objects.delete(kind, name(object)).map(|update| self.watch(update))?
            }
            ["list"] => self.list()?,
            ["cut-api"] => self.cut_api(),
            ["restart"] => self.restart(),
            ["add", pod] => output.push(self.add(name(pod))),
            ["del", pod] => self.del(&name(pod))?,
            ["lose", peer, what] => _ = self.losses.insert(name(peer), what.into()),
            ["mend", peer] => _ = self.losses.remove(&name(peer)),
            ["wait", seconds] => self.wait(Duration::from_secs(seconds.trim_end_matches('s').parse()?)),
            ["show", what] => output = show::table(&self.node, what)?,
            ["dial", from, to, port] => {
                output.push(show::verdict(&self.node, from.parse()?, to.parse()?, port.parse()?))
            }
            _ => bail!("there is no such command"),
        }
        self.converge();
        Ok(output)
    }

    /// Deletes every pod, and every object but the node's own. The plans must then be those of a fresh start.
    pub fn ensure_nothing_is_left(mut self) -> Result<()> {
        self.list()?;
        let pods: Vec<_> = self.node.endpoints.all.values().map(|endpoint| endpoint.pod.clone()).collect();
        pods.iter().try_for_each(|pod| self.del(pod))?;
        for (kind, object) in
            self.objects.0.keys().filter(|(_, object)| *object != name("n1")).cloned().collect::<Vec<_>>()
        {
            self.run(&format!("delete {kind} {object}"))?;
        }
        self.run("wait 5s")?;
        let left = show::everything(&self.node)?;
        self.restart();
        self.run("list")?;
        let fresh = show::everything(&self.node)?;
        ensure!(left == fresh, "at the end, the node has {left:#?}\nand a fresh one {fresh:#?}");
        Ok(())
    }

    fn tell(&mut self, event: Event) {
        self.node.handle(event, self.now);
    }

    fn apply(&mut self, kind: &str, object: &str, body: Value) -> Result<()> {
        self.objects.apply(kind, name(object), body).map(|update| self.watch(update))
    }

    fn watch(&mut self, update: Update) {
        if self.is_watching {
            self.tell(Event::Cluster(Box::new(update)));
        }
    }

    fn list(&mut self) -> Result<()> {
        let path = Ok(ApiPath { address: "api:6443".into(), found_by: String::new() });
        let (server, addresses, warnings, failovers) = Default::default();
        self.tell(Event::Api(ApiState { path, server, addresses, warnings, failovers }));
        self.is_watching = true;
        self.objects.list()?.into_iter().for_each(|update| self.watch(update));
        Ok(())
    }

    /// Until the next `list`.
    fn cut_api(&mut self) {
        let path = Err(Problem::new(Reason::ApiNotFound, "no answer", ""));
        let (server, addresses, warnings, failovers) = Default::default();
        self.tell(Event::Api(ApiState { path, server, addresses, warnings, failovers }));
        self.is_watching = false;
    }

    /// The next agent has what the last one stored, and no API server until `list`.
    fn restart(&mut self) {
        let next = NodeState::new(
            name("n1"),
            self.settings.clone(),
            self.kernel.0.clone().into(),
            self.node.endpoints.freed.clone(),
        );
        let last = std::mem::replace(&mut self.node, next);
        self.is_watching = false;
        last.endpoints
            .all
            .values()
            .for_each(|endpoint| self.tell(Event::EndpointAdded(Box::new(endpoint.clone()))));
        let stored = serde_json::to_string(&last.checkpoint()).unwrap();
        self.tell(Event::Restored(serde_json::from_str(&stored).unwrap()));
    }

    fn add(&mut self, pod: Name) -> String {
        self.tell(Event::RuntimeCalled);
        let uid = pod.to_string();
        let addresses = match self.node.admit(&pod, Some(&uid), self.now) {
            Ok(addresses) => addresses,
            Err(NotAdmitted::Yet(why)) => return format!("try again: {why}"),
            Err(NotAdmitted::Exhausted(problem)) => return format!("refused: {}", problem.message),
        };
        let device =
            pod_device_name((self.now.as_millis() as u64 + self.kernel.0.devices.len() as u64) << 20);
        let index = self.kernel.ensure_device(&device);
        self.converge();
        let shown = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
        let link = PodLink {
            device,
            index,
            mac: [0; 6],
            addresses,
            netns_cookie: None,
            bandwidth: Default::default(),
        };
        let attachment = Attachment { container_id: uid.clone(), ifname: "eth0".into() };
        self.tell(Event::EndpointAdded(Box::new(Endpoint {
            attachment,
            pod,
            pod_uid: Some(uid),
            link,
            host_ports: Vec::new(),
        })));
        self.now += STEP;
        shown
    }

    fn del(&mut self, pod: &Name) -> Result<()> {
        let endpoint = self.node.endpoints.all.values().find(|endpoint| endpoint.pod == *pod);
        self.kernel.remove_device(&endpoint.context("there is no such pod")?.link.device);
        Ok(())
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now =
                self.node.next_deadline().unwrap_or(end).clamp(self.now + STEP, end.max(self.now + STEP));
            self.converge();
        }
    }

    /// Each round lets a further stage run, or takes in what the last one changed.
    fn converge(&mut self) {
        for _ in 0..STAGES.len() {
            self.node.host.replace(self.kernel.0.clone());
            self.node.plan(self.now);
            if self.node.may_reconcile(Stage::Datapath) {
                self.make_devices();
                self.make_routes();
            }
            for (controller, stage) in STAGES {
                if self.node.may_reconcile(stage) {
                    self.tell(Event::Reconciled(controller, stage, Conditions::default()));
                }
            }
            for action in self.node.advance(self.now) {
                if let Action::Probe(requests) = action {
                    self.tell(Event::Probed(
                        requests
                            .into_iter()
                            .map(|request| (request.clone(), self.outcome(&request)))
                            .collect(),
                    ));
                }
            }
        }
    }

    fn make_devices(&mut self) {
        let (vxlan, wireguard) = (self.node.settings.uses_vxlan(), *self.node.network.uses_wireguard);
        for (device, is_wanted) in [(HOST_DEVICE, true), (VXLAN_DEVICE, vxlan), (WIREGUARD_DEVICE, wireguard)]
        {
            if is_wanted { _ = self.kernel.ensure_device(device) } else { self.kernel.remove_device(device) }
        }
        self.tell(Event::WireGuard(wireguard.then_some((Encryption::Kernel, key(1)))));
    }

    fn make_routes(&mut self) {
        let (node, routes) = (&self.node, &mut self.kernel.0.routes);
        let pods = node.endpoints.by_address.keys().map(|address| IpNet::from(*address));
        routes.retain(|route| !Route::is_own(route));
        routes.extend(
            node.network
                .routes
                .keys()
                .copied()
                .chain(pods)
                .filter_map(|to| node.route_to(to, node.tunnels())),
        );
    }

    fn outcome(&self, Request { peer, probe, .. }: &Request) -> Outcome {
        let is_native = match probe.path {
            ProbePath::Routed | ProbePath::IfInSync => self.node.monitor.proven().contains_key(peer),
            path => path != ProbePath::Tunnel,
        };
        let is_lost = self.losses.get(peer).is_some_and(|what| match what.as_str() {
            "all" => true,
            "native" => is_native,
            "api" => probe.path == ProbePath::IfInSync,
            size => size.parse().is_ok_and(|size| probe.size >= size),
        });
        let plan = &self.node.network.peers[peer];
        let is_dropped = plan.path == Path::None && probe.destination != plan.underlay;
        if is_lost || is_dropped { Outcome::Lost } else { Outcome::Answered }
    }
}
