//! The connection that the user asks about.

use std::net::IpAddr;
use std::str::FromStr;

use bootlace_model::dns_patterns::canonical;
use bootlace_model::net::Protocol;
use bootlace_model::objects::Name;

pub struct Query {
    pub from: Target,
    pub to: Target,
    /// The port that the client dials.
    pub port: (u16, Protocol),
    /// The node by which a client from outside enters the cluster.
    pub via: Option<String>,
}

/// An end of the connection, as the user typed it.
#[derive(Clone)]
pub enum Target {
    Address(IpAddr),
    /// A DNS name outside the cluster.
    Domain(String),
    /// `kind` tells workloads of one name apart.
    Named {
        name: Name,
        kind: Option<String>,
    },
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let parts: Vec<_> = text.split('/').collect();
        match (text.parse::<IpAddr>(), &parts[..]) {
            (Ok(address), _) => Ok(Self::Address(address.to_canonical())),
            (_, [first, ..]) if first.parse::<IpAddr>().is_ok() => Err("give one address, not a range"),
            (_, [namespace, kind @ .., name]) if kind.len() <= 1 && parts.iter().all(is_name) => {
                Ok(Self::Named {
                    name: Name::new(namespace, name),
                    kind: kind.first().map(|kind| (*kind).into()),
                })
            }
            (_, [name]) if name.split('.').any(|label| label == "svc") => {
                Err("policy goes by the pods behind a Service; give one of those, or the Service's address")
            }
            (_, [name]) if name.contains('.') && is_name(name) => Ok(Self::Domain(canonical(name))),
            _ => Err("write NAMESPACE/NAME or an IP address, or for a server a DNS name"),
        }
    }
}
