//! Keeps `/run/bootlace`, the lock on it, and the CNI plugin's socket in it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::Context as _;
use bootlace_cni::protocol::SOCKET;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;
use tokio::sync::mpsc;

use super::controller::{Context, Controller, not_saved};
use crate::notifications::Notified;
use crate::store::{RUN_DIR, files};

pub struct RunDir {
    lock: File,
    /// Its device and inode.
    socket: Option<(u64, u64)>,
    /// To the server, which drops the listener that it had.
    listeners: mpsc::UnboundedSender<UnixListener>,
}

impl RunDir {
    /// Fails if another agent runs.
    pub fn lock(listeners: mpsc::UnboundedSender<UnixListener>) -> anyhow::Result<Self> {
        let mut run_dir = Self { lock: files::lock(Path::new(RUN_DIR))?, socket: None, listeners };
        // At once, so that `status --local` is answered while the programs load. The first run reports a failure.
        let _ = run_dir.ensure();
        Ok(run_dir)
    }

    fn ensure(&mut self) -> anyhow::Result<()> {
        let locked = self.lock.metadata()?;
        if identity(RUN_DIR) != Some((locked.dev(), locked.ino())) {
            self.lock = files::lock(Path::new(RUN_DIR))?;
        }
        if self.socket.is_none() || identity(SOCKET) != self.socket {
            files::remove(Path::new(SOCKET))?;
            let listener =
                UnixListener::bind(SOCKET).with_context(|| format!("{SOCKET} cannot be opened"))?;
            listener.set_nonblocking(true)?;
            fs::set_permissions(SOCKET, Permissions::from_mode(files::PRIVATE))?;
            self.listeners.send(listener)?;
            self.socket = identity(SOCKET);
        }
        Ok(())
    }
}

fn identity(path: &str) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

impl Controller for RunDir {
    fn inputs(&self, _: &NodeState, notified: &Notified) -> Version {
        notified.state_files
    }

    fn reconcile(&mut self, _: &mut Context) -> Conditions {
        Conditions::with(self.ensure().context("no pod can start").err().as_ref().map(not_saved))
    }
}
