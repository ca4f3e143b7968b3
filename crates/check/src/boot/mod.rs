//! A cold boot, as a graph of what needs and provides what.
//!
//! Nothing here knows a deadlock. Each part only states its needs, and what to say if one of them turns out
//! to close a loop; [`Graph::faults`] finds which do.

mod dial;
pub mod graph;
mod schedule;
mod vip;

use crate::finding::{Finding, Kind, some_of};
use crate::plan::{App, Cni, Install, Node, Plan, Role};
use crate::platform::Platform;
use crate::setting::Setting;
use crate::taint::{self, Placement, Taint};
use crate::value::Origin;
use crate::world::World;
use graph::{Cause, Graph, Need, Step};
use schedule::Workload;

/// More kinds of nodes than this are not told apart.
const MAX_CLASSES: usize = 32;

/// Nodes that boot alike.
struct Class {
    node: Node,
    names: Vec<String>,
    /// The files show no agent, but the cluster may get one.
    is_supposed: bool,
}

impl Class {
    fn title(&self) -> String {
        some_of(&self.names)
    }

    fn doubt(&self) -> Option<&'static str> {
        self.is_supposed.then_some("the files show no agent; a cluster of servers alone is not affected")
    }
}

struct Boot<'a> {
    world: &'a World<'a>,
    plan: &'a Plan,
    cni: Option<&'a Cni>,
    /// The first holds the first server alone.
    classes: Vec<Class>,
}

/// The boot of a cluster with one of its CNIs, or with none that is known.
pub fn graph(world: &World, plan: &Plan, cni: Option<&Cni>) -> Graph {
    let boot = Boot { world, plan, cni, classes: classes(plan) };
    let mut graph = Graph::default();
    boot.nodes(&mut graph);
    boot.network(&mut graph);
    boot.services(&mut graph);
    boot.vips(&mut graph);
    boot.cloud(&mut graph);
    graph
}

fn classes(plan: &Plan) -> Vec<Class> {
    let class = |node: Node, is_supposed| Class { names: vec![node.name.clone()], node, is_supposed };
    let mut classes = Vec::new();
    if plan.nodes.first().is_none_or(|first| first.role != Role::Server) {
        classes.push(class(Node::new("the first server", Role::Server), false));
    }
    let traits = |node: &Node| {
        let taints: Vec<String> = node.taints.iter().map(Taint::to_string).collect();
        (node.role, taints, node.joins.get().map(|joins| joins.host.clone()), node.loopback_ports.clone())
    };
    for node in &plan.nodes {
        let room = classes.len() < MAX_CLASSES;
        match classes.iter_mut().skip(1).find(|class| traits(&class.node) == traits(node)) {
            Some(class) => class.names.push(node.name.clone()),
            None if room => classes.push(class(node.clone(), false)),
            None => {}
        }
    }
    if !plan.all_nodes_known && plan.nodes.iter().all(|node| node.role == Role::Server) {
        let mut agent = Node::new("an agent", Role::Agent);
        agent.loopback_ports = match plan.platform {
            Platform::Rke2 => Some(vec![6443]),
            Platform::K3s => Some(vec![6444]),
            Platform::Talos => {
                classes[0].node.loopback_ports.as_ref().and_then(|ports| Some(vec![*ports.get(1)?]))
            }
            Platform::Kubeadm => classes[0].node.loopback_ports.as_ref().map(|_| Vec::new()),
            _ => None,
        };
        classes.push(class(agent, true));
    }
    classes
}

impl Boot<'_> {
    /// The classes that are known to exist.
    fn real(&self) -> impl Iterator<Item = (usize, &Class)> {
        self.classes.iter().enumerate().filter(|(_, class)| !class.is_supposed)
    }

    fn cni_name(&self) -> &'static str {
        self.cni.map_or("the CNI", |cni| cni.app.name())
    }

    fn nodes(&self, graph: &mut Graph) {
        for (n, class) in self.classes.iter().enumerate() {
            let mut needs = self.registration(n, class);
            if let Some(installer) =
                self.plan.waits_for_first_node.as_ref().filter(|_| n > 0 && !self.plan.built)
            {
                needs.push(Need::on(
                    Step::Ready(0),
                    format!("{installer} adds no other node until the first is Ready"),
                ));
            }
            graph.add(Step::Registered(n), format!("the kubelet on {}", class.title()), vec![needs]);
            let config = Need::on(
                Step::CniAgent(n),
                format!("a node is Ready only once {} has written its config", self.cni_name()),
            );
            graph.add(Step::Ready(n), format!("readiness of {}", class.title()), vec![vec![config]]);
        }
    }

    fn network(&self, graph: &mut Graph) {
        let name = self.cni_name();
        let installed = match self.cni {
            // What RKE2 bundles, and the Cilium of an installer for k3s, are HelmCharts with `bootstrap`.
            Some(cni @ Cni { install: Install::Bundled, app, .. })
                if self.plan.platform == Platform::Rke2
                    || (self.plan.platform == Platform::K3s && *app == App::Cilium) =>
            {
                self.installation(
                    name,
                    &Install::Job { bootstrap: Setting::known("bootstrap", true, &cni.origin) },
                    &cni.origin,
                )
            }
            Some(cni) if !matches!(cni.install, Install::ByHand) => {
                self.installation(name, &cni.install, &cni.origin)
            }
            _ => vec![Vec::from_iter(self.installer_finished())],
        };
        graph.add(Step::CniInstalled, format!("the installation of {name}"), installed);
        for (n, class) in self.classes.iter().enumerate() {
            let mut needs = vec![
                Need::on(Step::Registered(n), "its pod needs a node that has joined"),
                Need::on(Step::CniInstalled, "its chart must be installed"),
            ];
            if let Some(cni) = self.cni {
                needs.extend(self.cni_api(cni, class));
                let agent = Workload {
                    name: format!("{name}'s agent"),
                    placement: &cni.agent,
                    origin: &cni.origin,
                    cause: Cause::Taint,
                    is_daemon: true,
                };
                needs.extend(self.taints(&agent, n));
                needs.extend(cni.operator.iter().map(|_| {
                    Need::on(
                        Step::CniOperator,
                        "it waits for the resource definitions that the operator creates",
                    )
                }));
            }
            graph.add(Step::CniAgent(n), format!("{name} on {}", class.title()), vec![needs]);
        }
        if let Some((cni, placement)) = self.cni.and_then(|cni| Some((cni, cni.operator.as_ref()?))) {
            let operator = Workload {
                name: format!("{name}'s operator"),
                placement,
                origin: &cni.origin,
                cause: Cause::Taint,
                is_daemon: false,
            };
            graph.add(Step::CniOperator, &operator.name, self.somewhere(&operator));
        }
    }

    /// A CNI that is installed by hand comes after the installer, which may itself wait for a Ready node.
    fn installer_finished(&self) -> Option<Need> {
        let (installer, setting) =
            self.plan.waits_for_first_node.as_ref().zip(self.plan.without_cni.as_ref())?;
        let finding =
            Finding::warning(Kind::BootCycle, "the installer waits for a Ready node, and installs no CNI")
                .at(setting, "only the plain string `none` skips the wait")
                .help(
                    "write `rke2_cni: none`, or deploy the CNI's HelmChart through `rke2_custom_manifests`",
                );
        let because = format!("it comes after {installer}, which waits until the first server is Ready");
        Some(Need::on(Step::Ready(0), because).blame(Cause::InstallOrder, finding))
    }

    /// The ways in which a chart gets installed.
    fn installation(&self, name: &str, install: &Install, chart: &Origin) -> Vec<Vec<Need>> {
        let Install::Job { bootstrap } = install else { return vec![Vec::new()] };
        if self.plan.built || bootstrap.is_unknown() {
            return vec![Vec::new()];
        }
        if bootstrap.is_true() {
            let keys =
                [taint::NOT_READY, taint::NETWORK_UNAVAILABLE, taint::UNINITIALIZED, taint::CONTROL_PLANE]
                    .map(|key| format!("{key}:NoSchedule"));
            let etcd = format!("{}:NoExecute", taint::ETCD);
            let keys: Vec<&str> =
                keys.iter().chain([&etcd]).map(String::as_str).chain([taint::CRITICAL_ADDONS]).collect();
            let placement =
                Placement { servers_only: true, ..Placement::tolerating(&keys, "the Helm controller") };
            let job = Workload {
                name: format!("the job that installs {name}"),
                placement: &placement,
                origin: chart,
                cause: Cause::Taint,
                is_daemon: false,
            };
            return self.somewhere(&job);
        }
        let finding = Finding::error(Kind::BootCycle, format!("the job that installs {name} waits for a node that {name} has to prepare"))
            .at(bootstrap, "the job is an ordinary pod")
            .label(chart, "installed by a job")
            .log("0/1 nodes are available: 1 node(s) had untolerated taint")
            .fix("set `bootstrap` to true, so that the job runs on the host's network of a server that is not Ready", [bootstrap.set(true)]);
        let need =
            |step: Step, because: &str| Need::on(step, because).blame(Cause::InstallOrder, finding.clone());
        let way = |(n, _)| {
            let mut needs = vec![need(
                Step::Ready(n),
                "without `bootstrap`, its job needs a Ready node and a pod network",
            )];
            needs.extend(self.plan.cloud.iter().map(|_| {
                need(
                    Step::CloudController,
                    "without `bootstrap`, its job does not tolerate the `uninitialized` taint",
                )
            }));
            needs
        };
        self.real().map(way).collect()
    }

    fn services(&self, graph: &mut Graph) {
        let proxy = &self.plan.kube_proxy;
        let ways = match self.cni {
            Some(cni) if self.depends_on_cni_for_services(cni) => {
                let doubt = proxy.is_unknown().then_some("the files do not tell whether kube-proxy runs; say so with `--assume kube-proxy=true` or `false`");
                let because = format!("without kube-proxy, only {} could make it work", cni.app.name());
                self.real().map(|(n, _)| vec![Need::on(Step::CniAgent(n), &because).doubt(doubt)]).collect()
            }
            // That nothing implements Services is a finding of its own, and no loop.
            _ => vec![vec![Need::on(Step::Registered(0), "kube-proxy needs a node that has joined")]],
        };
        graph.add(
            Step::Services,
            format!("the ClusterIP{}", self.cluster_ip().map_or(String::new(), |ip| format!(" {ip}"))),
            ways,
        );
        let way = |(n, _)| {
            vec![
                Need::on(Step::Ready(n), "its pods need a Ready node"),
                Need::on(Step::Services, "it is reached through a Service"),
            ]
        };
        graph.add(Step::Dns, "cluster DNS", self.real().map(way).collect());
    }

    fn depends_on_cni_for_services(&self, cni: &Cni) -> bool {
        let proxy = &self.plan.kube_proxy;
        let could_serve = cni.app == App::Cilium || cni.serves.is_true();
        (proxy.is_false() && could_serve) || (proxy.is_unknown() && cni.serves.is_true())
    }

    fn cloud(&self, graph: &mut Graph) {
        let Some(cloud) = &self.plan.cloud else { return };
        let name = "the cloud controller".to_owned();
        let controller = Workload {
            name,
            placement: &cloud.placement,
            origin: &cloud.origin,
            cause: Cause::CloudControllerTaint,
            is_daemon: false,
        };
        let doubt = (!cloud.certain).then_some(
            "the files do not show the cloud controller's tolerations; those of the usual charts are taken",
        );
        let installed = self
            .installation(&controller.name, &cloud.install, &cloud.origin)
            .into_iter()
            .min_by_key(Vec::len)
            .unwrap_or_default();
        let way = |needs: Vec<Need>| {
            installed.iter().cloned().chain(needs.into_iter().map(|need| need.doubt(doubt))).collect()
        };
        graph.add(
            Step::CloudController,
            &controller.name,
            self.somewhere(&controller).into_iter().map(way).collect(),
        );
    }
}
