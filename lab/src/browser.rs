//! Headless Chromium, driven over its DevTools pipe with a real mouse and keyboard.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{artifacts, tools, wait_for};

const FLAGS: [&str; 12] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];
/// Chromium reads commands from descriptor 3, and answers on 4.
const WITH_PIPE: &str = r#"exec "$@" 3<&0 4<&0 </dev/null"#;
const PATIENCE: Duration = Duration::from_secs(90);

/// One tab, at first of 1440 by 900 pixels, which can reach only 127.0.0.1.
pub struct Browser {
    process: Child,
    pipe: BufReader<UnixStream>,
    tab: Option<Value>,
    calls: u64,
    /// Uncaught exceptions, failed requests and breaches of the page's security policy.
    pub complaints: Vec<String>,
    /// Every URL that the page has asked for.
    pub requests: Vec<String>,
    _home: TempDir,
}

impl Browser {
    /// `shell` is `sh`, in the network namespace where the browser shall run.
    pub fn start(mut shell: Command) -> Result<Self> {
        let (home, (ours, theirs)) = (tempfile::tempdir()?, UnixStream::pair()?);
        ours.set_read_timeout(Some(PATIENCE))?;
        shell.args(["-c", WITH_PIPE, "sh"]).arg(tools::find("chromium")?).args(FLAGS);
        // It refuses to start as root with its sandbox.
        shell.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        shell.arg(format!("--user-data-dir={}", home.path().display())).env("HOME", home.path());
        let process =
            shell.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        drop(shell);

        let (pipe, complaints, requests) = (BufReader::new(ours), Vec::new(), Vec::new());
        let mut browser = Self { process, pipe, tab: None, calls: 0, complaints, requests, _home: home };
        let permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"];
        browser.call("Browser.grantPermissions", json!({"permissions": permissions}))?;
        browser.new_tab()?;
        Ok(browser)
    }

    /// Closes the tab, and goes on in an empty one that has nothing of its session.
    pub fn new_tab(&mut self) -> Result<()> {
        if self.tab.is_some() {
            self.call("Page.close", json!({}))?;
        }
        self.tab = None;
        let target = self.call("Target.createTarget", json!({"url": "about:blank"}))?["targetId"].take();
        let mut attached =
            self.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))?;
        self.tab = Some(attached["sessionId"].take());
        for domain in ["Runtime", "Log", "Network"] {
            self.call(&format!("{domain}.enable"), json!({}))?;
        }
        // The clipboard serves only a page that has the focus.
        self.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}))?;
        self.resize(1440, 900)
    }

    pub fn resize(&mut self, width: u32, height: u32) -> Result<()> {
        let window = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", window).map(drop)
    }

    /// Returns once the old document is gone.
    pub fn reload(&mut self) -> Result<()> {
        let before = self.evaluate("performance.timeOrigin")?;
        self.call("Page.reload", json!({}))?;
        wait_for("the page to reload", || {
            ensure!(self.evaluate("performance.timeOrigin")? != before, "it has not");
            Ok(())
        })
    }

    /// Clicks on a button, and returns what that puts on the clipboard.
    pub fn copy(&mut self, selector: &str) -> Result<String> {
        self.evaluate("navigator.clipboard.writeText('')")?;
        self.click(selector, "")?;
        wait_for("the clipboard to fill", || {
            let text = self.evaluate("navigator.clipboard.readText()")?;
            Ok(text.as_str().filter(|text| !text.is_empty()).context("it is empty")?.into())
        })
    }

    pub fn open(&mut self, url: &str) -> Result<()> {
        let answer = self.call("Page.navigate", json!({"url": url}))?;
        ensure!(answer["errorText"].is_null(), "the page did not load: {}", answer["errorText"]);
        Ok(())
    }

    /// Tells the page that the system's theme is `light` or `dark`.
    pub fn prefer(&mut self, theme: &str) -> Result<()> {
        let features = json!([{"name": "prefers-color-scheme", "value": theme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features})).map(drop)
    }

    pub fn evaluate(&mut self, script: &str) -> Result<Value> {
        let request = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", request)?;
        ensure!(answer["exceptionDetails"].is_null(), "{script}: {}", answer["result"]["description"]);
        Ok(answer["result"]["value"].take())
    }

    /// The text of each visible element that a CSS selector matches.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        let script = format!("{}.map(it => it.innerText ?? it.ariaLabel)", visible(selector));
        Ok(serde_json::from_value(self.evaluate(&script)?)?)
    }

    /// Waits for a visible element that has all of `words`, and returns its text.
    pub fn await_text(&mut self, selector: &str, words: &[&str]) -> Result<String> {
        wait_for(&format!("{selector} to show {words:?}"), || {
            let texts = self.texts(selector)?;
            let found = texts.iter().find(|text| words.iter().all(|word| text.contains(word)));
            found.cloned().with_context(|| format!("it shows {texts:#?}"))
        })
    }

    /// Waits until a CSS selector matches so many visible elements.
    pub fn await_count(&mut self, selector: &str, count: usize) -> Result<()> {
        wait_for(&format!("{count} of {selector}"), || {
            let texts = self.texts(selector)?;
            ensure!(texts.len() == count, "there are {texts:#?}");
            Ok(())
        })
    }

    /// Clicks on the first visible element that has `text`, once nothing covers it. Then the mouse leaves.
    pub fn click(&mut self, selector: &str, text: &str) -> Result<()> {
        let script = format!(
            "{{ const it = {}.find(it => it.innerText.includes({}));
                it.scrollIntoView({{block: 'nearest'}});
                const {{left, top, width, height}} = it.getBoundingClientRect();
                const [x, y] = [left + width / 2, top + height / 2];
                it.contains(document.elementFromPoint(x, y)) && {{x, y}} }}",
            visible(selector),
            json!(text)
        );
        let spot = wait_for(&format!("the mouse to rest on {selector} with {text:?}"), || {
            let spot = self.evaluate(&script)?;
            ensure!(spot.is_object(), "it is covered");
            self.mouse("mouseMoved", &spot)?;
            ensure!(self.evaluate(&script)? == spot, "it moves");
            Ok(spot)
        })?;
        self.mouse("mousePressed", &spot)?;
        self.mouse("mouseReleased", &spot)?;
        self.mouse("mouseMoved", &json!({"x": 0, "y": 0}))
    }

    pub fn press(&mut self, key: &str) -> Result<()> {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            "Escape" => (27, ""),
            "Home" => (36, ""),
            "ArrowDown" => (40, ""),
            "Backspace" => (8, ""),
            _ if key.len() == 1 => (0, key),
            _ => bail!("the key {key} is not known"),
        };
        for (kind, text) in [("keyDown", text), ("keyUp", "")] {
            let event = json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.call("Input.dispatchKeyEvent", event)?;
        }
        Ok(())
    }

    /// Replaces the text of a field.
    pub fn fill(&mut self, selector: &str, text: &str) -> Result<()> {
        self.click(selector, "")?;
        self.evaluate("document.activeElement.select()")?;
        self.press("Backspace")?;
        self.call("Input.insertText", json!({"text": text})).map(drop)
    }

    /// Writes `target/lab/screenshots/<name>.png`.
    pub fn screenshot(&mut self, name: &str) -> Result<()> {
        let dir = artifacts::target_dir().join("lab/screenshots");
        let shot = self.call("Page.captureScreenshot", json!({}))?;
        let png = BASE64_STANDARD.decode(shot["data"].as_str().context("there is no picture")?)?;
        fs::create_dir_all(&dir)?;
        Ok(fs::write(dir.join(format!("{name}.png")), png)?)
    }

    fn mouse(&mut self, kind: &str, spot: &Value) -> Result<()> {
        let button = if kind == "mouseMoved" { "none" } else { "left" };
        let event = json!({"type": kind, "x": spot["x"], "y": spot["y"], "button": button, "clickCount": 1});
        self.call("Input.dispatchMouseEvent", event).map(drop)
    }

    fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": parameters});
        if let Some(tab) = &self.tab {
            request["sessionId"] = tab.clone();
        }
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes()).context("Chromium has ended")?;
        loop {
            let mut bytes = Vec::new();
            self.pipe
                .read_until(0, &mut bytes)
                .with_context(|| format!("Chromium does not answer {method}"))?;
            let mut message: Value =
                serde_json::from_slice(bytes.strip_suffix(&[0]).context("Chromium has ended")?)?;
            if message["id"] == self.calls {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
            self.note(&message);
        }
    }

    fn note(&mut self, event: &Value) {
        let details = &event["params"];
        match event["method"].as_str().unwrap_or_default() {
            "Network.requestWillBeSent" => {
                self.requests.extend(details["request"]["url"].as_str().map(String::from))
            }
            "Runtime.exceptionThrown" => self.complaints.push(details["exceptionDetails"].to_string()),
            "Log.entryAdded" if details["entry"]["level"] == "error" => {
                self.complaints.push(details["entry"].to_string())
            }
            _ => {}
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.screenshot("failure");
        }
        self.tab = None;
        // Closing lets its other processes finish with the profile before that is removed.
        if self.call("Browser.close", json!({})).is_err() {
            let _ = self.process.kill();
        }
        let _ = self.process.wait();
    }
}

fn visible(selector: &str) -> String {
    format!("[...document.querySelectorAll({})].filter(it => it.checkVisibility())", json!(selector))
}
