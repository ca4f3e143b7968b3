//! ansible-role-rke2 (`lablabs.rke2`).

use std::path::Path;

use super::{Project, Vars, scope};
use crate::fact::{Ansible, Fact};
use crate::files::Files;
use crate::net::Endpoint;
use crate::plan::Machine;
use crate::plan::{Role, Runs, Vip, VipApi};
use crate::platform::Platform;
use crate::read::Draft;
use crate::read::rancher;
use crate::refusals::Subject;
use crate::setting::{Layers, Lookup, Setting};
use crate::source::SyntaxError;
use crate::syntax::embedded;
use crate::taint::Placement;
use crate::value::{Origin, Value};
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

const ROLE: &str = "ansible-role-rke2";

/// The defaults that never changed, which the user's own templates may refer to.
pub fn defaults() -> Layers {
    Layers::defaults(
        ROLE,
        &[
            ("rke2_version", "v1.25.3+rke2r1"),
            ("rke2_cni", "canal"),
            ("rke2_apiserver_dest_port", "6443"),
            ("rke2_ha_mode", "false"),
            ("rke2_ha_mode_keepalived", "true"),
            ("rke2_ha_mode_kubevip", "false"),
            ("rke2_servers_group_name", "masters"),
            ("rke2_agents_group_name", "workers"),
            ("rke2_cloud_provider_name", "external"),
            ("rke2_data_path", "/var/lib/rancher/rke2"),
        ],
    )
}

/// The hosts of the group that a variable names, as the hosts themselves see that variable.
fn members<'a>(project: &'a Project, variable: &str) -> Vec<&'a Vars> {
    let own_group =
        |host: &Vars| Some(host.lookup(variable).get()?.text()?.to_owned()).filter(|group| host.is_in(group));
    project.hosts.iter().find_map(own_group).map_or(Vec::new(), |group| project.members(&group))
}

pub fn servers(project: &Project) -> Vec<&Vars> {
    members(project, "rke2_servers_group_name")
}

/// The objects in the listed manifests, which the role renders as Jinja with the first server's variables.
pub fn load_manifests(
    project: &Project,
    files: &Files,
    playbook_dir: &Path,
) -> Result<Vec<Value>, SyntaxError> {
    let Some(server) = servers(project).first().copied() else { return Ok(Vec::new()) };
    let mut objects = Vec::new();
    for list in ["rke2_custom_manifests", "rke2_static_pods"].map(|name| server.lookup(name)) {
        for entry in list.get().map_or(&[][..], Value::one_or_many) {
            let dirs = [playbook_dir, &project.home].into_iter().flat_map(|dir| dir.ancestors().take(4));
            let mut places = dirs.flat_map(|dir| [dir.to_owned(), dir.join("templates"), dir.join("files")]);
            let by_name = |path: &str| {
                files.paths.iter().find(|found| found.file_name() == Path::new(path).file_name())
            };
            let source = entry.known_part().text().and_then(|path| {
                places.find_map(|dir| files.claim(&dir.join(path))).or_else(|| files.claim(by_name(path)?))
            });
            objects.extend(match source {
                Some(source) => {
                    let text = Value::string(&source.text, &Origin::Written(source.whole()));
                    let documents = embedded::documents(&server.render(&text))?;
                    let opaque = documents.iter().any(|document| !document.is_map())
                        && source.text.contains("HelmChartConfig");
                    if opaque {
                        vec![unreadable_config("its manifest cannot be rendered here", &text.origin)]
                    } else {
                        documents
                    }
                }
                None if entry.text().is_some_and(|path| !path.contains("cilium")) => continue,
                None => vec![unreadable_config(
                    "it may be set in this manifest, which is not among the files",
                    &entry.origin,
                )],
            });
        }
    }
    Ok(objects)
}

/// Stands for a HelmChartConfig of RKE2's Cilium whose values cannot be told.
pub fn unreadable_config(why: &str, origin: &Origin) -> Value {
    let text = |text: &str| Value::string(text, &Origin::default_of(ROLE));
    let metadata = Value::map([("name", text("rke2-cilium")), ("namespace", text("kube-system"))], origin);
    let spec = Value::unknown(why, origin).nested("values");
    Value::map([("kind", text("HelmChartConfig")), ("metadata", metadata), ("spec", spec)], origin)
}

fn machine(world: &World, host: &Vars, role: Role, version: Version) -> Machine {
    let mut config = Layers::default();
    let variables: &[(&'static str, &str)] = match role {
        Role::Server => &[
            ("cni", "rke2_cni"),
            ("disable", "rke2_disable"),
            ("node-taint", "rke2_server_node_taints"),
            ("tls-san", "rke2_additional_sans"),
            ("kube-controller-manager-arg", "rke2_kube_controller_manager_arg"),
            ("disable-cloud-controller", "rke2_disable_cloud_controller"),
        ],
        Role::Agent => &[("node-taint", "rke2_agent_node_taints")],
    };
    let shared = [
        ("disable-kube-proxy", "disable_kube_proxy"),
        ("kubelet-arg", "rke2_kubelet_arg"),
        ("bind-address", "rke2_bind_address"),
    ];
    if version == v(1, 22, 1) {
        config.supply("ansible-role-rke2 1.22.1", &[("disable-kube-proxy", "true")]);
    }
    variables.iter().chain(&shared).for_each(|(key, name)| config.pass(key, host.lookup(name)));
    if world.read::<bool>(host, "rke2_disable_cloud_controller").is_true() {
        config.pass("cloud-provider-name", host.lookup("rke2_cloud_provider_name"));
    }
    config.pass("node-ip", super::kubespray::address(host, &["ansible_host"]));

    let options =
        host.lookup(if role == Role::Server { "rke2_server_options" } else { "rke2_agent_options" });
    for option in options.get().map_or(&[][..], Value::one_or_many) {
        let tree = embedded::document(option).ok().filter(Value::is_map);
        // An option is one line, so one that cannot be evaluated hides only its own key.
        let hidden = || {
            Some(Value::unknown(option.why_unknown()?, &option.origin))
                .filter(|_| option.known_part().text().is_none())
        };
        tree.or_else(hidden).into_iter().for_each(|tree| config.push(tree));
    }
    if role == Role::Server && version >= v(1, 36, 0) {
        for (key, name, default) in [
            ("cluster-cidr", "rke2_cluster_cidr", "10.42.0.0/16"),
            ("service-cidr", "rke2_service_cidr", "10.43.0.0/16"),
        ] {
            let (variable, option) = (host.lookup(name), config.lookup(key));
            if variable.is_unset()
                && option.is_written()
                && option.get().and_then(Value::text).is_some_and(|range| range != default)
            {
                world.observe(Fact::Ansible(Ansible::OptionOverridden { option, variable: name }));
            }
            config.supply(ROLE, &[(key, default)]);
            config.pass(key, variable);
        }
    }
    Machine { name: host.host.clone(), role, count: 1, origin: host.origin.clone(), config }
}

pub fn draft(world: &World, project: &Project) -> Draft {
    let servers = servers(project);
    let mut agents = members(project, "rke2_agents_group_name");
    agents.retain(|agent| servers.iter().all(|server| !std::ptr::eq(*server, *agent)));
    let first = servers[0];
    let versions = plausible_versions(project, first);
    let version = world.version(Product::AnsibleRole, versions);
    let title = world.name(Product::AnsibleRole, versions);
    scope::same_everywhere(world, project, &[&servers[..], &agents[..]].concat());
    misnamed_variables(world, first, version);

    let roles =
        servers.iter().map(|host| (host, Role::Server)).chain(agents.iter().map(|host| (host, Role::Agent)));
    let machines: Vec<Machine> = roles.map(|(host, role)| machine(world, host, role, version)).collect();
    let rke2 =
        world.read::<String>(first, "rke2_version").get().map_or(Versions::ANY, |text| Versions::parse(text));
    let mut draft = rancher::draft(world, Platform::Rke2, &machines, rke2);
    draft.objects.clone_from(&project.manifests);
    draft.manifest_list = (!project.copies_manifests).then(|| first.lookup("rke2_custom_manifests"));

    let plan = &mut draft.plan;
    let address: Setting<Endpoint> = world.read(first, "rke2_api_ip");
    plan.endpoint = address.clone();
    for node in plan.nodes.iter_mut().skip(1) {
        node.joins = address.clone();
    }
    // Only the string `none` skips the wait; a list that holds it does not.
    let cni = first.lookup("rke2_cni");
    if cni.get().is_some_and(|cni| cni.why_unknown().is_none() && cni.text() != Some("none")) {
        plan.waits_for_first_node = Some(title.clone());
    }
    let modes = ["rke2_ha_mode", "rke2_ha_mode_keepalived", "rke2_ha_mode_kubevip"];
    plan.add(Subject::Rke2Role, first.select(&modes), &project.origin, versions);
    let mode = modes.map(|name| world.read::<bool>(first, name));
    match mode.each_ref().map(|flag| flag.get().copied()) {
        [Some(true), Some(true), _] => plan.vips.push(Vip::new("keepalived", address, Runs::OnHost)),
        [Some(true), Some(false), Some(true)] if version >= v(1, 10, 0) => {
            let mut vip = Vip::new(
                "kube-vip",
                address,
                Runs::Pod(Placement { servers_only: true, ..Placement::anywhere() }),
            );
            vip.installed_late_by = plan.waits_for_first_node.clone().filter(|_| version < v(1, 26, 0));
            if version < v(1, 32, 0) {
                vip.api = VipApi::ClusterIp(mode[2].origin.clone());
                vip.remedy = Some("upgrade the role to 1.32.0 or later".into());
            }
            vip.values.pass("vip_interface", first.lookup("rke2_interface"));
            first.family("rke2_kubevip_").into_iter().for_each(|own| vip.values.mention(own));
            vip.values.pass("svc_enable", first.lookup("rke2_kubevip_svc_enable"));
            vip.values.pass("lb_enable", first.lookup("rke2_kubevip_ipvs_lb_enable"));
            vip.values.pass("range-global", first.lookup("rke2_loadbalancer_ip_range.range-global"));
            plan.vips.push(vip);
        }
        _ => {}
    }
    draft
}

/// Without a pin, the role is at least as new as the variables that are given to it.
fn plausible_versions(project: &Project, server: &Vars) -> Versions {
    let sets = |name: &str| server.lookup(name).is_written();
    match project.versions {
        Versions::ANY if sets("rke2_cluster_cidr") || sets("rke2_service_cidr") => {
            Versions::ANY.since(v(1, 36, 0))
        }
        // 1.22.1, which switched kube-proxy off by default, was replaced too soon to be assumed.
        Versions::ANY => Versions::ANY.since(v(1, 22, 2)),
        pinned => pinned,
    }
}

fn misnamed_variables(world: &World, server: &Vars, version: Version) {
    let prefixed = server.lookup("rke2_disable_kube_proxy");
    if prefixed.is_written() && server.lookup("disable_kube_proxy").is_unset() {
        world.observe(Fact::Ansible(Ansible::Misnamed { variable: prefixed, meant: "disable_kube_proxy" }));
    }
    for range in ["rke2_cluster_cidr", "rke2_service_cidr"].map(|name| server.lookup(name)) {
        if range.is_written() && version < v(1, 36, 0) {
            world.observe(Fact::Ansible(Ansible::RangeNotReadYet(range)));
        } else if range.get().and_then(Value::text).is_some_and(|text| !text.starts_with('[')) {
            world.observe(Fact::Ansible(Ansible::RangeNotAList(range)));
        }
    }
}
