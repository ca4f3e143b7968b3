//! Generates ClusterNetworkPolicies and Cilium's policies.

use serde_json::{Value, json};

use super::{Dice, KEYS, VALUES, pick};

const DIRECTIONS: [(&str, &str); 2] = [("ingress", "from"), ("egress", "to")];

impl Dice {
    /// Of any of the four kinds.
    pub fn any_policy(&mut self, name: &str) -> Value {
        match self.rng.u8(..6) {
            0 | 1 => self.policy(name),
            2 => self.cilium_policy(name, true),
            3 => self.cilium_policy(name, false),
            _ => self.cluster_policy(name),
        }
    }

    fn cluster_policy(&mut self, name: &str) -> Value {
        let tier = pick(&mut self.rng, &["Admin", "Baseline"]);
        let mut spec = json!({"tier": tier, "priority": self.rng.u8(..3), "subject": self.pods()});
        for (direction, peers) in DIRECTIONS {
            self.maybe_set(&mut spec, direction, |dice| dice.list(3, |dice| dice.cluster_rule(peers)));
        }
        json!({"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": {"name": name}, "spec": spec})
    }

    fn pods(&mut self) -> Value {
        match self.rng.bool() {
            true => json!({"namespaces": self.selector()}),
            false => json!({"pods": {"namespaceSelector": self.selector(), "podSelector": self.selector()}}),
        }
    }

    fn some(&mut self, make: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.rng.u8(1..=2)).map(|_| make(self)).collect()
    }

    fn cluster_rule(&mut self, peers: &str) -> Value {
        let peer = |dice: &mut Self| match (peers, dice.rng.u8(..4)) {
            ("to", 0) => json!({"nodes": dice.selector()}),
            ("to", 1) => json!({"networks": dice.some(|dice| dice.block()["cidr"].take())}),
            _ => dice.pods(),
        };
        let protocol = |dice: &mut Self| {
            let (port, protocol) = (dice.port(), pick(&mut dice.rng, &dice.protocols).to_lowercase());
            let port = match (&port["port"], &port["endPort"]) {
                (Value::String(name), _) => return json!({"destinationNamedPort": name}),
                (Value::Null, _) => json!({"range": {"start": 1, "end": 65_535}}),
                (first, last) if last.is_null() || first == last => json!({"number": first}),
                (first, last) => json!({"range": {"start": first, "end": last}}),
            };
            json!({protocol: {"destinationPort": port}})
        };
        let mut rule =
            json!({"action": pick(&mut self.rng, &["Accept", "Deny", "Pass"]), peers: self.some(peer)});
        self.maybe_set(&mut rule, "protocols", |dice| dice.some(protocol));
        rule
    }

    fn cilium_policy(&mut self, name: &str, is_namespaced: bool) -> Value {
        let mut policy = json!({"apiVersion": "cilium.io/v2", "kind": "CiliumClusterwideNetworkPolicy", "metadata": {"name": name}});
        if is_namespaced {
            policy["kind"] = "CiliumNetworkPolicy".into();
            policy["metadata"]["namespace"] = pick(&mut self.rng, &self.namespaces).into();
        }
        match self.rng.bool() {
            true => policy["spec"] = self.cilium_spec(),
            false => policy["specs"] = self.some(Self::cilium_spec),
        }
        policy
    }

    fn cilium_spec(&mut self) -> Value {
        let mut spec = json!({"endpointSelector": self.selector()});
        for (direction, peers) in DIRECTIONS {
            self.maybe_set(&mut spec, direction, |dice| dice.list(3, |dice| dice.cilium_rule(peers)));
            if self.rng.u8(..3) == 0 {
                spec[format!("{direction}Deny")] = self.list(2, |dice| dice.cilium_rule(peers));
            }
            if self.rng.bool() {
                spec["enableDefaultDeny"][direction] = false.into();
            }
        }
        spec
    }

    fn cilium_rule(&mut self, preposition: &str) -> Value {
        let entity =
            |dice: &mut Self| pick(&mut dice.rng, &["all", "world", "cluster", "host", "remote-node"]).into();
        let peers = match self.rng.u8(..9) {
            0..3 => Some(("Endpoints", self.list(2, Self::endpoint_selector))),
            3 | 4 => Some(("Entities", self.some(entity))),
            5 => Some(("CIDR", self.some(|dice| dice.block()["cidr"].take()))),
            6 => Some(("CIDRSet", self.some(Self::block))),
            7 => Some(("Nodes", self.some(Self::selector))),
            _ => None,
        };
        let port = |dice: &mut Self| {
            let mut port = dice.port();
            port["port"] = port["port"]
                .as_str()
                .map_or(port["port"].as_u64().unwrap_or(0).to_string(), String::from)
                .into();
            port
        };
        let mut rule = Value::from_iter(peers.map(|(kind, list)| (format!("{preposition}{kind}"), list)));
        self.maybe_set(&mut rule, "toPorts", |dice| json!([{"ports": dice.some(port)}]));
        rule
    }

    fn endpoint_selector(&mut self) -> Value {
        let (mut selector, source) = (self.selector(), pick(&mut self.rng, &["", "k8s:", "any:"]));
        let (key, value) = (pick(&mut self.rng, &KEYS), pick(&mut self.rng, &VALUES).to_owned());
        let (key, value) = match self.rng.u8(..5) {
            0 => ("io.kubernetes.pod.namespace".into(), pick(&mut self.rng, &self.namespaces)),
            1 => (format!("io.cilium.k8s.namespace.labels.{key}"), value),
            2 => (key.into(), value),
            _ => return selector,
        };
        selector["matchLabels"][format!("{source}{key}")] = value.into();
        selector
    }
}
