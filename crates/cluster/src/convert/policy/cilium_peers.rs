//! The peers of Cilium's rules, and its selectors.

use bootlace_model::dns_patterns::{Pattern, Patterns};
use bootlace_model::labels::{LabelSelector, Requirement, Selector, Test};
use bootlace_model::net::Family;
use bootlace_model::policy::{Action, Attribute, Block, Condition, Direction, Peer, PodSelector, Reference};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Lowering, Partial, range_or_address};

/// The labels that Cilium gives each pod.
const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const NAMESPACE_LABEL: &str = "io.cilium.k8s.namespace.labels.";
const SERVICE_ACCOUNT: &str = "io.cilium.k8s.policy.serviceaccount";
const CLUSTER: &str = "io.cilium.k8s.policy.cluster";
const DEFAULT_CLUSTER: &str = "default";
const RESERVED: &str = "reserved:";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct WirePeers {
    endpoints: Option<Vec<LabelSelector>>,
    nodes: Option<Vec<LabelSelector>>,
    entities: Option<Vec<String>>,
    #[serde(rename = "CIDR")]
    cidrs: Option<Vec<String>>,
    #[serde(rename = "CIDRSet")]
    cidr_sets: Option<Vec<CidrSet>>,
    services: Option<Vec<WireService>>,
    #[serde(rename = "FQDNs")]
    names: Option<Vec<WireName>>,
    groups: Option<Vec<IgnoredAny>>,
    requires: Option<Vec<Value>>,
}

impl WirePeers {
    pub fn has(kind: &str, direction: Direction) -> bool {
        ["Endpoints", "Nodes", "Entities", "CIDR", "CIDRSet", "Groups", "Requires"].contains(&kind)
            || (direction == Direction::Egress && ["Services", "FQDNs"].contains(&kind))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct CidrSet {
    cidr: Option<String>,
    cidr_group_ref: Option<Box<str>>,
    cidr_group_selector: Option<LabelSelector>,
    except: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum WireService {
    K8sService { service_name: Box<str>, namespace: Option<Box<str>> },
    K8sServiceSelector { selector: LabelSelector, namespace: Option<Box<str>> },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct WireName {
    match_name: Option<String>,
    match_pattern: Option<String>,
}

/// The peers, or `None` if the rule has no list of them, and the condition of a rule by name.
pub(super) fn lower(
    lowering: &mut Lowering,
    place: &str,
    action: Action,
    wire: WirePeers,
) -> (Option<Partial<Peer>>, Option<Condition>) {
    let WirePeers { endpoints, nodes, entities, cidrs, cidr_sets, services, names, groups, .. } = wire;
    let names = names.filter(|names| !names.is_empty());
    let condition = names.map(|names| Condition::Named(patterns(lowering, &names)));
    let lists = [
        each(endpoints, |selector| endpoint(lowering, place, selector)),
        each(nodes, |selector| Some(vec![Peer::Nodes(plain_selector(lowering, selector)?)])),
        each(entities, |name| entity(lowering, &name)),
        each(cidrs, |text| Some(vec![Peer::Outside(Block::whole(range(lowering, &text)?))])),
        each(cidr_sets, |set| Some(vec![cidr_set(lowering, place, set)?])),
        each(services.filter(|all| !all.is_empty()), |it| Some(vec![service(lowering, it)?])),
        each(groups.filter(|all| !all.is_empty()), |_| lowering.unsupported(place, "a cloud's groups")),
        condition.as_ref().map(|_| match action {
            Action::Allow => Partial::whole(world(&Family::BOTH)),
            _ => [lowering.flaw::<Vec<_>>(format!("{place} has toFQDNs, which a denial may not have"))]
                .into_iter()
                .collect(),
        }),
    ];
    let mut lists: Vec<_> = lists.into_iter().flatten().collect();
    let peers = match lists.len() {
        0 | 1 => lists.pop(),
        // In Cilium an empty list, beside whatever else, matches nothing.
        _ if action == Action::Allow && lists.iter().any(|it| it.is_whole && it.items.is_empty()) => {
            Some(Partial::whole([]))
        }
        _ => {
            lowering.flaw::<()>(format!(
                "{place} has several kinds of peers, which Cilium refuses; give each a rule"
            ));
            let is_whole = lists.iter().all(|list| list.is_whole);
            let items = lists.into_iter().flat_map(|list| list.items).filter(|_| action == Action::Deny);
            Some(Partial { items: items.collect(), is_whole })
        }
    };
    (peers, condition.filter(|_| action == Action::Allow))
}

fn each<T>(list: Option<Vec<T>>, lower: impl FnMut(T) -> Option<Vec<Peer>>) -> Option<Partial<Peer>> {
    list.map(|items| items.into_iter().map(lower).collect())
}

/// `fromRequires` and `toRequires`, which Cilium had until 1.18, narrow all other rules. So the pods that fail them
/// are denied.
pub(super) fn failing_requirements(
    lowering: &mut Lowering,
    place: &str,
    wire: &WirePeers,
) -> Option<Partial<Peer>> {
    let failing = |value: &Value| {
        let selector = lowering.parse(place, value).and_then(|selector| lowering.selector(selector))?;
        let PodSelector(requirements) = peer_pods(lowering, place, selector)?;
        Some(
            requirements
                .into_iter()
                .map(|(attribute, test)| Peer::Pods(PodSelector(vec![(attribute, test.negated())]))),
        )
    };
    wire.requires.as_ref().filter(|all| !all.is_empty()).map(|all| all.iter().map(failing).collect())
}

pub(super) fn patterns(lowering: &mut Lowering, names: &[WireName]) -> Patterns {
    let pattern = |name: &WireName| match (name.match_name.as_deref(), name.match_pattern.as_deref()) {
        (Some(text), None) => Pattern::new(text)
            .filter(|_| !text.contains('*'))
            .or_else(|| lowering.fields.flaw("matchName", text, "a DNS name")),
        (None, Some(text)) => Pattern::new(text)
            .or_else(|| lowering.fields.flaw("matchPattern", text, "a pattern of DNS names")),
        _ => lowering.flaw("a name needs either matchName or matchPattern".into()),
    };
    names.iter().filter_map(pattern).collect()
}

fn world(families: &[Family]) -> Vec<Peer> {
    families.iter().map(|family| Peer::Outside(Block::whole(family.everything()))).collect()
}

fn entity(lowering: &mut Lowering, name: &str) -> Option<Vec<Peer>> {
    let api =
        || Peer::Services { namespace: "default".into(), services: Reference::Named("kubernetes".into()) };
    Some(match name {
        "all" => Family::BOTH.map(|family| Peer::Block(Block::whole(family.everything()))).into(),
        "world" => world(&Family::BOTH),
        "world-ipv4" => world(&[Family::V4]),
        "world-ipv6" => world(&[Family::V6]),
        "cluster" | "cluster-mesh" => {
            vec![
                Peer::Pods(PodSelector::default()),
                Peer::UnknownPods,
                Peer::LocalNode,
                Peer::RemoteNodes,
                api(),
            ]
        }
        "host" => vec![Peer::LocalNode],
        "remote-node" => vec![Peer::RemoteNodes],
        "kube-apiserver" => vec![api()],
        "init" | "unmanaged" => vec![Peer::UnknownPods],
        // Cilium's own health endpoint and its Envoy, which have no counterpart here.
        "health" | "ingress" | "none" => Vec::new(),
        _ => return lowering.fields.flaw("entities", name, "an entity"),
    })
}

fn endpoint(lowering: &mut Lowering, place: &str, selector: LabelSelector) -> Option<Vec<Peer>> {
    let selector = lowering.selector(selector)?;
    match &selector.0[..] {
        [Requirement { key, test }]
            if let Some(name) = key.strip_prefix(RESERVED)
                && test.passes(Some(""))
                && !test.passes(None) =>
        {
            entity(lowering, name)
        }
        all if all.iter().any(|it| it.key.starts_with(RESERVED)) => {
            lowering.unsupported(place, "a reserved label that is negated, or beside others")
        }
        _ => Some(vec![Peer::Pods(peer_pods(lowering, place, selector)?)]),
    }
}

/// They are in the policy's own namespace, unless the selector speaks of namespaces.
fn peer_pods(lowering: &mut Lowering, place: &str, selector: Selector) -> Option<PodSelector> {
    let mut pods = pods(lowering, place, selector)?;
    let names_namespaces =
        pods.0.iter().any(|(of, _)| matches!(of, Attribute::Namespace | Attribute::NamespaceLabel(_)));
    if !names_namespaces && lowering.policy.kind.is_namespaced() {
        pods.0.extend(PodSelector::of_namespace(&lowering.policy.name.namespace).0);
    }
    Some(pods)
}

/// A namespaced policy selects in its own namespace, whatever its selector says of that.
pub(super) fn subject_pods(lowering: &mut Lowering, selector: LabelSelector) -> Option<PodSelector> {
    let selector = lowering.selector(selector)?;
    let mut pods = pods(lowering, "endpointSelector", selector)?;
    let names_one = |test: &Test| matches!(test, Test::In(values) if values.len() == 1);
    pods.0.retain(|(of, test)| {
        !(lowering.policy.kind.is_namespaced() && *of == Attribute::Namespace && names_one(test))
    });
    Some(pods)
}

pub(super) fn no_pod() -> PodSelector {
    PodSelector(vec![(Attribute::Namespace, Test::DoesNotExist)])
}

fn pods(lowering: &mut Lowering, place: &str, selector: Selector) -> Option<PodSelector> {
    let mut pods = PodSelector::default();
    for Requirement { key, test } in selector.0 {
        let attribute = match without_source(&key) {
            NAMESPACE => Attribute::Namespace,
            SERVICE_ACCOUNT => Attribute::ServiceAccount,
            CLUSTER if matches!(test, Test::Exists | Test::In(_)) && test.passes(Some(DEFAULT_CLUSTER)) => {
                continue;
            }
            CLUSTER => return lowering.unsupported(place, "the name of a cluster"),
            // A key that keeps its source, such as `reserved:init`, is no pod's label.
            key => key
                .strip_prefix(NAMESPACE_LABEL)
                .map_or(Attribute::Label(key.into()), |it| Attribute::NamespaceLabel(it.into())),
        };
        pods.0.push((attribute, test));
    }
    Some(pods)
}

/// For Nodes, Services and CIDR groups.
pub(super) fn plain_selector(lowering: &mut Lowering, selector: LabelSelector) -> Option<Selector> {
    let plain = |Requirement { key, test }| Requirement { key: without_source(&key).into(), test };
    Some(Selector(lowering.selector(selector)?.0.into_iter().map(plain).collect()))
}

fn without_source(key: &str) -> &str {
    ["k8s:", "any:", "node:", "cidrgroup:"].iter().find_map(|source| key.strip_prefix(source)).unwrap_or(key)
}

fn range(lowering: &mut Lowering, text: &str) -> Option<ipnet::IpNet> {
    range_or_address(text).or_else(|| lowering.fields.flaw("a rule", text, "a CIDR range"))
}

fn cidr_set(lowering: &mut Lowering, place: &str, set: CidrSet) -> Option<Peer> {
    let except = set.except.iter().flatten().map(|text| range(lowering, text)).collect::<Option<_>>()?;
    Some(match (set.cidr, set.cidr_group_ref, set.cidr_group_selector) {
        (Some(text), None, None) => Peer::Outside(Block { range: range(lowering, &text)?, except }),
        (None, Some(name), None) => Peer::CidrGroups { groups: Reference::Named(name), except },
        (None, None, Some(selector)) => {
            Peer::CidrGroups { groups: Reference::Selected(plain_selector(lowering, selector)?), except }
        }
        _ => {
            return lowering
                .flaw(format!("{place} needs one of cidr, cidrGroupRef and cidrGroupSelector in each set"));
        }
    })
}

fn service(lowering: &mut Lowering, wire: WireService) -> Option<Peer> {
    let (namespace, services) = match wire {
        WireService::K8sService { service_name, namespace } => (namespace, Reference::Named(service_name)),
        WireService::K8sServiceSelector { selector, namespace } => {
            (namespace, Reference::Selected(plain_selector(lowering, selector)?))
        }
    };
    Some(Peer::Services { namespace: namespace.unwrap_or_default(), services })
}
