//! kube-hetzner: k3s or RKE2 on Hetzner Cloud.

use super::{Project, hetzner_network};
use crate::fact::Fact;
use crate::plan::Machine;
use crate::plan::{App, Cloud, Install, LostValues, Role};
use crate::platform::Platform;
use crate::read::addons::HCLOUD_TOLERATIONS;
use crate::read::rancher;
use crate::read::{Draft, Release};
use crate::setting::{Layers, Lookup, Setting};
use crate::syntax::hcl::Call;
use crate::taint::{self, Placement, Taint};
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

const MODULE: &str = "kube-hetzner";

/// Arguments, and the first version that has them.
const INTRODUCED: [(&str, Version); 9] = [
    ("cluster_dns_ipv4", v(2, 10, 0)),
    ("disable_kube_proxy", v(2, 12, 1)),
    ("hetzner_ccm_use_helm", v(2, 17, 1)),
    ("nat_router", v(2, 18, 1)),
    ("cilium_merge_values", v(2, 18, 5)),
    ("subnet_amount", v(2, 19, 0)),
    ("subnet_count", v(3, 0, 0)),
    ("enable_kube_proxy", v(3, 0, 0)),
    ("kubernetes_distribution", v(3, 0, 0)),
];

/// The Cilium that each version installs by default.
const DEFAULT_CILIUM: [(Version, &str); 5] = [
    (v(0, 0, 0), "1.14"),
    (v(2, 10, 0), "1.14.4"),
    (v(2, 13, 0), "1.15.1"),
    (v(2, 17, 0), "1.17.0"),
    (v(3, 0, 0), "1.19.3"),
];

fn plausible_versions(project: &Project) -> Versions {
    let used = INTRODUCED.iter().filter(|(argument, _)| project.call.has(argument));
    let versions =
        used.fold(project.versions.since(v(2, 0, 0)), |versions, (_, since)| versions.since(*since));
    let is_before_3 = ["subnet_amount", "disable_kube_proxy", "hetzner_ccm_use_helm"]
        .iter()
        .any(|old| project.call.has(old));
    if is_before_3 { versions.before(v(3, 0, 0)) } else { versions }
}

pub fn draft(world: &World, project: &Project) -> Draft {
    let call = &project.call;
    let versions = plausible_versions(project);
    let version = world.version(Product::Hetzner, versions);
    let title = world.name(Product::Hetzner, versions);
    let distribution: Setting<String> = world.read(call, "kubernetes_distribution");
    let platform = if distribution.is("rke2") { Platform::Rke2 } else { Platform::K3s };
    let plugin = world.read::<String>(call, "cni_plugin").or("flannel".into(), MODULE);
    let config = server_config(call, version, &title, platform, &plugin);

    let (servers, all_servers) = project.pools(world, "control_plane_nodepools", "count");
    let (agents, all_agents) = project.pools(world, "agent_nodepools", "count");
    let pools =
        servers.iter().map(|pool| (pool, Role::Server)).chain(agents.iter().map(|pool| (pool, Role::Agent)));
    let machine = |(pool, role): (&super::Pool, Role)| {
        let mut config = if role == Role::Server { config.clone() } else { Layers::default() };
        config.pass("node-taint", pool.settings.lookup("taints"));
        Machine {
            name: format!("pool {}", pool.name),
            role,
            count: pool.count,
            origin: pool.settings.origin.clone(),
            config,
        }
    };
    let mut machines: Vec<Machine> = pools.map(machine).filter(|machine| machine.count > 0).collect();
    if machines.first().is_none_or(|first| first.role != Role::Server) {
        machines.insert(
            0,
            Machine {
                name: "a control-plane node".into(),
                role: Role::Server,
                count: 1,
                origin: call.origin(),
                config,
            },
        );
    }
    let mut draft = rancher::draft(world, platform, &machines, Versions::ANY);
    let plan = &mut draft.plan;
    plan.all_nodes_known = all_servers && all_agents && !call.has("autoscaler_nodepools");
    for node in &mut plan.nodes {
        // The module adds its load balancer and public addresses to the certificate, and those are not in the files.
        node.certificate_names = Setting::unknown("tls-san");
        if node.role == Role::Server {
            node.taints.push(Taint::no_schedule(taint::CONTROL_PLANE, &Origin::default_of(MODULE)));
        }
    }
    hetzner_network::lay_out(world, plan, call, version, &servers, &agents);

    // From version 3 the module lets the controller past `not-ready`.
    let by_helm: Setting<bool> = world.read(call, "hetzner_ccm_use_helm");
    let is_stock =
        version < v(3, 0, 0) && !call.has("hetzner_ccm_values") && !call.has("hetzner_ccm_merge_values");
    plan.cloud = Some(Cloud {
        origin: if by_helm.is_true() { by_helm.origin.clone() } else { Origin::default_of(MODULE) },
        install: Install::Bundled,
        placement: if is_stock {
            Placement::tolerating(&HCLOUD_TOLERATIONS, "its chart")
        } else {
            Placement::anywhere()
        },
        certain: by_helm.is_true(),
    });

    match plugin.get().map(String::as_str) {
        Some("cilium") => draft.releases.push(cilium(call, version, &title, platform, &plugin.origin)),
        Some("calico") => draft.releases.push(Release::new(App::Calico, &plugin.origin, Install::Bundled)),
        Some("flannel") | None => {}
        Some(_) => world.observe(Fact::UnknownCni { installer: Product::Hetzner, plugin: plugin.clone() }),
    }
    if !draft.releases.is_empty() || call.has("preinstall_exec") {
        draft.plan.without_cni = None;
    }
    draft
}

fn server_config(
    call: &Call,
    version: Version,
    title: &str,
    platform: Platform,
    plugin: &Setting<String>,
) -> Layers {
    let mut config = Layers::default();
    if (v(2, 10, 0)..v(2, 17, 1)).contains(&version) {
        config.supply(title, &[("cluster-dns", "10.43.0.10")]);
    }
    let key = if platform == Platform::Rke2 { "cni" } else { "flannel-backend" };
    match plugin.get().map(String::as_str) {
        Some("flannel") if platform == Platform::Rke2 => config.supply(MODULE, &[(key, "flannel")]),
        Some("flannel") => {}
        Some("cilium" | "calico") => {
            config.supply(MODULE, &[(key, "none"), ("disable-network-policy", "true")])
        }
        _ => config.pass(key, plugin.with(crate::setting::State::Unknown)),
    }
    for (key, argument) in [
        ("cluster-cidr", "cluster_ipv4_cidr"),
        ("service-cidr", "service_ipv4_cidr"),
        ("cluster-dns", "cluster_dns_ipv4"),
        ("kubelet-arg", "k3s_global_kubelet_args"),
    ] {
        config.pass(key, call.lookup(argument));
    }
    let disabled = match version >= v(3, 0, 0) {
        true => call.lookup("enable_kube_proxy").translate(|enabled| Some((!enabled.flag()?).to_string())),
        false => call.lookup("disable_kube_proxy"),
    };
    config.pass("disable-kube-proxy", disabled);
    call.lookup("control_planes_custom_config")
        .get()
        .into_iter()
        .for_each(|custom| config.push(custom.clone()));
    config
}

fn cilium(call: &Call, version: Version, title: &str, platform: Platform, origin: &Origin) -> Release {
    let mut release = Release::new(App::Cilium, origin, Install::Bundled);
    let default =
        DEFAULT_CILIUM.iter().rfind(|(since, _)| version >= *since).map_or("", |(_, cilium)| cilium);
    let pinned = call.lookup("cilium_version");
    release.versions = Versions::parse(pinned.get().map_or(default, |pinned| pinned.text().unwrap_or("")));
    if pinned.is_written() {
        release.origin = pinned.origin;
    }

    let own = call.lookup("cilium_values");
    if own.get().is_some_and(|own| own.text() != Some("")) {
        release.add_values(own.get());
        let keeps = |path: &str| !release.values.lookup(path).is_unset();
        if !keeps("ipam.mode") && !keeps("k8sServiceHost") && !keeps("ipam.operator") {
            let merge = if version >= v(2, 18, 5) { ", or use `cilium_merge_values` instead" } else { "" };
            release.lost_values = Some(LostValues {
                origin: own.origin.clone(),
                why: "this replaces all the values that the module would generate".into(),
                help: format!(
                    "repeat the module's own values (`ipam.mode: kubernetes`, `kubeProxyReplacement: true`, `k8sServiceHost: 127.0.0.1`, `k8sServicePort: 6444`){merge}"
                ),
                certain: true,
            });
        }
    } else {
        let keeps_proxy = version >= v(3, 0, 0)
            && call.lookup("enable_kube_proxy").get().is_none_or(|on| on.flag() == Some(true));
        let values = &mut release.values;
        values.supply(
            title,
            &[
                ("ipam.mode", "kubernetes"),
                ("kubeProxyReplacement", if keeps_proxy { "false" } else { "true" }),
            ],
        );
        if version >= v(2, 12, 1) {
            let port = if platform == Platform::Rke2 { "6443" } else { "6444" };
            values.supply(title, &[("k8sServiceHost", "127.0.0.1"), ("k8sServicePort", port)]);
        }
        values.pass("routingMode", call.lookup("cilium_routing_mode"));
        if call.lookup("cilium_routing_mode").get().is_some_and(|mode| mode.text() != Some("tunnel")) {
            values.supply(title, &[("ipv4NativeRoutingCIDR", "10.42.0.0/16")]);
            values.pass("ipv4NativeRoutingCIDR", call.lookup("cluster_ipv4_cidr"));
            values.pass("ipv4NativeRoutingCIDR", call.lookup("cilium_ipv4_native_routing_cidr"));
        }
        let wireguard: Setting<Value> =
            call.lookup("enable_wireguard").or_else(|| call.lookup("enable_cni_wireguard_encryption"));
        values.pass("encryption.enabled", wireguard);
        values.supply(title, &[("encryption.type", "wireguard"), ("MTU", "1450")]);
        values.pass("hubble.enabled", call.lookup("cilium_hubble_enabled"));
    }
    release.add_values(call.lookup("cilium_merge_values").get());
    let others = call.arguments().filter(|name| {
        name.starts_with("cilium_") && !name.ends_with("_values") && !name.ends_with("_version")
    });
    others.for_each(|name| release.values.mention(call.lookup(name)));
    release
}
