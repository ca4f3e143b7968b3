//! How kube-hetzner cuts its network into one subnet for each node pool.

use ipnet::IpNet;

use super::Pool;
use crate::fact::{Fact, Terraform};
use crate::net;
use crate::plan::{Network, Plan, RoutedNetwork};
use crate::setting::{Lookup, Setting};
use crate::syntax::hcl::Call;
use crate::version::{Version, v};
use crate::world::World;

/// Hetzner's limits for one network.
const MAX_SUBNETS: usize = 50;
const MAX_SERVERS: usize = 100;
/// Before 2.19, where in its subnet a pool's first node is put.
const FIRST_NODE: u128 = 101;

pub fn lay_out(
    world: &World,
    plan: &mut Plan,
    call: &Call,
    version: Version,
    servers: &[Pool],
    agents: &[Pool],
) {
    let Some(default) = net::parse_range("10.0.0.0/8") else { return };
    let setting = world.read::<IpNet>(call, "network_ipv4_cidr").or(default, "kube-hetzner");
    let slices = world
        .read::<usize>(call, "subnet_count")
        .or_else(|| world.read(call, "subnet_amount"))
        .or(256, "kube-hetzner");
    let (Some(&network), Some(&amount)) = (setting.get(), slices.get()) else { return };
    if !amount.is_power_of_two() {
        return world.observe(Fact::Terraform(Terraform::SubnetsNotPowerOfTwo(slices)));
    }
    let cut = |range: IpNet, parts: usize, n: usize| {
        net::block(range, range.prefix_len() + parts.ilog2() as u8, n as u128)
    };
    let slice = |n: usize| cut(network, amount, n);
    let quarter = |n: usize| cut(network, 4, n);
    let in_quarters = (v(2, 18, 0)..v(2, 18, 1)).contains(&version);
    let shared = world.read::<String>(call, "network_subnet_mode").is("shared");

    let mut add = |name: String, range: Setting<IpNet>| plan.networks.push(Network { name, range });
    // A subnet is pointed at where the network is written, or else where its pool is.
    let of_pool = |range: Option<IpNet>, pool: &Pool| match setting.is_written() {
        true => setting.derive(|_| range),
        false => Setting::known("network_ipv4_cidr", (), &pool.settings.origin).derive(|()| range),
    };
    for (n, pool) in agents.iter().enumerate().take(if shared { 1 } else { usize::MAX }) {
        let own = world.read(&pool.settings, "subnet_ip_range");
        let range = if in_quarters { quarter(0).and_then(|agents| cut(agents, 256, n)) } else { slice(n) };
        add(format!("the subnet of agent pool {}", pool.name), own.or_else(|| of_pool(range, pool)));
    }
    for (n, pool) in servers.iter().enumerate().take(if shared { 1 } else { usize::MAX }) {
        let range = if in_quarters {
            quarter(1).and_then(|servers| cut(servers, 256, n))
        } else {
            amount.checked_sub(n + 1).and_then(slice)
        };
        add(format!("the subnet of control-plane pool {}", pool.name), of_pool(range, pool));
    }
    if in_quarters {
        add("the module's spare subnet".into(), setting.derive(|_| quarter(2)));
    }
    let mut reserved: Vec<IpNet> = (0..MAX_SUBNETS.min(amount / 4)).filter_map(slice).collect();
    for (name, argument, index, default) in [
        ("NAT router", "nat_router", "nat_router_subnet_index", 200),
        ("vSwitch", "vswitch_id", "vswitch_subnet_index", 201),
    ] {
        let range = world.read(call, index).or(default, "kube-hetzner").get().and_then(|&n| slice(n));
        reserved.extend(range);
        if !call.lookup(argument).is_unset() {
            add(format!("the {name}'s subnet"), setting.derive(|_| range));
        }
    }
    plan.routed_network = Some(RoutedNetwork { range: setting.clone(), reserved });

    let subnet = if in_quarters { quarter(0).and_then(|agents| cut(agents, 256, 0)) } else { slice(0) };
    let largest = servers.iter().chain(agents).map(|pool| pool.count as u128).max().unwrap_or(1);
    let pools = servers.len() + agents.len();
    if subnet.is_none_or(|subnet| net::host_bits(subnet) < 2) || (pools > amount && !shared) {
        world.observe(Fact::Terraform(Terraform::TooFewSubnets { network: setting, parts: amount, pools }));
    } else if let Some(subnet) = subnet
        .filter(|&subnet| version < v(2, 19, 0) && net::host(subnet, FIRST_NODE + largest - 1).is_none())
    {
        world.observe(Fact::Terraform(Terraform::SubnetTooSmall {
            network: setting,
            subnet,
            first_node: FIRST_NODE,
        }));
    }
    for (what, planned, limit) in
        [("subnet", plan.networks.len(), MAX_SUBNETS), ("server", plan.node_count(), MAX_SERVERS)]
    {
        if planned > limit {
            let pools = call.lookup("agent_nodepools");
            world.observe(Fact::Terraform(Terraform::PastNetworkLimit { what, planned, limit, pools }));
        }
    }
}
