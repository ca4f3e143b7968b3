//! What an address needs before the API answers on it.

use super::graph::{Cause, Need, Step};
use super::{Boot, Class};
use crate::finding::{Finding, Kind, Severity};
use crate::net::Endpoint;
use crate::plan::{App, Cni, Role, Runs};
use crate::platform::Platform;
use crate::version::{Product, v};

impl Boot<'_> {
    pub(super) fn cluster_ip(&self) -> Option<Endpoint> {
        self.plan.cluster_ip().map(|address| Endpoint::new(address, 443))
    }

    /// The step that makes an address work, unless it works by itself.
    pub(super) fn provider(&self, endpoint: &Endpoint) -> Option<Step> {
        match () {
            () if endpoint.is_cluster_name() => Some(Step::Dns),
            () if self.plan.is_service_address(endpoint) => Some(Step::Services),
            () => {
                self.plan.vips.iter().any(|vip| vip.holds(endpoint)).then(|| Step::Vip(endpoint.host.clone()))
            }
        }
    }

    /// What a kubelet needs to reach the API.
    pub(super) fn registration(&self, n: usize, class: &Class) -> Vec<Need> {
        let joins = &class.node.joins;
        let plan = self.plan;
        let is_kubeadm = matches!(plan.platform, Platform::Kubeadm | Platform::Kubespray);
        // A running RKE2 or k3s node remembers every server, and from 1.33 kubeadm's servers dial themselves.
        let is_local = || {
            class.node.role == Role::Server
                && self.world.version(Product::Kubernetes, plan.kubernetes) >= v(1, 33, 0)
        };
        let Some(endpoint) = joins.get().filter(|_| !plan.built || (is_kubeadm && !is_local())) else {
            return Vec::new();
        };
        let (step, doubt) = match self.provider(endpoint) {
            Some(step) => (step, None),
            None => match plan
                .vips
                .iter()
                .find_map(|vip| vip.address.get().filter(|_| !matches!(vip.runs, Runs::AsService)))
            {
                Some(vip) if is_kubeadm && endpoint.address().is_none() && !endpoint.is_loopback() => (
                    Step::Vip(vip.host.clone()),
                    Some(format!("this takes `{}` to resolve to the VIP {}", endpoint.host, vip.host)),
                ),
                _ => return Vec::new(),
            },
        };
        let holder = plan
            .vips
            .iter()
            .find(|vip| Step::Vip(vip.address.get().map_or(String::new(), |a| a.host.clone())) == step);
        let mut finding = Finding::error(
            Kind::BootCycle,
            format!("the kubelet dials {}, which comes up only after a kubelet has joined", endpoint.host),
        )
        .at(joins, "the kubelet's only way to the API")
        .log(format!(
            "Unable to register node with API server: dial tcp {endpoint}: connect: no route to host"
        ));
        if let Some(vip) = holder {
            let how = if vip.holder.starts_with("Bootlace") {
                "`bootlace vip manifest` prints one"
            } else {
                "`kube-vip manifest pod` prints one"
            };
            finding = finding.at(
                &vip.address,
                format!("{} runs as a pod that the API server has to schedule", vip.holder),
            );
            finding = finding.help(format!("hold the VIP with a static pod on each server: {how}"));
        }
        if !is_kubeadm && n == 0 {
            finding = finding
                .at_most(Severity::Warning)
                .note("every server in the files joins another")
                .help("the server that founds the cluster must have no `server`");
        }
        vec![
            Need::on(step, format!("it reaches the API only through {endpoint}"))
                .blame(Cause::Registration, finding)
                .doubt(doubt.as_deref()),
        ]
    }

    /// What the CNI on a node needs to reach the API.
    pub(super) fn cni_api(&self, cni: &Cni, class: &Class) -> Vec<Need> {
        let (name, host) = (cni.app.name(), &cni.api_host);
        let unreachable = |message: String| self.advise(cni, Finding::error(Kind::ApiUnreachable, message));
        let through_services = |label: &str| {
            let address = self.cluster_ip().map_or("the ClusterIP".into(), |ip| ip.to_string());
            let finding = unreachable(format!(
                "{name} dials the API at the ClusterIP, which nothing but {name} could serve"
            ));
            let finding = if host.is_written() { finding.at(host, label) } else { finding };
            let finding = if cni.serves.is_true() {
                finding.at(&cni.serves, format!("{name} implements Services"))
            } else {
                finding
            };
            let finding = finding.at(&self.plan.kube_proxy, "kube-proxy is off");
            let finding = if host.is_written() {
                finding
            } else {
                finding.at(host, label).label(&cni.origin, format!("{name} comes with this"))
            };
            let finding = cni.blame_lost_values(
                finding
                    .topic("ClusterIP")
                    .log(format!("Unable to contact k8s api-server: dial tcp {address}: i/o timeout")),
            );
            let need = Need::on(Step::Services, "it must reach the API before it can do anything");
            vec![if self.depends_on_cni_for_services(cni) {
                need.blame(Cause::Address, finding)
            } else {
                need
            }]
        };
        let Some(endpoint) = host.get() else {
            return if host.is_unset() {
                through_services("it dials what every pod dials")
            } else {
                Vec::new()
            };
        };
        match self.provider(endpoint) {
            Some(Step::Services) => through_services("this is a Service's address"),
            Some(Step::Dns) => {
                let finding =
                    unreachable(format!("{name} dials the API by a name that only the cluster's DNS knows"))
                        .at(host, format!("resolving this needs DNS and Services, which need {name}"))
                        .log(format!(
                            "Unable to contact k8s api-server: dial tcp: lookup {}: no such host",
                            endpoint.host
                        ))
                        .note("it can look fine on a running cluster, and fails at the next cold boot");
                vec![
                    Need::on(Step::Dns, format!("it must resolve {}", endpoint.host))
                        .blame(Cause::Address, finding),
                ]
            }
            Some(vip) => {
                let mut needs = vec![Need::on(vip, format!("it dials the API at {}", endpoint.host))];
                needs.extend(self.port(cni, class, endpoint));
                needs
            }
            None => self.port(cni, class, endpoint).into_iter().collect(),
        }
    }

    /// The need that cannot be met when nothing listens where the CNI dials.
    fn port(&self, cni: &Cni, class: &Class, endpoint: &Endpoint) -> Option<Need> {
        let (name, host, port) = (cni.app.name(), &cni.api_host, &cni.api_port);
        let dialled = Endpoint::new(&endpoint.host, *port.get().or(port.is_unset().then_some(&443))?);
        let machine = self.plan.node_at(endpoint);
        let is_ours = endpoint.is_loopback() || machine.is_some() || self.provider(endpoint).is_some();
        let finding = match (endpoint.is_loopback(), machine) {
            _ if port.is_unset() && cni.app == App::Cilium => {
                let finding = Finding::new(
                    Kind::ApiUnreachable,
                    Severity::error_if(is_ours),
                    format!("{name} is given the API's host without its port"),
                );
                let right = self
                    .plan
                    .safe_api_address()
                    .filter(|safe| safe.is_loopback() == endpoint.is_loopback())
                    .and_then(|safe| safe.port);
                let help = format!("set `{}` to {}", port.name, right.unwrap_or(6443));
                let finding = finding.at(host, "").at(port, "the API's usual port is not assumed");
                if right.is_some() && is_ours {
                    finding.fix(help, [port.set(right?)])
                } else {
                    finding.help(help)
                }
            }
            (true, _) => {
                let ports = class
                    .node
                    .loopback_ports
                    .as_ref()
                    .filter(|ports| dialled.port.is_none_or(|port| !ports.contains(&port)))?;
                let (platform, role) = (
                    self.plan.platform.name(),
                    if class.node.role == Role::Agent { "agents" } else { "servers" },
                );
                let label = match ports.first() {
                    Some(right) => format!("on {role}, {platform} has the API on port {right}"),
                    None => format!("{platform} runs no load balancer on its workers"),
                };
                let finding = Finding::error(
                    Kind::ApiUnreachable,
                    format!("{name} dials {dialled}, where nothing answers on {}", class.title()),
                );
                let finding = if ports.is_empty() {
                    finding.at(host, label)
                } else {
                    finding.at(port, label).label(&host.origin, "each node's own loopback")
                };
                self.advise(cni, finding.topic("loopback"))
            }
            (false, Some(node)) => {
                let api = *node
                    .loopback_ports
                    .as_ref()?
                    .first()
                    .filter(|_| node.role == Role::Server)
                    .unwrap_or(&0);
                if dialled.port == Some(api) {
                    return None;
                }
                let finding = Finding::warning(
                    Kind::ApiUnreachable,
                    format!("{name} dials {dialled}, where no API server listens"),
                );
                let finding = match node.role {
                    Role::Server => finding.at(port, format!("the API on {} is on port {api}", node.name)),
                    Role::Agent => finding.at(host, format!("{} is not a server", node.name)),
                };
                Finding {
                    automatic: false,
                    ..self.advise(cni, finding.note("that is right only if you run a load balancer there"))
                }
            }
            (false, None) => return None,
        };
        let doubt = class.doubt().filter(|_| endpoint.is_loopback());
        Some(
            Need::hopeless(finding.log(format!(
                "Unable to contact k8s api-server: dial tcp {dialled}: connect: connection refused"
            )))
            .doubt(doubt),
        )
    }

    /// Adds the cure for a CNI that cannot reach the API: an address that needs nothing else.
    pub(super) fn advise(&self, cni: &Cni, finding: Finding) -> Finding {
        let (host, port) = (&cni.api_host, &cni.api_port);
        if let Some(advice) = cni.replacement_advice.as_ref().filter(|_| !host.is_written()) {
            return finding.suggest(&advice.help, advice.edits.clone());
        }
        let names =
            if cni.rendered { ("k8sServiceHost", "k8sServicePort") } else { (&*host.name, &*port.name) };
        let Some(Endpoint { host: safe, port: Some(safe_port) }) = self.plan.safe_api_address() else {
            return finding.help(format!(
                "set `{}` and `{}` to the address of a server, or of a load balancer in front of them",
                names.0, names.1
            ));
        };
        let why = match self.plan.platform {
            platform
                if safe == "127.0.0.1"
                    && platform != Platform::Kubeadm
                    && platform != Platform::Kubespray =>
            {
                format!("where {} offers the API on every node", platform.name())
            }
            _ if self.plan.endpoint.is_unset() => "the first server's own address".to_owned(),
            _ => "the cluster's own endpoint".to_owned(),
        };
        let help = format!("set `{}: {safe}` and `{}: {safe_port}`, {why}", names.0, names.1);
        let mut edits = vec![host.set(&safe), port.set(safe_port)];
        if host.get().is_some_and(Endpoint::is_loopback) && safe == "127.0.0.1" {
            edits.remove(0);
        }
        // Rendered manifests are overwritten by the next `helm upgrade`, and a list of URLs is not one host.
        if cni.rendered || host.name.ends_with("URLs") {
            finding.help(help)
        } else {
            finding.fix(help, edits)
        }
    }
}
