//! What needs a kernel with SCTP, WireGuard, bonds and VLANs, or without tcx, or a whole machine to itself.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;

use bootlace_datapath::bpf::Role;
use bootlace_datapath::bpf::detach_all;
use bootlace_datapath::layout::CT_NAT;
use bootlace_datapath::net::Network;
use bootlace_datapath::wireguard::{Config, Peer};
use bootlace_model::host::WIREGUARD_DEVICE;
use bootlace_model::key::PublicKey;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Sctp, Tcp};
use bootlace_model::report::Encryption::Kernel;
use bootlace_model::settings::RoutingMode::{Native, Tunnel};

use crate::encryption::{assert_a_connection_outlives_a_key, assert_full_size_packets_pass_whole};
use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, listen};
use crate::fixture::node::Node;
use crate::fixture::wireguard::{add_tun, key};
use crate::traffic::Access::{ClusterIp, Direct, NodePort};
use crate::traffic::{assert_every_path_works, assert_rejects_are_immediate, converse, fresh_ports};

/// The guest is there for its older kernel, and too slow for long runs.
pub fn is_emulated() -> bool {
    fs::read_to_string("/proc/cmdline").unwrap().contains("bootlace_guest")
}

fn assert_in_the_guest() {
    assert!(is_emulated(), "only `cargo xtask test` may run this, in its guest");
}

#[test]
#[ignore = "`cargo xtask test` runs it under qemu"]
fn sctp_is_translated() {
    assert_in_the_guest();
    // A veth leaves the CRC to an offload that never comes. Over TUN it is computed and checked.
    for (mode, link) in [(Tunnel, Link::Ethernet), (Native, Link::Tun)] {
        let mut cluster = Cluster::new(mode, link, Family::V4);
        assert_every_path_works(&mut cluster, Sctp);
    }
}

#[test]
#[ignore = "`cargo xtask test` runs it under qemu"]
fn the_kernels_wireguard_carries_traffic() {
    assert_in_the_guest();
    let mut cluster = Cluster::encrypted(Kernel, Link::Ethernet, Family::V6);
    let has_tcx = !fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.");
    assert_eq!(cluster.hooks[0].mechanism(), if has_tcx { "tcx" } else { "clsact" });
    assert_full_size_packets_pass_whole(&mut cluster);
    assert_every_path_works(&mut cluster, Tcp);
    crate::dsr::assert_dsr_works(&mut cluster);
    assert_a_connection_outlives_a_key(&mut cluster);

    assert_many_peers_come_and_go(&mut cluster.nodes[0]);

    // Node 2 turns to the fallback.
    let node = &mut cluster.nodes[1];
    node.namespace.batch("ip", &format!("link delete {WIREGUARD_DEVICE}"));
    add_tun(&node.namespace);
    node.configure();
    node.namespace.enter(|| {
        let device = Network::open().unwrap().find_device(WIREGUARD_DEVICE).unwrap().unwrap();
        cluster.hooks[1].attach(device.index, &device.name, Role::WireGuard).unwrap();
    });
    for (protocol, client, server) in [(Tcp, FAR_POD, POD), (Sctp, POD, FAR_POD)] {
        converse(&mut cluster, Family::V4, protocol, (client, Direct, server, client))
            .unwrap()
            .exchange(50_000)
            .unwrap();
    }
}

#[test]
#[ignore = "`cargo xtask test` runs it under qemu"]
fn bonds_and_vlans_carry_every_path() {
    assert_in_the_guest();
    let mut cluster = Cluster::new(Native, Link::Vlan, Family::V4);
    assert_every_path_works(&mut cluster, Tcp);

    let mut cluster = Cluster::new(Native, Link::Bond, Family::V4);
    assert_every_path_works(&mut cluster, Tcp);
    let talk = converse(&mut cluster, Family::V4, Tcp, (OUTSIDER, NodePort(HOST), POD, OUTSIDER)).unwrap();
    cluster.namespace_of(HOST).batch("ip", "link set uplink type bond active_slave eth1");
    talk.exchange(50_000).unwrap();
}

/// More than one netlink message holds, in either direction.
fn assert_many_peers_come_and_go(node: &mut Node) {
    let stranger = |number: u8| {
        let peer = Peer {
            endpoint: at(FAR_HOST, 9).into(),
            pod_cidrs: vec![IpAddr::from([10, 99, 0, number]).into()],
        };
        (PublicKey([number; 32]), peer)
    };
    let config =
        Config { port: node.settings.encryption.port, mtu: 1420, peers: (1..=130).map(stranger).collect() };
    node.namespace.enter(|| {
        let mut network = Network::open().unwrap();
        let device = network.find_device(WIREGUARD_DEVICE).unwrap().unwrap();
        assert_eq!(node.wireguard.ensure(&mut network, &device, &key(1), &config).unwrap(), Kernel);
    });
    let listed = |node: &Node| {
        let output =
            node.namespace.enter(|| Command::new("wg").args(["show", WIREGUARD_DEVICE, "dump"]).output());
        String::from_utf8(output.unwrap().stdout)
            .unwrap()
            .lines()
            .skip(1)
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let peers = listed(node);
    assert_eq!(peers.len(), 130);
    assert!(peers.iter().all(|peer| peer.contains("\t10.99.0.") && peer.ends_with("\toff")), "{peers:#?}");
    node.configure();
    assert_eq!(listed(node).len(), 1);
}

/// The ids of the programs that filter the uplink.
fn filters(node: &Node) -> Vec<String> {
    let listing = node.namespace.batch("tc", "filter show dev uplink ingress\nfilter show dev uplink egress");
    listing.split(" id ").skip(1).map(|rest| rest.split_whitespace().next().unwrap().into()).collect()
}

#[test]
#[ignore = "`cargo xtask test` runs it under qemu"]
fn clsact_filters_are_attached_replaced_and_removed() {
    assert_in_the_guest();
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    assert_eq!(cluster.hooks[0].mechanism(), "clsact");
    let talk = converse(&mut cluster, Family::V4, Tcp, (OUTSIDER, NodePort(HOST), POD, OUTSIDER)).unwrap();

    let node = &mut cluster.nodes[0];
    let (old, programs) = (filters(node), node.reload());
    let mut hooks = node.attach(programs);
    let new = filters(node);
    assert_eq!((old.len(), new.len()), (2, 2));
    assert!(new.iter().all(|id| !old.contains(id)), "{old:?} became {new:?}");
    talk.exchange(100).unwrap();

    let devices = node.namespace.enter(|| Network::open().unwrap().read_host().unwrap().devices);
    let uplink = devices.iter().find(|device| device.name == "uplink").unwrap();
    node.namespace.enter(|| hooks.detach(uplink.index, Some(uplink))).unwrap();
    assert_eq!(filters(node), [""; 0]);

    // Another program's filter keeps its qdisc.
    node.namespace.batch("tc", r#"filter add dev lo ingress bpf bytecode "1,6 0 0 0""#);
    node.namespace.enter(|| detach_all(&node.bpffs.root(), &devices)).unwrap();
    let left =
        node.namespace.batch("tc", "qdisc show\nfilter show dev lo ingress\nfilter show dev lo egress");
    let counts = ["qdisc clsact", "bytecode", " id "].map(|word| left.matches(word).count());
    assert_eq!(counts, [1, 1, 0], "{left}");
    assert!(!node.bpffs.root().exists());
}

#[test]
#[ignore = "`cargo xtask test` runs it under qemu"]
fn socket_hooks_translate_at_connect() {
    assert_in_the_guest();
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    cluster.nodes[0].set_pods(true);
    cluster.namespace_of(POD).batch("ip", "link set lo up");
    // The second time updates the links.
    (0..2).for_each(|_| assert!(cluster.hooks[0].attach_to_sockets().unwrap()));

    for family in Family::BOTH {
        // By the packet hooks, the first would come from the ClusterIP.
        for path in [
            (POD, ClusterIp, POD, POD),
            (POD, ClusterIp, FAR_POD, POD),
            (HOST, ClusterIp, FAR_POD, gateway_ip(1)),
        ] {
            converse(&mut cluster, family, Tcp, path).unwrap();
        }
    }
    let mut rewritten = 0;
    let flows = &cluster.nodes[0].maps.conntrack;
    flows.scan(|_, flow| rewritten += u32::from(flow.flags) & CT_NAT).unwrap();
    assert_eq!(rewritten, 0, "the packet hooks translated");
    assert_rejects_are_immediate(&mut cluster, Tcp);

    // An IPv4 Service from an IPv6 socket, and a NodePort on loopback.
    for (client, frontend, dialled) in [
        (POD, CLUSTER_IP, CLUSTER_IP.to_ipv6_mapped().into()),
        (HOST, ANY, IpAddr::from(Ipv4Addr::LOCALHOST)),
    ] {
        let (port, target_port) = fresh_ports();
        let (backend, dialled) = (at(FAR_POD, target_port), SocketAddr::new(dialled, port));
        cluster.serve(Family::V4, Tcp, at(frontend, port), &[backend]);
        let listener = listen(cluster.namespace_of(FAR_POD), Tcp, backend.into()).unwrap();
        let talk = Conversation::accept(dial(cluster.namespace_of(client), Tcp, dialled).unwrap(), listener)
            .unwrap();
        talk.exchange(100).unwrap();
        assert_eq!(talk.client.peer_addr().unwrap().as_socket(), Some(dialled));
    }
}
