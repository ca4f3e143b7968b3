//! An outside client of a pod on another node, with real sockets: past the host's stack, or through it.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use bootlace_datapath::layout::FIRST_KERNEL_NAT_PORT;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::Tcp;
use bootlace_model::settings::RoutingMode::{Native, Tunnel};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, dial_from, listen};
use crate::fixture::namespace::Namespace;
use crate::traffic::Access::NodePort;
use crate::traffic::{assert_it_carries_everything, converse, fresh_ports};

pub fn through_the_host(cluster: &mut Cluster, family: Family) -> Conversation {
    converse(cluster, family, Tcp, (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1))).unwrap()
}

pub fn bypasses_the_stack(talk: &Conversation) -> bool {
    u32::from(talk.source().port()) < FIRST_KERNEL_NAT_PORT
}

#[test]
fn policy_routing_or_a_routes_mtu_closes_the_shortcut() {
    let mut cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    for (kind, what) in [("rule", "fwmark 1 lookup 101"), ("route", "203.0.113.0/24 dev uplink mtu 1280")] {
        for (verb, is_open) in [("add", false), ("delete", true)] {
            cluster.namespace_of(HOST).batch("ip", &format!("{kind} {verb} {what}"));
            cluster.nodes[0].configure();
            assert_eq!(
                bypasses_the_stack(&through_the_host(&mut cluster, Family::V4)),
                is_open,
                "{kind} {verb}"
            );
        }
    }
}

#[test]
fn a_backend_on_either_node_learns_the_mtu_of_the_route_to_its_client() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    for family in Family::BOTH {
        cluster
            .namespace_of(HOST)
            .batch("ip", &format!("route add {} dev uplink mtu 1280", family.ip(OUTSIDER)));
        cluster.nodes[0].configure();
        for (server, source) in [(POD, OUTSIDER), (FAR_POD, gateway_ip(1))] {
            let talk =
                converse(&mut cluster, family, Tcp, (OUTSIDER, NodePort(HOST), server, source)).unwrap();
            talk.exchange(50_000).unwrap();
            assert!(talk.server.tcp_mss().unwrap() < 1280, "{family} {server}");
        }
    }
    assert_it_carries_everything(cluster);
}

/// The pod has more than the tunnel's MTU, as one does that started before the tunnel was turned on.
#[test]
fn the_client_learns_the_tunnels_mtu() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    let veth = &cluster.nodes[1].pods[&FAR_POD].link.device;
    cluster.namespace_of(FAR_HOST).batch("ip", &format!("link set {veth} mtu 1500"));
    cluster.namespace_of(FAR_POD).batch("ip", "link set eth0 mtu 1500");
    // Segments that are still joined would pass whatever their size.
    cluster.namespace_of(OUTSIDER).set_offloads("uplink", "tso off gso off");
    for family in Family::BOTH {
        let talk = through_the_host(&mut cluster, family);
        let before = talk.client.tcp_mss().unwrap();
        talk.exchange(50_000).unwrap();
        assert!(bypasses_the_stack(&talk) && talk.client.tcp_mss().unwrap() < before, "{family}");
    }
}

/// The client asks for larger segments than its link carries, as one behind a VPN does.
#[test]
fn the_backend_learns_the_mtu_of_the_clients_link() {
    let (mut cluster, vpn) = (Cluster::new(Tunnel, Link::Ethernet, Family::V4), Namespace::new());
    let [own, client] = [1, 2].map(|last| Ipv4Addr::new(192, 168, 77, last));
    let host = cluster.namespace_of(HOST);
    host.batch("ip", &format!("link add vpn0 mtu 1280 up type veth peer name uplink netns {}", vpn.path()));
    vpn.connect(client, None);
    Family::BOTH.iter().for_each(|family| host.add_address(family.subnet(own), "vpn0"));
    let programs = cluster.nodes[0].reload();
    let _hooks = cluster.nodes[0].attach(programs);

    for family in Family::BOTH {
        vpn.batch("ip", &format!("route add {} dev uplink mtu 1280 advmss 1400", family.ip(own)));
        for server in [FAR_POD, POD] {
            let (port, target_port) = fresh_ports();
            let backend = at(server, target_port);
            cluster.serve(family, Tcp, at(ANY, port), &[backend]);
            let listener = listen(cluster.namespace_of(server), Tcp, family.socket(backend)).unwrap();
            let talk = Conversation::accept(dial(&vpn, Tcp, family.socket(at(own, port))).unwrap(), listener)
                .unwrap();
            assert!(server == POD || bypasses_the_stack(&talk));
            talk.exchange(50_000).unwrap();
            assert!(talk.server.tcp_mss().unwrap() < 1280, "{family} {server}");
        }
    }
}

/// As on a host whose `ip_local_port_range` starts at 1024.
#[test]
fn a_host_socket_and_a_client_never_share_a_port() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    for family in Family::BOTH {
        let (port, target_port) = fresh_ports();
        let backend = at(FAR_POD, target_port);
        cluster.serve(family, Tcp, at(ANY, port), &[backend]);
        let listener = listen(cluster.namespace_of(FAR_POD), Tcp, family.socket(backend)).unwrap();
        let connect = |home, source: SocketAddr, target: SocketAddrV4| {
            let client = dial_from(cluster.namespace_of(home), source, family.socket(target)).unwrap();
            Conversation::accept(client, listener.try_clone().unwrap()).unwrap()
        };
        let from_outside = || connect(OUTSIDER, family.socket(at(OUTSIDER, port)), at(HOST, port));
        let abort = |talk: Conversation| talk.client.set_linger(Some(Duration::ZERO)).unwrap();

        let first = from_outside();
        let wanted = first.source();
        let own = connect(HOST, wanted, backend);
        [&first, &own].iter().for_each(|talk| talk.exchange(100).unwrap());
        [first, own].into_iter().for_each(abort);

        // Now the host comes first, with a connection that the programs do not know.
        let forget = || cluster.nodes[0].maps.conntrack.retain(|_, _| false).unwrap();
        forget();
        let own = connect(HOST, wanted, backend);
        assert_eq!(own.source(), wanted);
        forget();
        let second = from_outside();
        assert!(!bypasses_the_stack(&second));
        [&second, &own].iter().for_each(|talk| talk.exchange(100).unwrap());
    }
}
