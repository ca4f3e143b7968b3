//! Puts what is installed in a cluster into its plan: CNIs, VIPs, the cloud controller and clients.

use std::collections::HashSet;

use super::helm_controller::{self, Delivery};
use super::{Draft, Release, balancer, cni, components, kube_vip, of_kind, release, workload};
use crate::limits;
use crate::net::Endpoint;
use crate::plan::{App, Cloud, Install, Plan, Runs, Vip};
use crate::setting::Setting;
use crate::taint::{self, Placement, Tolerations};
use crate::value::{Origin, Value};
use crate::world::World;

pub fn apply(world: &World, draft: Draft, found_releases: &[Release], found_objects: &[Value]) -> Plan {
    let Draft { mut plan, mut releases, objects: deployed, manifest_list } = draft;
    let objects: Vec<Value> = deployed.iter().chain(found_objects).cloned().collect();
    releases.extend(of_kind(&deployed, "HelmChart").filter_map(release::from_helm_chart));
    let is_configured =
        of_kind(&objects, "HelmChartConfig").any(|c| c.text_at("metadata.name").contains("cilium"));
    for found in found_releases.iter().filter(|release| helm_controller::is_applied(world, release)) {
        if releases.len() > limits::ADD_ONS {
            break;
        }
        let is_bare = matches!(found.install, Install::ByHand);
        match releases.iter_mut().find(|own| own.app == found.app && is_bare) {
            // Values on their own, beside a platform that installs that very chart, are meant for it.
            Some(own) if own.rke2_edition && !is_configured => own.values.extend(&found.values),
            Some(_) => {}
            None => releases.push(found.clone()),
        }
    }
    for config in of_kind(&deployed, "HelmChartConfig") {
        helm_controller::configure(world, &mut releases, config, Delivery::ByInstaller);
    }
    for config in of_kind(found_objects, "HelmChartConfig") {
        let delivery = manifest_list.as_ref().map_or(Delivery::AsWritten, Delivery::Unlisted);
        helm_controller::configure(world, &mut releases, config, delivery);
    }
    let rendered = workload::releases(&objects);
    let unseen: Vec<Release> =
        rendered.into_iter().filter(|r| releases.iter().all(|known| known.app != r.app)).collect();
    releases.extend(unseen);

    releases.truncate(limits::ADD_ONS);
    for release in &mut releases {
        release.values.extend(&release.overrides);
        release.facts.drain(..).for_each(|fact| world.observe(fact));
        add_release(world, &mut plan, release, &objects);
        components::add_release(&mut plan, release, &objects);
    }
    plan.vips.extend(
        objects.iter().filter_map(|object| kube_vip::from_workload(world, object)).take(limits::ADD_ONS),
    );
    plan.clients.extend(objects.iter().filter_map(|object| client(world, object)));
    add_service_vips(&mut plan, &objects);
    components::add_objects(&mut plan, &objects);
    plan.objects = objects;
    plan.balancer = balancer::read(&plan, &releases);
    plan
}

fn add_release(world: &World, plan: &mut Plan, release: &Release, objects: &[Value]) {
    match release.app {
        App::KubeVip => plan.vips.extend(kube_vip::from_release(world, release)),
        App::BootlaceVip | App::KubeVipProvider | App::MetalLb | App::Multus | App::Istio | App::IstioCni => {
        }
        App::CloudController => {
            if let Some(cloud) = &mut plan.cloud {
                *cloud = cloud_controller(world, release, cloud);
            }
        }
        _ => {
            plan.vips.extend(cni::bootlace_vip(world, release));
            let cni = cni::read(world, plan, release, objects);
            plan.cnis.push(cni);
        }
    }
}

/// What the chart of Hetzner's cloud controller tolerates. Not among it: a node that is not Ready yet.
pub const HCLOUD_TOLERATIONS: [&str; 4] =
    [taint::UNINITIALIZED, taint::CRITICAL_ADDONS, taint::MASTER, taint::CONTROL_PLANE];

fn cloud_controller(world: &World, release: &Release, known: &Cloud) -> Cloud {
    let is_hetzner = release.origin.span().is_some_and(|chart| chart.text().contains("hcloud"));
    let tolerations = match (release.rendered, is_hetzner) {
        (true, _) => world.read(&release.values, "tolerations").or(Tolerations::default(), "its manifest"),
        (false, true) => {
            let more =
                world.read(&release.values, "additionalTolerations").or(Tolerations::default(), "its chart");
            more.map(|more| Tolerations::of(&HCLOUD_TOLERATIONS).and(more))
        }
        (false, false) => {
            world.read(&release.values, "tolerations").or_else(|| known.placement.tolerations.clone())
        }
    };
    Cloud {
        origin: release.origin.clone(),
        install: release.install.clone(),
        certain: release.rendered || is_hetzner || tolerations.is_written(),
        placement: Placement { tolerations, servers_only: false },
    }
}

/// The server of a kubeconfig's current context, unless the file opts out of checking its name.
fn client(world: &World, kubeconfig: &Value) -> Option<Setting<Endpoint>> {
    let named =
        |list: &str, name: &str| kubeconfig.items_at(list).iter().find(|item| item.text_at("name") == name);
    let current = named("contexts", kubeconfig.text_at("current-context"));
    let cluster = match (current, kubeconfig.items_at("clusters")) {
        _ if kubeconfig.text_at("kind") != "Config" => return None,
        (Some(context), _) => named("clusters", context.text_at("context.cluster"))?,
        (None, [only]) => only,
        _ => return None,
    };
    let cluster = cluster.get("cluster")?;
    let unchecked = cluster.at("insecure-skip-tls-verify").and_then(Value::flag) == Some(true);
    let server: Setting<Endpoint> = world.read(cluster, "server");
    // A path means a proxy such as Rancher's, which has its own certificate.
    let proxied = cluster.text_at("server").trim_end_matches('/').matches('/').count() > 2;
    (!unchecked && !proxied && cluster.at("tls-server-name").is_none() && !server.get()?.is_loopback())
        .then_some(server)
}

/// A LoadBalancer Service that asks for an address holds it only once pods and Services work.
fn add_service_vips(plan: &mut Plan, objects: &[Value]) {
    // Only one that something dials can be part of a loop.
    let dialled = plan.cnis.iter().map(|cni| &cni.api_host).chain(plan.nodes.iter().map(|node| &node.joins));
    let mut dialled: HashSet<String> =
        dialled.filter_map(|endpoint| Some(endpoint.get()?.host.clone())).collect();
    for service in
        of_kind(objects, "Service").filter(|service| service.text_at("spec.type") == "LoadBalancer")
    {
        let annotations = service.at("metadata.annotations").map_or(&[][..], Value::entries).iter();
        let asked = annotations
            .filter(|a| a.key.ends_with("loadBalancerIPs") || a.key.ends_with("ips"))
            .map(|a| &a.value);
        for value in asked.chain(service.at("spec.loadBalancerIP")) {
            let Some(address) = value.text().and_then(Endpoint::parse) else { continue };
            if dialled.remove(&address.host) && plan.node_at(&address).is_none() {
                let address = Setting::known("loadBalancerIP", address, &value.origin);
                plan.vips.push(Vip::new("the load balancer", address, Runs::AsService));
            }
        }
    }
}

pub fn external_cloud(provider: &Setting<Value>) -> Option<Cloud> {
    (provider.get()?.text()? == "external").then(|| unseen_cloud(&provider.origin))
}

/// A cloud controller of which nothing is known but that it is needed.
pub fn unseen_cloud(origin: &Origin) -> Cloud {
    let placement = Placement::tolerating(&HCLOUD_TOLERATIONS, "the usual charts");
    Cloud { origin: origin.clone(), install: Install::ByHand, placement, certain: false }
}
