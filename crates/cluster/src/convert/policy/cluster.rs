//! ClusterNetworkPolicy of `policy.networking.k8s.io`.

use bootlace_model::dns_patterns::{Pattern, Patterns};
use bootlace_model::labels::LabelSelector;
use bootlace_model::net::{Family, Protocol};
use bootlace_model::policy::{
    Action, Attribute, Block, Condition, Direction, Peer, PodSelector, Port, Rule, RuleName, Spec, Subjects,
    Tier,
};
use serde::Deserialize;
use serde_json::Value;

use super::{Lowering, Partial, Wire, rule};
use crate::convert::parse_range;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WireSpec {
    tier: WireTier,
    priority: u16,
    subject: Value,
    ingress: Option<Vec<Value>>,
    egress: Option<Vec<Value>>,
}

#[derive(Deserialize)]
enum WireTier {
    Admin,
    Baseline,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WireRule {
    name: Option<Box<str>>,
    action: WireAction,
    from: Option<Vec<Value>>,
    to: Option<Vec<Value>>,
    protocols: Option<Vec<Value>>,
}

#[derive(Deserialize)]
enum WireAction {
    Accept,
    Deny,
    Pass,
}

/// The first two are also a subject.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum WirePeer {
    Namespaces(LabelSelector),
    Pods { namespace_selector: Option<LabelSelector>, pod_selector: LabelSelector },
    Nodes(LabelSelector),
    Networks(Vec<String>),
    DomainNames(Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WireProtocol {
    Tcp(Transport),
    Udp(Transport),
    Sctp(Transport),
    DestinationNamedPort(Box<str>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Transport {
    destination_port: Option<WirePort>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
enum WirePort {
    Number(i64),
    Range { start: i64, end: i64 },
}

pub(super) fn specs(lowering: &mut Lowering, wire: &Wire) -> Vec<Spec> {
    // Of a spec that cannot be read whole, the subject and the denials still count, and go first.
    let lists = Direction::BOTH.map(|direction| wire.spec[direction.to_string()].as_array().cloned());
    let spec: Option<WireSpec> = lowering.parse("spec", &wire.spec);
    let mut is_whole = spec.is_some();
    let [ingress, egress] = lists;
    let fallback = WireSpec {
        tier: WireTier::Admin,
        priority: 0,
        subject: wire.spec["subject"].clone(),
        ingress,
        egress,
    };
    let WireSpec { tier, priority, subject, ingress, egress } = spec.unwrap_or(fallback);
    let pods = lowering.parse("subject", &subject).and_then(|subject| pods(lowering, subject));
    is_whole &= pods.is_some();

    let tier = if matches!(tier, WireTier::Admin) { Tier::Admin } else { Tier::Baseline };
    let mut rules = Vec::new();
    for (direction, list) in Direction::BOTH.into_iter().zip([ingress, egress]) {
        for (index, value) in list.iter().flatten().enumerate() {
            let name =
                RuleName { tier, priority, ..lowering.rule_name(direction, &direction.to_string(), index) };
            rules.extend(lower_rule(lowering, name, value));
        }
    }
    rules.retain(|rule| is_whole || rule.action == Action::Deny);
    vec![Spec { subjects: Subjects::Pods(pods.unwrap_or_default()), isolates: Vec::new(), rules }]
}

/// Names become a rule of their own, since only they have a condition.
fn lower_rule(lowering: &mut Lowering, name: RuleName, value: &Value) -> Vec<Rule> {
    let place = format!("{}[{}]", name.list, name.index);
    let Some(WireRule { name: title, action, from, to, protocols }) = lowering.parse(&place, value) else {
        let action = if value["action"] == "Accept" { Action::Allow } else { Action::Deny };
        return vec![rule(name, action, Some(Partial::nothing()), Partial::nothing())];
    };
    let action = match action {
        WireAction::Accept => Action::Allow,
        WireAction::Deny => Action::Deny,
        WireAction::Pass => Action::Pass,
    };
    let ports = match protocols.filter(|protocols| !protocols.is_empty()) {
        Some(all) => all
            .iter()
            .map(|it| lowering.parse(&place, it).and_then(|it| Some([port(lowering, it)?])))
            .collect(),
        None => Partial::whole([Port::Any]),
    };

    let may_have_names = action == Action::Allow && name.direction == Direction::Egress;
    let list = if name.direction == Direction::Ingress { from } else { to };
    let list =
        list.filter(|list| !list.is_empty()).or_else(|| lowering.flaw(format!("{place} has no peers")));
    let mut names = Vec::new();
    let mut lower_peer = |value| match lowering.parse(&place, value)? {
        WirePeer::DomainNames(texts) if may_have_names => {
            names.extend(texts.iter().filter_map(|text| pattern(lowering, text)));
            Some(Vec::new())
        }
        WirePeer::DomainNames(_) => {
            lowering.flaw(format!("{place} has domainNames, which only egress rules that accept may have"))
        }
        WirePeer::Nodes(selector) => Some(vec![Peer::Nodes(lowering.selector(selector)?)]),
        WirePeer::Networks(texts) => {
            let mut range = |text: &String| {
                parse_range(text).or_else(|| lowering.fields.flaw("networks", text, "a CIDR range"))
            };
            texts.iter().map(|text| Some(Peer::Block(Block::whole(range(text)?)))).collect()
        }
        of_pods => Some(vec![Peer::Pods(pods(lowering, of_pods)?)]),
    };
    let peers =
        list.as_ref().map_or_else(Partial::nothing, |list| list.iter().map(&mut lower_peer).collect());

    let plain = rule(RuleName { title: title.unwrap_or_default(), ..name }, action, Some(peers), ports);
    let by_name = (!names.is_empty()).then(|| Rule {
        peers: Some(Family::BOTH.map(|family| Peer::Outside(Block::whole(family.everything()))).into()),
        condition: Some(Condition::Named(Patterns::from_iter(names))),
        ..plain.clone()
    });
    [plain].into_iter().chain(by_name).collect()
}

fn pods(lowering: &mut Lowering, peer: WirePeer) -> Option<PodSelector> {
    let (namespaces, pods) = match peer {
        WirePeer::Namespaces(selector) => (selector, LabelSelector::default()),
        WirePeer::Pods { namespace_selector, pod_selector } => {
            (namespace_selector.unwrap_or_default(), pod_selector)
        }
        _ => return lowering.flaw("the subject must be namespaces or pods".into()),
    };
    let of_namespaces = PodSelector::default().and(Attribute::NamespaceLabel, lowering.selector(namespaces)?);
    Some(of_namespaces.and(Attribute::Label, lowering.selector(pods)?))
}

/// This API's `*.` is one or more labels, and it has no other wildcard.
fn pattern(lowering: &mut Lowering, text: &str) -> Option<Pattern> {
    let (wildcard, rest) = text.strip_prefix("*.").map_or(("", text), |rest| ("**.", rest));
    let pattern =
        Pattern::new(&format!("{wildcard}{rest}")).filter(|_| !rest.is_empty() && !rest.contains('*'));
    pattern.or_else(|| lowering.fields.flaw("domainNames", text, "a DNS name"))
}

fn port(lowering: &mut Lowering, wire: WireProtocol) -> Option<Port> {
    let (protocol, Transport { destination_port }) = match wire {
        WireProtocol::Tcp(transport) => (Protocol::Tcp, transport),
        WireProtocol::Udp(transport) => (Protocol::Udp, transport),
        WireProtocol::Sctp(transport) => (Protocol::Sctp, transport),
        WireProtocol::DestinationNamedPort(name) => return Some(Port::Named(None, name)),
    };
    let (first, last) = match destination_port {
        None => return Some(Port::all_of(protocol as u8)),
        Some(WirePort::Number(number)) => (number, number),
        Some(WirePort::Range { start, end }) => (start, end),
    };
    lowering.port_range("destinationPort", protocol as u8, first, last)
}
