//! Variables that are set, but not for the hosts that need them.

use super::{Installer, Project, Vars};
use crate::fact::{Ansible, Fact};
use crate::setting::{Lookup, why_unknown};
use crate::value::{Origin, Value};
use crate::world::World;

/// Settings that describe the whole cluster, so that every node must see the same value.
fn cluster_wide(installer: Installer) -> &'static [&'static str] {
    match installer {
        Installer::Kubespray => {
            &["kube_network_plugin", "kube_pods_subnet", "kube_service_addresses", "kube_proxy_remove"]
        }
        Installer::Rke2Role => &["rke2_api_ip", "disable_kube_proxy", "rke2_ha_mode"],
    }
}

/// A variable file whose name matches no group is never loaded.
pub fn stray_files(world: &World, project: &Project) {
    for (group, tree) in &project.stray {
        let names = cluster_wide(project.installer).iter().chain(&["rke2_cni"]);
        let Some(slot) = names.filter_map(|name| tree.entry(name)?.slot.as_ref()).next() else { continue };
        let squashed = |name: &str| name.replace(['-', '_'], "");
        let meant = project.inventory.groups.keys().find(|known| squashed(known) == squashed(group)).cloned();
        world.observe(Fact::Ansible(Ansible::StrayFile {
            key: Origin::Written(slot.key.clone()),
            group: group.clone(),
            meant,
        }));
    }
}

pub fn same_everywhere(world: &World, project: &Project, nodes: &[&Vars]) {
    let Some((first, others)) = nodes.split_first() else { return };
    for name in cluster_wide(project.installer) {
        let seen_by =
            |host: &Vars| match host.lookup(name).get() {
                Some(value) if why_unknown(value).is_some() => None,
                value => Some(value.and_then(|v| {
                    v.flag().map(|flag| flag.to_string()).or(Value::text(v).map(str::to_owned))
                })),
            };
        let off = |seen: Option<String>| seen.filter(|text| text != "false");
        let Some(expected) = seen_by(first) else { continue };
        let Some(other) =
            others.iter().find(|host| seen_by(host).is_some_and(|seen| off(seen) != off(expected.clone())))
        else {
            continue;
        };
        let hosts = [*first, *other].map(|host| (host.host.clone(), host.origin.clone(), host.lookup(name)));
        world.observe(Fact::Ansible(Ansible::Differs { name, hosts: Box::new(hosts) }));
    }
}

/// Kubespray decides whether workers get etcd certificates once, with the first etcd host's variables.
pub fn etcd_certificates(world: &World, project: &Project, server: &Vars) {
    let Some(etcd) = project.members("etcd").first().copied().filter(|etcd| !etcd.is_in("k8s_cluster"))
    else {
        return;
    };
    let plugin = world.read::<String>(server, "kube_network_plugin");
    let seen = world.read::<String>(etcd, "kube_network_plugin");
    let deployment = world.read::<String>(etcd, "etcd_deployment_type");
    let needs_certificates = plugin.is("cilium") || plugin.is("flannel");
    if !needs_certificates || !seen.is("calico") || deployment.is("kubeadm") || deployment.is_unknown() {
        return;
    }
    world.observe(Fact::Ansible(Ansible::EtcdHostUnaware {
        host: etcd.host.clone(),
        origin: etcd.origin.clone(),
        plugin,
    }));
}
