//! Each policy API's reference, field by field, with no thought for speed.

mod cilium;
mod cluster;
mod kubernetes;

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub namespaces: Vec<Value>,
    pub nodes: Vec<Value>,
    pub pods: Vec<Value>,
    /// One that names no kind is a NetworkPolicy.
    pub policies: Vec<Value>,
}

/// A connection, as the policies of one of its ends see it.
struct Question<'a> {
    cluster: &'a Cluster,
    pod: &'a Value,
    /// `ingress` or `egress`.
    direction: &'static str,
    /// `from` or `to`.
    preposition: &'static str,
    peer: IpAddr,
    server: IpAddr,
    port: u16,
    protocol: &'a str,
}

/// What the policies of the middle tier that select a pod say.
#[derive(Default)]
struct Findings {
    isolates: bool,
    allows: bool,
    denies: bool,
}

impl Cluster {
    /// Whether the policies of the pod at `from`, if there is one, let the connection out.
    pub fn allows_egress(&self, from: IpAddr, to: IpAddr, port: u16, protocol: &str) -> bool {
        let question = |pod| Question {
            cluster: self,
            pod,
            direction: "egress",
            preposition: "to",
            peer: to,
            server: to,
            port,
            protocol,
        };
        from == to || self.pod_at(from).is_none_or(|pod| question(pod).is_allowed())
    }

    /// Whether the policies of the pod at `to`, if there is one, let the connection in.
    pub fn allows_ingress(&self, from: IpAddr, to: IpAddr, port: u16, protocol: &str) -> bool {
        let question = |pod| Question {
            cluster: self,
            pod,
            direction: "ingress",
            preposition: "from",
            peer: from,
            server: to,
            port,
            protocol,
        };
        from == to || self.pod_at(to).is_none_or(|pod| question(pod).is_allowed())
    }

    /// It lies in a node's pod CIDR, and no Pod lists it.
    pub fn is_unknown_pod(&self, address: IpAddr) -> bool {
        let mut ranges = self.nodes.iter().flat_map(|node| items(&node["spec"]["podCIDRs"]));
        self.pod_at(address).is_none() && ranges.any(|range| holds(range, address))
    }

    fn pod_at(&self, address: IpAddr) -> Option<&Value> {
        let address = address.to_string();
        self.pods
            .iter()
            .find(|pod| items(&pod["status"]["podIPs"]).iter().any(|entry| entry["ip"] == address))
    }

    fn node_at(&self, address: IpAddr) -> Option<&Value> {
        let address = address.to_string();
        self.nodes
            .iter()
            .find(|node| items(&node["status"]["addresses"]).iter().any(|it| it["address"] == address))
    }

    fn namespace_of(&self, pod: &Value) -> &Value {
        let is_its_own = |namespace: &&Value| namespace["metadata"]["name"] == pod["metadata"]["namespace"];
        self.namespaces.iter().find(is_its_own).unwrap_or(&Value::Null)
    }

    fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.policies.iter().filter(move |policy| policy["kind"].as_str().unwrap_or("NetworkPolicy") == kind)
    }
}

impl Question<'_> {
    fn is_allowed(&self) -> bool {
        let middle = || {
            let mut findings = Findings::default();
            kubernetes::add_findings(self, &mut findings);
            cilium::add_findings(self, &mut findings);
            let Findings { isolates, allows, denies } = findings;
            (isolates || allows || denies).then_some(allows && !denies)
        };
        cluster::decide(self, "Admin")
            .or_else(middle)
            .or_else(|| cluster::decide(self, "Baseline"))
            .unwrap_or(true)
    }

    /// A name is looked up on the receiving pod.
    fn is_port_named(&self, name: &Value) -> bool {
        let containers =
            self.cluster.pod_at(self.server).into_iter().flat_map(|pod| items(&pod["spec"]["containers"]));
        containers.flat_map(|container| items(&container["ports"])).any(|port| {
            port["name"] == *name
                && port["protocol"].as_str().unwrap_or("TCP") == self.protocol
                && port["containerPort"] == self.port
        })
    }

    fn is_port_between(&self, first: Option<u64>, last: Option<u64>) -> bool {
        (first..=last.or(first)).contains(&Some(self.port.into()))
    }

    /// Of an `ipBlock`, or an item of a `CIDRSet`.
    fn is_peer_in(&self, block: &Value) -> bool {
        holds(&block["cidr"], self.peer) && !items(&block["except"]).iter().any(|hole| holds(hole, self.peer))
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn holds(range: &Value, address: IpAddr) -> bool {
    range.as_str().and_then(|text| text.parse::<IpNet>().ok()).is_some_and(|net| net.contains(&address))
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let holds = |expression: &Value| {
        let label = &labels[expression["key"].as_str().unwrap_or_default()];
        match expression["operator"].as_str() {
            Some("In") => items(&expression["values"]).contains(label),
            Some("NotIn") => !items(&expression["values"]).contains(label),
            Some("Exists") => !label.is_null(),
            _ => label.is_null(),
        }
    };
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(holds)
}
