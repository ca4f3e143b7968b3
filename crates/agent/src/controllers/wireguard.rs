//! Gives the WireGuard device this node's key and its peers.

use std::path::{Path, PathBuf};

use bootlace_datapath::net::Network;
use bootlace_datapath::wireguard::{self, Config};
use bootlace_model::host::{DeviceKind, WIREGUARD_DEVICE};
use bootlace_model::key::PublicKey;
use bootlace_model::node::{Conditions, Event, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::report::Encryption;
use bootlace_model::settings::Settings;
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, failure, not_saved, required};
use crate::notifications::Notified;
use crate::store::files::Record;
use crate::store::key::KeyFile;
use crate::store::{RUN_DIR, STATE_DIR};

/// The kernel tells of its peers only all at once, so with more than these it is asked less often.
const PEERS_PER_CHECK: usize = 256;

pub struct WireGuard {
    key: KeyFile,
    device: wireguard::WireGuard,
    /// The fallback's config, for the next run.
    record: Record<Config>,
}

fn record_path() -> PathBuf {
    Path::new(RUN_DIR).join("wireguard.json")
}

impl WireGuard {
    /// Restarts an earlier run's fallback at once: traffic must not wait for the API server.
    pub fn resume(network: &mut Network) -> Self {
        let key = KeyFile::open(Path::new(STATE_DIR).join("wireguard-key.json"));
        let mut resumed = Self { key, device: Default::default(), record: Record::open(record_path()) };
        if let Err(error) = resumed.resume_fallback(network) {
            tracing::warn!("WireGuard waits for the first full sync: {error:#}");
        }
        resumed
    }

    fn resume_fallback(&mut self, network: &mut Network) -> anyhow::Result<()> {
        let device =
            network.find_device(WIREGUARD_DEVICE)?.filter(|it| it.up && it.kind != DeviceKind::WireGuard);
        if let (Some(device), Some(key), Some(config)) = (device, self.key.held(), self.record.get()) {
            self.device.ensure(network, &device, key, config)?;
        }
        Ok(())
    }

    /// `None` if there is no device to configure.
    fn ensure(
        &mut self,
        Context { node, network, .. }: &mut Context,
    ) -> anyhow::Result<Option<(Encryption, PublicKey)>> {
        let Some(device) = node.tunnels().wireguard.and_then(|index| node.host.devices.get(&index)) else {
            // This frees the fallback's port.
            self.device = Default::default();
            return Ok(None);
        };
        let published = match node.cluster.nodes_are_listed() {
            true => node.cluster.node().map(|node| node.claim.key),
            false => None,
        };
        // Only a Node that no longer names the key rotates it.
        let published = published.unwrap_or_else(|| self.key.held().map(|key| key.public()));
        let (key, config) =
            (self.key.ensure(published)?, Config::new(&node.network, node.settings.encryption.port));
        let driver = self.device.ensure(network, device, key, &config)?;
        if driver == Encryption::Fallback {
            self.record.set(config);
        }
        Ok(Some((driver, key.public())))
    }
}

/// With encryption off here, a failure cuts off only the peers that have it on.
pub fn conditions(settings: &Settings, outcome: anyhow::Result<()>) -> Conditions {
    match outcome {
        Err(error) if !settings.encryption.enabled => {
            Conditions::with([failure(Reason::DatapathFailed, &error)])
        }
        outcome => required(outcome),
    }
}

impl Controller for WireGuard {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        let of_peers =
            node.cluster.nodes.version() + node.cluster.lists_version() + node.network.peers.version();
        of_peers + node.network.pod_mtu.version() + node.tunnels_version() + notified.state_files
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let outcome = self.ensure(cx);
        let working = outcome.as_ref().ok().copied().flatten();
        cx.events.push(Event::WireGuard(working));
        let mut conditions = conditions(&cx.node.settings, outcome.map(drop));
        if working.is_some() {
            let saved = self.key.save_if_lost().and(self.record.save());
            conditions.problems.extend(saved.err().map(|error| (None, not_saved(&error))));
        }
        conditions
    }

    /// Configuring reads the device and writes only what differs, so it is its own check.
    fn has_drifted(&mut self, cx: &mut Context, turn: usize) -> bool {
        turn.is_multiple_of(1 + cx.node.network.peers.len() / PEERS_PER_CHECK) && self.ensure(cx).is_err()
    }
}
