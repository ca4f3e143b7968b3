component: CoreDNS
repository: github.com/coredns/coredns
refusals:
  - says: CoreDNS forwards queries to itself, since the node's resolv.conf names a loopback address
    kind: dns-failure
    log: Loop (*) detected for zone
    fix: set the kubelet's `resolvConf` to /run/systemd/resolve/resolv.conf, or give `forward` real servers in the Corefile
    source: plugin/loop/loop.go
  - says: CoreDNS has no server to forward to
    kind: dns-failure
    log: [no nameservers found, "plugin/forward: not an IP address or file"]
    fix: put a name server in the node's resolv.conf, or addresses after `forward` in the Corefile
    source: plugin/pkg/parse/host.go
  - says: CoreDNS cannot read its Corefile
    kind: dns-failure
    log: ["Corefile:* - Error during parsing", "Error during parsing: Unknown directive"]
    fix: mend the line that it names in the ConfigMap `coredns`; `proxy` is now `forward`, and `upstream` is gone
    source: coremain/run.go
  - says: CoreDNS may not bind port 53
    kind: dns-failure
    log: "listen tcp :53: bind: permission denied"
    fix: give its container NET_BIND_SERVICE, or set the pod's sysctl `net.ipv4.ip_unprivileged_port_start` to 53
    source: Dockerfile
  - says: CoreDNS cannot reach its upstream servers
    kind: dns-failure
    log: ["plugin/errors*:53: i/o timeout", "plugin/errors*:53: read: no route to host", "plugin/errors*:53: read: connection refused"]
    fix: see that pods' traffic is masqueraded and forwarded, and that those servers answer the nodes
    source: plugin/errors/errors.go
  - says: CoreDNS cannot reach the API, so it never becomes Ready
    kind: api-unreachable
    effect: true
    log: [waiting for Kubernetes API before starting server, starting server with unsynced Kubernetes API, "Still waiting on: *kubernetes"]
    fix: see that kube-proxy or its replacement runs on that node, and that no firewall stops pods from reaching the API's port
    source: plugin/kubernetes/kubernetes.go
  - says: cluster DNS does not answer pods
    kind: dns-failure
    effect: true
    log: ["lookup * on *.10:53: *i/o timeout", "lookup * on *.10:53: *connection refused", connection timed out; no servers could be reached]
    fix: see that CoreDNS is Ready; if only pods on its own node get answers, the tunnel between the nodes is blocked
    source: plugin/kubernetes/README.md
---
component: containerd
repository: github.com/containerd/containerd
refusals:
  - says: the runtime cannot find a plugin that the CNI config names
    kind: cni-config-missing
    log: failed to find plugin * in path
    fix: put the plugin in the folder that the line names, or point the CNI's `binPath` or containerd's `bin_dir` at the same folder
    source: https://github.com/containernetworking/cni/blob/main/pkg/invoke/find.go
  - says: the CNI config is of a newer version than a plugin or the runtime knows
    log: [incompatible CNI versions, unsupported CNI result version]
    fix: upgrade the plugins in /opt/cni/bin and containerd, or lower `cniVersion`
    source: https://github.com/containernetworking/cni/blob/main/pkg/skel/skel.go
  - says: the runtime cannot parse a file in the CNI's config folder
    kind: cni-config-missing
    log: ["cni config load failed: failed to load CNI config", invalid cni config]
    fix: mend or remove the file that the line names
    source: internal/cri/server/service_linux.go
  - says: containerd's CRI plugin is off, so the kubelet cannot use it
    kind: host-problem
    log: unknown service runtime.v1*RuntimeService
    fix: remove `cri` from `disabled_plugins` in /etc/containerd/config.toml, and restart containerd
    source: https://kubernetes.io/docs/setup/production-environment/container-runtimes/
  - says: pods are stopped and started over and over, as when containerd's cgroup driver is not the kubelet's
    kind: host-problem
    severity: warning
    effect: true
    log: Pod sandbox changed, it will be killed and re-created
    fix: set `SystemdCgroup = true` in containerd's config
    source: https://kubernetes.io/docs/setup/production-environment/container-runtimes/
  - says: a network component needs a mount that the host does not share
    kind: host-problem
    log: but it is not a shared*mount
    fix: run `mount --make-rshared /` on the node at each boot
    source: internal/cri/opts/spec_linux_opts.go
  - says: a CNI plugin crashes or is killed before it answers
    kind: host-problem
    log: [netplugin failed with no error message, "netplugin failed: *panic"]
    fix: run the plugin in `/opt/cni/bin` by hand on that node; see that it is built for the node's processor, and has memory
    source: https://github.com/containernetworking/cni/blob/main/pkg/invoke/raw_exec.go
  - says: the runtime cannot give a pod its network
    kind: cni-config-missing
    effect: true
    log: failed to setup network for sandbox
    fix: the rest of the line is the plugin's own error; read the log of the CNI's pod on that node
    source: internal/cri/server/sandbox_run.go
---
component: the CNI plugins
repository: github.com/containernetworking/plugins
refusals:
  - says: the node's bridge keeps an address from an earlier pod CIDR
    kind: cni-conflict
    log: already has an IP address different from
    fix: run `ip link delete cni0` on that node, and remove any other CNI's file from /etc/cni/net.d
    source: plugins/main/bridge/bridge.go
  - says: the node's pod CIDR has no free address, or its records have leaked
    kind: cidr-too-small
    log: no IP addresses available in range set
    fix: remove the files of pods that are gone from /var/lib/cni/networks, or lower the kubelet's `maxPods`
    source: plugins/ipam/host-local/backend/allocator/allocator.go
---
component: Multus
repository: github.com/k8snetworkplumbingwg/multus-cni
refusals:
  - says: Multus finds no config of the main CNI
    kind: cni-config-missing
    log: [failed to find the primary CNI plugin, cannot find valid master CNI config]
    fix: mount the folder that the runtime reads; k3s keeps it under /var/lib/rancher/k3s/agent/etc/cni/net.d
    source: pkg/server/config/manager.go
