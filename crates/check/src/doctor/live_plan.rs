//! The plan of a cluster that exists, from its objects.

use std::net::IpAddr;

use super::health::Health;
use super::{Snapshot, intent};
use crate::net;
use crate::plan::Machine;
use crate::plan::{Node, Plan, Role};
use crate::platform::Platform;
use crate::read::rancher;
use crate::read::{Draft, addons, kubeadm, of_kind, release, workload};
use crate::setting::{Layers, Lookup, Setting};
use crate::syntax::embedded;
use crate::taint::{self, Taint};
use crate::value::{Origin, Value};
use crate::version::Versions;
use crate::world::World;

pub fn read(world: &World, snapshot: &Snapshot, health: &Health) -> Plan {
    let objects = &snapshot.objects;
    let mut nodes: Vec<&Value> = of_kind(objects, "Node").collect();
    nodes.sort_by_key(|node| (role(node) != Role::Server, node.text_at("metadata.name")));
    nodes.dedup_by_key(|node| node.text_at("metadata.name"));
    let version = nodes.first().map_or("", |node| node.text_at("status.nodeInfo.kubeletVersion"));
    let kubeadm = workload::named(objects, "ConfigMap", "kubeadm-config")
        .and_then(|map| embedded::document(map.at("data.ClusterConfiguration")?).ok());
    let annotated = |key: &str| nodes.iter().any(|node| annotation(node, key).is_some());
    let platform = match () {
        () if version.contains("rke2") || annotated("rke2.io/node-args") => Platform::Rke2,
        () if version.contains("k3s") || annotated("k3s.io/node-args") => Platform::K3s,
        () if nodes.iter().any(|node| node.text_at("status.nodeInfo.osImage").starts_with("Talos")) => {
            Platform::Talos
        }
        () if kubeadm.is_some() => Platform::Kubeadm,
        () => rancher::platform_of_objects(objects),
    };
    let origin = nodes
        .first()
        .copied()
        .or(objects.first())
        .map_or(Origin::Assumed, |object| object.origin_at("metadata.name"));
    let mut plan = Plan::new(platform, &origin);
    plan.kubernetes = Versions::parse(version);
    plan.all_nodes_known = snapshot.is_listed("Node");
    plan.built = health.has_ready_node;
    plan.kube_proxy = kube_proxy(snapshot, platform);
    let server_flags = nodes.first().filter(|node| role(node) == Role::Server).and_then(|node| flags(node));
    if let Some(config) = &kubeadm {
        kubeadm::read_cluster(world, &mut plan, config);
    } else if let Some(config) = server_flags {
        rancher::read_cluster(world, &mut plan, &Layers::of(config));
    }
    read_ranges(world, &mut plan, objects);
    plan.nodes = nodes.iter().map(|object| node(world, &plan, object, kubeadm.as_ref())).collect();
    let taints = nodes.iter().flat_map(|node| Taint::read_all(node.at("spec.taints")));
    plan.cloud = taints
        .into_iter()
        .find(|taint| taint.key == taint::UNINITIALIZED)
        .map(|taint| addons::unseen_cloud(&taint.origin));

    // A chart counts by its values only until its workload exists; then the workload tells what is true.
    let running = workload::releases(objects);
    let mut charts: Vec<_> = of_kind(objects, "HelmChart").filter_map(release::from_helm_chart).collect();
    charts.retain(|chart| running.iter().all(|release| release.app != chart.app));
    let mut plan = Draft::new(plan).finish(world, &charts, objects);
    plan.cnis.iter_mut().for_each(|cni| intent::compare(world, objects, cni));
    plan
}

fn annotation<'a>(node: &'a Value, key: &str) -> Option<&'a Value> {
    node.at("metadata.annotations")?.get(key)
}

fn role(node: &Value) -> Role {
    let is_server = [taint::CONTROL_PLANE, taint::MASTER]
        .iter()
        .any(|label| node.at("metadata.labels").is_some_and(|all| all.entry(label).is_some()));
    if is_server { Role::Server } else { Role::Agent }
}

/// RKE2 and k3s publish each node's command line, which is its `config.yaml` in another form.
fn flags(node: &Value) -> Option<Value> {
    let written = annotation(node, "rke2.io/node-args").or(annotation(node, "k3s.io/node-args"))?;
    // `describe` cuts long annotations short, and what is cut off is then not known.
    let words: Vec<String> = serde_json::from_str(written.text()?).ok()?;
    let mut flags: Vec<(&str, Vec<Value>)> = Vec::new();
    for (n, word) in words.iter().enumerate() {
        let Some(flag) = word.strip_prefix("--") else { continue };
        let next = words.get(n + 1).filter(|next| !next.starts_with("--")).map_or("true", String::as_str);
        let (name, text) = flag.split_once('=').unwrap_or((flag, next));
        let place = written
            .origin
            .span()
            .and_then(|span| Some(span.part(span.text().find(word.as_str()).map(|at| at..at + word.len())?)));
        let value = Value::string(text, &place.map_or(written.origin.clone(), Origin::Written));
        match flags.iter_mut().find(|(known, _)| *known == name) {
            Some((_, values)) => values.push(value),
            None => flags.push((name, vec![value])),
        }
    }
    let joined = |(name, values): (_, Vec<Value>)| {
        (
            name,
            if let [only] = &values[..] {
                only.clone()
            } else {
                Value::list(values.clone(), &values[0].origin)
            },
        )
    };
    Some(Value::map(flags.into_iter().map(joined), &written.origin))
}

fn kube_proxy(snapshot: &Snapshot, platform: Platform) -> Setting<bool> {
    let runs = |object: &&Value| match object.text_at("kind") {
        "DaemonSet" => {
            object.text_at("metadata.name") == "kube-proxy"
                && object.text_at("status.desiredNumberScheduled") != "0"
        }
        kind => kind == "Pod" && object.text_at("metadata.name").starts_with("kube-proxy"),
    };
    let described = |pod: &Value| pod.at("status").is_none();
    let lists_pods = snapshot.is_listed("Pod") || of_kind(&snapshot.objects, "Pod").any(described);
    match (snapshot.objects.iter().find(runs), platform) {
        (Some(object), _) => Setting::known("kube-proxy", true, &object.origin_at("metadata.name")),
        // k3s runs it inside its own process, and RKE2 as a static pod.
        (None, Platform::K3s) => Setting::unknown("kube-proxy"),
        (None, _) if lists_pods || (platform != Platform::Rke2 && snapshot.is_listed("DaemonSet")) => {
            Setting::known(
                "kube-proxy",
                false,
                &Origin::Seen("the cluster has no pod or DaemonSet of that name"),
            )
        }
        (None, _) => Setting::unknown("kube-proxy"),
    }
}

/// What the control plane really runs with beats what its configuration says.
fn read_ranges(world: &World, plan: &mut Plan, objects: &[Value]) {
    let flag = |component: &str, name: &str| {
        let pod = of_kind(objects, "Pod").find(|pod| pod.text_at("metadata.name").starts_with(component));
        pod.and_then(workload::main_container)
            .map_or(Setting::unset(name), |container| workload::argument(container, name))
    };
    let declared = workload::named(objects, "ServiceCIDR", "kubernetes")
        .map_or(Setting::unset("cidrs"), |object| object.lookup("spec.cidrs"));
    plan.services = world
        .parse(&declared.or_else(|| flag("kube-apiserver", "service-cluster-ip-range")))
        .or_else(|| plan.services.clone());
    plan.pods = world.parse(&flag("kube-controller-manager", "cluster-cidr")).or_else(|| plan.pods.clone());
    if plan.services.is_unset() {
        plan.services = Setting::unknown("the Service range");
    }
    let service = workload::named(objects, "Service", "kubernetes");
    plan.api_service = service.and_then(|service| service.text_at("spec.clusterIP").parse().ok());
}

fn node(world: &World, plan: &Plan, object: &Value, kubeadm: Option<&Value>) -> Node {
    let (name, role, flags) = (object.text_at("metadata.name"), role(object), flags(object));
    let mut node = Node::new(name, role);
    if plan.platform.is_rancher() {
        let config = flags.clone().map(Layers::of).unwrap_or_default();
        node = rancher::node(
            world,
            plan.platform,
            &Machine { name: name.to_owned(), role, count: 1, origin: object.origin.clone(), config },
        );
    }
    node.certificate_names = match (kubeadm, flags) {
        (Some(config), _) => world.read(config, "apiServer.certSANs"),
        (None, Some(_)) => node.certificate_names,
        (None, None) => Setting::unknown("tls-san"),
    };
    if kubeadm.is_some() {
        node.joins = plan.endpoint.clone();
    }
    let addresses: Vec<(IpAddr, &Value)> = object
        .items_at("status.addresses")
        .iter()
        .filter_map(|entry| {
            let address = entry.at("address")?;
            Some((address.text()?.parse().ok()?, address))
        })
        .collect();
    if let Some((_, first)) = addresses.first() {
        node.addresses =
            Setting::known("address", addresses.iter().map(|(address, _)| *address).collect(), &first.origin);
    }
    // The simulation adds the taints that come and go by itself.
    node.taints = Taint::read_all(object.at("spec.taints"));
    node.taints
        .retain(|taint| !taint.key.starts_with("node.kubernetes.io/") && taint.key != taint::UNINITIALIZED);
    node.block = object.lookup("spec.podCIDR").derive(|block| net::parse_range(block.text()?));
    node
}
