//! kube-vip, whose mounted files decide how it reaches the API, and Bootlace's static VIP pod.

use super::{Release, workload};
use crate::net::Endpoint;
use crate::plan::{App, Install, Runs, Vip, VipApi};
use crate::setting::{Layers, Lookup, Setting};
use crate::taint::{self, Placement, Tolerations};
use crate::value::{Origin, Value};
use crate::world::World;

const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";

pub fn from_workload(world: &World, object: &Value) -> Option<Vip> {
    let (spec, container) = (workload::pod_spec(object)?, workload::main_container(object)?);
    // A DaemonSet's own pods say nothing that the DaemonSet does not.
    if object.items_at("metadata.ownerReferences").iter().any(|owner| owner.text_at("kind") != "Node") {
        return None;
    }
    let is_static = object.text_at("kind") == "Pod";
    match workload::app(object)? {
        App::BootlaceVip => {
            let address = world.parse(&workload::argument(container, "address"));
            let runs = if is_static { Runs::OnHost } else { Runs::Pod(placement(world, spec, &[])) };
            Some(Vip::new(App::BootlaceVip.name(), address, runs))
        }
        App::KubeVip => {
            let variables = container.items_at("env").iter().filter_map(|variable| {
                let name = variable.at("name")?.text()?;
                Some((name, workload::variable(variable).get()?.clone()))
            });
            let mut settings = Layers::of(Value::map(variables, &container.origin));
            if container.at("envFrom").is_some() {
                settings = settings.incomplete(&container.origin_at("envFrom"));
            }
            let runs = if is_static { Runs::OnHost } else { Runs::Pod(placement(world, spec, &[])) };
            Some(Vip {
                versions: workload::versions(container),
                ..read(world, settings, runs, spec, container, &container.origin_at("image"))
            })
        }
        _ => None,
    }
}

/// kube-vip's own chart, whose values hold the parts of a pod spec side by side.
pub fn from_release(world: &World, release: &Release) -> Option<Vip> {
    let mut settings = match release.rendered {
        true => Layers::default(),
        false => Layers::defaults("kube-vip's chart", &[("vip_arp", "true"), ("svc_enable", "true")]),
    };
    release.values.trees().filter_map(|tree| tree.at("env")).for_each(|env| settings.push(env.clone()));
    settings.pass("address", release.values.lookup("config.address"));
    if matches!(release.install, Install::Bundled) {
        // `kube-vip manifest pod` writes the mounts and the alias that lead to the node's own API server.
        let vip = read(
            world,
            settings,
            Runs::OnHost,
            &Value::unknown("it is generated", &release.origin),
            &Value::list([], &release.origin),
            &release.origin,
        );
        return Some(vip);
    }
    let keys = ["volumes", "volumeMounts", "hostAliases", "tolerations"];
    let spec = Value::map(
        keys.iter().filter_map(|key| Some((*key, release.values.lookup(key).get()?.clone()))),
        &release.origin,
    );
    let runs = Runs::Pod(placement(world, &spec, &[taint::CONTROL_PLANE]));
    Some(Vip {
        install: release.install.clone(),
        ..read(world, settings, runs, &spec, &spec, &release.origin)
    })
}

fn placement(world: &World, spec: &Value, default: &[&str]) -> Placement {
    let tolerations = world.read(spec, "tolerations").or(Tolerations::of(default), "kube-vip");
    Placement { tolerations, servers_only: true }
}

fn read(
    world: &World,
    settings: Layers,
    runs: Runs,
    spec: &Value,
    container: &Value,
    origin: &Origin,
) -> Vip {
    let address =
        world.read::<Endpoint>(&settings, "address").or_else(|| world.read(&settings, "vip_address"));
    let on = |name: &str| world.read::<bool>(&settings, name);
    let dialled = |name: &str| Some(world.read::<Endpoint>(&settings, name)).filter(|host| !host.is_unset());

    let mounted_at = |paths: &[&str]| {
        let mount = container
            .items_at("volumeMounts")
            .iter()
            .find(|mount| paths.contains(&mount.text_at("mountPath")))?;
        spec.items_at("volumes").iter().find(|volume| volume.text_at("name") == mount.text_at("name"))
    };
    let kubeconfig = mounted_at(&[ADMIN_CONF, "/etc/kubernetes", "/etc/kubernetes/"]);
    let mut aliases = spec.items_at("hostAliases").iter().flat_map(|alias| alias.items_at("hostnames"));
    let api = match kubeconfig {
        _ if dialled("k8s_config_file").is_some()
            || settings.lookup("vip_leaderelectiontype").is_written() =>
        {
            VipApi::Local
        }
        Some(_) if dialled("kubernetes_addr").is_some() => {
            dialled("kubernetes_addr").map_or(VipApi::Local, VipApi::Dials)
        }
        Some(volume) if on("cp_enable").is_true() && on("cp_detect").is_off() => {
            let has_alias = aliases.any(|name| name.text().is_none_or(|name| name == "kubernetes"));
            if has_alias { VipApi::Local } else { VipApi::MissingAlias(volume.origin_at("hostPath.path")) }
        }
        Some(_) => VipApi::Local,
        None if mounted_at(&["/.kube/config", "/root/.kube/config"]).is_some()
            || spec.why_unknown().is_some() =>
        {
            VipApi::Local
        }
        None => dialled("KUBERNETES_SERVICE_HOST").map_or(VipApi::ClusterIp(origin.clone()), VipApi::Dials),
    };
    let host_path = kubeconfig.map(|volume| world.read::<String>(volume, "hostPath.path"));
    // Without `cp_enable` it announces Services only, whatever address it is given.
    let address = if on("cp_enable").is_off() { Setting::unset("address") } else { address };
    Vip {
        install: Install::ByHand,
        api,
        admin_conf: host_path.filter(|path| path.is(ADMIN_CONF)),
        values: settings,
        ..Vip::new("kube-vip", address, runs)
    }
}
