//! BGP as the user sets it up. The protocol is in the crate `bootlace-bgp`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::labels::{Labels, Selector};

pub const PORT: u16 = 179;
/// In seconds.
pub const HOLD_TIME: u16 = 30;

/// The value `bgp`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bgp {
    #[serde(rename = "localASN")]
    pub local_asn: u32,
    pub peers: Vec<Peer>,
    #[serde(rename = "advertisePodCIDR")]
    pub advertise_pod_cidr: bool,
    pub communities: Vec<Community>,
}

impl Bgp {
    /// The routers of a node with these labels. Of two entries with one address, the first counts.
    pub fn peers_of(&self, node: &Labels) -> Vec<Peer> {
        let mut peers: Vec<_> =
            self.peers.iter().filter(|peer| peer.node_selector.matches(node)).cloned().collect();
        peers.sort_by_key(|peer| peer.address);
        peers.dedup_by_key(|peer| peer.address);
        peers
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Peer {
    pub address: IpAddr,
    pub asn: u32,
    #[serde(default)]
    pub node_selector: Selector,
    #[serde(default = "default_port")]
    pub port: u16,
    /// A Secret in the agents' namespace, with the key `password`. Empty for none.
    #[serde(default)]
    pub password_secret: String,
    /// How many hops away it may be. `None` if it is on a link of the node's.
    #[serde(default, deserialize_with = "hops")]
    pub ebgp_multihop: Option<u8>,
    #[serde(default = "default_hold_time", deserialize_with = "seconds")]
    pub hold_time: u16,
    #[serde(default)]
    pub bfd: bool,
}

fn default_port() -> u16 {
    PORT
}

fn default_hold_time() -> u16 {
    HOLD_TIME
}

/// MetalLB has a flag here, and Cilium a number.
fn hops<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u8>, D::Error> {
    match Value::deserialize(from)? {
        Value::Bool(is_far) => Ok(is_far.then_some(u8::MAX)),
        number => {
            Ok(Some(u8::deserialize(number).map_err(serde::de::Error::custom)?).filter(|hops| *hops > 1))
        }
    }
}

fn seconds<'de, D: Deserializer<'de>>(from: D) -> Result<u16, D::Error> {
    let text = match Value::deserialize(from)? {
        Value::String(text) => text,
        number => number.to_string(),
    };
    parse_hold_time(&text).map_err(serde::de::Error::custom)
}

/// Seconds, or as MetalLB writes it: `90s`, `3m` or `1m30s`.
pub fn parse_hold_time(text: &str) -> Result<u16, String> {
    let (minutes, rest) = text.split_once('m').unwrap_or(("0", text));
    let rest = if rest.is_empty() { "0" } else { rest.strip_suffix('s').unwrap_or(rest) };
    let seconds = || minutes.parse::<u16>().ok()?.checked_mul(60)?.checked_add(rest.parse().ok()?);
    seconds()
        .filter(|seconds| *seconds >= 3)
        .ok_or_else(|| format!("{text:?} is no hold time; give 3 to 65535 seconds"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Community {
    Standard([u16; 2]),
    /// RFC 8092.
    Large([u32; 3]),
}

impl FromStr for Community {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn numbers<T: FromStr, const N: usize>(text: &str) -> Option<[T; N]> {
            text.split(':').map(|part| part.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
        }
        let spelt_out = match text {
            "no-export" => "65535:65281",
            "no-advertise" => "65535:65282",
            other => other.strip_prefix("large:").unwrap_or(other),
        };
        let community =
            numbers(spelt_out).map(Self::Standard).or_else(|| numbers(spelt_out).map(Self::Large));
        community.ok_or_else(|| {
            format!("{text:?} is no community; write 65000:100, 4200000000:1:2, no-export or no-advertise")
        })
    }
}

impl TryFrom<String> for Community {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.trim().parse()
    }
}

impl From<Community> for String {
    fn from(community: Community) -> Self {
        community.to_string()
    }
}

impl fmt::Display for Community {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Standard([asn, value]) => write!(f, "{asn}:{value}"),
            Self::Large([asn, first, second]) => write!(f, "{asn}:{first}:{second}"),
        }
    }
}

#[test]
fn hold_times_and_communities_are_read_as_other_tools_write_them() {
    let times = ["9", "90s", "3m", "1m30s", "2", "0", "", "5ms", "1h", "2000m"]
        .map(|text| parse_hold_time(text).ok());
    assert_eq!(times, [Some(9), Some(90), Some(180), Some(90), None, None, None, None, None, None]);

    let read = |text: &str| text.parse::<Community>().map(String::from).ok();
    assert_eq!(
        ["no-export", "large:4200000000:1:2"].map(read),
        ["65535:65281", "4200000000:1:2"].map(|it| Some(it.into()))
    );
    assert_eq!(["70000:1", "1", "1:2:3:4", "a:b"].map(read), [None, None, None, None]);
}
