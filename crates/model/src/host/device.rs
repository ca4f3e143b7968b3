//! A network device and its addresses, and the names of Bootlace's own.

use ipnet::IpNet;

use crate::net::is_routable;

pub const DEVICE_PREFIX: &str = "lace";
/// Holds the node's gateway IPs, and receives the packets that the programs hand to the stack.
/// It is a veth because every kernel that runs pods has those; not all have dummy devices.
pub const HOST_DEVICE: &str = "lace_host";
/// Leads to the DNS proxy's namespace, while a pod of this node has rules by name.
pub const DNS_DEVICE: &str = "lace_dns";
pub const VXLAN_DEVICE: &str = "lace_vxlan";
/// Replaces [`VXLAN_DEVICE`] when encryption is on, or stands beside it while only peers have it on.
pub const WIREGUARD_DEVICE: &str = "lace_wg";

/// How the devices of Bootlace, of other CNIs and of kube-proxy begin. Their addresses belong to pod and Service
/// networks, so they are no part of the underlay.
const CLUSTER_DEVICES: [&str; 16] = [
    DEVICE_PREFIX,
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

pub type Mac = [u8; 6];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub kind: DeviceKind,
    /// The bridge, bond or VRF that it is a port of.
    pub master: Option<u32>,
    pub mtu: u32,
    pub up: bool,
    pub has_link_header: bool,
    pub mac: Mac,
    /// Sorted.
    pub addresses: Vec<Address>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DeviceKind {
    /// A network card, real or virtual.
    #[default]
    Physical,
    Loopback,
    Bond,
    Bridge,
    Dummy,
    IpVlan,
    MacVlan,
    Tun,
    Veth,
    Vlan,
    Vrf,
    Vxlan {
        port: u16,
    },
    /// The kernel's own, not a TUN device that a process drives.
    WireGuard,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// An IPv4 address that joined the subnet of another. The kernel never chooses it as a source.
    pub is_secondary: bool,
    /// With the host's bits.
    pub net: IpNet,
    /// A VIP or a privacy address: here now, but not a way to find this node.
    pub is_temporary: bool,
}

impl From<IpNet> for Address {
    fn from(net: IpNet) -> Self {
        Self { net, is_secondary: false, is_temporary: false }
    }
}

/// The name of a pod's veth. Every release must derive the same.
pub fn pod_device_name(digest: u64) -> String {
    format!("{DEVICE_PREFIX}{:011x}", digest >> 20)
}

impl Device {
    /// Whether its name is one that [`pod_device_name`] gives.
    pub fn is_pod(&self) -> bool {
        let digits = self.name.strip_prefix(DEVICE_PREFIX);
        digits.is_some_and(|digits| digits.len() == 11 && digits.chars().all(|c| c.is_ascii_hexdigit()))
    }

    pub fn is_loopback(&self) -> bool {
        self.kind == DeviceKind::Loopback
    }

    pub(super) fn is_underlay(&self) -> bool {
        !CLUSTER_DEVICES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    pub fn routable_addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| is_routable(address.net.addr()))
    }
}
