//! What becomes of each of Cilium's settings.

use ipnet::IpNet;
use serde_json::Value as Json;

use super::sheet::Fate::{self, Becomes, Blocks, Loses, LosesIfOff, Needless, Same};
use super::sheet::{flag, number, text};
use crate::net::{self, Endpoint};
use crate::setting::Parse;
use crate::value::Value;

const CLOUD: &str = "Bootlace takes no addresses from a cloud's network";
const EXPORT: &str = "Flows are not written to files";
const MESH: &str = "Bootlace has no cluster mesh";
const REDIRECT: &str = "Bootlace has no local redirect policies";

/// By the path of a value. The first that covers it counts.
pub const CILIUM: &[(&str, Fate)] = &[
    ("k8sServiceHost", Same(|host| Some(Endpoint::parse(host.text()?)?.host.into()))),
    ("k8sServicePort", Same(number)),
    ("routingMode", Same(text)),
    (
        "tunnel",
        Becomes("routingMode", |tunnel| {
            Some(if tunnel.text()? == "disabled" { "native" } else { "tunnel" }.into())
        }),
    ),
    ("tunnelPort", Same(number)),
    ("autoDirectNodeRoutes", Same(flag)),
    ("nativeRoutingCIDR", Becomes("ipv4NativeRoutingCIDR", |value| range(value, true))),
    ("ipv4NativeRoutingCIDR", Same(|value| range(value, true))),
    ("ipv6NativeRoutingCIDR", Same(|value| range(value, false))),
    ("enableIPv4Masquerade", Same(flag)),
    ("enableIPv6Masquerade", Same(flag)),
    ("MTU", Same(number)),
    ("socketLB.hostNamespaceOnly", Same(flag)),
    ("cni.binPath", Same(path)),
    ("cni.confPath", Same(path)),
    ("cni.exclusive", Same(flag)),
    ("cni.chainingMode", Same(text)),
    ("ipam.operator.clusterPoolIPv4PodCIDR", Becomes("ipam.pool", ranges)),
    ("ipam.operator.clusterPoolIPv4PodCIDRList", Becomes("ipam.pool", ranges)),
    ("ipam.operator.clusterPoolIPv6PodCIDRList", Becomes("ipam.pool", ranges)),
    ("ipam.operator.clusterPoolIPv4MaskSize", Becomes("ipam.ipv4MaskSize", number)),
    ("ipam.operator.clusterPoolIPv6MaskSize", Becomes("ipam.ipv6MaskSize", number)),
    ("policyAuditMode", Same(flag)),
    ("encryption.enabled", Same(flag)),
    ("hubble.enabled", Same(flag)),
    ("hubble.eventBufferCapacity", Same(number)),
    ("hubble.metrics.enabled", Same(Value::to_json)),
    ("hubble.metrics.port", Same(number)),
    ("hubble.metrics.serviceMonitor.enabled", Same(flag)),
    ("hubble.metrics.serviceMonitor.interval", Same(text)),
    ("hubble.metrics.serviceMonitor.labels", Same(Value::to_json)),
    ("hubble.metrics.serviceMonitor.annotations", Same(Value::to_json)),
    ("hubble.metrics.serviceMonitor.relabelings", Same(Value::to_json)),
    ("hubble.metrics.serviceMonitor.metricRelabelings", Same(Value::to_json)),
    ("prometheus.serviceMonitor.enabled", Same(flag)),
    ("prometheus.serviceMonitor.interval", Same(text)),
    ("prometheus.serviceMonitor.labels", Same(Value::to_json)),
    ("prometheus.serviceMonitor.annotations", Same(Value::to_json)),
    ("prometheus.serviceMonitor.relabelings", Same(Value::to_json)),
    ("prometheus.serviceMonitor.metricRelabelings", Same(Value::to_json)),
    ("prometheus.serviceMonitor.namespace", Same(text)),
    ("imagePullSecrets", Same(Value::to_json)),
    ("nodeSelector", Same(Value::to_json)),
    ("podAnnotations", Same(Value::to_json)),
    ("resources", Same(Value::to_json)),
    ("loadBalancer.mode", Same(text)),
    ("loadBalancer.algorithm", Same(text)),
    ("eni.enabled", Blocks(CLOUD)),
    ("azure.enabled", Blocks(CLOUD)),
    ("alibabacloud.enabled", Blocks(CLOUD)),
    ("gke.enabled", Blocks(CLOUD)),
    ("clustermesh.useAPIServer", Blocks(MESH)),
    ("clustermesh.config.enabled", Blocks(MESH)),
    (
        "gatewayAPI.enabled",
        Loses("Bootlace serves no Gateway, so those of the class `cilium` need another controller"),
    ),
    (
        "ingressController.enabled",
        Loses("Bootlace serves no Ingress, so those of the class `cilium` need another controller"),
    ),
    ("loadBalancer.l7.backend", Loses("Services are balanced by connection, not by request")),
    ("loadBalancer.acceleration", Loses("Services are not served by XDP")),
    ("egressGateway.enabled", Loses("Bootlace has no egress gateway")),
    ("localRedirectPolicy", Loses(REDIRECT)),
    ("localRedirectPolicies.enabled", Loses(REDIRECT)),
    ("ipMasqAgent.enabled", Loses("Only the native routing CIDRs are spared masquerade")),
    ("bandwidthManager.bbr", Loses("Pods' TCP is not switched to BBR; limits by annotation still hold")),
    ("bpf.lbExternalClusterIP", Loses("ClusterIPs are not served to clients outside the cluster")),
    ("l2podAnnouncements.enabled", Loses("Pods' own addresses are not announced by ARP")),
    ("nodeIPAM.enabled", Loses("Services do not get the nodes' own addresses")),
    ("authentication.mutual.spire.enabled", Loses("Bootlace has no mutual authentication")),
    (
        "encryption.nodeEncryption",
        Loses("Only pod traffic is encrypted, so the nodes' own will travel in the clear"),
    ),
    (
        "kubeProxyReplacementHealthzBindAddr",
        Loses("Nothing answers kube-proxy's health check; agents have their own on `healthPort`"),
    ),
    (
        "bgp.enabled",
        Loses("The peers of Cilium's old BGP, in the ConfigMap `bgp-config`, are not carried over"),
    ),
    ("k8sNetworkPolicy.enabled", LosesIfOff("NetworkPolicies will be enforced, which they are not today")),
    ("enableNonDefaultDenyPolicies", LosesIfOff("`enableDefaultDeny: false` in a policy will be honoured")),
    (
        "daemon.enableSourceIPVerification",
        LosesIfOff("Pods will not be able to send from other addresses than their own"),
    ),
    ("hubble.export.static.enabled", Loses(EXPORT)),
    ("hubble.export.dynamic.enabled", Loses(EXPORT)),
    ("hubble.dropEventEmitter.enabled", Loses("Drops are not reported as Events")),
    ("operator", Needless),
];

/// Values that only say how Cilium itself is deployed or tuned, or that ask for what Bootlace does anyway.
const INERT_VALUES: &str = "affinity agent agentNotReadyTaintKey aksbyocni alibabacloud annotateK8sNode annotations apiRateLimit \
    authentication azure bandwidthManager bgp bgpControlPlane bpf.authMapMax bpf.autoMount bpf.ctAccounting bpf.ctAnyMax bpf.ctTcpMax \
    bpf.datapathMode bpf.distributedLRU bpf.enableTCX bpf.events bpf.hostLegacyRouting bpf.lbMapMax bpf.mapDynamicSizeRatio \
    bpf.masquerade bpf.monitorAggregation bpf.monitorFlags bpf.monitorInterval bpf.natMax bpf.neighMax bpf.policyMapMax \
    bpf.policyStatsMapMax bpf.preallocateMaps bpf.root bpf.tproxy bpf.vlanBypass bpfClockProbe certgen cgroup ciliumEndpointSlice \
    cluster clustermesh cni.confFileMountPath cni.configMapKey cni.hostConfDirMountPath cni.install cni.iptablesRemoveAWSRules \
    cni.logFile cni.resources cni.uninstall commonLabels configDriftDetection containerRuntime daemon.runPath dashboards \
    datapathPlugins.stateDir debug defaultLBServiceIPAM devices directRoutingSkipUnreachable disableEndpointCRD dnsPolicy dnsProxy \
    egressGateway enableCriticalPriorityClass enableIPv4BIGTCP enableIPv6BIGTCP enableInternalTrafficPolicy enableLBIPAM \
    enableNoServiceEndpointsRoutable enableRuntimeDeviceDetection enableXTSocketFallback encryption.ipsec encryption.wireguard \
    endpointHealthChecking endpointRoutes eni envoy envoyConfig etcd externalIPs forceDeviceDetection gatewayAPI global \
    healthCheckICMPFailureThreshold healthChecking healthPort hostFirewall hostPort hostServices hubble.listenAddress hubble.metrics \
    hubble.peerService hubble.redact hubble.relay hubble.socketPath hubble.tls hubble.ui hubble.networkPolicyCorrelation \
    hubble.export.static.filePath hubble.export.dynamic.config identityAllocationMode identityManagementMode image \
    ingressController initResources installIptablesRules installNoConntrackIptablesRules ipMasqAgent ipam.ciliumNodeUpdateRate ipv4 ipv6 \
    k8s k8sClientExponentialBackoff k8sClientRateLimit k8sClusterNetworkPolicy k8sServiceHostRef k8sServiceLookupConfigMapName \
    k8sServiceLookupNamespace kubeProxyReplacement l2NeighDiscovery l2announcements l2podAnnouncements l7Proxy livenessProbe \
    loadBalancer.dsrDispatch loadBalancer.l7 loadBalancer.serviceTopology logOptions maglev minReadySeconds name namespaceOverride nat \
    nodePort nodeSelectorLabels nodeinit pmtuDiscovery podLabels podSecurityContext policyCIDRMatchMode pprof preflight priorityClassName \
    prometheus rbac readinessProbe resourceQuotas rollOutCiliumPods scheduling sctp securityContext serviceAccounts \
    sessionAffinity socketLB standaloneDnsProxy startupProbe synchronizeK8sNodes sysctlfix terminationGracePeriodSeconds tls \
    tolerations tunnelSourcePortRange underlayProtocol updateStrategy upgradeCompatibility waitForKubeProxy wellKnownIdentities \
    write-cni-conf-when-ready enableK8sTerminatingEndpoint svcSourceRangeCheck encryption.ztunnel hubble.export hubble.dropEventEmitter";

/// The same for the keys of `cilium-config` and for installers' variables, by a word in their names.
const INERT_WORDS: &str = "bpf-map bpf-policy bpf-root bpf-ct bpf-nat bpf-neigh bpf-events bpf-lb-map bpf-lb-maglev bpf-lb-dsr bpf-lb-sock \
    bpf-clock hubble- operator- proxy- envoy tofqdns dnsproxy mesh-auth monitor- k8s-client k8s-require clustermesh max-connected cluster-name \
    cluster-id identity- cgroup- -interval -timeout -rate -qps -burst prometheus metrics health agent-not-ready cni-log cni-uninstall \
    node-taints is-up-condition synchronize-k8s procfs tcx datapath-mode nat-map node-port endpoint-routes xt-socket l7-proxy l2-neigh \
    l2-announcements lb-ipam service-ipam policy-secrets -secrets-sync -secrets-namespace gateway-api- ingress- bgp- internal-traffic svc-source-range \
    terminating-endpoint runtime-device no-service-endpoints drift-checker dynamic-config dynamic-lifecycle source-ip-verification non-default-deny \
    unmanaged-pod http-retry http-stream packetization pmtu big-tcp preallocate tproxy session-affinity service-topology sctp debug \
    skip-unreachable well-known-identities host-port external-ips version image memory cpu deploy -max source-port-range \
    enable-wireguard wireguard- ipsec datapath-plugins write-cni-conf default-deny log- policy-default-local-cluster arping-";

/// Defaults that are neither off nor empty.
const DEFAULTS: [(&str, &str); 2] =
    [("service-no-backend-response", "reject"), ("serviceNoBackendResponse", "reject")];

pub fn is_inert(name: &str, value: &Value) -> bool {
    let is_below =
        |prefix: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let flat = name.replace('_', "-");
    INERT_VALUES.split_whitespace().any(is_below)
        || (!name.contains('.') && INERT_WORDS.split_whitespace().any(|word| flat.contains(word)))
        || DEFAULTS.contains(&(name, value.text().unwrap_or("")))
}

fn path(value: &Value) -> Option<Json> {
    value.text().filter(|path| path.starts_with('/')).map(Json::from)
}

fn range(value: &Value, is_v4: bool) -> Option<Json> {
    Some(IpNet::parse(value).filter(|&range| net::is_v4(range) == is_v4)?.to_string().into())
}

fn ranges(value: &Value) -> Option<Json> {
    Some(Vec::<IpNet>::parse(value)?.iter().map(IpNet::to_string).collect())
}
