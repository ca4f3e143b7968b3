# Bootlace needs none of these to come up. Where a value means what Cilium's does, it has Cilium's name.

image:
  # The image, without its tag.
  repository: localhost/bootlace
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:4f53…. It pins the image, whatever the tag says.
  digest: ""
  # IfNotPresent lets a node start while the registry is out of reach.
  pullPolicy: IfNotPresent
# Secrets for a private registry, such as [{name: registry-login}].
imagePullSecrets: []

# A hint at the API server's address. Bootlace finds the server by itself; a wrong hint costs a warning.
k8sServiceHost: ""
# The hint's port. Empty means 6443.
k8sServicePort: ""

# How pod traffic crosses nodes. auto starts each peer on VXLAN and goes native where probes prove that it works.
# Use tunnel to stay on VXLAN, and native if the network routes pod addresses and VXLAN is unwanted.
routingMode: auto
# The tunnel's UDP port. Change it while flannel or Cilium still holds this one.
tunnelPort: 8472
# In native mode, route each node's pod CIDR through that node. The nodes must share a link.
autoDirectNodeRoutes: false
# Pods reach this IPv4 range without masquerade.
ipv4NativeRoutingCIDR: ""
# Pods reach this IPv6 range without masquerade.
ipv6NativeRoutingCIDR: ""
# Give IPv4 traffic that leaves the cluster the node's address.
enableIPv4Masquerade: true
# Give IPv6 traffic that leaves the cluster the node's address.
enableIPv6Masquerade: true
# The MTU of the network between nodes. 0 takes it from the routes to the other nodes.
MTU: 0

# The Service ranges, for clusters without the ServiceCIDR API, such as [10.43.0.0/16].
serviceCIDR: []
externalIPs:
  # Pods and nodes reach a Service's external IP only if it is a node's address, in loadBalancer.pools or in these
  # ranges. Packets from the network are served for any external IP, or, if this is not empty, only in these ranges.
  allowedCIDRs: []
socketLB:
  # Leave pods' sockets alone, so that a mesh sees the Service's address. With false, their TCP is translated in connect().
  hostNamespaceOnly: true

cni:
  # Where the container runtime looks for CNI plugins.
  binPath: /opt/cni/bin
  # Where the container runtime looks for CNI configs.
  confPath: /etc/cni/net.d
  # Set other CNIs' configs aside. Otherwise one that would win is only reported.
  exclusive: false
  # none, or portmap to leave hostPort to the portmap plugin.
  chainingMode: none

ipam:
  # For clusters that give their nodes no podCIDRs: the ranges to cut pod CIDRs from, one for each family.
  # Setting this lets the agents write Nodes' podCIDRs, which cannot be changed afterwards.
  pool: []
  # The prefix length of a node's IPv4 pod CIDR.
  ipv4MaskSize: 24
  # The prefix length of a node's IPv6 pod CIDR.
  ipv6MaskSize: 64

loadBalancer:
  # Free addresses for LoadBalancer Services: CIDRs, single addresses or FIRST-LAST, such as
  # [192.0.2.100-192.0.2.119, "2001:db8::100/120"]. An entry may also be {name, addresses, announce, autoAssign,
  # serviceSelector, namespaceSelector, nodeSelector, interfaces}, where announce is l2, bgp or both.
  pools: []
  # Further values of loadBalancerClass to serve, such as [kube-vip.io/kube-vip-class].
  classes: []
  # How an outside client's backend is picked: random, or maglev for the same pick on every node.
  algorithm: random
  # snat; dsr, with which a backend on another node sees the client's address and replies directly; or hybrid,
  # which is dsr for TCP alone.
  mode: snat

bgp:
  # The nodes' own AS number.
  localASN: 0
  # The routers, such as [{address: 192.0.2.1, asn: 65000}]. An entry may also have nodeSelector, port,
  # passwordSecret, ebgpMultihop, holdTime and bfd.
  peers: []
  # Also announce each node's pod CIDRs.
  advertisePodCIDR: false
  # For all routes, such as ["65000:100", "4200000000:1:2", no-export].
  communities: []

vip:
  # An address for the API server that one healthy control-plane node holds. If a control-plane node's own
  # kubelet dials it, use `bootlace vip manifest` instead: a DaemonSet cannot start before the API.
  address: ""
  # The interface that carries it. Empty means the one on the address's subnet.
  interface: ""
  # The VRRP router id, which must differ between clusters on one link. 0 means the address's last byte.
  routerId: 0
  # The control-plane nodes' own addresses, for networks without multicast.
  peers: []
  # Where each control-plane node's API server listens, for the health check.
  apiServerPort: 6443
  # Spread new connections over the healthy API servers.
  balance: false
  # l2, or bgp for every healthy control-plane node to announce it to bgp.peers.
  announce: l2
  # The nodes that may hold it. Empty means those with the label node-role.kubernetes.io/control-plane.
  nodeSelector: {}
  # A holder that gets no CPU for a third of a second loses the address, so set no CPU limit.
  resources:
    requests:
      cpu: 100m
      memory: 32Mi

# Report what policies would deny, as flows and in a metric, and let it through.
policyAuditMode: false
crds:
  # Install the CRDs of Cilium's policies, in a cluster that lacks them. Those that exist are enforced either way.
  cilium: false
  # Likewise for ClusterNetworkPolicy.
  clusterNetworkPolicy: false

encryption:
  # Encrypt pod traffic between nodes with WireGuard.
  enabled: false
  # WireGuard's UDP port on each node.
  port: 51871
  # The ranges that all nodes' pod CIDRs come from. Nothing leaves for them in the clear. The agent finds them by
  # itself, or else refuses cleartext to a wide range around the known ones; set this if that range holds other hosts.
  podCIDRs: []

hubble:
  # Record flows, for `bootlace observe`, `bootlace ui` and Hubble's own command line.
  enabled: true
  # How many flows each node remembers.
  eventBufferCapacity: 4095
  # The TCP port on each node's loopback to which those commands forward.
  port: 9746
  http:
    # Also record the method, path, status and latency of cleartext HTTP/1.
    enabled: false
  metrics:
    # Hubble's metrics in Hubble's syntax, such as ["dns:query;ignoreAAAA", drop, tcp, flow, icmp, http].
    enabled: []
    # The TCP port on each node that serves them.
    port: 9965
    # For the Prometheus Operator to scrape them. The keys are those of prometheus.serviceMonitor.
    serviceMonitor:
      enabled: false
      labels: {}
      annotations: {}
      interval: 10s
      relabelings: []
      metricRelabelings: []
  export:
    static:
      # Write flows to a file on each node, as lines of JSON.
      enabled: false
      # A path on the host, or stdout.
      filePath: /var/log/bootlace/flows.log
      # The fields to keep, such as [time, source, destination, verdict]. Empty means all.
      fieldMask: []
      # Hubble's filters in JSON, such as ['{"verdict":["DROPPED"]}']. A flow must match one, if there are any.
      allowList: []
      # Likewise. A flow must match none.
      denyList: []
      # The size at which the file is rotated.
      fileMaxSizeMb: 10
      # How many rotated files are kept.
      fileMaxBackups: 5
      # Gzip the rotated files.
      fileCompress: false

# The most entries that each of a node's BPF maps may hold. Memory is taken as they fill.
bpf:
  # Two for each connection. Three quarters are for established ones.
  flows: 524288
  # One for each address and port of a Service.
  frontends: 131072
  # The endpoints behind those frontends.
  backends: 524288
  # Clients of Services with ClientIP affinity.
  affinity: 16384
  # Entries of loadBalancerSourceRanges.
  sourceRanges: 65536
  # Pod CIDRs and addresses of all nodes.
  ranges: 65536
  # Addresses of one node's pods.
  pods: 4096
  # Fragmented datagrams in flight.
  fragments: 4096
  # Rules of policies as compiled for one node's pods, and likewise the addresses that they name.
  policy: 524288

# How much the agents log: error, warn, info or debug.
logLevel: info
# How the agents and the VIP log: text, or json for one object a line.
logFormat: text
# The TCP port on each node for /healthz, /readyz and /metrics.
healthPort: 9745

# Objects for the Prometheus Operator, which must be installed first.
prometheus:
  serviceMonitor:
    # Scrape the agents' own metrics.
    enabled: false
    # Where both monitors and the rules go. Empty means the release's namespace.
    namespace: ""
    # What your Prometheus selects monitors by, such as {release: kube-prometheus-stack}.
    labels: {}
    annotations: {}
    # The time between scrapes.
    interval: 10s
    # These follow the one that sets the label `node`.
    relabelings: []
    metricRelabelings: []
  rules:
    # Alert on the agents' own metrics, as in alerts.yaml.
    enabled: false
    # What your Prometheus selects rules by.
    labels: {}

dashboards:
  # Put dashboard.json in a ConfigMap, for Grafana's sidecar to load.
  enabled: false
  # The label that the sidecar selects ConfigMaps by.
  label: grafana_dashboard
  labelValue: "1"
  # Where the ConfigMap goes. Empty means the release's namespace.
  namespace: ""
  # Such as {grafana_folder: Network}.
  annotations: {}

admissionPolicy:
  # Limit each agent to Bootlace's own fields on its own Node and Pod. Takes effect from Kubernetes 1.30.
  enabled: true

# The agent's resources. A limit that stalls or kills the agent keeps new pods from starting on its node.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
# The nodes that get an agent. A node without one has no pod network.
nodeSelector:
  kubernetes.io/os: linux
# Narrows that choice further.
affinity: {}
# For the agents and the VIP. A node that is not ready yet has taints, which they must tolerate.
tolerations:
  - operator: Exists
# For the agents and the VIP.
priorityClassName: system-node-critical
# More labels for every object of the chart.
commonLabels: {}
# More labels for the pods of the agents and the VIP.
podLabels: {}
# More environment variables for the agents, such as [{name: TZ, value: UTC}].
extraEnv: []
# How long a new agent must be ready before the rollout goes on.
minReadySeconds: 0
# More annotations for the agents' pods.
podAnnotations: {}
# How agents are replaced. Traffic keeps flowing on a node while its agent is away.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 2
