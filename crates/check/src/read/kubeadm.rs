//! kubeadm's configuration documents.

use std::net::IpAddr;

use super::{Draft, addons, of_kind};
use crate::plan::{Node, Plan, Role};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::Layers;
use crate::setting::{Lookup, Setting};
use crate::taint::{self, Taint};
use crate::value::{Origin, Value};
use crate::version::{Product, Versions};
use crate::world::World;
use crate::{net, read::workload};

/// The kind of the object that stands for the flags of a `kubeadm init --config`.
pub const INIT_FLAGS: &str = "KubeadmInitFlags";

/// A flag in `extraArgs`, which is a map up to v1beta3 and a list from v1beta4.
fn extra_argument(document: &Value, path: &str, name: &str) -> Setting<Value> {
    match document.at(path) {
        Some(map) if map.is_map() => map.lookup(name),
        list => workload::env(list, name),
    }
}

/// The cluster-wide settings of a ClusterConfiguration.
pub fn read_cluster(world: &World, plan: &mut Plan, config: &Value) {
    plan.kubernetes = Versions::parse(config.text_at("kubernetesVersion").trim_start_matches("stable-"));
    plan.pods = world.read(config, "networking.podSubnet");
    plan.services = world
        .read(config, "networking.serviceSubnet")
        .or(net::parse_range("10.96.0.0/12").into_iter().collect(), "kubeadm");
    plan.endpoint = world.read(config, "controlPlaneEndpoint");
    let controller = |name: &str| extra_argument(config, "controllerManager.extraArgs", name);
    let prefix =
        world.parse(&controller("node-cidr-mask-size-ipv4").or_else(|| controller("node-cidr-mask-size")));
    plan.node_prefix = prefix.or(24, "Kubernetes");
    plan.pods = plan.pods.clone().or_else(|| world.parse(&controller("cluster-cidr")));
    plan.add_ranges(controller("node-cidr-mask-size-ipv6").or_else(|| controller("node-cidr-mask-size")));
}

pub fn draft(world: &World, config: &Value, objects: &[Value]) -> Draft {
    let mut plan = Plan::new(Platform::Kubeadm, &config.origin_at("kind"));
    read_cluster(world, &mut plan, config);
    let init = of_kind(objects, "InitConfiguration").next().unwrap_or(config);

    let skipped = of_kind(objects, INIT_FLAGS)
        .chain([init])
        .flat_map(|document| document.items_at("skipPhases"))
        .find(|phase| matches!(phase.text(), Some("addon/kube-proxy" | "addon" | "addon/all")));
    plan.kube_proxy = match skipped {
        Some(phase) => Setting::known("skipPhases", false, &phase.origin),
        None if init.at("skipPhases").and_then(crate::setting::why_unknown).is_some() => {
            Setting::unknown("skipPhases")
        }
        None => world.read::<bool>(config, "proxy.disabled").map(|disabled| !disabled).or(true, "kubeadm"),
    };
    plan.keep_kube_proxy = skipped.is_none().then(|| config.lookup("proxy.disabled").set(false));
    plan.add(
        Subject::Kubeadm,
        judged(config, init, objects),
        &plan.origin.clone(),
        world.versions(Product::Kubernetes, plan.kubernetes),
    );
    plan.without_cni = Some(Setting::known("kubeadm", "ships no CNI".into(), &plan.origin));

    let documents = [init].into_iter().chain(of_kind(objects, "JoinConfiguration"));
    for (n, document) in documents.enumerate() {
        let kubelet = |name: &str| extra_argument(document, "nodeRegistration.kubeletExtraArgs", name);
        plan.cloud = plan.cloud.or_else(|| addons::external_cloud(&kubelet("cloud-provider")));
        plan.max_pods = world.parse(&kubelet("max-pods")).or_else(|| plan.max_pods.clone());
        plan.dns = world.parse(&kubelet("cluster-dns")).or_else(|| plan.dns.clone());
        let mut node = node(world, document, n == 0, &plan);
        node.addresses = node.addresses.or_else(|| world.parse(&kubelet("node-ip")));
        node.certificate_names = world.read(config, "apiServer.certSANs");
        plan.nodes.push(node);
    }
    for kubelet in of_kind(objects, "KubeletConfiguration") {
        plan.dns = world.read(kubelet, "clusterDNS").or_else(|| plan.dns.clone());
        plan.max_pods = world.read(kubelet, "maxPods").or_else(|| plan.max_pods.clone());
    }
    Draft::new(plan)
}

/// The ClusterConfiguration, with what the table of refusals needs from lists and from the other documents.
fn judged(config: &Value, init: &Value, objects: &[Value]) -> Layers {
    let mut values = Layers::of(config.clone());
    let advertised = init.lookup("localAPIEndpoint.advertiseAddress");
    if !matches!(advertised.get().and_then(Value::text), Some("0.0.0.0" | "::")) {
        values.pass("advertiseAddress", advertised);
    }
    values.pass(
        "node-cidr-mask-size",
        extra_argument(config, "controllerManager.extraArgs", "node-cidr-mask-size"),
    );
    for arguments in ["apiServer", "controllerManager", "scheduler"]
        .map(|part| config.lookup(&format!("{part}.extraArgs")))
    {
        if arguments.get().is_some_and(Value::is_map) {
            values.pass("extra-args-as-map", arguments);
        }
    }
    for join in of_kind(objects, "JoinConfiguration") {
        values.pass("joining-server", join.lookup("controlPlane"));
    }
    values
}

fn node(world: &World, document: &Value, is_first: bool, plan: &Plan) -> Node {
    let role = if is_first || document.get("controlPlane").is_some() { Role::Server } else { Role::Agent };
    let file = document.origin.span().map_or("", |span| span.source.name.as_str());
    let name = document.at("nodeRegistration.name").and_then(Value::text);
    let unnamed = || if is_first { "the first server".to_owned() } else { format!("the node of {file}") };
    let mut node = Node::new(&name.map_or_else(unnamed, str::to_owned), role);
    let local = if is_first { "localAPIEndpoint" } else { "controlPlane.localAPIEndpoint" };
    let addresses: Setting<Vec<IpAddr>> = world.read(document, &format!("{local}.advertiseAddress"));
    node.addresses =
        addresses.map(|all| all.iter().copied().filter(|a| !a.is_unspecified()).collect()).unset_if_empty();
    node.joins = match is_first {
        true => plan.endpoint.clone(),
        false => world
            .read(document, "discovery.bootstrapToken.apiServerEndpoint")
            .or_else(|| plan.endpoint.clone()),
    };
    node.taints = match document.at("nodeRegistration.taints") {
        None if role == Role::Server => {
            vec![Taint::no_schedule(taint::CONTROL_PLANE, &Origin::default_of("kubeadm"))]
        }
        taints => Taint::read_all(taints),
    };
    // An endpoint on loopback means that the user runs a load balancer on every node.
    let has_local_balancer =
        plan.endpoint.is_unknown() || plan.endpoint.get().is_some_and(|e| e.is_loopback());
    node.loopback_ports = match role {
        _ if has_local_balancer => None,
        Role::Server => world
            .read(document, &format!("{local}.bindPort"))
            .or(6443, "kubeadm")
            .get()
            .map(|port| vec![*port]),
        Role::Agent => Some(Vec::new()),
    };
    node
}
