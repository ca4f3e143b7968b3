//! The cluster that the checks share, and Services whose endpoints they write themselves.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result};
use bootlace_lab::{Api, Family, Lab, PORT, Pod, Run, Service, tools};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::probe::Client;

/// Where the second container of [`Cluster::far`] listens, under the name `far-second`.
pub const SECOND_PORT: u16 = 8081;

/// Clients are on n1, which is in zone `z1`. n2 is in `z2`.
pub struct Cluster<'a> {
    pub lab: &'a Lab,
    pub api: Api,
    /// The pod of the clients `pod` and `per_packet`.
    pub caller: Pod<'a>,
    /// A backend on n1.
    pub near: Pod<'a>,
    /// A backend on n2.
    pub far: Pod<'a>,
    /// A backend in n2's own network namespace.
    pub far_host: Pod<'a>,
    pub pod: Client,
    pub per_packet: Client,
    pub host: Client,
    pub outside: Client,
    /// Runs after each change to a slice or a load balancer's status.
    pub after_change: fn(&Cluster) -> Result<()>,
    numbers: AtomicU8,
    /// The API server's allocators starve each other when many Services are made at once.
    creating: Mutex<()>,
}

impl<'a> Cluster<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let api = lab.api()?;
        for node in lab.nodes() {
            let zone = json!({"topology.kubernetes.io/zone": format!("z{}", node.number)});
            api.patch(&node.api_path(), &json!({"metadata": {"labels": zone}}))?;
            // The kernel would rate-limit ICMP rejections when many checks cause them at once.
            node.net()?.sysctl("ipv4/icmp_ratelimit", "0")?;
            node.net()?.sysctl("ipv6/icmp/ratelimit", "0")?;
        }
        for &family in lab.spec.families.all() {
            let route =
                format!("route replace {} via {}", load_balancer_range(family), lab.node(1).ip_in(family));
            lab.outside().net()?.ip(&route)?;
        }
        // Until a Service has such an address, n1 answers with an ICMP redirect, which the client would keep.
        lab.outside()
            .sh("for accept in /proc/sys/net/*/conf/*/accept_redirects; do echo 0 > $accept; done")?;
        finish_checksums_on_the_wire(lab)?;

        let [caller, near, far, far_host] =
            lab.start_pods(&manifests())?.try_into().ok().context("a pod went missing")?;
        Ok(Self {
            pod: Client::new("a pod", caller.net()?),
            per_packet: Client::new("a pod without socket hooks", caller.net()?.unhooked()),
            host: Client::new("the host", lab.node(1).net()?),
            outside: Client::new("outside", lab.outside().net()?),
            after_change: |_| Ok(()),
            numbers: AtomicU8::new(20),
            creating: Mutex::default(),
            lab,
            api,
            caller,
            near,
            far,
            far_host,
        })
    }

    pub fn pods(&self) -> [&Client; 2] {
        [&self.pod, &self.per_packet]
    }

    pub fn inside(&self) -> [&Client; 3] {
        [&self.pod, &self.per_packet, &self.host]
    }

    pub fn everyone(&self) -> [&Client; 4] {
        [&self.pod, &self.per_packet, &self.host, &self.outside]
    }

    /// For names, addresses and ports that no other check uses.
    pub fn fresh_number(&self) -> u8 {
        let next =
            self.numbers.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |used| used.checked_add(1));
        next.expect("the checks have used up their numbers")
    }

    pub fn sites(&self) -> impl Iterator<Item = Site<'_>> {
        self.lab.spec.families.all().iter().map(|&family| Site { cluster: self, family })
    }

    pub fn primary(&self) -> Site<'_> {
        Site { cluster: self, family: self.lab.spec.families.primary() }
    }

    /// One series of a node's agent, such as `bootlace_map_entries{map="pods"}`.
    pub fn metric(&self, node: u8, series: &str) -> Result<u64> {
        crate::support::metric(&self.lab.node(node), series)
    }
}

fn manifests() -> [Value; 4] {
    let [caller, near, mut far, mut far_host] = [("caller", 1), ("near", 1), ("far", 2), ("far-host", 2)]
        .map(|(name, node)| Pod::manifest(name, name, node));
    let first = far["spec"]["containers"][0].take();
    let command = ["lab-helper", "serve", "far-second", &SECOND_PORT.to_string()];
    far["spec"]["containers"] =
        json!([first, merged(first.clone(), json!({"name": "second", "command": command}))]);
    far_host["spec"]["hostNetwork"] = json!(true);
    [caller, near, far, far_host]
}

/// Between veths a checksum is never finished and so never checked. This makes the switch finish it as a
/// network card would, from what the sender left in the packet.
fn finish_checksums_on_the_wire(lab: &Lab) -> Result<()> {
    for machine in lab.nodes().iter().map(Deref::deref).chain([&lab.outside(), &lab.internet()]) {
        lab.switch()
            .net()?
            .command(tools::find("ethtool")?)
            .args(["-K", &machine.name, "tx", "off"])
            .read()?;
    }
    Ok(())
}

/// Addresses that nobody holds, and that the outside client routes to n1.
pub fn load_balancer_range(family: Family) -> IpNet {
    let range = if family == Family::V4 { "203.0.113.0/24" } else { "2001:db8:1::/120" };
    range.parse().expect("a range")
}

pub fn load_balancer_ip(family: Family, number: u8) -> IpAddr {
    load_balancer_range(family).hosts().nth(number.into()).expect("an address in the range")
}

/// `base`, with the fields of `more` laid over it at every depth.
pub fn merged(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(fields) if base.is_object() => {
            fields.into_iter().for_each(|(name, value)| base[&name] = merged(base[&name].clone(), value));
            base
        }
        other => other,
    }
}

pub fn family_name(family: Family) -> &'static str {
    if family == Family::V4 { "IPv4" } else { "IPv6" }
}

pub fn slice(service: &str, name: &str, family: Family, ports: Value, endpoints: &[Value]) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": service}},
        "addressType": family_name(family),
        "ports": ports,
        "endpoints": endpoints,
    })
}

/// The ports of a slice behind [`Service::manifest`].
pub fn both_protocols(port: u16) -> Value {
    json!([{"name": "tcp", "protocol": "TCP", "port": port}, {"name": "udp", "protocol": "UDP", "port": port}])
}

/// The cluster in one of its address families.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    cluster: &'a Cluster<'a>,
    pub family: Family,
}

impl<'a> Deref for Site<'a> {
    type Target = Cluster<'a>;

    fn deref(&self) -> &Self::Target {
        self.cluster
    }
}

impl<'a> Site<'a> {
    pub fn ip(&self, pod: &Pod) -> IpAddr {
        pod.ip_in(self.family).expect("a pod has an address in each family")
    }

    pub fn node_ip(&self, node: u8) -> IpAddr {
        self.family.lan(node)
    }

    pub fn outside_ip(&self) -> IpAddr {
        self.lab.outside().ip_in(self.family)
    }

    /// The first address of its pod CIDR, which a node keeps for itself.
    pub fn gateway_ip(&self, node: u8) -> Result<IpAddr> {
        let cidrs = self.lab.node(node).pod_cidrs()?;
        let cidr = cidrs.iter().find(|cidr| Family::of(cidr.addr()) == self.family).context("no pod CIDR")?;
        cidr.hosts().find(|&address| address != cidr.network()).context("an empty pod CIDR")
    }

    /// Gives the host beyond the gateway one more address, at which it answers as `internet`.
    pub fn fresh_internet_ip(&self) -> Result<IpAddr> {
        let address = self.family.internet(self.fresh_number());
        self.lab.internet().net()?.add_address(address, "eth0")?;
        Ok(address)
    }

    pub fn endpoint(&self, pod: &Pod) -> Value {
        json!({"addresses": [self.ip(pod)], "nodeName": pod.node.name})
    }

    /// A Service on TCP and UDP port 80 with no selector, with `spec` laid over it. A LoadBalancer gets an
    /// address.
    pub fn service(&self, spec: Value, backends: &[&Pod]) -> Result<Web<'a>> {
        let web = self.bare_service(json!({"spec": spec}))?;
        web.set_backends(backends)?;
        if web.object["spec"]["type"] == "LoadBalancer" {
            web.set_ingress(json!({"ip": web.load_balancer().ip()}))?;
        }
        Ok(web)
    }

    /// The same without a slice, from a part of a whole manifest.
    pub fn bare_service(&self, manifest: Value) -> Result<Web<'a>> {
        let number = self.fresh_number();
        let name = format!("web-{number}");
        let single = json!({"selector": null, "ipFamilyPolicy": "SingleStack", "ipFamilies": [family_name(self.family)]});
        let manifest = merged(merged(Service::manifest(&name), json!({"spec": single})), manifest);
        let _guard = self.creating.lock();
        let object = self.api.post("/api/v1/namespaces/default/services", &manifest)?;
        Ok(Web { site: *self, number, name, object })
    }
}

/// A Service of one check's own.
pub struct Web<'a> {
    site: Site<'a>,
    number: u8,
    pub name: String,
    pub object: Value,
}

impl Web<'_> {
    pub fn cluster_ip(&self) -> SocketAddr {
        let address = self.object["spec"]["clusterIP"].as_str().and_then(|text| text.parse().ok());
        SocketAddr::new(address.expect("the Service has a ClusterIP"), Service::PORT)
    }

    pub fn node_port(&self, node: u8) -> SocketAddr {
        SocketAddr::new(self.site.node_ip(node), self.port_at("/spec/ports/0/nodePort"))
    }

    pub fn health_check(&self, node: u8) -> SocketAddr {
        SocketAddr::new(self.site.node_ip(node), self.port_at("/spec/healthCheckNodePort"))
    }

    pub fn load_balancer(&self) -> SocketAddr {
        SocketAddr::new(load_balancer_ip(self.site.family, self.number), Service::PORT)
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/default/services/{}", self.name)
    }

    pub fn change(&mut self, patch: Value) -> Result<()> {
        self.site.api.patch(&self.path(), &patch).map(|object| self.object = object)
    }

    pub fn set_ingress(&self, ingress: Value) -> Result<()> {
        let status = json!({"status": {"loadBalancer": {"ingress": [ingress]}}});
        self.site.api.patch(&format!("{}/status", self.path()), &status)?;
        (self.site.after_change)(&self.site)
    }

    pub fn set_backends(&self, backends: &[&Pod]) -> Result<()> {
        self.set_endpoints(&backends.iter().map(|pod| self.site.endpoint(pod)).collect::<Vec<_>>())
    }

    pub fn set_endpoints(&self, endpoints: &[Value]) -> Result<()> {
        self.set_slice("main", both_protocols(PORT), endpoints)
    }

    pub fn set_slice(&self, name: &str, ports: Value, endpoints: &[Value]) -> Result<()> {
        let name = format!("{}-{name}", self.name);
        self.site.api.apply(&slice(&self.name, &name, self.site.family, ports, endpoints))?;
        (self.site.after_change)(&self.site)
    }

    /// Makes the endpoint controller add a pod to this Service or take it out. See [`Self::select`].
    pub fn label(&self, pod: &Pod, selected: bool) -> Result<()> {
        let labels = json!({&self.name: selected.then_some("yes")});
        self.site.api.patch(&pod.api_path(), &json!({"metadata": {"labels": labels}})).map(drop)
    }

    /// Leaves the slices to the endpoint controller, starting with these pods.
    pub fn select(&mut self, pods: &[&Pod]) -> Result<()> {
        pods.iter().try_for_each(|pod| self.label(pod, true))?;
        self.change(json!({"spec": {"selector": {&self.name: "yes"}}}))
    }

    fn port_at(&self, pointer: &str) -> u16 {
        let port = self.object.pointer(pointer).and_then(Value::as_u64).and_then(|port| port.try_into().ok());
        port.unwrap_or_else(|| panic!("{} has no {pointer}", self.name))
    }
}
