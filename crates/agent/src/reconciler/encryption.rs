//! This node's WireGuard key, and the device that uses it.
//!
//! A key lasts only as long as the Node names it. So removing the annotation rotates the key, and a machine
//! cloned with another's disk makes its own.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bootlace_datapath::net::{Network, WIREGUARD_DEVICE};
use bootlace_datapath::wireguard::{Config, PrivateKey, WireGuard};
use bootlace_model::network::{Device, PublicKey};
use bootlace_model::report;

use crate::{RUN_DIR, STATE_DIR, files};

pub struct Encryption {
    key: KeyFile,
    device: WireGuard,
    /// The fallback's, as stored for the next run.
    recorded: Option<Config>,
    /// `None` while the device does not work.
    pub driver: Option<report::Encryption>,
}

fn record() -> PathBuf {
    Path::new(RUN_DIR).join("wireguard.json")
}

impl Encryption {
    /// Restarts an earlier run's fallback at once: traffic must not wait for the API server.
    pub fn resume() -> Self {
        let key = KeyFile::open(Path::new(STATE_DIR).join("wireguard-key.json"));
        let mut encryption = Self { key, device: WireGuard::default(), recorded: None, driver: None };
        if let Err(error) = encryption.resume_fallback() {
            tracing::warn!("WireGuard waits for the first full sync: {error:#}");
        }
        encryption
    }

    fn resume_fallback(&mut self) -> anyhow::Result<()> {
        let mut network = Network::open()?;
        let device =
            network.find_device(WIREGUARD_DEVICE)?.filter(|device| device.up && !device.is_wireguard);
        self.recorded = files::load(&record())?;
        if let (Some(device), Some(key), Some(config)) = (device, &self.key.held, &self.recorded) {
            self.driver = Some(self.device.ensure(&mut network, &device, key, config)?);
        }
        Ok(())
    }

    /// `published` is the key that this node's Node names.
    pub fn ensure(
        &mut self,
        network: &mut Network,
        device: &Device,
        published: Option<PublicKey>,
        config: Config,
    ) -> anyhow::Result<()> {
        self.driver = None;
        self.driver = Some(self.device.ensure(network, device, self.key.ensure(published)?, &config)?);
        if !device.is_wireguard && self.recorded.as_ref() != Some(&config) {
            files::store(&record(), &config)?;
            self.recorded = Some(config);
        }
        Ok(())
    }

    /// Frees the fallback's port, once the device is gone.
    pub fn stop(&mut self) {
        (self.device, self.driver) = (WireGuard::default(), None);
    }

    /// What the Node should name, given what it does.
    pub fn key_to_publish(&self, published: Option<PublicKey>) -> Option<PublicKey> {
        self.driver.and(self.key.usable(published)).map(PrivateKey::public)
    }
}

struct KeyFile {
    path: PathBuf,
    held: Option<PrivateKey>,
    /// Made by this run, and not yet seen on the Node.
    is_new: bool,
}

impl KeyFile {
    fn open(path: PathBuf) -> Self {
        // The parser's complaint could quote the key.
        let held = files::load(&path).unwrap_or_else(|_| {
            tracing::warn!("{} cannot be read, so this node will make a new key", path.display());
            None
        });
        Self { path, held, is_new: false }
    }

    fn usable(&self, published: Option<PublicKey>) -> Option<&PrivateKey> {
        self.held.as_ref().filter(|key| self.is_new || published == Some(key.public()))
    }

    fn ensure(&mut self, published: Option<PublicKey>) -> anyhow::Result<&PrivateKey> {
        let key = match self.usable(published) {
            Some(key) => key.clone(),
            None => {
                let key = PrivateKey::generate().context("making a WireGuard key")?;
                files::store(&self.path, &key)?;
                tracing::info!("made a WireGuard key, whose public half is {}", key.public());
                key
            }
        };
        self.is_new = published != Some(key.public());
        Ok(self.held.insert(key))
    }
}

#[test]
fn a_key_lasts_as_long_as_the_node_names_it() {
    use std::os::unix::fs::PermissionsExt;

    let ipcache = tempfile::tempdir().unwrap();
    let path = ipcache.path().join("key.json");
    let restart = || KeyFile::open(path.clone());
    let ensure = |file: &mut KeyFile, published| Some(file.ensure(published).unwrap().public());

    let mut file = restart();
    let first = ensure(&mut file, None);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(ensure(&mut file, None), first, "it is still being published");
    assert_eq!(ensure(&mut file, first), first);
    assert_eq!(ensure(&mut restart(), first), first);

    assert!(file.usable(None).is_none());
    let second = ensure(&mut file, None);
    assert_ne!(second, first);
    let third = ensure(&mut restart(), None);
    assert_ne!(third, second, "it was withdrawn while the agent was down");

    std::fs::write(&path, "{").unwrap();
    assert_ne!(ensure(&mut restart(), third), third);
}
