//! What is visibly wrong with a cluster, and how that bears on the findings.

use super::Snapshot;
use super::components::{self, is_failing, ready_condition};
use crate::finding::{Finding, Kind, Severity, count, some_of};
use crate::plan::{App, Plan};
use crate::read::{of_kind, workload};
use crate::value::Value;

pub struct Health {
    pub has_ready_node: bool,
    /// Every node is Ready and every pod of the CNI runs.
    pub works: bool,
    /// The names and Ready conditions of the nodes that are not Ready.
    unready: Vec<(String, Value)>,
    /// Whether the CNI's pods are all ready, if the snapshot tells; and where it does.
    cni: Option<(bool, Value)>,
}

impl Health {
    pub fn of(objects: &[Value]) -> Self {
        let conditions = of_kind(objects, "Node").filter_map(|node| {
            Some((node.text_at("metadata.name").to_owned(), ready_condition(node)?.clone()))
        });
        let (ready, mut unready): (Vec<_>, Vec<_>) =
            conditions.partition(|(_, condition)| condition.text_at("status") == "True");
        unready.sort_by(|a, b| a.0.cmp(&b.0));
        unready.dedup_by(|a, b| a.0 == b.0);

        let is_cni = |object: &&Value| workload::app(object).is_some_and(App::is_cni);
        let by_set = of_kind(objects, "DaemonSet").filter(is_cni).find_map(|set| {
            let (wanted, ready) = (set.at("status.desiredNumberScheduled")?, set.at("status.numberReady")?);
            Some((wanted.text() == ready.text(), ready.clone())).filter(|_| wanted.text() != Some("0"))
        });
        let by_pods = || {
            let pods: Vec<&Value> =
                of_kind(objects, "Pod").filter(is_cni).filter(|pod| pod.at("status").is_some()).collect();
            Some((!pods.iter().any(|pod| is_failing(pod)), pods.first()?.at("metadata.name")?.clone()))
        };
        let cni = by_set.or_else(by_pods);
        let works = unready.is_empty() && cni.as_ref().map_or(!ready.is_empty(), |(is_ready, _)| *is_ready);
        Self { has_ready_node: !ready.is_empty(), works, unready, cni }
    }

    /// Kubelets that report no CNI, where no other finding says why.
    pub fn missing_cni(&self, snapshot: &Snapshot, plan: &Plan, findings: &mut Vec<Finding>) {
        let lacks_cni = |condition: &Value| {
            ["NetworkPluginNotReady", "cni plugin not initialized", "cni config uninitialized"]
                .iter()
                .any(|sign| condition.text_at("message").contains(sign))
        };
        let nodes: Vec<_> = self.unready.iter().filter(|(_, condition)| lacks_cni(condition)).collect();
        let Some((_, condition)) = nodes.first() else { return };
        let names = some_of(&nodes.iter().map(|(name, _)| name).collect::<Vec<_>>());
        let complaint = |finding: Finding| {
            finding.label(&condition.origin_at("message"), "the kubelet finds no CNI config")
        };
        let name = plan.cnis.first().map_or("the CNI", |cni| cni.app.name());
        let ready_pods = self.cni.as_ref().filter(|(is_ready, _)| *is_ready);
        let explained = findings.iter().position(|finding| finding.kind == Kind::CniConfigMissing);
        let finding = match (ready_pods, explained.map(|n| findings.remove(n))) {
            (_, Some(finding)) => Finding { severity: Severity::Error, ..finding },
            (Some(_), None) => {
                let help = "look in /etc/cni/net.d on such a node, and compare that folder with the one that the container runtime reads";
                Finding::error(
                    Kind::CniConfigMissing,
                    format!("{name}'s pods are Ready, but the kubelet on {names} reports no CNI"),
                )
                .help(help)
            }
            (None, None)
                if plan.cnis.is_empty() && (snapshot.is_listed("DaemonSet") || snapshot.is_listed("Pod")) =>
            {
                Finding::error(
                    Kind::CniConfigMissing,
                    format!("no CNI is installed, so {names} cannot become Ready"),
                )
                .help("install one")
            }
            (None, None) if self.cni.is_none() && plan.cnis.is_empty() => {
                let help = "add the CNI's DaemonSet, ConfigMap and log to what you give, to see why";
                Finding::warning(Kind::CniConfigMissing, format!("the kubelet on {names} reports no CNI"))
                    .help(help)
            }
            (None, None) => return,
        };
        if let Some((_, evidence)) = ready_pods {
            // Pods that are ready have reached the API, whatever the next boot may bring.
            findings
                .iter_mut()
                .filter(|other| matches!(other.kind, Kind::ApiUnreachable | Kind::BootCycle))
                .for_each(|other| other.severity = Severity::Warning);
            return findings
                .push(complaint(finding).label(&evidence.origin, format!("{name} reports itself ready")));
        }
        findings.push(complaint(finding));
    }

    /// Sums the symptoms up under the first error, or reports them if nothing explains them.
    pub fn account_for_symptoms(&self, snapshot: &Snapshot, findings: &mut Vec<Finding>) {
        let pods: Vec<&Value> = of_kind(&snapshot.objects, "Pod").filter(|pod| is_failing(pod)).collect();
        let names: Vec<&str> = self.unready.iter().map(|(name, _)| name.as_str()).collect();
        let mut symptoms = Vec::from_iter(
            (!names.is_empty())
                .then(|| format!("{} not Ready ({})", count(names.len(), "node"), some_of(&names))),
        );
        symptoms
            .extend((!pods.is_empty()).then(|| format!("{} Pending or not ready", count(pods.len(), "pod"))));
        let cni_down = self.cni.as_ref().filter(|(is_ready, _)| !is_ready);
        if names.is_empty() && cni_down.is_none() {
            return;
        }
        if let Some(cause) = findings.first_mut().filter(|first| first.severity == Severity::Error) {
            return cause.notes.extend(
                (!symptoms.is_empty()).then(|| format!("likely effects of this: {}", symptoms.join("; "))),
            );
        }
        symptoms.extend(cni_down.map(|_| "the CNI does not run on every node".to_owned()));
        let mut finding = Finding::error(Kind::Unhealthy, symptoms.join("; "));
        for (_, condition) in self.unready.iter().take(1) {
            finding = finding.label(&condition.origin_at("message"), "the kubelet's own words");
        }
        for pod in pods.iter().filter(|pod| components::of_object(pod).is_some()).take(2) {
            finding = finding.label(&pod.origin_at("metadata.name"), "not ready");
        }
        finding = cni_down.map_or(finding.clone(), |(_, evidence)| {
            finding.label(&evidence.origin, "fewer than are wanted")
        });
        // Warnings may well be the cause, so they stay ahead of the bare symptoms.
        let position = findings.partition_point(|finding| finding.severity > Severity::Note);
        findings.insert(position, finding.help("no rule explains this for certain; start from the warnings above, if any, and from these objects"));
    }
}
