//! `bootlace ui` in Chromium, and the agents' own metrics.

use std::time::Duration;

use anyhow::{Result, ensure};
use bootlace_lab::product::HEALTH_PORT;
use bootlace_lab::{Browser, Lab, Run, Service, Transport, wait_for};

use super::clusters::TUNNEL;
use super::flows::scenario::{HTTP_PATH, OUTSIDE_NAME, SECRET, Scenario};
use super::flows::tools::{Background, scrape, total};

/// Starts `bootlace ui`, and waits until its page hears every node.
pub fn open_page(lab: &Lab) -> Result<(Background, Browser)> {
    let mut browser = Browser::start(lab.switch().net()?.command("sh"))?;
    Ok((start_ui(lab, &mut browser, "")?, browser))
}

fn start_ui(lab: &Lab, browser: &mut Browser, view: &str) -> Result<Background> {
    let ui = Background::start(lab.bootlace()?.args(["ui", "--port=0"]))?;
    browser.new_tab()?;
    browser.open(&(ui.await_line("http://127.0.0.1:")? + view))?;
    browser.await_text("#pulse", &["Live"])?;
    Ok(ui)
}

#[test]
fn the_page_shows_each_kind_of_flow_and_the_nodes() -> Result<()> {
    TUNNEL.test(|lab| {
        let (_ui, mut browser) = open_page(lab)?;
        // The page is open before the traffic begins, so all of it arrives live.
        let scenario = Scenario::play(lab, "page")?;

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

        a_cluster_ip_finds_its_flows(lab, &mut browser)?;
        let _restarted = the_offered_rule_mends_the_line(lab, &scenario, &mut browser)?;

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

fn a_cluster_ip_finds_its_flows(lab: &Lab, browser: &mut Browser) -> Result<()> {
    let service = lab.api()?.get("/api/v1/namespaces/page/services/api")?;
    for filter in [service["spec"]["clusterIP"].as_str().unwrap_or_default(), "80/TCP api"] {
        browser.fill("#text", "no-such-flow")?;
        browser.await_count("#rows tr", 0)?;
        browser.fill("#text", filter)?;
        wait_for(&format!("{filter} to find the Service's flows"), || {
            let rows = browser.texts("#rows tr")?;
            ensure!(!rows.is_empty() && rows.iter().all(|row| row.contains(" 8081")), "{rows:#?}");
            Ok(())
        })?;
    }
    browser.fill("#text", "")
}

/// Returns a second run of the command, on whose page the line must be normal too.
fn the_offered_rule_mends_the_line(
    lab: &Lab,
    scenario: &Scenario,
    browser: &mut Browser,
) -> Result<Background> {
    browser.click(".box.workload.dropping", "vault")?;
    browser.await_text("#details pre", &["allow-vault-from-client"])?;
    let rule = tempfile::NamedTempFile::new()?;
    std::fs::write(&rule, browser.copy("#details .heading button")?)?;
    lab.kubectl()?.args(["create", "--validate=strict", "--filename=-"]).stdin(rule.reopen()?).read()?;

    let client = scenario.client.net()?.with_timeout(Duration::from_millis(500));
    let await_normal = |browser: &mut Browser, selector: &str, words: &str| {
        wait_for("the line to be normal", || {
            client.ask(Transport::Tcp, scenario.vault.address())?;
            let texts = browser.texts(selector)?;
            ensure!(texts.iter().any(|text| text.contains(words)), "{texts:#?}");
            Ok(())
        })
    };
    await_normal(browser, "#details", "get through again. The last drop was at")?;

    let restarted = start_ui(lab, browser, "&namespace=page")?;
    await_normal(browser, ".edge:not(.dropping)", "client to vault")?;
    ensure!(client.ask(Transport::Udp, scenario.vault.address()).is_err(), "the rule allows too much");
    Ok(restarted)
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
