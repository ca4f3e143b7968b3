//! What an operator sees of a new cluster that has LoadBalancer addresses, BGP and a VIP.

mod dashboard;
mod page;

use anyhow::Result;
use bootlace_lab::router::{NODES_ASN, Router};
use bootlace_lab::{Family, Lab, Spec};
use serde_json::{Value, json};

use crate::shared::flows::scenario::Scenario;
use crate::support::own_cluster;

fn values(lab: &Lab) -> Value {
    let routed = json!({"name": "routed", "addresses": ["203.0.113.7"], "announce": "bgp"});
    json!({
        "loadBalancer": {"pools": [Family::V4.lan(150), routed]},
        "bgp": {"localASN": NODES_ASN, "peers": [Router::Bird.peer(lab)]},
        "vip": {"address": Family::V4.lan(100)},
        "hubble": {"http": {"enabled": true}, "metrics": {"enabled": ["flow", "dns", "http"]}},
        "dashboards": {"enabled": true},
    })
}

#[test]
fn a_cluster_is_followed_from_its_install_to_an_api_outage() -> Result<()> {
    own_cluster(Spec { nodes: 2, ..Spec::default() }, |lab| {
        Router::Bird.start(lab)?;
        let mut values = values(lab);
        lab.install(&values)?;
        lab.await_healthy()?;

        let _prometheus = dashboard::Prometheus::start(lab)?;
        let (_ui, mut browser) = crate::shared::ui::open_page(lab)?;
        page::probes_raise_no_alarm(lab, &mut browser)?;
        page::a_node_ports_connections_count_once(lab, &mut browser)?;

        // Nothing speaks BGP there.
        let absent = json!({"address": lab.outside().ip(), "asn": 65_001});
        values["bgp"]["peers"] = json!([Router::Bird.peer(lab), absent]);
        lab.upgrade(&values)?;
        page::addresses_have_their_announcers(lab, &mut browser)?;
        dashboard::every_query_has_data(lab, &Scenario::play(lab, "shop")?)?;
        page::an_api_outage_leaves_the_last_known_nodes(lab, &mut browser)?;
        assert_eq!(browser.complaints, [""; 0]);
        Ok(())
    })
}
