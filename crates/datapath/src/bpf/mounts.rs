//! The host's file systems that the programs need.

use std::path::Path;

use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

const BPFFS: &str = "/sys/fs/bpf";
pub const PIN_ROOT: &str = "/sys/fs/bpf/bootlace";

fn is_mounted(path: &str, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}

pub fn ensure_bpffs() -> anyhow::Result<()> {
    if is_mounted(BPFFS, BPF_FS_MAGIC) {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=700"))
        .with_context(|| format!("the BPF file system cannot be mounted on {BPFFS}"))
}

/// The root of the cgroup v2 hierarchy, on a unified or a hybrid host.
pub fn cgroup_root() -> Option<&'static Path> {
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .into_iter()
        .find(|path| is_mounted(path, CGROUP2_SUPER_MAGIC))
        .map(Path::new)
}
