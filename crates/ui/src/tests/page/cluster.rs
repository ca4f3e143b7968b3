//! The nodes, their addresses, and what the page says when it cannot hear them.

use anyhow::{Result, ensure};
use bootlace_flows::api::flow::LostEvent;
use bootlace_flows::api::observer::get_flows_response::ResponseTypes;
use bootlace_flows::api::relay::NodeState;
use bootlace_lab::{Browser, wait_for};
use bootlace_model::reason::Reason;
use bootlace_model::report::{PeerReport, Problem, Reach, Report, Stage, StageReport};

use crate::board::lock;
use crate::tests::fixture::{Running, announcing, load_balancers};
use crate::{NodeHealth, Survey};

pub fn gaps_and_unhealthy_nodes_are_shown(server: &Running, browser: &mut Browser) -> Result<()> {
    server.tell_status("n2", NodeState::NodeUnavailable, "its agent is not running");
    for num_events_lost in [1000, 234] {
        server.tell("n1", ResponseTypes::LostEvents(LostEvent { num_events_lost, ..LostEvent::default() }));
    }
    let peer = PeerReport {
        node: "n2".into(),
        underlay: [172, 30, 0, 2].into(),
        path: "tunnel".into(),
        why: "routingMode is tunnel".into(),
        reach: Reach::Blocked,
        problem: None,
    };
    let stages =
        Stage::ALL.map(|stage| StageReport { stage, done: stage < Stage::Datapath, problem: None }).into();
    let report = Some(Report { stages, peers: vec![peer], peer_count: 1, ..Report::default() });
    let problems = vec![Problem::new(Reason::DatapathFailed, "UDP port 8472 is taken", "set `tunnelPort`")];
    let silent = NodeHealth { name: "n2".into(), left_out: false, problems: Vec::new(), report: None };
    let nodes = vec![NodeHealth { name: "n1".into(), left_out: false, problems, report }, silent];
    server.board.show(Survey { nodes, ..Survey::default() });

    browser.await_text("#notices", &["from n2: its agent is not running", "1,234 events lost on n1"])?;
    browser.await_text("#pulse", &["1 of 2 nodes"])?;
    browser.click("#show-nodes", "1 unhealthy")?;
    browser.await_text("article", &["n1", "8472 is taken", "172.30.0.2", "tunnel", "blocked"])?;
    browser.await_text("article", &["n2\nNot answering"])?;
    browser.await_text("li.waiting", &["datapath attached"])?;
    assert_eq!(browser.texts("#map")?, [""; 0]);
    browser.screenshot("unhealthy-node")?;
    server.tell_status("n2", NodeState::NodeConnected, "");
    wait_for("the notice to go", || {
        ensure!(!browser.texts("#notices")?.concat().contains("n2"), "it stays");
        Ok(())
    })
}

pub fn addresses_have_their_announcers(server: &Running, browser: &mut Browser) -> Result<()> {
    server.board.show(announcing());
    server.board.show_load_balancers(Ok(load_balancers()));
    browser.click("#show-addresses", "")?;
    for (table, words) in [
        ("vips", &["192.0.2.9", "n1 healthy", "n2 healthy", "Held"][..]),
        ("balancers", &["192.0.2.1", "shop/web 443/TCP", "shop/sharer", "n1 by ARP", "Announced"]),
        ("balancers", &["192.0.2.2", "shop/routed", "n1 by BGP"]),
        ("balancers", &["192.0.2.3", "Not announced"]),
        ("balancers", &["shop/late", "No address", "No IPv4 address is free"]),
        ("balancers", &["lb.example.com", "Served elsewhere"]),
        ("sessions", &["n1", "172.30.0.254 AS 65000", "2 routes BFD up", "Established"]),
        ("sessions", &["n2", "Down", "it has ASN 65001", "correct bgp.peers"]),
    ] {
        browser.await_text(&format!("#{table} tr"), words)?;
    }
    browser.screenshot("addresses")?;
    browser.fill("#address", "routed")?;
    browser.await_count("#balancers tr", 1)?;
    browser.fill("#address", "")
}

pub fn what_is_stale_says_so(server: &Running, browser: &mut Browser) -> Result<()> {
    browser.await_text("#pulse", &["Live"])?;
    // The server has one thread, so this stops it as a suspension does.
    let held = lock(&server.board.nodes);
    browser.await_text("#pulse", &["Not answering"])?;
    browser.await_text(".stale #notices", &["has not answered since"])?;
    drop(held);
    browser.await_text("#pulse", &["Live"])?;

    let refusal = "cannot get a token: Connection refused (os error 111)";
    for node in ["n1", "n2"] {
        server.tell_status(node, NodeState::NodeUnavailable, refusal);
    }
    browser.await_text("#pulse", &["No flows"])?;
    assert!(
        !browser.await_text("#notices", &["from n1, n2. On n1: cannot get a token"])?.contains("os error")
    );

    let outage = Problem::new(Reason::ClusterUnreachable, refusal, "pass --kubeconfig");
    server.board.show_load_balancers(Err(outage.clone()));
    server.board.show(Survey { problems: vec![outage], ..Survey::default() });
    browser.await_text("#notices", &["The API server is down", "as they were at"])?;
    browser.click("#show-addresses", "")?;
    browser.await_text(".stale #balancers tr", &["shop/web", "n1 by ARP"])?;
    browser.click("#show-nodes", "2")?;
    let page = browser.await_text("body", &["2 nodes, as last known", "n1\nWas healthy"])?;
    assert!(!page.contains("refused"), "{page}");
    browser.screenshot("api-down")?;

    server.board.show(announcing());
    server.tell_status("n1", NodeState::NodeConnected, "");
    server.tell_status("n2", NodeState::NodeGone, "");
    browser.await_text("article", &["n1\nHealthy"])?;
    browser.await_text("#pulse", &["Live"]).map(drop)
}
