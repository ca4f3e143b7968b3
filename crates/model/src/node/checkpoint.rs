//! What an agent needs of the cluster to go on mending and probing after a restart without the API server.
//!
//! Services and policies are not in it: their maps stay as they are until the API server has listed them.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::objects::{Name, Node};
use crate::services::Balanced;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Checkpoint {
    pub nodes: Vec<(Name, Arc<Node>)>,
    pub cluster_cidrs: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub api_server: Option<IpAddr>,
    /// The LoadBalancer addresses that nodes announce.
    pub balanced: Vec<(IpAddr, Balanced)>,
    pub uses_dsr: bool,
}
