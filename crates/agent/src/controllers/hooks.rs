//! Keeps the programs attached to devices and sockets, and the maps and links pinned.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bootlace_datapath::bpf::{self, Maps, PIN_ROOT, Programs, Role, ensure_bpffs};
use bootlace_model::host::{DEVICE_PREFIX, DNS_DEVICE, Device, VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::node::{Conditions, NodeState, Progress};
use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, Subject};
use bootlace_model::versioned::{Seen, Version};

use super::controller::{Context, Controller, failure, required};
use crate::notifications::Notified;

pub struct Hooks {
    maps: Arc<Maps>,
    hooks: bpf::Hooks,
    /// `None` until this run's programs have replaced any earlier ones everywhere.
    attached: Option<Attached>,
    seen_filters: Seen,
    seen_pins: Seen,
}

#[derive(Default)]
struct Attached {
    /// By index. `None` if it is not known what the device has.
    devices: BTreeMap<u32, Option<Role>>,
    sockets: bool,
}

/// What is wrong with single pods and devices.
type DeviceProblems = Vec<(Option<Subject>, Problem)>;

impl Hooks {
    pub fn open(maps: &Arc<Maps>, programs: Programs) -> anyhow::Result<Self> {
        let hooks = bpf::Hooks::new(programs, Path::new(PIN_ROOT))?;
        Ok(Self {
            maps: maps.clone(),
            hooks,
            attached: None,
            seen_filters: Seen::default(),
            seen_pins: Seen::default(),
        })
    }

    fn ensure(&mut self, cx: &mut Context) -> anyhow::Result<DeviceProblems> {
        let removed = cx.notified.filters.changes(&mut self.seen_filters);
        let pinned = self.ensure_pins(cx.notified);
        let problems = match &mut self.attached {
            Some(attached) => {
                for index in removed.keys(|| attached.devices.keys().copied()) {
                    attached.devices.entry(index).and_modify(|role| *role = None);
                }
                attached.update(&mut self.hooks, cx)
            }
            None => self.take_over(cx),
        };
        pinned.and(problems)
    }

    fn ensure_pins(&mut self, notified: &Notified) -> anyhow::Result<()> {
        if !self.seen_pins.is(notified.pins) {
            ensure_bpffs()?;
            if self.maps.repin()? | self.hooks.repin()? {
                tracing::info!("pinned the maps and links again");
            }
            self.seen_pins.update(notified.pins);
        }
        Ok(())
    }

    fn take_over(&mut self, cx: &mut Context) -> anyhow::Result<DeviceProblems> {
        let (node, mut outcome) = (cx.node, None);
        self.maps.inherit(&node.settings, |handover_programs| {
            let mut handover =
                handover_programs.map(|it| bpf::Hooks::new(it, Path::new(PIN_ROOT))).transpose()?;
            let hooks = handover.as_mut().unwrap_or(&mut self.hooks);
            // An earlier run may have hooked any device.
            let suspects = node.host.devices.keys().copied().chain(hooks.linked_devices());
            let mut attached =
                Attached { devices: suspects.map(|index| (index, None)).collect(), sockets: false };
            outcome = Some((attached.update(hooks, cx)?, attached));
            Ok(())
        })?;
        let (problems, attached) = outcome.unzip();
        self.attached = attached;
        Ok(problems.unwrap_or_default())
    }
}

impl Attached {
    /// Touches only the devices whose role differs. One failure does not stop the rest.
    fn update(
        &mut self,
        hooks: &mut bpf::Hooks,
        Context { node, network, .. }: &mut Context,
    ) -> anyhow::Result<DeviceProblems> {
        let wanted = node
            .host
            .devices
            .values()
            .filter_map(|device| Some((device.index, (device, role_of(node, device)?))));
        let wanted: BTreeMap<_, _> = wanted.collect();
        let (mut problems, mut outcome) = (Vec::new(), Ok(()));
        for (&index, &(device, role)) in &wanted {
            let held = self.devices.entry(index).or_default();
            if *held == Some(role) {
                continue;
            }
            match (hooks.attach(index, &device.name, role), node.endpoints.all.get(&index)) {
                (Ok(()), _) => *held = Some(role),
                (Err(_), _) if network.is_gone(&device.name) => {}
                (Err(error), Some(pod)) => {
                    problems.push((Some(pod.subject()), failure(Reason::EndpointFailed, &error)))
                }
                (Err(error), None) if !node.relies_on(device) => {
                    problems.push((None, failure(Reason::DeviceNotServed, &error)))
                }
                (Err(error), None) => outcome = outcome.and(Err(error)),
            }
        }
        if !self.sockets {
            hooks.attach_to_sockets()?;
            self.sockets = true;
        }
        for index in
            self.devices.keys().copied().filter(|index| !wanted.contains_key(index)).collect::<Vec<_>>()
        {
            hooks.detach(index, node.host.devices.get(&index))?;
            self.devices.remove(&index);
        }
        outcome.map(|()| problems)
    }
}

fn role_of(node: &NodeState, device: &Device) -> Option<Role> {
    match &*device.name {
        // For as long as they exist, since without programs they would accept anything.
        VXLAN_DEVICE => Some(Role::Tunnel),
        WIREGUARD_DEVICE => Some(Role::WireGuard),
        DNS_DEVICE => Some(Role::DnsProxy),
        // A veth without an endpoint too, which drops all that it sends.
        _ if device.is_pod() => Some(Role::Pod),
        _ if device.is_loopback() => Some(Role::Loopback),
        _ if node.host.faces_clients(device) => Some(Role::of_uplink(device)),
        name if name.starts_with(DEVICE_PREFIX) || device.master.is_some() => None,
        _ => node.settings.encryption.enabled.then(|| Role::of_other(device)),
    }
}

impl Controller for Hooks {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        let of_host = node.host.devices.version() + node.host.underlay_version();
        of_host + node.settings.version() + notified.filters.version() + notified.pins
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        match self.ensure(cx) {
            Ok(problems) => Conditions { progress: Progress::Done, problems },
            Err(error) => required(Err(error)),
        }
    }

    fn has_drifted(&mut self, _: &mut Context, _: usize) -> bool {
        let Some(attached) = self.attached.as_mut().filter(|_| self.hooks.has_detached_link()) else {
            return false;
        };
        attached.devices.values_mut().for_each(|role| *role = None);
        attached.sockets = false;
        true
    }
}
