//! Cilium's values: those whose fate depends on their value or on others, and then the table.

use serde_json::Value as Json;

use super::fates::{CILIUM, is_inert};
use super::sheet::{Migration, place};
use crate::plan::{Cni, Plan};
use crate::setting::{Layers, Lookup};
use crate::value::Value;
use crate::{net, schema};

fn text(values: &Layers, path: &str) -> String {
    values.lookup(path).get().and_then(Value::text).unwrap_or("").to_owned()
}

fn is_on(values: &Layers, path: &str) -> bool {
    values.lookup(path).get().and_then(Value::flag) == Some(true)
}

pub fn migrate(sheet: &mut Migration, plan: &Plan, cni: &Cni) {
    let values = &cni.values;
    if text(values, "k8sServiceHost") == "auto"
        || cni.api_host.get().is_some_and(|host| host.is_cluster_name() || plan.is_service_address(host))
    {
        sheet.settle(values, &["k8sServiceHost", "k8sServicePort"]);
    }
    if text(values, "tunnel") == "geneve" || text(values, "tunnelProtocol") == "geneve" {
        let at = place(&values.lookup("tunnelProtocol").or_else(|| values.lookup("tunnel")).origin);
        sheet.steps.push(format!(
            "Let UDP 8472 pass between the nodes: Bootlace's tunnel is VXLAN, not Geneve{at}."
        ));
    }
    sheet.settle(values, &["tunnelProtocol"]);
    if text(values, "tunnelPort") == "0" {
        sheet.settle(values, &["tunnelPort"]);
    }
    // Cilium tunnels unless told otherwise, and Bootlace would choose by itself.
    if cni.routing.as_ref().is_some_and(|routing| routing.native.is_false()) {
        *sheet.slot("routingMode") = "tunnel".into();
    }
    addresses(sheet, plan, cni);
    protection(sheet, plan, values);
    // Cilium reads HTTP only where a policy asks for it, so reading all of it is the user's choice.
    if values
        .lookup("hubble.metrics.enabled")
        .get()
        .map_or(&[][..], Value::items)
        .iter()
        .filter_map(Value::text)
        .any(|metric| metric.starts_with("http"))
    {
        sheet.steps.push(
            "For the HTTP metrics, set `hubble.http.enabled`, which records every pod's cleartext requests."
                .into(),
        );
    }
    sheet.translate("Cilium", values, CILIUM, is_inert);
    reconcile(sheet);
}

fn addresses(sheet: &mut Migration, plan: &Plan, cni: &Cni) {
    let (values, mode) = (&cni.values, text(&cni.values, "ipam.mode"));
    if matches!(&*text(values, "cni.chainingMode"), "aws-cni" | "flannel" | "generic-veth") {
        sheet.blockers.push(format!(
            "Bootlace does not run on top of another CNI: `cni.chainingMode`{}.",
            place(&values.lookup("cni.chainingMode").origin)
        ));
        sheet.settle(values, &["cni.chainingMode"]);
    }
    if matches!(&*mode, "multi-pool" | "crd" | "eni" | "azure" | "alibabacloud" | "delegated-plugin") {
        sheet.blockers.push(format!(
            "Bootlace takes pod addresses from each node's pod CIDR, not by `ipam.mode: {mode}`{}.",
            place(&values.lookup("ipam.mode").origin)
        ));
    }
    sheet.settle(values, &["ipam.mode"]);
    let pool: Vec<&str> =
        CILIUM.iter().map(|(path, _)| *path).filter(|path| path.starts_with("ipam.operator")).collect();
    let unused = pool
        .iter()
        .copied()
        .filter(|path| mode != "cluster-pool" || (path.contains("IPv6") && !is_on(values, "ipv6.enabled")));
    sheet.settle(values, &unused.collect::<Vec<_>>());
    if let Some(own) = cni.pool.all().first().filter(|_| mode == "cluster-pool") {
        sheet.steps.push(match plan.pods.all().first() {
Some(pods) if !net::overlap(*own, *pods) => format!("Pods will move from Cilium's pool {own} to the nodes' pod CIDRs in {pods}; see docs/moving.md."),
_ => format!("To move node by node, the nodes' pod CIDRs, or else `ipam.pool`, must lie outside the blocks that Cilium has cut from {own}; see docs/moving.md."), });
    }
}

/// Policy and encryption, where a difference that goes unnoticed would leave traffic exposed.
fn protection(sheet: &mut Migration, plan: &Plan, values: &Layers) {
    let at = place(&values.lookup("policyEnforcementMode").origin);
    sheet.losses.extend(match &*text(values, "policyEnforcementMode") {
"always" => Some(format!("Pods that no policy selects will be open, unless a cluster-wide policy denies by default: `policyEnforcementMode`{at}.")),
"never" => Some(format!("Policies will be enforced, which they are not today: `policyEnforcementMode`{at}.")),
_ => None, });
    if matches!(&*text(values, "policyEnforcementMode"), "always" | "never" | "default") {
        sheet.settle(values, &["policyEnforcementMode"]);
    }
    sheet.settle(values, &["encryption.type"]);
    if !is_on(values, "encryption.enabled") {
        return sheet.settle(values, &["encryption.nodeEncryption"]);
    }
    if text(values, "encryption.type") != "wireguard" {
        sheet.losses.push(
            "Bootlace has no IPsec, and will encrypt with WireGuard: open UDP 51871 between the nodes."
                .into(),
        );
    }
    let ranges: Json = plan.pods.all().iter().map(ToString::to_string).collect();
    match plan.pods.get().is_some()
        && schema::of("encryption.podCIDRs").is_some_and(|schema| schema::accepts(schema, &ranges))
    {
        true => *sheet.slot("encryption.podCIDRs") = ranges,
        false => sheet
            .steps
            .push("Set `encryption.podCIDRs` to the pod range, which the input does not tell.".into()),
    }
}

/// Values that Cilium takes together, and Bootlace's chart does not.
fn reconcile(sheet: &mut Migration) {
    if sheet.values["autoDirectNodeRoutes"] == true && sheet.values["routingMode"] != "native" {
        sheet.remove("autoDirectNodeRoutes");
        sheet.steps.push(
            "Set `autoDirectNodeRoutes` together with `routingMode: native`, if that is the mode.".into(),
        );
    }
    let hubble = &sheet.values["hubble"];
    if hubble["enabled"] == false || hubble["metrics"]["enabled"].is_null() {
        sheet.remove("hubble.metrics");
    }
    let Some(Json::Array(ranges)) = sheet.values.pointer_mut("/ipam/pool") else { return };
    let mut families = std::collections::HashSet::new();
    let extra: Vec<Json> =
        ranges.extract_if(.., |range| !families.insert(range.to_string().contains(':'))).collect();
    sheet.losses.extend(extra.first().map(|range| {
        format!("`ipam.pool` takes one range of each family, so {range} and any after it are left out.")
    }));
}
