//! Who is said to announce an address.

use super::fixture::{announcing, load_balancers};
use crate::Survey;
use crate::addresses::{AddressesView, Services};
use crate::nodes::Search;

fn rows(survey: &Survey, services: &Services) -> Vec<String> {
    let addresses = AddressesView::new(survey, services, &Search::default()).addresses.into_iter();
    addresses.map(|row| format!("{} {:?} {:?} {:?}", row.address, row.state, row.l2, row.bgp)).collect()
}

#[test]
fn faults_come_first_and_incomplete_reports_raise_no_alarm() {
    let (mut survey, services) = (announcing(), Services { load_balancers: load_balancers(), problem: None });
    let expected = [
        "192.0.2.3 Unannounced {} {}",
        " Pending {} {}",
        r#"192.0.2.1 Announced {"n1"} {}"#,
        r#"192.0.2.2 Announced {} {"n1"}"#,
        "lb.example.com Foreign {} {}",
    ];
    assert_eq!(rows(&survey, &services), expected);
    assert_eq!(rows(&survey, &Services::default()), expected[2..4], "for a user who may not list Services");

    assert_eq!(rows(&Survey::default(), &services)[1], "192.0.2.1 Unlisted {} {}", "or Nodes");

    survey.sessions[0].1.route_count = 101;
    assert_eq!(rows(&survey, &services)[3], "192.0.2.3 Unlisted {} {}");
}
