//! Lowers each policy API to the model's rules. Whatever cannot be read isolates more, denies more and allows less.

mod cilium;
mod cilium_peers;
mod cilium_ports;
mod cluster;
mod kubernetes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bootlace_model::labels::{LabelSelector, Selector};
use bootlace_model::objects::{Flaws, Name};
use bootlace_model::policy::{
    Action, CidrGroup, Direction, Kind, Peer, PodSelector, Policy, PolicyName, Port, Rule, RuleName, Spec,
    Subjects, Tier,
};
use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Converted, Fields, MOST_FLAWS, Metadata, parse_address, parse_range, read};

pub type Convert = fn(&str) -> Option<Converted<Policy>>;

pub fn policy(kind: Kind) -> Convert {
    match kind {
        Kind::NetworkPolicy => |json| lower(json, Kind::NetworkPolicy, kubernetes::specs),
        Kind::Cilium => |json| lower(json, Kind::Cilium, cilium::specs),
        Kind::CiliumClusterwide => |json| lower(json, Kind::CiliumClusterwide, cilium::specs),
        Kind::Cluster => |json| lower(json, Kind::Cluster, cluster::specs),
        // Only the names of the others matter.
        _ => |json| lower(json, Kind::Admin, |_, _| Vec::new()),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Metadata,
    spec: Value,
    specs: Value,
}

fn lower(json: &str, kind: Kind, specs: fn(&mut Lowering, &Wire) -> Vec<Spec>) -> Option<Converted<Policy>> {
    let convert = |wire: Wire| {
        let namespace = if kind.is_namespaced() { &wire.metadata.namespace } else { "" };
        let policy = PolicyName { name: Name::new(namespace, &wire.metadata.name), kind };
        let mut lowering = Lowering { policy, fields: Fields::default(), unsupported: Flaws::new() };
        let specs = specs(&mut lowering, &wire);
        let (flaws, unsupported) = (lowering.fields.flaws, lowering.unsupported);
        let policy = Policy { uid: wire.metadata.uid.clone(), specs, flaws, unsupported };
        wire.metadata.with(Some(policy))
    };
    read(json, convert, |uid, flaws| Policy { uid, specs: vec![isolating_all()], flaws, ..Policy::default() })
}

/// It selects every pod in its policy's scope.
fn isolating_all() -> Spec {
    Spec {
        subjects: Subjects::Pods(PodSelector::default()),
        isolates: Direction::BOTH.into(),
        rules: Vec::new(),
    }
}

pub fn cidr_group(json: &str) -> Option<Converted<CidrGroup>> {
    #[derive(Deserialize)]
    struct Wire {
        metadata: Metadata<BTreeMap<String, String>>,
        spec: Spec,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Spec {
        #[serde(rename = "externalCIDRs")]
        external_cidrs: Option<Vec<String>>,
    }
    let convert = |Wire { mut metadata, spec }| {
        let mut fields = Fields::default();
        let ranges = fields.each(
            "externalCIDRs",
            spec.external_cidrs.iter().flatten(),
            range_or_address,
            "a CIDR range",
        );
        let labels = metadata.labels.take().into_iter().flatten().collect();
        let group = CidrGroup { uid: metadata.uid.clone(), labels, ranges, flaws: fields.flaws };
        metadata.with(Some(group))
    };
    read(json, convert, |uid, flaws| CidrGroup { uid, flaws, ..CidrGroup::default() })
}

fn range_or_address(text: &str) -> Option<IpNet> {
    parse_range(text).or_else(|| parse_address(text).map(IpNet::from))
}

/// The lowering of one policy, with what it has found wrong.
struct Lowering {
    policy: PolicyName,
    fields: Fields,
    unsupported: Flaws,
}

/// A list of which some items could not be lowered.
struct Partial<T> {
    items: Vec<T>,
    is_whole: bool,
}

impl<T> Partial<T> {
    fn whole(items: impl Into<Vec<T>>) -> Self {
        Self { items: items.into(), is_whole: true }
    }

    fn nothing() -> Self {
        Self { items: Vec::new(), is_whole: false }
    }
}

impl<T, I: IntoIterator<Item = T>> FromIterator<Option<I>> for Partial<T> {
    fn from_iter<P: IntoIterator<Item = Option<I>>>(parts: P) -> Self {
        let mut all = Self::whole([]);
        for part in parts {
            all.is_whole &= part.is_some();
            all.items.extend(part.into_iter().flatten());
        }
        all
    }
}

/// `peers` is `None` for anyone. An allowance keeps what was understood. Any other rule denies all that the rest
/// could have meant.
fn rule(name: RuleName, action: Action, peers: Option<Partial<Peer>>, ports: Partial<Port>) -> Rule {
    let widens = |is_whole: bool| !is_whole && action != Action::Allow;
    let (widens_peers, widens_ports) =
        (peers.as_ref().is_some_and(|it| widens(it.is_whole)), widens(ports.is_whole));
    Rule {
        name: name.into(),
        action: if widens_peers || widens_ports { Action::Deny } else { action },
        peers: peers.filter(|_| !widens_peers).map(|peers| peers.items.into()),
        ports: if widens_ports { vec![Port::Any] } else { ports.items },
        condition: None,
    }
}

impl Lowering {
    /// In the NetworkPolicy tier.
    fn rule_name(&self, direction: Direction, list: &str, index: usize) -> RuleName {
        let (policy, title) = (self.policy.clone(), Box::default());
        RuleName {
            policy,
            tier: Tier::NetworkPolicy,
            priority: 0,
            direction,
            list: list.into(),
            index,
            title,
        }
    }

    /// Fails on a field that is not known, since that may be a condition.
    fn parse<T: DeserializeOwned>(&mut self, place: &str, value: &Value) -> Option<T> {
        let fail = |error: serde_json::Error| {
            let words = error.to_string();
            let cause = words.split(", expected").next().filter(|_| words.starts_with("unknown field"));
            self.flaw(format!("{place} cannot be read: {:.200}", cause.unwrap_or(&words)))
        };
        T::deserialize(value).map_or_else(fail, Some)
    }

    fn flaw<T>(&mut self, words: String) -> Option<T> {
        note(&mut self.fields.flaws, words)
    }

    fn unsupported<T>(&mut self, place: &str, what: &str) -> Option<T> {
        note(&mut self.unsupported, format!("{place} has {what}, which Bootlace does not enforce"))
    }

    fn selector(&mut self, selector: LabelSelector) -> Option<Selector> {
        let fail = |operator: String| self.fields.flaw("operator", &operator, LabelSelector::OPERATORS);
        selector.compile().map_or_else(fail, Some)
    }

    fn port_range(&mut self, field: &str, protocol: u8, first: i64, last: i64) -> Option<Port> {
        let (first, last) = (self.fields.port(field, first)?, self.fields.port(field, last)?);
        let range = (first <= last).then_some(Port::Range(protocol, first, last));
        range.or_else(|| self.fields.flaw(field, &last.to_string(), "the end of a range of numbers"))
    }
}

fn note<T>(notes: &mut Flaws, words: String) -> Option<T> {
    if notes.len() < MOST_FLAWS && !notes.contains(&words) {
        notes.push(words);
    }
    None
}
