//! Pools of LoadBalancer addresses that nothing announces, that cannot be read, or that hold what is taken.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::layout;
use crate::balancer::{self, Owner, Pool};
use crate::finding::{Finding, Kind, Severity, quoted};
use crate::plan::Plan;
use crate::refusals::Subject;
use crate::setting::{Lookup, why_unknown};
use crate::value::Value;
use crate::world::World;

type Span<'a> = (RangeInclusive<IpAddr>, &'a Value, &'a Pool);

pub fn check(world: &World, plan: &Plan) {
    let balancer = &plan.balancer;
    for pool in &balancer.pools {
        unreadable(world, pool);
        unannounced(world, plan, pool);
        aggregated(world, pool);
    }
    for name in balancer.missing_pools.iter().filter(|name| why_unknown(name).is_none()) {
        let message = format!(
            "MetalLB has no pool {}, so this advertises nothing for it",
            quoted(name.text().unwrap_or(""))
        );
        world.report(
            Finding::warning(Kind::IgnoredSetting, message)
                .label(&name.origin, "")
                .help("give the name of an IPAddressPool"),
        );
    }
    let mut spans: Vec<Span> = balancer
        .pools
        .iter()
        .flat_map(|pool| pool.spans().map(move |(span, written)| (span, written, pool)))
        .collect();
    spans.sort_by_key(|(span, _, pool)| (pool.owner, *span.start()));
    for pair in spans.windows(2) {
        overlap(world, &pair[0], &pair[1]);
    }
    spans.truncate(crate::limits::ADD_ONS);
    taken(world, plan, &spans);
    off_link(world, plan, &spans);
}

fn unreadable(world: &World, pool: &Pool) {
    for written in pool.addresses.iter().filter(|written| why_unknown(written).is_none()) {
        let Some(text) = written.text() else { continue };
        let finding = Finding::error(
            Kind::InvalidValue,
            format!("{} cannot read the addresses {}", pool.owner.name(), quoted(text)),
        );
        match text.parse::<IpAddr>() {
            Ok(address) if pool.owner == Owner::MetalLb => world.report(
                finding
                    .label(&written.origin, "a bare address")
                    .log(format!("invalid CIDR \"{text}\" in pool"))
                    .help(format!("write {}", IpNet::from(address))),
            ),
            _ if balancer::span(text).is_none() => world.report(
                finding.label(&written.origin, "").help("write a CIDR, or two whole addresses as FIRST-LAST"),
            ),
            _ => {}
        }
    }
}

fn aggregated(world: &World, pool: &Pool) {
    for (length, is_v4) in &pool.aggregations {
        let Some(bits) = length.text().and_then(|text| text.parse::<u8>().ok()) else { continue };
        let ranges = pool
            .addresses
            .iter()
            .filter_map(|written| Some((crate::net::parse_range(written.text()?)?, written)));
        for (range, written) in
            ranges.filter(|(range, _)| range.addr().is_ipv4() == *is_v4 && bits < range.prefix_len())
        {
            let message = format!("MetalLB refuses to advertise a /{bits} for {range}, which is smaller");
            let finding = Finding::error(Kind::InvalidValue, message)
                .label(&length.origin, "")
                .label(&written.origin, "");
            world.report(
                finding
                    .log(format!("invalid aggregation length {bits}"))
                    .help(format!("aggregate to /{} at most", range.prefix_len())),
            );
        }
    }
}

fn unannounced(world: &World, plan: &Plan, pool: &Pool) {
    let cilium = plan.component(Subject::Cilium);
    let wants_l2 = cilium.is_some_and(|cilium| {
        cilium.values.lookup("l2announcements.enabled").get().and_then(Value::flag) == Some(true)
    });
    let help = match pool.owner {
        Owner::MetalLb if !pool.l2 && !pool.bgp => {
            "add an L2Advertisement, or a BGPAdvertisement, in MetalLB's namespace"
        }
        Owner::MetalLb if !pool.l2 && plan.balancer.peers.is_empty() => {
            "add a BGPPeer for its BGPAdvertisement"
        }
        Owner::Cilium if !pool.l2 && !pool.bgp && wants_l2 => {
            "add a CiliumL2AnnouncementPolicy with `loadBalancerIPs: true`"
        }
        _ => return,
    };
    let message = format!(
        "nothing announces the pool {}, so its Services get addresses that do not answer",
        quoted(&pool.name)
    );
    world.report(Finding::warning(Kind::IgnoredSetting, message).label(&pool.origin, "").help(help));
}

fn overlap(
    world: &World,
    (first, first_written, first_pool): &Span,
    (second, second_written, second_pool): &Span,
) {
    if first_pool.owner != second_pool.owner
        || first_pool.name == second_pool.name
        || first_pool.owner == Owner::KubeVip
        || first.end() < second.start()
    {
        return;
    }
    // Pools in different files may be for different clusters.
    let is_certain = first_written.origin.path() == second_written.origin.path();
    let message = format!(
        "{} refuses one of the pools {} and {}, since they overlap",
        first_pool.owner.name(),
        quoted(&first_pool.name),
        quoted(&second_pool.name)
    );
    let finding = Finding::new(Kind::CidrOverlap, Severity::error_if(is_certain), message)
        .label(&second_written.origin, "")
        .label(&first_written.origin, "");
    world.report(finding.help("give each address to one pool"));
}

fn taken(world: &World, plan: &Plan, spans: &[Span]) {
    let machines = layout::machines(plan).into_iter().filter(|machine| {
        crate::net::host_bits(machine.range) == 0 && machine.name != "the control-plane endpoint"
    });
    let pods = layout::pools(plan).into_iter().filter(|pool| pool.setting.is_written() || pool.cni.is_none());
    let pods = pods.map(|pool| layout::Use {
        name: "the pod range".into(),
        range: pool.range,
        setting: pool.setting.map(|_| ()),
        is_services: false,
    });
    for other in machines.chain(layout::services(plan)).chain(pods) {
        let mut hits = spans.iter().filter(|(span, ..)| {
            *span.start() <= other.range.broadcast() && other.range.network() <= *span.end()
        });
        let Some((_, written, pool)) = hits.next() else { continue };
        let finding = Finding::warning(
            Kind::CidrOverlap,
            format!("the pool {} overlaps {}", quoted(&pool.name), other.name),
        )
        .topic("a pool");
        let finding = finding
            .label(&written.origin, "Services get their addresses here")
            .at(&other.setting, format!("{} is {}", other.name, crate::net::show(other.range)));
        world.report(finding.help("give the pool addresses that nothing else has"));
    }
}

/// ARP reaches only the nodes' own link. Of a node's network only its /16 is assumed.
fn off_link(world: &World, plan: &Plan, spans: &[Span]) {
    let declared: Vec<IpNet> =
        plan.networks.iter().filter_map(|network| network.range.get().copied()).collect();
    let around = plan
        .nodes
        .iter()
        .flat_map(|node| node.addresses.all())
        .filter_map(|address| IpNet::new(*address, 16).ok());
    let links: Vec<IpNet> =
        if declared.is_empty() { around.take(crate::limits::ADD_ONS).collect() } else { declared };
    for (span, written, pool) in spans.iter().filter(|(span, _, pool)| {
        pool.l2 && !pool.bgp && span.start().is_ipv4() && !pool.fields.contains_key("interfaces")
    }) {
        if links.iter().any(|link| link.addr().is_ipv4())
            && !links.iter().any(|link| link.contains(span.start()))
        {
            let finding = Finding::warning(
                Kind::NativeRouting,
                format!(
                    "the pool {} is announced by ARP, and is not on the nodes' network",
                    quoted(&pool.name)
                ),
            );
            let finding = finding.label(&written.origin, "").note("that is right only if the nodes have a leg on that subnet too, or a router sends it to their link");
            world.report(
                finding.help("take the addresses from the nodes' own subnet, or announce them by BGP"),
            );
        }
    }
}
