//! Small windows.

use anyhow::{Result, ensure};
use bootlace_lab::{Browser, wait_for};

/// The controls that something covers even when they are scrolled to, and whatever scrolls sideways.
const FAULTS: &str = r##"{
    const shown = (selector) => [...document.querySelectorAll(selector)].filter(it => it.checkVisibility());
    const isCovered = (it) => {
        it.scrollIntoView({block: "nearest"});
        const {left, right, top, bottom} = it.getBoundingClientRect();
        const [x, y] = [(left + right) / 2, (top + bottom) / 2];
        return [[x, top + 2], [x, bottom - 2], [left + 2, y], [right - 2, y]]
            .some(point => !it.contains(document.elementFromPoint(...point)));
    };
    const controls = shown("header button, .bar :is(input, select, button), #find, #zoom, #close, #rows tr:first-child");
    const wide = shown("html, main, #panes, #table").filter(it => it.scrollWidth > it.clientWidth);
    [...controls.filter(isCovered), ...wide].map(it => it.id || it.tagName).join()
}"##;

pub fn every_control_is_within_reach(browser: &mut Browser) -> Result<()> {
    browser.click("#show-traffic", "")?;
    browser.click("#namespaces button", "team-0")?;
    browser.click(".box.dropping", "app-199")?;
    for (tab, content) in [("nodes", "article"), ("addresses", "#balancers tr"), ("traffic", "#details pre")]
    {
        browser.click(&format!("#show-{tab}"), "")?;
        browser.await_text(content, &[])?;
        for (width, height) in [(400, 700), (600, 700), (800, 600), (1000, 700)] {
            browser.resize(width, height)?;
            wait_for(&format!("{tab} to be usable at {width} px"), || {
                let faults = browser.evaluate(FAULTS)?;
                ensure!(faults == "", "these are out of reach: {faults}");
                Ok(())
            })?;
            browser.screenshot(&format!("{tab}-{width}"))?;
        }
    }
    browser.resize(1440, 900)
}
