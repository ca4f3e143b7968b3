//! What the programs answer by themselves for a load balancer: strays, ARP and NDP, BFD and health checks.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use bootlace_datapath::neighbours::NeighbourSocket;
use bootlace_datapath::net::Network;
use bootlace_model::announce::{Announcement, Fitness, Frame, Heard, Message, NodeId, Tag};
use bootlace_model::host::{Device, Host};
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::services::{Clients, Frontend, FrontendKey};
use bootlace_model::settings::RoutingMode::Native;
use socket2::{Domain, Protocol, Socket, Type};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, listen};
use crate::fixture::namespace::Namespace;
use crate::fixture::wait::TIMEOUT;

const ON_LINK: std::net::Ipv4Addr = node(100);

fn uplink(namespace: &Namespace) -> Device {
    let host = namespace.enter(|| Host::from(Network::open().unwrap().read_host().unwrap()));
    host.device("uplink").unwrap().clone()
}

/// With the checksums verified, which veths would skip.
fn cluster() -> Cluster {
    let cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    cluster.namespace_of(HOST).set_offloads("uplink", "tx off");
    cluster
}

fn ping(from: &Namespace, target: IpAddr) {
    let (domain, protocol, request) = if target.is_ipv4() {
        (Domain::IPV4, Protocol::ICMPV4, 8)
    } else {
        (Domain::IPV6, Protocol::ICMPV6, 128)
    };
    let mut socket = from.enter(|| {
        std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
        Socket::new(domain, Type::DGRAM, Some(protocol)).unwrap()
    });
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.connect(&std::net::SocketAddr::new(target, 0).into()).unwrap();
    socket.write_all(&[request, 0, 0, 0, 0, 0, 0, 1, 42]).unwrap();
    assert_eq!(socket.read(&mut [0; 64]).unwrap_or_else(|error| panic!("no echo from {target}: {error}")), 9);
}

#[test]
fn an_announced_address_serves_its_own_node_and_ends_stray_packets() {
    let mut cluster = cluster();
    let (device, client) = (uplink(cluster.namespace_of(HOST)), uplink(cluster.namespace_of(OUTSIDER)));
    let tag = |fitness| Tag { fitness, node: NodeId::of("n1") };
    for family in Family::BOTH {
        let (address, node) = (family.ip(ON_LINK), &mut cluster.nodes[0]);
        let announcement = Announcement { mac: device.mac, tag: tag(Fitness::Reluctant) };
        node.maps.set_announcement((device.index, address), Some(announcement)).unwrap();
        node.serve(
            FrontendKey { address, port: None },
            &Frontend { clients: Clients::Outside, ..Frontend::default() },
        );
        cluster.serve(family, Udp, at(ON_LINK, 53), &[at(FAR_POD, 53)]);
        for from in [HOST, OUTSIDER, POD] {
            let listener =
                listen(cluster.namespace_of(FAR_POD), Udp, family.socket(at(FAR_POD, 53))).unwrap();
            let socket = dial(cluster.namespace_of(from), Udp, family.socket(at(ON_LINK, 53))).unwrap();
            Conversation::accept(socket, listener).unwrap().exchange(100).unwrap();
            ping(cluster.namespace_of(from), address);
        }
        let refusal = dial(cluster.namespace_of(OUTSIDER), Tcp, family.socket(at(ON_LINK, 81))).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

        // The holder's agent hears every probe, and only a prober that is no fitter gets an answer.
        let [prober, agent] = [OUTSIDER, HOST]
            .map(|it| cluster.namespace_of(it).enter(|| NeighbourSocket::open(family).unwrap()));
        let source = family.ip(OUTSIDER);
        for fitness in [Fitness::Fit, Fitness::Reluctant] {
            let (index, mac, message) = (client.index, client.mac, Message::Probe(None));
            prober.send(&Frame { index, mac, source, address, message, tag: tag(fitness) }).unwrap();
            assert_eq!(next_tagged(&agent), Heard { address: source, mac, tag: Some(tag(fitness)) });
        }
        assert_eq!(next_tagged(&prober), Heard { address, mac: device.mac, tag: Some(announcement.tag) });
        assert!(std::iter::from_fn(|| prober.receive()).flatten().all(|(_, heard)| heard.tag.is_none()));
    }
}

fn next_tagged(socket: &NeighbourSocket) -> Heard {
    let began = Instant::now();
    let heard = std::iter::from_fn(|| (began.elapsed() < TIMEOUT).then(|| socket.receive().flatten()));
    heard.flatten().map(|(_, heard)| heard).find(|heard| heard.tag.is_some()).expect("nothing was heard")
}

#[test]
fn a_health_check_is_answered_only_while_nothing_listens() {
    let cluster = cluster();
    let response = std::array::from_fn(|position| position as u8);
    cluster.nodes[0].maps.set_health_responses([(31_000, response)].into_iter()).unwrap();
    for family in Family::BOTH {
        let target = family.socket(at(HOST, 31_000));
        let mut early = dial(cluster.namespace_of(OUTSIDER), Tcp, target).unwrap();
        let listener = listen(cluster.namespace_of(HOST), Tcp, target).unwrap();
        let late = dial(cluster.namespace_of(OUTSIDER), Tcp, target).unwrap();
        Conversation::accept(late, listener).unwrap().exchange(1000).unwrap();

        let mut received = Vec::new();
        early
            .write_all(b"GET /healthz HTTP/1.1\r\n\r\n")
            .and_then(|()| early.read_to_end(&mut received))
            .unwrap();
        assert_eq!(received, response);
    }
}

#[test]
fn bfd_mirrors_the_routers_state() {
    const DOWN: u8 = 0x40;
    const INIT: u8 = 0x80;
    const UP: u8 = 0xc0;
    const POLL: u8 = 0x20;
    const FINAL: u8 = 0x10;
    const INDEPENDENT: u8 = 0x08;
    let cluster = cluster();
    for family in Family::BOTH {
        let (maps, address) = (&cluster.nodes[0].maps, family.ip(OUTSIDER));
        let peer =
            serde_json::from_value(serde_json::json!({"address": address, "asn": 2, "bfd": true})).unwrap();
        maps.set_bfd_peers(&[peer], 1).unwrap();
        let router = listen(cluster.namespace_of(OUTSIDER), Udp, (address, 3784).into()).unwrap();
        if family == Family::V4 { router.set_ttl_v4(255) } else { router.set_unicast_hops_v6(255) }.unwrap();
        let (router, mut theirs) = (UdpSocket::from(router), [0; 4]);
        for (said, answer, is_up) in [(DOWN, INIT, false), (UP | POLL, UP | FINAL, true), (0, DOWN, false)] {
            let intervals = [300_000u32, 10_000, 0].map(u32::to_be_bytes).concat();
            let packet = [&[0x20, said, 5, 24, 0, 0, 0, 7][..], &theirs, &intervals].concat();
            router.send_to(&packet, family.socket(at(HOST, 3784))).unwrap();
            let mut reply = [0; 24];
            router.recv(&mut reply).unwrap();
            assert_eq!(reply[..4], [0x20, answer | INDEPENDENT, 3, 24]);
            assert_eq!(reply[8..], [7u32, 300_000, 200_000, 0].map(u32::to_be_bytes).concat());
            assert_eq!(maps.bfd_is_up(address), Some(is_up));
            theirs.copy_from_slice(&reply[4..8]);
        }
    }
}
