//! One reader for each platform, installer and add-on. Together they fill a [`Plan`].

pub mod addons;
pub mod ansible;
mod balancer;
pub mod cilium;
mod cni;
pub mod command;
mod components;
mod helm_controller;
pub mod k0s;
pub mod kind;
pub mod kube_vip;
pub mod kubeadm;
pub mod kustomize;
pub mod nearest;
pub mod rancher;
pub mod release;
pub mod talos;
pub mod terraform;
pub mod workload;

use std::rc::Rc;

use crate::assume::Assumed;
use crate::plan::{Machine, Network, Plan};
use crate::platform::Platform;
use crate::setting::Setting;
use crate::value::{Origin, Value};
use crate::version::Versions;
use crate::world::World;
pub use release::Release;

/// What brings the nodes up.
#[derive(Clone)]
pub enum Base {
    Rancher(Platform, Vec<Machine>, Versions),
    Talos(Rc<talos::Cluster>),
    /// A ClusterConfig.
    K0s(Value),
    Kind(Value),
    /// A ClusterConfiguration, or else an InitConfiguration.
    Kubeadm(Value),
    Ansible(Rc<ansible::Project>),
    Terraform(Rc<terraform::Project>),
    /// The files hold only add-ons.
    Unseen(Origin),
}

/// The files of one cluster.
#[derive(Clone)]
pub struct Cluster {
    pub name: String,
    pub base: Base,
    pub releases: Vec<Release>,
    /// Installations of a CNI that one of `releases` takes over from, such as a bootstrap helmfile's.
    pub first_boot: Vec<Release>,
    /// Whether its CNI is just as near to a cluster of another platform, and so may not be its own.
    pub shares_cni: bool,
    /// Kubernetes objects, kubeadm documents and kubeconfigs.
    pub objects: Vec<Value>,
}

/// A plan without its add-ons, and those that the platform or installer brings itself.
pub struct Draft {
    pub plan: Plan,
    pub releases: Vec<Release>,
    pub objects: Vec<Value>,
    /// The installer and its setting, if it deploys only the manifests listed there.
    pub manifest_list: Option<Setting<Value>>,
}

impl Draft {
    pub fn new(plan: Plan) -> Self {
        Self { plan, releases: Vec::new(), objects: Vec::new(), manifest_list: None }
    }

    /// Adds what is installed on top, and what `--assume` says.
    pub fn finish(mut self, world: &World, releases: &[Release], objects: &[Value]) -> Plan {
        for assumed in world.assumed() {
            match assumed {
                Assumed::NodeNetwork(ranges) => {
                    self.plan.networks.extend(ranges.iter().map(|range| Network {
                        name: "the node network".into(),
                        range: Setting::known("node-network", *range, &Origin::Assumed),
                    }))
                }
                Assumed::Nodes(count) => self.plan.assumed_nodes = *count,
                Assumed::KubeProxy(on) => {
                    self.plan.kube_proxy = Setting::known("kube-proxy", *on, &Origin::Assumed)
                }
                Assumed::Version(..) | Assumed::Platform(_) => {}
            }
        }
        addons::apply(world, self, releases, objects)
    }
}

impl Cluster {
    /// The cluster as each of its first installations leaves it.
    pub fn first_boots(&self) -> impl Iterator<Item = Cluster> {
        self.first_boot.iter().take(crate::limits::VARIANTS).map(|first| {
            let others = self.releases.iter().filter(|release| release.app != first.app);
            let releases = others.chain([first]).cloned().collect();
            Cluster {
                name: self.name.clone(),
                base: self.base.clone(),
                releases,
                first_boot: Vec::new(),
                shares_cni: self.shares_cni,
                objects: self.objects.clone(),
            }
        })
    }

    pub fn plan(&self, world: &World) -> Plan {
        let assumed =
            world.assumed().rev().find_map(|a| if let Assumed::Platform(p) = a { Some(*p) } else { None });
        let draft = match &self.base {
            Base::Talos(cluster) => talos::draft(world, cluster),
            Base::K0s(config) => k0s::draft(world, config),
            Base::Kind(config) => kind::draft(world, config),
            Base::Rancher(platform, machines, installed) => {
                let hinted = || {
                    assumed
                        .filter(|p| p.is_rancher())
                        .unwrap_or_else(|| rancher::platform_of_objects(&self.objects))
                };
                let platform = if *platform == Platform::Unknown { hinted() } else { *platform };
                let planned = rancher::planned_version(&self.objects);
                rancher::draft(
                    world,
                    platform,
                    machines,
                    if planned == Versions::ANY { *installed } else { planned },
                )
            }
            Base::Kubeadm(config) => kubeadm::draft(world, config, &self.objects),
            Base::Ansible(project) => project.draft(world),
            Base::Terraform(project) => project.draft(world),
            Base::Unseen(origin) => {
                let mut plan =
                    Plan::new(assumed.unwrap_or_else(|| rancher::platform_of_objects(&self.objects)), origin);
                plan.kubernetes = rancher::planned_version(&self.objects);
                rancher::draft_without_config(world, plan, &self.objects)
            }
        };
        draft.finish(world, &self.releases, &self.objects)
    }
}

/// The objects of one kind.
pub fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object.text_at("kind") == kind)
}

/// The value of a flag among `name=value` strings, with or without dashes.
pub fn flag(arguments: &Setting<Value>, name: &str) -> Setting<Value> {
    let Some(list) = arguments.get() else { return Setting::unset(name) };
    let found = list.one_or_many().iter().rev().find_map(|argument| {
        let value = argument.text()?.trim_start_matches('-').strip_prefix(name)?.strip_prefix('=')?;
        Some(Value::string(value, &argument.origin))
    });
    let unknown = || list.one_or_many().iter().find(|argument| argument.why_unknown().is_some()).cloned();
    match found.or_else(unknown) {
        Some(value) => Setting::known(name, value.clone(), &value.origin),
        None => Setting::unset(name),
    }
}
