//! What RKE2 and k3s refuse or pass over that takes more than a row of `refusals/rancher.yaml` to say.

use std::collections::{HashMap, HashSet};

use crate::finding::{Finding, Kind, Severity, quoted};
use crate::plan::Machine;
use crate::plan::{Plan, Role};
use crate::platform::Platform;
use crate::read::rancher::config::{RKE2_CNIS, SERVER_KEYS, SHARED_KEYS, among};
use crate::setting::{Lookup, Parse, Setting, why_unknown};
use crate::value::{Origin, Value};
use crate::version::{Product, v};
use crate::world::World;

/// Settings on which a joining server must agree with the first, and their defaults.
const CRITICAL: [(&str, &str, Option<Platform>); 13] = [
    ("cluster-cidr", "10.42.0.0/16", None),
    ("service-cidr", "10.43.0.0/16", None),
    ("cluster-dns", "", None),
    ("cluster-domain", "cluster.local", None),
    ("disable-cloud-controller", "false", None),
    ("egress-selector-mode", "agent", None),
    ("disable-kube-proxy", "false", Some(Platform::Rke2)),
    ("flannel-backend", "vxlan", Some(Platform::K3s)),
    ("disable-network-policy", "false", Some(Platform::K3s)),
    ("disable-helm-controller", "false", Some(Platform::K3s)),
    ("flannel-ipv6-masq", "false", Some(Platform::K3s)),
    ("flannel-external-ip", "false", Some(Platform::K3s)),
    ("secrets-encryption", "false", Some(Platform::K3s)),
];

pub fn check(world: &World, plan: &Plan) {
    let machines = &plan.machines[..];
    if let Some(first) = machines.first().filter(|first| first.role == Role::Server) {
        match plan.platform {
            Platform::Rke2 => rke2_cnis(world, &world.read(&first.config, "cni")),
            Platform::K3s => flannel_backend(world, plan, &world.read(&first.config, "flannel-backend")),
            _ => {}
        }
    }
    // Hosts of one group share their trees.
    let mut judged = HashSet::new();
    for (machine, node) in machines.iter().zip(&plan.nodes) {
        machine
            .config
            .trees()
            .filter(|tree| judged.insert(tree.entries().as_ptr()))
            .for_each(|tree| ignored_keys(world, plan.platform, tree));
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
    let squashed = |key: &str| {
        key.replace(['-', '_'], "")
            .to_ascii_lowercase()
            .replace("disabled", "disable")
            .trim_end_matches('s')
            .to_owned()
    };
    let known: HashMap<String, &str> = [SERVER_KEYS, SHARED_KEYS]
        .iter()
        .flat_map(|keys| keys.split_whitespace())
        .map(|key| (squashed(key), key))
        .collect();
    for entry in tree.entries() {
        let (key, Some(slot)) = (&*entry.key, &entry.slot) else { continue };

        let help = match (platform, key) {
            (Platform::Rke2, "flannel-backend") => "RKE2 chooses its CNI with `cni`".to_owned(),
            (Platform::K3s, "cni") => "k3s runs Flannel unless `flannel-backend` is `none`".to_owned(),
            _ => match known.get(&squashed(key)).filter(|meant| **meant != key) {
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

fn rke2_cnis(world: &World, chosen: &Setting<Vec<String>>) {
    let all = chosen.all();
    let names = all.strip_prefix(&["multus".to_owned()]).unwrap_or(all);
    let stranger = names.iter().find(|name| !among(RKE2_CNIS, name));
    let label = match (stranger.map(String::as_str), names.len()) {
        (Some("multus"), _) => "`multus` must come first".to_owned(),
        (Some(name), _) => format!("{} is not one of none, canal, calico, cilium and flannel", quoted(name)),
        (None, 0) if !all.is_empty() => "`multus` needs a CNI after it".to_owned(),
        (None, 2..) => "only one CNI may be named, after an optional `multus`".to_owned(),
        (None, _) => return,
    };
    let finding =
        Finding::error(Kind::InvalidValue, format!("RKE2 refuses to start with this `{}`", chosen.name));
    world.report(
        finding.at(chosen, label).help("name one of RKE2's own CNIs, or `none` to install another yourself"),
    );
}

fn flannel_backend(world: &World, plan: &Plan, backend: &Setting<String>) {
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
