//! What installs a cluster.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Platform {
    Rke2,
    K3s,
    Kubeadm,
    Kubespray,
    Talos,
    K0s,
    Kind,
    Unknown,
}

impl Platform {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rke2 => "RKE2",
            Self::K3s => "k3s",
            Self::Kubeadm => "kubeadm",
            Self::Kubespray => "Kubespray",
            Self::Talos => "Talos",
            Self::K0s => "k0s",
            Self::Kind => "kind",
            Self::Unknown => "the distribution",
        }
    }

    pub fn is_rancher(self) -> bool {
        matches!(self, Self::Rke2 | Self::K3s)
    }
}
