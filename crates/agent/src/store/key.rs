//! This node's WireGuard key.
//!
//! A key lasts only as long as the Node names it. So removing the annotation rotates the key, and a machine
//! cloned with another's disk makes its own.

use std::path::PathBuf;

use anyhow::Context;
use bootlace_datapath::wireguard::PrivateKey;
use bootlace_model::key::PublicKey;

use super::files;

pub struct KeyFile {
    path: PathBuf,
    held: Option<PrivateKey>,
    /// Made by this run, and not yet seen on the Node.
    is_new: bool,
}

impl KeyFile {
    pub fn open(path: PathBuf) -> Self {
        // The parser's complaint could quote the key.
        let held = files::load(&path).unwrap_or_else(|_| {
            tracing::warn!("{} cannot be read, so this node will make a new key", path.display());
            None
        });
        Self { path, held, is_new: false }
    }

    pub fn held(&self) -> Option<&PrivateKey> {
        self.held.as_ref()
    }

    pub fn save_if_lost(&self) -> anyhow::Result<()> {
        self.held.as_ref().filter(|_| !self.path.exists()).map_or(Ok(()), |key| files::store(&self.path, key))
    }

    fn usable(&self, published: Option<PublicKey>) -> Option<&PrivateKey> {
        self.held.as_ref().filter(|key| self.is_new || published == Some(key.public()))
    }

    /// `published` is the key that this node's Node names.
    pub fn ensure(&mut self, published: Option<PublicKey>) -> anyhow::Result<&PrivateKey> {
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

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("key.json");
    let restart = || KeyFile::open(path.clone());
    let ensure = |file: &mut KeyFile, published| Some(file.ensure(published).unwrap().public());

    let mut file = restart();
    let first = ensure(&mut file, None);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(ensure(&mut file, None), first, "it is still being published");
    assert_eq!(ensure(&mut file, first), first);
    assert_eq!(ensure(&mut restart(), first), first);

    std::fs::remove_file(&path).unwrap();
    file.save_if_lost().unwrap();
    assert_eq!(ensure(&mut restart(), first), first);

    assert!(file.usable(None).is_none());
    let second = ensure(&mut file, None);
    assert_ne!(second, first);
    let third = ensure(&mut restart(), None);
    assert_ne!(third, second, "it was withdrawn while the agent was down");

    std::fs::write(&path, "{").unwrap();
    assert_ne!(ensure(&mut restart(), third), third);
}
