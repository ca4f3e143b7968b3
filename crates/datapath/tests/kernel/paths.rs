//! `routingMode: auto`: the probes, and connections that keep to one path while each node chooses its own.

use std::time::Duration;

use bootlace_datapath::prober::Prober;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::network::Path;
use bootlace_model::probes::{Outcome, Probe, ProbePath, Transport};
use bootlace_model::settings::RoutingMode::Auto;

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::Conversation;
use crate::fixture::wait::eventually;
use crate::fixture::wiretap::Wiretap;
use crate::traffic::Access::{ClusterIp, Direct, NodePort};
use crate::traffic::{self, assert_it_carries_everything, converse};

const PROVEN: Option<Path> = Some(Path::NativeOrTunnel);

/// Every path from node 1 into node 2's pod CIDR.
const CROSSINGS: [traffic::Path; 5] = [
    (POD, Direct, FAR_POD, POD),
    (POD, ClusterIp, FAR_POD, POD),
    (HOST, Direct, FAR_POD, gateway_ip(1)),
    (HOST, ClusterIp, FAR_POD, gateway_ip(1)),
    (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1)),
];

/// How many packets each node has sent into its tunnel while `work` ran.
fn tunnelled(cluster: &Cluster, work: impl FnOnce()) -> [u64; 2] {
    let taps = [0, 1].map(|node| Wiretap::on(&cluster.nodes[node]));
    work();
    taps.map(|tap| tap.tunnel_packets().len() as u64)
}

fn open_all(cluster: &mut Cluster) -> Vec<(String, Conversation)> {
    let kinds = Family::BOTH.into_iter().flat_map(|family| [(family, Tcp), (family, Udp)]);
    let calls = kinds.flat_map(|kind| CROSSINGS.map(|path| (kind, path)));
    let open = |((family, protocol), path)| {
        (format!("{family} {protocol} {path:?}"), converse(cluster, family, protocol, path).unwrap())
    };
    calls.map(open).collect()
}

/// Both directions of each must use the tunnel, or neither.
#[track_caller]
fn assert_path(cluster: &Cluster, talks: &[(String, Conversation)], by_tunnel: bool) {
    // The first exchange tells the other end of a move.
    (0..2).for_each(|_| talks.iter().for_each(|(_, talk)| talk.exchange(100).unwrap()));
    for (name, talk) in talks {
        let packets = tunnelled(cluster, || (0..20).for_each(|_| talk.exchange(100).unwrap()));
        // Other connections' delayed acknowledgements are counted too.
        assert!(packets.iter().all(|count| (*count >= 20) == by_tunnel), "{name}: {packets:?}");
    }
}

#[test]
fn both_directions_stay_on_one_path_as_the_nodes_switch_paths() {
    let mut cluster = Cluster::new(Auto, Link::Ethernet, Family::V4);
    let mut on_the_tunnel = open_all(&mut cluster);
    for native in [0, 1] {
        cluster.nodes[native].prove(PROVEN);
        cluster.nodes[1 - native].prove(None);
        on_the_tunnel.extend(open_all(&mut cluster));
    }
    cluster.nodes[0].prove(PROVEN);
    assert_path(&cluster, &on_the_tunnel, true);

    let native = open_all(&mut cluster);
    assert_path(&cluster, &native, false);
    cluster.nodes[1].prove(None);
    assert_path(&cluster, &native, true);
    cluster.nodes[1].prove(PROVEN);
    assert_path(&cluster, &native, true);

    (0..2).for_each(|node| cluster.nodes[node].prove(Some(Path::Native)));
    drop(on_the_tunnel);
    assert_path(&cluster, &native, false);
}

#[test]
fn everything_is_carried_while_only_one_node_is_native() {
    let mut cluster = Cluster::new(Auto, Link::Tun, Family::V4);
    cluster.nodes[0].prove(PROVEN);
    assert_it_carries_everything(cluster);
}

#[track_caller]
pub fn assert_answered(cluster: &Cluster, probe: Probe) {
    let node = &cluster.nodes[0];
    let mut prober = node.namespace.enter(Prober::open).unwrap();
    prober.send(&node.maps, probe, (), Duration::ZERO);
    assert!(
        eventually(|| prober.take_outcomes(&node.maps, Duration::ZERO) == [((), Outcome::Answered)]),
        "{probe:?} is lost: {:?}",
        cluster.nodes.iter().map(|node| node.maps.drop_counts()).collect::<Vec<_>>()
    );
}

pub fn probes(family: Family, path: ProbePath) -> [Probe; 3] {
    let [source, destination] = [1, 2].map(|node| family.ip(gateway_ip(node)));
    [(Transport::Icmp, 1400), (Transport::Tcp, 0), (Transport::Udp, 1400)].map(|(transport, size)| Probe {
        transport,
        source,
        destination,
        path,
        size,
    })
}

#[test]
fn a_probe_is_answered_on_the_path_that_it_took() {
    for link in [Link::Ethernet, Link::Tun] {
        let mut cluster = Cluster::new(Auto, link, Family::V4);
        // Each node's choice in turn is the opposite of the probe's.
        for (proven, family) in
            [None, PROVEN].into_iter().flat_map(|it| Family::BOTH.map(|family| (it, family)))
        {
            (0..2).for_each(|node| cluster.nodes[node].prove(proven));
            let ways = [
                (ProbePath::Tunnel, true),
                (ProbePath::Native(family.ip(FAR_HOST)), false),
                (ProbePath::Routed, proven.is_none()),
            ];
            for (probe, by_tunnel) in
                ways.into_iter().flat_map(|(way, it)| probes(family, way).map(|probe| (probe, it)))
            {
                let packets = tunnelled(&cluster, || assert_answered(&cluster, probe));
                assert_eq!(packets, [u64::from(by_tunnel); 2], "{probe:?} with {proven:?}");
            }
            let [source, destination] = [HOST, FAR_HOST].map(|node| family.ip(node));
            assert_answered(&cluster, Probe { source, destination, ..probes(family, ProbePath::Routed)[0] });
        }
        assert_eq!(
            cluster
                .nodes
                .iter()
                .map(|node| node.maps.collect_conntrack_garbage().unwrap().entries)
                .sum::<u32>(),
            0
        );
    }
}
