//! What the holder of a virtual address needs before it can announce it.

use super::Boot;
use super::graph::{Cause, Graph, Need, Step};
use super::schedule::Workload;
use crate::finding::{Finding, Kind, Severity};
use crate::net::Endpoint;
use crate::plan::{Runs, Vip, VipApi};
use crate::platform::Platform;
use crate::version::{Product, v};

impl Boot<'_> {
    pub(super) fn vips(&self, graph: &mut Graph) {
        for (vip, address) in self.plan.vips.iter().filter_map(|vip| Some((vip, vip.address.get()?))) {
            let step = Step::Vip(address.host.clone());
            let mut common = self
                .installation(vip.holder, &vip.install, &vip.address.origin)
                .into_iter()
                .min_by_key(Vec::len)
                .unwrap_or_default();
            common.extend(self.late_installation(vip, address));
            common.extend(self.election(vip, address));
            if let Some(need) = self.credential(vip, address) {
                let because = "`kubeadm init` grants them by a call to the control-plane endpoint";
                graph.add(
                    Step::AdminRights,
                    "the rights of admin.conf",
                    vec![vec![Need::on(step.clone(), because)]],
                );
                common.push(need);
            }
            let places = match &vip.runs {
                Runs::OnHost => vec![Vec::new()],
                Runs::Pod(placement) => {
                    let name = vip.holder.to_owned();
                    self.somewhere(&Workload {
                        name,
                        placement,
                        origin: &vip.address.origin,
                        cause: Cause::Taint,
                        is_daemon: false,
                    })
                }
                Runs::AsService => {
                    let finding = self.loop_finding(
                        vip,
                        address,
                        "is a LoadBalancer Service's, which needs the network",
                        "a Service's address",
                    );
                    vec![vec![
                        Need::on(Step::Ready(0), "a Service's address is announced only from a working node")
                            .blame(Cause::Address, finding),
                    ]]
                }
            };
            let ways = places.into_iter().map(|place| [place, common.clone()].concat()).collect();
            graph.add(step, format!("the VIP {} ({})", address.host, vip.holder), ways);
        }
    }

    /// A loop through a VIP is best cut where the CNI dials it, if the platform has an address that needs none.
    fn loop_finding(&self, vip: &Vip, address: &Endpoint, problem: &str, label: &str) -> Finding {
        let dialler = self.cni.filter(|cni| cni.api_host.get().is_some_and(|host| vip.holds(host)));
        let mut finding =
            Finding::error(Kind::BootCycle, format!("the VIP {} never comes up: it {problem}", address.host));
        if let Some(cni) = dialler {
            finding = finding.at(&cni.api_host, format!("{} dials the VIP", cni.app.name()));
        }
        finding = finding
            .at(&vip.address, label)
            .log(format!("dial tcp {}: connect: no route to host", Endpoint::new(&address.host, 6443)));
        let remedy = vip.remedy.as_deref().unwrap_or(match vip.runs {
            Runs::AsService => "dial an address that does not depend on a Service",
            _ => "give kube-vip the node's own API server: mount a kubeconfig as /etc/kubernetes/admin.conf, and alias `kubernetes` to 127.0.0.1",
        });
        match dialler.filter(|_| self.plan.platform.is_rancher()) {
            Some(cni) => self.advise(cni, finding.note(format!("another way out: {remedy}"))),
            None => finding.help(remedy),
        }
    }

    fn late_installation(&self, vip: &Vip, address: &Endpoint) -> Option<Need> {
        let installer = vip.installed_late_by.as_ref()?;
        let finding =
            self.loop_finding(vip, address, "is deployed only once a node is Ready", "held by kube-vip");
        let because = format!("{installer} deploys it only after the first server is Ready");
        Some(Need::on(Step::Ready(0), because).blame(Cause::InstallOrder, finding))
    }

    /// kube-vip announces the address only while it holds a Lease, and so needs the API first.
    fn election(&self, vip: &Vip, address: &Endpoint) -> Option<Need> {
        let (step, origin, through) = match &vip.api {
            VipApi::Local => return None,
            VipApi::ClusterIp(origin) => (Step::Services, origin, "the ClusterIP".to_owned()),
            VipApi::Dials(endpoint) => {
                (self.provider(endpoint.get()?)?, &endpoint.origin, endpoint.get()?.host.clone())
            }
            VipApi::MissingAlias(origin) => {
                let finding = Finding::error(Kind::ApiUnreachable, "kube-vip dials the API as `kubernetes`, a name that its pod cannot resolve")
                    .label(origin, "with this file mounted, it dials kubernetes:6443")
                    .at(&vip.address, "so this address never comes up")
                    .log("error retrieving resource lock kube-system/plndr-cp-lock: dial tcp: lookup kubernetes: no such host");
                return Some(Need::hopeless(
                    finding.help("add `hostAliases: [{ip: 127.0.0.1, hostnames: [kubernetes]}]` to the pod"),
                ));
            }
        };
        let finding = self.loop_finding(
            vip,
            address,
            &format!("needs a lease, which kube-vip takes through {through}"),
            "held by kube-vip",
        );
        let finding = finding.label(origin, format!("kube-vip reaches the API through {through}"));
        let dialled =
            self.cluster_ip().filter(|_| step == Step::Services).map_or(through.clone(), |ip| ip.to_string());
        let finding = finding.log(format!(
            "error retrieving resource lock kube-system/plndr-cp-lock: dial tcp {dialled}: i/o timeout"
        ));
        Some(
            Need::on(step, format!("kube-vip takes its lease through {through}"))
                .blame(Cause::Address, finding),
        )
    }

    /// From 1.29, `admin.conf` has no rights until `kubeadm init` has reached the control-plane endpoint.
    fn credential(&self, vip: &Vip, address: &Endpoint) -> Option<Need> {
        let (plan, path) = (self.plan, vip.admin_conf.as_ref()?);
        let endpoint = plan
            .endpoint
            .get()
            .filter(|endpoint| endpoint.host == address.host || endpoint.address().is_none())?;
        let is_kubeadm = matches!(plan.platform, Platform::Kubeadm | Platform::Kubespray);
        if plan.built || !is_kubeadm || self.world.version(Product::Kubernetes, plan.kubernetes) < v(1, 29, 0)
        {
            return None;
        }
        // Only the first node, and only during `kubeadm init`, needs the other file.
        let finding = Finding::new(Kind::BootCycle, Severity::Warning, "kube-vip cannot raise the VIP during `kubeadm init`: admin.conf has no rights yet")
            .at(path, "from Kubernetes 1.29 this file gets its rights late")
            .at(&plan.endpoint, format!("kubeadm grants them through {}", endpoint.host))
            .log("leases.coordination.k8s.io \"plndr-cp-lock\" is forbidden: User \"kubernetes-admin\" cannot get resource \"leases\"");
        let finding = match &vip.remedy {
            Some(remedy) => finding.help(remedy),
            None => finding
                .note("nodes that join later keep admin.conf, and the first may go back to it after the init")
                .suggest(
                    "on the first node, mount super-admin.conf instead",
                    [path.set("/etc/kubernetes/super-admin.conf")],
                ),
        };
        Some(
            Need::on(Step::AdminRights, "kube-vip takes its lease with admin.conf")
                .blame(Cause::Credential, finding),
        )
    }
}
