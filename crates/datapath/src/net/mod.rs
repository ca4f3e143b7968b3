//! Devices, addresses, routes and sysctls, over blocking netlink.

mod clsact;
mod devices;
mod groups;
mod host;
mod pod;
mod routes;
pub mod sysctl;
pub(crate) mod tun;

pub use devices::{DEVICE_PREFIX, HOST_DEVICE, TUNNEL_DEVICE, WIREGUARD_DEVICE};
pub use host::HostChanges;
pub use pod::{PodLink, PodNetns, gateway, is_pod_device, netns_cookie};

use std::io;

use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

/// The network of the namespace in which it was opened.
pub struct Network(bootlace_netlink::Netlink<RouteNetlinkMessage>);

impl Network {
    pub fn open() -> io::Result<Self> {
        bootlace_netlink::Netlink::open(NETLINK_ROUTE).map(Self)
    }
}
