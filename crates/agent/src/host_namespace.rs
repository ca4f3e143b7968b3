//! Moves the agent into the host's mount namespace.
//!
//! Its work is all on the host: CNI folders, the kubelet's kubeconfig wherever that lives, bpffs, the root
//! cgroup. There, every path means what it means to an administrator, with no list of volumes to keep in step,
//! and names resolve as they do for the kubelet.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, setns, unshare};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const BGP_SECRETS: &str = "/etc/bootlace/bgp";
const NEEDS: &str = "the agent's pod needs hostPID and a privileged container, as the chart gives it";

/// Proof of the move, and what is kept from the container.
pub struct HostNamespace {
    service_account: File,
    bgp_secrets: Option<File>,
}

impl HostNamespace {
    /// Runs `work` on a thread in the host's namespace, which the threads that it starts inherit.
    ///
    /// The calling thread stays behind, because `kubectl exec` joins the namespaces of a container's first thread.
    pub fn run_in<T: Send>(work: impl FnOnce(Self) -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
        let outcome = std::thread::scope(|scope| scope.spawn(|| work(Self::enter()?)).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn enter() -> anyhow::Result<Self> {
        let service_account = File::open(SERVICE_ACCOUNT).with_context(|| {
            format!("{SERVICE_ACCOUNT} cannot be opened; the agent runs in a pod of the chart")
        })?;
        ensure!(std::process::id() != 1, "{NEEDS}");
        let bgp_secrets = File::open(BGP_SECRETS).ok();
        let mounts = File::open("/proc/1/ns/mnt").context(NEEDS)?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(mounts, CloneFlags::CLONE_NEWNS).context(NEEDS)?;
        Ok(Self { service_account, bgp_secrets })
    }

    /// Leads into the container's volume, so a rotated token shows there.
    pub(crate) fn service_account_dir(&self) -> PathBuf {
        path_of(&self.service_account)
    }

    /// Likewise. It does not exist if the pod mounts none.
    pub(crate) fn bgp_secrets_dir(&self) -> PathBuf {
        self.bgp_secrets.as_ref().map_or(BGP_SECRETS.into(), path_of)
    }
}

fn path_of(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}
