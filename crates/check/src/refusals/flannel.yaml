component: Flannel
repository: github.com/flannel-io/flannel
subject: flannel
defaults:
  EnableIPv4: true
refusals:
  - says: Flannel runs dual-stack on a node that has no IPv6 pod CIDR
    log: flannel/pkg/ip.FromIP6Net
    fix: delete the Node and let it register again; a pod CIDR cannot be added later
    source: https://github.com/k3s-io/k3s/issues/9569
  - says: Flannel's network does not hold the cluster's pod range
    when: [$pods outside value(Network) or $pods outside value(IPv6Network)]
    log: specified in the flannel net config doesn't contain
    fix: set `Network` in Flannel's net-conf.json, or its chart's `podCidr`, to the cluster's pod range
    source: pkg/subnet/kube/kube.go
  - says: Flannel has no network
    when: [not Network, EnableIPv4]
    log: please define a correct Network parameter
    fix: set `Network` in net-conf.json to the cluster's pod range
    source: pkg/subnet/config.go
  - says: Flannel has IPv6 on, and no network for it
    when: [EnableIPv6, not IPv6Network]
    log: please define a correct IPv6Network parameter
    fix: set `IPv6Network` to the cluster's IPv6 pod range
    source: pkg/subnet/config.go
  - says: Flannel has no such backend
    when: [Backend.Type != vxlan|host-gw|wireguard|udp|ipip|ipsec|alloc|extension|tencent-vpc]
    log: unknown backend type
    fix: use vxlan, host-gw or wireguard
    source: pkg/backend/manager.go
  - says: the node has no `podCIDR`, which Flannel takes its pods' addresses from
    kind: cni-config-missing
    log: pod cidr not assigned
    fix: give the cluster a pod range, as with `kubeadm init --pod-network-cidr`; on a running one, give the controller manager `--allocate-node-cidrs` and `--cluster-cidr`
    source: pkg/subnet/kube/kube.go
  - says: the node has not loaded `br_netfilter`, which Flannel needs and kubeadm no longer checks
    kind: host-problem
    log: [Failed to check br_netfilter, br_netfilter check failed]
    fix: run `modprobe br_netfilter`, and list it in /etc/modules-load.d
    source: main.go
  - says: Flannel finds no device to use
    kind: host-problem
    log: [Failed to find any valid interface to use, Failed to find interface to use that matches, Could not find valid interface matching, failed to get default * interface]
    fix: give the node a default route, or name its device in `--iface`
    source: main.go
  - says: the node's kernel has no VXLAN
    kind: host-problem
    log: ["register*network: operation not supported", "failed to create vxlan device*not supported"]
    fix: install the kernel's extra modules (`linux-modules-extra-raspi` on a Raspberry Pi), or use the backend host-gw
    source: pkg/backend/vxlan/device.go
  - says: another tunnel device holds Flannel's UDP port
    kind: cni-conflict
    log: "flannel.1*address already in use"
    fix: remove the other CNI's device, such as `cilium_vxlan`
    source: pkg/backend/vxlan/device.go
  - says: Flannel cannot reach the API to read its own pod
    kind: api-unreachable
    log: Failed to create SubnetManager
    fix: see that kube-proxy runs on that node, and that the node has a route for the Service range; a default route is enough
    source: main.go
  - says: the runtime calls Flannel's plugin, and Flannel has not run on that node
    kind: cni-config-missing
    effect: true
    log: "/run/flannel/subnet.env: no such file"
    fix: read the log of Flannel's pod there; if Flannel was removed, delete its file in /etc/cni/net.d
    source: main.go
