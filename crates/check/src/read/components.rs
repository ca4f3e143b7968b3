//! The settings of add-ons, in the shape in which the tables of refusals read them.

use super::{Release, of_kind, workload};
use crate::limits;
use crate::plan::{App, Install, Plan};
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup};
use crate::syntax::embedded;
use crate::value::Value;
use crate::version::Versions;

pub fn add_release(plan: &mut Plan, release: &Release, objects: &[Value]) {
    let Release { values, origin, versions, .. } = release;
    match release.app {
        App::Cilium => add_cilium(plan, release),
        App::MetalLb => plan.add(Subject::Metallb, values.clone(), origin, *versions),
        App::Multus => plan.add(Subject::Multus, Layers::default(), origin, *versions),
        App::Istio => plan.add(Subject::Istio, values.clone(), origin, *versions),
        App::IstioCni => plan.add(Subject::IstioCni, values.clone(), origin, *versions),
        App::Calico => {
            let installation = of_kind(objects, "Installation").find_map(|object| object.at("spec"));
            let Some(spec) = installation.cloned().or_else(|| values.lookup("installation").get().cloned())
            else {
                return;
            };
            if !spec.is_map() {
                return;
            }
            for pool in spec.items_at("calicoNetwork.ipPools").iter().take(limits::ADD_ONS) {
                plan.add(Subject::CalicoPool, Layers::of(pool.clone()), &pool.origin, *versions);
            }
            plan.add(Subject::Calico, Layers::of(spec), origin, *versions);
        }
        App::OtherCni("Flannel") if !matches!(release.install, Install::Bundled) => {
            if let Some(config) = flannel(release, objects) {
                plan.add(Subject::Flannel, config, origin, *versions);
            }
        }
        _ => {}
    }
}

fn add_cilium(plan: &mut Plan, release: &Release) {
    let Some(cni) = plan.cnis.last() else { return };
    let (values, version) = (cni.values.clone(), Versions::exactly(cni.version));
    // Of a rendered chart, or an installer's template, only some values are read back.
    if release.rendered
        || release.lost_values.is_some()
        || (matches!(release.install, Install::Bundled) && !release.rke2_edition)
    {
        return plan.add(Subject::Cilium, values.incomplete(&release.origin), &release.origin, version);
    }
    plan.add(Subject::CiliumChart, values.clone(), &release.origin, version);
    plan.add(Subject::Cilium, values, &release.origin, version);
}

/// Its `net-conf.json`, or the one that its chart would write.
fn flannel(release: &Release, objects: &[Value]) -> Option<Layers> {
    if release.rendered {
        let text =
            workload::named(objects, "ConfigMap", "kube-flannel-cfg")?.get("data")?.get("net-conf.json")?;
        return embedded::document(text).ok().map(Layers::of);
    }
    let mut config = Layers::defaults("Flannel", &[("Network", "10.244.0.0/16")]);
    for (key, path) in [("IPv6Network", "podCidrv6"), ("Backend.Type", "flannel.backend")] {
        config.pass(key, release.values.lookup(path));
    }
    let network = release.values.lookup("podCidr");
    match network.get().and_then(Value::text) {
        Some("") => config.supply("Flannel", &[("EnableIPv4", "false"), ("Network", "")]),
        _ => config.pass("Network", network),
    }
    Some(config)
}

pub fn add_objects(plan: &mut Plan, objects: &[Value]) {
    for vip in plan.vips.clone().into_iter().filter(|vip| vip.holder == App::KubeVip.name()) {
        let origin = vip.values.trees().last().map_or(&vip.address.origin, |tree| &tree.origin).clone();
        plan.add(Subject::KubeVip, vip.values, &origin, vip.versions);
    }
    let versions_of = |subject| plan.component(subject).map_or(Versions::ANY, |component| component.versions);
    let (cilium, metallb) = (versions_of(Subject::Cilium), versions_of(Subject::Metallb));
    for object in objects {
        let (subject, versions) = match (object.text_at("kind"), object.text_at("metadata.name")) {
            ("CiliumL2AnnouncementPolicy", _) => (Subject::CiliumL2Policy, cilium),
            ("CiliumBGPClusterConfig" | "CiliumBGPPeeringPolicy", _) => (Subject::CiliumBgp, cilium),
            ("BGPPeer", _) if object.text_at("apiVersion").starts_with("metallb") => {
                (Subject::MetallbPeer, metallb)
            }
            ("ConfigMap", _) if workload::is_metallb_config(object) => (Subject::MetallbConfigMap, metallb),
            ("KubeProxyConfiguration", _) => (Subject::KubeProxy, Versions::ANY),
            ("IstioOperator", _) => (Subject::Istio, Versions::ANY),
            ("ConfigMap", "kube-proxy") => {
                let config =
                    object.get("data").and_then(|data| embedded::document(data.get("config.conf")?).ok());
                if let Some(config) = config {
                    plan.add(Subject::KubeProxy, Layers::of(config), &object.origin, Versions::ANY);
                }
                continue;
            }
            _ => continue,
        };
        plan.add(subject, Layers::of(object.clone()), &object.origin_at("kind"), versions);
    }
}
