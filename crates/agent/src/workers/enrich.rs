//! Enriches an event with the pods, nodes and Service that it is about.
//!
//! This is done for every connection, so it only hands out shared names.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bootlace_datapath::layout::{self, event};
use bootlace_datapath::uptime;
use bootlace_flows::api::flow::TrafficDirection;
use bootlace_flows::api::now;
use bootlace_flows::drops::{self, Denial, Reason, SourceNat};
use bootlace_flows::party::Party;
use bootlace_flows::record::{End, Frontend, Kind, Record, Transport, Verdicts};
use bootlace_model::endpoints::Endpoint;
use bootlace_model::net::{Family, Protocol, gateway_ip};
use bootlace_model::network::RangeKind;
use bootlace_model::node::NodeState;
use bootlace_model::policy::{Direction, PolicyName, ProtocolPort, Role};
use bootlace_model::services::FrontendKey;
use ipnet::IpNet;

/// One copy of each list of policies, however many drops in the history name it.
#[derive(Default)]
pub struct PolicyLists(HashSet<Arc<[PolicyName]>>);

impl PolicyLists {
    fn share(&mut self, names: Arc<[PolicyName]>) -> Arc<[PolicyName]> {
        self.0.get(&names).cloned().unwrap_or_else(|| {
            self.0.retain(|list| Arc::strong_count(list) > 1);
            self.0.insert(names.clone());
            names
        })
    }
}

/// Lasts for one batch, so what it remembers is never stale.
pub struct Enricher<'a> {
    node: &'a NodeState,
    lists: &'a mut PolicyLists,
    /// The time at which the events' clock began.
    booted_at: u64,
    services: HashMap<FrontendKey, Option<Arc<Frontend>>>,
    policies: HashMap<(IpAddr, Direction), Arc<[PolicyName]>>,
    /// By client and server.
    verdicts: HashMap<([IpAddr; 2], Role, ProtocolPort), Verdicts>,
    /// Of the addresses that no Pod lists.
    others: HashMap<IpAddr, Party>,
}

impl<'a> Enricher<'a> {
    pub fn new(node: &'a NodeState, lists: &'a mut PolicyLists) -> Self {
        let booted_at = now().saturating_sub(uptime().as_nanos() as u64);
        let (services, policies, verdicts, others) = Default::default();
        Self { node, lists, booted_at, services, policies, verdicts, others }
    }

    /// `None` for a kind of event that only another release knows.
    pub fn record(&mut self, event: &event) -> Option<Record> {
        let has = |flag: u32| u32::from(event.flags) & flag != 0;
        let tuple = &event.tuple;
        let mut source = self.end(tuple.source.into(), u16::from_be(tuple.source_port));
        let mut destination = self.end(tuple.destination.into(), u16::from_be(tuple.destination_port));
        if has(layout::EVENT_IS_FROM_HOST) && source.party.pod().is_none() {
            source.party = Party::Host;
        }
        if u32::from(event.reason) == layout::DROP_SPOOFED_SOURCE {
            source.party = local_pod(self.node, self.node.endpoints.all.get(&event.ifindex));
        }
        let ends =
            if has(layout::EVENT_IS_REPLY) { [&destination, &source] } else { [&source, &destination] };
        let verdicts = match event.kind.into() {
            layout::EVENT_START | layout::EVENT_DROP | layout::EVENT_AUDIT => self.verdicts(event, ends),
            _ => Verdicts::default(),
        };
        let kind = match event.kind.into() {
            layout::EVENT_START => Kind::Start,
            layout::EVENT_END => Kind::End,
            layout::EVENT_SIGNAL => Kind::Signal,
            layout::EVENT_PAYLOAD => Kind::Data,
            layout::EVENT_DROP => Kind::Dropped(self.denial(event, ends, &verdicts)),
            layout::EVENT_AUDIT => Kind::Audited(self.denial(event, ends, &verdicts)),
            _ => return None,
        };
        let (dialled, protocol) = (SocketAddr::from(event.frontend), Protocol::from_number(tuple.protocol));
        let service = match kind {
            _ if dialled.port() != 0 => self.service(dialled, protocol, true),
            // It may have been dropped on its way to a Service, before it had a backend.
            Kind::Dropped(_) => {
                let is_node = matches!(destination.party, Party::Host);
                self.service((destination.address, destination.port).into(), protocol, is_node)
            }
            _ => None,
        };
        let is_frontend = dialled.port() == 0 || dialled.ip() == destination.address;
        if service.is_some() && is_frontend && matches!(destination.party, Party::World(_)) {
            destination.party = Party::Unknown;
        }
        let client = if has(layout::EVENT_IS_REPLY) { &destination } else { &source };
        let is_forwarded_by_peer = matches!(client.party, Party::Node(_))
            && !has(layout::EVENT_IS_FROM_PEER_HOST)
            && is_for_pods(self.node, client.address);
        Some(Record {
            time: self.booted_at + event.time,
            kind,
            source,
            destination,
            transport: transport(event),
            is_reply: has(layout::EVENT_IS_REPLY),
            is_forwarded_by_peer,
            service,
            verdicts,
            application: None,
        })
    }

    /// Whether it is a health probe between this node and a peer. Those are dropped whenever one node learns of
    /// the other first, and `status` reports the losses that last.
    pub fn is_probe(&self, record: &Record) -> bool {
        let ends = [&record.source, &record.destination];
        let probe_ports = layout::PROBE_PORT..=layout::SYNC_PROBE_PORT;
        ends.iter().any(|end| probe_ports.contains(&end.port.into()))
            && ends.iter().any(|end| self.node.local().gateway_ip(end.address) == Some(end.address))
            && ends.iter().all(|end| end.party.pod().is_none())
    }

    fn end(&mut self, address: IpAddr, port: u16) -> End {
        let node = self.node;
        let party = match node.cluster.ipcache.pod_at(address) {
            Some(cached) if *cached.pod.node == node.cluster.me.name => Party::LocalPod(cached.clone()),
            Some(cached) => Party::RemotePod(cached.clone()),
            None => self.others.entry(address).or_insert_with(|| other_party(node, address)).clone(),
        };
        End { address, port, party }
    }

    fn service(
        &mut self,
        dialled: SocketAddr,
        protocol: Option<Protocol>,
        may_be_node: bool,
    ) -> Option<Arc<Frontend>> {
        let exact =
            FrontendKey { address: dialled.ip(), port: protocol.map(|protocol| (dialled.port(), protocol)) };
        let find = || {
            let node_port = FrontendKey { address: Family::of(dialled.ip()).unspecified(), ..exact };
            let keys = [exact, FrontendKey { port: None, ..exact }]
                .into_iter()
                .chain(may_be_node.then_some(node_port));
            keys.filter_map(|key| self.node.cluster.services.service_at(&key))
                .map(|(name, _)| Frontend { name: name.clone(), address: dialled }.into())
                .next()
        };
        self.services.entry(exact).or_insert_with(find).clone()
    }

    /// What the policies say now, which is a moment after the packet.
    fn verdicts(&mut self, event: &event, [client, server]: [&End; 2]) -> Verdicts {
        let port = match transport(event) {
            Transport::IcmpV4 { kind, .. } | Transport::IcmpV6 { kind, .. } => kind.into(),
            _ => server.port,
        };
        let role = match client.party {
            _ if u32::from(event.flags) & layout::EVENT_IS_FROM_PEER_HOST != 0 => Role::HostSocket,
            Party::Host | Party::Node(_) => Role::Forwarded,
            _ => Role::Any,
        };
        let (tables, port) = (self.node.policy_tables(), ProtocolPort::new(event.tuple.protocol, port));
        let (client, server) = (client.address, server.address);
        let find = || Verdicts {
            egress: tables.verdict((client, Direction::Egress), (server, Role::Any), port),
            ingress: tables.verdict((server, Direction::Ingress), (client, role), port),
        };
        self.verdicts.entry(([client, server], role, port)).or_insert_with(find).clone()
    }

    fn denial(&mut self, event: &event, [client, server]: [&End; 2], verdicts: &Verdicts) -> Denial {
        let reason = reason(event.reason).unwrap_or(&drops::UNKNOWN);
        let (end, direction, verdict) = match reason.policy {
            Some(TrafficDirection::Egress) => (client, Direction::Egress, &verdicts.egress),
            Some(_) => (server, Direction::Ingress, &verdicts.ingress),
            None => return Denial { reason, rule: None, policies: None, source_nat: SourceNat::None },
        };
        let rule =
            verdict.as_ref().filter(|verdict| !verdict.allowed).and_then(|verdict| verdict.rule.clone());
        let isolates = |name: &&PolicyName| {
            let mut specs = self.node.cluster.policies.get(name).into_iter().flat_map(|policy| &policy.specs);
            specs.any(|spec| spec.isolates.contains(&direction))
        };
        let isolating = self.node.compiled_policy().selecting(end.address, direction).filter(isolates);
        let names = || self.lists.share(isolating.cloned().collect());
        let policies = Some(self.policies.entry((end.address, direction)).or_insert_with(names).clone());
        let source_nat = match direction {
            Direction::Ingress => {
                source_nat(event.flags, &client.party, is_for_pods(self.node, client.address))
            }
            Direction::Egress => SourceNat::None,
        };
        Denial { reason, rule, policies, source_nat }
    }
}

fn other_party(node: &NodeState, address: IpAddr) -> Party {
    let (nodes, net) = (&node.cluster.nodes, IpNet::from(address));
    let gateway = || {
        nodes.pod_cidrs_overlapping(&net).find(|(cidr, _)| gateway_ip(cidr) == address).map(|(_, name)| name)
    };
    match nodes.addresses_inside(net).map(|(_, name)| name).next().or_else(gateway) {
        _ if node.network.ranges.get(&net).is_some_and(|range| range.kind == RangeKind::Host) => Party::Host,
        Some(name) if *name == node.cluster.me => Party::Host,
        Some(name) => Party::Node((&*name.name).into()),
        // A pod sends its first packets before its Pod lists its address.
        None if is_for_pods(node, address) => local_pod(node, node.endpoints.at(address)),
        None if address.is_unspecified() => Party::Unknown,
        None => Party::World(None),
    }
}

fn is_for_pods(node: &NodeState, address: IpAddr) -> bool {
    node.cluster.nodes.pod_cidrs_overlapping(&address.into()).next().is_some()
}

fn local_pod(node: &NodeState, endpoint: Option<&Endpoint>) -> Party {
    endpoint.and_then(|it| node.cluster.ipcache.pod(&it.pod)).cloned().map_or(Party::Unknown, Party::LocalPod)
}

/// Whether a node's address, as the source of a packet for a pod, stands in for another client's.
fn source_nat(flags: u8, source: &Party, is_gateway_ip: bool) -> SourceNat {
    let not_forwarded = layout::EVENT_IS_FROM_HOST | layout::EVENT_IS_FROM_PEER_HOST | layout::EVENT_IS_REPLY;
    match source {
        _ if u32::from(flags) & not_forwarded != 0 => SourceNat::None,
        Party::Node(_) if !is_gateway_ip => SourceNat::Possible,
        Party::Node(_) | Party::Host => SourceNat::Forwarded,
        _ => SourceNat::None,
    }
}

fn reason(number: u8) -> Option<&'static Reason> {
    Reason::named(layout::DROP_NAMES.iter().find(|(known, _)| *known == u32::from(number))?.1)
}

fn transport(event: &event) -> Transport {
    let (kind, code) = (event.icmp_type, event.icmp_code);
    match event.tuple.protocol.into() {
        libc::IPPROTO_TCP => Transport::Tcp { flags: event.tcp_flags },
        libc::IPPROTO_UDP => Transport::Udp,
        libc::IPPROTO_SCTP => Transport::Sctp,
        libc::IPPROTO_ICMP => Transport::IcmpV4 { kind, code },
        libc::IPPROTO_ICMPV6 => Transport::IcmpV6 { kind, code },
        _ => Transport::Other(event.tuple.protocol),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_policies_is_kept_once_and_only_while_a_drop_names_it() {
        let (mut lists, list) = (PolicyLists::default(), |name| {
            Arc::from([PolicyName {
                name: bootlace_model::objects::Name::new("shop", name),
                kind: bootlace_model::policy::Kind::Cilium,
            }])
        });
        let first = lists.share(list("lockdown"));
        assert!(Arc::ptr_eq(&first, &lists.share(list("lockdown"))));
        drop(first);
        lists.share(list("another"));
        assert_eq!(lists.0.len(), 1);
    }

    #[test]
    fn only_what_a_node_forwards_is_said_to_have_lost_its_address() {
        let (peer, own_socket) = (Party::Node("n2".into()), layout::EVENT_IS_FROM_PEER_HOST as u8);
        assert_eq!(source_nat(0, &peer, true), SourceNat::Forwarded);
        assert_eq!(source_nat(0, &Party::Host, true), SourceNat::Forwarded);
        assert_eq!(source_nat(0, &peer, false), SourceNat::Possible);
        assert_eq!(source_nat(own_socket, &peer, true), SourceNat::None);
        assert_eq!(source_nat(0, &Party::World(None), false), SourceNat::None);
    }

    #[test]
    fn every_reason_of_the_datapath_has_words() {
        for (number, name) in layout::DROP_NAMES {
            assert_eq!(reason(number as u8).map(|reason| reason.name), Some(name));
        }
    }
}
