//! Gives the WireGuard device its key and its peers, whether the kernel drives it or this process does.

mod fallback;
mod kernel;
mod key;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;

use anyhow::anyhow;
use bootlace_model::network::{Device, Path, Plan, PublicKey};
use bootlace_model::report::Encryption;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::{Network, WIREGUARD_DEVICE};
use fallback::Fallback;
pub use key::PrivateKey;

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
        let peers = plan.peers.iter().filter(|peer| peer.path == Path::WireGuard).filter_map(|peer| {
            Some((
                peer.key?,
                Peer {
                    endpoint: (peer.underlay, peer.wireguard_port).into(),
                    pod_cidrs: peer.pod_cidrs.clone(),
                },
            ))
        });
        Self { port, mtu: plan.pod_mtu, peers: peers.collect() }
    }
}

/// A kernel device carries on when this is dropped. A TUN device stays too, and drops what it is given.
#[derive(Default)]
pub struct WireGuard(Option<Fallback>);

impl WireGuard {
    /// Configures `device` and brings it up. Sessions with unchanged peers go on.
    ///
    /// A peer that is added later is greeted with a handshake. It has been trying to reach us since before we
    /// knew its key, and would wait five seconds to try again.
    pub fn ensure(
        &mut self,
        network: &mut Network,
        device: &Device,
        key: &PrivateKey,
        config: &Config,
    ) -> anyhow::Result<Encryption> {
        let mut start = || {
            let driver = self.configure(device, key, config)?;
            if !device.up {
                network.bring_up(WIREGUARD_DEVICE)?;
            }
            io::Result::Ok(driver)
        };
        start().map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => anyhow!(
                "UDP port {} is taken, perhaps by Cilium; remove its WireGuard device, or set encryption.port",
                config.port
            ),
            _ => anyhow!("setting {WIREGUARD_DEVICE} up: {error}"),
        })
    }

    fn configure(&mut self, device: &Device, key: &PrivateKey, config: &Config) -> io::Result<Encryption> {
        self.0.take_if(|fallback| !fallback.serves(device.index, config.port));
        match &self.0 {
            _ if device.is_wireguard => {
                return kernel::configure(device.index, key, config).map(|()| Encryption::Kernel);
            }
            Some(fallback) => fallback.configure(key, config),
            None => self.0 = Some(Fallback::start(device, key, config)?),
        }
        Ok(Encryption::Fallback)
    }
}
