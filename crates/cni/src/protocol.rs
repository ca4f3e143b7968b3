//! The protocol of the agent's socket: one line of JSON each way.
//!
//! The binary on the host and the running agent can be a release apart, so requests carry a version, and fields are
//! only ever added.

use std::net::IpAddr;

pub use bootlace_model::endpoints::Attachment;
use bootlace_model::endpoints::Bandwidth;
use bootlace_model::services::HostPort;
use serde::{Deserialize, Serialize};

pub const SOCKET: &str = "/run/bootlace/agent.sock";
pub const VERSION: u32 = 1;
/// The longest request that the agent reads, in bytes.
pub const MAX_REQUEST: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<R = Request> {
    pub version: u32,
    pub request: R,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Request {
    /// Comes with a descriptor of the pod's network namespace. Answered with [`Connected`].
    Add(NewPod),
    Del(Attachment),
    /// Comes with the namespace too. Answered with [`Connected`].
    Check(Attachment),
    /// Removes every attachment but these.
    Gc {
        keep: Vec<Attachment>,
    },
    /// Succeeds if an `Add` could.
    Ready,
    /// Answered with the agent's report.
    Status,
}

pub type Reply<T> = Result<T, Refusal>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewPod {
    pub attachment: Attachment,
    pub namespace: String,
    pub name: String,
    /// Older runtimes do not provide it.
    #[serde(default)]
    pub uid: Option<String>,
    pub host_ports: Vec<HostPort>,
    #[serde(default)]
    pub bandwidth: Bandwidth,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connected {
    pub host_device: String,
    pub pod_mac: [u8; 6],
    pub addresses: Vec<PodAddress>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodAddress {
    pub address: IpAddr,
    pub gateway: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The same request may succeed later.
    pub transient: bool,
    pub message: String,
}

impl Refusal {
    pub fn for_now(message: impl Into<String>) -> Self {
        Self { transient: true, message: message.into() }
    }

    pub fn for_good(message: impl Into<String>) -> Self {
        Self { transient: false, message: message.into() }
    }
}
