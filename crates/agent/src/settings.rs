//! Follows the live settings, stores the last good ones, and applies the log level.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bootlace_cluster::Api;
use bootlace_model::settings::{Current, LastGood, Live, LogLevel, resolve};
use tokio::sync::watch;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::store::{STATE_DIR, files};

/// The settings as far as they are known without the API.
pub fn at_start(json: &str) -> Current {
    let current = Resolver::open(json, Path::new(STATE_DIR)).resolve(Live::Unlisted);
    set_log_level(current.settings.log_level);
    current
}

/// Follows the ConfigMap that the settings name, if any. The sender lives as long as a receiver does.
pub fn follow(api: &Api, namespace: &str, json: &str, start: Current) -> watch::Receiver<Current> {
    let name = start.settings.settings_config_map.clone();
    let (sender, receiver) = watch::channel(start);
    if name.is_empty() {
        tokio::spawn(async move { sender.closed().await });
        return receiver;
    }
    let mut versions = api.watch_config_map(namespace, &name);
    let mut resolver = Resolver::open(json, Path::new(STATE_DIR));
    tokio::spawn(async move {
        while let Some(data) = versions.recv().await
            && !sender.is_closed()
        {
            let current = resolver.resolve(data.as_ref().map_or(Live::Missing, Live::Listed));
            set_log_level(current.settings.log_level);
            if current.settings != sender.borrow().settings {
                tracing::info!("applying the settings of ConfigMap {name}");
            }
            sender.send_if_modified(|held| std::mem::replace(held, current.clone()) != current);
        }
    });
    receiver
}

struct Resolver {
    json: String,
    path: PathBuf,
    last_good: Option<LastGood>,
    is_stored: bool,
}

impl Resolver {
    fn open(json: &str, directory: &Path) -> Self {
        let path = directory.join("settings.json");
        let last_good = files::load(&path).unwrap_or_else(|error| {
            tracing::warn!("the last good settings are lost: {error:#}");
            None
        });
        Self { json: json.into(), path, last_good, is_stored: true }
    }

    fn resolve(&mut self, live: Live) -> Current {
        let (current, good) = resolve(&self.json, live, self.last_good.as_ref());
        if !self.is_stored || self.last_good.as_ref() != Some(&good) {
            self.is_stored = files::store(&self.path, &good)
                .inspect_err(|error| tracing::warn!("a restart would not have these settings: {error:#}"))
                .is_ok();
        }
        self.last_good = Some(good);
        current
    }
}

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Sends the log to standard error.
pub fn start_logging(as_json: bool) {
    FILTER.get_or_init(|| {
        let (filter, handle) = reload::Layer::new(Targets::new());
        let output = fmt::layer().with_writer(std::io::stderr).with_target(false);
        let output = if as_json { output.json().flatten_event(true).boxed() } else { output.boxed() };
        let _ = tracing_subscriber::registry().with(filter).with(output).try_init();
        handle
    });
    set_log_level(LogLevel::default());
}

fn set_log_level(level: LogLevel) {
    let Some(filter) = FILTER.get() else { return };
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Libraries stay at info: the HTTP/2 stack would log every frame.
    let _ = filter.reload(Targets::new().with_default(level.min(Level::INFO)).with_target("bootlace", level));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_without_the_api_has_the_live_values_even_after_a_corrupt_file() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("settings.json"), "\0").unwrap();
        let start = || Resolver::open(r#"{"settingsConfigMap": "live"}"#, directory.path());
        start().resolve(Live::Listed(&[("MTU".into(), "1400".into())].into()));
        let restarted = start().resolve(Live::Unlisted);
        assert_eq!((restarted.settings.mtu, restarted.is_listed), (1400, false));
    }

    #[test]
    fn the_log_level_changes_while_running() {
        start_logging(false);
        for (level, shown) in [(LogLevel::Debug, [true, true]), (LogLevel::Warn, [false, false])] {
            set_log_level(level);
            assert_eq!([tracing::enabled!(Level::DEBUG), tracing::enabled!(Level::INFO)], shown);
            assert!(!tracing::enabled!(target: "h2", Level::DEBUG));
        }
    }
}
