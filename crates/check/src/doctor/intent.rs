//! `values-not-applied`: values that were written for Cilium and are not in its DaemonSet or ConfigMap.

use crate::finding::{Finding, Kind, Severity, quoted};
use crate::plan::{App, Cni, Install, LostValues};
use crate::read::{Release, of_kind, release};
use crate::setting::{Lookup, Parse, Setting, why_unknown};
use crate::value::Value;
use crate::world::World;

/// Values that every chart renders as they are, and whether the cluster can fail to boot without them.
const COMPARED: [(&str, bool); 9] = [
    ("k8sServiceHost", true),
    ("k8sServicePort", true),
    ("kubeProxyReplacement", true),
    ("routingMode", false),
    ("tunnelProtocol", false),
    ("autoDirectNodeRoutes", false),
    ("ipv4NativeRoutingCIDR", false),
    ("ipam.mode", false),
    ("ipam.operator.clusterPoolIPv4PodCIDRList", false),
];

/// A value in a form that can be compared. Off and absent are the same.
fn normal(setting: &Setting<Value>) -> Option<String> {
    let Some(value) = setting.get() else { return setting.is_unset().then(String::new) };
    let words = Vec::<String>::parse(value).filter(|_| why_unknown(value).is_none())?.join(" ");
    match words.as_str() {
        "auto" => None,
        "strict" => Some("true".into()),
        "false" | "disabled" => Some(String::new()),
        _ => Some(words),
    }
}

pub fn compare(world: &World, objects: &[Value], cni: &mut Cni) {
    if cni.app != App::Cilium || !cni.rendered {
        return;
    }
    let is_for_cilium = |object: &&Value| object.text_at("metadata.name").contains("cilium");
    let kinds = ["HelmChart", "HelmRelease", "HelmChartConfig"];
    let sources: Vec<&Value> =
        kinds.iter().flat_map(|kind| of_kind(objects, kind)).filter(is_for_cilium).collect();
    let mut intended = Release::new(App::Cilium, &cni.origin, Install::ByHand);
    sources.iter().for_each(|source| release::add_chart_values(&mut intended, source));
    intended.facts.drain(..).for_each(|fact| world.observe(fact));

    let mut finding = Finding::new(
        Kind::ValuesNotApplied,
        Severity::Warning,
        "the values written for Cilium never reached its DaemonSet",
    );
    let mut first_missing = None;
    for (path, is_vital) in COMPARED {
        let (wanted, actual) = (intended.values.lookup(path), cni.values.lookup(path));
        let (Some(want), Some(have)) = (normal(&wanted).filter(|_| wanted.is_written()), normal(&actual))
        else {
            continue;
        };
        // A chart leaves out what its other values make pointless.
        if want == have || (have.is_empty() && !is_vital && path != "autoDirectNodeRoutes") {
            continue;
        }
        let has =
            if have.is_empty() { "does not have this".to_owned() } else { format!("has {}", quoted(&have)) };
        finding = finding.at(&wanted, format!("the running Cilium {has}")).label(&actual.origin, "in effect");
        finding.severity = finding.severity.max(Severity::error_if(is_vital));
        first_missing.get_or_insert(wanted.origin);
    }
    let Some(origin) = first_missing else { return };

    let charts: Vec<_> = of_kind(objects, "HelmChart").filter(is_for_cilium).map(release::identity).collect();
    let chart = charts.first().cloned().unwrap_or(("kube-system".into(), "rke2-cilium".into()));
    let misnamed = sources
        .iter()
        .find(|source| source.text_at("kind") == "HelmChartConfig" && release::identity(source) != chart);
    let (namespace, name) = &chart;
    let help = match misnamed {
        Some(config) => {
            finding = finding.label(
                &config.origin_at("metadata.name"),
                format!("ignored: the chart is `{name}` in `{namespace}`, and both must match"),
            );
            format!("name the HelmChartConfig `{name}`, in `{namespace}`")
        }
        None if sources.iter().any(|source| source.text_at("kind") == "HelmRelease") => {
            "see why Flux has not applied them: `flux get helmreleases -A`".to_owned()
        }
        None => format!(
            "see why the Helm job has not applied them: `kubectl -n {namespace} logs job/helm-install-{name}`"
        ),
    };
    world.report(finding.help(&help));
    cni.lost_values =
        Some(LostValues { origin, why: "this never reached Cilium".into(), help, certain: true });
}
