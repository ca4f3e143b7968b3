//! Bootlace's values for a cluster's Cilium and kube-vip settings.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value as Json, json};

use crate::assume::Assumption;
use crate::finding::some_of;
use crate::net::{self, Endpoint};
use crate::plan::{App, Cni, Plan, Runs, Vip};
use crate::platform::Platform;
use crate::read::{Cluster, of_kind, workload};
use crate::redact::clean;
use crate::schema;
use crate::setting::{Layers, Lookup, Parse, Setting, why_unknown};
use crate::syntax::emit;
use crate::value::{Origin, Value};
use crate::world::World;
use Fate::{Becomes, Needless, Same};

type Convert = fn(&Value) -> Option<Json>;

enum Fate {
    /// Keeps its name.
    Same(Convert),
    Becomes(&'static str, Convert),
    /// Bootlace does without it, for this reason. Covers everything below the path.
    Needless(&'static str),
}

/// What becomes of each of Cilium's values.
const CILIUM: &[(&str, Fate)] = &[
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
    ("kubeProxyReplacement", Needless("Bootlace always implements Services, with or without kube-proxy")),
    ("k8s.apiServerURLs", Needless("Bootlace finds the API servers by itself")),
    ("k8sServiceHostRef", Needless("Bootlace finds the API servers by itself")),
    ("operator", Needless("Bootlace has no operator")),
    ("prometheus.enabled", Needless("agents always serve their metrics, on `healthPort`")),
    ("hubble.relay", Needless(NO_RELAY)),
    ("hubble.peerService", Needless(NO_RELAY)),
    ("hubble.listenAddress", Needless(NO_RELAY)),
    ("hubble.tls", Needless(NO_RELAY)),
    ("hubble.ui", Needless("`bootlace ui` serves the page from your own machine")),
    ("tolerations", Needless("Bootlace tolerates every taint")),
    ("ipv4.enabled", Needless("the address families follow each node's pod ranges")),
    ("ipv6.enabled", Needless("the address families follow each node's pod ranges")),
];

const KUBE_VIP: &[(&str, Fate)] = &[
    ("address", Becomes("vip.address", address)),
    ("vip_address", Becomes("vip.address", address)),
    ("vip_interface", Becomes("vip.interface", text)),
    ("range-global", Becomes("loadBalancer.pools", pools)),
    ("cidr-global", Becomes("loadBalancer.pools", pools)),
    ("cp_enable", Needless("the VIP is on whenever it has an address")),
    ("cp_namespace", Needless(NO_LEASE)),
    ("port", Becomes("vip.apiServerPort", number)),
    ("vip_arp", Needless("the VIP is announced by ARP or NDP unless `vip.announce` is bgp")),
    ("vip_leaderelection", Needless(NO_LEASE)),
    ("vip_leasename", Needless(NO_LEASE)),
    ("vip_leaseduration", Needless(NO_LEASE)),
    ("vip_renewdeadline", Needless(NO_LEASE)),
    ("vip_retryperiod", Needless(NO_LEASE)),
];

/// Starts each line of the output that must not be overlooked.
pub const WARNING: &str = "# WARNING: ";

const NO_LEASE: &str = "the VIP's holder is elected by VRRP, without the API";
const NO_RELAY: &str = "`bootlace observe` reaches every agent through the API server";

fn text(value: &Value) -> Option<Json> {
    value.text().map(Json::from)
}

fn flag(value: &Value) -> Option<Json> {
    value.flag().map(Json::from)
}

fn number(value: &Value) -> Option<Json> {
    usize::parse(value).map(Json::from)
}

fn path(value: &Value) -> Option<Json> {
    value.text().filter(|path| path.starts_with('/')).map(Json::from)
}

fn address(value: &Value) -> Option<Json> {
    Some(IpAddr::parse(value)?.to_string().into())
}

fn range(value: &Value, is_v4: bool) -> Option<Json> {
    Some(IpNet::parse(value).filter(|&range| net::is_v4(range) == is_v4)?.to_string().into())
}

fn ranges(value: &Value) -> Option<Json> {
    Some(Vec::<IpNet>::parse(value)?.iter().map(IpNet::to_string).collect())
}

/// Each item is a range, an address or `first-last`.
fn pools(value: &Value) -> Option<Json> {
    let pool = |item: &String| {
        let is_span = item.splitn(2, '-').all(|address| address.parse::<IpAddr>().is_ok());
        if is_span { Some(item.clone()) } else { net::parse_range(item).map(|range| range.to_string()) }
    };
    Vec::<String>::parse(value)?.iter().map(pool).collect()
}

#[derive(Default)]
struct Migration {
    values: Json,
    /// What was not carried over, by the user's name for it.
    needless: BTreeMap<String, String>,
    unmatched: BTreeMap<String, String>,
    /// The names of the settings that have been dealt with.
    settled: HashSet<String>,
    /// Protection, or visibility, that would change.
    warnings: Vec<&'static str>,
}

pub fn values(clusters: &[Cluster], assumptions: &[Assumption]) -> Result<String, String> {
    let world = World::newest(assumptions);
    let mut results: Vec<(&str, String)> =
        clusters.iter().filter_map(|c| Some((&*c.name, migrate(c, &c.plan(&world))?))).collect();
    results.dedup_by(|a, b| a.1 == b.1);
    match &results[..] {
        [] => Err("found no Cilium or kube-vip settings to migrate".into()),
        [(name, values)] => Ok(format!("# Values for Bootlace's chart, from {}\n{values}", clean(name))),
        _ => {
            let names: Vec<&str> = results.iter().map(|(name, _)| *name).collect();
            Err(format!("the files describe several clusters ({}); name the files of one", some_of(&names)))
        }
    }
}

fn migrate(cluster: &Cluster, plan: &Plan) -> Option<String> {
    let cilium = plan.cnis.iter().rfind(|cni| cni.app == App::Cilium);
    let vips: Vec<&Vip> = plan.vips.iter().filter(|vip| vip.holder == "kube-vip").collect();
    if cilium.is_none() && vips.is_empty() {
        return None;
    }
    let mut migration = Migration { values: json!({}), ..Migration::default() };
    cilium.into_iter().for_each(|cilium| migration.cilium(plan, cilium));
    vips.into_iter().for_each(|vip| migration.kube_vip(plan, vip));
    if let Some(data) =
        workload::named(&cluster.objects, "ConfigMap", "kubevip").and_then(|config| config.get("data"))
    {
        migration.translate(&Layers::of(data.clone()), KUBE_VIP);
    }
    for pool in of_kind(&cluster.objects, "CiliumLoadBalancerIPPool") {
        let name = format!("CiliumLoadBalancerIPPool {}", pool.text_at("metadata.name"));
        let blocks = ["spec.blocks", "spec.cidrs"].iter().flat_map(|key| pool.items_at(key)).map(|block| {
            let bounds = || {
                Value::string(
                    format!("{}-{}", block.text_at("start"), block.text_at("stop")).trim_end_matches('-'),
                    &block.origin,
                )
            };
            block.at("cidr").cloned().unwrap_or_else(bounds)
        });
        migration.carry(
            &Setting::known(&name, Value::list(blocks, &pool.origin), &pool.origin),
            "loadBalancer.pools",
            pools,
        );
    }
    Some(migration.render())
}

impl Migration {
    /// The settings whose fate depends on their value or on others, then the table.
    fn cilium(&mut self, plan: &Plan, cni: &Cni) {
        let values = &cni.values;
        let is = |path: &str, texts: &[&str]| {
            values.lookup(path).get().and_then(Value::text).is_some_and(|text| texts.contains(&text))
        };
        let host = cni.api_host.get();
        if is("k8sServiceHost", &["auto"])
            || host.is_some_and(|host| host.is_cluster_name() || plan.is_service_address(host))
        {
            self.dismiss(
                values,
                &["k8sServiceHost", "k8sServicePort"],
                "Bootlace finds the API server by itself",
            );
        }
        if is("tunnelProtocol", &["vxlan"]) {
            self.dismiss(values, &["tunnelProtocol"], "Bootlace's tunnel is VXLAN");
        }
        if is("tunnel", &["geneve"]) {
            self.reject(&values.lookup("tunnel"), "Bootlace's tunnel is VXLAN");
        }
        if is("ipam.mode", &["kubernetes", "cluster-pool"]) {
            self.dismiss(
                values,
                &["ipam.mode"],
                "Bootlace uses each node's podCIDR, and `ipam.pool` for nodes without one",
            );
        }
        if !is("ipam.mode", &["cluster-pool"]) {
            let pool = CILIUM.iter().map(|(path, _)| *path).filter(|path| path.starts_with("ipam.operator"));
            self.dismiss(
                values,
                &pool.collect::<Vec<_>>(),
                "Cilium does not use it in this IPAM mode either",
            );
        }
        // Cilium tunnels unless told otherwise, and Bootlace would choose by itself.
        if cni.routing.as_ref().is_some_and(|routing| routing.native.is_false()) {
            self.values["routingMode"] = "tunnel".into();
        }
        self.protection(values);
        // Cilium reads HTTP only where a policy asks for it, so reading all of it is the user's choice.
        let metrics = values.lookup("hubble.metrics.enabled");
        if metrics
            .get()
            .map_or(&[][..], Value::items)
            .iter()
            .any(|item| item.text().is_some_and(|item| item.starts_with("http")))
        {
            self.warnings.push("The HTTP metrics need `hubble.http.enabled: true`, which records every pod's cleartext requests.");
        }
        self.translate(values, CILIUM);
    }

    /// Policy and encryption, where a difference that goes unnoticed would leave traffic exposed.
    fn protection(&mut self, values: &Layers) {
        let text = |path: &str| values.lookup(path).get().and_then(Value::text).map(str::to_owned);
        let is_on = |path: &str| values.lookup(path).get().and_then(Value::flag) == Some(true);
        // Such policies are seldom kept beside the values, so not seeing one says nothing.
        self.warnings.push(
            "Bootlace enforces NetworkPolicy, but not CiliumNetworkPolicy or CiliumClusterwideNetworkPolicy. \
             Rewrite any that `kubectl get cnp,ccnp -A` lists.",
        );
        match text("policyEnforcementMode").as_deref() {
            Some("default") => self.dismiss(values, &["policyEnforcementMode"], "it is Bootlace's only mode"),
            Some("always") => self.warnings.push(
                "Pods that no policy selects will be open. Give each namespace a NetworkPolicy that denies by default.",
            ),
            Some("never") => self.warnings.push("NetworkPolicies will be enforced, which Cilium does not do today."),
            _ => {}
        }
        if text("encryption.type").as_deref() == Some("wireguard") {
            self.dismiss(values, &["encryption.type"], "Bootlace encrypts with WireGuard");
        } else if is_on("encryption.enabled") {
            // Cilium's default is IPsec.
            self.warnings.push("Bootlace has no IPsec, and will encrypt with WireGuard. Open UDP port 51871 between the nodes.");
        }
        if is_on("encryption.enabled") && is_on("encryption.nodeEncryption") {
            self.warnings
                .push("Bootlace encrypts pod traffic only. The nodes' own traffic will travel in the clear.");
        }
    }

    fn kube_vip(&mut self, plan: &Plan, vip: &Vip) {
        let mut values = vip.values.clone();
        let address = vip.address.map(|address| Value::string(&address.host, &vip.address.origin));
        if let Some(host) = vip.address.get().map(|address| &address.host) {
            // Where kubelets dial the VIP, only a static pod survives a full reboot.
            let needs_static_pod = (matches!(vip.runs, Runs::OnHost)
                || plan.endpoint.get().is_some_and(|endpoint| vip.holds(endpoint)))
                && matches!(plan.platform, Platform::Kubeadm | Platform::Kubespray);
            if needs_static_pod {
                let interface = values.lookup("vip_interface");
                let flag = interface
                    .get()
                    .and_then(Value::text)
                    .map_or(String::new(), |name| format!(" --interface {name}"));
                let how = format!(
                    "kubelets dial it, so run the static pod of `bootlace vip manifest --address {host}{flag}`"
                );
                self.reject(&address, &how);
                self.settled.extend([interface.name.to_string(), "port".into()]);
            }
        }
        values.pass("address", address);
        self.translate(&values, KUBE_VIP);
    }

    fn translate(&mut self, values: &Layers, table: &[(&str, Fate)]) {
        for (path, fate) in table {
            match fate {
                Same(convert) => self.carry(&values.lookup(path), path, *convert),
                Becomes(target, convert) => self.carry(&values.lookup(path), target, *convert),
                Needless(why) => self.dismiss(values, &[path], why),
            }
        }
        let mut leaves = Vec::new();
        values.trees().for_each(|tree| collect_leaves(tree, "", &mut leaves));
        for (path, setting) in values.passed() {
            let covering = table.iter().find(|(prefix, _)| is_below(path, prefix));
            match covering {
                Some((_, Needless(why))) if setting.is_written() => self.settle(setting, why, true),
                _ => leaves.push(setting.clone()),
            }
        }
        for leaf in leaves.iter().filter(|leaf| leaf.is_written()) {
            self.reject(leaf, leaf.get().and_then(Value::why_unknown).unwrap_or(""));
        }
    }

    fn carry(&mut self, setting: &Setting<Value>, target: &str, convert: Convert) {
        // Cilium's own defaults are not choices; an installer's are, on the user's behalf.
        let is_chosen = !matches!(&setting.origin, Origin::Default(product) if &**product == "Cilium");
        let Some(value) =
            setting.get().filter(|value| is_chosen && value.text() != Some("") && !self.is_settled(setting))
        else {
            return;
        };
        match (schema::of(target), convert(value), why_unknown(value)) {
            (None, ..) => self.reject(setting, ""),
            (.., Some(why)) => self.reject(setting, &format!("set `{target}` yourself: {why}")),
            (Some(schema), Some(json), None) if schema::accepts(schema, &json) => {
                match (target.split('.').fold(&mut self.values, |map, key| &mut map[key]), json) {
                    (Json::Array(known), Json::Array(more)) => more
                        .into_iter()
                        .for_each(|item| known.extend((!known.contains(&item)).then_some(item))),
                    (slot, json) => *slot = json,
                }
                self.settled.insert(setting.name.to_string());
            }
            _ => self.reject(setting, &format!("`{target}` does not take this value")),
        }
    }

    fn dismiss(&mut self, values: &Layers, paths: &[&str], why: &str) {
        paths.iter().for_each(|path| self.settle(&values.lookup(path), why, true));
    }

    fn reject(&mut self, setting: &Setting<Value>, why: &str) {
        self.settle(setting, why, false);
    }

    fn settle(&mut self, setting: &Setting<Value>, why: &str, is_needless: bool) {
        if self.is_settled(setting) || setting.is_unset() {
            return;
        }
        self.settled.insert(setting.name.to_string());
        if let Some(at) = setting.origin.span() {
            let why = if why.is_empty() { String::new() } else { format!(" - {why}") };
            let name = if setting.name.is_empty() { "some values" } else { &setting.name };
            if is_needless { &mut self.needless } else { &mut self.unmatched }
                .insert(name.to_owned(), format!("({at:?}){why}"));
        }
    }

    fn is_settled(&self, setting: &Setting<Value>) -> bool {
        let name = &*setting.name;
        name.match_indices('.')
            .map(|(dot, _)| &name[..dot])
            .chain([name])
            .any(|path| self.settled.contains(path))
    }

    fn render(&self) -> String {
        let mut out: String = self.warnings.iter().map(|warning| format!("{WARNING}{warning}\n")).collect();
        out += &emit::to_yaml(&self.values);
        for (title, list) in
            [("Not needed", &self.needless), ("No equivalent in this version of Bootlace", &self.unmatched)]
        {
            if !list.is_empty() {
                out += &format!("\n# {title}:\n");
                out.extend(
                    list.iter().map(|(name, remark)| format!("#   {}\n", clean(&format!("{name} {remark}")))),
                );
            }
        }
        out
    }
}

fn is_below(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn collect_leaves(tree: &Value, path: &str, leaves: &mut Vec<Setting<Value>>) {
    if !tree.is_map() && !tree.is_null() {
        leaves.push(Setting::known(path, tree.clone(), &tree.origin));
    }
    for entry in tree.entries() {
        collect_leaves(&entry.value, format!("{path}.{}", entry.key).trim_start_matches('.'), leaves);
    }
}
