//! `api-unreachable`: `k8sServiceHost: auto` where the chart has nothing to look the address up in.

use crate::finding::{Finding, Kind};
use crate::plan::{App, Install, Plan};
use crate::platform::Platform;
use crate::setting::Lookup;
use crate::version::v;
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    for cni in plan.cnis.iter().filter(|cni| cni.app == App::Cilium) {
        let host = world.read::<String>(&cni.values, "k8sServiceHost");
        let has_own_source = !cni.values.lookup("k8sServiceLookupConfigMapName").is_unset();
        let why = match () {
            () if !host.is("auto") => continue,
            () if cni.rendered => "the chart found nothing to look up, and left the word in place".to_owned(),
            () if cni.version < v(1, 16, 0) => {
                "before Cilium 1.16 this is taken for a host's name".to_owned()
            }
            () if matches!(cni.install, Install::GitOps("Argo CD")) => {
                "Argo CD renders charts without access to the cluster".to_owned()
            }
            () if (plan.platform.is_rancher() || plan.platform == Platform::Talos) && !has_own_source => {
                format!("{} publishes no `cluster-info` ConfigMap", plan.platform.name())
            }
            () => continue,
        };
        let finding = Finding::error(Kind::ApiUnreachable, "Cilium's chart cannot look up the API's address")
            .at(&host, why);
        let finding = finding.log("Unable to contact k8s api-server: dial tcp: lookup auto: no such host");
        let port = cni.values.lookup("k8sServicePort");
        world.report(match plan.safe_api_address().and_then(|safe| Some((safe.port?, safe.host))) {
            Some((number, safe)) if !cni.rendered => finding.fix(
                format!("set `k8sServiceHost: {safe}` and `k8sServicePort: {number}`"),
                [host.set(&safe), port.set(number)],
            ),
            _ => finding.help(
                "set `k8sServiceHost` and `k8sServicePort` to the address of a server or its load balancer",
            ),
        });
    }
}
