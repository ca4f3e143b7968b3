//! `bootlace ui` in Chromium, and the agents' own metrics.

use anyhow::{Result, ensure};
use bootlace_lab::product::HEALTH_PORT;
use bootlace_lab::{Browser, Service, wait_for};

use super::clusters::TUNNEL;
use super::flows::scenario::{HTTP_PATH, OUTSIDE_NAME, SECRET, Scenario};
use super::flows::tools::{Background, scrape, total};

#[test]
fn the_page_shows_each_kind_of_flow_and_the_nodes() -> Result<()> {
    TUNNEL.test(|lab| {
        let ui = Background::start(lab.bootlace()?.args(["ui", "--port=0"]))?;
        let url = ui.await_line("http://127.0.0.1:")?;
        let mut browser = Browser::start(lab.switch().net()?.command("sh"))?;
        browser.open(&url)?;
        browser.await_text("#pulse", &["Live"])?;
        // The page is open before the traffic begins, so all of it arrives live.
        Scenario::play(lab, "page")?;

        browser.click("#namespaces button", "page")?;
        browser.await_text("#map-title", &["page"])?;
        browser.await_text(".edge", &["api to api"])?;
        browser.await_text(".edge:not(.dropping)", &["client to", OUTSIDE_NAME])?;
        browser.await_text(".edge.dropping", &["client to vault"])?;
        browser.click(".box.workload.dropping", "vault")?;
        browser.await_text(
            "#details",
            &["client → vault", "isolated by page/lockdown", "Add an ingress rule"],
        )?;
        browser.screenshot("policy-drop")?;
        browser.click(".box.service.dropping", "empty")?;
        browser.await_text("#details", &["page/empty", "no ready backend", "selector"])?;
        browser.press("Escape")?;

        browser.await_text("#rows tr", &["api", "DNS", OUTSIDE_NAME, "198.51.100.10"])?;
        browser.await_text("#rows tr.dropped", &["client", "empty", "no ready backend"])?;
        assert!(!browser.texts("body")?.concat().contains(SECRET));
        browser.fill("#text", "http 201")?;
        wait_for("the filter to leave only responses", || {
            let rows = browser.texts("#rows tr")?;
            ensure!(!rows.is_empty() && rows.iter().all(|row| row.contains("POST")), "{rows:#?}");
            Ok(())
        })?;
        browser.click("#rows tr", HTTP_PATH)?;
        browser.await_text("#details", &["Forwarded", "page/api", "201", HTTP_PATH])?;
        assert_eq!(browser.texts("#rows b, #details b")?, [""; 0], "the path became markup");

        browser.click("#show-nodes", "")?;
        for (node, peer) in [("n1", "172.30.0.2"), ("n2", "172.30.0.3"), ("n3", "172.30.0.1")] {
            let heading = format!("{node}\nHealthy");
            browser
                .await_text("article", &[&heading, "kubelet sees the network", peer, "tunnel", "reached"])?;
        }
        assert_eq!(browser.texts(".stages .done")?.len(), 3 * 7);
        browser.screenshot("nodes")?;
        assert_eq!(browser.complaints, [""; 0]);
        Ok(())
    })
}

#[test]
fn an_agent_times_changes_and_counts_its_addresses() -> Result<()> {
    TUNNEL.test(|lab| {
        let page = || scrape(lab, &lab.node(1), HEALTH_PORT);
        let timed = |page: &str| total(page, "bootlace_programming_duration_seconds_count");
        let before = page()?;
        for series in [r#"pod_addresses{family="IPv4"}"#, r#"pod_addresses{family="IPv6"}"#] {
            assert!(total(&before, &format!("bootlace_{series}")) >= 2, "{before}");
        }
        assert!(before.contains(r#"bootlace_pod_addresses_capacity{family="IPv4"} 253"#), "{before}");

        lab.apply_service(&Service::manifest("timed"))?;
        wait_for("the change to be timed", || {
            ensure!(timed(&page()?) > timed(&before), "it is not");
            Ok(())
        })
    })
}
