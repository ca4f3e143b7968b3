//! What the address keeps.

use anyhow::Result;
use bootlace_lab::Browser;

use crate::tests::fixture::Running;

const CONTROLS: &str = "[...document.querySelectorAll('#traffic :is(input, select)')]
    .map(it => it.type == 'checkbox' ? it.checked : it.value).join()";

pub fn a_view_outlasts_a_reload_and_a_new_tab(server: &Running, browser: &mut Browser) -> Result<()> {
    browser.click(".box.workload", "db")?;
    browser.click("#chatter", "")?;
    browser.fill("#find", "ca")?;
    browser.fill("#text", "10.43.0.9 80")?;
    // A closed list takes the first letter of an option.
    for key in ["Tab", "d", "Tab", "t"] {
        browser.press(key)?;
    }
    let is_the_view = |browser: &mut Browser| {
        browser.await_text("#flow-count", &["3 flows"])?;
        browser.await_text(".box.chosen", &["db"])?;
        assert_eq!(browser.evaluate(CONTROLS)?, "ca,true,10.43.0.9 80,dropped,TCP");
        anyhow::Ok(())
    };
    is_the_view(browser)?;
    browser.reload()?;
    is_the_view(browser)?;
    browser.await_text("#details", &["Workload in shop", "db"])?;

    browser.click("#rows tr", "")?;
    let link = browser.copy("#copy-link")?;
    assert!(!link.contains(server.keys().1), "the link has the secret");
    assert_eq!(browser.evaluate("location.href")?, link);
    browser.new_tab()?;
    browser.open(&link)?;
    is_the_view(browser)?;
    browser.await_text("#details", &["Dropped", "cart-7d9c5-x2k4p → db-7d9c5-x2k4p"])?;
    browser.await_count("#rows .chosen", 1)?;

    browser.open(&format!("http://{}/#namespace=shop&from=workload/shop/gone", server.keys().0))?;
    browser.await_text("#details", &["gone", "not on this map"])?;
    browser.press("Escape")
}

/// Any site can open such an address.
pub fn a_wrong_secret_displaces_nothing(server: &Running, browser: &mut Browser) -> Result<()> {
    browser.new_tab()?;
    browser.open(&format!("http://{}/#secret=wrong%0A", server.keys().0))?;
    browser.await_text("#pulse", &["Live"])?;
    assert_eq!(browser.evaluate("localStorage.secret + document.cookie")?, server.keys().1);
    Ok(())
}
