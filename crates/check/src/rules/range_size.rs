//! `cidr-too-small`: a range has no room for the nodes, or a node's block none for its pods.

use super::layout::{self, Pool};
use crate::finding::{Finding, Kind, Severity, count};
use crate::net;
use crate::plan::{App, Plan};
use crate::platform::Platform;
use crate::version::{Product, v};
use crate::world::World;

pub fn check(world: &World, plan: &Plan) {
    // Calico gives a node further blocks as it needs them.
    let is_calico = plan.cnis.iter().any(|cni| cni.app == App::Calico);
    let mut pools = layout::pools(plan);
    pools.retain(|pool| !is_calico || (pool.cni.is_none() && plan.platform != Platform::Kubespray));
    for pool in &pools {
        let Some(prefix) = pool.prefix else { continue };
        blocks(world, plan, pool, prefix);
        if net::is_v4(pool.range) && !plan.enforces_max_pods && !is_calico {
            pods_per_block(world, plan, &pool.prefix_setting, prefix);
        }
    }
    if let Some(&prefix) = plan.node_prefix.get().filter(|_| plan.enforces_max_pods) {
        pods_per_block(world, plan, &plan.node_prefix, prefix);
    }
    services(world, plan);
}

fn blocks(world: &World, plan: &Plan, pool: &Pool, prefix: u8) {
    let range = pool.range;
    if prefix > range.max_prefix_len() {
        let finding =
            Finding::error(Kind::InvalidValue, format!("/{prefix} is no size for a block of {range}"));
        return world.report(finding.at(&pool.prefix_setting, "longer than an address"));
    }
    let same_family = pool.setting.all().iter().filter(|&&other| net::is_v4(other) == net::is_v4(range));
    let blocks = same_family.fold(0u128, |sum, &other| sum.saturating_add(net::block_count(other, prefix)));
    let nodes = plan.node_count() as u128;
    let (severity, message) = match blocks {
        0 => (
            Severity::Error,
            format!("the pod range {range} is smaller than the /{prefix} that each node gets"),
        ),
        _ if blocks < nodes => (
            Severity::Error,
            format!("the pod range {range} has {} for {nodes} nodes", count(blocks, "block")),
        ),
        1 if !plan.all_nodes_known => {
            (Severity::Warning, format!("the pod range {range} has room for one node only"))
        }
        _ => return,
    };
    let needed = prefix.saturating_sub((nodes.max(4) * 2).next_power_of_two().ilog2() as u8);
    let finding = Finding::new(Kind::CidrTooSmall, severity, message)
        .at(&pool.setting, "cut into one block for each node")
        .at(&pool.prefix_setting, format!("each block is a /{prefix}"))
        .log("CIDRNotAvailable: there are no remaining CIDRs left to allocate in the accepted range");
    world.report(
        finding.help(format!("use a /{needed} or larger, which leaves room to grow, or smaller blocks")),
    );
}

fn pods_per_block(world: &World, plan: &Plan, setting: &crate::setting::Setting<u8>, prefix: u8) {
    let (Some(&pods), Some(bits)) = (plan.max_pods.get(), 32u8.checked_sub(prefix)) else { return };
    let addresses = (1u64 << bits).saturating_sub(2);
    if pods as u64 <= addresses {
        return;
    }
    let message =
        format!("a node's /{prefix} holds {addresses} addresses, fewer than the {pods} pods that it may run");
    let mut finding = Finding::new(Kind::CidrTooSmall, Severity::error_if(plan.enforces_max_pods), message)
        .at(setting, format!("{addresses} addresses for each node"))
        .at(&plan.max_pods, format!("up to {pods} pods"));
    finding = match plan.enforces_max_pods {
        true => finding.log("Do not schedule more pods on a node than inet addresses are available."),
        false => finding.note("pods past that number are scheduled, and then wait for an address"),
    };
    let wider = 32u32.saturating_sub((pods as u128 + 2).next_power_of_two().ilog2());
    let help = format!("lower `{}` to {addresses}, or give each node a /{wider}", plan.max_pods.name);
    world.report(finding.suggest(help, [plan.max_pods.set(addresses)]));
}

fn services(world: &World, plan: &Plan) {
    for &range in plan.services.all() {
        // Unless it is given, the DNS address is the range's tenth.
        if net::host_bits(range) < 4 && plan.dns.is_unset() && plan.platform != Platform::Kubespray {
            let finding = Finding::error(
                Kind::CidrTooSmall,
                format!("the Service range {range} has no tenth address for DNS"),
            );
            world.report(finding.at(&plan.services, "").help("use a range of at least 256 addresses"));
        } else if net::host_bits(range) > 20
            && world.version(Product::Kubernetes, plan.kubernetes) < v(1, 33, 0)
        {
            let largest = range.max_prefix_len() - 20;
            let finding = Finding::error(
                Kind::InvalidValue,
                format!("the API server refuses a Service range as large as {range}"),
            );
            let finding =
                finding.at(&plan.services, "").log("specified --service-cluster-ip-range is too large");
            world.report(finding.help(format!("use a /{largest} or smaller")));
        }
    }
    if let ([pods, ..], [services, ..]) = (plan.pods.all(), plan.services.all())
        && plan.platform.is_rancher()
        && plan.services.is_written()
        && net::is_v4(*pods) != net::is_v4(*services)
    {
        let finding = Finding::error(
            Kind::InvalidValue,
            "the pod range and the Service range start with different IP families",
        );
        world.report(
            finding.at(&plan.services, "").at(&plan.pods, "").help("list the same family first in both"),
        );
    }
}
