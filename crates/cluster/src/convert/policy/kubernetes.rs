//! NetworkPolicy of `networking.k8s.io/v1`.

use bootlace_model::labels::LabelSelector;
use bootlace_model::policy::{
    Action, Attribute, Block, Direction, Peer, PodSelector, Port, Rule, Spec, Subjects,
};
use serde::Deserialize;

use super::{Lowering, Partial, Wire, isolating_all, rule};
use crate::convert::parse_range;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireSpec {
    pod_selector: Option<LabelSelector>,
    policy_types: Option<Vec<String>>,
    ingress: Option<Vec<WireRule>>,
    egress: Option<Vec<WireRule>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireRule {
    from: Option<Vec<WirePeer>>,
    to: Option<Vec<WirePeer>>,
    ports: Option<Vec<WirePort>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePeer {
    pod_selector: Option<LabelSelector>,
    namespace_selector: Option<LabelSelector>,
    ip_block: Option<IpBlock>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpBlock {
    cidr: String,
    except: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePort {
    protocol: Option<String>,
    port: Option<NumberOrName>,
    end_port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum NumberOrName {
    Number(i64),
    Name(Box<str>),
}

pub(super) fn specs(lowering: &mut Lowering, wire: &Wire) -> Vec<Spec> {
    let spec = lowering.parse::<Option<WireSpec>>("spec", &wire.spec);
    vec![spec.map_or_else(isolating_all, |spec| lower_spec(lowering, spec.unwrap_or_default()))]
}

fn lower_spec(lowering: &mut Lowering, spec: WireSpec) -> Spec {
    let types = spec.policy_types.unwrap_or_default();
    for other in types.iter().filter(|name| !["Ingress", "Egress"].contains(&name.as_str())) {
        lowering.fields.flaw::<()>("policyTypes", other, "Ingress or Egress");
    }
    let pods = lowering.selector(spec.pod_selector.unwrap_or_default());
    let (mut isolates, mut rules) = (Vec::new(), Vec::new());
    for (direction, list) in Direction::BOTH.into_iter().zip([spec.ingress, spec.egress]) {
        let list = list.unwrap_or_default();
        let by_default = types.is_empty() && (direction == Direction::Ingress || !list.is_empty());
        if by_default || types.contains(&format!("{direction:?}")) {
            isolates.push(direction);
            let numbered = list.into_iter().enumerate().take_while(|_| pods.is_some());
            rules.extend(numbered.map(|(index, wire)| lower_rule(lowering, direction, index, wire)));
        }
    }
    Spec {
        subjects: Subjects::Pods(PodSelector::default().and(Attribute::Label, pods.unwrap_or_default())),
        isolates,
        rules,
    }
}

fn lower_rule(lowering: &mut Lowering, direction: Direction, index: usize, wire: WireRule) -> Rule {
    let peers = if direction == Direction::Ingress { wire.from } else { wire.to };
    let peers = (peers.filter(|peers| !peers.is_empty()))
        .map(|peers| peers.into_iter().map(|it| Some([peer(lowering, it)?])).collect());
    let ports = match wire.ports.filter(|ports| !ports.is_empty()) {
        Some(ports) => ports.into_iter().map(|it| Some([port(lowering, it)?])).collect(),
        None => Partial::whole([Port::Any]),
    };
    rule(lowering.rule_name(direction, &direction.to_string(), index), Action::Allow, peers, ports)
}

fn peer(lowering: &mut Lowering, peer: WirePeer) -> Option<Peer> {
    match (peer.ip_block, peer.namespace_selector, peer.pod_selector) {
        (Some(IpBlock { cidr, except }), None, None) => {
            let mut range = |text: &String| {
                parse_range(text).or_else(|| lowering.fields.flaw("ipBlock", text, "a CIDR range"))
            };
            Some(Peer::Block(Block {
                range: range(&cidr)?,
                except: except.iter().flatten().map(range).collect::<Option<_>>()?,
            }))
        }
        (Some(_), ..) | (None, None, None) => {
            lowering.fields.flaw("a rule", "a peer", "either an ipBlock or selectors")
        }
        (None, namespaces, pods) => {
            let namespaces = match namespaces {
                Some(selector) => {
                    PodSelector::default().and(Attribute::NamespaceLabel, lowering.selector(selector)?)
                }
                None => PodSelector::of_namespace(&lowering.policy.name.namespace),
            };
            Some(Peer::Pods(namespaces.and(Attribute::Label, lowering.selector(pods.unwrap_or_default())?)))
        }
    }
}

fn port(lowering: &mut Lowering, WirePort { protocol, port, end_port }: WirePort) -> Option<Port> {
    let fields = &mut lowering.fields;
    let protocol = fields.protocol("ports.protocol", protocol.as_deref())?;
    match (port, end_port) {
        (None, None) => Some(Port::all_of(protocol as u8)),
        (Some(NumberOrName::Name(name)), None) if name.contains(|c: char| c.is_ascii_lowercase()) => {
            Some(Port::Named(Some(protocol), name))
        }
        (Some(NumberOrName::Name(name)), None) => {
            fields.flaw("ports.port", &name, "a port's name or an unquoted number")
        }
        (Some(NumberOrName::Number(first)), last) => {
            lowering.port_range("ports", protocol as u8, first, last.unwrap_or(first))
        }
        (_, last) => {
            fields.flaw("ports.endPort", &last.unwrap_or(0).to_string(), "the end of a range of numbers")
        }
    }
}
