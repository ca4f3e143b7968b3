//! What kind of cluster to build, and its address plan.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use clap::{ArgAction, Parser, ValueEnum};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::tools;

/// A cluster. The default has three kubeadm nodes on IPv4, with no CNI and no kube-proxy.
#[derive(Clone, Debug, Parser, Serialize, Deserialize)]
pub struct Spec {
    /// How many nodes: n1, n2, ...
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..100))]
    pub nodes: u8,
    /// How many of the nodes, from n1 on, run an API server.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..100))]
    pub servers: u8,
    /// Whose paths, loopback ports and taints the nodes have.
    #[arg(long, default_value = "kubeadm")]
    pub layout: Layout,
    /// The address families of nodes, pods and Services.
    #[arg(long, default_value = "ipv4")]
    pub families: Families,
    /// The minor version of Kubernetes.
    #[arg(long, default_value = tools::KUBERNETES)]
    pub kubernetes: String,
    /// The MTU of the lab's network.
    #[arg(long, default_value_t = 1500)]
    pub mtu: u16,
    /// Give hosts /32 addresses, so that they reach each other only through the gateway.
    #[arg(long)]
    pub routed: bool,
    /// What every node has beyond one card with one address.
    #[arg(long, value_delimiter = ',', conflicts_with = "routed")]
    pub shapes: Vec<Shape>,
    /// Install the reference pod network: ptp, host-local and static routes.
    #[arg(long)]
    pub reference_cni: bool,
    /// Run kube-proxy on every node.
    #[arg(long, value_name = "MODE")]
    pub kube_proxy: Option<ProxyMode>,
    /// Assign no podCIDRs to nodes.
    #[arg(long = "no-pod-cidrs", action = ArgAction::SetFalse)]
    pub assign_pod_cidrs: bool,
    /// Start kubelets with --cloud-provider=external and no --node-ip. No cloud controller runs.
    #[arg(long)]
    pub external_cloud: bool,
    /// Where containerd looks for CNI configs.
    #[arg(long, default_value = "/etc/cni/net.d")]
    pub cni_conf_dir: String,
    /// Where containerd looks for CNI plugins.
    #[arg(long, default_value = "/opt/cni/bin")]
    pub cni_bin_dir: String,
    /// Make every kubelet dial this address, such as a VIP. The lab then does not wait for nodes to register.
    #[arg(long, value_name = "IP")]
    pub control_plane_endpoint: Option<IpAddr>,
}

impl Default for Spec {
    fn default() -> Self {
        Self::parse_from(["lab"])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Layout {
    Kubeadm,
    Rke2,
    K3s,
    Talos,
}

impl Layout {
    pub fn kubelet_kubeconfig(self) -> &'static str {
        match self {
            Self::Kubeadm => "/etc/kubernetes/kubelet.conf",
            Self::Rke2 => "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
            Self::K3s => "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
            Self::Talos => "/etc/kubernetes/kubeconfig-kubelet",
        }
    }

    /// The loopback port on which a node without an API server reaches the others.
    pub fn balancer_port(self) -> Option<u16> {
        match self {
            Self::Kubeadm => None,
            Self::Rke2 => Some(6443),
            Self::K3s => Some(6444),
            Self::Talos => Some(7445),
        }
    }

    /// The taint of servers: kubeadm's own, and the one that installers add to RKE2 and k3s.
    pub(crate) fn server_taint(self) -> &'static str {
        match self {
            Self::Kubeadm | Self::Talos => "node-role.kubernetes.io/control-plane:NoSchedule",
            Self::Rke2 | Self::K3s => "CriticalAddonsOnly=true:NoExecute",
        }
    }

    /// systemd mounts bpffs, but k3s also runs on systems that have no systemd.
    pub(crate) fn mounts_bpffs(self) -> bool {
        self != Self::K3s
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Shape {
    /// The node's addresses are on a bridge, as on a hypervisor.
    Bridge,
    /// The node's IPv4 address is on `lo`, and two cards without one share its routes.
    Ecmp,
    /// A card on another subnet, with a routing table and a rule of its own.
    SecondCard,
    /// The default routes are in a table that a rule leads to, and not in the main one.
    PolicyRouting,
    /// Each packet's mark is overwritten with its connection's, as by wg-quick.
    Marks,
    /// iptables' FORWARD chain ends in REJECT.
    Firewall,
    StrictRpFilter,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum ProxyMode {
    Iptables,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Families {
    Ipv4,
    Ipv6,
    Dual,
}

impl Families {
    /// The primary family comes first.
    pub fn all(self) -> &'static [Family] {
        match self {
            Self::Ipv4 => &[Family::V4],
            Self::Ipv6 => &[Family::V6],
            Self::Dual => &[Family::V4, Family::V6],
        }
    }

    pub fn primary(self) -> Family {
        self.all()[0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// An address on the nodes' network. Nodes count from 1, and 100 to 199 are free for VIPs.
    pub fn lan(self, host: u8) -> IpAddr {
        self.address([172, 30, 0, host], [0xfd00, 0x30], host)
    }

    /// An address beyond the gateway.
    pub fn internet(self, host: u8) -> IpAddr {
        self.address([198, 51, 100, host], [0x2001, 0xdb8], host)
    }

    /// An address in the Service range; 1 is the `kubernetes` Service.
    pub fn cluster_ip(self, host: u8) -> IpAddr {
        self.address([10, 43, 0, host], [0xfd00, 0x43], host)
    }

    pub fn service_range(self) -> IpNet {
        self.network(self.cluster_ip(0), 16, 112)
    }

    pub fn pod_range(self) -> IpNet {
        self.network(self.address([10, 42, 0, 0], [0xfd00, 0x42], 0), 16, 56)
    }

    pub(crate) fn network(self, address: IpAddr, v4_length: u8, v6_length: u8) -> IpNet {
        IpNet::new_assert(address, if self == Self::V4 { v4_length } else { v6_length })
    }

    fn address(self, v4: [u8; 4], [first, second]: [u16; 2], host: u8) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::from(v4).into(),
            Self::V6 => Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, host.into()).into(),
        }
    }
}
