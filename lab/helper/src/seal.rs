//! Makes a machine's file system like Talos's: read-only, and without a shell or any other program.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount};

use crate::init::{bind, mount_new};

/// Talos keeps these where no pod finds them: in the kubelet's container, or beside containerd. The rest are the lab's.
const KEPT: [&str; 8] = ["mount", "umount", "containerd-shim-runc-v2", "setpriv", "sh", "ip", "cat", "ls"];
const LAB_PROGRAMS: &str = "/run/lab/bin";

pub fn run() -> Result<()> {
    ensure!(Path::new(LAB_PROGRAMS).exists(), "this is not one of the lab's machines");
    for program in KEPT {
        fs::copy(Path::new("/usr/bin").join(program), Path::new(LAB_PROGRAMS).join(program))?;
    }
    for writable in ["/etc/cni", "/etc/kubernetes"].map(Path::new) {
        bind(writable, writable)?;
    }
    ["/usr/bin", "/usr/sbin", "/tmp"].into_iter().try_for_each(|dir| mount_new("tmpfs", dir, ""))?;
    // With MS_BIND this changes only the machine's own mounts, and not the host's file system.
    let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
    for dir in ["/", "/etc", "/usr/bin", "/usr/sbin"] {
        mount(None::<&str>, dir, None::<&str>, read_only, None::<&str>)?;
    }
    Ok(())
}
