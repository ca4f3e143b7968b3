//! `no-service-proxy`: kube-proxy is off and nothing takes its place.

use crate::finding::{Finding, Kind};
use crate::plan::{App, Plan};
use crate::version::v;
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    let proxy = &plan.kube_proxy;
    let Some(cni) = plan.cnis.iter().find(|cni| cni.app == App::Cilium).or(plan.cnis.first()) else { return };
    if !proxy.is_false() || !plan.cnis.iter().all(|cni| cni.serves.is_false()) {
        return;
    }
    let name = cni.app.name();
    let address = plan.cluster_ip().map_or("the ClusterIP".into(), |address| format!("{address}:443"));
    let finding = Finding::error(
        Kind::NoServiceProxy,
        format!("nothing implements Services: kube-proxy is off, and {name} does not replace it"),
    )
    .at(proxy, "kube-proxy is off")
    .log(format!("dial tcp {address}: i/o timeout"));
    let finding = match &cni.replacement_advice {
        _ if cni.app != App::Cilium => {
            let finding = finding.label(&cni.origin, format!("{name} leaves Services to kube-proxy"));
            let edits = Vec::from_iter(plan.keep_kube_proxy.clone());
            finding
                .suggest("keep kube-proxy, or use a CNI that replaces it, such as Cilium or Bootlace", edits)
        }
        Some(advice) => finding
            .at(&cni.serves, "Cilium leaves Services to kube-proxy")
            .suggest(&advice.help, advice.edits.clone()),
        None => {
            let full = if cni.version < v(1, 14, 0) { "strict" } else { "true" };
            let finding = finding.at(&cni.serves, "Cilium leaves Services to kube-proxy");
            finding.suggest(
                format!("set `kubeProxyReplacement` to `{full}`, or keep kube-proxy"),
                [cni.serves.set(full)],
            )
        }
    };
    world.report(cni.blame_lost_values(finding));
}
