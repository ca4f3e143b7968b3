//! Translation to a backend, and back.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use bootlace_datapath::layout::{FIRST_KERNEL_NAT_PORT, MARK_MASQUERADE, MARK_SEEN, MARK_SNAT_TO_GATEWAY};
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Sctp, Tcp, Udp};
use bootlace_model::services::{Clients, Frontend, FrontendKey};

use super::*;
use crate::fixture::addresses::{FAR_HOST, InFamily, gateway_ip, pod};
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{PODS, on_the_bench};
use crate::fixture::node::backed_by;
use crate::fixture::packet::{Body, Packet};

#[test]
fn requests_reach_the_backend_and_replies_come_from_the_frontend() {
    let (pod, neighbour, masqueraded) = (FromPod(POD), FromPod(NEIGHBOUR), MARK_MASQUERADE | MARK_SEEN);
    let (host_backend, far_host_backend) = (at(HOST, 8080), at(FAR_HOST, 8080));
    // The request's hook, client, frontend, backend and verdict; then the reply's hook and verdict.
    let rows = [
        (pod, CLIENT, SERVICE, BACKEND, Delivered(NEIGHBOUR), neighbour, Delivered(POD)),
        (pod, CLIENT, NODE_PORT, BACKEND, Delivered(NEIGHBOUR), neighbour, Delivered(POD)),
        (pod, CLIENT, SERVICE, FAR_BACKEND, Forwarded, FromUplink, Delivered(POD)),
        (pod, CLIENT, SERVICE, host_backend, Passed(MARK_SEEN), ToPod(POD), Passed(0)),
        (pod, CLIENT, SERVICE, far_host_backend, Passed(masqueraded), ToPod(POD), Passed(0)),
        (FromUplink, OUTSIDE_CLIENT, NODE_PORT, BACKEND, Delivered(NEIGHBOUR), neighbour, Forwarded),
        (
            FromUplink,
            OUTSIDE_CLIENT,
            NODE_PORT,
            FAR_BACKEND,
            Passed(MARK_SNAT_TO_GATEWAY),
            ToUplink,
            Passed(0),
        ),
        (FromUplink, OUTSIDE_CLIENT, NODE_PORT, host_backend, Passed(MARK_SEEN), ToUplink, Passed(0)),
        (FromUplink, OUTSIDE_CLIENT, NODE_PORT, far_host_backend, Passed(masqueraded), ToUplink, Passed(0)),
        (ToUplink, at(HOST, 700), SERVICE, far_host_backend, Injected(MARK_SEEN), FromUplink, Injected(0)),
    ];
    on_the_bench(|bench| {
        for (protocol, row) in PROTOCOLS.into_iter().flat_map(|protocol| rows.map(|row| (protocol, row))) {
            let (entry, client, frontend, backend, verdict, reply_entry, reply_fate) = row;
            bench.flush_conntrack();
            bench.serve(protocol, SERVICE, &[backend]);
            bench.serve(protocol, ANY_NODE_PORT, &[backend]);
            let first = Packet::first(protocol, client, frontend);
            for request in [first.clone(), first.next()] {
                bench.expect(entry, &request, verdict, &request.to(backend));
                bench.expect(reply_entry, &request.to(backend).reply(), reply_fate, &request.reply());
            }
        }
    });
}

#[test]
fn the_host_reaches_a_pod_from_the_gateway_ip_and_a_port_below_the_kernels() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            bench.serve(protocol, SERVICE, &[BACKEND]);
            let request = Packet::first(protocol, HOST_CLIENT, SERVICE);
            let outcome = bench.send(ToUplink, &request);
            assert!((1024..FIRST_KERNEL_NAT_PORT).contains(&outcome.source_port().into()));
            let translated = request.from(at(gateway_ip(1), outcome.source_port())).to(BACKEND);
            outcome.assert(Injected(MARK_SEEN), &translated);
            bench.expect(FromPod(NEIGHBOUR), &translated.reply(), Injected(0), &request.reply());
        }
    });
}

/// One port in 31,744 is the tunnel's, so these draws would meet it 49 times in 50.
#[test]
fn snat_never_picks_the_tunnel_port() {
    on_the_bench(|bench| {
        bench.serve(Protocol::Udp, SERVICE, &[at(crate::fixture::addresses::FAR_HOST, 53)]);
        // The table is too small to remember a port until its next turn.
        let from_port = |port| Packet::first(Protocol::Udp, at(HOST, port), SERVICE).encode(bench.family);
        let requests: Vec<_> = (40_000..50_000).map(from_port).collect();
        for request in requests.iter().cycle().take(if is_emulated() { 100 } else { 62_500 }) {
            let port = bench.send_bytes(ToUplink, request).unwrap().source_port();
            assert_ne!(port, bench.node.settings.tunnel_port);
        }
    });
}

#[test]
fn a_hairpin_connection_has_the_service_as_its_source() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            bench.serve(protocol, SERVICE, &[at(POD, 8080)]);
            let request = Packet::first(protocol, CLIENT, SERVICE);
            let turned = request.from(at(CLUSTER_IP, CLIENT.port())).to(at(POD, 8080));
            bench.expect(FromPod(POD), &request, Delivered(POD), &turned);
            bench.expect(FromPod(POD), &turned.reply(), Delivered(POD), &request.reply());
        }
    });
}

#[test]
fn one_client_port_reaches_one_backend_by_two_frontends_and_directly() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            let targets = [SERVICE, at(CLUSTER_IP, 81), BACKEND];
            targets[..2].iter().for_each(|frontend| bench.serve(protocol, *frontend, &[BACKEND]));
            let requests = targets.map(|target| Packet::first(protocol, CLIENT, target));
            let ports = requests.each_ref().map(|request| bench.send(FromPod(POD), request).source_port());
            assert_eq!((ports[0], HashSet::from(ports).len()), (CLIENT.port(), 3), "{ports:?}");

            for (request, port) in requests.iter().map(Packet::next).zip(ports) {
                let translated = request.from(at(POD, port)).to(BACKEND);
                bench.expect(FromPod(POD), &request, Delivered(NEIGHBOUR), &translated);
                bench.expect(FromPod(NEIGHBOUR), &translated.reply(), Delivered(POD), &request.reply());
            }
        }
    });
}

#[test]
fn checksums_hold_at_every_size_and_behind_extensions() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            bench.serve(protocol, SERVICE, &[BACKEND]);
            let sizes = (0..40).chain([243, 244, 255, 256, 1011, 1012, 1399, 2047, 3000]);
            for (payload, extensions) in sizes.zip((0..=4).cycle()) {
                let request = Packet { payload, extensions, ..Packet::first(protocol, CLIENT, SERVICE) };
                bench.expect(FromPod(POD), &request, Delivered(NEIGHBOUR), &request.to(BACKEND));
            }
        }
    });
}

#[test]
fn a_udp_checksum_is_zero_afterwards_only_if_it_was_before() {
    on_the_bench(|bench| {
        bench.serve(Udp, SERVICE, &[BACKEND]);
        let unchecked = Packet::new(CLIENT, SERVICE, Body::Udp { checksummed: false });
        bench.expect(FromPod(POD), &unchecked, Delivered(NEIGHBOUR), &unchecked.to(BACKEND));

        // From this port the translated packet sums to zero, which UDP sends as all ones.
        let checksum_from = |port| {
            let bytes =
                Packet { payload: 0, ..Packet::first(Udp, at(POD, port), BACKEND) }.encode(bench.family);
            u16::from_be_bytes(*bytes.last_chunk().unwrap())
        };
        let port = checksum_from(0);
        assert_eq!(checksum_from(port), 0xffff);
        let request = Packet { payload: 0, ..Packet::first(Udp, at(POD, port), SERVICE) };
        bench.expect(FromPod(POD), &request, Delivered(NEIGHBOUR), &request.to(BACKEND));
    });
}

#[test]
fn a_service_that_cannot_serve_rejects_or_drops() {
    on_the_bench(|bench| {
        let (family, restricted) = (bench.family, at(CLUSTER_IP, 81));
        bench.serve(Tcp, SERVICE, &[]);
        bench.node.serve(FrontendKey { address: family.ip(CLUSTER_IP), port: None }, &Frontend::default());
        let source_ranges = Some(vec![family.ip(POD).into()]);
        bench.serve_as(Tcp, restricted, &Frontend { source_ranges, ..backed_by(family, &[BACKEND]) });
        let local_only = Frontend { outside_backends: Some(vec![]), ..backed_by(family, &[FAR_BACKEND]) };
        bench.serve_as(Tcp, ANY_NODE_PORT, &local_only);

        for (hook, protocol, client, frontend, verdict) in [
            (FromPod(POD), Tcp, CLIENT, SERVICE, Rejected("no_backend")),
            (ToUplink, Tcp, HOST_CLIENT, SERVICE, Rejected("no_backend")),
            (FromPod(POD), Udp, CLIENT, SERVICE, Rejected("undefined_port")),
            (FromPod(POD), Sctp, CLIENT, at(CLUSTER_IP, 82), Rejected("undefined_port")),
            (FromPod(POD), Tcp, CLIENT, restricted, Delivered(NEIGHBOUR)),
            (ToUplink, Tcp, HOST_CLIENT, restricted, Dropped("source_range")),
            (FromUplink, Tcp, OUTSIDE_CLIENT, restricted, Dropped("source_range")),
            (FromPod(POD), Tcp, CLIENT, NODE_PORT, Forwarded),
            (FromUplink, Tcp, OUTSIDE_CLIENT, NODE_PORT, Dropped("no_local_backend")),
        ] {
            let outcome = bench.send(hook, &Packet::first(protocol, client, frontend));
            assert_eq!(outcome.verdict, verdict, "{family} {protocol} {client} to {frontend}");
        }
    });
}

#[test]
fn a_frontend_for_one_scope_does_not_translate_the_other() {
    let external = at(Ipv4Addr::new(203, 0, 113, 1), 80);
    on_the_bench(|bench| {
        for (clients, protocol) in [Clients::Inside, Clients::Outside]
            .into_iter()
            .flat_map(|it| PROTOCOLS.map(|protocol| (it, protocol)))
        {
            bench.flush_conntrack();
            bench.serve_as(protocol, external, &Frontend { clients, ..backed_by(bench.family, &[BACKEND]) });
            for (hook, client, side) in [
                (FromPod(POD), CLIENT, Clients::Inside),
                (ToUplink, HOST_CLIENT, Clients::Inside),
                (FromUplink, OUTSIDE_CLIENT, Clients::Outside),
            ] {
                let request = Packet::first(protocol, client, external);
                let is_translated = bench.send(hook, &request).bytes != request.encode(bench.family);
                assert_eq!(is_translated, side == clients, "{protocol} at {hook:?} to {clients:?}");
            }
        }
    });
}

#[test]
fn no_packet_reaches_a_host_port_on_loopback() {
    let loopback = at(Ipv4Addr::LOCALHOST, 80);
    on_the_bench(|bench| {
        // Its IPv6 counterpart is not a loopback address.
        bench.family = Family::V4;
        bench.serve(Tcp, loopback, &[BACKEND]);
        let request = Packet::first(Tcp, OUTSIDE_CLIENT, loopback);
        bench.expect(FromUplink, &request, Passed(0), &request);
    });
}

#[test]
fn connections_spread_over_all_backends_unless_affinity_holds_them() {
    on_the_bench(|bench| {
        let backends = PODS.map(|number| at(pod(1, number), 8080));
        for (affinity_seconds, first_port, chosen) in [(None, 1000, backends.len()), (Some(600), 2000, 1)] {
            let frontend = Frontend { affinity_seconds, ..backed_by(bench.family, &backends) };
            bench.serve_as(Tcp, ANY_NODE_PORT, &frontend);
            let dial =
                |port| bench.send(FromUplink, &Packet::first(Tcp, at(OUTSIDER, port), NODE_PORT)).verdict;
            let verdicts: HashSet<_> = (first_port..first_port + 200).map(dial).collect();
            assert_eq!(verdicts.len(), chosen, "{verdicts:?}");
        }
    });
}

#[test]
fn a_node_port_leaves_the_hosts_own_replies_alone() {
    on_the_bench(|bench| {
        for protocol in PROTOCOLS {
            bench.serve(protocol, ANY_NODE_PORT, &[BACKEND]);
            let request = Packet::first(protocol, NODE_PORT, at(OUTSIDER, 53));
            bench.expect(ToUplink, &request, Passed(0), &request);
            bench.expect(FromUplink, &request.reply(), Passed(0), &request.reply());
        }
    });
}
