//! The rules, one to a file. Each reads the plan and reports to the world.

mod auto_address;
mod balancer;
mod cilium_values;
mod cni_conflict;
mod cni_missing;
mod cold_boot;
mod dns_address;
mod facts;
pub mod layout;
mod native_routing;
mod overlap;
mod rancher;
mod range_size;
mod refused;
mod service_proxy;
mod tls_san;

use crate::plan::Plan;
use crate::world::World;

const RULES: [fn(&World, &Plan); 15] = [
    facts::check,
    rancher::check,
    cold_boot::check,
    auto_address::check,
    service_proxy::check,
    cni_missing::check,
    cni_conflict::check,
    overlap::check,
    range_size::check,
    dns_address::check,
    native_routing::check,
    cilium_values::check,
    tls_san::check,
    balancer::check,
    refused::check,
];

pub fn check(world: &World, plan: &Plan) {
    RULES.iter().for_each(|rule| rule(world, plan));
}
