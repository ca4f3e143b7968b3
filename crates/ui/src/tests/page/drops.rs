//! A red line, from its first drop until it is mended.

use anyhow::Result;
use bootlace_flows::api::flow::{Flow, Policy};
use bootlace_lab::Browser;

use crate::rule::EXPLICIT_DENY;
use crate::tests::fixture::{Running, call, denied, on_port, reply};

pub fn a_red_line_offers_its_rule_and_turns_normal_once_mended(
    server: &Running,
    browser: &mut Browser,
) -> Result<()> {
    let attempt = || call("shop/cart", "shop/db");
    let lockdown = Policy {
        kind: "NetworkPolicy".into(),
        namespace: "shop".into(),
        name: "lockdown".into(),
        ..Policy::default()
    };
    let drop = || Flow { ingress_denied_by: vec![lockdown.clone()], ..denied(attempt()) };
    server.record([drop()]);
    browser.click("#namespaces button", "shop")?;
    browser.click(".box.workload.dropping", "db")?;
    let rule = browser.await_text("#details pre", &["kind: NetworkPolicy", "app: cart", "port: 8080"])?;
    browser.await_text("#details", &["1 drop", "NetworkPolicy shop/lockdown", "10.43.0.9:80"])?;
    assert_eq!(browser.copy("#details .heading button")?, rule);
    browser.screenshot("rule")?;

    server.record([drop(), drop()]);
    browser.await_text("#details", &["3 drops"])?;
    assert_eq!(browser.texts("#details button:focus")?.len(), 1, "the update took the focus");

    let closed = (1..9).map(|port| on_port(port, call("shop/scanner", "shop/db")));
    server.record(closed.flat_map(|flow| [flow.clone(), reply(false, flow)]));
    server.record([attempt(), reply(true, attempt())]);
    browser.await_text("#details", &["get through again. The last drop was at", "serves 8080/TCP\n"])?;
    browser.await_text(".edge", &["cart to db: last dropped at"])?;
    assert_eq!(browser.texts(".dropping, #details pre")?, [""; 0]);
    assert_eq!(browser.texts(".box.chosen")?, ["db\n8080/TCP"]);
    browser.screenshot("mended")
}

pub fn an_explicit_deny_is_named_and_gets_no_rule(server: &Running, browser: &mut Browser) -> Result<()> {
    let policy = Policy {
        kind: "ClusterNetworkPolicy".into(),
        namespace: String::new(),
        name: "tenants".into(),
        ..Policy::default()
    };
    let drop = denied(call("shop/cart", "shop/vault"));
    server.record([Flow { drop_reason: EXPLICIT_DENY, ingress_denied_by: vec![policy], ..drop }]);
    browser.click(".box.workload.dropping", "vault")?;
    browser.await_text("#details", &["ClusterNetworkPolicy tenants", "denies this outright"])?;
    browser.await_count("#details pre", 0)
}
