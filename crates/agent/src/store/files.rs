//! Files that a reader sees whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const PRIVATE: u32 = 0o600;

/// How the name of a file ends while it is being written. No runtime takes it for a config.
pub const DRAFT: &str = ".new";

/// Writes beside `path`, waits for the disk, and renames.
pub fn replace(path: &Path, mode: u32, mut content: impl Read) -> anyhow::Result<()> {
    write_whole(path, mode, |file| io::copy(&mut content, file).and_then(|_| file.sync_all()))
}

fn write_whole(path: &Path, mode: u32, fill: impl FnOnce(&mut File) -> io::Result<()>) -> anyhow::Result<()> {
    let write = || {
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(io::ErrorKind::InvalidFilename.into());
        };
        fs::create_dir_all(directory)?;
        let draft = directory.join(format!(".{}{DRAFT}", name.display()));
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        let written = fill(&mut file);
        // A program cannot be run while it is open for writing.
        drop(file);
        written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
    };
    write().with_context(|| format!("{} cannot be written", path.display()))
}

pub fn remove(path: &Path) -> anyhow::Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("{} cannot be removed", path.display())),
    }
}

/// Nothing, if the folder cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Stored JSON. `format` rises only for a change that an older reader cannot ignore.
#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    content: T,
}

const FORMAT: u32 = 1;

pub fn store<T: Serialize>(path: &Path, content: &T) -> anyhow::Result<()> {
    replace(path, PRIVATE, &serde_json::to_vec(&Stored { format: FORMAT, content })?[..])
}

/// For what means nothing after a reboot, and so need not wait for the disk.
pub fn store_until_reboot<T: Serialize>(path: &Path, content: &T) -> anyhow::Result<()> {
    let json = serde_json::to_vec(&Stored { format: FORMAT, content })?;
    write_whole(path, PRIVATE, |file| file.write_all(&json))
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let read = || {
        let stored: Stored<serde_json::Value> = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        ensure!(stored.format == FORMAT, "a later release wrote it, in format {}", stored.format);
        Ok(Some(T::deserialize(stored.content)?))
    };
    read().with_context(|| format!("{} cannot be read", path.display()))
}

/// A value that is kept until reboot, and also in memory, so that it can be written again if its file is lost.
pub struct Record<T> {
    path: PathBuf,
    value: Option<T>,
    is_saved: bool,
}

impl<T: Serialize + DeserializeOwned + PartialEq> Record<T> {
    pub fn open(path: PathBuf) -> Self {
        let value = load(&path).inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default();
        Self { path, value, is_saved: true }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.as_ref()
    }

    pub fn set(&mut self, value: T) {
        self.is_saved &= self.value.as_ref() == Some(&value);
        self.value = Some(value);
    }

    /// Writes only if the value is new, or the file is gone.
    pub fn save(&mut self) -> anyhow::Result<()> {
        if let Some(value) = self.value.as_ref().filter(|_| !self.is_saved || !self.path.exists()) {
            store_until_reboot(&self.path, value)?;
            self.is_saved = true;
        }
        Ok(())
    }
}

/// Held by whoever may change the datapath: one agent, or `bootlace cleanup`.
pub fn lock(directory: &Path) -> anyhow::Result<File> {
    let open = || {
        DirBuilder::new().recursive(true).mode(0o700).create(directory).and_then(|()| File::open(directory))
    };
    let lock =
        open().with_context(|| format!("{} cannot be opened; this needs root", directory.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("a Bootlace agent is running on this node; remove its pod first")
        }
        locked => Ok(locked.map(|()| lock)?),
    }
}

#[test]
fn a_later_format_is_refused_by_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state.json");
    assert_eq!(load::<u8>(&path).unwrap(), None);
    store(&path, &7).unwrap();
    assert_eq!(load(&path).unwrap(), Some(7));
    fs::write(&path, r#"{"format": 2, "content": {}}"#).unwrap();
    assert!(format!("{:#}", load::<u8>(&path).unwrap_err()).contains("format 2"));
}
