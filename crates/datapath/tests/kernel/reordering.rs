//! A datagram's fragments reach a socket in whatever order they are sent.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};

use bootlace_model::net::Family;
use bootlace_model::net::Protocol::Udp;
use bootlace_model::settings::RoutingMode::{Native, Tunnel};
use socket2::{Domain, Socket, Type};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::listen;
use crate::fixture::packet::Packet;
use crate::traffic::fresh_ports;

const ORDERS: [[usize; 3]; 3] = [[2, 1, 0], [1, 0, 2], [1, 2, 0]];

fn send(cluster: &Cluster, family: Family, from: SocketAddrV4, to: SocketAddrV4, order: [usize; 3]) {
    let (pieces, to) = (Packet::first(Udp, from, to).fragments(), SocketAddr::new(family.ip(*to.ip()), 0));
    let raw = || Socket::new(Domain::for_address(to), Type::RAW, Some(libc::IPPROTO_RAW.into()));
    let raw = cluster.namespace_of(*from.ip()).enter(raw).unwrap();
    for piece in order {
        raw.send_to(&pieces[piece].encode(family), &to.into()).unwrap();
    }
}

fn bind(cluster: &Cluster, family: Family, address: SocketAddrV4) -> UdpSocket {
    listen(cluster.namespace_of(*address.ip()), Udp, family.socket(address)).unwrap().into()
}

#[test]
fn fragments_ahead_of_their_first_are_translated_too() {
    let paths: [(Ipv4Addr, Ipv4Addr, Ipv4Addr); 5] = [
        (POD, CLUSTER_IP, NEIGHBOUR),
        (POD, CLUSTER_IP, FAR_POD),
        (POD, CLUSTER_IP, OUTSIDER),
        (OUTSIDER, HOST, POD),
        (OUTSIDER, HOST, FAR_POD),
    ];
    for (mode, link) in [(Tunnel, Link::Ethernet), (Native, Link::Tun)] {
        let mut cluster = Cluster::new(mode, link, Family::V4);
        for (family, (client, dialled, server)) in
            Family::BOTH.into_iter().flat_map(|it| paths.map(|path| (it, path)))
        {
            let (port, target_port) = fresh_ports();
            let (client, dialled, server) =
                (at(client, 20_000 + target_port), at(dialled, port), at(server, target_port));
            cluster.serve(
                family,
                Udp,
                if *dialled.ip() == HOST { at(ANY, port) } else { dialled },
                &[server],
            );
            let [client_socket, server_socket] = [client, server].map(|it| bind(&cluster, family, it));
            for order in ORDERS {
                let what = format!("{mode:?} {family} {client} to {server} in the order {order:?}");
                send(&cluster, family, client, dialled, order);
                let (_, source) = server_socket.recv_from(&mut [0; 4096]).expect(&what);
                if source == family.socket(client) {
                    send(&cluster, family, server, client, order);
                    let (_, source) = client_socket.recv_from(&mut [0; 4096]).expect(&what);
                    assert_eq!(source, family.socket(dialled), "{what}");
                }
            }
        }
    }
}

#[test]
fn a_fragment_that_overtakes_in_the_tunnel_is_translated_too() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    let (port, target_port) = fresh_ports();
    let (client, service, server) = (at(POD, 5000), at(CLUSTER_IP, port), at(FAR_POD, target_port));
    cluster.serve(Family::V4, Udp, service, &[server]);
    let [client_socket, server_socket] = [client, server].map(|it| bind(&cluster, Family::V4, it));
    client_socket.send_to(b"?", service).unwrap();
    server_socket.recv(&mut [0]).unwrap();

    // The far node's programs would put them in order, so its host wraps them itself.
    let peer = bind(&cluster, Family::V4, at(FAR_HOST, 0));
    let headers = [&[8, 0, 0, 0, 0, 0, 1, 0][..], &[0xee; 6], &[2; 6], &[8, 0]].concat();
    for piece in Packet::first(Udp, server, client).fragments().iter().rev() {
        peer.send_to(&[headers.clone(), piece.encode(Family::V4)].concat(), at(HOST, 8472)).unwrap();
    }
    assert_eq!(client_socket.recv_from(&mut [0; 4096]).unwrap().1, service.into());
}
