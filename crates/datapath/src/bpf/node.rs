//! Tells the programs about this node, its pods and its peers.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use bootlace_model::endpoints::{PodLink, Rate};
use bootlace_model::net::Family;
use bootlace_model::network::{Path, Plan, Range, RangeKind, SourceNat, Tunnels};
use bootlace_model::settings::Settings;
use ipnet::IpNet;

use super::maps::Maps;
use super::table::WriteError;
use crate::layout::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub gateway_ips: Vec<IpAddr>,
    pub underlay: Vec<IpAddr>,
    /// `None` before Linux 5.14, where the packet hooks then do all the translating.
    pub host_netns: Option<u64>,
    pub host_device: u32,
    pub tunnels: Tunnels,
    pub pod_mtu: u32,
    pub has_policy_routing: bool,
    pub has_multipath: bool,
    pub has_narrow_route: bool,
    pub serves_dsr: bool,
}

impl Maps {
    pub fn set_node(&self, facts: &NodeFacts, settings: &Settings) -> Result<(), WriteError> {
        self.node_if_different(facts, settings).map_or(Ok(()), |wanted| self.this_node.set(&0, &wanted))
    }

    pub fn has_node(&self, facts: &NodeFacts, settings: &Settings) -> bool {
        self.node_if_different(facts, settings).is_none()
    }

    fn node_if_different(&self, facts: &NodeFacts, settings: &Settings) -> Option<node> {
        let pair = |addresses: &[IpAddr]| {
            Family::BOTH.map(|family| {
                addresses.iter().copied().find(|ip| family.has(*ip)).unwrap_or(family.unspecified()).into()
            })
        };
        let Tunnels { vxlan, wireguard, .. } = facts.tunnels;
        let tunnel_port =
            vxlan.and(Some(settings.tunnel_port)).or(wireguard.and(Some(settings.encryption.port)));
        let held = self.this_node.get(&0).unwrap_or_default();
        let wanted = node {
            gateway_ip: pair(&facts.gateway_ips),
            underlay: pair(&facts.underlay),
            host_netns: facts.host_netns.unwrap_or(0),
            host_ifindex: facts.host_device,
            tunnel_ifindex: vxlan.unwrap_or(0),
            wireguard_ifindex: wireguard.unwrap_or(0),
            pod_mtu: facts.pod_mtu,
            generation: held.generation,
            tunnel_port: tunnel_port.unwrap_or(0).to_be(),
            masquerade: Family::BOTH.map(|family| settings.masquerades(family).into()),
            paths_vary: settings.paths_vary().into(),
            has_policy_routing: facts.has_policy_routing.into(),
            serves_dsr: facts.serves_dsr.into(),
            has_multipath: facts.has_multipath.into(),
            has_narrow_route: facts.has_narrow_route.into(),
            has_no_forward_rules: held.has_no_forward_rules,
            pad: [0; _],
            secret: if held.secret == 0 { getrandom::u32().unwrap_or(0) | 1 } else { held.secret },
        };
        (wanted != held).then_some(wanted)
    }

    /// Makes every connection revalidate its backend and its policy verdict.
    pub fn next_generation(&self) -> Result<(), WriteError> {
        // The clock never repeats a value that a conntrack entry may hold, even if this map is new and the entry is not.
        let generation = (crate::uptime().as_micros() / 4) as u32;
        self.this_node.set(&0, &node { generation, ..self.this_node.get(&0).unwrap_or_default() })
    }

    /// Without any, new connections to a Service's pod on another node may bypass the stack. See bpf/snat.h.
    pub fn set_has_forward_rules(&self, has_rules: bool) -> Result<(), WriteError> {
        let held = self.this_node.get(&0).unwrap_or_default();
        self.this_node.set(&0, &node { has_no_forward_rules: (!has_rules).into(), ..held })
    }

    pub fn has_forward_rules(&self) -> bool {
        self.this_node.get(&0).is_none_or(|held| held.has_no_forward_rules == 0)
    }

    /// Also removes what the plan lacks.
    pub fn set_ranges(&self, plan: &Plan) -> Result<(), WriteError> {
        let gateways = plan.gateways.keys().map(|ip| ((*ip).into(), 1));
        let ranges = plan.ranges.iter().map(|(net, range)| ((*net).into(), encode(range)));
        self.ranges.replace_all(ranges.collect()).and(self.gateways.replace_all(gateways.collect()))
    }

    pub fn set_range(&self, net: IpNet, range: Option<&Range>) -> Result<(), WriteError> {
        self.ranges.put(&net.into(), range.map(encode))
    }

    pub fn set_gateway(&self, ip: IpAddr, exists: bool) -> Result<(), WriteError> {
        self.gateways.put(&ip.into(), exists.then_some(1))
    }

    /// A missing entry that the one around it stands in for does not count.
    pub fn has_range(&self, net: IpNet, range: &Range) -> bool {
        self.ranges.get(&net.into()) == Some(encode(range))
    }

    pub fn has_gateway(&self, ip: IpAddr) -> bool {
        self.gateways.get(&ip.into()).is_some()
    }

    /// The underlay addresses of the peers that native traffic has gone to since `time`.
    pub fn peers_used_since(&self, time: Duration) -> HashSet<IpAddr> {
        let mut busy = HashSet::new();
        // A failed read only slows the probes for one round.
        let _ = self.busy_peers.scan(|peer, used_at| {
            busy.extend((u64::from(used_at) >= time.as_secs()).then(|| IpAddr::from(peer)))
        });
        busy
    }

    /// `sockets` says whether the pod's connections are translated at connect().
    pub fn add_pod(&self, link: &PodLink, sockets: bool) -> Result<(), WriteError> {
        entries_of(link).try_for_each(|(address, pod)| self.pods.set(&address, &pod))?;
        link.netns_cookie.filter(|_| sockets).map_or(Ok(()), |cookie| self.pod_namespaces.set(&cookie, &1))
    }

    pub fn has_pod(&self, link: &PodLink) -> bool {
        entries_of(link).all(|(address, pod)| self.pods.get(&address) == Some(pod))
    }

    pub fn remove_pod(&self, link: &PodLink) {
        entries_of(link).for_each(|(address, _)| self.pods.remove(&address));
        link.netns_cookie.iter().for_each(|cookie| self.pod_namespaces.remove(cookie));
    }

    pub fn set_pods(&self, links: &[&PodLink], sockets: bool) -> Result<(), WriteError> {
        let cookies = links.iter().filter_map(|link| link.netns_cookie).filter(|_| sockets);
        let namespaces = self.pod_namespaces.replace_all(cookies.map(|cookie| (cookie, 1)).collect());
        self.pods.replace_all(links.iter().flat_map(|link| entries_of(link)).collect()).and(namespaces)
    }
}

fn entries_of(link: &PodLink) -> impl Iterator<Item = (address, pod)> {
    let value = pod {
        egress_limit: link.bandwidth.egress.map_or(0, Rate::bytes_per_second),
        ifindex: link.index,
        mac: link.mac,
        is_shaped: link.bandwidth.ingress.is_some().into(),
        pad: [0; _],
    };
    link.addresses.iter().map(move |ip| ((*ip).into(), value))
}

fn encode(range: &Range) -> range {
    let (kind, owner, path) = match range.kind {
        RangeKind::Outside => (RANGE_OUTSIDE, None, Path::Native),
        RangeKind::Host => (RANGE_HOST, None, Path::Native),
        RangeKind::LocalPods => (RANGE_LOCAL_PODS, None, Path::Native),
        RangeKind::Peer(owner) => (RANGE_PEER, Some(owner), Path::Native),
        RangeKind::PeerPods(owner, path) => (RANGE_PEER_PODS, Some(owner), path),
        RangeKind::Keyless => (RANGE_KEYLESS, None, Path::None),
        RangeKind::Services => (RANGE_SERVICES, None, Path::Native),
    };
    let path = match path {
        Path::Native => PATH_NATIVE,
        Path::NativeOrTunnel => PATH_NATIVE_OR_TUNNEL,
        Path::Tunnel => PATH_TUNNEL,
        Path::WireGuard | Path::None => PATH_WIREGUARD,
    };
    let source_nat = match range.source_nat {
        SourceNat::IfEnabled => SOURCE_NAT_IF_ENABLED,
        SourceNat::Never => SOURCE_NAT_NEVER,
        SourceNat::Always => SOURCE_NAT_ALWAYS,
    };
    range {
        owner: owner.map(address::from).unwrap_or_default(),
        kind: kind as u8,
        path: path as u8,
        source_nat: source_nat as u8,
        pad: 0,
    }
}
