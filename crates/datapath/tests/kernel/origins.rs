//! Policy tells a node's host sockets from other traffic that has, or spoofs, the node's addresses.

use std::net::{Ipv4Addr, UdpSocket};

use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::network::Path;
use bootlace_model::settings::RoutingMode::{Auto, Native, Tunnel};
use ipnet::IpNet;
use serde_json::json;

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::listen;
use crate::fixture::namespace::Namespace;
use crate::fixture::policy::Enforcer;
use crate::guest::is_emulated;
use crate::packets::policy::{isolate, shop};
use crate::traffic::Access::{ClusterIp, Direct, NodePort};
use crate::traffic::{await_drop, converse, drops, fresh_ports};

/// Isolates `FAR_POD`, but for these addresses.
fn admit(cluster: &Cluster, addresses: &[Ipv4Addr]) {
    let ips = addresses.iter().flat_map(|address| Family::BOTH.map(|family| family.ip(*address)));
    let pod_cidrs: Vec<_> = ips.map(|ip| json!({"ipBlock": {"cidr": IpNet::from(ip)}})).collect();
    let rules = if pod_cidrs.is_empty() { json!([]) } else { json!([{"from": pod_cidrs}]) };
    Enforcer::new(&cluster.nodes[1]).enforce(&shop(&[isolate(FAR_POD, rules, json!([]))])).unwrap();
}

/// With the TTL that a node gives its own packets.
fn send(home: &Namespace, family: Family, source: Ipv4Addr, target: (Ipv4Addr, u16)) -> UdpSocket {
    let socket = home.enter(|| UdpSocket::bind(family.socket(at(source, 0)))).unwrap();
    match family {
        Family::V4 => socket.set_ttl(255).unwrap(),
        Family::V6 => socket2::SockRef::from(&socket).set_unicast_hops_v6(255).unwrap(),
    }
    socket.send_to(b"x", family.socket(at(target.0, target.1))).unwrap();
    socket
}

/// Joins a container to node 1 by a device that has no hooks, as some runtimes do.
fn add_container(cluster: &Cluster, address: Ipv4Addr, gateway: Ipv4Addr) -> Namespace {
    let (host, container) = (cluster.namespace_of(HOST), Namespace::new());
    host.batch("ip", &format!("link add docker0 up type veth peer name uplink netns {}", container.path()));
    container.connect(address, Some(gateway));
    Family::BOTH.iter().for_each(|family| host.add_address(family.subnet(gateway), "docker0"));
    container
}

pub fn assert_a_nodes_address_admits_its_sockets_alone(mut cluster: Cluster) {
    let [address, gateway] = [2, 1].map(|last| Ipv4Addr::new(192, 168, 7, last));
    let container = add_container(&cluster, address, gateway);
    for family in Family::BOTH {
        admit(&cluster, &[HOST]);
        for (protocol, way) in
            [Tcp, Udp].into_iter().flat_map(|it| [Direct, ClusterIp, NodePort(HOST)].map(|way| (it, way)))
        {
            let outcome = converse(&mut cluster, family, protocol, (HOST, way, FAR_POD, gateway_ip(1)));
            outcome.unwrap_or_else(|error| panic!("{family} {protocol} {way:?}: {error:#}"));
        }

        let (port, target) = fresh_ports();
        [ANY, CLUSTER_IP]
            .iter()
            .for_each(|frontend| cluster.serve(family, Udp, at(*frontend, port), &[at(FAR_POD, target)]));
        for (home, target) in [(cluster.namespace_of(OUTSIDER), HOST), (&container, CLUSTER_IP)] {
            let before = drops(&cluster.nodes[1], "policy_ingress");
            send(home, family, ANY, (target, port));
            await_drop(&cluster.nodes[1], "policy_ingress", before + 1);
        }

        admit(&cluster, &[gateway_ip(1)]);
        converse(&mut cluster, family, Tcp, (HOST, Direct, FAR_POD, gateway_ip(1))).unwrap();
        converse(&mut cluster, family, Tcp, (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1))).unwrap();
    }
}

#[test]
fn a_nodes_address_admits_its_sockets_alone_on_every_path() {
    let mut promoted = Cluster::new(Auto, Link::Ethernet, Family::V4);
    (0..2).for_each(|node| promoted.nodes[node].prove(Some(Path::NativeOrTunnel)));
    assert_a_nodes_address_admits_its_sockets_alone(promoted);
    if !is_emulated() {
        assert_a_nodes_address_admits_its_sockets_alone(Cluster::new(Tunnel, Link::Ethernet, Family::V6));
        assert_a_nodes_address_admits_its_sockets_alone(Cluster::new(Native, Link::Tun, Family::V4));
    }
}

#[test]
fn a_macvlan_container_cannot_impersonate_the_host() {
    const ITS_OWN: Ipv4Addr = node(150);
    let (mut cluster, container) = (Cluster::new(Tunnel, Link::Ethernet, Family::V4), Namespace::new());
    let host = cluster.namespace_of(FAR_HOST).clone();
    host.batch(
        "ip",
        &format!("link add link uplink name net1 netns {} type macvlan mode bridge", container.path()),
    );
    container.batch("ip", "link set net1 name uplink");
    container.connect(ITS_OWN, Some(OUTSIDER));
    admit(&cluster, &[]);

    for family in Family::BOTH {
        let (port, target) = fresh_ports();
        cluster.serve(family, Udp, at(CLUSTER_IP, port), &[at(FAR_POD, target)]);
        let vault = UdpSocket::from(
            listen(cluster.namespace_of(FAR_POD), Udp, family.socket(at(FAR_POD, target))).unwrap(),
        );
        // It even takes the node's address, and a port on which the host has a socket.
        container.add_address(family.ip(FAR_HOST), "lo");
        let before = drops(&cluster.nodes[1], "policy_ingress");
        let _own = send(&container, family, ITS_OWN, (CLUSTER_IP, port));
        let forger = container.enter(|| UdpSocket::bind(family.socket(at(FAR_HOST, port)))).unwrap();
        let _decoy = listen(&host, Udp, family.socket(at(FAR_HOST, port))).unwrap();
        forger.send_to(b"x", family.socket(at(CLUSTER_IP, port))).unwrap();
        await_drop(&cluster.nodes[1], "policy_ingress", before + 1);

        let real = host.enter(|| UdpSocket::bind(family.socket(at(ANY, 0)))).unwrap();
        real.send_to(b"the host", family.socket(at(CLUSTER_IP, port))).unwrap();
        assert_eq!(vault.recv(&mut [0; 99]).unwrap(), b"the host".len(), "the container's came first");
        for protocol in [Tcp, Udp] {
            converse(&mut cluster, family, protocol, (FAR_HOST, ClusterIp, FAR_POD, gateway_ip(2))).unwrap();
        }
    }
}
