//! Attaches the programs, or swaps them in for an earlier run's with no gap.
//!
//! Links are pinned at paths that no release changes. Pods' veths, and all devices on kernels without tcx, get
//! a clsact filter, which likewise has one fixed priority and handle.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::Context;
use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact};
use aya::programs::{Link, TcAttachType};
use bootlace_model::host::{Device, DeviceKind};
use bootlace_netlink::tolerate;

use super::mounts::cgroup_root;
use super::programs::Programs;
use super::sys;
use crate::net::Network;

const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
/// Ahead of other programs: ours pass on what is not theirs, which others may not.
const TCX_FIRST: u32 = 1 << 3;
const SOCKET_HOOKS: [(&str, u32); 4] =
    [("getpeername4", 29), ("getpeername6", 30), ("connect4", 10), ("connect6", 11)];

const FILTER_PRIORITY: u16 = 7;
const FILTER_HANDLE: TcHandle = TcHandle::new(0, 0x1ace);
const DIRECTIONS: [TcAttachType; 2] = [TcAttachType::Ingress, TcAttachType::Egress];

/// What a device is to Bootlace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Pod,
    DnsProxy,
    Tunnel,
    WireGuard,
    Uplink,
    /// An uplink without a link header.
    IpUplink,
    /// An uplink whose packets netfilter may see before the programs do.
    Bridge,
    Loopback,
    /// With encryption on, a device that is none of these is only kept from carrying pods' traffic.
    Other,
    IpOther,
}

impl Role {
    pub fn of_uplink(device: &Device) -> Self {
        match device.kind {
            DeviceKind::Bridge => Self::Bridge,
            _ if device.has_link_header => Self::Uplink,
            _ => Self::IpUplink,
        }
    }

    pub fn of_other(device: &Device) -> Self {
        if device.has_link_header { Self::Other } else { Self::IpOther }
    }

    /// For ingress and for egress.
    fn programs(self) -> [Option<&'static str>; 2] {
        match self {
            Self::Pod => [Some("from_pod"), Some("to_pod")],
            Self::DnsProxy => [Some("from_dns_proxy"), None],
            Self::Tunnel => [Some("from_tunnel"), Some("to_tunnel")],
            Self::WireGuard => [Some("from_wireguard"), Some("to_wireguard")],
            Self::Uplink => [Some("from_uplink"), Some("to_uplink")],
            Self::IpUplink => [Some("from_ip_uplink"), Some("to_ip_uplink")],
            Self::Bridge => [Some("from_bridge"), Some("to_uplink")],
            Self::Loopback => [None, Some("to_uplink")],
            Self::Other => [Some("from_other"), Some("to_other")],
            Self::IpOther => [Some("from_ip_other"), Some("to_ip_other")],
        }
    }
}

pub struct Hooks {
    programs: Programs,
    links: PathBuf,
    has_tcx: bool,
    /// By the names of their pins. A link that is held open stays attached when its pin is deleted.
    held: BTreeMap<String, OwnedFd>,
}

impl Hooks {
    pub fn new(programs: Programs, root: &Path) -> anyhow::Result<Self> {
        let links = root.join("links");
        fs::create_dir_all(&links).with_context(|| format!("creating {}", links.display()))?;
        // No device has index 0. A kernel with tcx says that; one without rejects the attach type.
        let probe = sys::create_link(programs.fd("from_pod")?, 0, TCX_INGRESS, 0);
        let has_tcx = probe.is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV));
        Ok(Self { programs, links, has_tcx, held: BTreeMap::new() })
    }

    pub fn mechanism(&self) -> &'static str {
        if self.has_tcx { "tcx" } else { "clsact" }
    }

    pub fn attach(&mut self, index: u32, name: &str, role: Role) -> anyhow::Result<()> {
        // Egress first: it undoes what ingress does.
        for (direction, program) in DIRECTIONS.into_iter().zip(role.programs()).rev() {
            let Some(program) = program else { continue };
            self.programs.ensure(program)?;
            // A new tcx link waits out an RCU grace period, which would be most of a CNI ADD. Its advantage,
            // a place before other programs, is worth nothing on a device that is ours alone.
            if matches!(role, Role::Pod | Role::DnsProxy)
                && self.has_tcx
                && self.ensure_filter(name, direction, program).is_ok()
            {
                continue;
            }
            let attached = match (self.has_tcx, direction) {
                (false, _) => self.ensure_filter(name, direction, program),
                (true, TcAttachType::Ingress) => {
                    self.ensure_link(&format!("{index}-ingress"), program, index, TCX_INGRESS, TCX_FIRST)
                }
                (true, _) => {
                    self.ensure_link(&format!("{index}-egress"), program, index, TCX_EGRESS, TCX_FIRST)
                }
            };
            attached.with_context(|| format!("attaching {program} to {name} by {}", self.mechanism()))?;
        }
        Ok(())
    }

    /// Returns false on a host with no cgroup v2 hierarchy, where the packet hooks do all the translating.
    pub fn attach_to_sockets(&mut self) -> anyhow::Result<bool> {
        let Some(root) = cgroup_root() else { return Ok(false) };
        let cgroup = File::open(root)?;
        for (program, attach_type) in SOCKET_HOOKS {
            self.ensure_link(program, program, cgroup.as_raw_fd() as u32, attach_type, 0)
                .with_context(|| format!("attaching {program} to {}", root.display()))?;
        }
        Ok(true)
    }

    /// The devices that have links pinned, by this run or an earlier one.
    pub fn linked_devices(&self) -> Vec<u32> {
        let pins = fs::read_dir(&self.links).into_iter().flatten().flatten();
        pins.filter_map(|pin| pin.file_name().to_str()?.split_once('-')?.0.parse().ok()).collect()
    }

    /// `device` is `None` if it is gone.
    pub fn detach(&mut self, index: u32, device: Option<&Device>) -> io::Result<()> {
        for pin in [format!("{index}-ingress"), format!("{index}-egress")] {
            self.held.remove(&pin);
            tolerate(fs::remove_file(self.links.join(pin)), &[libc::ENOENT])?;
        }
        device.filter(|_| !self.has_tcx).into_iter().for_each(remove_filters);
        Ok(())
    }

    /// The kernel sends no notification when a link is detached.
    pub fn has_detached_link(&self) -> bool {
        !self.held.values().all(|link| sys::link_is_attached(link.as_fd()))
    }

    /// Pins again the links whose pins are gone. Returns whether there were any.
    pub fn repin(&self) -> anyhow::Result<bool> {
        let unpinned: Vec<_> = self.held.iter().filter(|(pin, _)| !self.links.join(pin).exists()).collect();
        unpinned.iter().try_for_each(|(pin, link)| self.pin(pin, link))?;
        Ok(!unpinned.is_empty())
    }

    fn pin(&self, name: &str, link: &OwnedFd) -> anyhow::Result<()> {
        let path = self.links.join(name);
        let pinned = fs::create_dir_all(&self.links).and_then(|()| sys::pin(link.as_fd(), &path));
        pinned.with_context(|| format!("pinning {}", path.display()))
    }

    fn ensure_link(
        &mut self,
        pin: &str,
        program: &str,
        target: u32,
        attach_type: u32,
        flags: u32,
    ) -> anyhow::Result<()> {
        let (path, program) = (self.links.join(pin), self.programs.fd(program)?);
        let known = self.held.remove(pin).or_else(|| sys::open_pin(&path).ok());
        // A link that was detached, or whose device went away, cannot be revived.
        if let Some(link) = known.filter(|link| sys::link_is_attached(link.as_fd())) {
            let updated = sys::update_link(link.as_fd(), program);
            self.held.insert(pin.into(), link);
            return Ok(updated?);
        }
        tolerate(fs::remove_file(&path), &[libc::ENOENT])?;
        let link = sys::create_link(program, target, attach_type, flags)?;
        let pinned = self.pin(pin, &link);
        self.held.insert(pin.into(), link);
        pinned
    }

    fn ensure_filter(&mut self, device: &str, direction: TcAttachType, program: &str) -> anyhow::Result<()> {
        let program = self.programs.classifier(program)?;
        let link = program.attach_to_link(filter(device, direction)?).or_else(|_| {
            // If this fails for any reason but the qdisc's existence, so does the next step.
            let _ = qdisc_add_clsact(device);
            let options = NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE, classid: None };
            program.attach_with_options(device, direction, TcAttachOptions::Netlink(options))
        });
        // Dropping the link would detach it. It holds no descriptor.
        std::mem::forget(program.take_link(link.context("the kernel may lack CONFIG_NET_SCH_INGRESS")?)?);
        Ok(())
    }
}

fn filter(device: &str, direction: TcAttachType) -> io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(device, direction, FILTER_PRIORITY, FILTER_HANDLE, None)
}

fn remove_filters(device: &Device) {
    // Most devices have none.
    let removed =
        DIRECTIONS.map(|direction| filter(&device.name, direction).is_ok_and(|link| link.detach().is_ok()));
    if removed.contains(&true) {
        // If it stays, it does nothing.
        let _ = Network::open().and_then(|mut network| network.remove_empty_clsact(device.index));
    }
}

/// Detaches every program and frees every map.
pub fn detach_all(root: &Path, devices: &[Device]) -> io::Result<()> {
    devices.iter().for_each(remove_filters);
    tolerate(fs::remove_dir_all(root), &[libc::ENOENT])
}
