//! The host's network as the kernel reports it, and what can be read from that.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::net::{Family, is_routable};

/// How the devices of Bootlace, of other CNIs and of kube-proxy begin. Their addresses belong to
/// pod and Service networks, so they are no reason to refuse a block.
const CLUSTER_DEVICES: [&str; 16] = [
    "lace",
    "cni",
    "flannel",
    "cilium_",
    "lxc",
    "cali",
    "tunl0",
    "vxlan.calico",
    "vxlan-v6.calico",
    "wireguard.cali",
    "kube-",
    "weave",
    "antrea-",
    "ovn",
    "veth",
    "tun-",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub devices: Vec<Device>,
    /// The main table, without Bootlace's routes.
    pub routes: Vec<Route>,
    pub own_routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub up: bool,
    pub loopback: bool,
    pub has_link_header: bool,
    pub mac: [u8; 6],
    /// The UDP port, if it is a VXLAN device.
    pub vxlan_port: Option<u16>,
    /// The kernel's own kind, not a TUN device that a process drives.
    pub is_wireguard: bool,
    /// It is a port of a bridge or a bond, so the host's packets reach it only through that.
    pub is_port: bool,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    /// With the host's bits.
    pub net: IpNet,
    /// A VIP or a privacy address: here now, but not a way to find this node.
    pub fleeting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub destination: IpNet,
    /// `None` answers "unreachable".
    pub via: Option<Via>,
    pub source: Option<IpAddr>,
    /// Overrides the device's.
    pub mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Via {
    pub device: u32,
    pub gateway: Option<IpAddr>,
}

impl Route {
    pub fn new(destination: impl Into<IpNet>, via: Option<Via>, source: Option<IpAddr>) -> Self {
        Self { destination: destination.into(), via, source, mtu: None }
    }
}

impl Device {
    fn is_for_the_cluster(&self) -> bool {
        CLUSTER_DEVICES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn routable(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| is_routable(address.net.addr()))
    }
}

impl Host {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }

    /// The devices through which clients may reach the node, and the node its Services.
    pub fn uplinks(&self) -> impl Iterator<Item = &Device> {
        self.own_devices().filter(|device| {
            let is_default = |route: &Route| {
                route.destination.prefix_len() == 0 && route.via.is_some_and(|via| via.device == device.index)
            };
            !device.loopback && (device.routable().next().is_some() || self.routes.iter().any(is_default))
        })
    }

    /// The node's own addresses, each with its device.
    pub fn addresses(&self) -> impl Iterator<Item = (&Device, &Address)> {
        self.own_devices().flat_map(|device| device.routable().map(move |address| (device, address)))
    }

    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        self.routes
            .iter()
            .filter_map(|route| self.own_way(route)?.gateway)
            .filter(|gateway| is_routable(*gateway))
    }

    /// Where the host has a route other than its default one.
    pub fn routed_ranges(&self) -> impl Iterator<Item = IpNet> {
        let routes = self.routes.iter().filter(|route| self.own_way(route).is_some());
        routes.map(|route| route.destination).filter(|range| range.prefix_len() > 0)
    }

    /// The route that the host would take without Bootlace. Of equals the first wins, which has the
    /// lowest metric.
    pub fn route_to(&self, address: IpAddr) -> Option<(&Route, Via)> {
        let matching = self.routes.iter().filter(|route| route.destination.contains(&address));
        let matching = matching.filter_map(|route| Some((route, self.own_way(route)?)));
        matching.min_by_key(|(route, _)| std::cmp::Reverse(route.destination.prefix_len()))
    }

    /// Where peers should reach this node, one address a family: its InternalIP, else its address
    /// towards the API server, else on its default route.
    pub fn underlay(&self, internal_ips: &[IpAddr], api_server: Option<IpAddr>) -> Vec<IpAddr> {
        let lasting = |ip: &IpAddr| self.addresses().any(|(_, own)| own.net.addr() == *ip && !own.fleeting);
        let targets = api_server.into_iter().chain(Family::BOTH.map(Family::unspecified));
        let fallbacks = targets.filter_map(|target| self.address_towards(target));
        let mut chosen: Vec<IpAddr> = Vec::new();
        for address in internal_ips.iter().copied().filter(lasting).chain(fallbacks) {
            if !chosen.iter().any(|other| Family::of(*other).has(address)) {
                chosen.push(address);
            }
        }
        chosen
    }

    /// Prefers an address with a subnet: kube-vip and keepalived add theirs as a lone /32.
    fn address_towards(&self, target: IpAddr) -> Option<IpAddr> {
        let (route, via) = self.route_to(target)?;
        let on_device = self.addresses().filter(|(device, _)| device.index == via.device).map(|(_, own)| own);
        let usable = on_device.filter(|own| !own.fleeting && Family::of(target).has(own.net.addr()));
        let best = usable.min_by_key(|own| {
            (route.source != Some(own.net.addr()), own.net.prefix_len() == own.net.max_prefix_len())
        });
        best.map(|own| own.net.addr())
    }

    /// Where neighbours would ask for `address`: on the links whose subnet holds it, else, for a range that
    /// a router sends to the link, on those of the underlay.
    pub fn links_for(&self, address: IpAddr, underlay: &[IpAddr]) -> Vec<&Device> {
        let with = |matches: &dyn Fn(&Address) -> bool| -> Vec<_> {
            self.uplinks().filter(|device| device.has_link_header && device.routable().any(matches)).collect()
        };
        let on_subnet = with(&|own| own.net.contains(&address));
        if on_subnet.is_empty() { with(&|own| underlay.contains(&own.net.addr())) } else { on_subnet }
    }

    pub fn mtu_towards(&self, target: IpAddr) -> Option<u32> {
        let (route, via) = self.route_to(target)?;
        route.mtu.or_else(|| {
            self.devices.iter().find(|device| device.index == via.device).map(|device| device.mtu)
        })
    }

    fn own_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| !device.is_for_the_cluster())
    }

    fn own_way(&self, route: &Route) -> Option<Via> {
        route.via.filter(|via| self.own_devices().any(|device| device.index == via.device))
    }
}
