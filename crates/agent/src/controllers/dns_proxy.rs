//! Keeps the DNS proxy running, and told of the policy, while a local pod has rules by name.
//!
//! The proxy outlives the agent. Each run of the agent starts one of its own release in the same network namespace,
//! and only then stops the one that it found.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, ensure};
use bootlace_datapath::bpf::{DnsMaps, Maps};
use bootlace_datapath::net::Network;
use bootlace_model::host::DNS_DEVICE;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::settings::Cni;
use bootlace_model::versioned::Version;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::controller::{Context, Controller, failure, map_problem};
use crate::notifications::Notified;
use crate::store::{RUN_DIR, files};

const START_TIMEOUT_MS: u16 = 5000;

pub struct DnsProxy {
    maps: DnsMaps,
    namespace: Option<File>,
    /// `None` until this run has started one.
    child: Option<Child>,
    record: files::Record<Running>,
    /// It is stopped a moment after it was last needed, when the programs no longer send to it.
    was_needed: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Running {
    pid: i32,
    /// The inode of its network namespace, which tells it from a later process with its ID.
    namespace: u64,
}

impl Running {
    /// `None` if it has ended.
    fn namespace(self) -> Option<File> {
        let file = File::open(format!("/proc/{}/ns/net", self.pid)).ok()?;
        file.metadata().is_ok_and(|it| it.ino() == self.namespace).then_some(file)
    }

    fn signal(self, signal: Signal) {
        if self.namespace().is_some() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}

fn record_path() -> PathBuf {
    Path::new(RUN_DIR).join("dns-proxy.json")
}

fn policy_path() -> PathBuf {
    Path::new(RUN_DIR).join("dns-policy.json")
}

impl DnsProxy {
    pub fn open(maps: &Maps) -> anyhow::Result<Self> {
        let record = files::Record::open(record_path());
        Ok(Self { maps: DnsMaps::open(maps)?, namespace: None, child: None, record, was_needed: false })
    }

    fn is_running(&mut self) -> bool {
        self.child.as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    fn ensure(&mut self, Context { node, network, .. }: &mut Context) -> anyhow::Result<()> {
        let (earlier, has_device) = (self.record.get().copied(), !network.is_gone(DNS_DEVICE));
        if has_device && self.is_running() {
            earlier.inspect(|running| running.signal(Signal::SIGHUP));
            return self.record.save();
        }
        let namespace = self.namespace.take().or_else(|| earlier?.namespace()).filter(|_| has_device);
        let namespace = self.namespace.insert(namespace.map_or_else(|| network.create_dns_namespace(), Ok)?);
        let child = start(&node.settings.cni, namespace)?;
        self.record.set(Running { pid: child.id() as i32, namespace: namespace.metadata()?.ino() });
        self.end_child();
        self.child = Some(child);
        // Without its device, it has nothing to finish and ends by itself.
        earlier.filter(|_| has_device).inspect(|running| running.signal(Signal::SIGTERM));
        self.record.save()
    }

    fn end_child(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    fn stop(&mut self, network: &mut Network) -> anyhow::Result<()> {
        self.end_child();
        self.namespace = None;
        network.delete_device(DNS_DEVICE).and(files::remove(&policy_path()))
    }
}

/// Runs the copy on the host, since the container's own file would keep the runtime from unmounting its image.
fn start(cni: &Cni, namespace: &File) -> anyhow::Result<Child> {
    let (program, (output, writer)) = (Path::new(&cni.bin_path).join("bootlace"), std::io::pipe()?);
    let mut child = Command::new(&program)
        .arg("dns-proxy")
        .arg(policy_path())
        .env_clear()
        .current_dir("/")
        .stdin(Stdio::from(namespace.try_clone()?))
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()
        .with_context(|| format!("{} cannot be run", program.display()))?;
    let wait_until_ready = || {
        let mut line = String::new();
        ensure!(
            poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLIN)], START_TIMEOUT_MS)? > 0,
            "it hangs"
        );
        BufReader::new(&output).read_line(&mut line)?;
        ensure!(line.trim() == bootlace_dns::READY, "{}", line.trim());
        Ok(())
    };
    wait_until_ready().inspect_err(|_| drop(child.kill().and_then(|()| child.wait()))).map(|()| child)
}

impl Controller for DnsProxy {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.compiled_policy().dns.version()
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let policy = &*cx.node.compiled_policy().dns;
        let was_needed = std::mem::replace(&mut self.was_needed, policy.is_needed());
        let failed = |error: anyhow::Error| failure(Reason::DnsProxyFailed, &error.context("the DNS proxy"));
        if !policy.is_needed() {
            return Conditions::with(
                (!was_needed).then(|| self.stop(cx.network).err()).flatten().map(failed),
            );
        }
        let json = serde_json::to_vec(policy).map_err(Into::into);
        let stored = json.and_then(|json| files::replace(&policy_path(), files::PRIVATE, &json[..]));
        let granted = self.maps.apply(policy).map_err(|error| map_problem(&error, "some names stay closed"));
        Conditions::with(stored.and(self.ensure(cx)).err().map(failed).into_iter().chain(granted.err()))
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, _: usize) -> bool {
        if !self.was_needed {
            return self.namespace.is_some();
        }
        let has_files = policy_path().exists() && record_path().exists();
        !(has_files && node.host.device(DNS_DEVICE).is_some() && self.is_running())
    }
}
