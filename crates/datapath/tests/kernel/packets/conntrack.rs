//! Conntrack: how long a connection keeps its backend.

use bootlace_datapath::layout::MARK_MASQUERADE;
use bootlace_model::net::Protocol::{Tcp, Udp};

use super::*;
use crate::fixture::addresses::InFamily;
use crate::fixture::bench::Hook::*;
use crate::fixture::bench::Verdict::*;
use crate::fixture::bench::{Bench, on_the_bench};
use crate::fixture::packet::{ACK, Body, FIN, Packet, RST};

/// Opens a connection from `client` through `SERVICE` to `BACKEND`, and returns its next request.
pub fn connect(bench: &mut Bench, protocol: Protocol, client: SocketAddrV4) -> Packet {
    bench.serve(protocol, SERVICE, &[BACKEND]);
    let first = Packet::first(protocol, client, SERVICE);
    assert_carried(bench, &first);
    assert_carried(bench, &first.next());
    first.next()
}

/// Sends `request`, and a reply to it.
#[track_caller]
pub fn assert_carried(bench: &mut Bench, request: &Packet) {
    bench.expect(FromPod(POD), request, Delivered(NEIGHBOUR), &request.to(BACKEND));
    bench.expect(FromPod(NEIGHBOUR), &request.to(BACKEND).reply(), Delivered(POD), &request.reply());
}

#[test]
fn segments_out_of_window_and_resets_are_translated_like_any_other() {
    on_the_bench(|bench| {
        let request = connect(bench, Tcp, CLIENT);
        for (flags, sequence) in [(ACK, 0x8000_0000), (RST, 0x8000_0000), (ACK, 3), (RST | ACK, 3)] {
            let reply = Packet::new(BACKEND, CLIENT, Body::Tcp { flags, sequence });
            bench.expect(FromPod(NEIGHBOUR), &reply, Delivered(POD), &reply.from(SERVICE));
            bench.expect(
                FromPod(POD),
                &request.with_flags(flags),
                Delivered(NEIGHBOUR),
                &request.with_flags(flags).to(BACKEND),
            );
        }
    });
}

#[test]
fn a_connection_survives_a_reset_that_its_ends_ignore() {
    on_the_bench(|bench| {
        let request = connect(bench, Tcp, CLIENT);
        bench.send(FromPod(POD), &request.with_flags(RST));
        assert_carried(bench, &request);
        bench.age_conntrack(3600);
        assert_carried(bench, &request);
    });
}

#[test]
fn tcp_keeps_its_backend_until_the_port_is_used_again() {
    on_the_bench(|bench| {
        let request = connect(bench, Tcp, CLIENT);
        bench.serve(Tcp, SERVICE, &[FAR_BACKEND]);
        assert_carried(bench, &request);
        assert_carried(bench, &request.with_flags(FIN | ACK));

        let again = Packet::first(Tcp, CLIENT, SERVICE);
        bench.expect(FromPod(POD), &again, Forwarded, &again.to(FAR_BACKEND));
    });
}

#[test]
fn udp_follows_every_change_to_its_service() {
    on_the_bench(|bench| {
        let datagram = Packet::first(Udp, CLIENT, SERVICE);
        let assert_untranslated = |bench: &mut Bench| {
            bench.expect(FromPod(POD), &datagram, Passed(MARK_MASQUERADE), &datagram);
        };
        assert_untranslated(bench);
        connect(bench, Udp, CLIENT);

        // Its backend stays while it is among them.
        for others in 1..20 {
            let backends: Vec<_> =
                (0..others).map(|port| at(FAR_POD, 9000 + port)).chain([BACKEND]).collect();
            bench.serve(Udp, SERVICE, &backends);
            assert_carried(bench, &datagram);
        }
        bench.serve(Udp, SERVICE, &[FAR_BACKEND]);
        bench.expect(FromPod(POD), &datagram, Forwarded, &datagram.to(FAR_BACKEND));
        bench.serve(Udp, SERVICE, &[]);
        assert_eq!(bench.send(FromPod(POD), &datagram).verdict, Rejected("no_backend"));
        connect(bench, Udp, CLIENT);
        bench.withdraw(Udp, SERVICE);
        assert_untranslated(bench);
    });
}

#[test]
fn each_kind_of_entry_expires_at_its_timeout_and_is_collected() {
    type Scenario = fn(&mut Bench);
    let scenarios: [(&str, Protocol, u32, Scenario); 7] = [
        ("unanswered", Tcp, 30, |bench| _ = bench.send(FromPod(POD), &Packet::first(Tcp, CLIENT, SERVICE))),
        ("connected", Tcp, 5 * 86_400, |bench| _ = connect(bench, Tcp, CLIENT)),
        ("half closed", Tcp, 3600, |bench| {
            let fin = connect(bench, Tcp, CLIENT).with_flags(FIN | ACK);
            bench.send(FromPod(POD), &fin);
        }),
        ("closed", Tcp, 10, |bench| {
            let fin = connect(bench, Tcp, CLIENT).with_flags(FIN | ACK);
            bench.send(FromPod(POD), &fin);
            bench.send(FromPod(NEIGHBOUR), &fin.from(BACKEND).to(CLIENT));
        }),
        ("reset", Tcp, 10, |bench| {
            let reset = connect(bench, Tcp, CLIENT).with_flags(RST);
            bench.send(FromPod(POD), &reset);
        }),
        ("one datagram", Udp, 30, |bench| _ = bench.send(FromPod(POD), &Packet::first(Udp, CLIENT, SERVICE))),
        ("a stream of datagrams", Udp, 180, |bench| {
            let datagram = connect(bench, Udp, CLIENT);
            bench.age_conntrack(5);
            assert_carried(bench, &datagram);
        }),
    ];
    on_the_bench(|bench| {
        for (name, protocol, timeout, scenario) in scenarios {
            bench.serve(protocol, SERVICE, &[BACKEND]);
            scenario(bench);
            // An ICMP error is translated only while the entry lives, and does not refresh it.
            let probe = Packet::first(protocol, SERVICE, CLIENT).too_big_for(POD);
            for (seconds, alive) in [(timeout - 8, true), (9, false)] {
                bench.age_conntrack(seconds);
                assert_eq!(bench.send(FromPod(POD), &probe).verdict == Delivered(NEIGHBOUR), alive, "{name}");
                let left = bench.node.maps.collect_conntrack_garbage().unwrap().entries as usize;
                assert_eq!((left, bench.conntrack_entries()), if alive { (2, 2) } else { (0, 0) }, "{name}");
            }
        }
    });
}

/// Hooks are replaced one at a time, so a request and its reply may meet different programs.
#[test]
fn a_resized_conntrack_table_inherits_every_connection() {
    Bench::new().run(|bench| {
        let mut requests = vec![connect(bench, Tcp, CLIENT)];
        let mut openers = (40_001..).map(|port| Packet::first(Tcp, at(POD, port), SERVICE));
        bench.node.settings.bpf.flows += 1024;
        bench.upgrade(|bench, incoming| {
            let [by_outgoing, by_incoming, unseen] = std::array::from_fn(|_| openers.next().unwrap());
            assert_carried(bench, &by_outgoing);
            bench.using(incoming, |bench| assert_carried(bench, &by_incoming));
            assert_carried(bench, &unseen);

            bench.withdraw(Tcp, SERVICE);
            bench.using(incoming, |bench| assert_carried(bench, &by_outgoing.next()));
            assert_carried(bench, &by_incoming.next());
            bench.serve(Tcp, SERVICE, &[BACKEND]);
            requests.extend([by_outgoing, by_incoming, unseen].map(|opener| opener.next()));
        });

        bench.withdraw(Tcp, SERVICE);
        requests.iter().for_each(|request| assert_carried(bench, request));
        let pins = std::fs::read_dir(bench.node.bpffs.root().join("maps")).unwrap();
        let tables =
            pins.filter(|pin| pin.as_ref().unwrap().file_name().to_string_lossy().starts_with("flows-"));
        assert_eq!(tables.count(), 1, "the old table is still pinned");
    });
}

#[test]
fn a_reused_address_inherits_no_conntrack_entry() {
    on_the_bench(|bench| {
        connect(bench, Tcp, CLIENT);
        let forget = |pod| bench.node.maps.flush_conntrack_of(&[bench.family.ip(pod)].into()).unwrap();
        forget(FAR_POD);
        assert_eq!(bench.conntrack_entries(), 2);
        forget(NEIGHBOUR);
        assert_eq!(bench.conntrack_entries(), 0);
    });
}
