//! What the map draws.

use super::fixture::{call, crowd, denied, on_port, pod, reply, traffic};
use crate::clock::now;
use crate::curves::Frame;
use crate::layout::{Drawing, Shape};
use crate::map::{Graph, Index, READABLE, Scope};
use bootlace_flows::api::flow::{Endpoint, Flow, Layer4, layer4};

/// Each line as `from > to: connections, drops`.
fn lines(flows: impl IntoIterator<Item = Flow>, scope: &Scope) -> Vec<String> {
    let edges = Graph::new(&traffic(flows), scope, now()).edges.into_iter();
    edges
        .map(|edge| format!("{} > {}: {}, {}", edge.from, edge.to, edge.tally.connections, edge.tally.drops))
        .collect()
}

fn of(namespace: &str) -> Scope {
    Scope { namespace: namespace.into(), ..Scope::default() }
}

#[test]
fn a_connection_seen_on_two_nodes_and_in_both_directions_is_one() {
    let first =
        Flow { destination: Some(Endpoint { node: "n2".into(), ..pod("a/db") }), ..call("a/web", "a/db") };
    let second = Flow { node_name: "n2".into(), destination_service: None, ..first.clone() };
    let reply = Flow {
        is_reply: Some(true),
        source: first.destination.clone(),
        destination: first.source.clone(),
        source_service: first.destination_service.clone(),
        node_name: "n1".into(),
        ..Flow::default()
    };
    assert_eq!(
        lines([first.clone(), second.clone(), reply], &of("a")),
        ["service/a/db > workload/a/db: 1, 0", "workload/a/web > service/a/db: 1, 0"]
    );
    assert_eq!(
        lines([first, denied(second)], &of("a")),
        ["service/a/db > workload/a/db: 1, 1", "workload/a/web > service/a/db: 1, 1"]
    );
}

#[test]
fn a_connection_from_outside_counts_once_whichever_node_it_enters_by() {
    let entering = Flow { source: None, node_name: "n2".into(), ..call("a/nobody", "a/web") };
    let gateway = Endpoint { node: "n2".into(), ..Endpoint::default() };
    let mut from_n2 = Flow { source: Some(gateway), ..on_port(8080, call("a/nobody", "a/web")) };
    from_n2.ip.as_mut().unwrap().source = "10.42.1.1".into();
    let masqueraded = Flow { forwarded_by_peer: true, ..from_n2.clone() };
    let by_dsr = Flow { node_name: "n1".into(), ..entering.clone() };

    let scope = Scope { chatter: true, ..of("a") };
    let once = ["clients//Outside clients > service/a/web: 1, 0", "service/a/web > workload/a/web: 1, 0"];
    for second in [masqueraded, by_dsr] {
        // The nodes' clocks decide the order.
        assert_eq!(lines([entering.clone(), second.clone()], &scope), once);
        assert_eq!(lines([second, entering.clone()], &scope), once);
    }
    assert_eq!(lines([from_n2], &scope), ["nodes//Nodes > workload/a/web: 1, 0"]);
}

#[test]
fn a_box_lists_only_the_ports_that_it_is_known_to_serve() {
    let to = |port| on_port(port, call("a/web", "a/db"));
    let closed = (1..40).flat_map(|port| [to(port), reply(false, to(port))]);
    let blocked = (40..80).map(|port| denied(to(port)));
    let open = [10250, 5432].into_iter().flat_map(|port| [to(port), reply(true, to(port))]);
    let datagram = |port, flow| {
        let ports = bootlace_flows::api::flow::Ports { source_port: 40000, destination_port: port };
        Flow { l4: Some(Layer4 { protocol: Some(layer4::Protocol::Udp(ports)) }), ..flow }
    };
    let udp = [datagram(7, to(7)), datagram(8125, call("a/web", "a/db"))];
    let graph = Graph::new(&traffic(closed.chain(blocked).chain(open).chain(udp)), &of("a"), now());
    let served: Vec<_> = graph.boxes.iter().flat_map(|tile| &tile.serves).map(ToString::to_string).collect();
    assert_eq!(served, ["5432/TCP", "8125/UDP", "10250/TCP"]);
}

#[test]
fn a_service_without_backends_ends_the_line() {
    let nobody = Endpoint { labels: vec!["reserved:unknown".into()], ..Endpoint::default() };
    let refused = Flow { destination: Some(nobody), ..denied(call("a/web", "a/db")) };
    assert_eq!(lines([refused], &of("a")), ["workload/a/web > service/a/db: 0, 1"]);
}

#[test]
fn outside_addresses_share_a_box_unless_they_have_a_name() {
    let leaving = Flow { destination: None, destination_service: None, ..call("a/web", "a/db") };
    let named = Flow { destination_names: vec!["pay.example.".into()], ..leaving.clone() };
    let arriving = Flow { source: None, destination_service: None, ..call("a/db", "a/web") };
    let expected = [
        "clients//Outside clients > workload/a/web: 1, 0",
        "workload/a/web > name//pay.example: 1, 0",
        "workload/a/web > world//Outside addresses: 1, 0",
    ];
    assert_eq!(lines([leaving, named, arriving], &of("a")), expected);
}

#[test]
fn lookups_and_probes_are_drawn_on_request_or_when_dropped() {
    let mut lookup = call("a/web", "kube-system/dns");
    let ports = bootlace_flows::api::flow::Ports { source_port: 40000, destination_port: 53 };
    lookup.l4.as_mut().unwrap().protocol = Some(layer4::Protocol::Udp(ports));
    let probe =
        Flow { source: Some(Endpoint { node: "n1".into(), ..Endpoint::default() }), ..call("a/db", "a/web") };
    for flow in [lookup, probe] {
        assert_eq!(lines([flow.clone()], &of("a")).len(), 0);
        assert_eq!(lines([flow.clone()], &Scope { chatter: true, ..of("a") }).len(), 2);
        assert_eq!(lines([denied(flow)], &of("a")).len(), 2);
    }
}

#[test]
fn a_large_cluster_is_drawn_as_its_namespaces() {
    let graph = Graph::new(&traffic(crowd(10)), &Scope::default(), now());
    assert_eq!(graph.boxes.iter().map(|tile| tile.workloads).collect::<Vec<_>>(), [20; 10]);
    let red = graph.edges.iter().filter(|edge| edge.tally.drops > 0).map(|edge| (&*edge.from, &*edge.to));
    assert_eq!(red.collect::<Vec<_>>(), [("namespace/team-7/team-7", "namespace/team-9/team-9")]);
}

#[test]
fn a_large_namespace_keeps_its_drops_and_every_workload_can_be_reached() {
    let traffic = traffic(crowd(1));
    let graph = Graph::new(&traffic, &of("team-0"), now());
    assert!(graph.boxes.len() <= READABLE.boxes && graph.edges.len() <= READABLE.lines);
    assert_eq!(graph.boxes.len() + graph.folded[0], 399);
    assert!(graph.boxes.iter().any(|tile| tile.refused == 1 && tile.place.name == "app-199"));

    let index = Index::new(&traffic, &of("team-0"));
    assert_eq!((index.workloads.len(), &*index.workloads[0].place.name), (200, "app-150"));
    for entry in index.workloads.iter().step_by(7) {
        let graph = Graph::new(&traffic, &Scope { focus: entry.place.id.clone(), ..of("team-0") }, now());
        assert!(graph.boxes.iter().any(|tile| tile.place == entry.place));
    }
}

/// The level stretches of a path, as frames without height. Its curves lie where no box is.
fn stretches(path: &str) -> Vec<Frame> {
    let (mut stretches, mut at) = (Vec::new(), [0.0; 2]);
    for command in path.replace('H', "\nH").replace('C', "\nC").lines() {
        match command[1..].split(' ').map(|number| number.parse().unwrap()).collect::<Vec<f64>>()[..] {
            [x] => {
                stretches.push([x.min(at[0]), at[1], (x - at[0]).abs(), 0.0]);
                at[0] = x;
            }
            [.., x, y] => at = [x, y],
            [] => unreachable!(),
        }
    }
    stretches
}

#[test]
fn in_any_graph_no_box_lies_on_another_or_on_a_line() {
    let overlap = |a: &Frame, b: &Frame| {
        (0..2).all(|axis| a[axis] + 1.0 < b[axis] + b[axis + 2] && b[axis] + 1.0 < a[axis] + a[axis + 2])
    };
    let mut random = fastrand::Rng::with_seed(1);
    for size in 0..40 {
        let flows = (0..size).map(|_| {
            let [client, server] = [(); 2].map(|()| format!("a/{}", "w".repeat(random.usize(1..=size))));
            let flow = call(&client, &server);
            if random.bool() { flow } else { Flow { destination_service: None, ..flow } }
        });
        let graph = Graph::new(&traffic(flows), &of("a"), now());
        let Drawing { frames, paths, .. } = Shape::of(&graph).draw().unwrap();
        assert_eq!((frames.len(), paths.len()), (graph.boxes.len(), graph.edges.len()));
        let all: Vec<_> = paths.iter().flat_map(|path| stretches(path)).chain(frames.clone()).collect();
        for frame in &frames {
            let touching: Vec<_> = all.iter().filter(|other| overlap(frame, other)).collect();
            assert_eq!(touching, [frame], "{size} flows");
        }
    }
}
