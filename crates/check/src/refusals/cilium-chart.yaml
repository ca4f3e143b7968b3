component: Cilium
repository: github.com/cilium/cilium
subject: cilium-chart
defaults:
  cluster.name: default
  hubble.enabled: true
  hubble.tls.enabled: true
  hubble.tls.auto.enabled: true
  operator.removeNodeTaints: true
  k8sClientExponentialBackoff.enabled: true
  authentication.enabled: true
  cgroup.autoMount.enabled: true
  securityContext.capabilities.ciliumAgent: SYS_MODULE
  securityContext.capabilities.cleanCiliumState: SYS_MODULE
refusals:
  - says: Cilium asks for the capability SYS_MODULE, which Talos gives to no workload
    when:
      - securityContext.capabilities.ciliumAgent has SYS_MODULE or securityContext.capabilities.cleanCiliumState has SYS_MODULE
      - not securityContext.privileged
      - $platform = Talos
    log: "unable to apply caps: *operation not permitted"
    fix: "list `securityContext.capabilities.ciliumAgent` and `cleanCiliumState` without SYS_MODULE, and set `cgroup.autoMount.enabled: false` and `cgroup.hostRoot: /sys/fs/cgroup`"
    source: Documentation/installation/k8s-install-talos-linux.rst
  - says: Cilium is told not to mount cgroups, and not where they are
    when: [not cgroup.autoMount.enabled, not cgroup.hostRoot, kubeProxyReplacement = true|strict]
    severity: warning
    fix: set `cgroup.hostRoot` to /sys/fs/cgroup, or Services fail from pods
    set: {cgroup.hostRoot: /sys/fs/cgroup}
    source: Documentation/network/kubernetes/kubeproxy-free.rst
  - says: Hubble's UI needs Hubble Relay
    when: [hubble.ui.enabled, not hubble.ui.standalone.enabled, not hubble.relay.enabled]
    log: Hubble UI requires .Values.hubble.relay.enabled=true
    fix: set `hubble.relay.enabled` to true
    set: {hubble.relay.enabled: true}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Hubble Relay needs Hubble
    when: [hubble.relay.enabled, not hubble.enabled]
    log: Hubble Relay requires .Values.hubble.enabled=true
    fix: set `hubble.enabled` to true
    set: {hubble.enabled: true}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: cert-manager is to issue Hubble's certificates, and no issuer is named
    when: [hubble.tls.auto.method = certmanager, hubble.enabled, hubble.tls.enabled, hubble.tls.auto.enabled, not hubble.tls.auto.certManagerIssuerRef]
    log: Hubble TLS certgen method=certmanager requires
    fix: set `hubble.tls.auto.certManagerIssuerRef`
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Hubble takes a list of allowed headers or of denied ones, not both
    when: [hubble.redact.http.headers.allow, hubble.redact.http.headers.deny]
    versions: ">=1.15"
    log: Only one of .Values.hubble.redact.http.headers.allow
    fix: keep one of the lists
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Cilium's chart wants ServiceMonitors before the Prometheus Operator's CRDs exist
    log: Service Monitor requires monitoring.coreos.com/v1 CRDs
    fix: install those CRDs first, or set `prometheus.serviceMonitor.trustCRDsExist` where the chart is only rendered
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Cilium's Ingress, Gateway API and L7 load balancer need its L7 proxy
    when: [ingressController.enabled or gatewayAPI.enabled or loadBalancer.l7.backend = envoy, l7Proxy = false]
    log: requires .Values.l7Proxy to be set to
    fix: set `l7Proxy` to true
    set: {l7Proxy: true}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Cilium's Ingress and Gateway API refuse a disabled kube-proxy replacement
    when: [ingressController.enabled or gatewayAPI.enabled or envoyConfig.enabled, kubeProxyReplacement = disabled]
    versions: ">=1.14"
    log: EnvoyConfig require .Values.kubeProxyReplacement to be explicitly set
    fix: set `kubeProxyReplacement` to true
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: SPIRE needs Cilium's authentication
    when: [authentication.mutual.spire.enabled, authentication.enabled = false]
    versions: ">=1.15"
    log: SPIRE integration requires .Values.authentication.enabled=true
    fix: set `authentication.enabled` to true
    set: {authentication.enabled: true}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: a cluster's name for Cilium is up to 32 lower-case letters, digits and dashes
    when: ["cluster.name !~ ^([a-z0-9][-a-z0-9]{0,30})?[a-z0-9]$", not upgradeCompatibility]
    versions: ">=1.16"
    log: "The cluster name is invalid: must"
    fix: change `cluster.name`
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: a cluster with an ID needs a name of its own
    when: [cluster.id > 0, cluster.name = default]
    versions: ">=1.16"
    log: ["The cluster name is invalid: cannot use default value", cannot use default cluster name]
    fix: set `cluster.name`
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: a cluster's ID is at most 255
    when: [cluster.id > 255, not clustermesh.maxConnectedClusters or clustermesh.maxConnectedClusters = 255]
    log: "invalid cluster id *: must be in range"
    fix: lower `cluster.id`, or set `clustermesh.maxConnectedClusters` to 511 on a new mesh
    source: pkg/clustermesh/types/option.go
  - says: a mesh holds either 255 or 511 clusters
    when: [clustermesh.maxConnectedClusters != 255|511]
    versions: ">=1.15"
    log: max-connected-clusters must be set to 255 or 511
    fix: set `clustermesh.maxConnectedClusters` to one of them
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: the mesh's API server needs CiliumEndpoints
    when: [clustermesh.useAPIServer, disableEndpointCRD = true]
    versions: ">=1.15"
    log: The clustermesh-apiserver cannot be enabled in combination with .Values.disableEndpointCRD
    fix: set `disableEndpointCRD` to false
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: CiliumEndpointSlices need CiliumEndpoints
    when: [ciliumEndpointSlice.enabled or enableCiliumEndpointSlice, disableEndpointCRD = true]
    log: [if Cilium Endpoint Slice is enabled, set to false to enable CiliumEndpoint CRDs]
    fix: set `disableEndpointCRD` to false
    set: {disableEndpointCRD: false}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Cilium's operator cannot set taints that it does not remove
    when: [operator.setNodeTaints, not operator.removeNodeTaints]
    versions: ">=1.14"
    log: Cannot have operator.setNodeTaints
    fix: set `operator.removeNodeTaints` to true
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: GKE needs native routing
    when: [gke.enabled, routingMode = tunnel]
    versions: ">=1.15"
    log: RoutingMode must be set to native when gke.enabled=true
    fix: remove `routingMode`
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: AKS with your own CNI needs a tunnel
    when: [aksbyocni.enabled, routingMode = native]
    versions: ">=1.15"
    log: RoutingMode must be set to tunnel when aksbyocni.enabled=true
    fix: remove `routingMode`
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: the IPAM mode `eni` needs `eni.enabled`
    when: [ipam.mode = eni, not eni.enabled]
    versions: ">=1.20"
    log: ipam.mode=eni requires eni.enabled=true
    fix: set `eni.enabled` to true
    set: {eni.enabled: true}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: BPF TProxy does not work with netkit
    when: [bpf.tproxy, bpf.datapathMode = netkit|netkit-l2]
    versions: ">=1.20"
    log: bpf.tproxy cannot be enabled with .Values.bpf.datapathMode=netkit
    fix: set `bpf.tproxy` to false
    set: {bpf.tproxy: false}
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: the standalone DNS proxy needs a fixed port
    when: [standaloneDnsProxy.enabled, not dnsProxy.proxyPort]
    versions: ">=1.19"
    log: standaloneDnsProxy requires dnsProxy.proxyPort
    fix: set `dnsProxy.proxyPort`
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: a native routing range can be taken only from a pool of one range
    when: [nativeRoutingCIDRFromClusterPool, count(ipam.operator.clusterPoolIPv4PodCIDRList) > 1, not ipv4NativeRoutingCIDR, $native]
    versions: ">=1.20"
    kind: native-routing
    log: nativeRoutingCIDRFromClusterPool requires exactly one CIDR
    fix: set `ipv4NativeRoutingCIDR`
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: "`enableCiliumEndpointSlice` and `ciliumEndpointSlice.sliceMode` were removed in Cilium 1.18"
    when: [enableCiliumEndpointSlice or ciliumEndpointSlice.sliceMode]
    versions: ">=1.18"
    log: has been removed in v1.18
    fix: write `ciliumEndpointSlice.enabled`, and remove these
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: IPsec's values moved under `encryption.ipsec` in Cilium 1.16
    when: [encryption.keyFile or encryption.mountPath or encryption.secretName or encryption.interface]
    versions: ">=1.16.2"
    log: "encryption.{keyFile,mountPath,secretName,interface} were deprecated"
    fix: move them there
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: this value was removed in Cilium 1.16
    when:
      - containerRuntime.integration or remoteNodeIdentity or endpointStatus or etcd.managed or proxy.prometheus.enabled or proxy.prometheus.port
    versions: ">=1.16.2"
    log: has been removed in v1.16
    fix: remove it; the proxy's metrics are under `envoy.prometheus` now
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: this value was removed in Cilium 1.15
    when:
      - enableK8sEventHandover or enableCnpStatusUpdates or clustermesh.apiserver.tls.ca.cert is set
    versions: ">=1.16.2"
    log: has been removed in v1.15
    fix: remove it; `routingMode` and `tunnelProtocol` replace `tunnel`, and `tls.ca` the mesh's own CA
    source: install/kubernetes/cilium/templates/validate.yaml
  - says: Cilium's MetalLB-based BGP was removed in 1.17, and its values are ignored
    when: [bgp.enabled]
    versions: ">=1.17"
    kind: ignored-setting
    severity: warning
    fix: use `bgpControlPlane.enabled` and a CiliumBGPClusterConfig
    source: install/kubernetes/cilium/values.yaml
  - says: Cilium's chart refuses the value of `kubeProxyReplacement`
    log: [kubeProxyReplacement must be explicitly set, Invalid value for --kube-proxy-replacement]
    fix: write true or false; before 1.14, strict or disabled
    source: install/kubernetes/cilium/templates/cilium-configmap.yaml
  - says: Cilium's chart finds no ConfigMap to take the API's address from
    kind: api-unreachable
    log: please create it or set k8sServiceHost to a valid value
    fix: replace `auto` in `k8sServiceHost` with the address
    source: install/kubernetes/cilium/templates/_helpers.tpl
