//! The WireGuard device's configuration.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bootlace_model::key::PublicKey;
use bootlace_model::network::{Path, Plan};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// All that the device needs but the private key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub port: u16,
    pub mtu: u32,
    pub peers: BTreeMap<PublicKey, Peer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub endpoint: SocketAddr,
    /// What is sent to the peer, and the only sources accepted from it.
    #[serde(rename = "blocks")]
    pub pod_cidrs: Vec<IpNet>,
}

impl Config {
    pub fn new(plan: &Plan, port: u16) -> Self {
        let peers = plan.peers.values().filter(|peer| peer.path == Path::WireGuard).filter_map(|peer| {
            Some((
                peer.key?,
                Peer {
                    endpoint: (peer.underlay, peer.wireguard_port).into(),
                    pod_cidrs: peer.pod_cidrs.clone(),
                },
            ))
        });
        Self { port, mtu: *plan.pod_mtu, peers: peers.collect() }
    }
}
