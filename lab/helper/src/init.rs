//! A machine's PID 1: it makes the namespaces and the file system, then supervises the services.

use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::{sockets, supervisor};

/// In a machine's directory: its [`Hardware`].
pub const HARDWARE: &str = "hardware.json";
/// In a machine's directory: the host's number for its PID 1.
pub const PID: &str = "pid";
/// In a machine's directory: what survives a reboot.
pub const DISK: &str = "disk";
/// `PATH` inside a machine.
pub const PATH: &str = "/run/lab/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The cgroup of PID 1 and the services. Under v2 the machine's root may hold no process.
pub const SYSTEM_CGROUP: &str = "system";

/// The kubelet writes these unless they already read as it wants, and they apply to the whole host.
const HOST_WIDE_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

#[derive(Serialize, Deserialize)]
pub struct Hardware {
    pub hostname: String,
    /// These become the machine's root cgroups.
    pub cgroups: Vec<Cgroup>,
    /// Programs of the host to put on the machine's `PATH`, by name.
    pub programs: Vec<(String, PathBuf)>,
    /// Packages that the host has only unpacked. The machine sees them as installed.
    pub packages: PathBuf,
    pub bpffs: bool,
}

impl Hardware {
    fn read(machine: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(machine.join(HARDWARE))?)?)
    }
}

/// Starts PID 1, which takes over standard input and output.
pub fn boot(machine: &Path) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWPID).context("making a PID namespace")?;
    let mut init = Command::new(env::current_exe()?);
    init.env_clear().env("PATH", PATH).envs(env::vars_os().filter(|(name, _)| name == "GOMAXPROCS"));
    let pid = init.arg("init").arg(machine).current_dir("/").spawn()?.id();
    Ok(fs::write(machine.join(PID), pid.to_string())?)
}

/// Says `ready` once the namespaces exist, and starts the services when standard input ends. The lab plugs
/// the machine in between the two.
pub fn run(machine: &Path) -> Result<()> {
    let hardware = Hardware::read(machine)?;
    nix::unistd::setsid()?;
    hardware.cgroups.iter().try_for_each(|cgroup| cgroup.admit(0))?;
    let namespaces = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWCGROUP;
    unshare(namespaces).context("making the machine's namespaces")?;
    for cgroup in &hardware.cgroups {
        let system = cgroup.child(SYSTEM_CGROUP);
        system.create()?;
        system.admit(0)?;
        if cgroup.is_v2() {
            cgroup.delegate()?;
        }
    }
    nix::unistd::sethostname(&hardware.hostname)?;

    propagate(MsFlags::MS_PRIVATE)?;
    mount_kernel(&hardware)?;
    mount_disk(&machine.join(DISK), &hardware.packages)?;
    propagate(MsFlags::MS_SHARED)?;

    sockets::serve(machine)?;
    println!("ready");
    io::stdin().read_to_end(&mut Vec::new())?;
    supervisor::run(machine)
}

/// Becomes `command`, in the machine's namespaces and cgroups.
pub fn enter(machine: &Path, pid: &str, command: &[&str]) -> Result<()> {
    for cgroup in Hardware::read(machine)?.cgroups {
        cgroup.child(SYSTEM_CGROUP).admit(0)?;
    }
    let namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--"];
    let mut nsenter = Command::new("nsenter");
    Err(nsenter.args(["--target", pid]).args(namespaces).args(command).env("PATH", PATH).exec())
        .context("running nsenter")
}

fn mount_kernel(hardware: &Hardware) -> Result<()> {
    mount_new("proc", "/proc", "")?;
    // Detached rather than covered, so that the mount table does not list the host's cgroups.
    umount2("/sys", MntFlags::MNT_DETACH).context("detaching the host's /sys")?;
    mount_new("sysfs", "/sys", "")?;
    mount_cgroups(&hardware.cgroups)?;
    if hardware.bpffs {
        mount_new("bpf", "/sys/fs/bpf", "")?;
    }

    mount_new("tmpfs", "/run", "mode=755")?;
    fs::create_dir_all("/run/lab/bin")?;
    for (name, program) in &hardware.programs {
        let target = Path::new("/run/lab/bin").join(name);
        fs::write(&target, "")?;
        bind(program, &target)?;
    }
    for (sysctl, value) in HOST_WIDE_SYSCTLS {
        let stand_in = Path::new("/run/lab").join(sysctl.replace('/', "."));
        fs::write(&stand_in, value)?;
        bind(&stand_in, &Path::new("/proc/sys").join(sysctl))?;
    }
    Ok(())
}

/// Mounts the same hierarchies as the host has, where systemd would.
fn mount_cgroups(cgroups: &[Cgroup]) -> Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    if cgroups.iter().all(Cgroup::is_v2) {
        return mount_new("cgroup2", root, "");
    }
    mount_new("tmpfs", root, "mode=755")?;
    for Cgroup { controllers, .. } in cgroups {
        match controllers.strip_prefix("name=") {
            _ if controllers.is_empty() => mount_new("cgroup2", root.join("unified"), "")?,
            Some(name) => mount_new("cgroup", root.join(name), &format!("none,{controllers}"))?,
            None => mount_new("cgroup", root.join(controllers), controllers)?,
        }
        if controllers.contains(',') {
            controllers.split(',').try_for_each(|controller| symlink(controllers, root.join(controller)))?;
        }
    }
    Ok(())
}

fn mount_disk(disk: &Path, packages: &Path) -> Result<()> {
    let unpacked = |dir| Some(packages.join(dir)).filter(|dir| dir.exists());
    if let Some(usr) = unpacked("usr") {
        mount_new("overlay", "/usr", &format!("lowerdir={}:/usr", usr.display()))?;
    }
    let (upper, work) = (disk.join("etc"), disk.join("etc-work"));
    let first_boot = !work.exists();
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;
    let lower = unpacked("etc").map_or("/etc".into(), |etc| format!("{}:/etc", etc.display()));
    let layers =
        format!("lowerdir={lower},upperdir={},workdir={},index=off", upper.display(), work.display());
    mount_new("overlay", "/etc", &layers)?;
    if first_boot {
        // If the host is a Kubernetes node itself, its files must not show through. Only the overlay changes.
        for dir in ["/etc/cni", "/etc/containerd", "/etc/kubernetes", "/etc/rancher"] {
            let _ = fs::remove_dir_all(dir);
        }
    }
    for dir in ["var/lib", "var/log", "opt"] {
        fs::create_dir_all(disk.join(dir))?;
        bind(&disk.join(dir), &Path::new("/").join(dir))?;
    }
    Ok(())
}

pub(crate) fn mount_new(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    mount(Some(kind), target, Some(kind), MsFlags::empty(), Some(options))
        .with_context(|| format!("mounting {kind} at {}", target.display()))
}

pub(crate) fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
        .with_context(|| format!("binding {} to {}", source.display(), target.display()))
}

fn propagate(mode: MsFlags) -> Result<()> {
    mount(None::<&str>, "/", None::<&str>, mode | MsFlags::MS_REC, None::<&str>).context("remounting /")
}
