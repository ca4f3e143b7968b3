//! What is kept, and for how long.

use std::time::{Duration, Instant};

use super::fixture::{call, denied, traffic};
use crate::text::text;
use crate::traffic::{Filter, MEMORY, MOST_DENIED, MOST_FORWARDED, MOST_LINKS, Traffic};
use bootlace_flows::api::flow::Flow;

fn matching(traffic: &Traffic, filter: Filter) -> usize {
    traffic.table(&filter).matching
}

#[test]
fn a_flood_is_bounded_and_pushes_out_no_drop() {
    let flood = (0..MOST_LINKS + 500).map(|number| call(&format!("jobs/job-{number}"), "shop/db"));
    let mut traffic = traffic([denied(call("shop/cart", "shop/db"))].into_iter().chain(flood));
    assert!(traffic.links().count() <= MOST_LINKS && traffic.is_crowded(Instant::now()));
    assert!(traffic.links().any(|(_, tally)| tally.drops == 1));
    assert_eq!(matching(&traffic, Filter::default()), MOST_FORWARDED + 1);
    assert_eq!(matching(&traffic, Filter { text: "cart".into(), ..Filter::default() }), 1);

    let drop = denied(call("shop/cart", "shop/db"));
    (0..MOST_DENIED).for_each(|_| traffic.record(&drop, Instant::now()));
    assert_eq!(matching(&traffic, Filter::default()), MOST_FORWARDED + MOST_DENIED);
}

#[test]
fn a_mended_link_loses_its_drops_in_time() {
    let (mut traffic, start) = (Traffic::default(), Instant::now());
    traffic.record(&denied(call("shop/cart", "shop/db")), start);
    traffic.record(&call("shop/cart", "shop/db"), start + MEMORY);
    let mut drops_at = |now| {
        traffic.expire(now);
        traffic.links().map(|(_, tally)| tally.drops).collect::<Vec<_>>()
    };
    assert_eq!(drops_at(start + MEMORY), [1, 0]);
    assert_eq!(drops_at(start + MEMORY + Duration::from_secs(1)), [0]);
}

#[test]
fn the_tables_filters_combine() {
    let traffic = traffic([
        call("shop/web", "shop/cart"),
        denied(call("shop/cart", "data/db")),
        call("jobs/backup", "data/db"),
        Flow::default(),
    ]);
    for (query, expected) in [
        ("", 4),
        ("namespace=data", 2),
        ("namespace=data&verdict=dropped", 1),
        ("protocol=TCP", 3),
        ("protocol=UDP", 0),
        ("text=CART+ingress", 1),
        ("text=10.42.0.7:8080", 3),
        ("from=workload/shop/cart", 2),
        ("from=workload/shop/cart&to=service/data/db", 1),
        ("from=service/data/db&to=workload/shop/cart", 0),
        ("from=namespace/jobs/jobs&to=namespace/data/data", 1),
    ] {
        let filter = axum::extract::Query::try_from_uri(&format!("/?{query}").parse().unwrap()).unwrap().0;
        assert_eq!(matching(&traffic, filter), expected, "{query}");
    }
}

#[test]
fn text_is_cut_and_hides_nothing() {
    assert_eq!(text("\"größe\" \u{202e}gpj\n"), r#""größe" \u{202e}gpj\n"#);
    assert_eq!(text(&"é".repeat(9999)), "é".repeat(256) + "…");
}
