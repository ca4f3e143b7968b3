//! What follows from the facts that readers observe.

use crate::fact::{Ansible, Fact, Terraform};
use crate::finding::{Finding, Kind, Severity, count, quoted};
use crate::plan::{Install, Plan};
use crate::value::Value;
use crate::version::Product;
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    world.take_facts().into_iter().for_each(|fact| world.report(finding(fact)));
    for cni in &plan.cnis {
        let Install::GitOps(tool) = cni.install else { continue };
        let message =
            format!("{} is managed by {tool}, so it is taken as already bootstrapped", cni.app.name());
        let how = format!(
            "{tool}'s own pods need a network: on a new cluster, install the chart once by other means"
        );
        world.report(Finding::new(Kind::Bootstrap, Severity::Note, message).label(&cni.origin, "").note(how));
    }
}

fn finding(fact: Fact) -> Finding {
    match fact {
        Fact::ValuesUnparsable { chart, error } => {
            let message = format!("the values for {chart} are not valid YAML: {}", error.cause);
            Finding::syntax(Kind::InvalidValue, message, &error)
                .help("Helm cannot install the chart until they parse")
        }
        Fact::ValuesLost { chart, origin, why, help, edits } => {
            Finding::warning(Kind::IgnoredSetting, format!("these values never reach {chart}"))
                .label(&origin, why)
                .fix(help, edits)
        }
        Fact::ChartNeverCreated { chart, origin, why, help } => {
            Finding::warning(Kind::IgnoredSetting, format!("the HelmChart for {chart} is never created"))
                .label(&origin, why)
                .help(help)
        }
        Fact::UnknownCni { installer, plugin } => {
            let name = quoted(plugin.get().map_or("", String::as_str));
            match installer {
Product::Kubespray => Finding::error(Kind::InvalidValue, format!("Kubespray has no network plugin {name}")).at(&plugin, "").help("for a CNI that it does not know, use `custom_cni` or `cni`"),
_ => Finding::error(Kind::InvalidValue, format!("{} has no CNI {name}", installer.name())).at(&plugin, "expected flannel, calico or cilium").help("for another CNI, switch Flannel off in `control_planes_custom_config` and place its manifest with `preinstall_exec`"),
}
        }
        Fact::Ansible(fact) => ansible(fact),
        Fact::Terraform(fact) => terraform(fact),
    }
}

fn ansible(fact: Ansible) -> Finding {
    match fact {
        Ansible::StrayFile { key, group, meant } => {
            let message =
                format!("the inventory has no group {}, so these variables reach no host", quoted(&group));
            Finding::warning(Kind::VariableScope, message).label(&key, "").help(match meant {
                Some(known) => format!("name it after the group `{known}`"),
                None => "name it after a group of the inventory, or move the variables to `group_vars/all`"
                    .to_owned(),
            })
        }
        Ansible::Differs { name, mut hosts } => {
            let finding =
                Finding::warning(Kind::VariableScope, format!("`{name}` is not the same on every node"));
            hosts.sort_by_key(|(.., seen)| !seen.is_written());
            let finding =
                hosts.iter().fold(finding, |finding, (host, origin, seen)| match seen.is_written() {
                    true => finding.at(seen, format!("{host} sees this")),
                    false => finding.label(origin, "this host keeps the default"),
                });
            finding.help("set it once, in `group_vars/all`")
        }
        Ansible::EtcdHostUnaware { host, origin, plugin } => {
            let message =
                format!("{host} does not see `kube_network_plugin`, so the workers get no etcd certificates");
            Finding::warning(Kind::VariableScope, message).at(&plugin, "set only for the cluster's nodes").label(&origin, "outside `k8s_cluster`, so it assumes Calico")
.note("the task that makes those certificates runs once, and judges its condition on the first etcd host").help("move `kube_network_plugin` to `group_vars/all`")
        }
        Ansible::CiliumTooOld { installer, pinned } => {
            Finding::error(Kind::InvalidValue, format!("{installer} needs Cilium 1.15 or later"))
                .at(&pinned, "too old")
                .help("raise `cilium_version`, or remove it to get the default")
        }
        Ansible::CiliumTooNew { pinned, release } => Finding::error(
            Kind::InvalidValue,
            "the agent's start-up hook runs a script that Cilium 1.14 dropped",
        )
        .at(&pinned, "too new for this Kubespray")
        .label(&release, "this release")
        .help("upgrade Kubespray to 2.24.2 or later"),
        Ansible::OptionOverridden { option, variable } => {
            let message =
                format!("the role writes its own `{}` after this one, and the last one wins", option.name);
            Finding::warning(Kind::IgnoredSetting, message)
                .at(&option, "overridden")
                .help(format!("set `{variable}` instead"))
        }
        Ansible::Misnamed { variable, meant } => {
            Finding::warning(Kind::IgnoredSetting, format!("the role has no variable `{}`", variable.name))
                .at(&variable, "kube-proxy stays on")
                .suggest("this one has no prefix", [variable.rename(meant)])
        }
        Ansible::RangeNotReadYet(range) => Finding::warning(
            Kind::IgnoredSetting,
            format!("the role reads `{}` only from 1.36.0", range.name),
        )
        .at(&range, "ignored")
        .help("upgrade the role, or give the range in `rke2_server_options`"),
        Ansible::RangeNotAList(range) => {
            let list = format!("[{}]", range.get().and_then(Value::text).unwrap_or(""));
            Finding::error(Kind::InvalidValue, format!("`{}` must be a list", range.name))
                .at(&range, "the role joins the items with commas, and so would join these characters")
                .fix("make it a list", [range.set(list)])
        }
    }
}

fn terraform(fact: Terraform) -> Finding {
    let too_small = |range: Option<_>, how: String| {
        Finding::error(
            Kind::CidrTooSmall,
            format!("{} {how}", range.map_or(String::new(), ipnet::IpNet::to_string)),
        )
        .topic("network")
    };
    match fact {
        Terraform::FirstElementOnly { list, why } => {
            let message = format!(
                "`{}` runs over a list that is not known, and is judged on its first element",
                list.name
            );
            Finding::new(Kind::UnknownValue, Severity::Note, message).at(&list, why)
        }
        Terraform::SubnetsNotPowerOfTwo(parts) => {
            Finding::error(Kind::InvalidValue, format!("`{}` must be a power of two", parts.name))
                .at(&parts, "")
        }
        Terraform::TooFewSubnets { network, parts, pools } => {
            too_small(network.get(), format!("cannot be cut into subnets for {}", count(pools, "node pool")))
                .at(&network, format!("cut into {parts} equal parts"))
                .help("use a larger network")
        }
        Terraform::SubnetTooSmall { network, subnet, first_node } => too_small(
            network.get(),
            format!("leaves each pool a /{}, which has no room for its nodes", subnet.prefix_len()),
        )
        .at(&network, format!("a pool's nodes are numbered from address {first_node} of its subnet"))
        .help("use a /16 or larger network, or kube-hetzner 2.19 or later"),
        Terraform::PastNetworkLimit { what, planned, limit, pools } => {
            let message =
                format!("the pools need {}, and a Hetzner network holds {limit}", count(planned, what));
            Finding::error(Kind::InvalidValue, message).at(&pools, "")
        }
        Terraform::NoFounder { bootstrap, module } => {
            Finding::warning(Kind::BootCycle, "no server founds the cluster: each waits to join the others")
                .at(&bootstrap, "even the first server is told to join")
                .label(&module, "")
                .note("a cluster that is running already needs no founder")
                .suggest("set `bootstrap` to true for the first apply", [bootstrap.set(true)])
        }
        Terraform::ConfigUnparsable(error) => Finding::syntax(
            Kind::InvalidValue,
            format!("`rke2_config` is not valid YAML: {}", error.cause),
            &error,
        ),
        Terraform::ConfigNotWritten(config) => {
            Finding::warning(Kind::IgnoredSetting, "the module accepts `rke2_config` but no longer writes it")
                .at(&config, "ignored from 3.10")
                .help("use `cni`, `cluster_cidr`, `service_cidr` and `ff_with_kubeproxy`")
        }
    }
}
