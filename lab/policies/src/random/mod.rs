//! Generates valid objects, from so few label keys and values that selectors often match.

mod other_kinds;

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Map, Value, json};

const KEYS: [&str; 2] = ["tier", "team"];
const VALUES: [&str; 3] = ["red", "blue", ""];
const PORT_NAMES: [&str; 2] = ["http", "admin"];
const OPERATORS: [&str; 4] = ["In", "NotIn", "Exists", "DoesNotExist"];

pub struct Dice {
    pub rng: Rng,
    pub namespaces: Vec<String>,
    /// `ipBlock`s are drawn around these.
    pub addresses: Vec<IpAddr>,
    /// Ranges start and end at or beside these.
    pub ports: Vec<u16>,
    pub protocols: Vec<&'static str>,
}

fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

impl Dice {
    pub fn labels(&mut self) -> Value {
        let mut label =
            |key: &str| (self.rng.u8(..4) > 0).then(|| (key.into(), pick(&mut self.rng, &VALUES).into()));
        Map::from_iter(KEYS.into_iter().filter_map(&mut label)).into()
    }

    /// For a container.
    pub fn named_ports(&mut self) -> Value {
        let first = self.rng.usize(..self.ports.len());
        let numbers = self.ports.clone().into_iter().cycle().skip(first);
        let named = PORT_NAMES.into_iter().zip(numbers).filter_map(|(name, number)| {
            let protocol = pick(&mut self.rng, &self.protocols);
            (self.rng.u8(..4) > 0)
                .then(|| json!({"name": name, "containerPort": number, "protocol": protocol}))
        });
        named.collect()
    }

    pub fn policy(&mut self, name: &str) -> Value {
        let mut spec = json!({"podSelector": self.selector()});
        self.maybe_set(&mut spec, "ingress", |dice| dice.list(3, |dice| dice.rule("from")));
        self.maybe_set(&mut spec, "egress", |dice| dice.list(3, |dice| dice.rule("to")));
        let types: [&[&str]; 3] = [&["Ingress"], &["Egress"], &["Ingress", "Egress"]];
        self.maybe_set(&mut spec, "policyTypes", |dice| json!(pick(&mut dice.rng, &types)));
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": name, "namespace": pick(&mut self.rng, &self.namespaces)},
            "spec": spec,
        })
    }

    fn maybe_set(&mut self, object: &mut Value, key: &str, make: impl FnOnce(&mut Self) -> Value) {
        if self.rng.u8(..4) > 0 {
            object[key] = make(self);
        }
    }

    fn list(&mut self, longest: usize, make: impl Fn(&mut Self) -> Value) -> Value {
        let length = if self.rng.u8(..8) == 0 { 0 } else { self.rng.usize(1..=longest) };
        (0..length).map(|_| make(self)).collect()
    }

    fn rule(&mut self, peers: &str) -> Value {
        let mut rule = json!({});
        self.maybe_set(&mut rule, peers, |dice| dice.list(2, Self::peer));
        self.maybe_set(&mut rule, "ports", |dice| dice.list(2, Self::port));
        rule
    }

    fn peer(&mut self) -> Value {
        match self.rng.u8(..4) {
            0 => json!({"podSelector": self.selector()}),
            1 => json!({"namespaceSelector": self.selector()}),
            2 => json!({"podSelector": self.selector(), "namespaceSelector": self.selector()}),
            _ => json!({"ipBlock": self.block()}),
        }
    }

    fn selector(&mut self) -> Value {
        let key = pick(&mut self.rng, &KEYS);
        match self.rng.u8(..6) {
            0 | 1 => json!({}),
            2 => json!({"matchLabels": {key: pick(&mut self.rng, &VALUES)}}),
            3 => json!({"matchLabels": self.labels(), "matchExpressions": self.list(1, Self::expression)}),
            _ => json!({"matchExpressions": self.list(2, Self::expression)}),
        }
    }

    fn expression(&mut self) -> Value {
        let operator = pick(&mut self.rng, &OPERATORS);
        let mut expression = json!({"key": pick(&mut self.rng, &KEYS), "operator": operator});
        if operator.ends_with("In") {
            expression["values"] = json!([pick(&mut self.rng, &VALUES), pick(&mut self.rng, &VALUES)]);
        }
        expression
    }

    /// An `ipBlock`.
    pub fn block(&mut self) -> Value {
        let address = pick(&mut self.rng, &self.addresses);
        let range = self.range_around(address, 0);
        let mut except = Vec::new();
        for _ in 0..self.rng.u8(..4) {
            let other = pick(&mut self.rng, &self.addresses);
            if range.contains(&other) && range.prefix_len() < range.max_prefix_len() {
                except.push(self.range_around(other, range.prefix_len() + 1).to_string());
            }
        }
        json!({"cidr": range.to_string(), "except": except})
    }

    /// Favours the extreme prefix lengths and those that separate neighbours, where bugs are likeliest.
    fn range_around(&mut self, address: IpAddr, shortest: u8) -> IpNet {
        let longest = IpNet::from(address).max_prefix_len();
        let lengths = [shortest, longest, longest - self.rng.u8(..9), self.rng.u8(shortest..=longest)];
        IpNet::new_assert(address, pick(&mut self.rng, &lengths).max(shortest)).trunc()
    }

    fn port(&mut self) -> Value {
        let [a, b] = [(); 2].map(|()| {
            let port = pick(&mut self.rng, &self.ports);
            port.saturating_add_signed(pick(&mut self.rng, &[-1, 0, 0, 1])).max(1)
        });
        let mut port = match self.rng.u8(..6) {
            0 => json!({}),
            1 | 2 => json!({"port": pick(&mut self.rng, &PORT_NAMES)}),
            3 => json!({"port": pick(&mut self.rng, &self.ports)}),
            _ => json!({"port": a.min(b), "endPort": a.max(b)}),
        };
        self.maybe_set(&mut port, "protocol", |dice| pick(&mut dice.rng, &dice.protocols).into());
        port
    }
}
