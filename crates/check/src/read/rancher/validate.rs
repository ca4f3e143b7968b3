//! What RKE2 and k3s refuse, or pass over, in their own configuration.

use super::Machine;
use super::config::{SERVER_KEYS, SHARED_KEYS, among};
use crate::finding::{Finding, Kind, Severity, quoted};
use crate::plan::{Plan, Role};
use crate::platform::Platform;
use crate::setting::{Lookup, Parse, Setting, why_unknown};
use crate::value::{Origin, Value};
use crate::version::{Product, v};
use crate::world::World;

/// Settings on which a joining server must agree with the first, and their defaults.
const CRITICAL: [(&str, &str, Option<Platform>); 9] = [
    ("cluster-cidr", "10.42.0.0/16", None),
    ("service-cidr", "10.43.0.0/16", None),
    ("cluster-dns", "", None),
    ("cluster-domain", "cluster.local", None),
    ("disable-cloud-controller", "false", None),
    ("egress-selector-mode", "agent", None),
    ("disable-kube-proxy", "false", Some(Platform::Rke2)),
    ("flannel-backend", "vxlan", Some(Platform::K3s)),
    ("disable-network-policy", "false", Some(Platform::K3s)),
];

pub fn machines(world: &World, plan: &Plan, machines: &[Machine]) {
    for (machine, node) in machines.iter().zip(&plan.nodes) {
        machine.config.trees().for_each(|tree| ignored_keys(world, plan.platform, tree));
        if plan.platform == Platform::Rke2
            && let Some(server) = node.joins.get().filter(|server| server.port == Some(6443))
        {
            let finding = Finding::new(
                Kind::ApiUnreachable,
                Severity::error_if(plan.node_at(server).is_some()),
                "RKE2 nodes join on port 9345, not on the API's port",
            );
            let right = format!("https://{}", crate::net::Endpoint::new(&server.host, 9345));
            world.report(
                finding
                    .at(&node.joins, "this is the Kubernetes API")
                    .fix("dial the supervisor", [node.joins.set(right)]),
            );
        }
    }
    if let [first, others @ ..] = machines {
        for other in others.iter().filter(|other| other.role == Role::Server) {
            agreement(world, plan.platform, first, other);
        }
    }
}

fn agreement(world: &World, platform: Platform, first: &Machine, other: &Machine) {
    let effective = |setting: &Setting<Value>, default: &str| match setting.get() {
        Some(value) if why_unknown(value).is_some() => None,
        Some(value) => {
            value.flag().map(|flag| flag.to_string()).or_else(|| Some(Vec::<String>::parse(value)?.join(",")))
        }
        None => Some(default.to_owned()).filter(|default| !default.is_empty()),
    };
    let critical = CRITICAL.iter().filter(|(.., only)| only.is_none_or(|only| only == platform));
    for (key, default) in critical.map(|(key, default, _)| (*key, *default)).chain([("cni", "canal")]) {
        let (theirs, ours) = (first.config.lookup(key), other.config.lookup(key));
        let (Some(wanted), Some(given)) = (effective(&theirs, default), effective(&ours, default)) else {
            continue;
        };
        if wanted == given {
            continue;
        }
        let finding = match key {
            "cni" => Finding::warning(
                Kind::CniConflict,
                "the servers choose different CNIs, and each installs its own",
            ),
            _ => Finding::error(
                Kind::InvalidValue,
                format!("the servers disagree on `{}`, so one cannot join", ours.name),
            )
            .log("critical configuration value mismatch between servers"),
        };
        let finding = finding.at(&ours, format!("{} on {}", quoted(&given), other.name));
        let finding = if ours.is_written() {
            finding
        } else {
            finding.label(&other.origin, "this server keeps the default")
        };
        let finding = finding.at(&theirs, format!("{} on the first server", quoted(&wanted)));
        world.report(finding.suggest("give every server the same value", [ours.set(wanted)]));
    }
}

/// A misspelt key is skipped with no more than a line in the log.
fn ignored_keys(world: &World, platform: Platform, tree: &Value) {
    for entry in tree.entries() {
        let (key, Some(slot)) = (&*entry.key, &entry.slot) else { continue };
        let squashed =
            |key: &str| key.replace(['-', '_'], "").to_ascii_lowercase().replace("disabled", "disable");
        let mut known = SERVER_KEYS.split_whitespace().chain(SHARED_KEYS.split_whitespace());
        let help = match (platform, key) {
            (Platform::Rke2, "flannel-backend") => "RKE2 chooses its CNI with `cni`".to_owned(),
            (Platform::K3s, "cni") => "k3s runs Flannel unless `flannel-backend` is `none`".to_owned(),
            _ if among(SERVER_KEYS, key) || among(SHARED_KEYS, key) => continue,
            _ => match known
                .find(|known| squashed(known).trim_end_matches('s') == squashed(key).trim_end_matches('s'))
            {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => continue,
            },
        };
        let message = format!("{} has no setting {}, and ignores it", platform.name(), quoted(key));
        world.report(
            Finding::warning(Kind::IgnoredSetting, message)
                .label(&Origin::Written(slot.key.clone()), "")
                .help(help),
        );
    }
}

/// The CNIs that `cni` names beside Multus, as far as RKE2 knows them.
pub fn rke2_cnis(world: &World, chosen: &Setting<Vec<String>>) -> Vec<String> {
    let all = chosen.all();
    let names = all.strip_prefix(&["multus".to_owned()]).unwrap_or(all);
    let (known, strangers): (Vec<String>, Vec<String>) =
        names.iter().cloned().partition(|name| among("none canal calico cilium flannel", name));
    let label = match (strangers.first().map(String::as_str), names.len()) {
        (Some("multus"), _) => "`multus` must come first".to_owned(),
        (Some(name), _) => format!("{} is not one of none, canal, calico, cilium and flannel", quoted(name)),
        (None, 0) if !all.is_empty() => "`multus` needs a CNI after it".to_owned(),
        (None, 2..) => "only one CNI may be named, after an optional `multus`".to_owned(),
        (None, _) => return known,
    };
    let finding =
        Finding::error(Kind::InvalidValue, format!("RKE2 refuses to start with this `{}`", chosen.name));
    world.report(
        finding.at(chosen, label).help("name one of RKE2's own CNIs, or `none` to install another yourself"),
    );
    known
}

pub fn flannel_backend(world: &World, plan: &Plan, backend: &Setting<String>) {
    let Some(name) = backend.get() else { return };
    let finding =
        Finding::error(Kind::InvalidValue, format!("k3s exits on the Flannel backend {}", quoted(name)));
    match name.split('=').next().unwrap_or(name) {
        "none" | "vxlan" | "host-gw" | "wireguard-native" | "ipsec" => {}
        "wireguard" if world.version(Product::Kubernetes, plan.kubernetes) < v(1, 26, 0) => {}
        "wireguard" => {
            let finding = finding.at(backend, "removed in k3s 1.26");
            world
                .report(finding.fix("use its successor, on every server", [backend.set("wireguard-native")]));
        }
        _ => world.report(finding.at(backend, "expected none, vxlan, host-gw or wireguard-native")),
    }
}
