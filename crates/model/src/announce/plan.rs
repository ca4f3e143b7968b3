//! Plans what this node may announce: its candidacies for ARP and NDP, and its BGP routes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::candidacy::{Candidacy, Fitness, Link, NodeId};
use crate::host::{Device, Host};
use crate::net::Family;
use crate::network::LocalNode;
use crate::nodes::Nodes;
use crate::objects::{Name, Node, Presence};
use crate::pools::Pool;
use crate::services::Balanced;
use crate::settings::Settings;
use crate::versioned::{Changes, Seen, Table, Versioned};
use crate::{bgp, hash};

const WITNESSES: usize = 3;

/// What only this node knows of itself.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Condition {
    pub lacks_api: bool,
    /// It lacks the API while a peer does not.
    pub is_stale: bool,
    /// It reaches none of its peers.
    pub is_isolated: bool,
    /// The machine is shutting down.
    pub is_stopping: bool,
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub settings: &'a Versioned<Settings>,
    pub me: &'a Name,
    pub local: &'a Versioned<LocalNode>,
    pub nodes: &'a Nodes,
    pub host: &'a Host,
    pub balanced: &'a Table<IpAddr, Balanced>,
    pub condition: Condition,
}

#[derive(Default)]
pub struct Plan {
    pub candidacies: Table<IpAddr, Candidacy>,
    pub routes: Table<IpNet, ()>,
    pub routers: Versioned<Vec<bgp::Peer>>,
    /// This node's subnets that hold addresses of pools.
    pub pool_links: Vec<IpNet>,
    /// Those of all nodes that are not lost.
    known_links: BTreeSet<IpNet>,
    condition: Versioned<Condition>,
    seen_common: Seen,
    seen_addresses: Seen,
}

impl Plan {
    pub fn update(&mut self, inputs: Inputs) {
        let Inputs { settings, me, local, nodes, host, balanced, condition } = inputs;
        // A Node that is deleted and registered again keeps its addresses meanwhile.
        let Some(own) = nodes.get(me) else { return };
        self.condition.set(condition);
        let of_host = host.shared_devices_version() + host.underlay_version() + local.version();
        let is_all = self
            .seen_common
            .update(settings.version() + nodes.version() + self.condition.version() + of_host);
        let changes = balanced.changes(&mut self.seen_addresses).or_all_if(is_all);
        if changes == Changes::All {
            self.update_common(inputs, own);
        }

        let planner = Planner { inputs, own, known_links: &self.known_links };
        for address in changes.keys(|| balanced.keys().chain(self.candidacies.keys()).copied()) {
            let pool = settings
                .load_balancer
                .pools
                .of(address)
                .filter(|pool| pool.node_selector.matches(&own.labels));
            // A node whose pod CIDRs are refused serves nothing.
            let subject = pool.zip(balanced.get(&address)).filter(|_| !local.pod_cidrs.is_empty());
            let candidacy = subject.and_then(|(pool, balanced)| planner.candidacy(address, pool, balanced));
            self.candidacies.set(address, candidacy);
            let is_routed = subject.is_some_and(|(pool, balanced)| planner.is_routed(pool, balanced));
            self.routes.set(address.into(), is_routed.then_some(()));
        }
    }

    fn update_common(
        &mut self,
        Inputs { settings, local, nodes, host, balanced, condition, .. }: Inputs,
        own: &Node,
    ) {
        self.routers.set(settings.bgp.peers_of(&own.labels));
        let pod_cidrs = if settings.bgp.advertise_pod_cidr && !condition.is_stopping {
            &local.pod_cidrs[..]
        } else {
            &[]
        };
        self.routes.retain(|route, ()| pod_cidrs.contains(route) || balanced.contains_key(&route.addr()));
        pod_cidrs.iter().for_each(|cidr| self.routes.set(*cidr, Some(())));

        let pools = &settings.load_balancer.pools;
        let links =
            host.uplinks().filter(|device| device.has_link_header).flat_map(Device::routable_addresses);
        let subnets: BTreeSet<_> =
            links.map(|own| own.net.trunc()).filter(|net| net.prefix_len() < net.max_prefix_len()).collect();
        let is_in_a_pool =
            |subnet: &IpNet| pools.iter().any(|pool| pool.uses_l2() && pool.overlaps((*subnet).into()));
        self.pool_links = subnets.into_iter().filter(is_in_a_pool).collect();

        self.known_links = self.pool_links.iter().copied().collect();
        if !pools.is_empty() {
            let running = nodes.iter().filter(|(_, node)| node.presence != Presence::Lost);
            self.known_links.extend(running.flat_map(|(_, node)| &node.claim.pool_links));
        }
    }
}

struct Planner<'a> {
    inputs: Inputs<'a>,
    own: &'a Node,
    known_links: &'a BTreeSet<IpNet>,
}

impl Planner<'_> {
    fn can_serve(&self, balanced: &Balanced) -> bool {
        let Condition { is_isolated, is_stopping, .. } = self.inputs.condition;
        balanced.includes(&self.inputs.me.name) && !is_stopping && (!is_isolated || balanced.has_own_backend)
    }

    fn is_leaving(&self) -> bool {
        self.own.presence == Presence::Leaving
    }

    /// The other nodes that run an agent, and could announce an address of this pool.
    fn others<'a>(
        &'a self,
        pool: &'a Pool,
        balanced: &'a Balanced,
    ) -> impl Iterator<Item = (&'a Name, &'a Node)> {
        let could = |(name, node): &(&Name, &Node)| {
            *name != self.inputs.me
                && node.presence != Presence::Lost
                && !node.claim.pod_cidrs.is_empty()
                && balanced.includes(&name.name)
                && pool.node_selector.matches(&node.labels)
        };
        self.inputs.nodes.iter().map(|(name, node)| (name, &**node)).filter(could)
    }

    fn is_routed(&self, pool: &Pool, balanced: &Balanced) -> bool {
        let routers = &self.inputs.settings.bgp.peers;
        let takes_over = |(_, node): (_, &Node)| {
            node.presence == Presence::Present
                && routers.iter().any(|router| router.node_selector.matches(&node.labels))
        };
        pool.uses_bgp()
            && self.can_serve(balanced)
            && !self.inputs.condition.is_stale
            && !(self.is_leaving() && self.others(pool, balanced).any(takes_over))
    }

    fn candidacy(&self, address: IpAddr, pool: &Pool, balanced: &Balanced) -> Option<Candidacy> {
        let Inputs { me, condition, .. } = self.inputs;
        let holds_it = |subnet: &IpNet| subnet.contains(&address);
        let needs_leg = pool.interfaces.is_empty() && self.known_links.iter().any(holds_it);
        let links = self.links(address, pool, needs_leg);
        if !pool.uses_l2() || links.is_empty() || balanced.nodes.as_ref().is_some_and(BTreeSet::is_empty) {
            return None;
        }
        let rivals = || {
            self.others(pool, balanced)
                .filter(|(_, node)| !needs_leg || node.claim.pool_links.iter().any(holds_it))
        };
        let subject = address.to_string();
        let standing = |name: &Name, node: &Node| {
            (node.presence != Presence::Leaving, hash::score(&subject, &name.name))
        };
        let own_standing = standing(me, self.own);
        let may_claim = self.can_serve(balanced);
        let fitness = match () {
            () if !may_claim || condition.is_stale => Fitness::Unfit,
            () if self.is_leaving() || condition.is_isolated => Fitness::Reluctant,
            () => Fitness::Fit,
        };
        let only = balanced.nodes.as_ref().filter(|_| !condition.lacks_api);
        Some(Candidacy {
            links,
            fitness,
            may_claim,
            rank: rivals()
                .filter(|(name, node)| standing(name, node) > own_standing)
                .take(Candidacy::FAR)
                .count(),
            has_rivals: rivals().next().is_some(),
            only: only.map(|nodes| nodes.iter().map(|node| NodeId::of(node)).collect()),
        })
    }

    /// Where neighbours would ask for the address: on the links whose subnet holds it. If no node has such a link,
    /// a router sends it to those of the underlay.
    fn links(&self, address: IpAddr, pool: &Pool, needs_leg: bool) -> Vec<Link> {
        let Inputs { host, local, .. } = self.inputs;
        let is_chosen = |device: &&Device| {
            let mut own = device.routable_addresses().map(|own| own.net);
            match &pool.interfaces[..] {
                [] if needs_leg => own.any(|net| net.contains(&address)),
                [] => own.any(|net| local.underlay.contains(&net.addr())),
                names => names.contains(&device.name),
            }
        };
        let usable =
            host.devices.values().filter(|device| device.has_link_header && host.faces_clients(device));
        usable.filter(is_chosen).map(|device| self.link(device, Family::of(address))).collect()
    }

    fn link(&self, device: &Device, family: Family) -> Link {
        let Inputs { me, local, nodes, host, .. } = self.inputs;
        let subnets = || device.routable_addresses().map(|own| own.net).filter(|net| family.has(net.addr()));
        let sources = subnets().chain(device.addresses.iter().map(|own| own.net)).map(|net| net.addr());
        let mut sources = sources.chain(local.underlay.iter().copied());
        let gateway = host.gateways().find(|gateway| subnets().any(|net| net.contains(gateway)));
        let peers = subnets().flat_map(|net| nodes.addresses_inside(net)).filter(|(_, name)| *name != me);
        Link {
            index: device.index,
            mac: device.mac,
            source: sources
                .find(|own| family.has(*own) && !own.is_multicast())
                .unwrap_or(family.unspecified()),
            witnesses: gateway.into_iter().chain(peers.map(|(address, _)| address)).take(WITNESSES).collect(),
        }
    }
}
