//! kind's cluster file.

use super::{Draft, Release};
use crate::net::{self, Endpoint};
use crate::plan::{App, Install, Plan};
use crate::platform::Platform;
use crate::refusals::Subject;
use crate::setting::{Layers, Setting};
use crate::value::Value;
use crate::version::Versions;
use crate::world::World;

pub fn is_config(object: &Value) -> bool {
    object.text_at("apiVersion").starts_with("kind.x-k8s.io") && object.text_at("kind") == "Cluster"
}

pub fn draft(world: &World, config: &Value) -> Draft {
    let mut plan = Plan::new(Platform::Kind, &config.origin_at("kind"));
    let family = config.text_at("networking.ipFamily");
    let ranges = |path: &str, v4: &str, v6: &str| {
        let defaults = [(v4, family != "ipv6"), (v6, matches!(family, "ipv6" | "dual"))]
            .into_iter()
            .filter(|(_, is_used)| *is_used);
        world
            .read(config, path)
            .or(defaults.filter_map(|(range, _)| net::parse_range(range)).collect(), "kind")
    };
    plan.pods = ranges("networking.podSubnet", "10.244.0.0/16", "fd00:10:244::/56");
    plan.services = ranges("networking.serviceSubnet", "10.96.0.0/16", "fd00:10:96::/112");
    let name = config.at("name").and_then(Value::text).unwrap_or("kind");
    plan.endpoint = Setting::unset("the control plane's container")
        .or(Endpoint::new(format!("{name}-control-plane"), 6443), "kind");
    let mode: Setting<String> = world.read(config, "networking.kubeProxyMode");
    plan.kube_proxy = mode.map(|mode| mode != "none").or(true, "kind");
    plan.keep_kube_proxy = Some(mode.set("iptables"));
    plan.add(Subject::Kind, Layers::of(config.clone()), &plan.origin.clone(), Versions::ANY);

    let mut draft = Draft::new(plan);
    let disabled: Setting<bool> = world.read(config, "networking.disableDefaultCNI");
    if disabled.is_off() {
        draft.releases.push(Release::new(App::OtherCni("kindnet"), &disabled.origin, Install::Bundled));
    } else {
        draft.plan.without_cni = Some(disabled.map(|_| "kind installs no CNI".into()));
    }
    draft
}
