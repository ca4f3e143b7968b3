component: Calico
repository: github.com/tigera/operator
subject: calico-pool
refusals:
  - says: Calico's pool is outside the cluster's pod range, so its operator installs nothing
    when: [cidr outside $pods, $platform = kubeadm, allowedUses lacks LoadBalancer]
    log: is not within the platform's configured pod network CIDR
    fix: set the pool's `cidr` to kubeadm's `podSubnet`
    source: pkg/controller/ippool/defaults.go
  - says: an IPv4 block of Calico's is from /20 to /32
    when: [blockSize < 20 or blockSize > 32, family(cidr) = ipv4]
    log: IPv4 pool block size must be
    fix: change `blockSize`; the default is 26
    source: pkg/controller/ippool/validation.go
  - says: an IPv6 block of Calico's is from /116 to /128
    when: [blockSize < 116 or blockSize > 128, family(cidr) = ipv6]
    log: IPv6 pool block size must be
    fix: change `blockSize`; the default is 122
    source: pkg/controller/ippool/validation.go
  - says: Calico's pool is smaller than one of its blocks
    when: [blockSize < prefix4(cidr) or blockSize < prefix6(cidr)]
    kind: cidr-too-small
    log: IP pool size is too small
    fix: use a larger `cidr`, or raise `blockSize`
    source: pkg/controller/ippool/validation.go
  - says: Calico has no such encapsulation
    when: [encapsulation != IPIP|IPIPCrossSubnet|VXLAN|VXLANCrossSubnet|None]
    log: is invalid for ipPool.encapsulation
    fix: write IPIP, IPIPCrossSubnet, VXLAN, VXLANCrossSubnet or None
    source: pkg/controller/ippool/validation.go
  - says: "`natOutgoing` is Enabled or Disabled"
    when: [natOutgoing != Enabled|Disabled]
    log: is invalid for natOutgoing
    fix: write one of those
    source: pkg/controller/ippool/validation.go
  - says: IP-in-IP does not carry IPv6
    when: [encapsulation ~ ^IPIP, family(cidr) = ipv6]
    kind: native-routing
    log: IPIP encapsulation is not supported by IPv6 pools
    fix: use VXLAN or None
    source: pkg/controller/installation/validation.go
  - says: without BGP, only VXLAN gives Calico's nodes routes to each other
    when: [encapsulation = IPIP|IPIPCrossSubnet|None or not encapsulation, family(cidr) = ipv4, $calico.calicoNetwork.bgp = Disabled, not $calico.calicoNetwork.clusterRoutingMode, allowedUses lacks LoadBalancer]
    kind: native-routing
    log: [IPIP encapsulation requires that BGP is enabled, unencapsulated IP pools require that BGP is enabled]
    fix: set `encapsulation` to VXLAN, or `bgp` to Enabled
    set: {encapsulation: VXLAN}
    source: pkg/controller/installation/validation.go
---
component: Calico
repository: github.com/tigera/operator
subject: calico
refusals:
  - says: Calico takes one way of finding a node's address for each family
    when:
      - calicoNetwork.nodeAddressAutodetectionV4.firstFound = true
      - calicoNetwork.nodeAddressAutodetectionV4.interface or calicoNetwork.nodeAddressAutodetectionV4.cidrs or calicoNetwork.nodeAddressAutodetectionV4.canReach or calicoNetwork.nodeAddressAutodetectionV4.kubernetes or calicoNetwork.nodeAddressAutodetectionV4.skipInterface
    log: no more than one node address autodetection method can be specified
    fix: remove `firstFound`
    source: pkg/controller/installation/validation.go
  - says: Calico has no BGP on top of another CNI
    when: [calicoNetwork.bgp = Enabled, cni.type != Calico]
    log: BGP is not supported when using non-Calico CNI
    fix: set `bgp` to Disabled
    source: pkg/controller/installation/validation.go
  - says: Calico's VPP dataplane needs BGP
    when: [calicoNetwork.linuxDataplane = VPP, calicoNetwork.bgp = Disabled]
    log: VPP requires BGP to be enabled
    fix: set `bgp` to Enabled
    source: pkg/controller/installation/validation.go
  - says: Calico's operator takes its pool from kubeadm's pod range, and there is none
    when: [not $pods, $platform = kubeadm]
    kind: cni-config-missing
    log: kubeadm configuration is missing required podSubnet field
    fix: set `networking.podSubnet`, as with `kubeadm init --pod-network-cidr`
    source: pkg/controller/ippool/kubeadm.go
---
component: Calico
repository: github.com/projectcalico/calico
refusals:
  - says: Calico's nodes have no BGP sessions with each other
    kind: native-routing
    log: BGP not established with
    fix: open TCP 179 between the nodes, and see that Calico picked the right device; `IP_AUTODETECTION_METHOD` or `nodeAddressAutodetectionV4` chooses it
    source: node/pkg/health/health.go
  - says: Calico's routing daemon has not started
    kind: native-routing
    effect: true
    log: "BIRD is not ready: Error querying BIRD"
    fix: read the log of calico-node; with VXLAN alone, remove `-bird-ready` from its probe
    source: node/pkg/health/health.go
  - says: two nodes give Calico the same address, most often a bridge's
    kind: host-problem
    log: is already using the IPv4 address
    fix: choose the device by `IP_AUTODETECTION_METHOD`, such as `kubernetes-internal-ip`, or delete the Node that is gone
    source: node/pkg/lifecycle/startup/startup.go
  - says: Calico finds no address for the node
    kind: host-problem
    log: [Couldn't autodetect an IPv4 address, Unable to auto-detect an IPv4 address]
    fix: make `IP_AUTODETECTION_METHOD` match a device that every node has
    source: node/pkg/lifecycle/startup/startup.go
  - says: calico-node cannot reach Typha
    kind: host-problem
    log: [Failed to connect to Typha, Didn't find any ready Typha instances]
    fix: open TCP 5473 between the nodes, and see that Typha's pods are scheduled
    source: felix/daemon/daemon.go
  - says: the token in Calico's CNI config has expired
    kind: api-unreachable
    log: "error getting ClusterInformation*Unauthorized"
    fix: restart calico-node on that node, and check its clock; if Calico was removed, delete its files in /etc/cni/net.d
    source: cni-plugin/pkg/plugin/plugin.go
  - says: the runtime calls Calico's plugin, and calico-node has not run on that node
    kind: cni-config-missing
    effect: true
    log: "/var/lib/calico/nodename: no such file"
    fix: read the log of calico-node there; if Calico was removed, delete its files in /etc/cni/net.d
    source: cni-plugin/pkg/plugin/plugin.go
