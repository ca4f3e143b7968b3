//! The Cilium that Kubespray installs: from its own templates up to 2.27, and from the upstream chart since.

use super::{Project, Vars};
use crate::fact::{Ansible, Fact, NoConfig, OldKubespray};
use crate::plan::{Advice, App, Install};

use crate::read::{Draft, Release, flag, workload};
use crate::setting::{Lookup, Setting, State};
use crate::taint::Tolerations;
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

/// The Cilium that each release installs by default.
const DEFAULT_CILIUM: [(Version, &str); 9] = [
    (v(0, 0, 0), "1.12.1"),
    (v(2, 22, 0), "1.13.0"),
    (v(2, 23, 0), "1.13.4"),
    (v(2, 25, 0), "1.15.4"),
    (v(2, 27, 0), "1.15.9"),
    (v(2, 28, 0), "1.17"),
    (v(2, 29, 0), ">=1.18.2, <1.19"),
    (v(2, 30, 0), "1.18.6"),
    (v(2, 31, 0), "1.19"),
];

/// Values, and the variables that Kubespray passes on as them.
pub const VARIABLES: [(&str, &str); 18] = [
    ("ipam.mode", "cilium_ipam_mode"),
    ("ipam.operator.clusterPoolIPv4PodCIDRList", "kube_pods_subnet"),
    ("ipam.operator.clusterPoolIPv4PodCIDRList", "cilium_pool_cidr"),
    ("ipam.operator.clusterPoolIPv4MaskSize", "kube_network_node_prefix"),
    ("ipam.operator.clusterPoolIPv4MaskSize", "cilium_pool_mask_size"),
    ("ipv4NativeRoutingCIDR", "cilium_native_routing_cidr"),
    ("autoDirectNodeRoutes", "cilium_auto_direct_node_routes"),
    ("enableIPv4Masquerade", "cilium_enable_ipv4_masquerade"),
    ("ipMasqAgent.enabled", "cilium_ip_masq_agent_enable"),
    ("bgpControlPlane.enabled", "cilium_enable_bgp_control_plane"),
    ("loadBalancer.mode", "cilium_loadbalancer_mode"),
    ("cni.exclusive", "cilium_cni_exclusive"),
    ("encryption.enabled", "cilium_encryption_enabled"),
    ("encryption.type", "cilium_encryption_type"),
    ("encryption.nodeEncryption", "cilium_encryption_node_encryption"),
    ("policyAuditMode", "cilium_policy_audit_mode"),
    ("hubble.enabled", "cilium_enable_hubble"),
    ("hubble.metrics.enabled", "cilium_hubble_metrics"),
];

pub fn add(
    world: &World,
    draft: &mut Draft,
    project: &Project,
    server: &Vars,
    versions: Versions,
    has_local_balancer: bool,
) {
    let kubespray = world.version(Product::Kubespray, versions);
    let uses_chart = kubespray >= v(2, 28, 0);
    let pinned: Setting<String> = world.read(server, "cilium_version");
    let default =
        DEFAULT_CILIUM.iter().rfind(|(since, _)| kubespray >= *since).map_or("", |(_, cilium)| cilium);
    let mut release =
        Release::new(App::Cilium, &server.lookup("kube_network_plugin").origin, Install::Bundled);
    release.versions =
        Versions::parse(pinned.clone().or(default.into(), "Kubespray").get().map_or("", String::as_str));
    let cilium = world.version(Product::Cilium, release.versions.since(v(1, 12, 0)));
    release.versions = release.versions.since(v(1, 12, 0));

    VARIABLES.iter().for_each(|(path, name)| release.values.pass(path, server.lookup(name)));
    let is_tree =
        |name: &str| matches!(name, "cilium_extra_values" | "cilium_config_extra_vars" | "cilium_version");
    server
        .family("cilium_")
        .into_iter()
        .filter(|own| !is_tree(&own.name))
        .for_each(|own| release.values.mention(own));
    let tolerations = server
        .lookup("cilium_operator_tolerations")
        .or(Tolerations::everything(&project.origin), "Kubespray");
    release.values.pass("operator.tolerations", tolerations);
    let tunnel = server.lookup("cilium_tunnel_mode");
    match () {
        () if uses_chart => release.values.pass("tunnelProtocol", tunnel),
        () if cilium < v(1, 14, 0) => release.values.pass("tunnel", tunnel),
        () => {
            let mode = tunnel
                .translate(|mode| Some(if mode.text()? == "disabled" { "native" } else { "tunnel" }.into()));
            release.values.pass("routingMode", mode);
        }
    }

    let replaces = replacement(&mut release, server, kubespray, cilium);
    if !replaces.is_false() {
        draft.plan.kube_proxy = if draft.plan.kube_proxy.is_false() {
            draft.plan.kube_proxy.clone()
        } else {
            replaces.map(|_| false)
        };
    }
    if uses_chart || !replaces.is_false() {
        // Kubespray derives an address that works on every node; it matters only whether that is a VIP.
        let endpoint = draft.plan.endpoint.clone();
        let first =
            draft.plan.nodes.first().and_then(|node| node.addresses.all().first().map(ToString::to_string));
        let local = if has_local_balancer { Some("localhost".to_owned()) } else { first };
        let host = endpoint
            .get()
            .map(|endpoint| endpoint.host.clone())
            .or(local)
            .unwrap_or_else(|| "localhost".into());
        let port = endpoint
            .get()
            .and_then(|e| e.port)
            .or_else(|| draft.plan.nodes.first()?.loopback_ports.as_ref()?.first().copied());
        release.values.supply(
            "Kubespray",
            &[("k8sServiceHost", &host), ("k8sServicePort", &port.unwrap_or(6443).to_string())],
        );
        if endpoint.is_unknown()
            || port.is_none()
            || (endpoint.is_unset() && !server.lookup("loadbalancer_apiserver_port").is_unset())
        {
            release.values.pass("k8sServiceHost", Setting::unknown("k8sServiceHost"));
        }
    }
    let extra = server.lookup("cilium_config_extra_vars");
    extra.get().into_iter().for_each(|data| workload::pass_cilium_config(&mut release.values, data));
    if kubespray >= v(2, 29, 0) {
        release.add_values(server.lookup("cilium_extra_values").get());
    }

    let title = world.name(Product::Kubespray, versions);
    if uses_chart && cilium < v(1, 15, 0) {
        world.observe(Fact::Ansible(Ansible::CiliumTooOld { installer: title, pinned: pinned.clone() }));
    }
    if cilium >= v(1, 14, 0) && kubespray < v(2, 24, 2) {
        let arguments = server.lookup("cilium_agent_custom_args");
        let key = "write-cni-conf-when-ready";
        let target = flag(&arguments, key)
            .or_else(|| extra.get().map_or(Setting::unset(key), |extra| extra.lookup(key)));
        let works =
            target.get().is_some_and(|path| path.text().is_none_or(|path| path.starts_with("/host/")));
        let pin = if project.versions == Versions::ANY { Origin::Assumed } else { project.origin.clone() };
        if !works {
            let old = OldKubespray { version: kubespray, release: pin, cilium: pinned, target, arguments };
            release.no_config = Some(NoConfig::Kubespray(Box::new(old)));
        } else if kubespray < v(2, 24, 0) {
            world.observe(Fact::Ansible(Ansible::CiliumTooNew { pinned, release: pin }));
        }
    }
    draft.releases.push(release);
}

/// Passes the replacement mode on as this release does. Tells whether Kubespray then drops kube-proxy by itself.
fn replacement(release: &mut Release, server: &Vars, kubespray: Version, cilium: Version) -> Setting<bool> {
    let default = match kubespray {
        _ if kubespray < v(2, 22, 0) => "probe",
        _ if kubespray < v(2, 28, 0) => "partial",
        _ => "false",
    };
    let origin = Origin::default_of("Kubespray");
    let mode =
        server.lookup("cilium_kube_proxy_replacement").or(Value::string(default, &origin), "Kubespray");
    let understands_true = kubespray >= v(2, 27, 0);
    let replaces =
        mode.derive(|mode| Some(mode.text()? == "strict" || (understands_true && mode.flag() == Some(true))));
    let converts = understands_true && kubespray < v(2, 28, 0) && cilium >= v(1, 16, 0);
    let passed = match replaces.state {
        State::Known(replaces) if converts => mode.translate(|_| Some(replaces.to_string())),
        _ => mode.clone(),
    };
    release.values.pass("kubeProxyReplacement", passed);
    let full = if understands_true && cilium >= v(1, 14, 0) { "true" } else { "strict" };
    release.replacement_advice = Some(match full == "strict" && cilium >= v(1, 16, 0) {
        true => Advice {
            help: "upgrade Kubespray to 2.27 or later, and set `cilium_kube_proxy_replacement` to true"
                .into(),
            edits: Vec::new(),
        },
        false => Advice {
            help: format!(
                "set `cilium_kube_proxy_replacement` to `{full}`: only then does Kubespray give Cilium the API's address"
            ),
            edits: vec![mode.set(full)],
        },
    });
    replaces
}
