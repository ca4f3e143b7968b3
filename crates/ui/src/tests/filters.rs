//! Which flows a filter finds.

use axum::extract::Query;
use bootlace_flows::api::flow::{Endpoint, Flow, Http, Layer7, layer7};

use super::fixture::{call, denied, on_port, pod, reply, traffic};
use crate::traffic::Traffic;

/// The rows' positions among the flows, from 1.
fn found(traffic: &Traffic, query: &str) -> Vec<u64> {
    let filter = Query::try_from_uri(&format!("/?{query}").parse().unwrap()).unwrap().0;
    traffic.table(&filter).rows.iter().rev().map(|row| row.id).collect()
}

#[test]
fn the_filters_combine() {
    let traffic = traffic([
        call("shop/web", "shop/cart"),
        denied(call("shop/cart", "data/db")),
        call("jobs/backup", "data/db"),
        Flow::default(),
    ]);
    for (query, expected) in [
        ("", &[1, 2, 3, 4][..]),
        ("namespace=data", &[2, 3]),
        ("namespace=data&verdict=dropped", &[2]),
        ("protocol=TCP", &[1, 2, 3]),
        ("protocol=UDP", &[]),
        ("text=CART+ingress", &[2]),
        ("from=workload/shop/cart", &[1, 2]),
        ("from=workload/shop/cart&to=service/data/db", &[2]),
        ("from=service/data/db&to=workload/shop/cart", &[]),
        ("from=namespace/jobs/jobs&to=namespace/data/data", &[3]),
    ] {
        assert_eq!(found(&traffic, query), expected, "{query}");
    }
}

#[test]
fn ports_and_addresses_match_exactly() {
    let first =
        Flow { destination: Some(Endpoint { node: "n2".into(), ..pod("a/db") }), ..call("a/web", "a/db") };
    let on_the_servers_node = Flow { node_name: "n2".into(), ..on_port(8080, first.clone()) };
    let other = |port, address: &str| {
        let mut flow = on_port(port, call("a/app-80", "a/db"));
        flow.ip.as_mut().unwrap().destination = address.into();
        flow
    };
    let response = Flow {
        l7: Some(Layer7 {
            record: Some(layer7::Record::Http(Http { code: 404, ..Http::default() })),
            ..Layer7::default()
        }),
        summary: "HTTP/1.1 404 (GET /80) in 80.0ms".into(),
        ..reply(true, other(8081, "10.42.0.80"))
    };
    let traffic =
        traffic([first, on_the_servers_node, other(8080, "10.42.0.70"), other(80, "fd00::7"), response]);
    for (text, expected) in [
        ("80", &[1, 2, 4][..]),
        (":80", &[1, 2, 4]),
        ("8080", &[1, 2, 3]),
        ("8080/TCP", &[1, 2, 3]),
        ("8080/udp", &[]),
        ("8081", &[5]),
        ("404", &[5]),
        ("10.43.0.9", &[1, 2]),
        ("10.43.0.9:80", &[1, 2]),
        ("10.43.0.9:8080", &[]),
        ("10.42.0.7", &[1, 2]),
        ("10.42.0.64/26", &[3, 5]),
        ("FD00:0::7", &[4]),
        ("[fd00::7]:80", &[4]),
        ("app-80", &[3, 4, 5]),
    ] {
        assert_eq!(found(&traffic, &format!("text={text}")), expected, "{text}");
    }
}
