//! VXLAN's headers, pushed and popped without the device.

use std::collections::HashSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bootlace_datapath::layout::GATEWAY_MAC;
use bootlace_datapath::net::sysctl;
use bootlace_model::host::VXLAN_DEVICE;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::settings::RoutingMode::Tunnel;
use socket2::Socket;

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::{Conversation, dial, listen};
use crate::fixture::namespace::Namespace;
use crate::fixture::node::Node;
use crate::fixture::packet::Packet;
use crate::fixture::wait::TIMEOUT;
use crate::fixture::wiretap::Wiretap;
use crate::guest::is_emulated;
use crate::traffic::Access::{ClusterIp, Direct, NodePort};
use crate::traffic::{Path, await_drop, converse, drops, fresh_ports};

const BETWEEN_PODS: Path = (POD, ClusterIp, FAR_POD, POD);
const CROSSINGS: [Path; 3] = [
    BETWEEN_PODS,
    (HOST, Direct, FAR_POD, gateway_ip(1)),
    (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1)),
];
const FAR_NEIGHBOUR: Ipv4Addr = pod(2, 11);
const ROUND_TRIPS: u64 = 20;
const LONGEST_LEASE: Duration = Duration::from_millis(320);

/// Each test leaves it as it found it.
fn shared_cluster() -> MutexGuard<'static, Cluster> {
    static SHARED: LazyLock<Mutex<Cluster>> =
        LazyLock::new(|| Cluster::new(Tunnel, Link::Ethernet, Family::V4).into());
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many packets its VXLAN device has received and sent.
fn device_packets(node: &Node) -> [u64; 2] {
    let devices = node.namespace.enter(|| fs::read_to_string("/proc/thread-self/net/dev").unwrap());
    let line = devices.lines().find(|line| line.contains(VXLAN_DEVICE)).unwrap();
    [2, 10].map(|column| line.split_whitespace().nth(column).unwrap().parse().unwrap())
}

/// Of node 1's, during some round trips.
fn device_use(cluster: &Cluster, talk: &Conversation) -> [u64; 2] {
    let before = device_packets(&cluster.nodes[0]);
    (0..ROUND_TRIPS).for_each(|_| talk.exchange(100).unwrap());
    let after = device_packets(&cluster.nodes[0]);
    [0, 1].map(|direction| after[direction] - before[direction])
}

/// Waits until most packets bypass the device, or none does, in each direction. A busy machine may let a lease end
/// between any two packets.
#[track_caller]
fn await_bypass(cluster: &Cluster, talk: &Conversation, bypasses: [bool; 2]) {
    let began = Instant::now();
    loop {
        let used = device_use(cluster, talk);
        let is_so = |(count, bypasses)| if bypasses { count < ROUND_TRIPS / 2 } else { count >= ROUND_TRIPS };
        if used.into_iter().zip(bypasses).all(is_so) {
            return;
        }
        assert!(began.elapsed() < 3 * TIMEOUT, "the device has received and sent {used:?}");
    }
}

/// Before Linux 6.3 only the device can take out an IPv6 packet.
fn pops(family: Family) -> bool {
    family == Family::V4 || !fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.")
}

#[test]
fn most_packets_bypass_the_device_and_keep_its_source_port() {
    let mut cluster = shared_cluster();
    for (family, path) in Family::BOTH.into_iter().flat_map(|family| CROSSINGS.map(|path| (family, path))) {
        for protocol in [Tcp, Udp] {
            let talk = converse(&mut cluster, family, protocol, path).unwrap();
            await_bypass(&cluster, &talk, [pops(family), true]);
        }
    }

    // Only the device computes a checksum. Over UDP no retransmission picks a new hash.
    let talk = converse(&mut cluster, Family::V4, Udp, BETWEEN_PODS).unwrap();
    let (tap, began, mut seen) = (Wiretap::on(&cluster.nodes[0]), Instant::now(), HashSet::new());
    while seen.len() < 2 {
        assert!(began.elapsed() < TIMEOUT, "{seen:?}");
        talk.exchange(100).unwrap();
        seen.extend(tap.tunnel_packets().iter().map(|udp| (udp.source_port, udp.checksum == 0)));
    }
    assert_eq!(seen.iter().map(|(port, _)| port).collect::<HashSet<_>>().len(), 1, "{seen:?}");
}

/// With `tx off`, every segment is cut and summed in software, and verified by its receiver.
#[test]
fn large_transfers_are_whole_with_offloads_on_and_off() {
    let (size, underlays) =
        if is_emulated() { (200_000, &[Family::V4][..]) } else { (2_000_000, &Family::BOTH[..]) };
    for &underlay in underlays {
        let mut cluster = Cluster::new(Tunnel, Link::Ethernet, underlay);
        let guest = guest_behind_a_pod(&cluster);
        for offloads in ["gro off", "tx off rx off", "gro on", "rx on"] {
            cluster.nodes.iter().for_each(|node| node.namespace.set_offloads("uplink", offloads));
            for (family, path) in
                Family::BOTH.into_iter().flat_map(|family| CROSSINGS.map(|path| (family, path)))
            {
                let outcome = converse(&mut cluster, family, Tcp, path).and_then(|talk| talk.exchange(size));
                outcome.unwrap_or_else(|error| panic!("{underlay} {offloads} {family} {path:?}: {error:#}"));
            }
            let address = Family::V4.socket(at(FAR_NEIGHBOUR, fresh_ports().1));
            let listener = listen(&guest, Tcp, address).unwrap();
            let client = dial(cluster.namespace_of(POD), Tcp, address).unwrap();
            Conversation::accept(client, listener).unwrap().exchange(size).unwrap();
        }
        assert_eq!(cluster.nodes.iter().map(|node| drops(node, "rewrite_failed")).sum::<u64>(), 0);
    }
}

/// Moves a pod's address behind it, as for a virtual machine. The pod must then segment what it forwards.
fn guest_behind_a_pod(cluster: &Cluster) -> Namespace {
    let (pod, guest) = (cluster.namespace_of(FAR_NEIGHBOUR), Namespace::new());
    let in_pod = format!(
        "link add tap mtu 1430 up type veth peer name eth0 mtu 1430 netns {}
         address add 169.254.9.1/32 dev tap
         address add 169.254.9.2/32 dev eth0
         address delete {FAR_NEIGHBOUR}/32 dev eth0
         route replace default via 169.254.1.1 dev eth0 onlink
         route add {FAR_NEIGHBOUR} dev tap",
        guest.path()
    );
    pod.batch("ip", &in_pod);
    pod.set_offloads("tap", "tx off");
    pod.enter(|| sysctl::write("net/ipv4/ip_forward", "1")).unwrap();
    let in_guest = format!(
        "link set eth0 up
         address add {FAR_NEIGHBOUR}/32 dev eth0
         route add default via 169.254.9.1 dev eth0 onlink"
    );
    guest.batch("ip", &in_guest);
    guest
}

#[test]
fn a_host_with_several_next_hops_keeps_the_device() {
    let mut cluster = shared_cluster();
    let talk = converse(&mut cluster, Family::V4, Tcp, BETWEEN_PODS).unwrap();
    let route = format!("198.51.100.0/24 nexthop via {FAR_HOST} nexthop via {OUTSIDER}");
    for (verb, bypasses) in [("add", false), ("delete", true)] {
        cluster.namespace_of(HOST).batch("ip", &format!("route {verb} {route}"));
        cluster.nodes[0].configure();
        await_bypass(&cluster, &talk, [bypasses; 2]);
    }
}

/// As for pods that started before their MTU was lowered.
#[test]
fn no_packet_is_longer_than_its_route_allows() {
    const MTU: u16 = 1300;
    let mut cluster = shared_cluster();
    let host = cluster.namespace_of(HOST).clone();
    host.batch("ip", &format!("route add {FAR_HOST} dev uplink mtu {MTU}"));
    host.set_offloads("uplink", "tx off");
    thread::sleep(LONGEST_LEASE);

    let tap = Wiretap::on(&cluster.nodes[0]);
    for (protocol, size) in [(Tcp, 50_000), (Udp, 1_400)] {
        let talk = converse(&mut cluster, Family::V4, protocol, BETWEEN_PODS).unwrap();
        await_bypass(&cluster, &talk, [true; 2]);
        (0..10).flat_map(|_| [100, size]).for_each(|size| talk.exchange(size).unwrap());
    }
    host.batch("ip", &format!("route delete {FAR_HOST}"));
    host.set_offloads("uplink", "tx on");
    // Only the device computes a checksum, and what it sends is fragmented.
    let bypassed = tap.tunnel_packets().into_iter().filter(|udp| udp.checksum == 0);
    assert!(bypassed.map(|udp| 20 + udp.length).max().is_some_and(|longest| longest <= MTU));
}

/// The packets come while the peer is accepted, and none of them reaches the device.
#[test]
fn a_peer_that_bypasses_the_device_may_send_only_from_its_own_pods() {
    let mut cluster = shared_cluster();
    let talk = converse(&mut cluster, Family::V4, Udp, BETWEEN_PODS).unwrap();
    let inner = Packet::first(Udp, at(NEIGHBOUR, 53), at(POD, 53)).encode(Family::V4);
    let frame = [&[8, 0, 0, 0, 0, 0, 1, 0][..], &GATEWAY_MAC, &[2; 6], &[8, 0], &inner].concat();
    let forger = cluster.namespace_of(FAR_HOST).enter(|| UdpSocket::bind((ANY, 0))).unwrap();
    let (node, began) = (&cluster.nodes[0], Instant::now());
    for count in drops(node, "foreign_tunnel") + 1.. {
        talk.exchange(100).unwrap();
        let before = device_packets(node)[0];
        forger.send_to(&frame, (HOST, node.settings.tunnel_port)).unwrap();
        await_drop(node, "foreign_tunnel", count);
        if device_packets(node)[0] == before {
            return;
        }
        assert!(began.elapsed() < 3 * TIMEOUT, "all took the device");
    }
}

/// `nft` is not in the guest.
mod firewalls {
    use super::*;

    #[test]
    fn the_host_still_decides_whether_and_how_tunnel_packets_pass() {
        let mut cluster = shared_cluster();
        let talk = converse(&mut cluster, Family::V4, Udp, BETWEEN_PODS).unwrap();
        let with_rule = |hook: &str, action: &str, check: &dyn Fn()| {
            await_bypass(&cluster, &talk, [true; 2]);
            let chain =
                format!("chain own {{ type filter hook {hook} priority 0; udp dport 8472 {action}; }}");
            cluster.namespace_of(HOST).run(&format!("nft 'table ip host {{ {chain}; }}'"));
            check();
            cluster.namespace_of(HOST).run("nft delete table ip host");
        };
        for action in ["ip dscp set cs1", "meta mark set meta mark or 0x20000"] {
            with_rule("output", action, &|| await_bypass(&cluster, &talk, [false; 2]));
        }
        // Each with steady traffic both ways, which must not keep a lease going.
        with_rule("output", "drop", &|| await_silence(&talk.client, &talk.server));
        with_rule("input", "drop", &|| await_silence(&talk.server, &talk.client));
    }

    /// With no keys for ESP, nothing at all may pass.
    #[test]
    fn nothing_passes_in_the_clear_where_an_ipsec_policy_wants_esp() {
        let mut cluster = shared_cluster();
        let talk = converse(&mut cluster, Family::V4, Udp, BETWEEN_PODS).unwrap();
        for (direction, from, to) in [("out", &talk.client, &talk.server), ("in", &talk.server, &talk.client)]
        {
            await_bypass(&cluster, &talk, [true; 2]);
            let (host, tunnel) =
                (cluster.namespace_of(HOST), "src 0.0.0.0/0 dst 0.0.0.0/0 proto udp dport 8472");
            host.run(&format!("ip xfrm policy add {tunnel} dir {direction} tmpl proto esp mode transport"));
            await_silence(from, to);
            host.run("ip xfrm policy flush");
        }
    }

    #[test]
    fn a_congestion_mark_on_the_outer_header_reaches_the_pod() {
        let mut cluster = shared_cluster();
        let switch = "bridge own { chain own { type filter hook prerouting priority 0; ip ecn ect0 ip ecn set ce; }; }";
        let only_marked = |header: &str| {
            format!(
                "inet own {{ chain own {{ type filter hook input priority 0; meta l4proto udp {header} ecn != ce drop; }}; }}"
            )
        };
        for (family, header) in Family::BOTH.into_iter().zip(["ip", "ip6"]) {
            let talk = converse(&mut cluster, family, Udp, BETWEEN_PODS).unwrap();
            let set_ecn = if family == Family::V4 { Socket::set_tos_v4 } else { Socket::set_tclass_v6 };
            set_ecn(&talk.server, 0b10).unwrap();
            cluster.namespace_of(OUTSIDER).run(&format!("nft 'table {switch}'"));
            cluster.namespace_of(POD).run(&format!("nft 'table {}'", only_marked(header)));
            await_bypass(&cluster, &talk, [pops(family), true]);
            [OUTSIDER, POD].iter().for_each(|it| _ = cluster.namespace_of(*it).run("nft flush ruleset"));
        }
    }

    fn await_silence(from: &Socket, to: &Socket) {
        let (began, mut heard_at) = (Instant::now(), Instant::now());
        let [from, to] = [from, to].map(|socket| UdpSocket::from(socket.try_clone().unwrap()));
        let drain = |socket: &UdpSocket| {
            socket.set_nonblocking(true).unwrap();
            let count = std::iter::from_fn(|| socket.recv(&mut [0]).ok()).count();
            socket.set_nonblocking(false).unwrap();
            count
        };
        while heard_at.elapsed() < 2 * LONGEST_LEASE {
            assert!(began.elapsed() < TIMEOUT, "packets still pass");
            from.send(&[0]).and(to.send(&[0])).unwrap();
            thread::sleep(Duration::from_millis(5));
            drain(&from);
            if drain(&to) > 0 {
                heard_at = Instant::now();
            }
        }
    }
}
