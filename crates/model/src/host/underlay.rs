//! What the host's own network, without Bootlace's or another CNI's, says about reaching others.

use std::net::IpAddr;

use ipnet::IpNet;

use super::device::{Address, Device, DeviceKind};
use super::mirror::Host;
use super::route::{MAIN_TABLE, NextHop, Route, RouteKind, RuleAction};
use crate::net::{Family, is_routable};

const LOCAL_TABLE: u32 = 255;
/// `default`, `main` and `local`.
const KERNEL_TABLES: [u32; 3] = [253, MAIN_TABLE, LOCAL_TABLE];

impl Host {
    /// The devices through which clients may reach the node, and the node its Services.
    pub fn uplinks(&self) -> impl Iterator<Item = &Device> {
        self.underlay_devices().filter(|device| self.is_uplink(device))
    }

    pub fn is_uplink(&self, device: &Device) -> bool {
        let has_address = device.routable_addresses().next().is_some();
        device.is_underlay() && !device.is_loopback() && (has_address || self.has_default_route(device))
    }

    /// Whether clients' packets may come in on it. A card needs no address for that.
    pub fn faces_clients(&self, device: &Device) -> bool {
        use DeviceKind::{Bond, Bridge, Physical, Veth, Vlan};
        let is_card = matches!(device.kind, Physical | Bond | Bridge | Veth | Vlan) && device.has_link_header;
        self.is_uplink(device) || (is_card && device.is_underlay() && device.up && device.master.is_none())
    }

    pub fn has_default_route(&self, device: &Device) -> bool {
        self.fib.default_routes().any(|route| route.table == MAIN_TABLE && route.uses(device.index))
    }

    /// Whether any rule leads to a table other than the kernel's three.
    pub fn has_policy_routing(&self) -> bool {
        self.fib.rules.iter().any(
            |rule| matches!(rule.action, RuleAction::Lookup { table, .. } if !KERNEL_TABLES.contains(&table)),
        )
    }

    /// Whether any route has several next hops.
    pub fn has_multipath(&self) -> bool {
        self.fib.multipath_routes > 0
    }

    pub fn has_route_narrower_than(&self, mtu: u32) -> bool {
        self.fib.route_mtus.iter().next().is_some_and(|least| *least < mtu)
    }

    /// The addresses that the host takes for its own by a `local` route, as a cloud's agent adds for a balancer's.
    pub fn locally_routed(&self) -> impl Iterator<Item = IpAddr> {
        let local = self.fib.routes_in(LOCAL_TABLE).filter(|route| route.kind == RouteKind::Local);
        let own = local.filter(|route| route.next_hops.iter().all(|hop| self.is_underlay_device(hop.device)));
        let single =
            own.map(|route| route.destination).filter(|net| net.prefix_len() == net.max_prefix_len());
        single.map(|net| net.addr()).filter(|address| is_routable(*address))
    }

    /// The node's own addresses, each with its device.
    pub fn addresses(&self) -> impl Iterator<Item = (&Device, &Address)> {
        let devices = self.underlay_devices();
        devices.flat_map(|device| device.routable_addresses().map(move |address| (device, address)))
    }

    /// The addresses that a pod's `hostIP` may name. Node-local agents use link-local ones.
    pub fn host_ips(&self) -> impl Iterator<Item = IpAddr> {
        let all = self.devices.values().flat_map(|device| &device.addresses).map(|own| own.net.addr());
        let link_local = all.filter(|address| address.is_ipv4() && !is_routable(*address));
        self.addresses().map(|(_, own)| own.net.addr()).chain(link_local)
    }

    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        let hops = self.fib.next_hops().filter(|hop| self.is_underlay_device(hop.device));
        hops.filter_map(|hop| hop.gateway).filter(|gateway| is_routable(*gateway))
    }

    /// The parts of `range` that the host has routes of their own to.
    pub fn routed_inside(&self, range: &IpNet) -> impl Iterator<Item = IpNet> {
        let routes = self.fib.routes_inside(range).filter(|route| self.next_hops(route).next().is_some());
        routes.map(|route| route.destination)
    }

    /// The route that the host would take without Bootlace, and its first next hop.
    pub fn route_to(&self, address: IpAddr) -> Option<(&Route, NextHop)> {
        let route = self.fib.lookup(address, |route| self.next_hops(route).next().is_some())?;
        Some((route, self.next_hops(route).next()?))
    }

    /// That of the narrowest next hop, since a connection may take any.
    pub fn mtu_towards(&self, target: IpAddr) -> Option<u32> {
        let (route, _) = self.route_to(target)?;
        let devices = self.next_hops(route).filter_map(|hop| self.devices.get(&hop.device));
        route.mtu.or(devices.map(|device| device.mtu).min())
    }

    /// Where peers should reach this node, one address a family: its InternalIP, else its address towards the API
    /// server, else on its default route.
    pub fn underlay(&self, internal_ips: &[IpAddr], api_server: Option<IpAddr>) -> Vec<IpAddr> {
        let lasts = |ip: &IpAddr| self.addresses().any(|(_, own)| own.net.addr() == *ip && !own.is_temporary);
        let targets = api_server.into_iter().chain(Family::BOTH.map(Family::unspecified));
        let fallbacks = targets.filter_map(|target| self.address_towards(target));
        let mut chosen: Vec<IpAddr> = Vec::new();
        for address in internal_ips.iter().copied().filter(lasts).chain(fallbacks) {
            if !chosen.iter().any(|other| Family::of(*other).has(address)) {
                chosen.push(address);
            }
        }
        chosen
    }

    /// Prefers an address with a subnet: kube-vip and keepalived add theirs as a lone /32.
    fn address_towards(&self, target: IpAddr) -> Option<IpAddr> {
        let (route, hop) = self.route_to(target)?;
        let on_device = self.devices.get(&hop.device)?.routable_addresses();
        let usable = on_device.filter(|own| !own.is_temporary && Family::of(target).has(own.net.addr()));
        let best = usable.min_by_key(|own| {
            let is_lone = own.net.prefix_len() == own.net.max_prefix_len();
            (route.source != Some(own.net.addr()), is_lone, !own.net.contains(&hop.gateway.unwrap_or(target)))
        });
        best.map(|own| own.net.addr())
    }

    fn underlay_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values().filter(|device| device.is_underlay())
    }

    fn next_hops(&self, route: &Route) -> impl Iterator<Item = NextHop> {
        route.next_hops.iter().copied().filter(|hop| self.is_underlay_device(hop.device))
    }
}
