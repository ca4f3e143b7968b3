//! Traces a connection through Services and SNAT, to find the addresses that policy sees at each end.
//!
//! This mirrors the datapath. A test with real packets checks that the two agree.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::ipcache::IpCache;
use crate::net::{Family, Protocol, gateway_ip};
use crate::objects::{Change, EndpointSlice, Name, Node, Service};
use crate::services::{Balancing, Clients, Frontend, FrontendKey, HostPort, ServiceTable};
use crate::settings::{ChainingMode, RoutingMode, Settings};

/// One end of a connection: a pod, a node's host socket, or an outside host, which has neither a pod nor a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Party {
    pub pod: Option<Name>,
    pub node: Option<Box<str>>,
    /// A pod that is only a manifest has none.
    pub address: Option<IpAddr>,
}

impl Party {
    pub fn is_outsider(&self) -> bool {
        self.pod.is_none() && self.node.is_none()
    }
}

/// One path that a connection can take. A Service has one for each backend that the client could get.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    /// What translates the address that the client dialled.
    pub through: Option<Through>,
    /// What the client's egress policy must allow.
    pub egress: Vec<(Party, u16)>,
    pub server: Party,
    pub port: (u16, Protocol),
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Through {
    Service(Name),
    HostPort,
}

/// The client as the server's ingress policy sees it.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The client, by its own address.
    Client,
    /// A pod that per-packet load balancing sends to itself. Its source is the address that it dialled.
    Hairpin { node: Box<str>, dialled: IpAddr },
    /// A host socket on the server's node, which is always allowed. Its source is the gateway IP, if that is known.
    OwnNode { node: Box<str>, gateway: Option<IpAddr> },
    /// A host socket on another node. Its source is that node's gateway IP, and rules for `addresses` match it too.
    NodeSocket { node: Box<str>, gateway: IpAddr, addresses: Vec<IpAddr> },
    /// A pod that left its node with the node's address.
    Masqueraded { node: Box<str>, address: IpAddr },
    /// A client that a node forwards to a remote backend. Its source is the gateway IP, and only rules for that
    /// match.
    Forwarded { node: Box<str>, gateway: IpAddr },
    /// The Service's `loadBalancerSourceRanges` drop this address before policy is evaluated.
    OutOfRange(IpAddr),
}

/// Why a connection has no path to evaluate.
#[derive(Clone, Debug, PartialEq)]
pub enum NoPath {
    UndefinedPort(Name),
    NoBackend(Through),
    /// The path depends on the client's node, and the client is not scheduled yet.
    Unscheduled,
    /// The node is unknown, or lacks a pod CIDR or an address in this family.
    UnknownNode(Box<str>, Family),
}

/// The cluster state that decides a connection's path.
#[derive(Default)]
pub struct Network {
    pub settings: Settings,
    pub nodes: BTreeMap<Name, Node>,
    pub ipcache: IpCache,
    pub services: Vec<(Name, Service)>,
    pub slices: Vec<(Name, EndpointSlice)>,
    /// By pod.
    pub host_ports: Vec<(Name, Vec<HostPort>)>,
    /// What some nodes' maps really hold at the dialled address. It counts in place of what they should.
    pub programmed: BTreeMap<Box<str>, Vec<(FrontendKey, Frontend)>>,
}

/// A frontend as one node serves it.
struct Served {
    through: Through,
    frontend: Frontend,
}

impl Network {
    pub fn party_at(&self, address: IpAddr) -> Party {
        let (pod, node) = match self.ipcache.pod_at(address) {
            Some(owner) => {
                (Some(owner.name.clone()), Some(owner.pod.node.clone()).filter(|node| !node.is_empty()))
            }
            None => {
                let has_it = |node: &Node| {
                    node.addresses().chain(node.pod_cidrs.iter().map(gateway_ip)).any(|own| own == address)
                };
                let holder = self.nodes.iter().find(|(_, node)| has_it(node));
                (None, holder.map(|(name, _)| name.name.as_str().into()))
            }
        };
        Party { pod, node, address: Some(address) }
    }

    /// Whether the party was given by its node's gateway IP.
    pub fn is_gateway(&self, party: &Party) -> bool {
        let (Some(node), Some(address)) = (&party.node, party.address) else { return false };
        self.gateway(node, Family::of(address)) == Ok(address)
    }

    /// The paths to what the client dials. `via` is the node by which an outsider enters. Without it, an outsider
    /// reaches a node's address at that node, and a pod at its own.
    pub fn paths(
        &self,
        client: &Party,
        dialled: &Party,
        port: (u16, Protocol),
        via: Option<&str>,
    ) -> Result<Vec<Path>, NoPath> {
        if dialled.pod.is_none()
            && let Some(address) = dialled.address
            && let Some(paths) = self.translated(client, dialled, address, port, via)?
        {
            return Ok(paths);
        }
        let path = |source| Path {
            through: None,
            egress: vec![(dialled.clone(), port.0)],
            server: dialled.clone(),
            port,
            source,
        };
        let sources = match (via, self.inside_source(client, dialled, false)) {
            (Some(entry), _) => vec![self.outside_source(entry, dialled, client.address, Source::Client)?],
            // The gateway IP may be a host socket or a forwarded client.
            (None, source @ (Source::NodeSocket { .. } | Source::Client)) if self.is_gateway(client) => {
                let entry = client.node.as_deref().unwrap_or_default();
                vec![source, self.outside_source(entry, dialled, client.address, Source::Client)?]
            }
            (None, source) => vec![source],
        };
        Ok(sources.into_iter().map(path).collect())
    }

    /// The client's own node translates first, and then the node that the packet reaches.
    fn translated(
        &self,
        client: &Party,
        dialled: &Party,
        address: IpAddr,
        port: (u16, Protocol),
        via: Option<&str>,
    ) -> Result<Option<Vec<Path>>, NoPath> {
        let owner = dialled.node.as_deref().filter(|_| !self.is_gateway(dialled));
        let key = FrontendKey { address, port: Some(port) };
        let served_at = |node: &str, outside| self.served(node, key, owner, outside);

        if !client.is_outsider()
            && let Some(served) = served_at(client.node.as_deref().unwrap_or_default(), false)?
        {
            // `portmap` translates in netfilter, so egress policy sees the packet before and after.
            let twice = served.through == Through::HostPort
                && self.settings.cni.chaining_mode == ChainingMode::Portmap;
            let per_packet = !self.is_translated_at_connect(client, &served.frontend, port.1);
            let paths = self.to_backends(&served, false, client.address, port.1, |server, backend_port| {
                let before = twice.then(|| (dialled.clone(), port.0));
                let egress = before.into_iter().chain([(server.clone(), backend_port)]).collect();
                let source = match &client.node {
                    Some(node) if per_packet && client.pod.is_some() && client.pod == server.pod => {
                        Source::Hairpin { node: node.clone(), dialled: address }
                    }
                    _ => self.inside_source(client, server, per_packet),
                };
                Ok((egress, source))
            });
            return paths.map(Some);
        }

        let Some(entry) = via.or(owner) else { return Ok(None) };
        let Some(served) = served_at(entry, true)? else { return Ok(None) };
        let (arriving, source) = self.leaving(client, address)?;
        let is_dsr =
            served.frontend.balancing == Balancing::Dsr && client.is_outsider() && port.1 != Protocol::Sctp;
        let paths = self.to_backends(&served, true, arriving, port.1, |server, _| {
            let source = if is_dsr {
                Source::Client
            } else {
                self.outside_source(entry, server, Some(address), source.clone())?
            };
            Ok((vec![(dialled.clone(), port.0)], source))
        });
        paths.map(Some)
    }

    /// `seen` returns what egress and ingress policy see on the path to one backend.
    fn to_backends(
        &self,
        Served { through, frontend }: &Served,
        outside: bool,
        client: Option<IpAddr>,
        protocol: Protocol,
        seen: impl Fn(&Party, u16) -> Result<(Vec<(Party, u16)>, Source), NoPath>,
    ) -> Result<Vec<Path>, NoPath> {
        let backends = frontend.outside_backends.as_ref().filter(|_| outside).unwrap_or(&frontend.backends);
        if backends.is_empty() {
            return Err(NoPath::NoBackend(through.clone()));
        }
        let refused = match &frontend.source_ranges {
            Some(ranges) => {
                let client = client.ok_or(NoPath::Unscheduled)?;
                ranges.iter().all(|range| !range.contains(&client)).then_some(Source::OutOfRange(client))
            }
            None => None,
        };
        let path = |backend: &SocketAddr| {
            let server = self.party_at(backend.ip());
            let (egress, source) = seen(&server, backend.port())?;
            let (port, source) = ((backend.port(), protocol), refused.clone().unwrap_or(source));
            Ok(Path { through: Some(through.clone()), egress, server, port, source })
        };
        backends.iter().map(path).collect()
    }

    /// Mirrors one node's Service lookup, for its own clients or for those from `outside` it.
    fn served(
        &self,
        node: &str,
        exact: FrontendKey,
        owner: Option<&str>,
        outside: bool,
    ) -> Result<Option<Served>, NoPath> {
        let table = self.table_of(node, owner);
        let others = if outside { Clients::Inside } else { Clients::Outside };
        let frontend_at = |key: FrontendKey| match self.programmed.get(node) {
            Some(held) => held.iter().find(|(other, _)| *other == key).map(|(_, frontend)| frontend.clone()),
            None => table.frontends(&[key].into()).find_map(|(_, frontend)| frontend),
        };
        let look_up = |key: FrontendKey| {
            let frontend = frontend_at(key)?;
            let service = table.service_at(&key).map(|(name, _)| Through::Service(name.clone()));
            (frontend.clients != others)
                .then(|| Served { through: service.unwrap_or(Through::HostPort), frontend })
        };
        let node_port = FrontendKey { address: Family::of(exact.address).unspecified(), ..exact };
        let served = look_up(exact).or_else(|| look_up(node_port).filter(|_| owner == Some(node)));
        match table.service_at(&FrontendKey { port: None, ..exact }) {
            Some((name, _)) if served.is_none() => Err(NoPath::UndefinedPort(name.clone())),
            _ => Ok(served),
        }
    }

    /// The table that this node's agent would program. The only other node that matters is `owner`, which has the
    /// dialled address.
    fn table_of(&self, node: &str, owner: Option<&str>) -> ServiceTable {
        let mut table = ServiceTable::new(Name::new("", node), &self.settings);
        let nodes = [Some(node), owner].into_iter().flatten();
        for (name, node) in nodes.filter_map(|name| self.nodes.get_key_value(&Name::new("", name))) {
            table.apply_node(Change::Applied(name.clone(), node.clone()));
        }
        table.set_local_addresses(self.node(node).into_iter().flat_map(Node::addresses));
        table.reserve_vips(self.settings.vip.address);
        table.apply_service(Change::Listed(self.services.clone()));
        table.apply_slice(Change::Listed(self.slices.clone()));
        for (name, ports) in &self.host_ports {
            if let Some(cached) = self.ipcache.pod(name).filter(|cached| *cached.pod.node == *node) {
                table.set_host_ports(name, &name.to_string(), &cached.pod.addresses, ports);
            }
        }
        table.take_changes();
        table
    }

    fn is_translated_at_connect(&self, client: &Party, frontend: &Frontend, protocol: Protocol) -> bool {
        let takes_pods = frontend.affinity_seconds.is_none() && !self.settings.socket_lb.host_namespace_only;
        protocol == Protocol::Tcp && frontend.source_ranges.is_none() && (client.pod.is_none() || takes_pods)
    }

    /// For a client whose packets go straight from its own node to the server.
    fn inside_source(&self, client: &Party, server: &Party, per_packet: bool) -> Source {
        if let (Some(_), None, Some(_), Some(to)) = (&client.pod, &server.pod, &server.node, server.address)
            && client.node != server.node
            && !self.is_gateway(server)
        {
            return self.leaving(client, to).map_or(Source::Client, |(_, source)| source);
        }
        let (None, Some(name), Some(_)) = (&client.pod, &client.node, &server.pod) else {
            return Source::Client;
        };
        let family = client.address.or(server.address).map_or(Family::V4, Family::of);
        if client.node == server.node {
            return Source::OwnNode { node: name.clone(), gateway: self.gateway(name, family).ok() };
        }
        // A socket takes the gateway IP from Bootlace's route to the pod CIDR, where there is one.
        let Settings { routing_mode, auto_direct_node_routes, encryption, .. } = &self.settings;
        let has_route =
            *routing_mode != RoutingMode::Native || *auto_direct_node_routes || encryption.enabled;
        match (self.node(name), self.gateway(name, family)) {
            (Some(node), Ok(gateway)) if has_route || per_packet => {
                let addresses = BTreeSet::from_iter(node.addresses().filter(|own| family.has(*own)));
                Source::NodeSocket { node: name.clone(), gateway, addresses: addresses.into_iter().collect() }
            }
            _ => Source::Client,
        }
    }

    /// For a client that reaches the node `entry` from the network, with the source `arriving`.
    fn outside_source(
        &self,
        entry: &str,
        server: &Party,
        like: Option<IpAddr>,
        arriving: Source,
    ) -> Result<Source, NoPath> {
        if server.pod.is_none() || server.node.as_deref() == Some(entry) {
            return Ok(arriving);
        }
        let gateway = self.gateway(entry, like.map_or(Family::V4, Family::of))?;
        Ok(Source::Forwarded { node: entry.into(), gateway })
    }

    /// The source with which a client's packet reaches another node's address.
    fn leaving(&self, client: &Party, to: IpAddr) -> Result<(Option<IpAddr>, Source), NoPath> {
        let (settings, family) = (&self.settings, Family::of(to));
        let keeps_its_address = match &client.pod {
            Some(_) => {
                let is_routed = settings.native_ranges().any(|range| range.contains(&to));
                !settings.encryption.enabled && (is_routed || !settings.masquerades(family))
            }
            None => !self.is_gateway(client),
        };
        if keeps_its_address {
            return Ok((client.address, Source::Client));
        }
        let node = client.node.clone().ok_or(NoPath::Unscheduled)?;
        let address = self.node(&node).and_then(|node| node.addresses().find(|own| family.has(*own)));
        let address = address.ok_or_else(|| NoPath::UnknownNode(node.clone(), family))?;
        Ok((Some(address), Source::Masqueraded { node, address }))
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Name::new("", name))
    }

    fn gateway(&self, node: &str, family: Family) -> Result<IpAddr, NoPath> {
        let gateway =
            self.node(node).and_then(|node| node.pod_cidrs.iter().map(gateway_ip).find(|ip| family.has(*ip)));
        gateway.ok_or_else(|| NoPath::UnknownNode(node.into(), family))
    }
}
