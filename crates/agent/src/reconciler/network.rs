//! Brings devices, routes, ranges, hooks and NAT in line with the plan.

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::Path;

use bootlace_datapath::bpf::{Hooks, NodeFacts, PIN_ROOT, Role};
use bootlace_datapath::net::{
    DEVICE_PREFIX, HOST_DEVICE, TUNNEL_DEVICE, WIREGUARD_DEVICE, is_pod_device, netns_cookie,
};
use bootlace_datapath::wireguard::Config;
use bootlace_model::net::Family;
use bootlace_model::network::{Facts, Host, Plan, Tunnels, Verdict, gateway_ip, judge_blocks};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Settings;
use ipnet::IpNet;

use super::Reconciler;
use super::encryption::Encryption;
use super::kernel::{Kernel, map_problem};
use crate::leases::Leases;
use crate::sysctls;

#[derive(Default)]
pub struct NetworkState {
    pub stale: bool,
    /// As last read.
    pub host: Host,
    pub underlay: Vec<IpAddr>,
    /// `None` until there is enough to judge by.
    pub pod_cidrs: Option<Result<Vec<IpNet>, Problem>>,
    pub plan: Plan,
    /// `None` until the earlier stages are done.
    pub attached: Option<Result<(), Problem>>,
    /// Faults that leave the rest working.
    pub problems: Vec<Problem>,
}

impl NetworkState {
    pub fn is_attached(&self) -> bool {
        self.attached == Some(Ok(()))
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.pod_cidrs, Some(Err(_)))
    }

    pub fn usable_blocks(&self) -> &[IpNet] {
        self.pod_cidrs.as_ref().and_then(|pod_cidrs| pod_cidrs.as_deref().ok()).unwrap_or_default()
    }
}

impl Reconciler {
    pub(super) fn reconcile_network(&mut self) {
        let Ok(kernel) = &mut self.kernel else { return };
        match kernel.network.read_host() {
            Ok(host) => self.network.host = host,
            Err(error) => {
                return tracing::warn!("the host's network cannot be read, and will be again: {error}");
            }
        }
        self.release_lost_pods();
        // A Node that is deleted and registered again keeps its datapath meanwhile.
        let Some(node) = self.cluster.node().filter(|_| self.cluster.missing_for_blocks().is_none()) else {
            return;
        };
        self.network.underlay =
            self.network.host.underlay(&node.internal_ips, self.api.as_ref().and_then(|api| api.server));
        self.network.problems.clear();
        self.network.pod_cidrs = Some(self.choose_blocks(node.pod_cidrs.clone()));

        let Ok(kernel) = &mut self.kernel else { return };
        let (pod_ranges, service_ranges) =
            (self.cluster.pod_ranges(), self.cluster.service_ranges(&self.settings));
        let state = &mut self.network;
        let pod_cidrs = state.usable_blocks().to_vec();
        let facts = Facts {
            settings: &self.settings,
            me: &self.cluster.me,
            nodes: &self.cluster.nodes,
            host: &state.host,
            underlay: &state.underlay,
            pod_cidrs: &pod_cidrs,
            pod_ranges: &pod_ranges,
            service_ranges: &service_ranges,
            api_server: self.api.as_ref().and_then(|api| api.server),
        };
        state.plan = Plan::new(&facts);
        self.peers.consider(&facts, &mut state.plan, || kernel.maps.announced());
        // A refused block must give back the routes and the address that it had.
        let was_in_use = facts.host.device(HOST_DEVICE).is_some();
        if !self.services.synced || (pod_cidrs.is_empty() && !was_in_use) {
            state.attached = None;
            return;
        }
        let outcome =
            apply(kernel, &mut self.encryption, &facts, &state.plan, &self.leases, &mut state.problems);
        state.attached =
            (!pod_cidrs.is_empty()).then(|| outcome.map_err(|error| failure(Reason::DatapathFailed, &error)));
    }

    fn choose_blocks(&mut self, assigned: Vec<IpNet>) -> Result<Vec<IpNet>, Problem> {
        let is_stray = |address: &IpAddr| !assigned.iter().any(|block| block.contains(address));
        let has_pods = self.leases.all().any(|lease| !lease.link.addresses.iter().all(is_stray));
        let me = &self.cluster.me;
        if assigned.is_empty() {
            let (message, fix) = match self.settings.ipam.pool.is_empty() {
                true => (
                    format!("node {me} has no podCIDRs, and ipam.pool is not set"),
                    "run the controller manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: podSubnet), or set ipam.pool",
                ),
                false => (
                    format!("node {me} has not been given a block from ipam.pool yet"),
                    "wait a moment; if it lasts, the agent that holds the Lease reports why",
                ),
            };
            return Err(Problem::new(Reason::NoPodRange, message, fix));
        }
        match judge_blocks(
            me,
            &self.cluster.nodes,
            &self.network.host,
            &self.cluster.service_ranges(&self.settings),
            has_pods,
        ) {
            Verdict::Refused(problem) => return Err(problem),
            Verdict::Contested(problems) => self.network.problems.extend(problems),
            Verdict::Safe => {}
        }
        if self.network.underlay.is_empty() {
            self.network.problems.push(Problem::new(
                Reason::NoNodeAddress,
                format!("node {me} has no InternalIP of its own, and no route from which to take an address"),
                "pass the kubelet --node-ip, or give the node a default route",
            ));
        }
        for lease in self.leases.all().filter(|lease| lease.link.addresses.iter().any(is_stray)) {
            let message =
                format!("pod {} has an address from a block that node {me} no longer has", lease.pod);
            self.network.problems.push(Problem::new(Reason::PodOutsideBlock, message, "recreate the pod"));
        }
        Ok(assigned)
    }

    /// Nothing announces a change to sysctls or nftables, so this looks.
    pub(super) fn guard_the_host(&mut self) {
        self.network.stale |= matches!(self.network.attached, Some(Err(_)));
        if let Ok(kernel) = &mut self.kernel
            && self.network.is_attached()
        {
            self.network.stale |=
                ensure_host_rules(kernel, &self.network.host, self.network.usable_blocks()).is_err();
        }
    }
}

fn failure(reason: Reason, error: &anyhow::Error) -> Problem {
    Problem::new(reason, format!("{error:#}"), "remove the cause; the agent keeps trying")
}

fn ensure_host_rules(kernel: &mut Kernel, host: &Host, pod_cidrs: &[IpNet]) -> anyhow::Result<()> {
    if kernel.nftables.ensure_table(pod_cidrs)? {
        tracing::info!("wrote the nftables table");
    }
    if kernel.nftables.open_forward_chains()? {
        tracing::info!("let pod traffic through iptables' FORWARD chain");
    }
    sysctls::ensure(host, &pod_cidrs.iter().map(|block| Family::of(block.addr())).collect::<Vec<_>>())
}

/// Maps first, then programs, then routes: nothing sends a packet to a part that is not ready.
fn apply(
    kernel: &mut Kernel,
    encryption: &mut Encryption,
    facts: &Facts,
    plan: &Plan,
    leases: &Leases,
    problems: &mut Vec<Problem>,
) -> anyhow::Result<()> {
    let Facts { settings, host, .. } = facts;
    let routers: Vec<_> = facts.pod_cidrs.iter().map(gateway_ip).collect();
    let host_device = kernel.network.ensure_host_device(host, &routers)?;
    let (network, mtu) = (&mut kernel.network, plan.pod_mtu);
    let vxlan =
        settings.uses_vxlan().then(|| network.ensure_tunnel(host, settings.tunnel_port, mtu)).transpose()?;
    // A node that cannot encrypt must still get the programs that stop cleartext.
    let wireguard = plan.uses_wireguard(settings).then(|| network.ensure_wireguard(host, mtu));
    let tunnels = Tunnels { vxlan, wireguard: wireguard.iter().flatten().map(|device| device.index).next() };
    ensure_host_rules(kernel, host, facts.pod_cidrs)?;

    let (underlay, host_netns) = (facts.underlay.to_vec(), netns_cookie(&kernel.network));
    kernel.maps.set_node(
        &NodeFacts { routers, underlay, host_netns, host_device, tunnels, pod_mtu: mtu },
        settings,
    )?;
    let links: Vec<_> = leases.all().map(|lease| &lease.link).collect();
    let pods = kernel.maps.set_pods(&links, !settings.socket_lb.host_namespace_only);
    problems.extend(pods.err().map(|error| map_problem(&error, "some pods are cut off")));
    problems.extend(
        kernel.maps.set_ranges(plan).err().map(|error| map_problem(&error, "some nodes are unreachable")),
    );

    // Before they lose their programs, without which they would accept anything.
    for (name, index) in [(TUNNEL_DEVICE, tunnels.vxlan), (WIREGUARD_DEVICE, tunnels.wireguard)] {
        if index.is_none() && host.device(name).is_some() {
            kernel.network.delete_device(name)?;
        }
    }
    attach(kernel, settings, host, tunnels)?;
    if vxlan.is_some() && host.device(TUNNEL_DEVICE).filter(|held| held.up).map(|held| held.index) != vxlan {
        kernel.network.open_tunnel(settings.tunnel_port)?;
    }
    let published = facts.nodes.get(facts.me).and_then(|node| node.claim.key);
    let config = || Config::new(plan, settings.encryption.port);
    match wireguard.map(|device| encryption.ensure(&mut kernel.network, &device?, published, config())) {
        None => encryption.stop(),
        Some(Ok(())) => {}
        Some(Err(error)) if settings.encryption.enabled => return Err(error),
        // Only the peers that have encryption on are out of reach.
        Some(Err(error)) => problems.push(failure(Reason::DatapathFailed, &error)),
    }

    let held: HashSet<_> = host.own_routes.iter().collect();
    let mut routes: HashSet<_> = plan.routes(facts, tunnels).collect();
    for link in links {
        // Whatever removed a pod's route may have flushed its neighbour entry too. A failure shows below.
        if link.routes(|pod| facts.router(pod)).any(|route| !held.contains(&route)) {
            let _ = kernel.network.route_to_pod(link, |pod| facts.router(pod));
        }
        routes.extend(link.routes(|pod| facts.router(pod)));
    }
    problems.extend(
        kernel
            .network
            .ensure_routes(&host.own_routes, &routes)
            .err()
            .map(|error| failure(Reason::RouteFailed, &error)),
    );
    Ok(())
}

fn attach(kernel: &mut Kernel, settings: &Settings, host: &Host, tunnels: Tunnels) -> anyhow::Result<()> {
    let Kernel { maps, hooks, network, has_taken_over, .. } = kernel;
    // A veth without a lease is hooked too, which drops all that it sends.
    let pods =
        host.devices.iter().filter(|device| is_pod_device(&device.name)).map(|device| (device, Role::Pod));
    let loopback =
        host.devices.iter().filter(|device| device.loopback).map(|device| (device, Role::Loopback));
    let uplinks = host.uplinks().map(|device| (device, Role::of_uplink(device)));
    let mut wanted: Vec<_> = pods
        .chain(loopback)
        .chain(uplinks)
        .map(|(device, role)| (device.index, &*device.name, role))
        .collect();
    wanted.extend(tunnels.vxlan.map(|index| (index, TUNNEL_DEVICE, Role::Tunnel)));
    wanted.extend(tunnels.wireguard.map(|index| (index, WIREGUARD_DEVICE, Role::WireGuard)));
    if settings.encryption.enabled {
        let hooked: HashSet<_> = wanted.iter().map(|(index, ..)| *index).collect();
        let others = host.devices.iter().filter(|device| {
            !hooked.contains(&device.index) && !device.is_port && !device.name.starts_with(DEVICE_PREFIX)
        });
        wanted.extend(others.map(|device| (device.index, &*device.name, Role::of_other(device))));
    }

    let mut switch = |hooks: &mut Hooks| {
        for &(index, name, role) in &wanted {
            // A device may go while we work, and the news of that is on its way.
            if let Err(error) = hooks.attach(index, name, role)
                && network.find_device(name)?.is_some()
            {
                return Err(error);
            }
        }
        hooks.attach_to_sockets()?;
        Ok(hooks.detach_others(&host.devices, &wanted.iter().map(|(index, ..)| *index).collect())?)
    };
    if *has_taken_over {
        return switch(hooks);
    }
    maps.inherit(settings, |stand_ins| match stand_ins {
        Some(programs) => switch(&mut Hooks::new(programs, Path::new(PIN_ROOT))?),
        None => switch(hooks),
    })?;
    *has_taken_over = true;
    Ok(())
}
