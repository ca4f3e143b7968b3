//! Real sockets, through the programs, the host's stack and netfilter.

use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;

use anyhow::{Context, Result, ensure};
use bootlace_datapath::layout::GATEWAY_MAC;
use bootlace_model::net::Protocol::{Sctp, Tcp, Udp};
use bootlace_model::net::{Family, Protocol};
use bootlace_model::settings::RoutingMode::{Native, Tunnel};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, dial_from, listen};
use crate::fixture::node::Node;
use crate::fixture::packet::Packet;
use crate::fixture::wait::eventually;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Direct,
    ClusterIp,
    NodePort(Ipv4Addr),
}
use Access::{ClusterIp, Direct, NodePort};

/// The client, how it dials, the server, and the source that the server sees.
pub type Path = (Ipv4Addr, Access, Ipv4Addr, Ipv4Addr);

pub const PATHS: [Path; 28] = [
    (POD, Direct, NEIGHBOUR, POD),
    (POD, Direct, FAR_POD, POD),
    (POD, Direct, HOST, POD),
    (POD, Direct, FAR_HOST, HOST),
    (POD, Direct, OUTSIDER, HOST),
    (HOST, Direct, POD, gateway_ip(1)),
    (HOST, Direct, FAR_POD, gateway_ip(1)),
    (POD, ClusterIp, POD, CLUSTER_IP),
    (POD, ClusterIp, NEIGHBOUR, POD),
    (POD, ClusterIp, FAR_POD, POD),
    (POD, ClusterIp, HOST, POD),
    (POD, ClusterIp, FAR_HOST, HOST),
    (POD, ClusterIp, OUTSIDER, HOST),
    (HOST, ClusterIp, POD, gateway_ip(1)),
    (HOST, ClusterIp, FAR_POD, gateway_ip(1)),
    (HOST, ClusterIp, HOST, HOST),
    (HOST, ClusterIp, FAR_HOST, HOST),
    (OUTSIDER, NodePort(HOST), POD, OUTSIDER),
    (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1)),
    (OUTSIDER, NodePort(HOST), HOST, OUTSIDER),
    (OUTSIDER, NodePort(HOST), FAR_HOST, HOST),
    (POD, NodePort(HOST), FAR_POD, POD),
    (POD, NodePort(FAR_HOST), FAR_POD, HOST),
    (POD, NodePort(FAR_HOST), NEIGHBOUR, gateway_ip(2)),
    (HOST, NodePort(HOST), POD, gateway_ip(1)),
    (HOST, NodePort(HOST), FAR_POD, gateway_ip(1)),
    (HOST, NodePort(FAR_HOST), FAR_POD, HOST),
    (HOST, NodePort(FAR_HOST), HOST, FAR_HOST),
];

/// A Service port and its target port, which no other conversation has.
pub fn fresh_ports() -> (u16, u16) {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    (30_000 + number, 10_000 + number)
}

impl Access {
    /// The frontend to define, and the address to dial.
    fn addresses(self, port: u16) -> Option<(SocketAddrV4, SocketAddrV4)> {
        match self {
            Direct => None,
            ClusterIp => Some((at(CLUSTER_IP, port), at(CLUSTER_IP, port))),
            NodePort(node) => Some((at(ANY, port), at(node, port))),
        }
    }
}

pub fn converse(
    cluster: &mut Cluster,
    family: Family,
    protocol: Protocol,
    path: Path,
) -> Result<Conversation> {
    let ((client, access, server, source), (port, target_port)) = (path, fresh_ports());
    let backend = at(server, target_port);
    let target = access.addresses(port).map_or(backend, |(frontend, target)| {
        cluster.serve(family, protocol, frontend, &[backend]);
        target
    });
    let listener = listen(cluster.namespace_of(server), protocol, family.socket(backend))?;
    let socket = dial(cluster.namespace_of(client), protocol, family.socket(target)).context("dialling")?;
    let conversation = Conversation::accept(socket, listener)?;
    ensure!(conversation.source().ip() == family.ip(source), "the server sees {}", conversation.source());
    let peer = conversation.client.peer_addr()?.as_socket();
    ensure!(peer == Some(family.socket(target)), "the client's peer is {peer:?}");
    conversation.exchange(100)?;
    Ok(conversation)
}

/// Enough for fragments over UDP, and for segmentation offload over TCP.
fn large_size(
    underlay: Family,
    family: Family,
    protocol: Protocol,
    (client, access, server, _): Path,
) -> usize {
    match protocol {
        // Such a packet leaves by `lo`, whole, and only UDP over IPv4 survives being cut on its way.
        Udp | Sctp if access == NodePort(client) && (protocol, family) != (Udp, Family::V4) => 1_300,
        // The peer may not learn the pod's MTU, or it would hold the tunnel to it.
        Udp if underlay == Family::V6 && (client, server) == (POD, FAR_HOST) => 1_300,
        Udp => 4_000,
        Tcp | Sctp => 50_000,
    }
}

pub fn assert_every_path_works(cluster: &mut Cluster, protocol: Protocol) {
    let mut failures = Vec::new();
    for (family, path) in Family::BOTH.into_iter().flat_map(|family| PATHS.map(|path| (family, path))) {
        let outcome = converse(cluster, family, protocol, path)
            .and_then(|talk| talk.exchange(large_size(cluster.underlay, family, protocol, path)));
        failures.extend(outcome.err().map(|error| format!("{family} {protocol} {path:?}: {error:#}")));
        // Each has cost a timeout.
        if failures.len() == 3 {
            break;
        }
    }
    let drops: Vec<_> = cluster.nodes.iter().map(|node| node.maps.drop_counts()).collect();
    assert!(failures.is_empty(), "{}\ndrops: {drops:?}", failures.join("\n"));
}

pub fn assert_rejects_are_immediate(cluster: &mut Cluster, protocol: Protocol) {
    let calls = [(POD, ClusterIp), (HOST, ClusterIp), (POD, NodePort(HOST)), (OUTSIDER, NodePort(HOST))];
    for (family, (client, access)) in
        Family::BOTH.into_iter().flat_map(|family| calls.map(|call| (family, call)))
    {
        let (frontend, target) = access.addresses(fresh_ports().0).unwrap();
        cluster.serve(family, protocol, frontend, &[]);
        let answer: io::Result<_> = dial(cluster.namespace_of(client), protocol, family.socket(target))
            .and_then(|mut socket| socket.read(&mut [0]));
        let answer = answer.map_err(|error| error.kind());
        assert_eq!(answer, Err(ErrorKind::ConnectionRefused), "{family} {protocol} {client} {access:?}");
    }
}

pub fn assert_it_carries_everything(mut cluster: Cluster) {
    for protocol in [Tcp, Udp] {
        assert_every_path_works(&mut cluster, protocol);
        assert_rejects_are_immediate(&mut cluster, protocol);
    }
}

#[test]
fn a_tunnel_over_ethernet_and_ipv4() {
    assert_it_carries_everything(Cluster::new(Tunnel, Link::Ethernet, Family::V4));
}

#[test]
fn a_tunnel_over_tun_and_ipv6() {
    assert_it_carries_everything(Cluster::new(Tunnel, Link::Tun, Family::V6));
}

#[test]
fn native_routing_over_ethernet() {
    assert_it_carries_everything(Cluster::new(Native, Link::Ethernet, Family::V4));
}

#[test]
fn native_routing_over_tun() {
    assert_it_carries_everything(Cluster::new(Native, Link::Tun, Family::V4));
}

pub fn drops(node: &Node, reason: &str) -> u64 {
    node.maps.drop_counts().iter().filter(|(name, _)| *name == reason).map(|(_, count)| count).sum()
}

#[track_caller]
pub fn await_drop(node: &Node, reason: &str, count: u64) {
    let is_counted = eventually(|| drops(node, reason) >= count);
    assert!(is_counted, "{reason} is not {count} in {:?}", node.maps.drop_counts());
}

#[test]
fn neither_a_forged_packet_nor_a_large_reply_breaks_the_tunnel() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V6);
    let family = Family::V6;

    const VXLAN_HEADER: [u8; 8] = [8, 0, 0, 0, 0, 0, 1, 0];
    let inner = Packet::first(Udp, at(NEIGHBOUR, 53), at(FAR_POD, 53)).encode(family);
    let frame = [&VXLAN_HEADER[..], &GATEWAY_MAC, &[2; 6], &[0x86, 0xdd], &inner].concat();
    for (count, (sender, target)) in (1..).zip([(OUTSIDER, FAR_HOST), (POD, gateway_ip(2))]) {
        let tunnel = family.socket(at(target, cluster.nodes[1].settings.tunnel_port));
        let socket =
            cluster.namespace_of(sender).enter(|| UdpSocket::bind((family.unspecified(), 0))).unwrap();
        socket.send_to(&frame, tunnel).unwrap();
        await_drop(&cluster.nodes[1], "foreign_tunnel", count);
    }

    let talk = converse(&mut cluster, family, Udp, (POD, Direct, FAR_HOST, HOST)).unwrap();
    talk.server.send(&[0; 1_440]).unwrap();
    await_drop(&cluster.nodes[1], "tunnel_mtu", 1);
    let talk = converse(&mut cluster, family, Udp, (POD, Direct, FAR_POD, POD)).unwrap();
    talk.exchange(4_000).unwrap();
}

#[test]
fn one_client_port_reaches_a_socket_of_the_host_directly_and_by_a_node_port() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    for (family, direct_first) in
        Family::BOTH.into_iter().flat_map(|family| [(family, true), (family, false)])
    {
        let (port, target) = fresh_ports();
        cluster.serve(family, Tcp, at(ANY, port), &[at(HOST, target)]);
        let listener = listen(cluster.namespace_of(HOST), Tcp, family.socket(at(HOST, target))).unwrap();
        let talks = if direct_first { [target, port] } else { [port, target] }.map(|dialled| {
            let source = family.socket(at(OUTSIDER, port));
            let client =
                dial_from(cluster.namespace_of(OUTSIDER), source, family.socket(at(HOST, dialled))).unwrap();
            Conversation::accept(client, listener.try_clone().unwrap()).unwrap()
        });
        talks.iter().for_each(|talk| talk.exchange(100).unwrap());
    }
}

/// The new programs get a larger conntrack table and no Services, so only inherited connections can continue.
#[test]
fn connections_outlive_their_programs_and_their_conntrack_table() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    let paths = [
        (POD, Direct, FAR_POD, POD),
        (POD, ClusterIp, FAR_POD, POD),
        (HOST, ClusterIp, FAR_POD, gateway_ip(1)),
        (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1)),
    ];
    let calls = Family::BOTH.into_iter().flat_map(|family| paths.map(|path| (family, path)));
    let talks: Vec<_> =
        calls.map(|(family, path)| converse(&mut cluster, family, Tcp, path).unwrap()).collect();
    let talk = || talks.iter().for_each(|talk| talk.exchange(2_000).unwrap());

    cluster.hooks.clear();
    talk();

    let node = &mut cluster.nodes[0];
    node.settings.bpf.flows *= 2;
    node.settings.bpf.frontends *= 2;
    let mut own = Some(node.reload());
    let switch = |handover_programs: Option<_>| {
        node.attach(handover_programs.or_else(|| own.take()).unwrap());
        Ok(())
    };
    thread::scope(|scope| {
        let upgrade = scope.spawn(|| node.maps.inherit(&node.settings, switch).unwrap());
        while !upgrade.is_finished() {
            talk();
        }
    });
    talk();
    // Only the new programs can see this Service.
    converse(&mut cluster, Family::V4, Tcp, paths[1]).unwrap();
}
