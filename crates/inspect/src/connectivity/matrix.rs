//! What is tested. A new check is a new row of [`CHECKS`].

use std::net::{IpAddr, SocketAddr};

use bootlace_model::net::Family;

use crate::probe::{PORT, Probe};

/// Each node probes itself and this many others, so a client's work does not grow with the sample.
const NEIGHBOURS: usize = 2;

/// One node, with its server pod and the Service in front of that pod alone.
#[derive(Clone, Default)]
pub struct Site {
    pub node: String,
    pub server: String,
    pub node_ips: Vec<IpAddr>,
    pub kubelet_port: u16,
    pub pod_ips: Vec<IpAddr>,
    pub cluster_ips: Vec<IpAddr>,
    pub tcp_node_port: u16,
    pub udp_node_port: u16,
}

/// What every site probes, if the cluster has it.
#[derive(Default)]
pub struct Shared {
    pub has_dns: bool,
    pub outside: Vec<SocketAddr>,
    /// Of a Service in front of the first site's server.
    pub load_balancer_ips: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Pod,
    Host,
}

pub struct Check {
    /// Stable, for scripts.
    pub id: &'static str,
    pub title: &'static str,
    /// What to look at if it fails.
    pub advice: &'static str,
    origin: Origin,
    probes: fn(&Pair) -> Option<Vec<Probe>>,
}

/// One probe of one client, and what it is evidence for.
pub struct Planned {
    pub check: &'static str,
    pub family: Family,
    pub toward: String,
    pub probe: Probe,
}

struct Pair<'a> {
    from: &'a Site,
    to: &'a Site,
    first: &'a Site,
    shared: &'a Shared,
    family: Family,
}

impl Pair<'_> {
    fn is_local(&self) -> bool {
        self.from.node == self.to.node
    }

    /// Holds for one pair of each client: the `kubernetes` Service has the cluster's first family only.
    fn is_primary(&self) -> bool {
        self.is_local() && self.to.cluster_ips.first().is_some_and(|address| self.family.has(*address))
    }

    fn load_balancer(&self) -> Option<Vec<Probe>> {
        let (pair, addresses) = (Pair { to: self.first, ..*self }, &self.shared.load_balancer_ips);
        Some(vec![pair.tcp(addresses, PORT)?, pair.udp(addresses, PORT)?]).filter(|_| self.is_local())
    }

    fn at(&self, addresses: &[IpAddr], port: u16) -> Option<SocketAddr> {
        addresses.iter().find(|address| self.family.has(**address)).map(|address| (*address, port).into())
    }

    fn tcp(&self, addresses: &[IpAddr], port: u16) -> Option<Probe> {
        Some(Probe::Tcp { to: self.at(addresses, port)?, expect: self.to.node.clone() })
    }

    fn udp(&self, addresses: &[IpAddr], port: u16) -> Option<Probe> {
        Some(Probe::Udp { to: self.at(addresses, port)?, expect: self.to.node.clone() })
    }

    fn pod(&self) -> Option<Vec<Probe>> {
        Some(vec![self.tcp(&self.to.pod_ips, PORT)?, self.udp(&self.to.pod_ips, PORT)?])
    }

    /// The far Service through the far node, and the near one through the far node too, which has
    /// to forward it.
    fn node_ports(&self) -> Option<Vec<Probe>> {
        let through_far_node = |backend: &Site| {
            let pair = Pair { to: backend, ..*self };
            pair.at(&backend.cluster_ips, PORT)?;
            let node = &self.to.node_ips;
            Some([pair.tcp(node, backend.tcp_node_port)?, pair.udp(node, backend.udp_node_port)?])
        };
        let forwarded = through_far_node(self.from).filter(|_| !self.is_local());
        Some(through_far_node(self.to)?.into_iter().chain(forwarded.into_iter().flatten()).collect())
    }
}

const STATUS: &str = "run `bootlace status`, which probes the same path and names a blocked port";
const SERVICES: &str = "if pods reach each other, `bootlace status` names a full map or a stalled watch";
const NODE_PORTS: &str = "let the nodes reach each other on the NodePort range, over TCP and UDP";

pub const CHECKS: [Check; 16] = [
    Check {
        id: "pod-to-pod-local",
        title: "pod to pod on one node",
        advice: "run `bootlace status`, and look for a cluster-wide policy that denies it",
        origin: Origin::Pod,
        probes: |pair| pair.pod().filter(|_| pair.is_local()),
    },
    Check {
        id: "pod-to-pod-remote",
        title: "pod to pod across nodes",
        advice: STATUS,
        origin: Origin::Pod,
        probes: |pair| pair.pod().filter(|_| !pair.is_local()),
    },
    Check {
        id: "host-to-pod",
        title: "host to pod",
        advice: STATUS,
        origin: Origin::Host,
        probes: |pair| pair.pod(),
    },
    Check {
        id: "pod-to-node",
        title: "pod to node",
        advice: "let pods and nodes reach the kubelet's port through the nodes' firewalls",
        origin: Origin::Pod,
        probes: |pair| Some(vec![Probe::Connect { to: pair.at(&pair.to.node_ips, pair.to.kubelet_port)? }]),
    },
    Check {
        id: "pod-to-cluster-ip-tcp",
        title: "pod to ClusterIP, TCP",
        advice: SERVICES,
        origin: Origin::Pod,
        probes: |pair| Some(vec![pair.tcp(&pair.to.cluster_ips, PORT)?]),
    },
    Check {
        id: "pod-to-cluster-ip-udp",
        title: "pod to ClusterIP, UDP",
        advice: SERVICES,
        origin: Origin::Pod,
        probes: |pair| Some(vec![pair.udp(&pair.to.cluster_ips, PORT)?]),
    },
    Check {
        id: "host-to-cluster-ip-tcp",
        title: "host to ClusterIP, TCP",
        advice: SERVICES,
        origin: Origin::Host,
        probes: |pair| Some(vec![pair.tcp(&pair.to.cluster_ips, PORT)?]),
    },
    Check {
        id: "host-to-cluster-ip-udp",
        title: "host to ClusterIP, UDP",
        advice: SERVICES,
        origin: Origin::Host,
        probes: |pair| Some(vec![pair.udp(&pair.to.cluster_ips, PORT)?]),
    },
    Check {
        id: "pod-to-node-port",
        title: "pod to NodePort",
        advice: NODE_PORTS,
        origin: Origin::Pod,
        probes: |pair| pair.node_ports(),
    },
    Check {
        id: "host-to-node-port",
        title: "host to NodePort",
        advice: NODE_PORTS,
        origin: Origin::Host,
        probes: |pair| pair.node_ports(),
    },
    Check {
        id: "pod-to-api",
        title: "pod to the API's ClusterIP",
        advice: "let every node reach each address in `kubectl -n default get endpointslice kubernetes`",
        origin: Origin::Pod,
        probes: |pair| pair.is_primary().then(|| vec![Probe::Api]),
    },
    Check {
        id: "pod-to-dns",
        title: "pod to cluster DNS",
        advice: "see that `kubectl -n kube-system get pods -l k8s-app=kube-dns` shows ready pods, and read their logs",
        origin: Origin::Pod,
        probes: |pair| (pair.is_primary() && pair.shared.has_dns).then(|| vec![Probe::Dns]),
    },
    Check {
        id: "pod-to-outside",
        title: "pod to the outside",
        advice: "if the node itself reaches it, run `bootlace status`; without masquerade, route the pod range back",
        origin: Origin::Pod,
        probes: |pair| {
            let targets = pair.shared.outside.iter().filter(|to| pair.is_local() && pair.family.has(to.ip()));
            Some(targets.map(|&to| Probe::Connect { to }).collect())
        },
    },
    Check {
        id: "pod-to-load-balancer",
        title: "pod to LoadBalancer",
        advice: SERVICES,
        origin: Origin::Pod,
        probes: |pair| pair.load_balancer(),
    },
    Check {
        id: "host-to-load-balancer",
        title: "host to LoadBalancer",
        advice: SERVICES,
        origin: Origin::Host,
        probes: |pair| pair.load_balancer(),
    },
    Check {
        id: "full-mtu",
        title: "packets of full size",
        advice: "if small packets pass, set the chart's MTU to what the network between the nodes really carries",
        origin: Origin::Pod,
        probes: |pair| {
            Some(vec![Probe::FullSize { to: pair.at(&pair.to.pod_ips, PORT)?, expect: pair.to.node.clone() }])
        },
    },
];

/// What the client of one site sends.
pub fn plan(sites: &[Site], shared: &Shared, from: usize, origin: Origin) -> Vec<Planned> {
    let targets = sites.iter().cycle().skip(from).take(sites.len().min(1 + NEIGHBOURS));
    let (first, from) = (&sites[0], &sites[from]);
    let families = Family::BOTH.into_iter().filter(|family| from.pod_ips.iter().any(|ip| family.has(*ip)));
    let mut planned = Vec::new();
    for pair in
        families.flat_map(|family| targets.clone().map(move |to| Pair { from, to, first, shared, family }))
    {
        for check in CHECKS.iter().filter(|check| check.origin == origin) {
            planned.extend((check.probes)(&pair).into_iter().flatten().map(|probe| Planned {
                check: check.id,
                family: pair.family,
                toward: pair.to.node.clone(),
                probe,
            }));
        }
    }
    planned
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sites(count: u8, dual_stack: bool) -> Vec<Site> {
        let site = |n: u8| {
            let addresses = |net: u8| {
                let both =
                    [IpAddr::from([10, net, 0, n]), [0xfd00, net.into(), 0, 0, 0, 0, 0, n.into()].into()];
                both[..=usize::from(dual_stack)].to_vec()
            };
            let (node_ips, pod_ips, cluster_ips) = (addresses(0), addresses(42), addresses(43));
            Site { node: format!("n{n}"), node_ips, pod_ips, cluster_ips, ..Site::default() }
        };
        (0..count).map(site).collect()
    }

    fn untested(sites: &[Site], family: Family) -> Vec<&'static str> {
        let load_balancer_ips = sites[0].node_ips.clone();
        let outside = load_balancer_ips.iter().map(|&address| (address, 443).into()).collect();
        let shared = Shared { has_dns: true, outside, load_balancer_ips };
        let planned: Vec<_> =
            [Origin::Pod, Origin::Host].into_iter().flat_map(|from| plan(sites, &shared, 0, from)).collect();
        let is_tested = |id: &&str| planned.iter().any(|it| it.check == *id && it.family == family);
        CHECKS.iter().map(|check| check.id).filter(|id| !is_tested(id)).collect()
    }

    #[test]
    fn every_check_that_applies_is_planned() {
        assert!(untested(&sites(2, true), Family::V4).is_empty());
        assert_eq!(untested(&sites(2, true), Family::V6), ["pod-to-api", "pod-to-dns"]);
        assert_eq!(untested(&sites(2, false), Family::V6).len(), CHECKS.len());
        assert_eq!(untested(&sites(1, false), Family::V4), ["pod-to-pod-remote"]);
    }

    #[test]
    fn a_clients_work_is_bounded() {
        let probes = |count| plan(&sites(count, true), &Shared::default(), 2, Origin::Pod).len();
        assert_eq!(probes(200), probes(3));
    }
}
