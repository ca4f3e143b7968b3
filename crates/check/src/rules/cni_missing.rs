//! `cni-config-missing`: nothing writes a CNI config, so nodes never become Ready.

use crate::finding::{Finding, Kind};
use crate::plan::{App, Plan};
use crate::platform::Platform;
use crate::world::World;

const NOT_READY: &str =
    "container runtime network not ready: NetworkPluginNotReady: cni plugin not initialized";

pub fn check(world: &World, plan: &Plan) {
    if let Some(setting) = plan.without_cni.as_ref().filter(|_| plan.cnis.is_empty()) {
        let help = match plan.platform.is_rancher() {
            true => "put a CNI's HelmChart, with `bootstrap: true`, in the server's manifests folder",
            false => "install a CNI right after the first server is up",
        };
        let finding = Finding::warning(
            Kind::CniConfigMissing,
            "the files install no CNI, and without one the nodes stay NotReady",
        )
        .at(setting, setting.get().map_or("", String::as_str))
        .note("if you install one by other means, check its values along with these files");
        world.report(finding.log(NOT_READY).help(help));
    }
    for cni in &plan.cnis {
        if let Some(finding) = cni.no_config.as_ref().filter(|_| !cni.chained && plan.cnis.len() == 1) {
            world.report(finding.clone().log(NOT_READY));
        }
        let takes_node_blocks = cni.pool.is_unset()
            && cni.app != App::Calico
            && !matches!(cni.app, App::OtherCni("Weave Net" | "Kube-OVN" | "macvlan"));
        if takes_node_blocks && plan.pods.is_unset() && plan.platform == Platform::Kubeadm {
            let name = cni.app.name();
            let own_pool = if cni.app == App::Bootlace { ", or give Bootlace an `ipam.pool`" } else { "" };
            let finding = Finding::error(
                Kind::CniConfigMissing,
                format!("{name} waits for a `podCIDR` that no node will get"),
            )
            .label(
                if cni.pool.origin.span().is_some() { &cni.pool.origin } else { &cni.origin },
                "takes pod addresses from each node's `podCIDR`",
            )
            .label(&plan.origin, "sets no `networking.podSubnet`, so Kubernetes assigns none")
            .log(if cni.app == App::Cilium {
                "required IPv4 PodCIDR not available"
            } else {
                NOT_READY
            });
            world.report(
                finding.suggest(
                    format!("set `networking.podSubnet`{own_pool}"),
                    [plan.pods.set("10.244.0.0/16")],
                ),
            );
        }
    }
}
