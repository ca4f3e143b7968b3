//! Gives the WireGuard device its key and its peers, whether the kernel drives it or this process does.

use std::io;

use anyhow::anyhow;
use bootlace_model::host::{Device, DeviceKind, WIREGUARD_DEVICE};
use bootlace_model::key::PublicKey;
use bootlace_model::report::Encryption;

use super::fallback::Fallback;
use super::{Config, PrivateKey, kernel};
use crate::net::Network;

/// A kernel device carries on when this is dropped. A TUN device stays too, and drops what it is given.
#[derive(Default)]
pub struct WireGuard {
    fallback: Option<Fallback>,
    applied: Option<(PublicKey, Config)>,
}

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
        self.fallback.take_if(|fallback| !fallback.serves(device.index, config.port));
        let applied =
            self.applied.take().filter(|(applied, _)| *applied == key.public()).map(|(_, config)| config);
        match &self.fallback {
            _ if device.kind == DeviceKind::WireGuard => {
                kernel::configure(device.index, key, config, applied.as_ref())?
            }
            Some(_) if applied.as_ref() == Some(config) => {}
            Some(fallback) => fallback.configure(key, config),
            None => self.fallback = Some(Fallback::start(device, key, config)?),
        }
        self.applied = Some((key.public(), config.clone()));
        Ok(if self.fallback.is_some() { Encryption::Fallback } else { Encryption::Kernel })
    }
}
