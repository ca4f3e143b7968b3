//! The userspace WireGuard fallback, and the cleartext drops. The kernel's WireGuard is tested in `guest`.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use bootlace_datapath::bpf::Role;
use bootlace_datapath::net::Network;
use bootlace_datapath::wireguard::{Config, WireGuard};
use bootlace_model::host::{Host, WIREGUARD_DEVICE};
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::probes::ProbePath;
use bootlace_model::report::Encryption::Fallback;
use bootlace_model::settings::RoutingMode;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{MsgFlags, sendto};
use socket2::{Domain, Socket, Type};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, listen};
use crate::fixture::namespace::Namespace;
use crate::fixture::node::{Node, settings};
use crate::fixture::packet::Packet;
use crate::fixture::wait::TIMEOUT;
use crate::fixture::wireguard::{Machine, key, once_released};
use crate::origins::assert_a_nodes_address_admits_its_sockets_alone;
use crate::paths::{assert_answered, probes};
use crate::traffic::Access::{Direct, NodePort};
use crate::traffic::{assert_it_carries_everything, await_drop, converse, drops, fresh_ports};

const MARKER: &[u8] = b"for pods' eyes only";
const MOMENT: Duration = Duration::from_millis(100);
/// In the cluster CIDR, but in no known node's pod CIDR.
const UNKNOWN_POD: Ipv4Addr = pod(3, 10);

/// How many fragments a node has made, in both families.
fn fragments_made(node: &Node) -> u64 {
    let read =
        |file| node.namespace.enter(|| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap());
    let (ipv4, ipv6) = (read("snmp"), read("snmp6"));
    let mut rows = ipv4.lines().map(str::split_whitespace);
    let ipv4 = rows.next().unwrap().zip(rows.next().unwrap());
    let ipv6 = ipv6.lines().filter_map(|line| line.split_once(char::is_whitespace));
    let made = ipv4.chain(ipv6).filter(|(name, _)| name.ends_with("FragCreates"));
    made.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

/// WireGuard pads to 16 bytes, so each of the 16 largest sizes is tried. The pod sets "don't fragment".
pub fn assert_full_size_packets_pass_whole(cluster: &mut Cluster) {
    let mtu = if cluster.underlay == Family::V4 { 1440 } else { 1420 };
    assert!(cluster.namespace_of(POD).batch("ip", "link show eth0").contains(&format!("mtu {mtu} ")));
    for (family, headers) in [(Family::V4, 28), (Family::V6, 48)] {
        let talk = converse(cluster, family, Udp, (POD, Direct, FAR_POD, POD)).unwrap();
        (0..16).for_each(|less| talk.exchange(mtu - headers - less).unwrap());
    }
    assert_eq!(cluster.nodes.iter().map(fragments_made).sum::<u64>(), 0);
}

/// Node 2 changes its key, and node 1 hears of it later.
pub fn assert_a_connection_outlives_a_key(cluster: &mut Cluster) {
    let talk = converse(cluster, Family::V4, Tcp, (POD, Direct, FAR_POD, POD)).unwrap();
    for node in cluster.nodes.iter_mut().rev() {
        node.keys[1] = node.keys[1].map(|key| key + 10);
        node.configure();
    }
    talk.exchange(10_000).unwrap();
}

#[test]
fn the_fallback_over_ethernet_and_ipv4() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    assert_full_size_packets_pass_whole(&mut cluster);
    assert_a_connection_outlives_a_key(&mut cluster);
    assert_it_carries_everything(cluster);
}

#[test]
fn the_fallback_over_tun_and_ipv6() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Tun, Family::V6);
    assert_full_size_packets_pass_whole(&mut cluster);
    assert_it_carries_everything(cluster);
}

#[test]
fn probes_and_a_packets_origin_cross_wireguard() {
    let cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    for family in Family::BOTH {
        probes(family, ProbePath::Routed).into_iter().for_each(|probe| assert_answered(&cluster, probe));
    }
    assert_a_nodes_address_admits_its_sockets_alone(cluster);
}

#[test]
fn a_pod_from_before_encryption_keeps_its_larger_mtu_and_works() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    for (node, pod) in cluster.nodes.iter().zip([POD, FAR_POD]) {
        node.namespace.batch("ip", &format!("link set {} mtu 1500", node.pods[&pod].link.device));
        node.pods[&pod].namespace.batch("ip", "link set eth0 mtu 1500");
    }
    for (family, (protocol, size)) in
        Family::BOTH.into_iter().flat_map(|it| [(it, (Tcp, 200_000)), (it, (Udp, 1_450))])
    {
        converse(&mut cluster, family, protocol, (POD, Direct, FAR_POD, POD))
            .unwrap()
            .exchange(size)
            .unwrap();
    }
}

#[test]
fn the_fallback_talks_to_wireguard_go() {
    let [ours, theirs] = Machine::pair();
    let (mut fallback, _go) = (ours.start_fallback(), theirs.start_wireguard_go());
    // The one that dials first starts the handshake. After our restart, they must be told to.
    for (client, server, target) in [(&ours, &theirs, gateway_ip(2)), (&theirs, &ours, gateway_ip(1))] {
        for (family, protocol) in Family::BOTH.into_iter().flat_map(|family| [(family, Tcp), (family, Udp)]) {
            let target = family.socket(at(target, fresh_ports().1));
            let listener = listen(&server.namespace, protocol, target).unwrap();
            let talk =
                Conversation::accept(dial(&client.namespace, protocol, target).unwrap(), listener).unwrap();
            talk.exchange(if protocol == Tcp { 1_000_000 } else { 4_000 }).unwrap();
        }
        drop(fallback);
        fallback = ours.start_fallback();
    }

    // Once there is a session, packets keep their order. The first is authentic, but not from their pod CIDR.
    let listener = ours.namespace.enter(|| UdpSocket::bind((gateway_ip(1), 0))).unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();
    ours.namespace.enter(|| fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "2")).unwrap();
    let target = at(gateway_ip(2), fresh_ports().1).into();
    let server = listen(&theirs.namespace, Tcp, target).unwrap();
    Conversation::accept(dial(&ours.namespace, Tcp, target).unwrap(), server).unwrap().exchange(1).unwrap();
    for source in [FAR_HOST, gateway_ip(2)] {
        let socket = theirs.namespace.enter(|| UdpSocket::bind((source, 0))).unwrap();
        socket.send_to(b"hello", listener.local_addr().unwrap()).unwrap();
    }
    assert_eq!(listener.recv_from(&mut [0; 8]).unwrap().1.ip(), gateway_ip(2));
}

/// Sees every packet on every device of a namespace.
struct Tap(Socket);

impl Tap {
    fn new(namespace: &Namespace) -> Self {
        let all = i32::from((libc::ETH_P_ALL as u16).to_be());
        Self(namespace.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(all.into()))).unwrap())
    }

    fn send(&self, namespace: &Namespace, device: &str, frame: &[u8]) {
        let mut devices = namespace.enter(|| Vec::from_iter(getifaddrs().unwrap())).into_iter();
        let link = devices.find(|it| it.interface_name == device).and_then(|it| it.address).unwrap();
        sendto(self.0.as_raw_fd(), frame, link.as_link_addr().unwrap(), MsgFlags::empty()).unwrap();
    }

    /// Whether it has passed since the last call, or does before `silence` goes by.
    fn sees_the_marker(&mut self, silence: Duration) -> bool {
        let (mut frame, mut seen) = (vec![0; 1 << 16], false);
        loop {
            self.0.set_read_timeout(Some(if seen { MOMENT } else { silence })).unwrap();
            match self.0.read(&mut frame) {
                Ok(length) => seen |= frame[..length].windows(MARKER.len()).any(|bytes| bytes == MARKER),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return seen,
                Err(error) => panic!("{error}"),
            }
        }
    }
}

fn send_marker(home: &Namespace, family: Family, source: Ipv4Addr, target: Ipv4Addr) {
    let socket = home.enter(|| UdpSocket::bind(family.socket(at(source, 0)))).unwrap();
    socket.send_to(MARKER, family.socket(at(target, 9))).unwrap();
}

/// Node 1 must drop a packet of each call, for this reason, in both families.
#[track_caller]
fn assert_dropped(cluster: &Cluster, reason: &str, calls: &[(&Namespace, Ipv4Addr, Ipv4Addr)]) {
    for (family, (home, source, target)) in calls.iter().flat_map(|call| Family::BOTH.map(|it| (it, *call))) {
        let before = drops(&cluster.nodes[0], reason);
        send_marker(home, family, source, target);
        await_drop(&cluster.nodes[0], reason, before + 1);
    }
}

#[test]
fn nothing_for_a_pod_leaves_in_the_clear() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    let [pod, host, outsider] = [POD, HOST, OUTSIDER].map(|address| cluster.namespace_of(address).clone());
    let (mut wire, to_the_peer) =
        (Tap::new(&outsider), [(&pod, POD, FAR_POD), (&host, ANY, FAR_POD), (&host, HOST, FAR_POD)]);
    // With nobody to receive it, a late ICMP error would quote it.
    let _receiver = listen(cluster.namespace_of(FAR_HOST), Udp, at(FAR_HOST, 9).into()).unwrap();
    send_marker(&pod, Family::V4, POD, FAR_HOST);
    assert!(wire.sees_the_marker(TIMEOUT), "traffic to a node's address is not encrypted");

    // A socket that is bound to the node's address, and a pod that would not be masqueraded otherwise.
    let target = at(FAR_POD, fresh_ports().1);
    let listener = listen(cluster.namespace_of(FAR_POD), Udp, target.into()).unwrap();
    let bound = host.enter(|| UdpSocket::bind((HOST, 0))).unwrap();
    bound.connect(target).and_then(|()| bound.send(MARKER)).unwrap();
    Conversation::accept(bound.into(), listener).unwrap().exchange(100).unwrap();
    cluster.nodes[0].settings.enable_ipv4_masquerade = false;
    cluster.nodes[0].configure();
    converse(&mut cluster, Family::V4, Tcp, (POD, Direct, FAR_HOST, HOST)).unwrap();
    converse(&mut cluster, Family::V4, Tcp, (POD, NodePort(FAR_HOST), FAR_POD, HOST)).unwrap();

    assert_dropped(&cluster, "no_key", &[(&pod, POD, UNKNOWN_POD), (&host, ANY, UNKNOWN_POD)]);
    assert_dropped(&cluster, "no_route", &[(&pod, POD, CLUSTER_IP), (&host, ANY, CLUSTER_IP)]);
    cluster.nodes[0].keys[1] = None;
    cluster.nodes[0].configure();
    assert_dropped(&cluster, "no_key", &to_the_peer);
    cluster.nodes[0].keys[1] = Some(2);
    cluster.nodes[0].configure();
    converse(&mut cluster, Family::V4, Tcp, (POD, Direct, FAR_POD, POD)).unwrap();

    // The agent dies, someone deletes the device, and then routes the pod CIDR by the peer's address.
    cluster.hooks.clear();
    cluster.nodes[0].wireguard = WireGuard::default();
    let send_all = || {
        for (family, (home, source, target)) in
            to_the_peer.iter().flat_map(|call| Family::BOTH.map(|it| (it, *call)))
        {
            send_marker(home, family, source, target);
        }
    };
    send_all();
    host.batch("ip", &format!("link delete {WIREGUARD_DEVICE}"));
    send_all();
    for family in Family::BOTH {
        host.batch(
            "ip",
            &format!("route add {} via {}", family.subnet(FAR_POD).trunc(), family.ip(FAR_HOST)),
        );
    }
    send_all();
    assert_dropped(&cluster, "cleartext", &to_the_peer[1..]);
    assert!(!wire.sees_the_marker(MOMENT));
}

#[test]
fn cleartext_is_dropped_on_devices_other_than_uplinks() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    let (host, beyond) = (cluster.namespace_of(HOST).clone(), Namespace::new());
    host.batch(
        "ip",
        &format!("link add spare up arp off type veth peer name uplink netns {}", beyond.path()),
    );
    beyond.batch("ip", "link set uplink up");
    let spare = host.enter(|| Network::open().unwrap().find_device("spare")).unwrap().unwrap();
    host.enter(|| cluster.hooks[0].attach(spare.index, &spare.name, Role::of_other(&spare))).unwrap();
    for (family, target) in
        Family::BOTH.into_iter().flat_map(|it| [FAR_POD, UNKNOWN_POD, node(99)].map(|to| (it, to)))
    {
        host.batch("ip", &format!("route add {} dev spare", family.ip(target)));
    }

    let mut wire = Tap::new(&beyond);
    assert_dropped(&cluster, "cleartext", &[(&host, HOST, FAR_POD)]);
    assert_dropped(&cluster, "no_key", &[(&host, HOST, UNKNOWN_POD)]);
    assert!(!wire.sees_the_marker(MOMENT));
    send_marker(&host, Family::V4, HOST, node(99));
    assert!(wire.sees_the_marker(TIMEOUT), "the device is of no more use");
}

/// Node 2 has encryption off, as before or after node 1 in a rollout.
#[test]
fn a_node_without_encryption_uses_wireguard_for_a_peer_that_has_it_on() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    cluster.hooks.truncate(1);
    let node = &mut cluster.nodes[1];
    node.settings = settings(RoutingMode::Auto);
    node.settings.enable_ipv4_masquerade = false;
    let programs = node.reload();
    node.attach(programs);

    let mut wire = Tap::new(cluster.namespace_of(OUTSIDER));
    converse(&mut cluster, Family::V4, Tcp, (FAR_POD, Direct, HOST, FAR_HOST)).unwrap();
    let talk = converse(&mut cluster, Family::V4, Udp, (FAR_POD, Direct, POD, FAR_POD)).unwrap();
    for (from, mut to) in [(&talk.client, &talk.server), (&talk.server, &talk.client)] {
        from.send(MARKER).and_then(|_| to.read(&mut [0; 99])).unwrap();
    }
    assert!(!wire.sees_the_marker(MOMENT));
    assert_it_carries_everything(cluster);
}

#[test]
fn cleartext_with_a_pod_source_is_dropped() {
    let mut cluster = Cluster::encrypted(Fallback, Link::Ethernet, Family::V4);
    cluster.hooks.clear();
    let outsider = cluster.namespace_of(OUTSIDER);
    let claimed = [FAR_POD, gateway_ip(2), NEIGHBOUR, UNKNOWN_POD, FAR_HOST];
    for family in Family::BOTH {
        claimed.iter().for_each(|address| outsider.add_address(family.ip(*address), "lo"));
        outsider.batch("ip", &format!("route add {} via {}", family.ip(POD), family.ip(HOST)));
    }
    let _receivers =
        Family::BOTH.map(|family| listen(cluster.namespace_of(POD), Udp, family.socket(at(POD, 9))).unwrap());
    let mut inside = Tap::new(cluster.namespace_of(POD));
    for family in Family::BOTH {
        send_marker(outsider, family, OUTSIDER, POD);
        assert!(inside.sees_the_marker(TIMEOUT), "an outside host may address a pod from its own address");
    }
    assert_dropped(&cluster, "cleartext", &claimed.map(|source| (outsider, source, POD)));
    assert_dropped(&cluster, "cleartext", &[(outsider, FAR_POD, HOST)]);
    assert!(!inside.sees_the_marker(MOMENT));

    // Frames that the kernel would accept, and that the rest of the programs do not read.
    let packet = Packet::first(Udp, at(FAR_POD, 53), at(POD, 53));
    let (ipv4, ipv6) = (packet.encode(Family::V4), Packet { extensions: 5, ..packet }.encode(Family::V6));
    let (macs, priority_tag) = ([[0xff; 6], [2; 6]].concat(), [0x81, 0, 0, 0]);
    for frame in [
        [&macs[..], &priority_tag, &[8, 0], &ipv4].concat(),
        [&macs[..], &priority_tag, &priority_tag, &[8, 0], &ipv4].concat(),
        [&macs[..], &[0x86, 0xdd], &ipv6].concat(),
    ] {
        let before = drops(&cluster.nodes[0], "cleartext");
        Tap::new(outsider).send(outsider, "n1", &frame);
        await_drop(&cluster.nodes[0], "cleartext", before + 1);
    }
}

#[test]
fn a_port_that_is_taken_is_named() {
    Namespace::new().enter(|| {
        let holder = UdpSocket::bind((ANY, 0)).unwrap();
        let config = Config { port: holder.local_addr().unwrap().port(), mtu: 1440, peers: [].into() };
        let mut network = Network::open().unwrap();
        let device = network.ensure_wireguard(&Host::default(), config.mtu).unwrap();
        let mut ensure = || WireGuard::default().ensure(&mut network, &device, &key(1), &config);
        let error = ensure().unwrap_err().to_string();
        assert!(error.contains(&format!("UDP port {} is taken", config.port)), "{error}");
        drop(holder);
        once_released(ensure).unwrap();
    });
}

#[test]
fn dsr_passes_through_wireguard() {
    crate::dsr::assert_dsr_works(&mut Cluster::encrypted(Fallback, Link::Ethernet, Family::V4));
}
