component: kube-vip
repository: github.com/kube-vip/kube-vip
subject: kube-vip
refusals:
  - says: no device can have this name, so kube-vip exits
    when: ['vip_interface !~ ^[^\s/]{1,127}$ or vip_servicesinterface !~ ^[^\s/]{1,127}$']
    fix: remove the space or line end from it
    source: pkg/kubevip/config_manager.go
  - says: a node has no device of the name in `vip_interface`, or it is down
    kind: host-problem
    log: [is not valid interface, "get * failed, error: Link not found"]
    fix: remove `vip_interface`, so that kube-vip takes the default route's device; or give that node its own manifest
    source: pkg/kubevip/config_manager.go
  - says: kube-vip has nothing to do, and exits
    when: [cp_enable = false, not svc_enable]
    severity: warning
    log: no features are enabled
    fix: set `cp_enable` or `svc_enable` to "true"
    source: cmd/kube-vip.go
  - says: kube-vip takes one way of announcing
    when: [vip_arp = true, bgp_enable = true or vip_routingtable = true or vip_wireguard = true]
    versions: ">=1.0"
    log: multiple kube-vip modes detected
    fix: set `vip_arp` to "false", or drop the other mode
    source: cmd/kube-vip.go
  - says: kube-vip is given no way of announcing
    when: [vip_arp = false, not bgp_enable, not vip_routingtable, not vip_wireguard]
    versions: ">=1.0"
    log: no valid kube-vip mode detected
    fix: set `vip_arp` or `bgp_enable` to "true"
    source: cmd/kube-vip.go
  - says: kube-vip's address takes no prefix length
    when: ["address ~ / or vip_address ~ /"]
    fix: write the bare address, and the length in `vip_subnet`
    source: pkg/vip/address.go
  - says: kube-vip renamed `vip_cidr` to `vip_subnet` in 0.9
    when: [vip_cidr, not vip_subnet, vip_address, not address, cp_enable]
    versions: ">=0.9"
    log: [vip_subnet must be set if using vip_address, "invalid CIDR address: */"]
    fix: set `vip_subnet` to "32", with no slash, and write `address` for `vip_address`
    source: pkg/kubevip/config_manager.go
  - says: kube-vip has BGP on and no peer
    when: [bgp_enable, not bgp_peers, not bgp_peeraddress, not annotation]
    log: You need to provide at least one peer
    fix: set `bgp_peers`, or `bgp_peeraddress` and `bgp_peeras`
    source: pkg/bgp/server.go
  - says: kube-vip's lease must last longer than the time to renew it
    when: [vip_leaseduration < value(vip_renewdeadline) or vip_leaseduration = value(vip_renewdeadline)]
    log: [leaseDuration must be greater than renewDeadline, renewDeadline must be greater than retryPeriod]
    fix: keep `vip_leaseduration` above `vip_renewdeadline`, and that above `vip_retryperiod`, as in 15, 10 and 2
    source: https://github.com/kubernetes/client-go/blob/master/tools/leaderelection/leaderelection.go
  - says: kube-vip and k3s's ServiceLB overwrite each other's addresses on every Service
    when: [svc_enable = true, not lb_class_only, $servicelb]
    kind: cni-conflict
    severity: warning
    fix: add `servicelb` to `disable` on every server
    source: https://kube-vip.io/docs/usage/k3s/
  - says: kube-vip and MetalLB both answer for LoadBalancer addresses
    when: [svc_enable = true, not lb_class_only, $metallb]
    kind: cni-conflict
    severity: warning
    fix: set `svc_enable` to "false"
    source: pkg/kubevip/config_envvar.go
  - says: kube-vip is given no device or no address to write a manifest for
    log: [No interface is specified for kube-vip to bind to, No address is specified for kube-vip]
    fix: give `--interface` and `--address`
    source: cmd/kube-vip-kubeadm.go
  - says: kube-vip may not change the node's sysctls, since its container is not privileged
    kind: host-problem
    log: "rp_filter*read-only file system"
    fix: set `net.ipv4.conf.all.rp_filter` on the node, or run kube-vip privileged
    source: https://github.com/kube-vip/kube-vip/issues/1747
  - says: kube-vip has no rights to its lease
    kind: boot-cycle
    log: ["plndr*cannot get resource *leases"]
    fix: during `kubeadm init`, mount super-admin.conf on the first node; as a DaemonSet, apply kube-vip's RBAC
    source: https://github.com/kube-vip/kube-vip/issues/684
  - says: kube-vip lost its lease and gave the address up, since the API or etcd was too slow
    kind: load-balancer
    log: ["lost leadership, restarting kube-vip", failed to renew lease*plndr]
    fix: raise `vip_leaseduration`, `vip_renewdeadline` and `vip_retryperiod`, and look at etcd's disk
    source: pkg/manager/worker/common.go
  - says: kube-vip finds no kubeconfig
    kind: api-unreachable
    log: [could not create k8s REST config from, could not create k8s clientset from]
    fix: mount this distribution's own kubeconfig as /etc/kubernetes/admin.conf, or run it as a DaemonSet with a ServiceAccount
    source: pkg/manager/manager.go
  - says: kube-vip balances the API with IPVS, which the node's kernel lacks
    kind: host-problem
    log: [ensure IPVS kernel modules are loaded, Error starting IPVS]
    fix: load `ip_vs` and `ip_vs_rr`, or drop `lb_enable`
    source: pkg/loadbalancer/ipvs.go
  - says: another process holds kube-vip's port for metrics
    kind: host-problem
    log: "listen tcp :2112: bind: address already in use"
    fix: stop the second kube-vip, or set `prometheus_server` to another port
    source: cmd/kube-vip.go
  - says: kube-vip's cloud provider has no range for this Service
    kind: load-balancer
    log: [no address pools could be found, no addresses available in * range]
    fix: add `range-global` or `cidr-global` to the ConfigMap `kubevip` in kube-system, or widen it
    source: https://kube-vip.io/docs/usage/cloud-provider/
