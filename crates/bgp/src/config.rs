//! Whom to speak to, and what to say.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use bootlace_model::bgp::Community;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A change to any of this takes a new connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub local_asn: u32,
    pub peer: SocketAddr,
    pub peer_asn: u32,
    /// In seconds.
    pub hold_time: u16,
    /// How many hops away an external peer may be, if more than one.
    pub multihop: Option<u8>,
    /// Holds the key for TCP MD5. It is read for each connection, so that it can be rotated.
    pub password_file: Option<PathBuf>,
}

impl Config {
    pub fn is_internal(&self) -> bool {
        self.local_asn == self.peer_asn
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Advertisement {
    /// Each with its MED. A router prefers the lowest.
    pub routes: BTreeMap<IpNet, u32>,
    pub communities: Vec<Community>,
    /// For routes of the other family than the session's. Without one, those are not sent.
    pub next_hops: Vec<IpAddr>,
}
