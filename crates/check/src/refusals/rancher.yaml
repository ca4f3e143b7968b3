component: RKE2 and k3s
repository: github.com/k3s-io/k3s
subject: rancher
refusals:
  - says: the pod range and `node-ip` must have the same address families
    when: [families(node-ip) != dual, families(node-ip) != families($pods), families($pods) = dual or cluster-cidr]
    log: "and node-ip: * must share the same IP version"
    fix: give `node-ip` one address of each family that `cluster-cidr` has, in the same order
    source: pkg/agent/run.go
  - says: the pod range and the Service range must have the same address families
    when: [cluster-cidr or service-cidr, families($pods) != families($services), families($pods) = dual or families($services) = dual]
    log: "and service-cidr: * must share the same IP version"
    fix: give both `cluster-cidr` and `service-cidr` a range of each family
    source: pkg/agent/run.go
  - says: a server without etcd must join one that has it
    when: [disable-etcd, not server]
    log: --server is required with --disable-etcd
    fix: set `server`
    source: pkg/cli/server/server.go
  - says: an external datastore goes with neither `disable-etcd` nor `disable-apiserver`
    when: [datastore-endpoint is set, disable-etcd or disable-apiserver]
    log: invalid flag use; cannot use --disable-* with --datastore-endpoint
    fix: remove one of them
    source: pkg/cli/server/server.go
  - says: a snapshot is restored only during a reset
    when: [cluster-reset-restore-path, not cluster-reset]
    log: --cluster-reset required with --cluster-reset-restore-path
    fix: remove the path, and give both flags on the command line once
    source: pkg/cli/server/server.go
  - says: there is no such mode of the egress selector
    when: [egress-selector-mode != agent|cluster|pod|disabled]
    log: invalid egress-selector-mode
    fix: set `egress-selector-mode` to agent, cluster, pod or disabled
    source: pkg/cli/server/server.go
  - says: "`server` must be a URL that starts with https://"
    when: ["server !~ ^https://"]
    log: [only https:// URLs are supported, first path segment in URL cannot contain colon]
    fix: write it as https://HOST:PORT
    source: pkg/clientaccess/token.go
  - says: the NodePort range is written FIRST-LAST
    when: ['service-node-port-range !~ ^\d+([-+]\d+)?$']
    log: invalid port range
    fix: write it as 30000-32767
    source: pkg/cli/server/server.go
  - says: "`no-deploy` and `no-flannel` were removed in k3s 1.25"
    when: [no-deploy or no-flannel]
    versions: ">=1.25"
    log: ["flag provided but not defined: -no-", no-deploy flag is deprecated, no-flannel is deprecated]
    fix: "write `disable` and `flannel-backend: none`"
    source: pkg/cli/cmds/server.go
  - says: Flannel's IPsec backend was removed in k3s 1.27
    when: [flannel-backend = ipsec]
    versions: ">=1.27"
    fix: use `wireguard-native`
    set: {flannel-backend: wireguard-native}
    source: pkg/agent/flannel/setup.go
  - says: "`disable` takes packaged manifests, and Flannel is none, so it stays on"
    when: [disable has flannel, not flannel-backend, $platform = k3s]
    kind: ignored-setting
    severity: warning
    fix: "write `flannel-backend: none`"
    set: {flannel-backend: none}
    source: pkg/cli/cmds/server.go
  - says: "`disable` takes packaged manifests, and kube-proxy is none, so it stays on"
    when: [disable has kube-proxy|rke2-kube-proxy, not disable-kube-proxy]
    kind: ignored-setting
    severity: warning
    fix: "write `disable-kube-proxy: true`"
    set: {disable-kube-proxy: true}
    source: pkg/cli/cmds/server.go
  - says: k3s's own policy controller runs beside the CNI's, and may deny what that allows
    when: [flannel-backend = none, not disable-network-policy, $cilium or $calico]
    kind: cni-conflict
    severity: note
    fix: set `disable-network-policy` to true on every server
    set: {disable-network-policy: true}
    source: https://docs.k3s.io/networking/basic-network-options
  - says: RKE2 takes a node's external address from the cloud provider, if there is one
    when: [node-external-ip, cloud-provider-name, $platform = RKE2]
    log: can't set node-external-ip while using cloud provider
    fix: remove `node-external-ip`
    source: https://github.com/rancher/rke2/blob/master/pkg/rke2/rke2.go
  - says: the command does not know a flag or a key of its config; an agent takes none that is for servers
    log: "Incorrect Usage*flag provided but not defined"
    fix: see `--help` of `server` or `agent` for the version in use, and drop or rename it
    source: https://docs.k3s.io/cli/agent
  - says: a config file is not YAML
    log: 'level=fatal msg="yaml: '
    fix: run `bootlace check` on `/etc/rancher`, which names the file and the line
    source: pkg/configfilearg/parser.go
  - says: the servers disagree on a setting that all must share
    log: [critical configuration value mismatch, critical configuration mismatched]
    fix: give every server the same ranges, `flannel-backend`, `cluster-domain` and `disable-*` settings; the line before names the one that differs
    source: pkg/cluster/bootstrap.go
  - says: the node joins at the Kubernetes API, not at the supervisor
    kind: api-unreachable
    log: "failed to get CA certs*401 Unauthorized"
    fix: on RKE2, give `server` the port 9345
    source: https://github.com/rancher/rke2/issues/165
  - says: the node reaches no server to join
    kind: api-unreachable
    log: failed to get CA certs
    fix: see that `server` is right and its port open, 9345 on RKE2 and 6443 on k3s, and that no proxy variable diverts it
    source: pkg/clientaccess/token.go
  - says: the node's token is not the cluster's
    log: [token CA hash does not match, bootstrap data already found and encrypted with different token, "failed to normalize *token"]
    fix: copy it from `server/token` in the first server's data folder
    source: pkg/clientaccess/token.go
  - says: another node has, or had, this name
    log: Node password rejected, duplicate hostname
    fix: give it a `node-name` of its own, or delete the old Node and its `node-password` Secret
    source: pkg/agent/config/config.go
  - says: the node has no default route to take its address from
    kind: host-problem
    log: [no default routes found in, unable to select an IP from default routes]
    fix: add a default route, even through a dummy device, or set `node-ip` and `flannel-iface`
    source: https://docs.k3s.io/installation/airgap
  - says: no device has the node's address, so the policy controller exits
    kind: host-problem
    log: unable to initialize network policy controller
    fix: correct `node-ip`; if the address changed, delete the Node and restart
    source: pkg/agent/netpol/netpol.go
  - says: the device in `flannel-iface` is missing or has no address
    kind: host-problem
    log: [unable to find interface, "does not have a correct global unicast ip", "can't find ip for interface"]
    fix: name a device that this node has, and start after it is up
    source: pkg/util/net.go
  - says: the server's address is not the one that etcd knows it by
    kind: host-problem
    log: this server is * not a member of the etcd cluster
    fix: give it its old address back, or reset the cluster with `--cluster-reset`
    source: pkg/etcd/etcd.go
  - says: the kernel runs without the memory cgroup
    kind: host-problem
    log: failed to find memory cgroup
    fix: add `cgroup_memory=1 cgroup_enable=memory` to the kernel's command line
    source: pkg/cgroups/cgroups_linux.go
  - says: RKE2 refuses this `cni`
    log: [multus must be used alongside another primary cni selection, may only provide multiple values if multus is the first value]
    fix: name one CNI, after an optional `multus`
    source: https://github.com/rancher/rke2/blob/master/pkg/cli/cmds/server.go
