component: Cilium
repository: github.com/cilium/cilium
subject: cilium
defaults:
  ipv4.enabled: true
  l7Proxy: true
  installIptablesRules: true
  enableIPv6Masquerade: true
  encryption.type: ipsec
  tunnelProtocol: vxlan
  identityAllocationMode: crd
  endpointHealthChecking.enabled: true
refusals:
  # Address families.
  - says: Cilium has neither IPv4 nor IPv6
    when: [not ipv4.enabled, not ipv6.enabled]
    log: Either IPv4 or IPv6 addressing must be enabled
    fix: set `ipv4.enabled` or `ipv6.enabled`
    source: daemon/cmd/daemon_main.go
  - says: this Cilium tunnels over IPv4 only, and the nodes have no IPv4
    when: [not ipv4.enabled, $tunnel, families($services) = ipv6 or families($pods) = ipv6]
    versions: "<1.18"
    kind: native-routing
    log: external IPv4 node address could not be derived
    fix: "set `routingMode: native` and `ipv6NativeRoutingCIDR`, or use Cilium 1.18 with `underlayProtocol: ipv6`"
    source: pkg/ipam/cell/ipam_init.go
  - says: Cilium's tunnel runs over IPv4 unless it is told otherwise, and the cluster has only IPv6
    when: [not ipv4.enabled, not underlayProtocol, $tunnel, families($services) = ipv6]
    versions: ">=1.18, <1.19"
    kind: native-routing
    severity: warning
    fix: set `underlayProtocol` to ipv6
    set: {underlayProtocol: ipv6}
    source: pkg/datapath/tunnel/tunnel.go
  - says: Cilium waits for an IPv6 `podCIDR` that no node gets
    when: [ipv6.enabled, ipam.mode = kubernetes, families($pods) = ipv4]
    kind: cni-config-missing
    log: required IPv6 PodCIDR not available
    fix: give the cluster an IPv6 pod range too, or set `ipv6.enabled` to false
    source: pkg/node/sync/local_node_sync_wait.go
  - says: Cilium waits for an IPv4 `podCIDR` that the node does not have
    when: [ipv4.enabled, ipam.mode = kubernetes, families($pods) = ipv6]
    kind: cni-config-missing
    log: required IPv4 PodCIDR not available
    fix: "give the cluster an IPv4 pod range, or use `ipam.mode: cluster-pool` and see that the operator runs; on IPv6 alone, set `ipv4.enabled` to false"
    source: pkg/node/sync/local_node_sync_wait.go
  - says: the cluster has both address families, and Cilium gives pods only IPv4
    when: [not ipv6.enabled, families($pods) = dual, $platform != RKE2]
    kind: ignored-setting
    severity: warning
    fix: set `ipv6.enabled` to true
    set: {ipv6.enabled: true}
    source: install/kubernetes/cilium/values.yaml
  - says: Cilium has IPv6 on, and the node's kernel has it off
    kind: host-problem
    log: ipv6 is either disabled or not compiled in the kernel
    fix: remove `ipv6.disable=1` from the kernel's command line, or set `ipv6.enabled` to false
    source: pkg/datapath/linux/requirements.go

  # Routing and masquerade.
  - says: native routing with masquerading needs `ipv6NativeRoutingCIDR`
    when: [ipv6.enabled, enableIPv6Masquerade, not ipv6NativeRoutingCIDR, not ipMasqAgent.enabled, not nativeRoutingCIDRFromClusterPool, $native]
    kind: native-routing
    log: [ipv6NativeRoutingCIDR must be set when routingMode is native, native routing cidr must be configured with option --ipv6]
    fix: set `ipv6NativeRoutingCIDR` to the pods' IPv6 range
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: "Cilium exits: native routing has no range"
    kind: native-routing
    log: [native routing cidr must be configured, ipv4NativeRoutingCIDR must be set when routingMode is native]
    fix: set `ipv4NativeRoutingCIDR` to the pod range
    source: pkg/option/config.go
  - says: "`ipv4NativeRoutingCIDR` is not an IPv4 range"
    when: [family(ipv4NativeRoutingCIDR) = ipv6]
    log: ipv4-native-routing-cidr must be an IPv4 CIDR
    fix: move it to `ipv6NativeRoutingCIDR`
    source: pkg/option/config.go
  - says: "Cilium exits: a native routing option is set in tunnel mode"
    kind: native-routing
    log: cannot be used with tunneling. Packets must be routed
    fix: "set `routingMode: native`, or drop `autoDirectNodeRoutes`"
    source: daemon/cmd/daemon_main.go
  - says: "`directRoutingSkipUnreachable` needs `autoDirectNodeRoutes`"
    when: [directRoutingSkipUnreachable, not autoDirectNodeRoutes]
    versions: ">=1.16"
    kind: native-routing
    log: cannot be enabled when * is not enabled. As if
    fix: set both, or neither
    source: pkg/option/config.go
  - says: direct node routes need one layer 2 segment, and a router lies between the nodes
    kind: native-routing
    log: contains gateway *, must be directly reachable
    fix: use a tunnel or BGP, or set `directRoutingSkipUnreachable` if the routers know the pod CIDRs
    source: pkg/datapath/linux/node.go
  - says: Cilium cannot tell which device leads to the other nodes
    log: [unable to determine direct routing device, "failed to determine host firewall's external facing device"]
    fix: make `devices` match the device that has the node's address, or name it in `nodePort.directRoutingDevice`
    source: daemon/cmd/daemon.go
  - says: skipping conntrack needs native routing
    when: [installNoConntrackIptablesRules, $tunnel]
    kind: native-routing
    log: requires the agent to run in direct routing mode
    fix: set `installNoConntrackIptablesRules` to false, or route natively
    source: daemon/cmd/daemon_main.go
  - says: skipping conntrack needs the kube-proxy replacement and BPF masquerade
    when: [installNoConntrackIptablesRules, kubeProxyReplacement = false|disabled or enableIPv4Masquerade, kubeProxyReplacement = false|disabled or not bpf.masquerade]
    log: install-no-conntrack-iptables-rules requires the agent to run with
    fix: set `kubeProxyReplacement` and `bpf.masquerade`, or drop `installNoConntrackIptablesRules`
    source: pkg/kpr/initializer/kube_proxy_replacement.go
  - says: BPF masquerade needs Cilium's NodePort
    when: [bpf.masquerade, kubeProxyReplacement = false|disabled, not nodePort.enabled, enableIPv4Masquerade]
    versions: ">=1.15, <1.19"
    log: BPF masquerade requires NodePort
    fix: set `kubeProxyReplacement` or `nodePort.enabled` to true, or `bpf.masquerade` to false
    source: daemon/cmd/daemon.go
  - says: BPF masquerade is on, and nothing is masqueraded
    when: [bpf.masquerade, not enableIPv4Masquerade, not enableIPv6Masquerade or not ipv6.enabled]
    versions: ">=1.15"
    log: BPF masquerade requires (--
    fix: set `bpf.masquerade` to false
    set: {bpf.masquerade: false}
    source: daemon/cmd/daemon.go
  - says: the masquerade agent needs BPF masquerade
    when: [ipMasqAgent.enabled, not bpf.masquerade or not enableIPv4Masquerade, not bpf.masquerade or not ipv6.enabled]
    log: BPF ip-masq-agent requires
    fix: set `bpf.masquerade` and `enableIPv4Masquerade` to true
    source: daemon/cmd/daemon.go
  - says: BPF masquerade cannot use a route's source address
    when: [enableMasqueradeRouteSource, bpf.masquerade]
    versions: ">=1.15"
    log: BPF masquerading to route source
    fix: turn one of them off
    source: daemon/cmd/daemon.go
  - says: the egress gateway needs BPF masquerade
    when: [egressGateway.enabled, not bpf.masquerade or not enableIPv4Masquerade]
    versions: ">=1.14"
    log: egress gateway requires --
    fix: set `bpf.masquerade` and `enableIPv4Masquerade` to true
    source: pkg/egressgateway/manager.go
  - says: the egress gateway does not work with CiliumEndpointSlices or identities in a key-value store
    when: [egressGateway.enabled, ciliumEndpointSlice.enabled or enableCiliumEndpointSlice or identityAllocationMode = kvstore]
    versions: ">=1.15"
    log: egress gateway is not supported in
    fix: turn one of them off
    source: pkg/egressgateway/manager.go
  - says: Cilium cannot write its iptables rules
    kind: host-problem
    effect: true
    log: [failed to install iptables rules, failed to remove old backup rules, iptables rules full reconciliation failed, cannot install static proxy rules]
    fix: see the command that the line quotes; load the module of its match, or remove the `OLD_CILIUM` chains that another iptables version left
    source: pkg/datapath/iptables/iptables.go
  - says: Cilium's L7 proxy needs its iptables rules
    when: [not installIptablesRules, l7Proxy, not bpf.tproxy]
    versions: "<1.16"
    log: L7 proxy requires iptables rules
    fix: set `l7Proxy` to false, or let Cilium install the rules
    source: daemon/cmd/daemon_main.go
  - says: ENI addresses do not work through a tunnel
    when: [ipam.mode = eni, routingMode = tunnel, not eni.enabled]
    kind: native-routing
    log: Cannot specify IPAM mode * in tunnel mode
    fix: "set `routingMode: native`"
    source: daemon/cmd/daemon_main.go
  - says: delegated IPAM does not work with endpoint health checks
    when: [ipam.mode = delegated-plugin, endpointHealthChecking.enabled]
    log: must be disabled with --ipam=delegated-plugin
    fix: set `endpointHealthChecking.enabled` to false
    source: pkg/option/config.go

  # Services.
  - says: direct server return does not work through VXLAN
    when: [loadBalancer.mode = dsr|hybrid, loadBalancer.dsrDispatch = geneve, tunnelProtocol != geneve, kubeProxyReplacement = true|strict, $tunnel]
    kind: native-routing
    log: [mode cannot be used with * tunneling, Tunnel routing with Node Port * mode requires, dispatch requires * tunnel protocol]
    fix: "use native routing, or `tunnelProtocol: geneve` with `loadBalancer.dsrDispatch: geneve`"
    source: pkg/kpr/initializer/kube_proxy_replacement.go
  - says: Cilium picks backends by `random` or `maglev`
    when: [loadBalancer.algorithm != random|maglev, kubeProxyReplacement = true|strict]
    log: Invalid value for --node-port-algorithm
    fix: change `loadBalancer.algorithm`
    source: pkg/loadbalancer/config.go
  - says: Maglev's table takes only certain primes as its size
    when: [maglev.tableSize != 251|509|1021|2039|4093|8191|16381|32749|65521|131071, loadBalancer.algorithm = maglev]
    log: Invalid value for --bpf-lb-maglev-table-size
    fix: remove `maglev.tableSize`, or use the largest prime below a power of two, from 251 to 131071
    source: pkg/maglev/maglev.go
  - says: Cilium has no such mode of acceleration
    when: [loadBalancer.acceleration != disabled|native|best-effort|testing-only]
    fix: set `loadBalancer.acceleration` to disabled, native or best-effort
    source: pkg/kpr/initializer/kube_proxy_replacement.go
  - says: a device's driver has no XDP
    kind: host-problem
    log: [attaching XDP program to interface*not supported, Failed to compile XDP program]
    fix: set `loadBalancer.acceleration` to best-effort or disabled, or leave the device out of `devices`
    source: pkg/datapath/loader/base.go
  - says: the NodePort range lies above the node's ephemeral ports
    log: is not allowed to be after ephemeral port range
    fix: move `nodePort.range`, or widen `net.ipv4.ip_local_port_range`
    source: pkg/kpr/initializer/kube_proxy_replacement.go
  - says: Cilium announces addresses only if it replaces kube-proxy
    when: [l2announcements.enabled, kubeProxyReplacement = false|disabled, not nodePort.enabled]
    kind: ignored-setting
    severity: warning
    fix: set `kubeProxyReplacement` to true
    source: Documentation/network/l2-announcements.rst
  - says: Cilium's Gateway API and Ingress need its kube-proxy replacement
    when: [gatewayAPI.enabled or ingressController.enabled, kubeProxyReplacement = false, not nodePort.enabled]
    kind: ignored-setting
    severity: warning
    log: Gateway API support requires
    fix: set `kubeProxyReplacement` to true
    source: operator/pkg/gateway-api/cell.go
  - says: Cilium's operator lacks the Gateway API's CRDs
    kind: ignored-setting
    log: Required GatewayAPI resources are not found
    fix: install the CRDs of the release that this Cilium documents, TLSRoute included, and restart the operator
    source: operator/pkg/gateway-api/cell.go
  - says: kube-proxy holds the port that Cilium wants for its health check
    when: ["kubeProxyReplacementHealthzBindAddr ~ :10256$", kubeProxyReplacement = true|strict, $kube-proxy]
    kind: cni-conflict
    severity: warning
    fix: turn kube-proxy off, or drop `kubeProxyReplacementHealthzBindAddr`
    source: Documentation/network/kubernetes/kubeproxy-free.rst

  # Encryption and policy.
  - says: IPsec does not work with the host firewall
    when: [encryption.enabled, hostFirewall.enabled, encryption.type = ipsec]
    log: IPSec cannot be used with the host firewall
    fix: "set `encryption.type: wireguard`"
    set: {encryption.type: wireguard}
    source: daemon/cmd/daemon.go
  - says: IPsec needs IPv4
    when: [encryption.enabled, not ipv4.enabled, encryption.type = ipsec]
    versions: "<1.18"
    log: IPSec requires IPv4 addressing to be enabled
    fix: "set `encryption.type: wireguard`"
    source: daemon/cmd/daemon_main.go
  - says: IPsec needs the DNS proxy's transparent mode
    when: [dnsProxy.enableTransparentMode = false, encryption.enabled, encryption.type = ipsec, l7Proxy]
    versions: ">=1.16"
    log: IPSec requires DNS proxy transparent mode to be enabled
    fix: remove `dnsProxy.enableTransparentMode`
    source: daemon/cmd/daemon.go
  - says: Cilium has both WireGuard and IPsec on
    log: WireGuard (*) cannot be used with IPsec
    fix: keep one, by `encryption.type`
    source: daemon/cmd/daemon.go
  - says: the node's kernel has no WireGuard
    kind: host-problem
    log: WireGuard not supported by the Linux kernel
    fix: load the module `wireguard`, or use Linux 5.6 or later
    source: pkg/wireguard/agent/agent.go
  - says: Cilium has no such mode of enforcing policy
    when: [policyEnforcementMode != default|always|never]
    fix: set `policyEnforcementMode` to default, always or never
    source: install/kubernetes/cilium/values.yaml
  - says: the share of memory for Cilium's maps lies between 0 and 1
    when: [bpf.mapDynamicSizeRatio > 1 or bpf.mapDynamicSizeRatio < 0]
    log: specified dynamic map size ratio
    fix: change `bpf.mapDynamicSizeRatio`; the default is 0.0025
    source: pkg/option/config.go
  - says: Cilium's conntrack and NAT tables hold from 1,024 to 16,777,216 entries
    when: [bpf.ctTcpMax > 16777216 or bpf.ctAnyMax > 16777216 or bpf.natMax > 16777216]
    log: [specified CT tables values, specified NAT table* size]
    fix: change `bpf.ctTcpMax`, `bpf.ctAnyMax` or `bpf.natMax`
    source: pkg/option/config.go
  - says: Hubble's buffer holds one less than a power of two, up to 65535
    when: [hubble.eventBufferCapacity != 1|3|7|15|31|63|127|255|511|1023|2047|4095|8191|16383|32767|65535]
    severity: warning
    log: must be one less than an integer power of two
    fix: change `hubble.eventBufferCapacity`
    source: pkg/hubble/cell/config.go

  # Beside other components.
  - says: Cilium moves the config of Multus aside, so pods get no second network
    when: [cni.exclusive, $multus]
    kind: cni-conflict
    severity: warning
    fix: set `cni.exclusive` to false in Cilium's values
    set: {cni.exclusive: false}
    source: install/kubernetes/cilium/values.yaml
  - says: Cilium keeps removing Istio's plugin from the CNI config
    when: [cni.exclusive, $istio-cni]
    kind: cni-conflict
    severity: warning
    fix: set `cni.exclusive` to false in Cilium's values
    set: {cni.exclusive: false}
    source: Documentation/network/servicemesh/istio.rst
  - says: Cilium translates Service addresses in pods' sockets, so their traffic passes Istio's proxies by
    when: [kubeProxyReplacement = true|strict or socketLB.enabled, not socketLB.hostNamespaceOnly, $istio or $istio-cni]
    kind: cni-conflict
    severity: warning
    fix: set `socketLB.hostNamespaceOnly` to true
    set: {socketLB.hostNamespaceOnly: true}
    source: Documentation/network/servicemesh/istio.rst
  - says: with BPF masquerade, the kubelet's probes of pods in Istio's ambient mode fail
    when: [bpf.masquerade, not bpf.hostLegacyRouting, $istio-cni.profile = ambient or $istio-cni.ambient.enabled = true or $istio.profile = ambient]
    kind: cni-conflict
    severity: warning
    fix: set `bpf.masquerade` to false
    set: {bpf.masquerade: false}
    source: https://istio.io/latest/docs/ambient/install/platform-prerequisites/
  - says: with BPF host routing, CoreDNS cannot reach the resolver that Talos runs on the host
    when: [bpf.masquerade, not bpf.hostLegacyRouting, not socketLB.enabled, $talos.machine.features.hostDNS.forwardKubeDNSToHost]
    versions: ">=1.16.2"
    kind: cni-conflict
    severity: warning
    log: "->169.254.116.108:53: i/o timeout"
    fix: set `bpf.hostLegacyRouting` to true, or Talos's `forwardKubeDNSToHost` to false
    set: {bpf.hostLegacyRouting: true}
    source: Documentation/installation/k8s-install-talos-linux.rst
  - says: Cilium and MetalLB both answer for LoadBalancer addresses
    when: [l2announcements.enabled, $cilium-l2-policy, $metallb]
    kind: cni-conflict
    severity: warning
    fix: keep one, or give each Service the `loadBalancerClass` of one
    source: Documentation/network/lb-ipam.rst

  # The node.
  - says: Cilium's init containers may not write to the CNI's folder, which root does not own
    kind: host-problem
    log: ["/hostbin/*: Permission denied", "/host/opt/cni/bin/*: Permission denied"]
    fix: "run `chown root:root /opt/cni/bin` on each node; with Kubespray, set `kube_owner: root`"
    source: https://github.com/kubernetes-sigs/kubespray/issues/12276
  - says: the node's kernel is too old for netkit
    kind: host-problem
    log: netkit devices need kernel
    fix: set `bpf.datapathMode` to veth, or use Linux 6.8 or later
    source: daemon/cmd/daemon_main.go
  - says: the node's kernel lacks something that Cilium needs
    kind: host-problem
    log: [Require support for, BPF NodePort services needs kernel, "kernel version: NOT OK"]
    fix: use a kernel that has what the line names, or an older Cilium
    source: pkg/datapath/linux/requirements.go
  - says: the node's kernel is too old for BBR or BIG TCP
    kind: host-problem
    log: [cannot enable --* needs kernel 5.18 or newer, BIG TCP is not supported]
    fix: turn `bandwidthManager.bbr` and BIG TCP off, or use a newer kernel with native routing and BPF masquerade
    source: pkg/datapath/linux/bandwidth/bandwidth.go
  - says: the BPF filesystem is missing, or mounted twice
    kind: host-problem
    log: [multiple mount points detected at, Unable to mount BPF filesystem]
    fix: mount bpffs once at /sys/fs/bpf
    source: pkg/bpf/bpffs_linux.go
  - says: another tunnel device holds Cilium's UDP port
    kind: cni-conflict
    log: ["cilium_vxlan*address already in use", "setting up vxlan device*address already in use"]
    fix: turn Flannel or Calico off and delete its device, as with `ip link delete flannel.1`; or set `tunnelPort`
    source: pkg/datapath/loader/netlink.go
  - says: the node's kernel lacks a module that Cilium's rules or devices need
    kind: host-problem
    log: ["cannot install static proxy rules", "setting up vxlan device*operation not supported", "error while setting up routing rules*not supported"]
    fix: install the kernel's extra modules (`linux-modules-extra-raspi` on a Raspberry Pi), with vxlan, xt_socket and xt_TPROXY
    source: pkg/datapath/iptables/iptables.go
  - says: Cilium's agents wait for CRDs that only its operator creates
    kind: boot-cycle
    log: [Unable to find all Cilium CRDs necessary within, Still waiting for Cilium Operator to register]
    fix: see why `cilium-operator` does not run; most often a taint keeps it off, or it cannot reach the API
    source: pkg/k8s/synced/crd.go
  - says: Cilium has no free pod address
    kind: cidr-too-small
    log: ["postIpamFailure*range is full", there are no remaining CIDRs left to allocate in the accepted CIDR range, "allocator *full"]
    fix: add a range to `clusterPoolIPv4PodCIDRList`, or run fewer pods on the node
    source: pkg/ipam/service/ipallocator/allocator.go
  - says: the runtime calls Cilium's plugin, and no agent answers on that node
    kind: cni-config-missing
    effect: true
    log: [unable to connect to Cilium daemon, unable to connect to Cilium agent]
    fix: read the log of that node's agent; if Cilium was removed, delete its file in /etc/cni/net.d
    source: plugins/cilium-cni/cmd/cmd.go
  - says: the API server throttles Cilium's leases, so announcements come and go
    kind: load-balancer
    log: ["cilium-l2announce*client rate limiter Wait returned an error", "client-side throttling*cilium-l2announce"]
    fix: raise `k8sClientRateLimit.qps` and `burst`, or `l2announcements.leaseRenewDeadline`
    source: Documentation/network/l2-announcements.rst
---
component: Cilium
repository: github.com/cilium/cilium
subject: cilium-l2-policy
refusals:
  - says: Cilium ignores its L2 announcement policies, since the feature is off
    when: [spec, not $cilium.l2announcements.enabled]
    kind: ignored-setting
    severity: warning
    fix: set `l2announcements.enabled` to true in Cilium's values
    source: Documentation/network/l2-announcements.rst
  - says: this policy announces no kind of address
    when: [not spec.loadBalancerIPs, not spec.externalIPs]
    kind: ignored-setting
    severity: warning
    fix: set `loadBalancerIPs` to true
    set: {spec.loadBalancerIPs: true}
    source: Documentation/network/l2-announcements.rst
---
component: Cilium
repository: github.com/cilium/cilium
subject: cilium-bgp
refusals:
  - says: Cilium ignores its BGP objects, since the feature is off
    when: [spec, not $cilium.bgpControlPlane.enabled]
    kind: ignored-setting
    severity: warning
    fix: set `bgpControlPlane.enabled` to true in Cilium's values
    source: Documentation/network/bgp-control-plane/bgp-control-plane.rst
  - says: CiliumBGPPeeringPolicy was removed in Cilium 1.19
    when: [kind = CiliumBGPPeeringPolicy]
    versions: ">=1.19"
    kind: ignored-setting
    severity: warning
    fix: write a CiliumBGPClusterConfig, a CiliumBGPPeerConfig and a CiliumBGPAdvertisement
    source: pkg/k8s/apis/cilium.io/client/register.go
