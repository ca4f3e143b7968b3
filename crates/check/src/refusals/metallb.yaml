component: MetalLB
repository: github.com/metallb/metallb
subject: metallb
refusals:
  - says: an advertisement aggregates to a range that is larger than its pool
    log: invalid aggregation length
    fix: make `aggregationLength` at least the pool's prefix length
    source: internal/config/config.go
  - says: MetalLB and k3s's ServiceLB overwrite each other's addresses on every Service
    when: [not loadBalancerClass, $servicelb]
    kind: cni-conflict
    severity: warning
    fix: add `servicelb` to `disable` on every server
    source: website/content/configuration/k3s.md
  - says: MetalLB's chart refuses `configInline` from 0.13
    when: [configInline]
    versions: ">=0.13"
    log: configInline is no longer supported
    fix: write an IPAddressPool, and an L2Advertisement or a BGPPeer with a BGPAdvertisement
    source: charts/metallb/templates/deprecated_configInline.yaml
  - says: MetalLB runs either FRR or FRR-K8s
    when: [frrk8s.enabled = true or frrk8s.external = true, speaker.frr.enabled = true]
    log: speaker.frr.enabled and frrk8s.enabled
    fix: set `speaker.frr.enabled` to false
    set: {speaker.frr.enabled: false}
    source: charts/metallb/templates/speaker.yaml
  - says: MetalLB's speakers need memberlist if they run on some nodes only
    when: [speaker.memberlist.enabled = false, speaker.nodeSelector]
    versions: ">=0.15"
    log: nodeSelector must be empty when memberlist is disabled
    fix: remove one of them
    source: charts/metallb/templates/speaker.yaml
  - says: MetalLB's chart takes a ServiceMonitor or a PodMonitor, not both
    when: [prometheus.serviceMonitor.enabled, prometheus.podMonitor.enabled]
    versions: ">=0.14"
    log: prometheus.podMonitor.enabled cannot both be set
    fix: keep one
    source: charts/metallb/templates/servicemonitor.yaml
  - says: MetalLB has no free address for a Service
    kind: load-balancer
    log: no available IPs
    fix: add an IPAddressPool of the Service's family in MetalLB's own namespace, or widen one; see also `autoAssign`
    source: internal/allocator/allocator.go
  - says: a Service asks for an address or a pool that MetalLB does not have
    kind: load-balancer
    log: [is not allowed in config, "Failed to allocate IP*unknown pool", not compatible for ip assignment]
    fix: ask for an address within a pool that may serve this Service
    source: internal/allocator/allocator.go
  - says: two Services ask for one address, and may not share it
    kind: load-balancer
    log: [can't change sharing key for, does not match existing sharing key, existing service does not allow sharing]
    fix: give both the same `metallb.io/allow-shared-ip` and different ports, or give one another address
    source: internal/allocator/allocator.go
  - says: two of MetalLB's pools overlap
    kind: cidr-overlap
    log: overlaps with already defined CIDR
    fix: give each address to one pool
    source: internal/config/config.go
  - says: MetalLB cannot read a pool's addresses
    log: [invalid CIDR * in pool, pool has no prefixes defined]
    fix: write CIDRs or FIRST-LAST; a single address is a /32
    source: internal/config/validation.go
  - says: the API server cannot reach MetalLB's webhook
    kind: load-balancer
    log: failed calling webhook *metallb.io
    fix: wait until the controller is Ready; if it is, the control plane cannot reach pods on its node, so look at the tunnel's port, firewalls and proxy variables
    source: website/content/troubleshooting/_index.md
  - says: MetalLB's speakers cannot reach each other, so several may answer for one address
    kind: load-balancer
    log: [partial join, "memberlist: Failed fallback TCP ping", "memberlist: Suspect * has failed"]
    fix: open 7946 for TCP and UDP between the nodes
    source: internal/speakerlist/speakerlist.go
  - says: another process holds the port of MetalLB's memberlist, such as Docker Swarm
    kind: host-problem
    log: ":7946: bind: address already in use"
    fix: stop it, or set `speaker.memberlist.mlBindPort`
    source: internal/speakerlist/speakerlist.go
  - says: MetalLB's speakers lack the Secret `memberlist`, which the controller creates
    kind: load-balancer
    log: secret *memberlist* not found
    fix: see why the controller does not run; before 0.10, create it yourself
    source: internal/k8s/k8s.go
  - says: MetalLB cannot reach its BGP peer, or the peer refuses it
    kind: load-balancer
    log: [failed to connect to peer, unexpected peer ASN]
    fix: compare both sides' addresses, ASNs and password; a router takes one session from a node, so no CNI may peer with it too
    source: internal/bgp/native/native.go
  - says: MetalLB's native BGP lacks a feature that is asked for
    log: [set on native bgp mode, native bgp mode does not support ipv6, bfd profiles section set]
    fix: install MetalLB with FRR
    source: internal/config/validation.go
---
component: MetalLB
repository: github.com/metallb/metallb
subject: metallb-peer
refusals:
  - says: a BGPPeer needs both ASNs
    when: [not spec.myASN or not spec.peerASN, not spec.myASN or not spec.dynamicASN]
    log: [missing local ASN, missing peer ASN]
    fix: set `myASN` and `peerASN`
    source: internal/config/config.go
  - says: a BGPPeer of the same ASN cannot be `ebgpMultiHop`
    when: [spec.ebgpMultiHop, spec.myASN = value(spec.peerASN)]
    log: invalid ebgp-multihop parameter set for an ibgp peer
    fix: remove `ebgpMultiHop`
    source: internal/config/config.go
  - says: a BGPPeer takes a password or a Secret, not both
    when: [spec.passwordSecret.name, spec.password is set]
    log: can not have both password and secret ref set
    fix: remove `password`
    source: internal/config/config.go
  - says: a BGPPeer's address is one IP address
    when: ["spec.peerAddress !~ ^[0-9a-fA-F.:]+$"]
    log: invalid BGPPeer address
    fix: write it without a name or a prefix length
    source: internal/config/config.go
  - says: a hold time is at least three seconds
    when: ["spec.holdTime ~ ^[12]s$"]
    log: invalid hold time
    fix: raise `holdTime`
    source: internal/config/config.go
---
component: MetalLB
repository: github.com/metallb/metallb
subject: metallb-config-map
refusals:
  - says: MetalLB no longer reads its ConfigMap, so Services get no address
    when: [data.config is set]
    versions: ">=0.13"
    kind: ignored-setting
    severity: warning
    fix: write an IPAddressPool, and an L2Advertisement or a BGPPeer with a BGPAdvertisement
    source: website/content/configuration/migration_to_crds.md
