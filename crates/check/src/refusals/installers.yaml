component: Kubespray
repository: github.com/kubernetes-sigs/kubespray
subject: kubespray
defaults:
  kube_owner: kube
refusals:
  - says: "Kubespray stops: kube-vip's ARP mode needs strict ARP under IPVS"
    when: [kube_vip_arp_enabled, kube_vip_enabled, kube_proxy_mode = ipvs, not kube_proxy_strict_arp]
    log: kube-vip require kube_proxy_strict_arp = true
    fix: set `kube_proxy_strict_arp` to true
    set: {kube_proxy_strict_arp: true}
    source: roles/kubernetes/node/tasks/loadbalancer/kube-vip.yml
  - says: "Kubespray stops: MetalLB needs strict ARP under IPVS"
    when: [metallb_enabled, kube_proxy_mode = ipvs, not kube_proxy_strict_arp]
    log: MetalLB require kube_proxy_strict_arp = true
    fix: set `kube_proxy_strict_arp` to true
    set: {kube_proxy_strict_arp: true}
    source: roles/kubernetes-apps/metallb/tasks/main.yml
  - says: Cilium's init containers may not write to /opt/cni/bin, which Kubespray gives to `kube_owner`
    when: [kube_owner != root, kube_network_plugin = cilium, not cni_bin_owner, not cilium_extra_values.securityContext]
    versions: ">=2.28"
    fix: set `kube_owner` to root
    set: {kube_owner: root}
    source: https://github.com/kubernetes-sigs/kubespray/issues/13378
  - says: "Kubespray stops: Calico takes IP-in-IP or VXLAN, not both"
    when: [calico_ipip_mode = Always|CrossSubnet, not calico_vxlan_mode or calico_vxlan_mode != Never, kube_network_plugin = calico]
    versions: ">=2.19"
    log: IP in IP and VXLAN mode is mutualy exclusive
    fix: set `calico_vxlan_mode` to Never, and `calico_network_backend` to bird
    source: roles/network_plugin/calico/tasks/check.yml
---
component: ansible-role-rke2
repository: github.com/lablabs/ansible-role-rke2
subject: rke2-role
refusals:
  - says: kube-vip is not installed, because keepalived is still on
    when: [rke2_ha_mode_kubevip, rke2_ha_mode_keepalived, rke2_ha_mode]
    kind: ignored-setting
    severity: warning
    fix: to use kube-vip, switch keepalived off
    set: {rke2_ha_mode_keepalived: false}
    source: tasks/main.yml
---
component: Talos
repository: github.com/siderolabs/talos
subject: talos
refusals:
  - says: Talos's `cni.name` is flannel, custom or none
    when: [cluster.network.cni.name != flannel|custom|none]
    log: cni name should be one of
    fix: write `none`, and install the CNI by its chart or in `inlineManifests`
    source: pkg/machinery/config/types/v1alpha1/v1alpha1_validation.go
  - says: Talos takes `cni.urls` only for a custom CNI
    when: [cluster.network.cni.urls, cluster.network.cni.name = flannel|none]
    log: field should be empty for * CNI
    fix: set `cluster.network.cni.name` to custom
    source: pkg/machinery/config/types/v1alpha1/v1alpha1_validation.go
  - says: Talos can forward cluster DNS only to a host resolver that is on
    when: [machine.features.hostDNS.enabled = false, machine.features.hostDNS.forwardKubeDNSToHost = true]
    severity: warning
    fix: set `forwardKubeDNSToHost` to false too
    source: pkg/machinery/config/types/v1alpha1/v1alpha1_validation.go
  - says: Talos's endpoint is a URL that starts with https://
    when: ["cluster.controlPlane.endpoint !~ ^https?://"]
    fix: write it as https://HOST:6443
    source: pkg/machinery/config/types/v1alpha1/v1alpha1_validation.go
  - says: MetalLB announces from no node, since Talos labels its control plane as excluded from load balancers
    when: [excluded-from-load-balancers, not $workers, not $metallb.speaker.ignoreExcludeLB]
    kind: ignored-setting
    severity: warning
    fix: remove the label from `machine.nodeLabels`, or set MetalLB's `speaker.ignoreExcludeLB`; with a worker, neither is needed
    source: https://github.com/metallb/metallb/issues/2676
---
component: k0s
repository: github.com/k0sproject/k0s
subject: k0s
refusals:
  - says: k0s has no such network provider
    when: [network.provider != kuberouter|calico|custom]
    fix: write `custom`, and install the CNI by its chart
    source: pkg/apis/k0s/v1beta1/network.go
  - says: k0s's dual stack needs an IPv6 range for pods and one for Services
    when: [network.dualStack.enabled, not network.dualStack.IPv6podCIDR or not network.dualStack.IPv6serviceCIDR]
    fix: set `IPv6podCIDR` and `IPv6serviceCIDR`
    source: pkg/apis/k0s/v1beta1/network.go
  - says: k0s's node-local load balancer does not go with an external address
    when: [network.nodeLocalLoadBalancing.enabled, api.externalAddress]
    severity: warning
    log: node-local load balancing cannot be used in conjunction with an external Kubernetes API server address
    fix: remove one of them
    source: pkg/apis/k0s/v1beta1/clusterconfig_types.go
---
component: kind
repository: github.com/kubernetes-sigs/kind
subject: kind
defaults:
  networking.ipFamily: ipv4
refusals:
  - says: kind has no such mode of kube-proxy
    when: [networking.kubeProxyMode != iptables|ipvs|nftables|none]
    log: invalid kubeProxyMode
    fix: write iptables, ipvs, nftables or none
    source: pkg/internal/apis/config/validate.go
  - says: kind's ranges must be of the families in `ipFamily`
    when: [families(networking.podSubnet) != value(networking.ipFamily), networking.ipFamily != dual]
    log: invalid pod subnet
    fix: set `networking.ipFamily`, and give ranges of those families
    source: pkg/internal/apis/config/validate.go
