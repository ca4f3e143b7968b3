//! `invalid-value` and `ignored-setting`: values that this version of Cilium, or Bootlace, refuses or passes over.

use crate::edit::Edit;
use crate::edit::Place;
use crate::finding::{Finding, Kind, Severity, quoted};
use crate::plan::{App, Cni, Plan};
use crate::read::cilium::ignores_tunnel;
use crate::read::release::TELLING_VALUES;
use crate::schema;
use crate::setting::{Lookup, Setting};
use crate::value::{Data, Origin};
use crate::version::v;
use crate::world::World;

const CILIUM_CHOICES: [(&str, &str); 7] = [
    ("routingMode", "tunnel native"),
    ("tunnelProtocol", "vxlan geneve"),
    ("tunnel", "vxlan geneve disabled"),
    (
        "ipam.mode",
        "cluster-pool kubernetes multi-pool crd eni azure alibabacloud delegated-plugin cluster-pool-v2beta",
    ),
    ("cni.chainingMode", "none portmap flannel generic-veth aws-cni"),
    ("encryption.type", "ipsec wireguard ztunnel"),
    ("loadBalancer.mode", "snat dsr hybrid annotation"),
];

const BOOTLACE_CHOICES: [(&str, &str); 2] =
    [("routingMode", "auto tunnel native"), ("cni.chainingMode", "none portmap")];

pub fn check(world: &World, plan: &Plan) {
    for cni in &plan.cnis {
        match cni.app {
            App::Cilium => {
                choices(world, cni, &CILIUM_CHOICES);
                replacement(world, cni);
                address(world, cni);
                if !cni.rendered {
                    renamed(world, cni);
                    misplaced(world, cni);
                }
            }
            App::Bootlace => {
                choices(world, cni, &BOOTLACE_CHOICES);
                foreign(world, cni);
            }
            _ => {}
        }
    }
}

fn refusal(setting: &Setting<String>) -> Finding {
    let value = quoted(setting.get().map_or("", String::as_str));
    Finding::error(Kind::InvalidValue, format!("`{}` cannot be {value}", setting.name)).topic(&*setting.name)
}

fn choices(world: &World, cni: &Cni, table: &[(&str, &str)]) {
    for (path, choices) in table {
        let setting: Setting<String> = world.read(&cni.values, path);
        if setting.get().is_some_and(|value| !choices.split(' ').any(|choice| choice == value)) {
            let finding =
                refusal(&setting).at(&setting, format!("expected one of {}", choices.replace(' ', ", ")));
            world.report(match (*path, &*setting.name) {
                ("tunnelProtocol", "cilium_tunnel_mode") => finding
                    .note("from 2.28 Kubespray copies this into `tunnelProtocol`, and nothing sets `routingMode`")
                    .help("for native routing, remove it and set `routingMode: native` in `cilium_extra_values`"),
                ("routingMode", _) if setting.is("disabled") => finding.fix("routing without a tunnel is called `native`", [setting.set("native")]),
                _ => finding,
            });
        }
    }
}

fn replacement(world: &World, cni: &Cni) {
    let setting: Setting<String> = world.read(&cni.values, "kubeProxyReplacement");
    let Some(mode) = setting.get().map(String::as_str) else { return };
    let accepted = match cni.version {
        version if version < v(1, 13, 0) => "strict, partial, probe, disabled",
        version if version < v(1, 14, 0) => "strict, partial, disabled",
        version if version < v(1, 16, 0) => "true, false, strict, partial, disabled",
        _ => "true, false",
    };
    if accepted.split(", ").any(|choice| choice == mode) {
        return;
    }
    let finding = refusal(&setting).at(&setting, format!("{} takes one of {accepted}", cni.title));
    let finding = if setting.is_written() {
        finding
    } else {
        finding.label(&cni.origin, "this decides Cilium's version")
    };
    let is_old = cni.version < v(1, 14, 0);
    let finding = finding.log(match is_old {
        true => "Invalid value for --kube-proxy-replacement",
        false => "kubeProxyReplacement must be explicitly set to a valid value (true or false) to continue.",
    });
    let successor = match (mode, is_old) {
        ("strict", false) => Some("true"),
        ("disabled" | "partial", false) => Some("false"),
        ("true", true) => Some("strict"),
        ("false", true) => Some("disabled"),
        _ => None,
    };
    world.report(match (&cni.replacement_advice, successor) {
        (Some(advice), _) if mode == "strict" || successor.is_none() => {
            finding.suggest(&advice.help, advice.edits.clone())
        }
        _ if !setting.is_written() && setting.place == Place::Nowhere => {
            finding.help("use versions of the installer and of Cilium that belong together")
        }
        // `partial` chose features one by one, which `false` may not keep.
        (_, Some(new)) if mode == "partial" => finding.suggest(
            format!("write `{new}`, and enable single features by their own values"),
            [setting.set(new)],
        ),
        (_, Some(new)) => finding.fix(format!("this version spells it `{new}`"), [setting.set(new)]),
        (_, None) => finding.help("choose whether Cilium replaces kube-proxy"),
    });
}

fn address(world: &World, cni: &Cni) {
    let host: Setting<String> = world.read(&cni.values, "k8sServiceHost");
    if let Some(endpoint) = cni.api_host.get().filter(|endpoint| {
        host.get().is_some_and(|text| text.contains('/') || (endpoint.port.is_some() && text != "auto"))
    }) {
        let finding = Finding::error(Kind::InvalidValue, format!("`{}` takes a bare host", host.name))
            .at(&host, "no scheme, port or path");
        let port = cni.values.lookup("k8sServicePort");
        let edits: Vec<_> = [host.set(&endpoint.host)]
            .into_iter()
            .chain(endpoint.port.map(|number| port.set(number)))
            .collect();
        world.report(finding.fix("give the port in `k8sServicePort`", edits));
    }
    let reference = cni.values.lookup("k8sServiceHostRef.name");
    if cni.version >= v(1, 18, 0) && host.get().is_some() && world.parse::<String>(&reference).get().is_some()
    {
        let finding =
            Finding::error(Kind::InvalidValue, "`k8sServiceHost` and `k8sServiceHostRef` exclude each other");
        world.report(finding.at(&reference, "").at(&host, "").help("remove one of them"));
    }
    let urls = cni.values.lookup("k8s.apiServerURLs");
    if cni.version >= v(1, 18, 0) && urls.get().is_some_and(|urls| matches!(urls.data, Data::List(_))) {
        let finding = Finding::error(Kind::InvalidValue, "`k8s.apiServerURLs` is one string, not a list");
        world.report(finding.at(&urls, "").help("write the URLs in one string, with spaces between them"));
    }
}

/// Values that were renamed, used on the wrong side of the change.
fn renamed(world: &World, cni: &Cni) {
    let read = |path: &str| -> Setting<String> { world.read(&cni.values, path) };
    let (tunnel, mode, version) = (read("tunnel"), read("routingMode"), cni.version);
    if let Some(value) = tunnel.get().filter(|_| version >= v(1, 15, 0)) {
        let is_ignored = ignores_tunnel(version);
        let changes_meaning = value != "vxlan" && mode.is_unset() && read("tunnelProtocol").is_unset();
        let label = if is_ignored {
            "this chart ignores it, and later ones refuse to render"
        } else {
            "the chart refuses to render"
        };
        let finding = Finding::new(
            Kind::InvalidValue,
            Severity::error_if(!is_ignored || changes_meaning),
            "`tunnel` was removed in Cilium 1.15",
        );
        let finding = finding.at(&tunnel, label);
        let (key, new) =
            if value == "disabled" { ("routingMode", "native") } else { ("tunnelProtocol", value.as_str()) };
        world.report(match read(key).is_unset() {
            true => finding.fix(format!("write `{key}: {new}`"), [tunnel.rename(key), tunnel.set(new)]),
            false => finding.help(format!("remove it; `{key}` has taken its place")),
        });
    }
    if mode.is("native") && version < v(1, 14, 0) && !tunnel.is("disabled") {
        let finding = Finding::warning(Kind::InvalidValue, "`routingMode` exists only from Cilium 1.14")
            .at(&mode, "ignored, so traffic is tunnelled");
        world.report(
            finding.suggest("write `tunnel: disabled`", [mode.rename("tunnel"), mode.set("disabled")]),
        );
    }
    let single = read("ipam.operator.clusterPoolIPv4PodCIDR");
    if let Some(range) = single.get().filter(|_| version >= v(1, 14, 0)) {
        let label = if version < v(1, 19, 0) {
            "the chart refuses to render"
        } else {
            "ignored, so the pool is 10.0.0.0/8"
        };
        let finding = Finding::error(
            Kind::InvalidValue,
            "`clusterPoolIPv4PodCIDR` was replaced by a list in Cilium 1.14",
        )
        .at(&single, label);
        world.report(match cni.values.lookup("ipam.operator.clusterPoolIPv4PodCIDRList").is_unset() {
            true => finding.fix(
                "write `clusterPoolIPv4PodCIDRList`",
                [single.rename("clusterPoolIPv4PodCIDRList"), single.set(format!("[{range}]"))],
            ),
            false => finding.help("remove it"),
        });
    }
    let old_range = read("nativeRoutingCIDR");
    if old_range.get().is_some() && version >= v(1, 12, 0) && read("ipv4NativeRoutingCIDR").is_unset() {
        let finding =
            Finding::warning(Kind::IgnoredSetting, "`nativeRoutingCIDR` is not read since Cilium 1.12")
                .at(&old_range, "ignored");
        world.report(
            finding.suggest("write `ipv4NativeRoutingCIDR`", [old_range.rename("ipv4NativeRoutingCIDR")]),
        );
    }
}

/// Helm passes over keys that a chart does not know: one in the wrong case, or all of them one level too deep.
fn misplaced(world: &World, cni: &Cni) {
    for entry in cni.values.trees().flat_map(|tree| tree.entries()) {
        let (key, Some(slot)) = (&*entry.key, &entry.slot) else { continue };
        let squashed = key.replace(['-', '_'], "");
        let meant =
            TELLING_VALUES.iter().find(|known| **known != key && known.eq_ignore_ascii_case(&squashed));
        let holds_values = matches!(key, "cilium" | "rke2-cilium" | "global")
            && TELLING_VALUES.iter().any(|path| entry.value.is_map() && entry.value.at(path).is_some());
        let finding = Finding::warning(
            Kind::IgnoredSetting,
            format!("Cilium's chart has no value {}, and ignores it", quoted(key)),
        );
        let finding = finding.label(&Origin::Written(slot.key.clone()), "");
        match meant {
            Some(meant) => world.report(finding.suggest(
                format!("did you mean `{meant}`?"),
                [Edit::Rename { place: Place::At(slot.clone()), key: meant.to_string() }],
            )),
            None if holds_values => world.report(finding.help("move what it holds to the top level")),
            None => {}
        }
    }
}

/// Bootlace's chart refuses keys that it does not know, such as those left over from Cilium's.
fn foreign(world: &World, cni: &Cni) {
    let entries = cni.values.trees().flat_map(|tree| tree.entries());
    for (key, slot) in entries
        .filter(|entry| schema::of(&entry.key).is_none())
        .filter_map(|e| Some((&e.key, e.slot.as_ref()?)))
    {
        let message = format!("the chart of this version of Bootlace has no value {}", quoted(key));
        let finding = Finding::warning(Kind::InvalidValue, message)
            .label(&Origin::Written(slot.key.clone()), "Helm refuses it");
        world.report(finding.help("remove it; `bootlace migrate` translates Cilium's values"));
    }
}
