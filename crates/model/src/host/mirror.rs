//! A copy of the kernel's network state, kept current by its notifications.

use std::net::IpAddr;

use ipnet::IpNet;

use super::device::{Address, Device, Mac};
use super::fib::{Ambiguous, Fib};
use super::route::{Route, Rule};
use crate::net::is_routable;
use crate::versioned::{Table, Version};

/// A device's index, and an address on its link.
pub type Neighbour = (u32, IpAddr);

/// Everything, as dumped.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub devices: Vec<Device>,
    pub routes: Vec<Route>,
    pub rules: Vec<Rule>,
    pub permanent_neighbours: Vec<(Neighbour, Mac)>,
}

#[derive(Clone, Debug)]
pub enum HostEvent {
    /// Without its addresses.
    Device(Device),
    DeviceGone(u32),
    Address(u32, Address),
    AddressGone(u32, IpNet),
    Route {
        route: Route,
        replaces: bool,
    },
    RouteGone(Route),
    /// `None` if the entry is gone, or is not permanent.
    Neighbour(Neighbour, Option<Mac>),
}

#[derive(Default)]
pub struct Host {
    pub devices: Table<u32, Device>,
    pub fib: Fib,
    pub own_routes: Table<IpNet, Route>,
    pub permanent_neighbours: Table<Neighbour, Mac>,
    underlay_version: Version,
    shared_devices_version: Version,
}

impl From<Snapshot> for Host {
    fn from(snapshot: Snapshot) -> Self {
        let mut host = Self::default();
        host.replace(snapshot);
        host
    }
}

impl Host {
    /// Covers the host's own devices, addresses, routes and rules. Pods come and go without changing it.
    pub fn underlay_version(&self) -> Version {
        self.underlay_version
    }

    /// Covers every device but pods' veths.
    pub fn shared_devices_version(&self) -> Version {
        self.shared_devices_version
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.values().find(|device| device.name == name)
    }

    pub fn replace(&mut self, Snapshot { devices, routes, rules, permanent_neighbours }: Snapshot) {
        let is_gone = |index: &&u32| devices.iter().all(|device| device.index != **index);
        for index in self.devices.keys().filter(is_gone).copied().collect::<Vec<_>>() {
            self.set_device(index, None);
        }
        devices.into_iter().for_each(|device| self.set_device(device.index, Some(device)));

        let (own, others): (Vec<_>, _) = routes.into_iter().partition(Route::is_own);
        self.own_routes.replace(own.into_iter().map(|route| (route.destination, route)).collect());
        let fib = Fib::new(others, rules);
        if fib != self.fib {
            self.fib = fib;
            self.underlay_version.bump();
        }
        self.permanent_neighbours.replace(permanent_neighbours.into_iter().collect());
    }

    /// After an error the copy is wrong until it is [replaced](Self::replace).
    pub fn apply(&mut self, event: HostEvent) -> Result<(), Ambiguous> {
        match event {
            HostEvent::Device(device) => return self.change_device(device.index, Some(device)),
            HostEvent::DeviceGone(index) => return self.change_device(index, None),
            HostEvent::Address(index, address) => self.set_address(index, address.net, Some(address)),
            HostEvent::AddressGone(index, net) => {
                self.set_address(index, net, None);
                // The routes that had it as their source go or change, with no notification.
                if is_routable(net.addr()) || net.addr().is_ipv4() {
                    return Err(Ambiguous);
                }
            }
            HostEvent::Route { route, .. } if route.is_own() => {
                self.own_routes.set(route.destination, Some(route))
            }
            HostEvent::RouteGone(route) if route.is_own() => self.own_routes.set(route.destination, None),
            HostEvent::Route { route, replaces } => {
                let matters = replaces || self.is_of_underlay(&route);
                if self.fib.add(route, replaces)? && matters {
                    self.underlay_version.bump();
                }
            }
            HostEvent::RouteGone(route) => {
                if self.fib.remove(&route)? && self.is_of_underlay(&route) {
                    self.underlay_version.bump();
                }
            }
            HostEvent::Neighbour(neighbour, mac) => self.permanent_neighbours.set(neighbour, mac),
        }
        Ok(())
    }

    pub(super) fn is_underlay_device(&self, index: u32) -> bool {
        self.devices.get(&index).is_some_and(Device::is_underlay)
    }

    fn is_of_underlay(&self, route: &Route) -> bool {
        route.next_hops.is_empty() || route.next_hops.iter().any(|hop| self.is_underlay_device(hop.device))
    }

    /// IPv4 routes go, and next hops die and revive, with their device and with no notification of their own.
    fn change_device(&mut self, index: u32, device: Option<Device>) -> Result<(), Ambiguous> {
        let held = self.devices.get(&index);
        let state = |device: Option<&Device>| device.filter(|device| device.up).map(|device| device.mtu);
        let (before, after) = (state(held), state(device.as_ref()));
        let may_revive_next_hops = after.is_some() && held.is_some_and(Device::is_underlay);
        let addresses = held.map(|held| held.addresses.clone()).unwrap_or_default();
        self.set_device(index, device.map(|device| Device { addresses, ..device }));
        if before == after {
            return Ok(());
        }
        if after.is_none() {
            self.own_routes.retain(|_, route| !route.uses(index));
            self.permanent_neighbours.retain(|(device, _), _| *device != index);
        }
        let is_used = self.fib.next_hops().any(|hop| hop.device == index);
        if is_used || may_revive_next_hops { Err(Ambiguous) } else { Ok(()) }
    }

    fn set_address(&mut self, index: u32, net: IpNet, address: Option<Address>) {
        let Some(mut device) = self.devices.get(&index).cloned() else { return };
        device.addresses.retain(|held| held.net != net);
        device.addresses.extend(address);
        self.set_device(index, Some(device));
    }

    fn set_device(&mut self, index: u32, mut device: Option<Device>) {
        device.iter_mut().for_each(|device| device.addresses.sort());
        let held = self.devices.get(&index);
        if held == device.as_ref() {
            return;
        }
        if held.into_iter().chain(&device).any(|device| !device.is_pod()) {
            self.shared_devices_version.bump();
        }
        if held.and_then(as_underlay) != device.as_ref().and_then(as_underlay) {
            self.underlay_version.bump();
        }
        self.devices.set(index, device);
    }
}

/// The part of a device that plans go by. The multicast groups that we join for it are none.
fn as_underlay(device: &Device) -> Option<Device> {
    let mut device = device.is_underlay().then(|| device.clone())?;
    device.addresses.retain(|address| address.net.addr().is_ipv4() || is_routable(address.net.addr()));
    Some(device)
}
