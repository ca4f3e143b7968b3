//! Services.
//!
//! A cluster takes far longer to boot than a claim about it takes to check, and checks mostly wait. So a test
//! here boots one cluster and runs many named [`Check`]s on it at once, in each address family.
//! `BOOTLACE_CHECK=affinity` runs only the checks with that word in their name.

mod addresses;
mod backends;
mod capacity;
mod capture;
mod conformance;
pub mod differential;
pub mod fixture;
mod flows;
mod host;
mod kube_proxy;
mod migration;
mod packets;
pub mod probe;
mod sockets;

use std::{env, thread};

use anyhow::{Result, anyhow, ensure};
use bootlace_lab::{Families, Family, Lab, Spec};
use serde_json::{Value, json};

use self::fixture::{Cluster, Site, load_balancer_range, merged};
use crate::support::own_cluster;

#[test]
fn dual_stack_through_the_tunnel() -> Result<()> {
    everything_holds(Families::Dual, tunnel())
}

#[test]
#[ignore = "`cargo xtask variants` runs it"]
fn dual_stack_with_native_routing() -> Result<()> {
    everything_holds(Families::Dual, native_routing())
}

#[test]
#[ignore = "`cargo xtask variants` runs it"]
fn ipv6_only_through_the_tunnel() -> Result<()> {
    everything_holds(Families::Ipv6, tunnel())
}

fn everything_holds(families: Families, values: Value) -> Result<()> {
    let allowed = [Family::V4, Family::V6].map(|family| [load_balancer_range(family), family.lan(2).into()]);
    // With socket LB in pods, the clients `pod` and `per_packet` take different paths.
    let more = json!({"externalIPs": {"allowedCIDRs": allowed.as_flattened()}, "socketLB": {"hostNamespaceOnly": false}});
    let values = merged(values, more);
    own_cluster(pair(families), |lab| {
        let cluster = installed(lab, &values)?;
        let checks = [
            addresses::CHECKS,
            backends::CHECKS,
            conformance::CHECKS,
            flows::CHECKS,
            packets::CHECKS,
            sockets::CHECKS,
        ];
        concurrently(&cluster, &checks.concat())?;
        serially(&cluster, host::DISTURBANCES)
    })
}

/// One check for each path through a node, with the Services and pods that they need.
pub fn every_path_works(cluster: &Cluster) -> Result<()> {
    concurrently(cluster, host::EVERY_PATH)
}

pub fn pair(families: Families) -> Spec {
    Spec { nodes: 2, families, ..Spec::default() }
}

pub fn tunnel() -> Value {
    json!({"routingMode": "tunnel"})
}

fn native_routing() -> Value {
    json!({
        "routingMode": "native",
        "autoDirectNodeRoutes": true,
        "ipv4NativeRoutingCIDR": Family::V4.pod_range(),
        "ipv6NativeRoutingCIDR": Family::V6.pod_range(),
    })
}

pub fn installed<'a>(lab: &'a Lab, values: &Value) -> Result<Cluster<'a>> {
    lab.install(values)?;
    lab.await_healthy()?;
    Cluster::new(lab)
}

#[derive(Clone, Copy)]
struct Check {
    name: &'static str,
    run: fn(Site) -> Result<()>,
}

macro_rules! checks {
    ($($check:path),* $(,)?) => { &[$($crate::services::Check { name: stringify!($check), run: $check }),*] };
}
use checks;

fn chosen(checks: &[Check]) -> impl Iterator<Item = &Check> {
    let word = env::var("BOOTLACE_CHECK").unwrap_or_default();
    checks.iter().filter(move |check| check.name.contains(&word))
}

/// Runs every check in every family at once, and reports all that fail.
fn concurrently(cluster: &Cluster, checks: &[Check]) -> Result<()> {
    let failures: Vec<String> = thread::scope(|scope| {
        let runs = chosen(checks).flat_map(|check| cluster.sites().map(move |site| (check, site)));
        let threads: Vec<_> =
            runs.map(|(check, site)| (check, site, scope.spawn(move || (check.run)(site)))).collect();
        let failure = |(check, site, thread): (&Check, Site, thread::ScopedJoinHandle<Result<()>>)| {
            let error = thread.join().unwrap_or_else(|_| Err(anyhow!("it panicked"))).err()?;
            Some(format!("{} ({:?}): {error:#}", check.name, site.family))
        };
        threads.into_iter().filter_map(failure).collect()
    });
    ensure!(failures.is_empty(), "{} checks failed:\n{}", failures.len(), failures.join("\n"));
    Ok(())
}

/// For checks that disturb the whole cluster. Each runs once, and looks after the families itself.
fn serially(cluster: &Cluster, checks: &[Check]) -> Result<()> {
    chosen(checks)
        .try_for_each(|check| (check.run)(cluster.primary()).map_err(|error| error.context(check.name)))
}
