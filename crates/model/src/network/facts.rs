//! All that the network's plan reads.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::host::Host;
use crate::net::{Family, gateway_ip};
use crate::nodes::Nodes;
use crate::objects::{Name, Node};
use crate::settings::Settings;

pub struct Facts<'a> {
    pub settings: &'a Settings,
    pub me: &'a Name,
    pub local: &'a LocalNode,
    pub nodes: &'a Nodes,
    pub host: &'a Host,
}

/// This node's place in the cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalNode {
    /// Where peers reach it.
    pub underlay: Vec<IpAddr>,
    /// Empty if it has none that it may use.
    pub pod_cidrs: Vec<IpNet>,
    /// What the control plane says of the ranges that pod CIDRs come from. Some may be out of use.
    pub cluster_cidrs: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub api_server: Option<IpAddr>,
}

impl LocalNode {
    /// The gateway IP in the family of `like`.
    pub fn gateway_ip(&self, like: IpAddr) -> Option<IpAddr> {
        self.pod_cidrs.iter().find(|cidr| Family::of(like).has(cidr.addr())).map(gateway_ip)
    }

    /// The peer's address in the first family that we have too.
    pub(super) fn underlay_of(&self, peer: &Node) -> Option<IpAddr> {
        self.underlay.iter().find_map(|own| peer.claim.underlay_like(*own))
    }
}

impl Facts<'_> {
    /// Either node's wish is enough, so that the two stay in touch while encryption is turned on or off.
    pub(super) fn encrypts_with(&self, peer: &Node) -> bool {
        self.settings.encryption.enabled || peer.claim.refuses_cleartext()
    }
}
