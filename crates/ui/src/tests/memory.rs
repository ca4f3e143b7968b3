//! What is kept, and for how long.

use super::fixture::{call, denied, traffic};
use crate::clock::now;
use crate::filter::Filter;
use crate::links::MOST_LINKS;
use crate::text::text;
use crate::traffic::{MOST_DENIED, MOST_FORWARDED, Traffic};

fn matching(traffic: &Traffic, filter: Filter) -> usize {
    traffic.table(&filter).matching
}

#[test]
fn a_flood_is_bounded_and_pushes_out_no_drop() {
    let flood = (0..MOST_LINKS + 500).map(|number| call(&format!("jobs/job-{number}"), "shop/db"));
    let mut traffic = traffic([denied(call("shop/cart", "shop/db"))].into_iter().chain(flood));
    assert!(traffic.links.iter().count() <= MOST_LINKS && traffic.links.is_crowded(now()));
    assert!(traffic.links.iter().any(|(_, tally)| tally.drops == 1));
    assert_eq!(matching(&traffic, Filter::default()), MOST_FORWARDED + 1);
    assert_eq!(matching(&traffic, Filter { text: "cart".into(), ..Filter::default() }), 1);

    let drop = denied(call("shop/cart", "shop/db"));
    (0..MOST_DENIED).for_each(|_| traffic.record(&drop, now()));
    assert_eq!(matching(&traffic, Filter::default()), MOST_FORWARDED + MOST_DENIED);
}

#[test]
fn text_is_cut_and_hides_nothing() {
    assert_eq!(text("\"größe\" \u{202e}gpj\n"), r#""größe" \u{202e}gpj\n"#);
    assert_eq!(text(&"é".repeat(9999)), "é".repeat(256) + "…");
}
