//! Plans this node's own place in the cluster: its underlay addresses, and whether it may use its pod CIDRs.

use std::net::IpAddr;

use ipnet::IpNet;

use super::checkpoint::Checkpoint;
use super::cluster::Cluster;
use crate::endpoints::Endpoints;
use crate::host::Host;
use crate::network::{LocalNode, Verdict, check_pod_cidrs};
use crate::objects::Name;
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::Settings;
use crate::versioned::{Seen, Versioned};

pub struct Inputs<'a> {
    pub settings: &'a Versioned<Settings>,
    pub cluster: &'a Cluster,
    pub host: &'a Host,
    pub endpoints: &'a Endpoints,
    pub api_server: &'a Versioned<Option<IpAddr>>,
    /// Stands in for what has not been listed.
    pub restored: Option<&'a Checkpoint>,
}

#[derive(Default)]
pub struct LocalPlan {
    pub node: Versioned<LocalNode>,
    /// Whether the pod CIDRs may be used. `None` until enough is known.
    pub verdict: Option<Result<(), Problem>>,
    /// Faults that leave them in use.
    pub problems: Vec<Problem>,
    seen: Seen,
}

impl LocalPlan {
    pub fn update(&mut self, inputs: &Inputs) {
        let Inputs { settings, cluster, host, endpoints, api_server, restored } = *inputs;
        let is_listed = cluster.unlisted_for_pod_cidrs().is_none();
        // A Node that is deleted and registered again keeps its datapath meanwhile.
        let Some(node) = cluster.node().filter(|_| is_listed || restored.is_some()) else { return };
        let of_cluster = cluster.nodes.version() + cluster.ranges_version() + cluster.lists_version();
        let of_node =
            settings.version() + host.underlay_version() + endpoints.version() + api_server.version();
        // Without a known Service range, the verdict goes by the ClusterIPs, so it is checked while it is negative.
        if !self.seen.update(of_cluster + of_node) && self.verdict == Some(Ok(())) && self.problems.is_empty()
        {
            return;
        }

        let restored = restored.filter(|_| !is_listed);
        let api_server = api_server.or(restored.and_then(|restored| restored.api_server));
        let mut local = LocalNode {
            underlay: host.underlay(&node.internal_ips, api_server),
            pod_cidrs: node.pod_cidrs.clone(),
            cluster_cidrs: restored.map_or_else(|| cluster.cluster_cidrs(), |it| it.cluster_cidrs.clone()),
            service_ranges: restored
                .map_or_else(|| cluster.service_ranges(settings), |it| it.service_ranges.clone()),
            api_server,
        };
        if local.service_ranges.is_empty() {
            let inside = cluster.services.cluster_ips().filter(|ip| contains(&local.pod_cidrs, ip));
            local.service_ranges.extend(inside.min().map(IpNet::from));
        }
        let checked = check(inputs, &local);
        if checked.is_err() {
            local.pod_cidrs.clear();
        }
        self.problems = checked.clone().unwrap_or_default();
        self.verdict = Some(checked.map(drop));
        self.node.set(local);
    }
}

fn contains(cidrs: &[IpNet], address: &IpAddr) -> bool {
    cidrs.iter().any(|cidr| cidr.contains(address))
}

/// Returns why the pod CIDRs are refused, or else the faults that leave them in use.
fn check(
    Inputs { settings, cluster, host, endpoints, .. }: &Inputs,
    local: &LocalNode,
) -> Result<Vec<Problem>, Problem> {
    let me = &cluster.me;
    if local.pod_cidrs.is_empty() {
        return Err(no_pod_range(me, settings));
    }
    let has_pods = endpoints.by_address.keys().any(|address| contains(&local.pod_cidrs, address));
    let mut problems = match check_pod_cidrs(me, &cluster.nodes, host, &local.service_ranges, has_pods) {
        Verdict::Refused(problem) => return Err(problem),
        Verdict::Contested(problems) => problems,
        Verdict::Safe => Vec::new(),
    };
    if local.underlay.is_empty() {
        problems.push(Problem::new(
            Reason::NoNodeAddress,
            format!("node {me} has no InternalIP of its own, and no route from which to take an address"),
            "pass the kubelet --node-ip, or give the node a default route",
        ));
    }
    for endpoint in endpoints.all.values() {
        if !endpoint.link.addresses.iter().all(|address| contains(&local.pod_cidrs, address)) {
            let message =
                format!("pod {} has an address from a pod CIDR that node {me} no longer has", endpoint.pod);
            problems.push(Problem::new(Reason::PodOutsideBlock, message, "recreate the pod"));
        }
    }
    Ok(problems)
}

fn no_pod_range(me: &Name, settings: &Settings) -> Problem {
    let (message, fix) = match settings.ipam.pool.is_empty() {
        true => (
            format!("node {me} has no podCIDRs, and ipam.pool is not set"),
            "run the controller manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: podSubnet), or set ipam.pool",
        ),
        false => (
            format!("node {me} has not been given a pod CIDR from ipam.pool yet"),
            "wait a moment; if it lasts, the agent that holds the Lease reports why",
        ),
    };
    Problem::new(Reason::NoPodRange, message, fix)
}
