component: Kubernetes
repository: github.com/kubernetes/kubernetes
subject: ranges
refusals:
  - says: a cluster takes one range of each address family
    when: [count($services) > 1, count($services) > 2 or families($services) != dual]
    log: [--service-cluster-ip-range must not contain more than two entries, must be of different IP family, expected one (IPv4 or IPv6) CIDR or two CIDRs from each family]
    fix: give one Service range, or one of each family
    source: cmd/kube-apiserver/app/options/validation.go
  - says: the controller manager takes one pod range of each address family
    when: [count($pods) > 1, count($pods) > 2 or families($pods) != dual]
    log: [they are not configured as dual stack, more than max allowed of 2]
    fix: give one pod range, or one of each family
    source: cmd/kube-controller-manager/app/core.go
  - says: the IPv6 pod range has more than 65,536 blocks of /64, which the controller manager refuses
    when: [prefix6($pods) < 48, not node-cidr-mask-size-ipv6]
    log: [the node CIDR size is too big, "pod subnet mask (*) and node-mask (*) difference is greater than"]
    fix: use a /48 or smaller
    source: pkg/controller/nodeipam/ipam/cidrset/cidr_set.go
  - says: the API server refuses so large a Service range
    log: is too large; for *-bit addresses, the mask must be
    fix: use at most a /12 for IPv4, and a /108 for IPv6
    source: cmd/kubeadm/app/apis/kubeadm/validation/validation.go
  - says: the pod range is smaller than one node's block
    kind: cidr-too-small
    log: [mask size of cluster CIDR must be less than or equal to --node-cidr-mask-size, is smaller than the size of node subnet]
    fix: use a larger range, or set `node-cidr-mask-size`; for IPv6 the default is /64
    source: pkg/controller/nodeipam/node_ipam_controller.go
  - says: every block of the pod range is taken
    kind: cidr-too-small
    log: [CIDRNotAvailable, there are no remaining CIDRs left to allocate]
    fix: delete Nodes that are gone, or rebuild with a larger range
    source: pkg/controller/nodeipam/ipam/range_allocator.go
  - says: a node's `podCIDR` is outside the cluster's pod range
    kind: cidr-overlap
    log: is out the range of cluster cidr
    fix: put the old range back, or delete the Node so that it gets a new block
    source: pkg/controller/nodeipam/ipam/cidrset/cidr_set.go
  - says: the DNS address is not in the Service range
    kind: dns-outside-service-cidr
    log: provided IP * is not in the valid range
    fix: move the DNS address with the range
    source: pkg/registry/core/service/ipallocator/interfaces.go
  - says: the API server's address is not of the first Service range's family
    log: must match public address family
    fix: list that family's range first, or change the address that it advertises
    source: cmd/kube-apiserver/app/options/validation.go
  - says: the API's certificate does not name the address that is dialled
    kind: tls-san-missing
    log: "x509: certificate is valid for"
    fix: add the address to `tls-san` or `apiServer.certSANs`
    source: cmd/kubeadm/app/util/pkiutil/pki_helpers.go
---
component: kubeadm
repository: github.com/kubernetes/kubernetes
subject: kubeadm
refusals:
  - says: with two address families, the size of a node's block is given for each
    when: [node-cidr-mask-size, families($pods) = dual]
    log: usage of --node-cidr-mask-size is not allowed with dual-stack clusters
    fix: write `node-cidr-mask-size-ipv4` and `node-cidr-mask-size-ipv6`
    source: cmd/kube-controller-manager/app/core.go
  - says: the API server's address is not of the first Service range's family
    when: [family(advertiseAddress) != family($services)]
    log: must match public address family
    fix: list that family's range first in `serviceSubnet`, or change `advertiseAddress`
    source: cmd/kube-apiserver/app/options/validation.go
  - says: "`controlPlaneEndpoint` takes a host and a port, not a URL"
    when: [controlPlaneEndpoint ~ /]
    log: "hostport *: host * must be a valid IP address or a valid RFC-1123 DNS subdomain"
    fix: write it as HOST:PORT
    source: cmd/kubeadm/app/util/endpoint.go
  - says: this kubeadm no longer reads v1beta1 and v1beta2
    when: ["apiVersion ~ /v1beta[12]$"]
    versions: ">=1.27"
    log: your configuration file uses an old API spec
    fix: run `kubeadm config migrate` with an older kubeadm
    source: cmd/kubeadm/app/util/config/common.go
  - says: from v1beta4, `extraArgs` is a list of names and values
    when: ["apiVersion ~ /v1beta4$", extra-args-as-map]
    log: cannot unmarshal object into Go struct field *extraArgs
    fix: "write each as `- {name: NAME, value: VALUE}`"
    source: cmd/kubeadm/app/apis/kubeadm/v1beta4/types.go
  - says: a second control-plane node needs an endpoint that all share
    when: [not controlPlaneEndpoint, joining-server]
    log: that doesn't have a stable controlPlaneEndpoint address
    fix: set `controlPlaneEndpoint` to a VIP or a load balancer
    source: cmd/kubeadm/app/cmd/phases/join/preflight.go
  - says: the node does not pass bridged traffic to iptables, or does not forward
    kind: host-problem
    log: [bridge-nf-call-iptables does not exist, /proc/sys/net/* contents are not set to]
    fix: load `br_netfilter`, and set `net.bridge.bridge-nf-call-iptables` and `net.ipv4.ip_forward` to 1
    source: cmd/kubeadm/app/preflight/checks.go
---
component: kube-proxy
repository: github.com/kubernetes/kubernetes
subject: kube-proxy
refusals:
  - says: under IPVS without strict ARP, every node answers for every LoadBalancer address
    when: [mode = ipvs, not ipvs.strictARP, $kube-proxy, $metallb or $kube-vip.svc_enable]
    kind: cni-conflict
    severity: warning
    fix: set `ipvs.strictARP` to true
    set: {ipvs.strictARP: true}
    source: https://metallb.io/installation/
  - says: kube-proxy may not size the conntrack table, as in a container or LXC guest
    kind: host-problem
    log: ["nf_conntrack_max: permission denied", "nf_conntrack/parameters/hashsize: permission denied", "nf_conntrack_max: no such file"]
    fix: set `conntrack.maxPerCore` to 0, and size the table on the host
    source: cmd/kube-proxy/app/conntrack.go
  - says: the node's kernel lacks the modules for IPVS
    kind: host-problem
    log: [can't use the IPVS proxier, IPVS proxier will not be used]
    fix: load `ip_vs`, `ip_vs_rr` and `nf_conntrack`, or use another mode
    source: cmd/kube-proxy/app/server_linux.go
  - says: the node's kernel lacks an iptables table or extension
    kind: host-problem
    log: ["can't initialize *tables table", "Extension * not supported, missing kernel module", "Couldn't load match", iptables is not available on this host]
    fix: install and load the kernel's netfilter modules, and use the same iptables backend, nft or legacy, everywhere on the node
    source: pkg/util/iptables/iptables.go
---
component: the kubelet
repository: github.com/kubernetes/kubernetes
refusals:
  - says: the kubelet's `node-ip` is on none of the node's devices
    kind: host-problem
    log: [failed to validate nodeIP, "not found in the host's network interfaces"]
    fix: correct `node-ip`, or start the kubelet after the device is up
    source: pkg/kubelet/nodestatus/setters.go
  - says: the kubelet refuses to run with swap
    kind: host-problem
    log: running with swap on is not supported
    fix: run `swapoff -a` and remove swap from /etc/fstab, or set `failSwapOn` to false
    source: pkg/kubelet/cm/container_manager_linux.go
  - says: the kubelet and the runtime use different cgroup drivers
    kind: host-problem
    log: ["is different from docker cgroup driver", expected cgroupsPath to be of format]
    fix: use `systemd` for both; in containerd, set `SystemdCgroup = true`
    source: https://kubernetes.io/docs/setup/production-environment/container-runtimes/
  - says: this kubelet no longer has a flag that it is given
    log: ["unknown flag: --network-plugin", "unknown flag: --cni-", "unknown flag: --container-runtime"]
    fix: remove it from /var/lib/kubelet/kubeadm-flags.env or the kubelet's unit
    source: cmd/kubelet/app/server.go
  - says: the kubelet cannot find the file in `resolvConf`
    kind: dns-failure
    log: "open /run/systemd/resolve/resolv.conf: no such file"
    fix: start systemd-resolved, or set `resolvConf` to /etc/resolv.conf
    source: pkg/kubelet/network/dns/dns.go
  - says: the node has more than three name servers, and pods get only the first three
    kind: dns-failure
    severity: warning
    effect: true
    log: Nameserver limits * exceeded
    fix: shorten the node's resolv.conf, or point the kubelet's `resolvConf` at a shorter one
    source: pkg/kubelet/network/dns/dns.go
  - says: the kubelet has no address for cluster DNS
    kind: dns-failure
    log: kubelet does not have ClusterDNS IP configured
    fix: set `clusterDNS` in its configuration
    source: pkg/kubelet/network/dns/dns.go
  - says: the kubelet cannot reach the API
    kind: api-unreachable
    effect: true
    log: Unable to register node with API server*dial tcp
    fix: see that the address in its kubeconfig is up; if it is a VIP, its holder must start without the API
    source: pkg/kubelet/kubelet_node_status.go
  - says: the kubelet finds no CNI config
    kind: cni-config-missing
    effect: true
    log: [cni plugin not initialized, cni config uninitialized, no network config found in, No CNI configuration file in, NetworkPluginNotReady]
    fix: install a CNI, or read the log of its pod on that node; if that is well, compare its folder with the runtime's `conf_dir`
    source: pkg/kubelet/kubelet.go
  - says: Pod Security refuses a pod that needs the host's network
    log: violates PodSecurity *host namespaces
    fix: label its namespace `pod-security.kubernetes.io/enforce=privileged`
    source: plugin/pkg/admission/security/podsecurity/admission.go
  - says: a pod cannot reach the API at its ClusterIP
    kind: api-unreachable
    effect: true
    log: [".0.1:443: i/o timeout", ".0.1:443: connect: no route to host", ".0.1:443: connect: connection refused", ".0.1:443: connect: network is unreachable"]
    fix: see that kube-proxy or its replacement runs on that node, that the pod range overlaps no other, and that no firewall stops pods or the tunnel
    source: pkg/kubelet/kubelet_pods.go
---
component: kubectl
repository: github.com/kubernetes/kubernetes
refusals:
  - says: an object is applied before the CRD of its kind, or in a version that the CRD does not serve
    log: no matches for kind * in version
    fix: install the operator or the CRDs first, wait until they are established, and check the `apiVersion`
    source: staging/src/k8s.io/apimachinery/pkg/api/meta/errors.go
