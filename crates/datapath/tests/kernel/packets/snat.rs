//! Source NAT in the programs, for an outside client of a pod on another node.

use bootlace_datapath::layout::{
    FIRST_KERNEL_NAT_PORT, MARK_SEEN, MARK_SNAT_TO_GATEWAY, POOL_OVERFLOW, ct_entry,
};
use bootlace_model::net::Protocol::{Sctp, Tcp, Udp};

use super::*;
use crate::fixture::addresses::gateway_ip;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::{Packet, RST};

fn with_the_shortcut(test: impl Fn(&mut Bench) + Sync) {
    on_the_bench(|bench| {
        bench.node.maps.set_has_forward_rules(false).unwrap();
        PROTOCOLS.into_iter().for_each(|protocol| bench.serve(protocol, ANY_NODE_PORT, &[FAR_BACKEND]));
        test(bench);
    });
}

/// Returns the request as the client sends it, and as the backend gets it.
#[track_caller]
fn connect(bench: &mut Bench, client: SocketAddrV4) -> (Packet, Packet) {
    let request = Packet::first(Tcp, client, NODE_PORT);
    let outcome = bench.send(FromUplink, &request);
    assert!((1024..FIRST_KERNEL_NAT_PORT).contains(&outcome.source_port().into()));
    let translated = request.from(at(gateway_ip(1), outcome.source_port())).to(FAR_BACKEND);
    outcome.assert(Forwarded, &translated);
    (request, translated)
}

#[test]
fn tcp_bypasses_the_stack_both_ways_and_other_protocols_do_not() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        bench.expect(FromUplink, &translated.reply(), Forwarded, &request.reply());
        bench.expect(FromUplink, &request.next(), Forwarded, &translated.next());
        for protocol in [Udp, Sctp] {
            let request = Packet::first(protocol, OUTSIDE_CLIENT, NODE_PORT);
            bench.expect(FromUplink, &request, Passed(MARK_SNAT_TO_GATEWAY), &request.to(FAR_BACKEND));
        }
    });
}

#[test]
fn a_client_cannot_send_with_the_ttl_of_the_nodes_sockets() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        for (request, translated) in
            [(request.clone(), translated.clone()), (request.next(), translated.next())]
        {
            bench.expect(
                FromUplink,
                &Packet { ttl: 255, ..request },
                Forwarded,
                &Packet { ttl: 128, ..translated },
            );
        }
    });
}

#[test]
fn a_port_has_one_client_at_a_time_and_the_kernel_serves_the_next() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        bench.send(FromUplink, &request.with_flags(RST));
        assert_eq!(connect(bench, OUTSIDE_CLIENT).1, translated, "a closed connection has used up a port");

        // The same client port asks for the same port again.
        bench.serve(Tcp, at(ANY, 30_081), &[FAR_BACKEND]);
        let second = request.to(at(HOST, 30_081));
        bench.expect(FromUplink, &second, Passed(MARK_SNAT_TO_GATEWAY), &second.to(FAR_BACKEND));
        bench.expect(FromUplink, &translated.reply(), Forwarded, &request.reply());
    });
}

#[test]
fn a_connection_that_lost_its_port_in_the_overflow_map_cannot_reach_the_next_holders() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        // As when a client over its quota has had its reply entry evicted.
        let maps = &bench.node.maps;
        let mut entries = Vec::new();
        maps.conntrack.scan(|key, entry| entries.push((key, entry))).unwrap();
        for (key, entry) in entries {
            maps.conntrack.remove(&key);
            if key.destination_port == NODE_PORT.port().to_be() {
                maps.conntrack.set(&key, &ct_entry { pool: POOL_OVERFLOW as u8, ..entry }).unwrap();
            }
        }
        bench.serve(Tcp, at(ANY, 30_081), &[FAR_BACKEND]);
        bench.expect(FromUplink, &request.to(at(HOST, 30_081)), Forwarded, &translated);

        let reset = request.with_flags(RST);
        bench.expect(FromUplink, &reset, Passed(0), &reset);
    });
}

#[test]
fn errors_reach_the_other_end_from_the_address_that_it_knows() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        for (hook, reporter, verdict) in
            [(FromUplink, ROUTER, Forwarded), (ToUplink, HOST, Injected(MARK_SEEN))]
        {
            bench.expect(hook, &translated.too_big_for(reporter), verdict, &request.too_big_for(HOST));
            let for_the_backend = translated.reply().too_big_for(gateway_ip(1));
            bench.expect(hook, &request.reply().too_big_for(reporter), verdict, &for_the_backend);
        }
    });
}

#[test]
fn what_cannot_be_redirected_reaches_the_stack_translated() {
    with_the_shortcut(|bench| {
        let (request, translated) = connect(bench, OUTSIDE_CLIENT);
        for (input, output) in [(translated.reply(), request.reply()), (request.next(), translated.next())] {
            let (input, output) = (Packet { ttl: 1, ..input }, Packet { ttl: 1, ..output });
            bench.expect(FromUplink, &input, Injected(MARK_SEEN), &output);
        }
    });
}
