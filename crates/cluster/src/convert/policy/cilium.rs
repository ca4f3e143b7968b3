//! CiliumNetworkPolicy and CiliumClusterwideNetworkPolicy, with the meaning that Cilium 1.20 gives them.

use bootlace_model::labels::LabelSelector;
use bootlace_model::policy::{Action, Direction, Kind, PodSelector, Port, Rule, RuleName, Spec, Subjects};
use serde::Deserialize;
use serde_json::Value;

use super::cilium_peers::{self, WirePeers};
use super::cilium_ports::{self, WirePorts};
use super::{Lowering, Partial, Wire, isolating_all, rule};

const LISTS: [(&str, Direction, Action); 4] = [
    ("ingress", Direction::Ingress, Action::Allow),
    ("ingressDeny", Direction::Ingress, Action::Deny),
    ("egress", Direction::Egress, Action::Allow),
    ("egressDeny", Direction::Egress, Action::Deny),
];
/// The fields of a spec besides its lists.
const FIELDS: [&str; 6] =
    ["endpointSelector", "nodeSelector", "enableDefaultDeny", "description", "labels", "log"];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct DefaultDeny {
    ingress: Option<bool>,
    egress: Option<bool>,
}

pub(super) fn specs(lowering: &mut Lowering, Wire { spec, specs, .. }: &Wire) -> Vec<Spec> {
    let Some(more) = lowering.parse::<Option<Vec<Value>>>("specs", specs) else {
        return vec![isolating_all()];
    };
    let more = more.iter().flatten().enumerate().map(|(index, spec)| (format!("specs[{index}]."), spec));
    let all = (!spec.is_null()).then(|| (String::new(), spec)).into_iter().chain(more);
    all.map(|(prefix, spec)| lower_spec(lowering, &prefix, spec)).collect()
}

fn lower_spec(lowering: &mut Lowering, prefix: &str, spec: &Value) -> Spec {
    let is_known =
        |key: &&String| FIELDS.contains(&key.as_str()) || LISTS.iter().any(|(list, ..)| list == key);
    let unknown = spec.as_object().into_iter().flat_map(|fields| fields.keys()).find(|key| !is_known(key));
    if let Some(key) = unknown {
        lowering.fields.flaw::<()>("the spec", key, "a field of a Cilium policy");
    }
    let subjects = subjects(lowering, spec);
    let default_deny = lowering.parse::<Option<DefaultDeny>>("enableDefaultDeny", &spec["enableDefaultDeny"]);
    let DefaultDeny { ingress, egress } = default_deny.flatten().unwrap_or_default();

    let (mut rules, mut with_rules) = (Vec::new(), Vec::new());
    for (list, direction, action) in LISTS {
        let place = format!("{prefix}{list}");
        // A list that is none counts as one rule that cannot be read.
        let items = lowering
            .parse::<Option<Vec<Value>>>(&place, &spec[list])
            .unwrap_or(Some(vec![spec[list].clone()]));
        for (index, item) in items.iter().flatten().enumerate() {
            rules.extend(lower_rule(lowering, lowering.rule_name(direction, &place, index), action, item));
            with_rules.push(direction);
        }
    }
    // An unknown field may be a list of denials, and unknown subjects may be any.
    rules.retain(|rule| rule.action == Action::Deny || (subjects.is_some() && unknown.is_none()));
    let isolates = Direction::BOTH.into_iter().zip([ingress, egress]).filter_map(|(direction, is_set)| {
        is_set.unwrap_or(with_rules.contains(&direction) || unknown.is_some()).then_some(direction)
    });
    Spec {
        subjects: subjects.unwrap_or(Subjects::Pods(PodSelector::default())),
        isolates: isolates.collect(),
        rules,
    }
}

fn subjects(lowering: &mut Lowering, spec: &Value) -> Option<Subjects> {
    let [pods, nodes] =
        ["endpointSelector", "nodeSelector"].map(|it| lowering.parse::<Option<LabelSelector>>(it, &spec[it]));
    match (pods?, nodes?) {
        (Some(pods), None) => cilium_peers::subject_pods(lowering, pods).map(Subjects::Pods),
        (None, Some(nodes)) if lowering.policy.kind == Kind::CiliumClusterwide => {
            cilium_peers::plain_selector(lowering, nodes).map(Subjects::Nodes)
        }
        // Cilium refuses it. Its author meant no pod, so none is selected.
        (None, Some(_)) => {
            lowering.flaw::<()>("only a CiliumClusterwideNetworkPolicy may have a nodeSelector".into());
            Some(Subjects::Pods(cilium_peers::no_pod()))
        }
        _ => lowering.flaw("a spec needs either an endpointSelector or a nodeSelector".into()),
    }
}

fn lower_rule(lowering: &mut Lowering, name: RuleName, action: Action, value: &Value) -> Vec<Rule> {
    let place = format!("{}[{}]", name.list, name.index);
    let Some((peers, ports)) = parse_rule(lowering, &place, name.direction, value) else {
        return vec![rule(name, action, Some(Partial::nothing()), Partial::nothing())];
    };
    let requirements = cilium_peers::failing_requirements(lowering, &place, &peers)
        .map(|failing| rule(name.clone(), Action::Deny, Some(failing), Partial::whole([Port::Any])));
    let (peers, by_name) = cilium_peers::lower(lowering, &place, action, peers);
    let may_look_up = action == Action::Allow && name.direction == Direction::Egress && by_name.is_none();
    let (ports, lookups) = cilium_ports::lower(lowering, &place, may_look_up, ports);
    // A rule with neither peers nor ports matches nothing.
    let ports = ports.unwrap_or_else(|| Partial::whole(Vec::from_iter(peers.as_ref().map(|_| Port::Any))));

    let plain = Rule { condition: by_name, ..rule(name, action, peers, ports) };
    let of_dns = lookups.into_iter().map(|(ports, condition)| Rule {
        ports,
        condition: Some(condition),
        ..plain.clone()
    });
    of_dns.chain(requirements).chain([plain.clone()]).filter(|rule| !rule.ports.is_empty()).collect()
}

/// Splits a rule's fields between its peers, whose names lose their `from` or `to`, and its ports.
fn parse_rule(
    lowering: &mut Lowering,
    place: &str,
    direction: Direction,
    value: &Value,
) -> Option<(WirePeers, WirePorts)> {
    let fields: Option<serde_json::Map<String, Value>> = lowering.parse(place, value)?;
    let preposition = if direction == Direction::Ingress { "from" } else { "to" };
    let (mut peers, mut ports) = (serde_json::Map::new(), serde_json::Map::new());
    for (key, value) in fields.into_iter().flatten() {
        match key.strip_prefix(preposition).filter(|kind| WirePeers::has(kind, direction)) {
            Some(kind) => peers.insert(kind.into(), value),
            None => ports.insert(key, value),
        };
    }
    lowering.parse(place, &peers.into()).zip(lowering.parse(place, &ports.into()))
}
