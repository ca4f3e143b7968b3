//! `cni-conflict`: two CNIs are installed, and neither is chained to the other.

use crate::finding::{Finding, Kind, Severity};
use crate::plan::{Cni, Install, Plan};
use crate::platform::Platform;
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    let is_certain = |cni: &Cni| matches!(cni.install, Install::Bundled | Install::Job { .. });
    let mut rivals = plan.cnis.iter().filter(|cni| !cni.chained);
    let Some(first) = rivals.next() else { return };
    // Flux or Argo CD may take over the chart that brought the cluster up.
    for second in rivals.filter(|second| second.app != first.app || (is_certain(first) && is_certain(second)))
    {
        let (a, b) = (first.app.name(), second.app.name());
        let is_bundled = matches!(first.install, Install::Bundled);
        let message = if a == b {
            format!("{a} is installed twice")
        } else {
            format!("both {a} and {b} are installed")
        };
        let mut finding = Finding::new(Kind::CniConflict, Severity::error_if(is_certain(first) && is_certain(second)), message)
            .label(&second.origin, format!("installs {b}"))
            .label(&first.origin, format!("installs {a}"))
            .note("each pod gets whichever config sorts first on its node, and the two compete for routes and the tunnel's port");
        if first.origin.span().is_none() {
            finding = finding.label(
                &plan.origin,
                format!("nothing here switches off {a}, the default of {}", plan.platform.name()),
            );
        }
        world.report(finding.help(match plan.platform {
            _ if matches!(second.install, Install::Bundled) => "choose one of them".to_owned(),
            Platform::Rke2 if is_bundled => "set `cni: none` on every server".to_owned(),
            Platform::K3s if is_bundled => {
                "set `flannel-backend: none` and `disable-network-policy: true` on every server".to_owned()
            }
            Platform::Talos if is_bundled => "set `cluster.network.cni.name` to `none`".to_owned(),
            Platform::K0s if is_bundled => "set `spec.network.provider` to `custom`".to_owned(),
            Platform::Kind if is_bundled => "set `networking.disableDefaultCNI` to true".to_owned(),
            Platform::Kubespray if is_bundled => "set `kube_network_plugin` to `cni`".to_owned(),
            _ => format!("remove one of them, or chain {b} to {a}"),
        }));
    }
}
