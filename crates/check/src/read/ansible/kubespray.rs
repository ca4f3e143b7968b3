//! Kubespray.

use std::net::IpAddr;

use super::inventory::Inventory;
use super::{Project, Vars, kubespray_cilium, scope};
use crate::fact::Fact;
use crate::net::Endpoint;
use crate::plan::{App, Install, Node, Plan, Role, Runs, Vip};
use crate::platform::Platform;
use crate::read::{Draft, Release};
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup, Setting, State};
use crate::taint::{self, Taint};
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

/// kube-vip's settings, and the variables that Kubespray passes on as them.
const KUBE_VIP: [(&str, &str); 8] = [
    ("vip_arp", "kube_vip_arp_enabled"),
    ("svc_enable", "kube_vip_services_enabled"),
    ("lb_enable", "kube_vip_lb_enable"),
    ("bgp_enable", "kube_vip_bgp_enabled"),
    ("bgp_as", "kube_vip_local_as"),
    ("bgp_peeraddress", "kube_vip_bgp_peeraddress"),
    ("bgp_peeras", "kube_vip_bgp_peeras"),
    ("bgp_peers", "kube_vip_bgppeers"),
];

/// What the table of Kubespray's refusals and the reader of MetalLB's pools look at.
const JUDGED: [&str; 12] = [
    "kube_network_plugin",
    "kube_owner",
    "cni_bin_owner",
    "kube_proxy_mode",
    "kube_proxy_strict_arp",
    "kube_vip_enabled",
    "kube_vip_arp_enabled",
    "metallb_enabled",
    "metallb_config",
    "calico_ipip_mode",
    "calico_vxlan_mode",
    "cilium_extra_values.securityContext",
];

/// The defaults that never changed, which the user's own variables may refer to.
pub fn defaults() -> Layers {
    Layers::defaults(
        "Kubespray",
        &[
            ("kube_network_plugin", "calico"),
            ("kube_pods_subnet", "10.233.64.0/18"),
            ("kube_service_addresses", "10.233.0.0/18"),
            ("kube_network_node_prefix", "24"),
            ("kubelet_max_pods", "110"),
            ("kube_apiserver_port", "6443"),
            ("kube_proxy_mode", "ipvs"),
        ],
    )
}

/// Adds the groups that Kubespray's first play derives from older names.
pub fn complete_groups(inventory: &mut Inventory) {
    for (new, old) in
        [("kube_control_plane", "kube-master"), ("kube_node", "kube-node"), ("k8s_cluster", "k8s-cluster")]
    {
        if inventory.groups.contains_key(old) {
            inventory.adopt(new, old);
        }
    }
    inventory.adopt("k8s_cluster", "kube_control_plane");
    inventory.adopt("k8s_cluster", "kube_node");
}

/// A host's address: the first of these variables that is one, else its name if that is one.
pub fn address(host: &Vars, variables: &[&str]) -> Setting<Value> {
    let by_name = Setting::known("ansible_host", Value::string(&host.host, &host.origin), &host.origin);
    let is_address = |found: &Setting<Value>| {
        found
            .get()
            .and_then(Value::text)
            .and_then(|text| text.parse::<IpAddr>().ok())
            .is_some_and(|a| !a.is_loopback())
    };
    variables
        .iter()
        .map(|name| host.lookup(name))
        .chain([by_name])
        .find(is_address)
        .unwrap_or_else(|| Setting::unset("ip"))
}

/// Without a pin: releases dropped the `v` from versions in 2.28, and 2.N installs Kubernetes up to 1.(N+4).
fn plausible_versions(project: &Project, server: &Vars) -> Versions {
    let mut versions = project.versions;
    if versions != Versions::ANY {
        return versions;
    }
    versions = versions.since(v(2, 21, 0));
    for name in ["kube_version", "cilium_version"] {
        let Some(text) = server.lookup(name).get().and_then(Value::text).map(str::to_owned) else { continue };
        if let Some(kubernetes) = Version::parse(&text).filter(|_| name == "kube_version") {
            versions = versions.since(v(2, kubernetes.minor.saturating_sub(4), 0));
        }
        versions =
            if text.starts_with('v') { versions.before(v(2, 28, 0)) } else { versions.since(v(2, 28, 0)) };
    }
    if server.lookup("cilium_extra_values").is_written() { versions.since(v(2, 29, 0)) } else { versions }
}

pub fn draft(world: &World, project: &Project) -> Draft {
    let servers = project.members("kube_control_plane");
    let mut workers = project.members("kube_node");
    workers.retain(|worker| !worker.is_in("kube_control_plane"));
    let mut plan = Plan::new(Platform::Kubespray, &project.origin);
    let Some(&first) = servers.first() else { return Draft::new(plan) };
    let hosts = [&servers[..], &workers[..]].concat();
    scope::same_everywhere(world, project, &hosts);
    scope::etcd_certificates(world, project, first);

    let versions = plausible_versions(project, first);
    let plugin: Setting<String> = world.read(first, "kube_network_plugin");
    plan.kubernetes =
        world.read::<String>(first, "kube_version").get().map_or(Versions::ANY, |text| Versions::parse(text));
    if !world.read::<bool>(first, "ipv4_stack").is_false() {
        plan.pods = world.read(first, "kube_pods_subnet");
        plan.services = world.read(first, "kube_service_addresses");
    }
    if first.lookup("skydns_server").get().is_some_and(|server| server.why_unknown().is_none()) {
        plan.dns = world.read(first, "skydns_server");
    }
    plan.node_prefix = world.read(first, "kube_network_node_prefix");
    let limits = hosts.iter().map(|host| world.read::<usize>(*host, "kubelet_max_pods"));
    plan.max_pods = limits.max_by_key(|limit| limit.get().copied()).unwrap_or(plan.max_pods);
    plan.enforces_max_pods = plugin.get().is_some_and(|plugin| plugin != "calico" && plugin != "none")
        && world.read::<bool>(first, "ignore_assert_errors").is_off();
    plan.kube_proxy =
        world.read::<bool>(first, "kube_proxy_remove").map(|removed| !removed).or(true, "Kubespray");

    let balancer: Setting<Endpoint> = world.read(first, "loadbalancer_apiserver.address");
    let port = |name: &str| {
        world.read::<u16>(first, name).or_else(|| world.read(first, "kube_apiserver_port")).get().copied()
    };
    plan.endpoint =
        balancer.map(|balancer| Endpoint { port: port("loadbalancer_apiserver.port"), ..balancer.clone() });
    let has_local_balancer =
        world.read(first, "loadbalancer_apiserver_localhost").or(balancer.is_unset(), "Kubespray");
    for host in &hosts {
        let mut node =
            Node::new(&host.host, if host.is_in("kube_control_plane") { Role::Server } else { Role::Agent });
        node.addresses = world.parse(&address(host, &["ip", "access_ip", "ansible_host"]));
        node.joins = plan.endpoint.clone();
        node.taints = Taint::read_all(host.lookup("node_taints").get());
        if !host.is_in("kube_node") {
            node.taints.push(Taint::no_schedule(taint::CONTROL_PLANE, &Origin::default_of("Kubespray")));
        }
        node.certificate_names = world.read(first, "supplementary_addresses_in_ssl_keys");
        node.loopback_ports = match (node.role, has_local_balancer.get()) {
            (Role::Server, _) => port("kube_apiserver_port").map(|port| vec![port]),
            (Role::Agent, Some(true)) => port("loadbalancer_apiserver_port").map(|port| vec![port]),
            (Role::Agent, local) => local.map(|_| Vec::new()),
        };
        plan.nodes.push(node);
    }
    plan.vips.extend(kube_vip(world, first, versions));
    plan.keep_kube_proxy = Some(first.lookup("kube_proxy_remove").set(false));
    let version = Versions::exactly(world.version(Product::Kubespray, versions));
    plan.add(Subject::Kubespray, first.select(&JUDGED), &plugin.origin, version);

    let mut draft = Draft::new(plan);
    match plugin.get().map(String::as_str) {
        Some("cilium") => {
            kubespray_cilium::add(world, &mut draft, project, first, versions, has_local_balancer.is_true())
        }
        Some("custom_cni") => draft.releases.extend(custom_cni(world, first)),
        Some("cni" | "none") => {
            draft.plan.without_cni = Some(plugin.map(|_| "Kubespray installs no CNI".into()))
        }
        Some("cloud") | None => {}
        Some(name) => match App::named(name).filter(|app| app.is_cni() && *app != App::Bootlace) {
            Some(app) => add_other_cni(world, &mut draft, first, app, &plugin.origin),
            None => world.observe(Fact::UnknownCni { installer: Product::Kubespray, plugin: plugin.clone() }),
        },
    }
    draft
}

fn add_other_cni(world: &World, draft: &mut Draft, server: &Vars, app: App, origin: &Origin) {
    let mut release = Release::new(app, origin, Install::Bundled);
    let bpf = server.lookup("calico_bpf_enabled");
    if app == App::Calico && !world.parse::<bool>(&bpf).is_off() {
        // Kubespray then removes kube-proxy and gives Calico the API's address.
        release
            .values
            .pass("installation.calicoNetwork.linuxDataplane", bpf.translate(|_| Some("BPF".into())));
        release.rendered = true;
        draft.plan.kube_proxy = bpf.with(State::Known(false));
    }
    draft.releases.push(release);
}

fn custom_cni(world: &World, server: &Vars) -> Option<Release> {
    let chart: Setting<String> = world.read(server, "custom_cni_chart_ref");
    let mut release = Release::new(App::named(chart.get()?)?, &chart.origin, Install::Bundled);
    release.versions =
        Versions::parse(server.lookup("custom_cni_chart_version").get().and_then(Value::text).unwrap_or(""));
    release.add_values(server.lookup("custom_cni_chart_values").get());
    Some(release)
}

fn kube_vip(world: &World, server: &Vars, versions: Versions) -> Option<Vip> {
    let enabled = Some(world.read::<bool>(server, "kube_vip_enabled")).filter(Setting::is_true)?;

    let mut vip = Vip::new("kube-vip", world.read(server, "kube_vip_address"), Runs::OnHost);
    if world.version(Product::Kubespray, versions) == v(2, 25, 0) {
        vip.admin_conf =
            Some(Setting::known("kube_vip_enabled", "/etc/kubernetes/admin.conf".into(), &enabled.origin));
        vip.remedy = Some("upgrade Kubespray to 2.25.1 or later".into());
    }
    vip.values.pass("vip_interface", server.lookup("kube_vip_interface"));
    vip.values.pass("cp_enable", enabled.map(|_| Value::string("true", &enabled.origin)));
    server.family("kube_vip_").into_iter().for_each(|own| vip.values.mention(own));
    KUBE_VIP.iter().for_each(|(name, variable)| vip.values.pass(name, server.lookup(variable)));
    Some(vip)
}
