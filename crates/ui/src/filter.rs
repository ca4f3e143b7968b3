//! Which rows the table shows.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Deserialize;

use crate::row::Row;

/// An empty field lets every row pass.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub namespace: String,
    /// A box of the map, or with `to` one of its lines.
    pub from: String,
    pub to: String,
    /// Terms, all of which must match.
    pub text: String,
    pub verdict: String,
    pub protocol: String,
    /// The UUID of a flow that is wanted beside the rows.
    pub flow: String,
}

impl Filter {
    /// The test takes a row and its [`Row::words`].
    pub fn compile(&self) -> impl Fn(&Row, &str) -> bool {
        let terms: Vec<_> = self.text.to_lowercase().split_whitespace().map(Term::parse).collect();
        move |row, words| {
            row.path.touches(&self.namespace, &self.from)
                && (self.to.is_empty() || row.path.crosses(&self.from, &self.to))
                && ["", row.verdict.name()].contains(&&*self.verdict)
                && ["", row.protocol, row.transport].contains(&&*self.protocol)
                && terms.iter().all(|term| term.matches(row, words))
        }
    }
}

/// What reads as a port or an address matches only exactly: `80` is not in `8080`, nor `10.0.0.1` in `10.0.0.10`.
enum Term {
    /// A port, or an HTTP status.
    Number(u16),
    /// `8080/tcp`, or `:8080` for any transport.
    Port(u16, Option<&'static str>),
    Socket(SocketAddr),
    Range(IpNet),
    Text(String),
}

impl Term {
    fn parse(word: &str) -> Self {
        let with_transport = || {
            let (number, name) = word.split_once('/')?;
            let transport = ["TCP", "UDP", "SCTP"].into_iter().find(|it| it.eq_ignore_ascii_case(name))?;
            Some(Self::Port(number.parse().ok()?, Some(transport)))
        };
        (word.parse().ok().map(Self::Number))
            .or_else(with_transport)
            .or_else(|| Some(Self::Port(word.strip_prefix(':')?.parse().ok()?, None)))
            .or_else(|| word.parse().ok().map(Self::Socket))
            .or_else(|| word.parse::<IpAddr>().ok().map(|address| Self::Range(address.into())))
            .or_else(|| word.parse().ok().map(Self::Range))
            .unwrap_or_else(|| Self::Text(word.into()))
    }

    fn matches(&self, row: &Row, words: &str) -> bool {
        let sockets = || [row.client, row.server].into_iter().chain(row.frontend);
        let has_port = |number| number != 0 && sockets().any(|socket| socket.port() == number);
        match self {
            Self::Number(number) => has_port(*number) || row.http_status == Some((*number).into()),
            Self::Port(number, transport) => {
                has_port(*number) && transport.is_none_or(|name| name == row.transport)
            }
            Self::Socket(wanted) => sockets().any(|socket| socket == *wanted),
            Self::Range(range) => sockets().any(|socket| range.contains(&socket.ip())),
            Self::Text(text) => words.contains(text),
        }
    }
}
