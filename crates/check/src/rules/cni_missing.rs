//! `cni-config-missing`: nothing writes a CNI config, so nodes never become Ready.

use crate::fact::{NoConfig, OldKubespray};
use crate::finding::{Finding, Kind};
use crate::plan::{App, Cni, Plan};
use crate::platform::Platform;
use crate::version::v;
use crate::world::World;

const NOT_READY: &str =
    "container runtime network not ready: NetworkPluginNotReady: cni plugin not initialized";

/// Where Cilium's agent must write its config: the host's folder, as mounted in its container.
const CONFIG_PATH: &str = "/host/etc/cni/net.d/05-cilium.conflist";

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
        if let Some(why) = cni.no_config.as_ref().filter(|_| !cni.chained && plan.cnis.len() == 1) {
            world.report(no_config(cni, why).log(NOT_READY));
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

fn no_config(cni: &Cni, why: &NoConfig) -> Finding {
    let message = "Cilium writes no CNI config, so nodes stay NotReady while its pods look healthy";
    let unless = "that is right only if something else puts a config in /etc/cni/net.d on every node";
    let (error, warning) = (
        Finding::error(Kind::CniConfigMissing, message),
        Finding::warning(Kind::CniConfigMissing, message).note(unless),
    );
    match why {
        NoConfig::NotInstalled(install) => warning
            .at(install, "neither the plugin nor its config is installed")
            .suggest(format!("set `{}` to true", install.name), [install.set(true)]),
        NoConfig::LeftToUser(custom) => {
            let help = format!("set `{}` to false, or give the config in `cni.configMap`", custom.name);
            warning.at(custom, "leaves the config to you").suggest(help, [custom.set(false)])
        }
        NoConfig::NoTarget(target) => {
            let label = match target.get() {
                Some(_) => "a path inside the container; the host's folder is mounted under /host",
                None => "from 1.14 the agent writes its config only when told where",
            };
            let help = format!(
                "set `write-cni-conf-when-ready: {CONFIG_PATH}` in the `cilium-config` ConfigMap, and restart the agents"
            );
            error.at(target, label).label(&cni.origin, "").help(help)
        }
        NoConfig::Kubespray(old) => old_kubespray(error, old),
    }
}

fn old_kubespray(finding: Finding, old: &OldKubespray) -> Finding {
    let why = match old.version {
        version if version < v(2, 24, 0) => {
            "Kubespray still runs the install script that Cilium 1.14 dropped"
        }
        version if version < v(2, 24, 1) => "Kubespray does not tell the agent where to write it",
        _ => "Kubespray gives the agent a path without /host, so the file stays in the container",
    };
    let finding = finding
        .at(&old.cilium, "from 1.14 the agent writes the config itself, and only when told where")
        .label(&old.release, "this release")
        .at(&old.target, "the host's folder is mounted under /host");
    let finding = Finding { notes: vec![why.to_owned()], ..finding };
    let upgrade = "upgrade Kubespray to 2.24.2 or later";
    if old.version < v(2, 24, 0) {
        return finding.help(upgrade);
    }
    let flag = format!("--write-cni-conf-when-ready={CONFIG_PATH}");
    let edit = old.arguments.is_unset().then(|| old.arguments.set(format!("[{flag}]")));
    finding.fix(format!("{upgrade}, or add `{flag}` to `cilium_agent_custom_args`"), Vec::from_iter(edit))
}
