//! Manifests as a chart rendered them, or as a live cluster holds them, read back into the chart's terms.

use super::{Release, flag, of_kind};
use crate::plan::{App, Install};
use crate::setting::{Layers, Lookup, Setting};
use crate::taint::Tolerations;
use crate::value::Value;
use crate::version::Versions;

/// Keys of the `cilium-config` ConfigMap, and the values that they come from.
pub const CILIUM_CONFIG: &[(&str, &str)] = &[
    ("kube-proxy-replacement", "kubeProxyReplacement"),
    ("k8s-api-server-urls", "k8s.apiServerURLs"),
    ("tunnel", "tunnel"),
    ("routing-mode", "routingMode"),
    ("tunnel-protocol", "tunnelProtocol"),
    ("tunnel-port", "tunnelPort"),
    ("ipv4-native-routing-cidr", "ipv4NativeRoutingCIDR"),
    ("auto-direct-node-routes", "autoDirectNodeRoutes"),
    ("enable-ipv4", "ipv4.enabled"),
    ("enable-ipv4-masquerade", "enableIPv4Masquerade"),
    ("enable-ip-masq-agent", "ipMasqAgent.enabled"),
    ("enable-bgp-control-plane", "bgpControlPlane.enabled"),
    ("bpf-lb-sock", "socketLB.enabled"),
    ("bpf-lb-mode", "loadBalancer.mode"),
    ("bpf-lb-dsr-dispatch", "loadBalancer.dsrDispatch"),
    ("ipam", "ipam.mode"),
    ("cluster-pool-ipv4-cidr", "ipam.operator.clusterPoolIPv4PodCIDRList"),
    ("cluster-pool-ipv4-mask-size", "ipam.operator.clusterPoolIPv4MaskSize"),
    ("cni-chaining-mode", "cni.chainingMode"),
    ("cni-exclusive", "cni.exclusive"),
    ("custom-cni-conf", "cni.customConf"),
    ("enable-ipv6", "ipv6.enabled"),
    ("ipv6-native-routing-cidr", "ipv6NativeRoutingCIDR"),
    ("enable-ipv6-masquerade", "enableIPv6Masquerade"),
    ("cluster-pool-ipv6-cidr", "ipam.operator.clusterPoolIPv6PodCIDRList"),
    ("cluster-pool-ipv6-mask-size", "ipam.operator.clusterPoolIPv6MaskSize"),
    ("mtu", "MTU"),
    ("enable-bpf-masquerade", "bpf.masquerade"),
    ("enable-host-legacy-routing", "bpf.hostLegacyRouting"),
    ("enable-node-port", "nodePort.enabled"),
    ("bpf-lb-algorithm", "loadBalancer.algorithm"),
    ("bpf-lb-acceleration", "loadBalancer.acceleration"),
    ("bpf-lb-sock-hostns-only", "socketLB.hostNamespaceOnly"),
    ("bpf-lb-external-clusterip", "bpf.lbExternalClusterIP"),
    ("enable-l2-announcements", "l2announcements.enabled"),
    ("enable-l2-pod-announcements", "l2podAnnouncements.enabled"),
    ("enable-policy", "policyEnforcementMode"),
    ("policy-audit-mode", "policyAuditMode"),
    ("enable-k8s-networkpolicy", "k8sNetworkPolicy.enabled"),
    ("enable-host-firewall", "hostFirewall.enabled"),
    ("enable-gateway-api", "gatewayAPI.enabled"),
    ("enable-ingress-controller", "ingressController.enabled"),
    ("enable-egress-gateway", "egressGateway.enabled"),
    ("enable-ipv4-egress-gateway", "egressGateway.enabled"),
    ("enable-local-redirect-policy", "localRedirectPolicy"),
    ("enable-bandwidth-manager", "bandwidthManager.enabled"),
    ("enable-bbr", "bandwidthManager.bbr"),
    ("encrypt-node", "encryption.nodeEncryption"),
    ("enable-hubble", "hubble.enabled"),
    ("hubble-event-buffer-capacity", "hubble.eventBufferCapacity"),
    ("kube-proxy-replacement-healthz-bind-address", "kubeProxyReplacementHealthzBindAddr"),
    ("install-no-conntrack-iptables-rules", "installNoConntrackIptablesRules"),
    ("devices", "devices"),
];

/// The pod spec of a Pod, DaemonSet or Deployment.
pub fn pod_spec(object: &Value) -> Option<&Value> {
    match object.text_at("kind") {
        "Pod" => object.at("spec"),
        "DaemonSet" | "Deployment" => object.at("spec.template.spec"),
        _ => None,
    }
}

pub fn main_container(object: &Value) -> Option<&Value> {
    pod_spec(object)?.items_at("containers").first()
}

/// What a workload runs, by its name or else its image.
pub fn app(object: &Value) -> Option<App> {
    let image = main_container(object)?.text_at("image");
    let label = object.at("metadata.labels").and_then(|labels| labels.get("app.kubernetes.io/name")?.text());
    // A static pod's name ends in its node's.
    let by_name =
        App::named(label.filter(|name| *name == "bootlace-vip").unwrap_or(object.text_at("metadata.name")));
    // Other workloads borrow a CNI's image; only the agent has its name too.
    let is_helper = ["envoy", "init", "preflight", "pre-flight"]
        .iter()
        .any(|w| object.text_at("metadata.name").contains(w));
    let is_speaker = image.contains("metallb") && image.contains("speaker");
    by_name.or(is_speaker.then_some(App::MetalLb)).or_else(|| App::named(image).filter(|_| !is_helper))
}

/// A variable in a list of `name` and `value`.
pub fn env(list: Option<&Value>, name: &str) -> Setting<Value> {
    let Some(list) = list else { return Setting::unset(name) };
    let setting = match list.items().iter().rfind(|variable| variable.text_at("name") == name) {
        Some(found) => variable(found),
        None if list.why_unknown().is_some() => Setting::known(name, list.clone(), &list.origin),
        None => return Setting::unset(name),
    };
    Setting { name: name.into(), ..setting }
}

/// The value of one entry of such a list.
pub fn variable(entry: &Value) -> Setting<Value> {
    match entry.at("valueFrom") {
        Some(_) => Setting::known(
            "value",
            Value::unknown("it is taken from another object", &entry.origin),
            &entry.origin,
        ),
        None => entry.lookup("value"),
    }
}

/// What the tag of a container's image tells.
pub fn versions(container: &Value) -> Versions {
    let tag = container.text_at("image").split('@').next().and_then(|image| image.rsplit_once(':'));
    Versions::of_tag(tag.map_or("", |(_, tag)| tag))
}

/// Whether a ConfigMap is the one that MetalLB read before 0.13.
pub fn is_metallb_config(object: &Value) -> bool {
    object.text_at("data.config").contains("address-pools:")
}

/// A flag on a container's command line.
pub fn argument(container: &Value, name: &str) -> Setting<Value> {
    let words: Vec<&Value> = ["command", "args"].iter().flat_map(|key| container.items_at(key)).collect();
    let separate =
        words.windows(2).find(|pair| pair[0].text().and_then(|word| word.strip_prefix("--")) == Some(name));
    match separate {
        Some(pair) => Setting::known(name, pair[1].clone(), &pair[1].origin),
        None => flag(&container.lookup("args"), name).or_else(|| flag(&container.lookup("command"), name)),
    }
}

pub fn named<'a>(objects: &'a [Value], kind: &'a str, name: &str) -> Option<&'a Value> {
    of_kind(objects, kind).find(|object| object.text_at("metadata.name") == name)
}

/// The CNIs and cloud controllers among plain manifests.
pub fn releases(objects: &[Value]) -> Vec<Release> {
    let mut releases: Vec<Release> = Vec::new();
    for object in objects {
        let app = match (object.text_at("kind"), app(object)) {
            ("DaemonSet", Some(app)) if !matches!(app, App::KubeVip | App::BootlaceVip) => app,
            ("Deployment", Some(app @ (App::CloudController | App::Calico | App::Istio))) => app,
            ("Installation", _) if object.text_at("apiVersion").contains("tigera") => App::Calico,
            ("ConfigMap", _) if object.text_at("metadata.name") == "cilium-config" => App::Cilium,
            _ => continue,
        };
        let mut release = Release::new(app, &object.origin_at("metadata.name"), Install::ByHand);
        release.rendered = true;
        match app {
            _ if releases.iter().any(|known| known.app == app) => continue,
            App::Cilium => read_cilium(&mut release, objects),
            App::Bootlace => release.values.pass("ipam.pool", bootlace_pool(object, objects)),
            App::MetalLb => {
                let speaker = main_container(object).unwrap_or(object);
                release.versions = versions(speaker);
                release.values.pass("loadBalancerClass", argument(speaker, "lb-class"));
                let ignores = speaker
                    .items_at("args")
                    .iter()
                    .find(|word| word.text().is_some_and(|word| word.contains("ignore-exclude-lb")));
                release.values.push(
                    Value::map(ignores.map(|word| ("ignoreExcludeLB", word.clone())), &object.origin)
                        .nested("speaker"),
                );
            }
            App::Calico => {
                release.values.push(Value::unknown("Calico's manifests are not read", &object.origin))
            }
            _ => release.values.pass("tolerations", pod_spec(object).unwrap_or(object).lookup("tolerations")),
        }
        releases.push(release);
    }
    releases
}

/// `ipam.pool`, from the ConfigMap of live values, or else from the JSON in the agent's environment.
fn bootlace_pool(agent: &Value, objects: &[Value]) -> Setting<Value> {
    let parse = |json: &Value| serde_json::from_str::<serde_json::Value>(json.text()?).ok();
    let variable = env(main_container(agent).and_then(|container| container.at("env")), "BOOTLACE_SETTINGS");
    let find = || {
        let fixed = parse(variable.get()?)?;
        if let Some(name) = fixed["settingsConfigMap"].as_str().filter(|name| !name.is_empty())
            && let Some(ipam) = named(objects, "ConfigMap", name)?.at("data.ipam")
            && let Some(pool) = parse(ipam)?.get("pool")
        {
            return Some((pool.clone(), &ipam.origin));
        }
        Some((fixed["ipam"]["pool"].clone(), &variable.origin))
    };
    let Some((pool, origin)) = find() else { return Setting::unknown("ipam.pool") };
    let ranges = pool.as_array().into_iter().flatten().filter_map(|range| range.as_str());
    Setting::known("ipam.pool", Value::list(ranges.map(|range| Value::string(range, origin)), origin), origin)
}

/// Passes the keys of a `cilium-config` on as values.
pub fn pass_cilium_config(values: &mut Layers, data: &Value) {
    for (key, path) in CILIUM_CONFIG {
        values.pass(path, data.lookup(key));
    }
    for (key, kind) in [("enable-ipsec", "ipsec"), ("enable-wireguard", "wireguard")] {
        let switch = data.lookup(key);
        if switch.get().and_then(Value::flag) == Some(true) {
            values.pass("encryption.type", switch.translate(|_| Some(kind.into())));
            values.pass("encryption.enabled", switch);
        }
    }
    let metrics = data.lookup("hubble-metrics");
    values.pass(
        "hubble.metrics.enabled",
        metrics.derive(|list| {
            Some(Value::list(
                list.text()?.split_whitespace().map(|item| Value::string(item, &list.origin)),
                &list.origin,
            ))
        }),
    );
    for entry in data.entries() {
        values.mention(Setting::known(&entry.key, entry.value.clone(), &entry.value.origin));
    }
}

fn read_cilium(release: &mut Release, objects: &[Value]) {
    let absent =
        |what: &str, origin| Value::unknown(&format!("Cilium's {what} is not among the objects"), origin);
    let config = named(objects, "ConfigMap", "cilium-config").and_then(|config| config.get("data"));
    let data = config.cloned().unwrap_or_else(|| absent("ConfigMap", &release.origin));
    pass_cilium_config(&mut release.values, &data);

    let agent = of_kind(objects, "DaemonSet").find(|object| app(object) == Some(App::Cilium));
    let unseen = absent("DaemonSet", &release.origin);
    let container = agent.and_then(main_container).unwrap_or(&unseen);
    release.values.pass("k8sServiceHost", env(container.get("env"), "KUBERNETES_SERVICE_HOST"));
    release.values.pass("k8sServicePort", env(container.get("env"), "KUBERNETES_SERVICE_PORT"));
    let target =
        argument(container, "write-cni-conf-when-ready").or_else(|| data.lookup("write-cni-conf-when-ready"));
    release.values.pass("write-cni-conf-when-ready", target);
    release.versions = versions(container);
    if let Some(agent) = agent {
        release.origin = agent.origin_at("metadata.name");
    }

    let operator = named(objects, "Deployment", "cilium-operator");
    for (path, workload) in [("tolerations", agent), ("operator.tolerations", operator)] {
        let (tolerations, origin) = match workload.and_then(pod_spec) {
            Some(spec) => (
                spec.at("tolerations").cloned().unwrap_or_else(|| Value::list([], &spec.origin)),
                spec.origin_at("tolerations"),
            ),
            None => (Tolerations::everything(&release.origin), release.origin.clone()),
        };
        release.values.pass(path, Setting::known(path, tolerations, &origin));
    }
    if let Some(spec) = operator.and_then(pod_spec) {
        release.values.pass("operator.nodeSelector", spec.lookup("nodeSelector"));
    }
}
