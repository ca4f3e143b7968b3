//! Two backends behind every kind of Service, and the clients that dial them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Api, Family, Lab, Netns, Node, PORT, Pod, Service, Transport, wait_for};
use serde_json::json;

use super::super::pod_in;
use super::super::rounds::Rounds;

pub const NAMESPACE: &str = "policy-verdict";
const SIGNALS: &str = "policy-verdict-signals";
pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
const HOST_PORT: u16 = 18_450;
/// Each Service's traffic policies, and its port, which no other test uses on a node's address.
const SERVICES: [(&str, u16); 2] = [("Cluster", 18_451), ("Local", 18_452)];

/// Holds the [`foreign`] addresses.
const ROUTED: [&str; 2] = ["203.0.113.0/27", "2001:db8:113::/64"];

/// By family.
pub type Addresses = [IpAddr; 2];

pub struct Client {
    pub addresses: Addresses,
    pub net: Netns,
    pub is_outside: bool,
}

pub struct Target {
    pub addresses: Addresses,
    pub port: u16,
    /// No node has the address, so a route decides where an outsider enters.
    pub is_routed: bool,
    pub is_for_outsiders: bool,
}

pub struct Scene<'a> {
    lab: &'a Lab,
    pub rounds: Rounds<'a>,
    /// The backends `a` on n1 and `b` on n2, and `c` on n1, which only dials.
    pub pods: Vec<Pod<'a>>,
    pub clients: Vec<Client>,
    pub targets: Vec<Target>,
}

fn of_node(node: &Node) -> Addresses {
    FAMILIES.map(|family| node.ip_in(family))
}

/// An address that nothing in the lab has.
fn foreign(host: u8) -> Addresses {
    [[203, 0, 113, host].into(), [0x2001, 0xdb8, 0x113, 0, 0, 0, 0, host.into()].into()]
}

impl<'a> Scene<'a> {
    pub fn build(lab: &'a Lab) -> Result<Self> {
        lab.namespace(NAMESPACE)?;
        let mut manifests =
            vec![pod_in(NAMESPACE, "a", 1), pod_in(NAMESPACE, "b", 2), pod_in(NAMESPACE, "c", 1)];
        for backend in &mut manifests[..2] {
            let port = |protocol| json!({"containerPort": PORT, "hostPort": HOST_PORT, "protocol": protocol});
            backend["spec"]["containers"][0]["ports"] = json!([port("TCP"), port("UDP")]);
            backend["metadata"]["labels"]["role"] = "backend".into();
        }
        let (rounds, pods) = Rounds::start(lab, SIGNALS, manifests)?;
        let mut scene = Self { lab, rounds, pods, clients: Vec::new(), targets: Vec::new() };

        let client = |addresses, net| Client { addresses, net, is_outside: false };
        for pod in &scene.pods[1..] {
            scene.clients.push(client([pod.ips[0], pod.ips[1]], pod.net()?));
        }
        // n1 has a backend, and n3 has none.
        for node in [lab.node(1), lab.node(3)] {
            scene.clients.push(client(of_node(&node), node.net()?));
        }
        let outsider = client(FAMILIES.map(|family| lab.outside().ip_in(family)), lab.outside().net()?);
        scene.clients.push(Client { is_outside: true, ..outsider });

        for pod in &scene.pods[..2] {
            let direct = Target { is_for_outsiders: false, ..Target::at([pod.ips[0], pod.ips[1]], PORT) };
            scene.targets.extend([direct, Target::at(of_node(&pod.node), HOST_PORT)]);
        }
        for (number, (policy, port)) in (0..).zip(SERVICES) {
            scene.add_service(policy, port, foreign(10 + number), foreign(20 + number))?;
        }
        Ok(scene)
    }

    fn add_service(
        &mut self,
        policy: &str,
        port: u16,
        balancer: Addresses,
        external: Addresses,
    ) -> Result<()> {
        let (lab, at_a_node) = (self.lab, of_node(&self.lab.node(2)));
        let mut manifest = Service::manifest(&policy.to_lowercase());
        manifest["metadata"]["namespace"] = NAMESPACE.into();
        let spec = &mut manifest["spec"];
        spec["type"] = "LoadBalancer".into();
        spec["selector"] = json!({"role": "backend"});
        spec["externalIPs"] = json!([external, at_a_node].concat());
        (spec["internalTrafficPolicy"], spec["externalTrafficPolicy"]) = (policy.into(), policy.into());
        (spec["ports"][0]["port"], spec["ports"][1]["port"]) = (port.into(), port.into());
        let Service { object, cluster_ips } = lab.apply_service(&manifest)?;
        let status = json!({"status": {"loadBalancer": {"ingress": balancer.map(|ip| json!({"ip": ip}))}}});
        lab.api()?.patch(&format!("{}/status", Api::path_of(&object)?), &status)?;

        // The API server gives one port's two protocols the same node port.
        let node_port = object["spec"]["ports"][0]["nodePort"].as_u64().context("no node port")? as u16;
        ensure!(
            object["spec"]["ports"][1]["nodePort"] == node_port,
            "two node ports: {}",
            object["spec"]["ports"]
        );
        self.targets.extend(lab.nodes().iter().map(|node| Target::at(of_node(node), node_port)));
        self.targets.extend([
            Target { is_for_outsiders: false, ..Target::at([cluster_ips[0], cluster_ips[1]], port) },
            Target { is_routed: true, ..Target::at(balancer, port) },
            Target { is_routed: true, ..Target::at(external, port) },
            Target::at(at_a_node, port),
        ]);
        for (node, address) in lab.nodes().iter().flat_map(|node| balancer.map(|address| (node, address))) {
            await_both_backends(&node.net()?, (address, port).into())?;
        }
        Ok(())
    }

    /// Every address that a policy could see, and some that it should not.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let mut addresses: Vec<_> = self.pods.iter().flat_map(|pod| pod.ips.clone()).collect();
        for node in self.lab.nodes() {
            let gateways = node
                .pod_cidrs()?
                .into_iter()
                .filter_map(|cidr| cidr.hosts().find(|ip| *ip != cidr.network()));
            addresses.extend(gateways.chain(of_node(&node)));
        }
        addresses.extend(FAMILIES.map(|family| self.lab.outside().ip_in(family)));
        Ok(addresses)
    }

    /// Has the outsider enter by this node.
    pub fn route_by(&self, node: &Node) -> Result<()> {
        let net = self.lab.outside().net()?;
        for (range, gateway) in ROUTED.into_iter().zip(of_node(node)) {
            net.ip(&format!("route replace {range} via {gateway}"))?;
        }
        Ok(())
    }

    pub fn remove(self) -> Result<()> {
        let (api, net) = (self.lab.api()?, self.lab.outside().net()?);
        ROUTED.iter().try_for_each(|range| net.ip(&format!("route delete {range}")).map(drop))?;
        [NAMESPACE, SIGNALS].iter().try_for_each(|name| api.delete(&format!("/api/v1/namespaces/{name}")))
    }
}

impl Target {
    fn at(addresses: Addresses, port: u16) -> Self {
        Self { addresses, port, is_routed: false, is_for_outsiders: true }
    }
}

fn await_both_backends(net: &Netns, target: SocketAddr) -> Result<()> {
    let (net, mut servers) = (net.with_timeout(super::super::SILENCE), BTreeSet::new());
    wait_for(&format!("both backends at {target}"), || {
        for _ in 0..8 {
            servers.insert(net.ask(Transport::Udp, target)?.server);
        }
        ensure!(servers.len() == 2, "only {servers:?} answered");
        Ok(())
    })
}
