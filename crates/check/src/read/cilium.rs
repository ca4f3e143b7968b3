//! What Cilium's values mean at the version in use. Whether that version accepts them is for the rules.

use super::{Release, workload};
use crate::fact::NoConfig;
use crate::net::Endpoint;
use crate::plan::{Cni, Plan, Routing};
use crate::setting::{Layers, Lookup, Setting, State};
use crate::taint::{self, Placement, Tolerations};
use crate::value::Value;
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

pub fn read(world: &World, plan: &Plan, release: &Release, mut cni: Cni) -> Cni {
    let versions = match release.versions {
        Versions::ANY => plausible_versions(&release.values),
        pinned => pinned,
    };
    cni.version = world.version(Product::Cilium, versions);
    cni.title = world.name(Product::Cilium, versions);
    let version = cni.version;
    let mut values = defaults(version, release.rke2_edition);
    values.extend(&release.values);

    (cni.api_host, cni.api_port) = api_address(world, plan, &values, version);
    cni.serves = serves(world, &values);
    let chaining: Setting<String> = world.read(&values, "cni.chainingMode");
    cni.chained =
        !chaining.is("none") && !chaining.is("portmap") || !values.lookup("cni.chainingTarget").is_unset();

    let ipam: Setting<String> = world.read(&values, "ipam.mode");
    cni.pool = match ipam.get().map(String::as_str) {
        Some("cluster-pool") if !cni.chained && !world.read::<bool>(&values, "ipv4.enabled").is_false() => {
            let single = || world.read(&values, "ipam.operator.clusterPoolIPv4PodCIDR");
            let list = world.read(&values, "ipam.operator.clusterPoolIPv4PodCIDRList").unset_if_empty();
            let pool = if version < v(1, 19, 0) { list.or_else(single) } else { list };
            pool.or(vec![DEFAULT_POOL], "Cilium")
        }
        Some("kubernetes") => ipam.with(State::Unset),
        _ => ipam.with(State::Unknown),
    };
    cni.pool_prefix = world.read(&values, "ipam.operator.clusterPoolIPv4MaskSize");
    cni.routing = Some(routing(world, &values, version, &ipam, cni.chained));

    cni.agent.tolerations = world.read(&values, "tolerations").or(Tolerations::of(&[""]), "Cilium");
    cni.operator =
        world.read::<bool>(&values, "operator.enabled").get().is_none_or(|&on| on).then(|| Placement {
            tolerations: world
                .read(&values, "operator.tolerations")
                .or(operator_tolerations(version, release), &cni.title),
            servers_only: Placement::selects_servers(values.lookup("operator.nodeSelector").get()),
        });
    cni.no_config = cni.no_config.or_else(|| no_config(world, &values, version, release));
    cni.values = values;
    cni
}

const DEFAULT_POOL: ipnet::IpNet =
    ipnet::IpNet::V4(ipnet::Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 0, 0, 0), 8));

/// Without a version, values are taken to be for those in which their newest key exists.
/// Releases before 1.14 count only if the values use a spelling from that time.
fn plausible_versions(values: &Layers) -> Versions {
    let text = |path: &str| values.lookup(path).get().and_then(Value::text).map(str::to_owned);
    let has = |path: &str| text(path).is_some();
    let replacement = text("kubeProxyReplacement").unwrap_or_default();
    let first = if has("k8s.apiServerURLs") {
        v(1, 18, 2)
    } else if has("k8sServiceHostRef.name") {
        v(1, 18, 0)
    } else if text("k8sServiceHost").as_deref() == Some("auto") {
        v(1, 16, 0)
    } else if has("routingMode") || has("tunnelProtocol") || matches!(&*replacement, "true" | "false") {
        v(1, 14, 0)
    } else if has("nativeRoutingCIDR") {
        v(1, 11, 0)
    } else if has("tunnel") || has("ipam.operator.clusterPoolIPv4PodCIDR") || !replacement.is_empty() {
        v(1, 12, 0)
    } else {
        v(1, 14, 0)
    };
    Versions::ANY.since(first)
}

fn defaults(version: Version, rke2_edition: bool) -> Layers {
    let replacement = match version {
        _ if version < v(1, 10, 0) => "probe",
        _ if version < v(1, 14, 0) => "disabled",
        _ => "false",
    };
    let mut values = Layers::defaults(
        "Cilium",
        &[
            ("kubeProxyReplacement", replacement),
            ("ipam.mode", "cluster-pool"),
            ("ipam.operator.clusterPoolIPv4MaskSize", "24"),
            ("cni.chainingMode", "none"),
            ("cni.exclusive", "true"),
            ("enableIPv4Masquerade", "true"),
        ],
    );
    if rke2_edition {
        values.supply(
            "RKE2's Cilium chart",
            &[("ipam.mode", "kubernetes"), ("cni.chainingMode", "portmap"), ("hubble.enabled", "false")],
        );
    }
    if rke2_edition && version >= v(1, 18, 2) {
        values.supply("RKE2's Cilium chart", &[("cni.exclusive", "false")]);
    }
    values
}

fn api_address(
    world: &World,
    plan: &Plan,
    values: &Layers,
    version: Version,
) -> (Setting<Endpoint>, Setting<u16>) {
    let extra = values.lookup("extraEnv");
    let with_env = |path: &str, name: &str| {
        let given = values.lookup(path);
        let given =
            if given.get().and_then(Value::text) == Some("") { given.with(State::Unset) } else { given };
        given.or_else(|| workload::env(extra.get(), name))
    };
    let host: Setting<Endpoint> = world.parse(&with_env("k8sServiceHost", "KUBERNETES_SERVICE_HOST"));
    let port = world.parse(&with_env("k8sServicePort", "KUBERNETES_SERVICE_PORT"));
    let elsewhere = |path: &str| values.lookup(path).get().is_some_and(|value| value.text() != Some(""));
    // Before 1.18.2 the URLs do not reach the init container, which still dials the host or the ClusterIP.
    if version >= v(1, 18, 2) && elsewhere("k8s.apiServerURLs") {
        // The agent tries each URL in turn, so only a single one can be a trap.
        let urls: Setting<Vec<Endpoint>> = world.read(values, "k8s.apiServerURLs");
        let only = urls.derive(|urls| urls.first().filter(|_| urls.len() == 1).cloned());
        let port = only.derive(|url| url.port.or(Some(443)));
        return (only, port);
    }
    if (version >= v(1, 18, 0) && elsewhere("k8sServiceHostRef.name")) || elsewhere("kubeConfigPath") {
        return (host.with(State::Unknown), port);
    }
    if host.get().is_some_and(|host| host.host == "auto") {
        // The chart looks up what kubeadm published. Where it cannot, a rule says so.
        let published = host.derive(|_| plan.endpoint.get().cloned());
        return (published, host.with(State::Unknown));
    }
    if host.get().is_some_and(|host| host.port.is_some()) {
        return (host.clone(), host.derive(|host| host.port));
    }
    (host, port)
}

/// A spelling that this version rejects still tells what was meant, so the simulation goes on with that.
fn serves(world: &World, values: &Layers) -> Setting<bool> {
    let replacement =
        world.read::<String>(values, "kubeProxyReplacement").derive(|mode| match mode.as_str() {
            "true" | "strict" | "probe" => Some(true),
            "false" | "disabled" | "partial" => Some(false),
            _ => None,
        });
    let by_socket = |path: &&str| !world.read::<bool>(values, path).is_off();
    if replacement.is_false() && ["socketLB.enabled", "hostServices.enabled"].iter().any(by_socket) {
        replacement.with(State::Unknown)
    } else {
        replacement
    }
}

/// Whether the chart passes over `tunnel` without a word. Later patch releases refuse to render instead.
pub fn ignores_tunnel(version: Version) -> bool {
    (v(1, 15, 0)..v(1, 15, 8)).contains(&version) || (v(1, 16, 0)..v(1, 16, 2)).contains(&version)
}

fn routing(
    world: &World,
    values: &Layers,
    version: Version,
    ipam: &Setting<String>,
    chained: bool,
) -> Routing {
    let by_tunnel = world.read::<String>(values, "tunnel").derive(|tunnel| match tunnel.as_str() {
        "disabled" => Some(true),
        "vxlan" | "geneve" => Some(false),
        _ => None,
    });
    let by_mode = world.read::<String>(values, "routingMode").derive(|mode| match mode.as_str() {
        "native" | "tunnel" => Some(mode == "native"),
        _ => None,
    });
    let native = match version {
        _ if version < v(1, 14, 0) => by_tunnel,
        _ if ignores_tunnel(version) => by_mode,
        _ if by_tunnel.is_true() => by_tunnel,
        _ => by_mode.or_else(|| by_tunnel),
    };
    let off = |path: &str| world.read::<bool>(values, path).is_off();
    let in_cloud = ["eni", "alibabacloud", "azure"].iter().any(|mode| ipam.is(mode))
        || !["eni.enabled", "gke.enabled", "azure.enabled", "aksbyocni.enabled", "alibabacloud.enabled"]
            .into_iter()
            .all(off);
    let old_range =
        || if version < v(1, 12, 0) { world.read(values, "nativeRoutingCIDR") } else { Setting::unset("") };
    Routing {
        native: if in_cloud { native.with(State::Unknown) } else { native.or(false, "Cilium") },
        native_range: world.read(values, "ipv4NativeRoutingCIDR").or_else(old_range),
        needs_native_range: world.read::<bool>(values, "enableIPv4Masquerade").is_true()
            && !world.read::<bool>(values, "ipv4.enabled").is_false()
            && !ipam.is_unknown()
            && off("ipMasqAgent.enabled")
            && (version < v(1, 20, 0) || off("nativeRoutingCIDRFromClusterPool")),
        direct_routes: world.read(values, "autoDirectNodeRoutes"),
        routed_otherwise: chained || !off("bgpControlPlane.enabled") || !off("bgp.enabled"),
    }
}

fn operator_tolerations(version: Version, release: &Release) -> Tolerations {
    let since_1_18 =
        Tolerations::of(&[taint::CONTROL_PLANE, taint::MASTER, taint::NOT_READY, taint::CILIUM_NOT_READY]);
    match version {
        _ if version < v(1, 18, 0) => Tolerations::of(&[""]),
        _ if version < v(1, 18, 2) => since_1_18,
        _ if release.rke2_edition => since_1_18.and(&Tolerations::of(&[taint::UNINITIALIZED, taint::ETCD])),
        _ => since_1_18.and(&Tolerations::of(&[taint::UNINITIALIZED])),
    }
}

/// From 1.14 the agent writes the CNI config itself, and only when it is told where.
fn no_config(world: &World, values: &Layers, version: Version, release: &Release) -> Option<NoConfig> {
    let custom: Setting<bool> = world.read(values, "cni.customConf");
    let install: Setting<bool> = world.read(values, "cni.install");
    let target: Setting<String> = world.read(values, "write-cni-conf-when-ready");
    let is_missed = target.is_unset() || target.get().is_some_and(|path| !path.starts_with("/host/"));
    if install.is_false() {
        Some(NoConfig::NotInstalled(install))
    } else if custom.is_true() && values.lookup("cni.configMap").is_unset() && target.is_unset() {
        Some(NoConfig::LeftToUser(custom))
    } else {
        (release.rendered && version >= v(1, 14, 0) && is_missed).then_some(NoConfig::NoTarget(target))
    }
}
