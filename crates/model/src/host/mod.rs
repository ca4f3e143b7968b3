//! The host's network as the kernel has it: devices, addresses, every routing table and rule, and neighbours.

mod device;
mod fib;
mod mirror;
mod route;
mod underlay;

pub use device::{
    Address, DEVICE_PREFIX, DNS_DEVICE, Device, DeviceKind, HOST_DEVICE, Mac, VXLAN_DEVICE, WIREGUARD_DEVICE,
    pod_device_name,
};
pub use fib::Ambiguous;
pub use mirror::{Host, HostEvent, Neighbour, Snapshot};
pub use route::{MAIN_TABLE, NextHop, OWN_METRIC, Route, RouteKind, Rule, RuleAction, Selector};
