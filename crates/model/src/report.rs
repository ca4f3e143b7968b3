//! What an agent says about itself. `status`, the readiness probe and Events all read this.
//!
//! Readers and writers may be releases apart: fields are only ever added, with defaults.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::objects::Name;
use crate::objects::policy::Resource;
use crate::reason::{Reason, Severity};

pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    pub format: u32,
    pub node: String,
    pub version: String,
    /// When this run of the agent began, in Unix seconds. A report older than its container is stale.
    pub started_at: u64,
    /// Every stage, in order.
    pub stages: Vec<StageReport>,
    pub api: Option<ApiPath>,
    #[serde(rename = "podBlocks")]
    pub pod_cidrs: Vec<IpNet>,
    pub pod_mtu: Option<u32>,
    /// `None` if pod traffic is not encrypted.
    pub encryption: Option<Encryption>,
    pub addresses_in_use: usize,
    /// How many peers there are; `peers` holds the sample that is probed.
    pub peer_count: usize,
    pub peers: Vec<PeerReport>,
    /// The LoadBalancer addresses that this node answers ARP and NDP for.
    pub announced: Vec<IpAddr>,
    pub bgp: Vec<SessionReport>,
    pub vips: Vec<VipReport>,
    /// Faults outside the stages. Any of them fails `status`.
    pub problems: Vec<Problem>,
    /// Worth knowing, but nothing is broken.
    pub warnings: Vec<Problem>,
}

impl Report {
    /// The first stage that is not done.
    pub fn waiting_on(&self) -> Option<&StageReport> {
        self.stages.iter().find(|stage| !stage.done)
    }

    pub fn is_healthy(&self) -> bool {
        !self.stages.is_empty()
            && self.waiting_on().is_none()
            && self.problems.is_empty()
            && self.peers.iter().all(|peer| peer.reach == Reach::Reached)
    }
}

/// The steps of start-up. Each waits only on earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Kernel,
    Api,
    PodRange,
    Sync,
    Datapath,
    CniConfig,
    Kubelet,
    /// A stage that a later release added.
    #[serde(other)]
    Other,
}

impl Stage {
    pub const ALL: [Self; 7] =
        [Self::Kernel, Self::Api, Self::PodRange, Self::Sync, Self::Datapath, Self::CniConfig, Self::Kubelet];
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "kernel support",
            Self::Api => "API server found",
            Self::PodRange => "pod range known and safe",
            Self::Sync => "first full sync",
            Self::Datapath => "datapath attached",
            Self::CniConfig => "CNI config written",
            Self::Kubelet => "kubelet sees the network",
            Self::Other => "a stage of a newer release",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StageReport {
    pub stage: Stage,
    pub done: bool,
    /// Why the stage is not done. Absent if it only waits for an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    pub fix: String,
}

impl Problem {
    pub fn new(reason: Reason, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { reason, message: message.into(), fix: fix.into() }
    }

    pub fn is_warning(&self) -> bool {
        self.reason.severity() == Severity::Warning
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}.", self.message, self.fix)
    }
}

/// What an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub name: Name,
    pub uid: Box<str>,
}

impl Subject {
    /// A Node, a Pod or a Service.
    pub fn core(kind: &'static str, name: &Name, uid: &str) -> Self {
        Self { api_version: "v1", kind, name: name.clone(), uid: uid.into() }
    }

    pub fn of(resource: Resource, name: &Name, uid: &str) -> Self {
        Self { api_version: resource.api_versions[0], ..Self::core(resource.kind, name, uid) }
    }
}

/// What runs WireGuard on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encryption {
    Kernel,
    /// The agent itself, for want of the kernel's.
    Fallback,
    /// Something that a later release added.
    #[serde(other)]
    Other,
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kernel => "WireGuard in the kernel",
            Self::Fallback => "WireGuard in the agent (the fallback)",
            Self::Other => "a means of a newer release",
        })
    }
}

/// How the agent's API client fares.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiState {
    /// The way in use, or each candidate and why it failed.
    pub path: Result<ApiPath, Problem>,
    /// An API server's own address, never loopback. It stays known through an outage.
    pub server: Option<IpAddr>,
    /// Every address by which this agent or the kubelet was set to reach the API during this run.
    pub addresses: BTreeSet<SocketAddr>,
    pub warnings: Vec<Problem>,
    /// How often the way in use has changed to another.
    pub failovers: u64,
}

/// The way to the API server that is in use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiPath {
    /// `host:port`.
    pub address: String,
    /// How it was found, in words.
    pub found_by: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerReport {
    pub node: String,
    pub underlay: IpAddr,
    /// `tunnel`, `native`, `wireguard` or `none`.
    pub path: String,
    /// Why that path, in words.
    #[serde(default)]
    pub why: String,
    pub reach: Reach,
    /// Why the peer is not reached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
}

/// A control-plane VIP, as one node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VipReport {
    pub address: IpAddr,
    pub held_here: bool,
    /// The address that the holder advertises from. Only a node in the election knows it.
    pub holder: Option<IpAddr>,
    /// How this node's API server ranks it, in words.
    pub health: Option<String>,
    /// Its sessions, if it is announced by BGP. Every healthy node then holds it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bgp: Vec<SessionReport>,
    /// The API servers over which this node spreads connections.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub balanced_over: Vec<IpAddr>,
}

impl VipReport {
    /// From a node that has no process for it.
    pub fn absent(address: IpAddr) -> Self {
        Self {
            address,
            held_here: false,
            holder: None,
            health: None,
            bgp: Vec::new(),
            balanced_over: Vec::new(),
        }
    }
}

/// The outcome of probing a peer along the path that pods use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reach {
    Reached,
    /// The node answers on its own address, but not on the pod path.
    Blocked,
    /// The node answers on neither.
    Silent,
    /// No verdict yet.
    #[serde(other)]
    Probing,
}

/// One node's session with one router.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionReport {
    pub peer: IpAddr,
    pub asn: u32,
    pub established: bool,
    /// Whether the router keeps the routes while the session restarts.
    pub graceful_restart: bool,
    /// Whether BFD is up. `None` if it is not wanted.
    pub bfd: Option<bool>,
    pub route_count: usize,
    /// The first of them.
    pub routes: Vec<IpNet>,
    /// Why it is not established.
    pub problem: Option<Problem>,
}

impl SessionReport {
    pub fn down(peer: IpAddr, asn: u32, why: &str, fix: impl Into<String>) -> Self {
        let problem = Problem::new(Reason::BgpSessionDown, format!("BGP with {peer} is down: {why}"), fix);
        Self {
            peer,
            asn,
            established: false,
            graceful_restart: false,
            bfd: None,
            route_count: 0,
            routes: Vec::new(),
            problem: Some(problem),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> + use<> {
        let peer = self.peer;
        let without_bfd = (self.established && self.bfd == Some(false)).then(|| {
            let message = format!("router {peer} has no BFD session with this node");
            Problem::new(
                Reason::BfdDown,
                message,
                "turn BFD on for this neighbour there, without authentication",
            )
        });
        let forgets = (self.established && !self.graceful_restart).then(|| {
            let message = format!("router {peer} drops this node's routes whenever its agent restarts");
            Problem::new(
                Reason::BgpNoGracefulRestart,
                message,
                "turn graceful restart on for this neighbour there",
            )
        });
        [self.problem.clone(), without_bfd, forgets].into_iter().flatten()
    }
}
