//! What the agent keeps on the host's disks. Every later release must be able to read it.

pub mod checkpoint;
pub mod endpoints;
pub mod files;
pub mod key;

use std::path::{Path, PathBuf};

/// Until reboot, like the pods and the pinned maps.
pub const RUN_DIR: &str = "/run/bootlace";
pub const STATE_DIR: &str = "/var/lib/bootlace";

/// What the sysctls were before Bootlace set them.
pub fn sysctls_path() -> PathBuf {
    Path::new(RUN_DIR).join("sysctls.json")
}
