//! Talos: machine configs, patches, and talhelper.

mod documents;
mod group;

use std::net::IpAddr;

use super::{Draft, Release, addons, command};
use crate::net::{self, Endpoint};
use crate::plan::{App, Install, Node, Plan, Role, Runs, Vip};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup, Setting, State};
use crate::syntax::embedded;
use crate::value::Value;
use crate::version::Versions;
use crate::world::World;
pub use group::{Cluster, clusters};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub fn is_document(document: &Value) -> bool {
    documents::is_talhelper(document) || documents::as_patch(document).is_some()
}

pub fn draft(world: &World, cluster: &Cluster) -> Draft {
    let mut config = match cluster.is_generated {
        true => Layers::defaults(
            "Talos",
            &[
                ("machine.features.kubePrism.enabled", "true"),
                ("machine.features.hostDNS.forwardKubeDNSToHost", "true"),
            ],
        ),
        false => Layers::default(),
    };
    config.push(cluster.config.clone());
    if let Some(label) = cluster.config.at("machine.nodeLabels").and_then(|labels| labels.entry(EXCLUDED)) {
        let origin = label
            .slot
            .as_ref()
            .map_or(label.value.origin.clone(), |slot| crate::value::Origin::Written(slot.key.clone()));
        config.pass(
            "excluded-from-load-balancers",
            Setting::known(EXCLUDED, Value::string("true", &origin), &origin),
        );
    }

    let mut plan = Plan::new(Platform::Talos, &cluster.origin);
    let range = |path: &str, default: &str| {
        world.read(&config, path).or(net::parse_range(default).into_iter().collect(), "Talos")
    };
    plan.pods = range("cluster.network.podSubnets", "10.244.0.0/16");
    plan.services = range("cluster.network.serviceSubnets", "10.96.0.0/12");
    plan.dns = world.read(&config, "machine.kubelet.clusterDNS");
    // Nothing says that two patches in one folder are applied together.
    if cluster.is_generated
        && !cluster.lists_all_nodes
        && plan.services.is_written()
        && plan.dns.origin.path() != plan.services.origin.path()
    {
        plan.dns = plan.dns.with(State::Unset);
    }
    plan.endpoint = world.read(&config, "cluster.controlPlane.endpoint");
    let image = cluster.config.text_at("cluster.apiServer.image").rsplit(':').next().unwrap_or("");
    plan.kubernetes =
        Versions::of_tag(cluster.config.at("kubernetesVersion").and_then(Value::text).unwrap_or(image));
    let mask =
        |name: &str| config.lookup(&format!("cluster.controllerManager.extraArgs.node-cidr-mask-size{name}"));
    plan.node_prefix = world.parse(&mask("-ipv4").or_else(|| mask(""))).or(24, "Kubernetes");
    plan.add_ranges(mask("-ipv6").or_else(|| mask("")));
    let disabled: Setting<bool> = world.read(&config, "cluster.proxy.disabled");
    plan.kube_proxy = disabled.map(|disabled| !disabled).or(true, "Talos");
    plan.keep_kube_proxy = Some(disabled.set(false));
    let cloud: Setting<bool> = world.read(&config, "cluster.externalCloudProvider.enabled");
    plan.cloud = cloud.is_true().then(|| addons::unseen_cloud(&cloud.origin));
    plan.all_nodes_known = cluster.lists_all_nodes;
    let prism = kube_prism(world, &config);
    let api =
        world.read::<u16>(&config, "cluster.controlPlane.localAPIServerPort").get().copied().unwrap_or(6443);
    plan.nodes =
        cluster.nodes.iter().map(|(role, entry)| node(*role, entry, api, prism.as_deref())).collect();
    let interfaces = cluster.config.items_at("machine.network.interfaces").iter();
    let vip =
        interfaces.map(|interface| world.read::<Endpoint>(interface, "vip.ip")).find(|vip| !vip.is_unset());
    plan.vips.extend(vip.map(|address| Vip::new("Talos", address, Runs::OnHost)));

    let mut draft = Draft::new(plan);
    let manifests = cluster
        .config
        .items_at("cluster.inlineManifests")
        .iter()
        .filter_map(|manifest| manifest.at("contents"));
    draft.objects = manifests
        .flat_map(|text| embedded::documents(text).unwrap_or_default())
        .filter(Value::is_map)
        .collect();
    choose_cni(world, &mut draft, &config);
    draft.plan.add(Subject::Talos, config, &cluster.origin, Versions::ANY);
    draft
}

/// The port of the balancer on each node's loopback: none if it is off, and `None` if that is not known.
fn kube_prism(world: &World, config: &Layers) -> Option<Vec<u16>> {
    let port = world.read::<u16>(config, "machine.features.kubePrism.port").or(7445, "Talos");
    match world.read::<bool>(config, "machine.features.kubePrism.enabled").get()? {
        true => Some(vec![*port.get()?]),
        false => Some(Vec::new()),
    }
}

fn node(role: Role, entry: &Value, api: u16, prism: Option<&[u16]>) -> Node {
    let unnamed = if role == Role::Server { "the control plane" } else { "a worker" };
    let mut node = Node::new(entry.at("hostname").and_then(Value::text).unwrap_or(unnamed), role);
    // talhelper takes names here too.
    node.addresses = entry
        .lookup("ipAddress")
        .derive(|address| address.text()?.parse::<IpAddr>().ok().map(|address| vec![address]));
    node.loopback_ports = prism.map(|prism| {
        (role == Role::Server).then_some(api).into_iter().chain(prism.iter().copied()).collect()
    });
    node
}

fn choose_cni(world: &World, draft: &mut Draft, config: &Layers) {
    let default = if config.lookup("cluster.network.typed").is_written() { "none" } else { "flannel" };
    let name = world.read::<String>(config, "cluster.network.cni.name").or(default.into(), "Talos");
    if name.is("flannel") {
        draft.releases.push(Release::new(App::OtherCni("Flannel"), &name.origin, Install::Bundled));
    } else if name.is("custom") {
        let mut effects = command::Effects::default();
        for url in config.lookup("cluster.network.cni.urls").get().map_or(&[][..], Value::items) {
            command::published_manifest(url, &mut effects);
        }
        draft.releases.extend(effects.releases);
        draft.objects.extend(effects.documents);
    } else if name.is("none")
        && config.lookup("cluster.extraManifests").is_unset()
        && config.lookup("cluster.inlineManifests").is_unset()
    {
        draft.plan.without_cni = Some(name.map(|_| "Talos installs no CNI".into()));
    }
}
