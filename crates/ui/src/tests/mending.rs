//! When a red line turns normal.

use bootlace_flows::api::flow::{Endpoint, Flow};

use super::fixture::{call, denied, on_port, pod, reply};
use crate::clock::{MEMORY, Millis, now};
use crate::links::{QUIET, Tally};
use crate::traffic::{REPLAY, Traffic};

/// Of all links, a while after the flows arrived.
fn tally(flows: impl IntoIterator<Item = Flow>, later: Millis) -> Tally {
    let (mut traffic, flows) = (Traffic::default(), Vec::from_iter(flows));
    let arrival = now();
    // So that these are live flows, and not a replay.
    traffic.record(&Flow::default(), arrival - REPLAY);
    flows.iter().for_each(|flow| traffic.record(flow, arrival));
    sum(&mut traffic, arrival + later)
}

fn sum(traffic: &mut Traffic, now: Millis) -> Tally {
    let mut sum = Tally::default();
    traffic.links.advance(now);
    traffic.links.iter().for_each(|(_, tally)| sum.add(tally));
    sum
}

fn attempt() -> Flow {
    call("a/web", "a/db")
}

#[test]
fn a_drop_is_mended_by_a_later_success_of_its_kind_and_by_nothing_else() {
    let remote = Flow { destination: Some(Endpoint { node: "n2".into(), ..pod("a/db") }), ..attempt() };
    for (what, then, mends) in [
        ("the same connection", attempt(), true),
        ("the same without its Service", on_port(8080, attempt()), true),
        ("its start on the server's node", Flow { node_name: "n2".into(), ..remote.clone() }, true),
        ("its SYN-ACK", reply(true, remote.clone()), true),
        ("its start on the client's node", remote.clone(), false),
        ("a reset", reply(false, remote), false),
        ("another port", on_port(9090, attempt()), false),
        ("another client", call("a/cart", "a/db"), false),
        ("another backend of the Service", Flow { destination: Some(pod("a/canary")), ..attempt() }, false),
    ] {
        let Tally { drops, mended, latest_drop, .. } = tally([denied(attempt()), then], QUIET);
        assert_eq!((drops, mended), if mends { (0, 1) } else { (1, 0) }, "{what}");
        assert!(latest_drop.is_some());
    }
    assert_eq!(tally([denied(attempt()), attempt()], QUIET - 1).drops, 1, "it may be flapping");
    assert_eq!(tally([denied(attempt()), attempt(), denied(attempt())], QUIET).drops, 2);
    assert_eq!(tally([denied(attempt())], MEMORY).drops, 1);
    assert_eq!(tally([denied(attempt())], MEMORY + 1).drops, 0);
}

#[test]
fn a_service_is_mended_by_getting_a_backend() {
    let nobody = Endpoint { labels: vec!["reserved:unknown".into()], ..Endpoint::default() };
    let mut refused = Flow { destination: Some(nobody), ..denied(attempt()) };
    refused.l4 = on_port(80, attempt()).l4;
    refused.ip.as_mut().unwrap().destination = "10.43.0.9".into();
    let other_port = Flow { frontend: "10.43.0.9:443".into(), ..attempt() };
    assert_eq!(tally([refused.clone(), other_port], QUIET).drops, 1);
    assert_eq!(tally([refused, attempt()], QUIET).drops, 0);
}

#[test]
fn a_line_shows_the_drop_that_still_needs_mending_and_counts_a_whole_scan() {
    let to = |port| on_port(port, attempt());
    let partly = tally([denied(to(22)), denied(to(80)), to(80)], QUIET);
    assert_eq!((partly.drops, partly.mended, partly.latest_drop.unwrap().port), (1, 1, 22));
    assert_eq!(tally((1..=1000).map(|port| denied(to(port))), QUIET).drops, 1000);
}

#[test]
fn a_restart_does_not_make_old_drops_new() {
    let (mut traffic, flows) = (Traffic::default(), [denied(attempt()), attempt()]);
    let restart = now() + QUIET;
    flows.iter().for_each(|flow| traffic.record(flow, restart));
    assert_eq!((sum(&mut traffic, restart).drops, sum(&mut traffic, restart).mended), (0, 1));

    let (mut traffic, restart) = (Traffic::default(), restart + MEMORY);
    traffic.record(&flows[0], restart);
    assert_eq!(sum(&mut traffic, restart).drops, 0);
    // This one is live, from a node whose clock is behind.
    traffic.record(&flows[0], restart + REPLAY);
    assert_eq!(sum(&mut traffic, restart + REPLAY).drops, 1);
}
