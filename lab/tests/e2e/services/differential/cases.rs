//! Random Services and slices, written so that they mean the same in two clusters.

use std::net::SocketAddr;

use anyhow::Result;
use bootlace_lab::{Family, PORT, Pod};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::services::fixture::{Cluster, both_protocols, family_name, load_balancer_ip, merged, slice};

/// A Service's number fixes its name, addresses and ports. The rest is drawn again in each round.
#[derive(Debug)]
pub struct Case {
    number: u8,
    pub family: Family,
    pub spec: Value,
    ingress_mode: &'static str,
    /// Each with its position in [`backends`], and its slice.
    endpoints: Vec<(usize, usize, Value)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    ClusterIp,
    UndefinedPort,
    NodePort(u8),
    LoadBalancer,
    ExternalIp,
}

const SLICES: usize = 2;

pub fn backends<'a>(cluster: &'a Cluster, third: &'a Pod) -> [&'a Pod<'a>; 5] {
    [&cluster.caller, &cluster.near, &cluster.far, &cluster.far_host, third]
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Case {
    pub fn draw(number: u8, random: &mut Rng) -> Self {
        let family = if number.is_multiple_of(2) { Family::V4 } else { Family::V6 };
        let kind = pick(random, &["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"]);
        let (has_external_ip, policies) = (random.u8(..4) == 0, ["Cluster", "Cluster", "Local"]);
        let node_port = (kind != "ClusterIP").then_some(Self::node_port(number));
        let ports = ["TCP", "UDP"]
            .map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "nodePort": node_port}));
        let ranges = [family.pod_range(), family.lan(1).into(), family.lan(200).into()];
        let ranges: Vec<_> =
            ranges.into_iter().filter(|_| kind == "LoadBalancer" && random.u8(..5) == 0).collect();
        let spec = json!({
            "type": kind,
            "clusterIP": family.cluster_ip(number),
            "ipFamilies": [family_name(family)],
            "ports": ports,
            "externalIPs": has_external_ip.then(|| [load_balancer_ip(family, number + 100)]),
            "internalTrafficPolicy": pick(random, &policies),
            "externalTrafficPolicy": (kind != "ClusterIP" || has_external_ip).then(|| pick(random, &policies)),
            "sessionAffinity": if random.u8(..6) == 0 { "ClientIP" } else { "None" },
            "loadBalancerSourceRanges": ranges,
        });
        let hints = pick(random, &[None, None, None, Some(("forZones", "z")), Some(("forNodes", "n"))]);
        let endpoints = (0..5).filter_map(|backend| {
            let (ready, serving, terminating) = pick(
                random,
                &[(true, true, false), (true, true, false), (true, true, false), (false, true, true), (false, false, true), (false, false, false)],
            );
            let hint = hints.filter(|_| random.u8(..10) > 0).map(|(field, prefix)| json!({field: [{"name": format!("{prefix}{}", random.u8(1..=3))}]}));
            let endpoint = json!({"conditions": {"ready": ready, "serving": serving, "terminating": terminating}, "hints": hint});
            random.bool().then(|| (backend, random.usize(..SLICES), endpoint))
        });
        Self {
            number,
            family,
            spec,
            endpoints: endpoints.collect(),
            ingress_mode: pick(random, &["VIP", "VIP", "VIP", "Proxy"]),
        }
    }

    /// Below those that the API server hands out for health checks.
    fn node_port(number: u8) -> u16 {
        30_000 + u16::from(number)
    }

    pub fn targets(&self) -> Vec<(Target, SocketAddr)> {
        let (family, number, kind) = (self.family, self.number, &self.spec["type"]);
        let all = [
            (Target::ClusterIp, family.cluster_ip(number), 80, true),
            (Target::UndefinedPort, family.cluster_ip(number), 81, number.is_multiple_of(5)),
            (Target::NodePort(1), family.lan(1), Self::node_port(number), true),
            (Target::NodePort(2), family.lan(2), Self::node_port(number), kind != "ClusterIP"),
            (Target::LoadBalancer, load_balancer_ip(family, number), 80, kind == "LoadBalancer"),
            (
                Target::ExternalIp,
                load_balancer_ip(family, number + 100),
                80,
                self.spec["externalIPs"].is_array(),
            ),
        ];
        all.into_iter()
            .filter(|(.., wanted)| *wanted)
            .map(|(target, ip, port, _)| (target, (ip, port).into()))
            .collect()
    }

    pub fn apply(&self, cluster: &Cluster, backends: [&Pod; 5]) -> Result<()> {
        let name = format!("case-{}", self.number);
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "default"}, "spec": self.spec});
        let path = bootlace_lab::Api::path_of(&service)?;
        match cluster.api.get(&path) {
            Ok(_) => cluster.api.patch(&path, &service)?,
            Err(_) => cluster.api.post("/api/v1/namespaces/default/services", &service)?,
        };
        if self.spec["type"] == "LoadBalancer" {
            let ingress =
                json!([{"ip": load_balancer_ip(self.family, self.number), "ipMode": self.ingress_mode}]);
            cluster.api.patch(
                &format!("{path}/status"),
                &json!({"status": {"loadBalancer": {"ingress": ingress}}}),
            )?;
        }
        for position in 0..SLICES {
            let mut endpoints = Vec::new();
            for (backend, _, endpoint) in self.endpoints.iter().filter(|(_, slice, _)| *slice == position) {
                let pod = backends[*backend];
                endpoints.push(merged(
                    endpoint.clone(),
                    json!({"addresses": [pod.ip_in(self.family)?], "nodeName": pod.node.name}),
                ));
            }
            cluster.api.apply(&slice(
                &name,
                &format!("{name}-{position}"),
                self.family,
                both_protocols(PORT),
                &endpoints,
            ))?;
        }
        Ok(())
    }
}
