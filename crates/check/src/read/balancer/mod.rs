//! Fills the [`Balancer`] from whichever load balancers a cluster has.

mod cilium;
mod fields;
mod kube_vip;
mod metallb;

use super::{Release, of_kind, workload};
use crate::balancer::Balancer;
use crate::limits;
use crate::plan::{App, Plan};
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup};
use crate::syntax::embedded;
use crate::value::{Origin, Value};

/// The annotations by which a Service asks for addresses.
const REQUESTS: [&str; 6] = [
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "kube-vip.io/loadbalancerIPs",
    "bootlace.io/load-balancer-ips",
];

pub fn read(plan: &Plan, releases: &[Release]) -> Balancer {
    let (mut balancer, objects) = (Balancer::default(), &plan.objects);
    let values_of =
        |app: App| releases.iter().filter(move |release| release.app == app).map(|release| &release.values);
    let setting = |app: App, path: &str| {
        values_of(app).find_map(|values| values.lookup(path).get().filter(|value| value.is_on()).cloned())
    };
    cilium::read(&mut balancer, objects, values_of(App::Cilium).next());

    metallb::read(&mut balancer, objects);
    let old = of_kind(objects, "ConfigMap")
        .find(|map| workload::is_metallb_config(map))
        .and_then(|map| map.at("data.config").cloned());
    if let Some(config) = old
        .or_else(|| setting(App::MetalLb, "configInline"))
        .and_then(|config| embedded::document(&config).ok())
    {
        metallb::read_old_config(&mut balancer, &config);
    }
    if let Some(kubespray) = plan.component(Subject::Kubespray).map(|component| &component.values)
        && kubespray.lookup("metallb_enabled").get().is_some_and(Value::is_on)
        && let Some(config) = kubespray.lookup("metallb_config").get()
    {
        metallb::read_kubespray(&mut balancer, config);
    }
    balancer
        .classes
        .extend(setting(App::MetalLb, "loadBalancerClass").and_then(|class| Some(class.text()?.to_owned())));

    let instances: Vec<&Layers> =
        plan.vips.iter().filter(|vip| vip.holder == App::KubeVip.name()).map(|vip| &vip.values).collect();
    let by_role: Vec<Value> =
        instances.iter().filter_map(|settings| settings.lookup("range-global").get().cloned()).collect();
    let data = workload::named(objects, "ConfigMap", "kubevip")
        .and_then(|map| map.at("data").cloned())
        .or_else(|| setting(App::KubeVipProvider, "cm.data"));
    let ranges = data.iter().flat_map(Value::entries).map(|entry| (&*entry.key, &entry.value));
    kube_vip::read(
        &mut balancer,
        &instances,
        &ranges.chain(by_role.iter().map(|range| ("range-global", range))).collect::<Vec<_>>(),
    );

    for service in
        of_kind(objects, "Service").filter(|service| service.text_at("spec.type") == "LoadBalancer")
    {
        let asked = REQUESTS
            .iter()
            .filter_map(|key| service.at("metadata.annotations")?.get(key))
            .chain(service.at("spec.loadBalancerIP"));
        let addresses = asked.flat_map(|list| {
            list.text().unwrap_or("").split(',').map(|address| Value::string(address.trim(), &list.origin))
        });
        balancer.pins.extend(addresses.map(|address| (service.text_at("metadata.name").to_owned(), address)));
    }
    let unread = past_the_limit(&balancer, objects);
    balancer.leftovers.extend(unread.map(|origin| {
        (format!("pools, addresses or peers past the first {}, if there are more", limits::ADD_ONS), origin)
    }));
    balancer.peers.truncate(limits::ADD_ONS);
    balancer
}

fn past_the_limit(balancer: &Balancer, objects: &[Value]) -> Option<Origin> {
    let pool = balancer.pools.get(limits::ADD_ONS - 1).map(|pool| pool.origin.clone());
    let peer = balancer.peers.get(limits::ADD_ONS - 1).map(|peer| peer.origin.clone());
    let address = || {
        objects
            .iter()
            .flat_map(|object| {
                ["spec.addresses", "spec.blocks", "spec.cidrs"].map(|path| object.items_at(path))
            })
            .find_map(|list| Some(list.get(limits::ADD_ONS)?.origin.clone()))
    };
    pool.or(peer).or_else(address)
}
