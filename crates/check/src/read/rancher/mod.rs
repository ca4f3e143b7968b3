//! RKE2 and k3s. Their installers' readers write a configuration for each machine and end up here too.

pub mod config;
pub mod fragments;

use std::collections::HashSet;
use std::net::IpAddr;

use super::{Draft, Release, addons, flag, of_kind};
use crate::net;
use crate::plan::{App, Install, Machine, Node, Plan, Role};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup, Setting, State};
use crate::taint::Taint;
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

/// Each Cilium that RKE2 came to bundle, and the first release to have it on each line of RKE2.
const BUNDLED_CILIUM: [(Version, &str); 9] = [
    (v(1, 12, 0), "1.22.13 1.23.10 1.24.4 1.25.0 1.26.0"),
    (v(1, 13, 0), "1.24.12 1.25.8 1.26.3 1.27.0"),
    (v(1, 14, 0), "1.24.17 1.25.13 1.26.8 1.27.5 1.28.0 1.29.0"),
    (v(1, 15, 0), "1.26.14 1.27.11 1.28.7 1.29.2 1.30.0"),
    (v(1, 16, 0), "1.27.16+rke2r2 1.28.13 1.29.8 1.30.4 1.31.0 1.32.0"),
    (v(1, 17, 0), "1.29.14 1.30.10 1.31.6 1.32.2 1.33.0"),
    (v(1, 18, 0), "1.30.14+rke2r4 1.31.12 1.32.8 1.33.4 1.34.0"),
    (v(1, 18, 2), "1.31.14 1.32.10 1.33.6 1.34.2 1.35.0"),
    (v(1, 19, 0), "1.32.12 1.33.8 1.34.4 1.35.1 1.36.0"),
];

/// The versions of Cilium that these versions of RKE2 bundle.
fn bundled_cilium(rke2: Versions) -> Versions {
    let position = |release: Version| {
        BUNDLED_CILIUM.iter().rposition(|(_, firsts)| {
            let firsts: Vec<Version> = firsts.split(' ').filter_map(Version::parse).collect();
            let on_line = firsts.iter().find(|first| first.minor == release.minor).or(firsts.last());
            on_line.is_some_and(|first| release >= *first)
        })
    };
    let last = rke2.exact().unwrap_or(match rke2.end {
        Version { patch: 0, minor: minor @ 1.., major, .. } => v(major, minor - 1, 99),
        end => end,
    });
    let next = BUNDLED_CILIUM.get(position(last).map_or(0, |n| n + 1));
    match rke2 {
        Versions::ANY => Versions::ANY,
        _ => Versions {
            first: position(rke2.first).map_or(v(1, 11, 0), |n| BUNDLED_CILIUM[n].0),
            end: next.map_or(
                if last.minor <= 36 && last.major == 1 { v(1, 20, 0) } else { Versions::ANY.end },
                |next| next.0,
            ),
        },
    }
}

fn upgrade_plans(objects: &[Value]) -> impl Iterator<Item = &Value> {
    of_kind(objects, "Plan").filter(|plan| plan.text_at("apiVersion").starts_with("upgrade.cattle.io"))
}

/// The version that an upgrade Plan names, by number or by channel.
pub fn planned_version(objects: &[Value]) -> Versions {
    let named = upgrade_plans(objects)
        .filter(|plan| platform_of_objects(std::slice::from_ref(plan)).is_rancher())
        .map(|plan| {
            let channel = plan.text_at("spec.channel").rsplit('/').next().unwrap_or("");
            Versions::parse(plan.at("spec.version").and_then(Value::text).unwrap_or(channel))
        });
    named.max_by_key(|versions| versions.first).unwrap_or(Versions::ANY)
}

/// Which distribution these objects are written for, if they tell.
pub fn platform_of_objects(objects: &[Value]) -> Platform {
    let plans = upgrade_plans(objects)
        .flat_map(|plan| [plan.text_at("spec.version"), plan.text_at("spec.upgrade.image")]);
    let configs = of_kind(objects, "HelmChartConfig").map(|config| config.text_at("metadata.name"));
    let tells = |text: &str| {
        text.contains("rke2").then_some(Platform::Rke2).or(text.contains("k3s").then_some(Platform::K3s))
    };
    plans.chain(configs).find_map(tells).unwrap_or(Platform::Unknown)
}

fn bundled(world: &World, app: App, origin: &Origin, rke2: Versions) -> Release {
    let mut release = Release::new(app, origin, Install::Bundled);
    release.helm_chart = Some(("kube-system".into(), format!("rke2-{}", app.name().to_ascii_lowercase())));
    release.rke2_edition = true;
    release.versions = bundled_cilium(world.versions(Product::Kubernetes, rke2));
    release
}

/// A cluster whose nodes' configuration is not among the files. A HelmChartConfig still tells its chart.
pub fn draft_without_config(world: &World, mut plan: Plan, objects: &[Value]) -> Draft {
    if plan.platform.is_rancher() {
        let config = Layers::default();
        let server = Machine {
            name: "a server".into(),
            role: Role::Server,
            count: 1,
            origin: plan.origin.clone(),
            config,
        };
        plan.nodes.push(Node {
            certificate_names: Setting::unknown("tls-san"),
            ..node(world, plan.platform, &server)
        });
    }
    let mut draft = Draft::new(plan);
    let names = of_kind(objects, "HelmChartConfig").filter_map(|config| config.at("metadata.name"));
    for name in names.filter(|name| name.text().is_some_and(|name| name.starts_with("rke2-"))) {
        let app = name.text().and_then(App::named).filter(|app| app.is_cni());
        draft.releases.extend(app.map(|app| bundled(world, app, &name.origin, draft.plan.kubernetes)));
    }
    draft
}

pub fn draft(world: &World, platform: Platform, machines: &[Machine], versions: Versions) -> Draft {
    let Some(first) = machines.first() else { return Draft::new(Plan::new(platform, &Origin::Assumed)) };
    let mut plan = Plan::new(platform, &first.origin);
    plan.kubernetes = versions;
    plan.nodes = machines.iter().map(|machine| node(world, platform, machine)).collect();
    plan.machines = machines.to_vec();
    for machine in machines {
        plan.add(
            Subject::Rancher,
            machine.config.clone(),
            &machine.origin,
            world.versions(Product::Kubernetes, versions),
        );
    }
    // An agent's configuration tells nothing of the cluster.
    if first.role == Role::Agent {
        return Draft::new(plan);
    }
    read_cluster(world, &mut plan, &first.config);
    let mut draft = Draft::new(plan);
    choose_cni(world, &mut draft, &first.config);
    draft
}

/// The cluster-wide settings of a server's configuration.
pub fn read_cluster(world: &World, plan: &mut Plan, config: &Layers) {
    let product = plan.platform.name();
    let range = |key: &str, default: &str| {
        world.read(config, key).or(net::parse_range(default).into_iter().collect(), product)
    };
    plan.pods = range("cluster-cidr", "10.42.0.0/16");
    plan.services = range("service-cidr", "10.43.0.0/16");
    plan.dns = world.read(config, "cluster-dns");
    let (controller, kubelet) = (config.lookup("kube-controller-manager-arg"), config.lookup("kubelet-arg"));
    let prefix =
        flag(&controller, "node-cidr-mask-size-ipv4").or_else(|| flag(&controller, "node-cidr-mask-size"));
    plan.node_prefix = world.parse(&prefix).or(24, "Kubernetes");
    plan.max_pods = world.parse(&flag(&kubelet, "max-pods")).or(110, "the kubelet");
    plan.keep_kube_proxy = Some(config.lookup("disable-kube-proxy").set(false));
    plan.servicelb = match plan.platform {
        Platform::K3s => {
            let disabled: Setting<Vec<String>> = world.read(config, "disable");
            disabled.map(|names| !names.iter().any(|name| name == "servicelb")).or(true, product)
        }
        _ => world.read(config, "enable-servicelb"),
    };
    plan.add_ranges(
        flag(&controller, "node-cidr-mask-size-ipv6").or_else(|| flag(&controller, "node-cidr-mask-size")),
    );
    plan.kube_proxy =
        world.read::<bool>(config, "disable-kube-proxy").map(|disabled| !disabled).or(true, product);

    // The built-in cloud controller needs no pod network, so only another one matters.
    let provider = config.lookup("cloud-provider-name");
    if world.read::<bool>(config, "disable-cloud-controller").is_true() || !provider.is_unset() {
        plan.cloud = addons::external_cloud(&provider.or_else(|| flag(&kubelet, "cloud-provider")));
    }
}

pub fn node(world: &World, platform: Platform, machine: &Machine) -> Node {
    let config = &machine.config;
    let mut node = Node::new(&machine.name, machine.role);
    node.count = machine.count;
    let addresses = ["node-ip", "advertise-address", "node-external-ip"]
        .map(|key| world.read::<Vec<IpAddr>>(config, key));
    let all: Vec<IpAddr> = addresses.iter().flat_map(Setting::all).copied().collect();
    if let Some(main) = addresses[..2].iter().find(|addresses| !addresses.is_unset()) {
        node.addresses = main.map(|_| all);
    }
    node.taints = Taint::read_all(config.lookup("node-taint").get());
    node.joins = world.read(config, "server");
    node.certificate_names = world.read(config, "tls-san");
    let lists = config.trees().flat_map(Value::entries).filter(|entry| &*entry.key == "tls-san");
    let kept: HashSet<&str> = node.certificate_names.all().iter().map(String::as_str).collect();
    let is_kept = |name: &&Value| {
        name.text().map_or(!kept.is_empty(), |names| names.split([',', ' ']).any(|name| kept.contains(name)))
    };
    node.discarded_names =
        lists.flat_map(|list| list.value.one_or_many()).filter(|name| !is_kept(name)).cloned().collect();

    let port =
        |key: &str, default: u16| world.read::<u16>(config, key).or(default, platform.name()).get().copied();
    let is_bound =
        world.read::<IpAddr>(config, "bind-address").get().is_some_and(|address| !address.is_unspecified());
    node.loopback_ports = match (platform, machine.role) {
        (_, Role::Server) if is_bound || !world.read::<bool>(config, "disable-apiserver").is_off() => None,
        (Platform::Rke2, Role::Server) => port("https-listen-port", 6443).map(|api| vec![api]),
        // RKE2's agents keep `lb-server-port` for the supervisor, and the port below it for the API.
        (Platform::Rke2, Role::Agent) => {
            port("lb-server-port", 6444).map(|supervisor| vec![supervisor.saturating_sub(1)])
        }
        (Platform::K3s, Role::Server) => {
            port("https-listen-port", 6443).map(|api| vec![api, api.saturating_add(1)])
        }
        (Platform::K3s, Role::Agent) => port("lb-server-port", 6444).map(|balancer| vec![balancer]),
        _ => None,
    };
    node
}

fn choose_cni(world: &World, draft: &mut Draft, config: &Layers) {
    let plan = &mut draft.plan;
    match plan.platform {
        Platform::Rke2 => {
            let chosen = world.read::<Vec<String>>(config, "cni").or(vec!["canal".into()], "RKE2");
            let disabled: Setting<Vec<String>> = world.read(config, "disable");
            let is_disabled = |name: &str| disabled.all().contains(&format!("rke2-{name}"));
            let names: Vec<&str> = chosen
                .all()
                .iter()
                .map(String::as_str)
                .filter(|name| config::among(config::RKE2_CNIS, name))
                .take(2)
                .collect();
            if chosen.all().iter().any(|name| name == "multus") {
                plan.add(Subject::Multus, Layers::default(), &chosen.origin, Versions::ANY);
            }
            for app in names.iter().filter(|name| !is_disabled(name)).filter_map(|name| App::named(name)) {
                draft.releases.push(bundled(world, app, &chosen.origin, plan.kubernetes));
            }
            if names.iter().any(|name| is_disabled(name)) {
                plan.without_cni = Some(disabled.map(|_| "disables RKE2's own CNI".into()));
            } else if names == ["none"] {
                plan.without_cni = Some(chosen.map(|_| "RKE2 installs no CNI".into()));
            } else if disabled.is_unknown() && !chosen.is_written() {
                draft.releases.clear();
            }
        }
        Platform::K3s => {
            let backend = world.read::<String>(config, "flannel-backend").or("vxlan".into(), "k3s");

            match &backend.state {
                State::Known(name) if name == "none" => {
                    plan.without_cni = Some(backend.map(|_| "switches Flannel off".into()))
                }
                State::Known(_) => draft.releases.push(Release::new(
                    App::OtherCni("Flannel"),
                    &backend.origin,
                    Install::Bundled,
                )),
                _ => {}
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rke2_release_has_its_cilium() {
        for (rke2, cilium) in [
            ("v1.27.1+rke2r1", "1.13.0 to 1.13.x"),
            ("v1.27.16+rke2r1", "1.15.0 to 1.15.x"),
            ("v1.27.16+rke2r2", "1.16.0 to 1.16.x"),
            ("v1.33.4+rke2r1", "1.18.0 to 1.18.1"),
            ("v1.30", "1.15.0 to 1.18.1"),
            ("v1.40.0+rke2r1", "1.19.0 and later"),
        ] {
            assert_eq!(bundled_cilium(Versions::parse(rke2)).to_string(), cilium, "{rke2}");
        }
    }
}
