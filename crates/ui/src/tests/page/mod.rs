//! The page in a real browser. One test, since Chromium's start is most of the time.

mod cluster;
mod drops;
mod narrow;
mod state;

use std::process::Command;

use anyhow::Result;
use bootlace_flows::api::flow::{Explanation, Flow};
use bootlace_flows::api::relay::NodeState;
use bootlace_lab::Browser;

use super::fixture::{Running, call, crowd, denied};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// The smallest size on screen of a box's name, and the lowest contrast of any text with what lies behind it.
const LEGIBILITY: &str = r##"{
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (colours) => {
        for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(c => ((c / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (it) => it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : [];
    const contrast = (it) => Math.exp(Math.abs(Math.log(luminance(behind(it)) / luminance([getComputedStyle(it).color]))));
    const texts = [...document.querySelectorAll("body *")]
        .filter(it => it.checkVisibility() && [...it.childNodes].some(node => node.data?.trim()));
    const size = (it) => parseFloat(getComputedStyle(it).fontSize) * new DOMMatrix(it.closest("#canvas").style.transform).a;
    [Math.min(...[...document.querySelectorAll(".box b")].map(size)), Math.min(...texts.map(contrast)), luminance(behind(document.body))]
}"##;

#[test]
fn the_page_works_in_chromium() -> Result<()> {
    let (server, mut browser) = (Running::start(), Browser::start(Command::new("sh"))?);
    browser.open(&server.url)?;
    browser.await_text("#map-empty", &["No traffic"])?;
    assert_eq!(browser.evaluate("location.href.includes('secret')")?, false);
    browser.await_text("#pulse", &["Connecting"])?;
    server.tell_status("n1", NodeState::NodeConnected, "");

    two_hundred_workloads_stay_readable(&server, &mut browser)?;
    the_keyboard_reaches_a_drop(&mut browser)?;
    markup_stays_text(&server, &mut browser)?;
    drops::a_red_line_offers_its_rule_and_turns_normal_once_mended(&server, &mut browser)?;
    drops::an_explicit_deny_is_named_and_gets_no_rule(&server, &mut browser)?;
    state::a_view_outlasts_a_reload_and_a_new_tab(&server, &mut browser)?;
    cluster::gaps_and_unhealthy_nodes_are_shown(&server, &mut browser)?;
    cluster::addresses_have_their_announcers(&server, &mut browser)?;
    narrow::every_control_is_within_reach(&mut browser)?;
    cluster::what_is_stale_says_so(&server, &mut browser)?;

    assert_eq!(browser.complaints, [""; 0]);
    let origin = format!("http://{}/", server.keys().0);
    assert!(browser.requests.iter().all(|url| url.starts_with(&origin)), "{:?}", browser.requests);
    assert!(
        browser.evaluate("document.body.innerHTML = 'text'").is_err(),
        "the security policy is not in force"
    );

    state::a_wrong_secret_displaces_nothing(&server, &mut browser)?;

    drop(server);
    browser.await_text("#notices", &["does not answer"]).map(drop)
}

fn two_hundred_workloads_stay_readable(server: &Running, browser: &mut Browser) -> Result<()> {
    server.record(crowd(1));
    browser.await_text(".box", &["team-0", "200 workloads"])?;
    browser.click(".box", "team-0")?;
    browser.await_text("#folded", &["of 399 boxes"])?;
    browser.await_text("#flow-count", &["Newest 200 of 266"])?;
    assert_eq!(browser.texts("#rows tr")?.len(), 200);
    for theme in ["dark", "light"] {
        browser.prefer(theme)?;
        let [size, contrast, ground]: [f64; 3] = serde_json::from_value(browser.evaluate(LEGIBILITY)?)?;
        assert!(size >= 10.0 && contrast >= 4.5, "{theme}: {size} px, contrast {contrast}");
        assert_eq!(ground < 0.5, theme == "dark");
        browser.screenshot(&format!("crowd-{theme}"))?;
    }
    // The drop is in sight, or it could not be clicked.
    browser.click(".box.dropping", "app-199")?;
    browser.await_text("#details", &["app-150", "No ingress rule", "Add an ingress rule"])?;

    browser.fill("#find", "app-123")?;
    browser.await_text("#workloads-title", &["· 1"])?;
    browser.click("#workloads button", "app-123")?;
    browser.await_text("#flow-count", &["1 flow"])?;
    browser.await_text(".box.workload", &["app-123"])?;
    browser.click("#unfocus", "")?;
    browser.await_text("#folded", &["of 399 boxes"]).map(drop)
}

fn the_keyboard_reaches_a_drop(browser: &mut Browser) -> Result<()> {
    let tab_to = |browser: &mut Browser, selector: &str| {
        for _ in 0..20 {
            browser.press("Tab")?;
            if browser.texts(&format!("{selector}:focus"))?.len() == 1 {
                return Ok(());
            }
        }
        anyhow::bail!("Tab does not lead to {selector}")
    };
    tab_to(browser, ".edge.dropping")?;
    browser.press("Enter")?;
    browser.await_text("#details:focus", &["No ingress rule"])?;
    browser.press("Escape")?;
    browser.await_text(".edge:focus", &["1 drop"])?;

    browser.press("/")?;
    "app-199".split_inclusive(|_| true).try_for_each(|key| browser.press(key))?;
    browser.await_text("#flow-count", &["2 flows"])?;
    tab_to(browser, "tr.dropped")?;
    browser.press("ArrowDown")?;
    browser.press("Enter")?;
    browser.await_text("#details:focus", &["Forwarded", "app-066"])?;
    browser.press("Escape")?;
    browser.fill("#text", "")
}

fn markup_stays_text(server: &Running, browser: &mut Browser) -> Result<()> {
    let name = format!("{MARKUP}/{MARKUP}");
    let explanation = Some(Explanation { reason: MARKUP.into(), cause: MARKUP.into(), fix: MARKUP.into() });
    server.record([Flow { summary: MARKUP.into(), explanation, ..denied(call(&name, &name)) }]);
    browser.click("#namespaces button", MARKUP)?;
    browser.click(".box.workload", MARKUP)?;
    for selector in ["#map-title", ".box.service", "#rows td:last-child", "#details .trouble"] {
        browser.await_text(selector, &[MARKUP])?;
    }
    assert_eq!(browser.evaluate("document.images.length")?, 1, "there is more than the logo");
    Ok(())
}
