//! Direct server return and Maglev, with real sockets.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::net::{Family, Protocol};
use bootlace_model::network::Path;
use bootlace_model::services::{Balancing, Frontend};
use bootlace_model::settings::RoutingMode::{Auto, Native, Tunnel};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, listen};
use crate::fixture::node::{backed_by, frontend_key};
use crate::fixture::packet::Packet;
use crate::traffic::{await_drop, drops, fresh_ports};

const BACKENDS: [Ipv4Addr; 4] = [POD, NEIGHBOUR, FAR_POD, pod(2, 11)];

fn serve(
    cluster: &mut Cluster,
    family: Family,
    protocol: Protocol,
    frontend: SocketAddrV4,
    to: &[SocketAddrV4],
) {
    let how = Frontend { balancing: Balancing::Dsr, ..backed_by(family, to) };
    cluster.nodes.iter_mut().for_each(|node| node.serve(frontend_key(family, protocol, frontend), &how));
}

/// From the outsider, by way of the first node, to a pod of the second.
fn converse(cluster: &mut Cluster, family: Family, protocol: Protocol, address: Ipv4Addr) -> Conversation {
    let (port, target_port) = fresh_ports();
    let backend = at(FAR_POD, target_port);
    serve(cluster, family, protocol, at(if address == HOST { ANY } else { address }, port), &[backend]);
    let listener = listen(cluster.namespace_of(FAR_POD), protocol, family.socket(backend)).unwrap();
    let client = dial(cluster.namespace_of(OUTSIDER), protocol, family.socket(at(address, port))).unwrap();
    let talk = Conversation::accept(client, listener).unwrap();
    assert_eq!(Some(talk.source()), talk.client.local_addr().unwrap().as_socket(), "{family} {protocol}");
    talk
}

pub fn assert_dsr_works(cluster: &mut Cluster) {
    cluster.route_balanced_ip_to(HOST);
    for (family, address) in Family::BOTH.into_iter().flat_map(|it| [(it, BALANCED_IP), (it, HOST)]) {
        eprintln!("{family} to {address}, over {}", cluster.underlay);
        converse(cluster, family, Tcp, address).exchange(200_000).unwrap();

        let talk = converse(cluster, family, Udp, address);
        let full_size = if family == Family::V4 { 1472 } else { 1452 };
        // Only VXLAN over IPv6 takes path MTU discovery, and so a second try.
        if cluster.underlay == Family::V4 || !cluster.nodes[0].settings.uses_vxlan() {
            talk.client.send(&vec![7; full_size]).unwrap();
            assert_eq!((&talk.server).read(&mut [0; 2000]).unwrap(), full_size, "{family} to {address}");
        }
        [full_size, 4000].into_iter().try_for_each(|size| talk.exchange(size)).unwrap();
    }
}

#[test]
fn the_backend_sees_the_client_in_every_mode_and_full_size_packets_pass() {
    for (mode, link, underlay) in [
        (Native, Link::Ethernet, Family::V4),
        (Tunnel, Link::Ethernet, Family::V6),
        (Auto, Link::Tun, Family::V4),
    ] {
        let mut cluster = Cluster::new(mode, link, underlay);
        cluster
            .nodes
            .iter_mut()
            .filter(|_| mode == Auto)
            .for_each(|node| node.prove(Some(Path::NativeOrTunnel)));
        assert_dsr_works(&mut cluster);
    }
}

#[test]
fn connections_survive_a_move_to_another_node_and_the_loss_of_the_entry_nodes_state() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    for family in Family::BOTH {
        let (port, target_port) = fresh_ports();
        let (service, backends) = (at(BALANCED_IP, port), BACKENDS.map(|pod| at(pod, target_port)));
        serve(&mut cluster, family, Tcp, service, &backends);
        cluster.route_balanced_ip_to(HOST);
        let listeners =
            backends.map(|it| listen(cluster.namespace_of(*it.ip()), Tcp, family.socket(it)).unwrap());
        listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());

        let (mut talks, mut used) = (Vec::new(), BTreeSet::new());
        while used.len() < backends.len() {
            assert!(talks.len() < 200, "only {used:?} are picked");
            let client = dial(cluster.namespace_of(OUTSIDER), Tcp, family.socket(service)).unwrap();
            let accept = |number: usize| Some((number, listeners[number].accept().ok()?.0));
            let (number, server) = (0..backends.len()).cycle().take(1_000_000).find_map(accept).unwrap();
            talks.push(Conversation { client, server });
            used.insert(number);
        }
        for entry in [FAR_HOST, HOST, FAR_HOST] {
            cluster.route_balanced_ip_to(entry);
            talks.iter().try_for_each(|talk| talk.exchange(5000)).unwrap();
            cluster.nodes.iter().for_each(|node| node.maps.conntrack_overflow.retain(|_, _| false).unwrap());
        }
    }
}

#[test]
fn without_its_notice_a_packet_is_dropped_and_a_client_cannot_forge_one() {
    let mut cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    cluster.route_balanced_ip_to(HOST);
    let talk = converse(&mut cluster, Family::V4, Udp, BALANCED_IP);
    talk.client.set_ttl_v4(255).unwrap();
    talk.exchange(100).unwrap();

    let server = UdpSocket::from(listen(cluster.namespace_of(FAR_POD), Udp, at(FAR_POD, 7).into()).unwrap());
    let before = drops(&cluster.nodes[1], "no_connection");
    let unannounced = Packet::first(Udp, at(pod(1, 0), 4000), at(FAR_POD, 7)).encode(Family::V4);
    let raw =
        || socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::RAW, Some(libc::IPPROTO_RAW.into()));
    let to = std::net::SocketAddr::from(at(FAR_HOST, 0));
    cluster.namespace_of(OUTSIDER).enter(raw).unwrap().send_to(&unannounced, &to.into()).unwrap();
    await_drop(&cluster.nodes[1], "no_connection", before + 1);
    server.set_nonblocking(true).unwrap();
    assert!(server.recv(&mut [0]).is_err());
}
