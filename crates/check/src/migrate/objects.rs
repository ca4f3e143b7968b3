//! Policies, and the other objects that only today's CNI acts on.

use std::collections::BTreeMap;

use super::sheet::{Migration, place};
use crate::finding::{count, some_of};
use crate::plan::{App, Plan};
use crate::setting::Lookup;
use crate::value::Value;

/// Keys of Cilium's policies that make a rule allow nothing here, and what they are.
const CONDITIONS: [(&str, &str); 9] = [
    ("http", "HTTP"),
    ("kafka", "Kafka"),
    ("l7proto", "Envoy"),
    ("terminatingTLS", "TLS"),
    ("originatingTLS", "TLS"),
    ("serverNames", "TLS"),
    ("listener", "listener"),
    ("authentication", "authentication"),
    ("toGroups", "`toGroups`"),
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Blocks(String),
    Loses(&'static str),
    Enforced,
}

fn outcome(object: &Value, has_host_firewall: bool) -> Option<Outcome> {
    let is_calicos = object.text_at("apiVersion").contains("projectcalico.org");
    Some(match object.text_at("kind") {
        "CiliumNetworkPolicy" | "CiliumClusterwideNetworkPolicy" => {
            let rules = || {
                ["spec", "specs"].into_iter().filter_map(|key| object.at(key)).flat_map(Value::one_or_many)
            };
            match rules().find_map(condition) {
                Some(name) => Outcome::Blocks(format!("Rules with {name} conditions would allow nothing")),
                None if !has_host_firewall && rules().any(|rule| rule.at("nodeSelector").is_some()) => {
                    Outcome::Loses(
                        "Policies for nodes will be enforced, though Cilium's host firewall is off today",
                    )
                }
                None => Outcome::Enforced,
            }
        }
        "ClusterNetworkPolicy" => Outcome::Enforced,
        "NetworkPolicy" | "GlobalNetworkPolicy" if is_calicos => {
            Outcome::Blocks("Calico's own policies would not be enforced".into())
        }
        "AdminNetworkPolicy" | "BaselineAdminNetworkPolicy" => {
            Outcome::Blocks("This kind would not be enforced, so write ClusterNetworkPolicies".into())
        }
        "Gateway" if object.text_at("spec.gatewayClassName") == "cilium" => {
            Outcome::Blocks("Bootlace serves no Gateway".into())
        }
        "Ingress" if object.text_at("spec.ingressClassName") == "cilium" => {
            Outcome::Blocks("Bootlace serves no Ingress".into())
        }
        "CiliumEgressGatewayPolicy" => Outcome::Blocks("Bootlace has no egress gateway".into()),
        "CiliumLocalRedirectPolicy" => Outcome::Loses("Traffic will not be redirected to local pods"),
        "CiliumEnvoyConfig" | "CiliumClusterwideEnvoyConfig"
            if object.at("metadata.ownerReferences").is_none() =>
        {
            Outcome::Loses("Bootlace runs no Envoy")
        }
        "CiliumNodeConfig" => Outcome::Loses("All nodes have the same settings"),
        "BGPPeer" | "BGPConfiguration" | "HostEndpoint" if is_calicos => {
            Outcome::Loses("Calico's BGP and host endpoints are not carried over")
        }
        _ => return None,
    })
}

/// The first condition in a rule that Bootlace does not enforce. Labels may have any name.
fn condition(value: &Value) -> Option<&'static str> {
    let entries = || value.entries().iter().filter(|entry| &*entry.key != "matchLabels");
    let own = entries()
        .filter(|entry| entry.value.is_on() && entry.value.text_at("mode") != "disabled")
        .find_map(|entry| CONDITIONS.iter().find(|(key, _)| **key == *entry.key));
    own.map(|(_, name)| *name)
        .or_else(|| entries().map(|entry| &entry.value).chain(value.items()).find_map(condition))
}

pub fn migrate(sheet: &mut Migration, plan: &Plan) {
    let cilium = plan.cnis.iter().find(|cni| cni.app == App::Cilium);
    let has_host_firewall =
        cilium.is_none_or(|cni| cni.values.lookup("hostFirewall.enabled").get().is_some_and(Value::is_on));
    let mut groups: BTreeMap<(Outcome, &str), Vec<&Value>> = BTreeMap::new();
    for object in &plan.objects {
        if let Some(outcome) = outcome(object, has_host_firewall) {
            groups.entry((outcome, object.text_at("kind"))).or_default().push(object);
        }
    }
    if groups.keys().any(|(_, kind)| kind.ends_with("NetworkPolicy") && kind.starts_with("Cilium")) {
        sheet.steps.push("Keep Cilium's CRDs when you remove it: deleting them deletes its policies.".into());
    }
    for ((outcome, kind), objects) in groups {
        let names: Vec<String> = objects
            .iter()
            .enumerate()
            .map(|(n, object)| {
                format!(
                    "{}{}",
                    object.text_at("metadata.name"),
                    if n < 4 { place(&object.origin_at("metadata.name")) } else { String::new() }
                )
            })
            .collect();
        match outcome {
            Outcome::Blocks(why) => sheet.blockers.push(format!("{why}: {kind} {}.", some_of(&names))),
            Outcome::Loses(why) => sheet.losses.push(format!("{why}: {kind} {}.", some_of(&names))),
            Outcome::Enforced => sheet
                .carried
                .push(format!("{} of the kind {kind}, enforced unchanged", count(objects.len(), "object"))),
        }
    }
}
