//! The sets of settings that tables have conditions on.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// Cilium's values, however it is installed.
    Cilium,
    /// The same, where Helm renders them.
    CiliumChart,
    CiliumL2Policy,
    CiliumBgp,
    /// One machine's `config.yaml`, of RKE2 or k3s.
    Rancher,
    /// The pod and Service ranges, on any platform.
    Ranges,
    /// A ClusterConfiguration.
    Kubeadm,
    KubeProxy,
    /// A control-plane node's machine config.
    Talos,
    K0s,
    Kind,
    Kubespray,
    Rke2Role,
    /// Its environment.
    KubeVip,
    /// Its chart's values.
    Metallb,
    MetallbPeer,
    /// The ConfigMap that configured it before 0.13.
    MetallbConfigMap,
    /// Its `net-conf.json`.
    Flannel,
    /// The `spec` of an Installation, and each of its pools.
    Calico,
    CalicoPool,
    Multus,
    Istio,
    IstioCni,
}
