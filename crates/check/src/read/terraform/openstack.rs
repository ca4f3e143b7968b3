//! terraform-openstack-rke2 (`zifeo/rke2/openstack`).

use ipnet::IpNet;

use super::{Pool, Project};
use crate::fact::{Fact, Terraform};
use crate::net::{self, Endpoint};
use crate::plan::Machine;
use crate::plan::{App, LostValues, Network, Role};
use crate::platform::Platform;
use crate::read::Draft;
use crate::read::rancher;
use crate::setting::{Layers, Lookup, Setting};
use crate::syntax::embedded;
use crate::syntax::hcl::Call;
use crate::value::Value;
use crate::version::{Product, Version, Versions, v};
use crate::world::World;

const MODULE: &str = "terraform-openstack-rke2";

pub fn draft(world: &World, project: &Project) -> Draft {
    let call = &project.call;
    let is_recent = ["ff_with_kubeproxy", "cluster_cidr", "service_cidr", "cni"]
        .iter()
        .any(|argument| call.has(argument));
    let versions = project.versions.since(if is_recent { v(3, 10, 0) } else { v(1, 0, 0) });
    let version = world.version(Product::OpenStack, versions);
    let title = world.name(Product::OpenStack, versions);

    let (servers, all_servers) = project.pools(world, "servers", "nodes_count");
    let (agents, all_agents) = project.pools(world, "agents", "nodes_count");
    let pools =
        servers.iter().map(|pool| (pool, Role::Server)).chain(agents.iter().map(|pool| (pool, Role::Agent)));
    let mut machines: Vec<Machine> =
        pools.map(|(pool, role)| machine(world, call, version, pool, role)).filter(|m| m.count > 0).collect();
    if servers.is_empty() {
        let unknown = Pool {
            settings: Value::list([], &call.origin()),
            name: "a server".into(),
            count: 1,
            is_counted: false,
        };
        machines.insert(0, machine(world, call, version, &unknown, Role::Server));
    }
    let rke2 = servers.first().map(|server| world.read::<String>(&server.settings, "rke2_version"));
    let rke2 = rke2.and_then(|rke2| rke2.get().map(|text| Versions::parse(text))).unwrap_or(Versions::ANY);
    let mut draft = rancher::draft(world, Platform::Rke2, &machines, rke2);

    let plan = &mut draft.plan;
    plan.all_nodes_known = all_servers && all_agents;
    let subnets = [("servers", "192.168.42.0/24"), ("agents", "192.168.43.0/24"), ("lb", "192.168.44.0/24")]
        .map(|(name, default)| {
            let given = world.read::<IpNet>(call, &format!("subnet_{name}_cidr"));
            let range = net::parse_range(default).map_or(given.clone(), |default| given.or(default, MODULE));
            plan.networks.push(Network { name: format!("the {name} subnet"), range: range.clone() });
            range
        });
    let (subnet, offset) = match version {
        _ if version < v(2, 0, 3) => (&subnets[2], 3),
        _ if version < v(3, 0, 0) => (&subnets[2], 4),
        _ => (&subnets[0], 4),
    };
    let chosen =
        world.read::<Endpoint>(call, "subnet_servers_vip").or_else(|| world.read(call, "lb_internal_ip"));
    plan.endpoint =
        chosen.or_else(|| subnet.derive(|&subnet| Some(Endpoint::new(net::host(subnet, offset)?, 6443))));
    for node in &mut plan.nodes {
        node.certificate_names = Setting::unknown("tls-san");
    }
    let bootstrap: Setting<bool> = world.read(call, "bootstrap");
    if bootstrap.is_off() {
        world.observe(Fact::Terraform(Terraform::NoFounder { bootstrap, module: call.origin() }));
    }

    let address = plan.endpoint.get().map(|endpoint| endpoint.host.clone());
    for release in draft.releases.iter_mut().filter(|release| release.app == App::Cilium) {
        release.origin = servers
            .first()
            .map_or(project.version_origin(), |server| server.settings.origin_at("rke2_version"));
        let keeps_proxy = draft.plan.kube_proxy.is_true();
        let (replacement, host) = match version >= v(3, 9, 0) {
            true => (if keeps_proxy { "false" } else { "true" }, "127.0.0.1"),
            false => ("strict", address.as_deref().unwrap_or("127.0.0.1")),
        };
        release.values.supply(&title, &[("kubeProxyReplacement", replacement)]);
        if (v(1, 0, 0)..v(1, 0, 4)).contains(&version) {
            release.lost_values = Some(LostValues {
                origin: project.version_origin(),
                why: "versions 1.0.0 to 1.0.3 stage Cilium's values in /tmp, which a reboot during the first boot empties".into(),
                help: "use version 1.1.0 or later of the module".into(),
                certain: false,
            });
        } else {
            release.values.supply(&title, &[("k8sServiceHost", host), ("k8sServicePort", "6443")]);
        }
        if version < v(3, 9, 0) {
            let help =
                "use version 3.9 or later of the module, or an RKE2 release with Cilium 1.15 or older".into();
            release.replacement_advice = Some(crate::plan::Advice { help, edits: Vec::new() });
        }
    }
    draft
}

fn machine(world: &World, call: &Call, version: Version, pool: &Pool, role: Role) -> Machine {
    let mut config = Layers::default();
    if role == Role::Server {
        let taint = if version < v(4, 0, 0) {
            "CriticalAddonsOnly=true:NoExecute"
        } else {
            "node-role.kubernetes.io/control-plane:NoSchedule"
        };
        let proxy = if version < v(1, 0, 0) { "false" } else { "true" };
        config.supply(MODULE, &[("cni", "cilium"), ("disable-kube-proxy", proxy), ("node-taint", taint)]);
        for (key, argument) in
            [("cni", "cni"), ("cluster-cidr", "cluster_cidr"), ("service-cidr", "service_cidr")]
        {
            config.pass(key, call.lookup(argument));
        }
        config.pass(
            "disable-kube-proxy",
            call.lookup("ff_with_kubeproxy").translate(|with| Some((!with.flag()?).to_string())),
        );
    }
    let extra = pool.settings.lookup("rke2_config");
    match extra.get().map(embedded::document) {
        Some(Ok(tree)) if version < v(3, 10, 0) => config.push(tree),
        Some(Err(error)) if version < v(3, 10, 0) => {
            world.observe(Fact::Terraform(Terraform::ConfigUnparsable(error)));
        }
        // Only what would have changed the network is worth a warning here.
        Some(Ok(tree))
            if ["cni", "cluster-cidr", "service-cidr", "cluster-dns", "disable-kube-proxy"]
                .iter()
                .any(|key| tree.entry(key).is_some()) =>
        {
            world.observe(Fact::Terraform(Terraform::ConfigNotWritten(extra)));
        }
        _ => {}
    }
    Machine { name: pool.name.clone(), role, count: pool.count, origin: pool.settings.origin.clone(), config }
}
