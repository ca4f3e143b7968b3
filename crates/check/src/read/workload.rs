//! Manifests as a chart rendered them, or as a live cluster holds them, read back into the chart's terms.

use super::{Release, flag, of_kind};
use crate::plan::{App, Install};
use crate::setting::{Layers, Lookup, Setting};
use crate::taint::Tolerations;
use crate::value::Value;
use crate::version::Versions;

/// Keys of the `cilium-config` ConfigMap, and the values that they come from.
pub const CILIUM_CONFIG: [(&str, &str); 21] = [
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
    by_name.or_else(|| App::named(image).filter(|_| !is_helper))
}

/// A variable in a list of `name` and `value`.
pub fn env(list: Option<&Value>, name: &str) -> Setting<Value> {
    let Some(list) = list else { return Setting::unset(name) };
    let setting = match list.items().iter().rfind(|variable| variable.text_at("name") == name) {
        Some(variable) if variable.at("valueFrom").is_some() => {
            let unknown = Value::unknown("it is taken from another object", &variable.origin);
            Setting::known(name, unknown, &variable.origin)
        }
        Some(variable) => variable.lookup("value"),
        None if list.why_unknown().is_some() => Setting::known(name, list.clone(), &list.origin),
        None => return Setting::unset(name),
    };
    Setting { name: name.into(), ..setting }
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
            ("DaemonSet", Some(app)) if app.is_cni() || app == App::CloudController => app,
            ("Deployment", Some(app @ (App::CloudController | App::Calico))) => app,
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
    let tag = container.text_at("image").split('@').next().and_then(|image| image.rsplit_once(':'));
    release.versions = Versions::of_tag(tag.map_or("", |(_, tag)| tag));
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
