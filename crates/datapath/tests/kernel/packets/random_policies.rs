//! The compiler, the maps and the programs against a naive evaluator, through one long history of changes.

use std::net::{IpAddr, Ipv4Addr};

use bootlace_lab_policies::{Cluster, Dice};
use bootlace_model::net::Family;
use bootlace_model::policy::path::{Path, Source};
use bootlace_model::policy::verdict::Evaluator;
use serde_json::{Value, json};

use super::*;
use crate::fixture::addresses::{FAR_HOST, InFamily, pod};
use crate::fixture::bench::Hook::{self, ForwardedToPod, FromPod, FromUplink};
use crate::fixture::bench::Verdict::{self, Dropped};
use crate::fixture::bench::{Bench, PODS, on_the_bench};
use crate::fixture::packet::Packet;
use crate::fixture::policy::{Enforcer, node_object, pod_object};

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const PORTS: [u16; 5] = [1, 80, 443, 8080, 65_535];
const PROBES_PER_SET: usize = 12;

/// For each family.
fn sets() -> usize {
    if is_emulated() { 15 } else { 1000 }
}

struct History {
    dice: Dice,
    cluster: Cluster,
    local: [Ipv4Addr; 4],
    /// Pods come and go at these addresses.
    remote: [Ipv4Addr; 5],
    /// Any packet may have these at its other end.
    all: Vec<Ipv4Addr>,
}

impl History {
    fn new(seed: u64) -> Self {
        let (local, remote) =
            (PODS.map(|number| pod(1, number)), [10, 11, 12, 13, 200].map(|number| pod(2, number)));
        let all = [&local[..], &remote, &[FAR_HOST, OUTSIDER, Ipv4Addr::new(198, 51, 100, 7)]].concat();
        let dice = Dice {
            rng: fastrand::Rng::with_seed(seed),
            namespaces: NAMESPACES.map(String::from).into(),
            addresses: all
                .iter()
                .flat_map(|address| Family::BOTH.map(|family| family.ip(*address)))
                .collect(),
            ports: PORTS.into(),
            protocols: vec!["TCP", "TCP", "UDP", "SCTP"],
        };
        let mut history = Self { dice, cluster: Cluster::default(), local, remote, all };
        history.cluster.namespaces = NAMESPACES.map(|name| history.namespace(name)).into();
        history.cluster.nodes = [1, 2].map(|number| node_object(number, history.dice.labels())).into();
        local.into_iter().chain(remote).for_each(|address| history.replace_pod(address));
        history
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.dice.rng.usize(..options.len())]
    }

    fn namespace(&mut self, name: &str) -> Value {
        json!({"metadata": {"name": name, "labels": self.dice.labels()}})
    }

    fn replace_pod(&mut self, address: Ipv4Addr) {
        self.cluster.pods.retain(|pod| pod["metadata"]["name"] != json!(address));
        if self.local.contains(&address) || self.dice.rng.u8(..5) > 0 {
            let namespace = self.pick(&NAMESPACES);
            self.cluster.pods.push(pod_object(
                address,
                namespace,
                self.dice.labels(),
                self.dice.named_ports(),
            ));
        }
    }

    fn change_policies(&mut self, round: usize) {
        self.cluster.policies.retain(|_| self.dice.rng.u8(..3) > 0);
        for number in 0..self.dice.rng.u8(1..=3) {
            self.cluster.policies.push(self.dice.any_policy(&format!("p{round}-{number}")));
        }
    }

    fn change_a_pod_or_namespace(&mut self) {
        let (pods, namespace) = ([&self.local[..], &self.remote].concat(), self.dice.rng.usize(..12));
        match NAMESPACES.get(namespace) {
            Some(name) => self.cluster.namespaces[namespace] = self.namespace(name),
            None if namespace == 11 => self.cluster.nodes[1] = node_object(2, self.dice.labels()),
            None => {
                let address = self.pick(&pods);
                self.replace_pod(address);
            }
        }
    }

    fn entrance(&self, sender: Ipv4Addr) -> Hook {
        if self.local.contains(&sender) { FromPod(sender) } else { FromUplink }
    }

    /// Sends one packet with an end on this node, and returns whether it passed. An earlier probe may have left a
    /// conntrack entry.
    fn probe(&mut self, bench: &mut Bench, enforcer: &Enforcer) -> &'static str {
        let mut ends = [self.pick(&self.local.clone()), self.pick(&self.all.clone())];
        self.dice.rng.shuffle(&mut ends);
        let (protocol, port) =
            (self.pick(&PROTOCOLS), self.pick(&PORTS).saturating_add(self.pick(&[0, 0, 0, 1])));
        let [from, to] = ends.map(|end| bench.family.ip(end));
        let naive = [
            self.cluster.allows_egress(from, to, port, &protocol.to_string()),
            self.cluster.allows_ingress(from, to, port, &protocol.to_string()),
        ];
        // A rule that could deny a pod whose labels are not known does, so there the naive verdict is only a bound.
        let is_unknown = [from, to].iter().any(|end| self.cluster.is_unknown_pod(*end));
        let offline = (is_unknown || self.dice.rng.u8(..16) == 0)
            .then(|| evaluate(enforcer, from, to, (port, protocol)));
        let decided = offline.unwrap_or(naive);
        let agrees = |end: usize| decided[end] == naive[end] || (is_unknown && naive[end]);
        assert!(
            agrees(0) && agrees(1),
            "`policy verdict` {decided:?} on {port}/{protocol}, {from} to {to}: {}",
            self.describe()
        );
        let expected = match [0, 1].map(|end| decided[end] || !self.local.contains(&ends[end])) {
            [false, _] => "policy_egress",
            [_, false] => "policy_ingress",
            _ => "allowed",
        };

        let name_of = |verdict: Verdict| if let Dropped(reason) = verdict { reason } else { "allowed" };
        let first = Packet::first(protocol, at(ends[0], 40_000), at(ends[1], port));
        // Without its SYN, a connection is picked up only if it could have been opened from either end.
        let needs_syn = protocol != Protocol::Udp
            && expected == "allowed"
            && !(!is_unknown
                && self.cluster.allows_egress(to, from, 40_000, &protocol.to_string())
                && self.cluster.allows_ingress(to, from, 40_000, &protocol.to_string()));
        let request = if self.dice.rng.bool() && !needs_syn { first.next() } else { first };
        let hook = match self.entrance(ends[0]) {
            FromUplink if self.dice.rng.bool() => ForwardedToPod(ends[1], 0),
            direct => direct,
        };
        let scenario = || format!("{from} to {to} on {port}/{protocol} in {}", self.describe());
        assert_eq!(name_of(bench.send(hook, &request).verdict), expected, "{}", scenario());
        if expected == "allowed" {
            let reply = bench.send(self.entrance(ends[1]), &request.reply());
            assert_eq!(name_of(reply.verdict), "allowed", "the reply: {}", scenario());
        }
        expected
    }

    fn describe(&self) -> Value {
        let Cluster { namespaces, nodes, pods, policies } = &self.cluster;
        json!({"namespaces": namespaces, "nodes": nodes, "pods": pods, "policies": policies})
    }
}

/// What `policy verdict` says of egress and of ingress.
fn evaluate(
    Enforcer { network, policies, .. }: &Enforcer,
    from: IpAddr,
    to: IpAddr,
    port: (u16, Protocol),
) -> [bool; 2] {
    let [client, server] = [from, to].map(|end| network.party_at(end));
    let path =
        Path { through: None, egress: vec![(server.clone(), port.0)], server, port, source: Source::Client };
    let evaluator = Evaluator::new(policies, network);
    [evaluator.egress(&client, &path, None).allowed, evaluator.ingress(&client, &path).allowed]
}

#[test]
fn thousands_of_policy_sets_get_the_naive_verdicts() {
    let seed = std::env::var("BOOTLACE_SEED").map_or(6, |seed| seed.parse().unwrap());
    on_the_bench(|bench| {
        let mut history = History::new(2 * seed + bench.family as u64);
        let mut enforcer = Enforcer::new(&bench.node);
        let mut verdicts = Vec::new();
        for round in 0..sets() {
            if round % 50 == 49 {
                enforcer = Enforcer::new(&bench.node);
            }
            // Separately, since the compiler has a fast path for when no policy has changed.
            for changes_policies in [true, false] {
                if changes_policies {
                    history.change_policies(round)
                } else {
                    history.change_a_pod_or_namespace()
                }
                enforcer.enforce(&history.cluster).unwrap();
                verdicts.extend((0..PROBES_PER_SET / 2).map(|_| history.probe(bench, &enforcer)));
            }
        }
        for kind in ["allowed", "policy_egress", "policy_ingress"] {
            let count = verdicts.iter().filter(|verdict| **verdict == kind).count();
            assert!(count > verdicts.len() / 50, "only {count} of {} probes were {kind}", verdicts.len());
        }
    });
}
