//! How a node's health ranks it. VRRP carries only a priority, so the two lowest stand for ill health.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

/// The local API server's readiness, less etcd. That is asked apart: see [`Etcd`].
pub const API_SERVER_URL: &str = "https://127.0.0.1:6443/readyz?exclude=etcd&exclude=etcd-readiness";

pub(crate) const LOWEST_HEALTHY_PRIORITY: u8 = 3;

/// From worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Failing,
    /// The server refuses anonymous requests, as RKE2 and k3s do.
    Listening,
    Healthy,
}

impl Health {
    pub fn of_status(code: u16) -> Self {
        match code {
            200..=299 => Self::Healthy,
            401 | 403 => Self::Listening,
            _ => Self::Failing,
        }
    }

    /// What an advertised priority says of its sender.
    pub fn of_priority(priority: u8) -> Self {
        match priority {
            LOWEST_HEALTHY_PRIORITY.. => Self::Healthy,
            2 => Self::Listening,
            _ => Self::Failing,
        }
    }

    /// The priority to advertise in this health.
    pub fn priority(self, configured: u8) -> u8 {
        match self {
            Self::Failing => 1,
            Self::Listening => 2,
            Self::Healthy => configured,
        }
    }

    /// The verdict after a probe. Health rises at once, but falls only on two bad probes in a row.
    pub fn after(self, previous_probe: Self, probe: Self) -> Self {
        probe.max(self.min(previous_probe))
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failing => "failing",
            Self::Listening => "listening, readiness unknown",
            Self::Healthy => "healthy",
        })
    }
}

/// Whether this node's API server reaches etcd. If not, it ranks as [`Health::Listening`].
///
/// When etcd is slow for all, nodes' probes fail and recover out of step, and a move would only break connections.
/// So a holder must fail for a while without a break, and a backup must pass for as long.
#[derive(Clone, Copy, Debug, Default)]
pub struct Etcd {
    failing_since: Option<Duration>,
    failed_at: Option<Duration>,
}

impl Etcd {
    const PATIENCE: Duration = Duration::from_secs(10);

    pub fn record(&mut self, passes: bool, now: Duration) {
        self.failing_since = (!passes).then(|| self.failing_since.unwrap_or(now));
        self.failed_at = (!passes).then_some(now).or(self.failed_at);
    }

    /// A holder's verdict.
    pub fn is_lost(&self, now: Duration) -> bool {
        self.failing_since.is_some_and(|since| now >= since + Self::PATIENCE)
    }

    /// A backup's.
    pub fn is_in_doubt(&self, now: Duration) -> bool {
        self.failed_at.is_some_and(|at| now < at + Self::PATIENCE)
    }
}

/// An http or https URL with a host and no credentials.
#[derive(Clone, Debug)]
pub struct HealthUrl {
    uri: http::Uri,
    port: u16,
}

impl HealthUrl {
    pub fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// A name or an address, without brackets.
    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The same check with etcd in it. `None` if this one does not leave that out.
    pub fn with_etcd(&self) -> Option<Self> {
        let parameters = self.uri.query()?.split('&');
        let (excluded, kept): (Vec<_>, Vec<_>) =
            parameters.partition(|parameter| parameter.starts_with("exclude=etcd"));
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = format!("{}?{}", self.uri.path(), kept.join("&")).parse().ok();
        Some(Self { uri: parts.try_into().ok().filter(|_| !excluded.is_empty())?, port: self.port })
    }

    pub fn request(&self) -> String {
        let query = self.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!(
            "GET {}{query} HTTP/1.1\r\nHost: {}:{}\r\nUser-Agent: bootlace-vip\r\nConnection: close\r\n\r\n",
            self.uri.path(),
            self.uri.host().unwrap_or_default(),
            self.port
        )
    }
}

impl FromStr for HealthUrl {
    type Err = anyhow::Error;

    /// Errors do not repeat the text, which may hold a password.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        let expected = || format!("expected a URL such as {API_SERVER_URL}");
        ensure!(text.is_ascii(), expected());
        let uri: http::Uri = text.parse().with_context(expected)?;
        let (default_port, authority) = match (uri.scheme_str(), uri.authority()) {
            (Some("http"), Some(authority)) if !authority.host().is_empty() => (80, authority),
            (Some("https"), Some(authority)) if !authority.host().is_empty() => (443, authority),
            _ => bail!(expected()),
        };
        ensure!(!authority.as_str().contains('@'), "probes are anonymous: give a URL without a user name");
        let port = if authority.as_str() == authority.host() {
            default_port
        } else {
            authority.port_u16().filter(|&port| port != 0).context("the port must be from 1 to 65535")?
        };
        Ok(Self { uri, port })
    }
}

impl fmt::Display for HealthUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uri.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::Health::{Failing, Healthy, Listening};
    use super::*;

    #[test]
    fn a_refusal_ranks_between_ready_and_failing_and_survives_the_wire() {
        let ranked = [500, 401, 200].map(Health::of_status);
        assert_eq!(ranked, [Failing, Listening, Healthy]);
        assert!(ranked.is_sorted());
        for configured in [3, 100, 254] {
            assert_eq!(ranked.map(|health| Health::of_priority(health.priority(configured))), ranked);
        }
    }

    #[test]
    fn one_bad_probe_is_forgiven() {
        assert_eq!(Healthy.after(Healthy, Failing), Healthy);
        assert_eq!(Healthy.after(Failing, Failing), Failing);
        assert_eq!(Healthy.after(Listening, Failing), Listening);
        assert_eq!(Failing.after(Failing, Healthy), Healthy);
    }

    #[test]
    fn only_a_lasting_loss_of_etcd_makes_a_holder_worse_than_a_backup() {
        let moves = |holder_passes: &dyn Fn(u64) -> bool, backup_passes: &dyn Fn(u64) -> bool| {
            let (mut holder, mut backup) = (Etcd::default(), Etcd::default());
            (0..120).find(|second| {
                let now = Duration::from_secs(*second);
                holder.record(holder_passes(*second), now);
                backup.record(backup_passes(*second), now);
                holder.is_lost(now) && !backup.is_in_doubt(now)
            })
        };
        assert_eq!(moves(&|second| second < 5, &|_| true), Some(15));
        assert_eq!(moves(&|second| !(5..68).contains(&second), &|second| !(9..60).contains(&second)), None);
        assert_eq!(moves(&|_| false, &|second| second % 8 != 0), None);

        let with_etcd = |url: &str| url.parse::<HealthUrl>().unwrap().with_etcd().map(|url| url.to_string());
        assert_eq!(
            with_etcd(&format!("{API_SERVER_URL}&exclude=log")).unwrap(),
            "https://127.0.0.1:6443/readyz?exclude=log"
        );
        assert_eq!(with_etcd("https://127.0.0.1:6443/readyz?verbose"), None);
    }

    #[test]
    fn the_request_keeps_the_query_and_the_brackets() {
        let url: HealthUrl = "https://[::1]?a=b".parse().unwrap();
        assert_eq!((url.host(), url.port()), ("::1", 443));
        assert!(url.request().starts_with("GET /?a=b HTTP/1.1\r\nHost: [::1]:443\r\n"));
    }
}
