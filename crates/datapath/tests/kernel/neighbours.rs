//! Other software on the node: its marks, bridges and sockets.

use std::net::{Ipv4Addr, UdpSocket};

use bootlace_datapath::net::{Network, sysctl};
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::net::{Family, Protocol};
use bootlace_model::services::Frontend;
use bootlace_model::settings::RoutingMode::Tunnel;
use socket2::Socket;

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, dial_with, listen};
use crate::fixture::namespace::Namespace;
use crate::fixture::node::{backed_by, frontend_key};
use crate::fixture::wait::TIMEOUT;
use crate::traffic::Access::{Direct, NodePort};
use crate::traffic::{converse, fresh_ports};

fn cluster() -> Cluster {
    Cluster::new(Tunnel, Link::Ethernet, Family::V4)
}

fn both() -> impl Iterator<Item = (Family, Protocol)> {
    Family::BOTH.into_iter().flat_map(|family| [(family, Tcp), (family, Udp)])
}

#[test]
fn a_sockets_own_mark_asks_nothing_of_bootlace() {
    let mut cluster = cluster();
    for ((family, protocol), mark) in both().flat_map(|it| [0xff, 0x1bd00, 0x10c0].map(|mark| (it, mark))) {
        for (server, source) in [(HOST, HOST), (OUTSIDER, HOST), (FAR_POD, gateway_ip(1))] {
            let (port, target_port) = fresh_ports();
            let backend = at(server, target_port);
            cluster.serve(family, protocol, at(CLUSTER_IP, port), &[backend]);
            let target = if server == FAR_POD { at(CLUSTER_IP, port) } else { backend };
            let listener = listen(cluster.namespace_of(server), protocol, family.socket(backend)).unwrap();
            let socket = dial_with(cluster.namespace_of(HOST), protocol, family.socket(target), |it| {
                it.set_mark(mark)
            })
            .unwrap();
            let talk = Conversation::accept(socket, listener).unwrap();
            assert_eq!(talk.source().ip(), family.ip(source), "{mark:#x} to {target}");
            talk.exchange(100).unwrap();
        }
    }
}

#[test]
fn masquerade_keeps_a_source_port_unless_the_node_receives_on_it() {
    let mut cluster = cluster();
    for (family, protocol) in both() {
        let _daemon = listen(cluster.namespace_of(HOST), protocol, family.socket(at(ANY, 900))).unwrap();
        cluster.serve(family, protocol, at(ANY, 29_000), &[at(NEIGHBOUR, 80)]);
        for (port, is_kept) in [(700, true), (5060, true), (40_000, true), (900, false), (29_000, false)] {
            let server = family.socket(at(OUTSIDER, fresh_ports().1));
            let listener = listen(cluster.namespace_of(OUTSIDER), protocol, server).unwrap();
            let bind = |socket: &Socket| socket.bind(&family.socket(at(POD, port)).into());
            let talk = Conversation::accept(
                dial_with(cluster.namespace_of(POD), protocol, server, bind).unwrap(),
                listener,
            )
            .unwrap();
            assert_eq!(
                talk.source().port() == port,
                is_kept,
                "{family} {protocol} from {port}: {}",
                talk.source()
            );
            talk.exchange(100).unwrap();
        }
    }
}

#[test]
fn a_socket_on_the_host_serves_a_cluster_ip_for_as_long_as_it_is_bound_to_it() {
    let mut cluster = cluster();
    for (family, protocol) in both() {
        let (port, target_port) = fresh_ports();
        let (service, backend) = (at(CLUSTER_IP, port), at(FAR_POD, target_port));
        let frontend = Frontend { is_held_by_host: true, ..backed_by(family, &[backend]) };
        cluster.namespace_of(HOST).add_address(family.ip(CLUSTER_IP), "lo");
        cluster.nodes[0].configure();
        cluster.nodes[0].serve(frontend_key(family, protocol, service), &frontend);

        let wildcard = listen(cluster.namespace_of(HOST), protocol, family.socket(at(ANY, port))).unwrap();
        let answers = |server, address| {
            let listener = listen(cluster.namespace_of(server), protocol, family.socket(address)).unwrap();
            let socket = dial(cluster.namespace_of(POD), protocol, family.socket(service)).unwrap();
            Conversation::accept(socket, listener).unwrap().exchange(100).unwrap();
        };
        answers(FAR_POD, backend);
        drop(wildcard);
        answers(HOST, service);
    }
}

#[test]
fn a_guest_behind_a_pod_finds_its_gateway() {
    let mut cluster = cluster();
    cluster
        .namespace_of(POD)
        .batch("ip", "neighbour delete 169.254.1.1 dev eth0\nneighbour delete fe80::1 dev eth0");
    for family in Family::BOTH {
        converse(&mut cluster, family, Tcp, (POD, Direct, FAR_POD, POD)).unwrap();
    }
}

#[test]
fn a_container_on_a_filtered_bridge_reaches_services() {
    let (mut cluster, container) = (cluster(), Namespace::new());
    let [address, gateway] = [2, 1].map(|last| Ipv4Addr::new(172, 17, 0, last));
    let host = cluster.namespace_of(HOST);
    let port =
        format!("link add port up master docker0 type veth peer name uplink netns {}", container.path());
    host.batch(
        "ip",
        &format!("link add docker0 up type bridge\n{port}\naddress add {gateway}/24 dev docker0"),
    );
    host.batch("ip", "link set docker0 type bridge nf_call_iptables 1");
    container.connect(address, Some(gateway));
    let programs = cluster.nodes[0].reload();
    let _hooks = cluster.nodes[0].attach(programs);

    for (protocol, server) in
        [Tcp, Udp].into_iter().flat_map(|it| [POD, FAR_POD, FAR_HOST].map(|server| (it, server)))
    {
        let (port, target_port) = fresh_ports();
        cluster.serve(Family::V4, protocol, at(CLUSTER_IP, port), &[at(server, target_port)]);
        let listener =
            listen(cluster.namespace_of(server), protocol, at(server, target_port).into()).unwrap();
        let socket = dial(&container, protocol, at(CLUSTER_IP, port).into()).unwrap();
        Conversation::accept(socket, listener).unwrap().exchange(100).unwrap();
    }
}

#[test]
fn a_priority_tagged_frame_reaches_a_node_port() {
    let mut cluster = cluster();
    let (port, target_port) = fresh_ports();
    cluster.serve(Family::V4, Udp, at(ANY, port), &[at(POD, target_port)]);
    let server = cluster.namespace_of(POD).enter(|| UdpSocket::bind(at(POD, target_port))).unwrap();
    let uplink =
        cluster.namespace_of(HOST).enter(|| Network::open().unwrap().find_device("uplink").unwrap().unwrap());

    let frame = etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], uplink.mac)
        .single_vlan(etherparse::VlanId::ZERO);
    let mut bytes = Vec::new();
    frame.ipv4(OUTSIDER.octets(), HOST.octets(), 64).udp(40_000, port).write(&mut bytes, b"tagged").unwrap();
    cluster.namespace_of(OUTSIDER).send_frame(&bytes);
    server.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(server.recv_from(&mut [0; 16]).unwrap(), (6, at(OUTSIDER, 40_000).into()));
}

#[test]
fn replies_return_by_the_card_that_their_requests_came_in_on() {
    let (mut cluster, router) = (cluster(), Namespace::new());
    let ([own, gateway], client) =
        ([2, 1].map(|last| Ipv4Addr::new(192, 168, 77, last)), Ipv4Addr::new(203, 0, 113, 9));
    let host = cluster.namespace_of(HOST);
    host.batch(
        "ip",
        &format!(
            "link add eth1 up type veth peer name uplink netns {}\nrule add fwmark 1 lookup 101",
            router.path()
        ),
    );
    host.enter(|| sysctl::write("net/ipv4/conf/eth1/rp_filter", "2")).unwrap();
    router.connect(gateway, Some(own));
    for family in Family::BOTH {
        host.add_address(family.subnet(own), "eth1");
        router.add_address(family.ip(client), "lo");
    }
    let programs = cluster.nodes[0].reload();
    let _hooks = cluster.nodes[0].attach(programs);

    for ((family, protocol), server) in
        both().flat_map(|it| [POD, FAR_POD, HOST, FAR_HOST].map(|server| (it, server)))
    {
        let (port, target_port) = fresh_ports();
        cluster.serve(family, protocol, at(ANY, port), &[at(server, target_port)]);
        let listener =
            listen(cluster.namespace_of(server), protocol, family.socket(at(server, target_port))).unwrap();
        let bind = |socket: &Socket| socket.bind(&family.socket(at(client, 0)).into());
        let socket = dial_with(&router, protocol, family.socket(at(own, port)), bind);
        let talk = socket.map_err(Into::into).and_then(|socket| Conversation::accept(socket, listener));
        talk.and_then(|talk| talk.exchange(1000))
            .unwrap_or_else(|error| panic!("{family} {protocol} {server}: {error:#}"));
    }
}

#[test]
fn node_ports_are_served_on_an_address_that_is_only_a_local_route() {
    let (mut cluster, address) = (cluster(), Ipv4Addr::new(203, 0, 113, 80));
    for family in Family::BOTH {
        let (address, node) = (family.ip(address), family.ip(HOST));
        cluster.namespace_of(HOST).batch("ip", &format!("route add local {address} dev uplink table local"));
        cluster.namespace_of(OUTSIDER).batch("ip", &format!("route add {address} via {node}"));
    }
    cluster.nodes[0].configure();
    for (family, protocol) in both() {
        converse(&mut cluster, family, protocol, (OUTSIDER, NodePort(address), FAR_POD, gateway_ip(1)))
            .unwrap();
    }
}
