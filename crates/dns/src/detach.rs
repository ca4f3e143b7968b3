//! Leaves the agent's container, all of whose processes the runtime ends with it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use bootlace_datapath::bpf::cgroup_root;
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, statfs};

const CGROUP: &str = "bootlace-dns";
const HIERARCHIES: &str = "/sys/fs/cgroup";

pub fn leave_agent() -> anyhow::Result<()> {
    setns(io::stdin().as_fd(), CloneFlags::CLONE_NEWNET)
        .context("standard input must be a network namespace")?;
    nix::unistd::setsid()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    leave_cgroups().context("leaving the agent's cgroup")
}

fn leave_cgroups() -> io::Result<()> {
    setns(File::open("/proc/1/ns/cgroup")?, CloneFlags::CLONE_NEWCGROUP)?;
    let join = |cgroup: &Path| fs::write(cgroup.join("cgroup.procs"), "0");
    let is_version_1 = |path: &Path| statfs(path).is_ok_and(|it| it.filesystem_type() == CGROUP_SUPER_MAGIC);
    for root in fs::read_dir(HIERARCHIES)?.flatten().map(|entry| entry.path()).filter(|it| is_version_1(it)) {
        join(&root)?;
    }
    // The root of a container's version 2 hierarchy takes no processes.
    let own = cgroup_root().ok_or(io::ErrorKind::NotFound)?.join(CGROUP);
    fs::create_dir_all(&own).and_then(|()| join(&own))
}

/// Waits for the proxies in it, which end once their device is gone.
pub fn remove_cgroup() -> io::Result<()> {
    let Some(own) = cgroup_root().map(|root| root.join(CGROUP)).filter(|own| own.exists()) else {
        return Ok(());
    };
    let deadline = Instant::now() + 2 * crate::PATIENCE;
    loop {
        match fs::remove_dir(&own) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(100));
            }
            outcome => return outcome,
        }
    }
}
