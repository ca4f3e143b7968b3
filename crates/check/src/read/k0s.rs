//! k0s: a ClusterConfig, by itself or inside k0sctl's file.

use super::{Draft, Release, release};
use crate::net;
use crate::plan::{App, Install, Plan};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup, Setting};
use crate::value::Value;
use crate::version::Versions;
use crate::world::World;

pub fn is_config(object: &Value) -> bool {
    object.text_at("apiVersion").contains("k0sproject.io")
        && matches!(object.text_at("kind"), "ClusterConfig" | "Cluster")
}

pub fn draft(world: &World, object: &Value) -> Draft {
    let nothing = Value::map::<&str>([], &object.origin);
    let path =
        if object.text_at("apiVersion").starts_with("k0sctl") { "spec.k0s.config.spec" } else { "spec" };
    let spec = object.at(path).unwrap_or(&nothing);
    let mut plan = Plan::new(Platform::K0s, &object.origin_at("kind"));
    plan.kubernetes = Versions::parse(object.text_at("spec.k0s.version"));
    let is_dual = world.read::<bool>(spec, "network.dualStack.enabled").is_true();
    let ranges = |key: &str, default: &str| {
        let second = world.read::<Vec<_>>(spec, &format!("network.dualStack.IPv6{key}"));
        let first = world
            .read(spec, &format!("network.{key}"))
            .or(net::parse_range(default).into_iter().collect::<Vec<_>>(), "k0s");
        first.map(|first| first.iter().chain(second.all().iter().filter(|_| is_dual)).copied().collect())
    };
    (plan.pods, plan.services) = (ranges("podCIDR", "10.244.0.0/16"), ranges("serviceCIDR", "10.96.0.0/12"));
    plan.endpoint = world.read(spec, "api.externalAddress").or_else(|| world.read(spec, "api.address"));
    let disabled: Setting<bool> = world.read(spec, "network.kubeProxy.disabled");
    plan.kube_proxy = disabled.map(|disabled| !disabled).or(true, "k0s");
    plan.keep_kube_proxy = Some(disabled.set(false));
    plan.add(Subject::K0s, Layers::of(spec.clone()), &plan.origin.clone(), Versions::ANY);

    let mut draft = Draft::new(plan);
    let provider = world.read::<String>(spec, "network.provider").or("kuberouter".into(), "k0s");
    match provider.get().map(String::as_str) {
        Some("kuberouter") => draft.releases.push(Release::new(
            App::OtherCni("kube-router"),
            &provider.origin,
            Install::Bundled,
        )),
        Some("calico") => draft.releases.push(Release::new(App::Calico, &provider.origin, Install::Bundled)),
        Some("custom") => draft.plan.without_cni = Some(provider.map(|_| "k0s installs no CNI".into())),
        _ => {}
    }
    for chart in spec.items_at("extensions.helm.charts") {
        // The controller itself runs Helm, so the chart needs no node.
        let Some(mut release) = chart
            .at("chartname")
            .and_then(|name| release::start(name, Install::ByHand, chart.text_at("version")))
        else {
            continue;
        };
        release.add_values(chart.lookup("values").get());
        draft.releases.push(release);
    }
    draft
}
