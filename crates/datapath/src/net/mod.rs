//! Devices, addresses, routes and sysctls, over blocking netlink.

mod clsact;
mod decode;
mod devices;
mod dns_proxy;
mod groups;
mod notifications;
mod pod;
mod routes;
mod shaper;
mod socket;
pub mod sysctl;
pub(crate) mod tun;

pub(crate) use devices::HOST_DEVICE_PEER;
pub use dns_proxy::DNS_INNER_DEVICE;
pub use notifications::{Notification, Notifications};
pub use pod::{PodNetns, gateway, netns_cookie};
pub use socket::Network;
