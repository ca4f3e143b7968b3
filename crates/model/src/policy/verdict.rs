//! Evaluates one connection without compiling anything, and names the deciding rules.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::exemptions;
use super::matching::{Match, Who};
use super::path::{Network, Party, Path, Source};
use super::ports::ProtocolPort;
use super::precedence::RuleSet;
use super::store::Policies;
use crate::labels::Labels;
use crate::net::{Family, is_routable};
use crate::objects::policy::{Action, Condition, Direction, Peer, PolicyName, Port, Rule, RuleName, Spec};
use crate::objects::{Change, Name, Node};
use crate::services::ServiceTable;

/// The result of one end's policies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evaluation {
    pub allowed: bool,
    /// `None` if no rule decides.
    pub decided_by: Option<Arc<RuleName>>,
    pub isolated_by: Vec<PolicyName>,
    /// The deciding rule, and the others of its tier that would allow it too.
    pub allowed_by: Vec<Arc<RuleName>>,
    /// These would match if the peer's address, which is not known, lay in one of their ranges.
    pub undecided: Vec<(Action, Arc<RuleName>)>,
    /// Whether any policy affects this end.
    pub is_selected: bool,
    /// It has DNS rules, and none lets it look the peer's name up.
    pub may_not_look_up: bool,
}

/// The other end, as a subject's policies see it.
struct Facts<'a> {
    who: Who<'a>,
    /// A pod that is only a manifest has none, nor has a name.
    addresses: Vec<IpAddr>,
    family: Family,
    /// That which the client has looked up.
    name: Option<&'a str>,
}

pub struct Evaluator<'a> {
    policies: &'a Policies,
    network: &'a Network,
    services: ServiceTable,
    no_labels: Labels,
}

impl<'a> Evaluator<'a> {
    pub fn new(policies: &'a Policies, network: &'a Network) -> Self {
        let mut services = ServiceTable::new(Name::default(), &network.settings);
        services.apply_service(Change::Listed(network.services.clone()));
        services.apply_slice(Change::Listed(network.slices.clone()));
        Self { policies, network, services, no_labels: Labels::default() }
    }

    /// Evaluates the client's policies. Returns the first destination that they deny, or else the last. `name` is
    /// what the client has looked up.
    pub fn egress(&self, client: &Party, path: &Path, name: Option<&str>) -> Evaluation {
        let mut evaluation = Evaluation::default();
        for (to, port) in &path.egress {
            let facts = Facts { name, ..self.facts(to, client) };
            evaluation = self.evaluate(client, Direction::Egress, &facts, (*port, path.port.1).into());
            if !evaluation.allowed {
                break;
            }
        }
        evaluation.allowed |= path.is_to_itself(client);
        evaluation
    }

    /// Evaluates the server's policies, for the source address that the server sees.
    pub fn ingress(&self, client: &Party, path: &Path) -> Evaluation {
        let server = &path.server;
        let of_node = |node: &str, address: &IpAddr| {
            self.facts(&Party { pod: None, node: Some(node.into()), address: Some(*address) }, server)
        };
        let facts = match &path.source {
            Source::OutOfRange(_) => return Evaluation::default(),
            Source::Client | Source::Hairpin { .. } | Source::OwnNode { .. } => self.facts(client, server),
            Source::Masqueraded { node, address } => of_node(node, address),
            Source::Forwarded { node, gateway } => Facts { who: Who::Anonymous, ..of_node(node, gateway) },
            Source::NodeSocket { node, gateway, addresses } => {
                Facts { addresses: [&[*gateway], &addresses[..]].concat(), ..of_node(node, gateway) }
            }
        };
        let mut evaluation = self.evaluate(server, Direction::Ingress, &facts, path.port.into());
        let is_from_its_node = matches!(path.source, Source::OwnNode { .. });
        evaluation.allowed |= is_from_its_node || path.is_to_itself(client);
        evaluation
    }

    /// The specs that affect a pod or a node in this direction.
    pub fn selecting(
        &self,
        subject: &Party,
        direction: Direction,
    ) -> impl Iterator<Item = (&PolicyName, &Spec)> {
        let who = self.facts(subject, subject).who;
        let is_subject = matches!(who, Who::Pod(..) | Who::Node { .. });
        self.policies.selecting(who).filter(move |(_, spec)| is_subject && spec.affects(direction))
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.network.nodes.get(&Name::new("", name))
    }

    fn facts(&self, party: &Party, subject: &Party) -> Facts<'_> {
        let ipcache = &self.network.ipcache;
        let mut pod_cidrs = self.network.nodes.values().flat_map(|node| &node.pod_cidrs);
        let who = match (party.pod.as_ref().and_then(|name| ipcache.pod(name)), &party.node, party.address) {
            (Some(cached), ..) => Who::pod(&cached.pod.profile, ipcache),
            (None, Some(name), _) => Who::Node {
                labels: self.node(name).map_or(&self.no_labels, |node| &node.labels),
                is_local: party.node == subject.node,
            },
            (None, None, Some(address)) if pod_cidrs.any(|cidr| cidr.contains(&address)) => Who::UnknownPod,
            (None, None, Some(_)) => Who::Outsider,
            (None, None, None) => Who::Anonymous,
        };
        let family = party.address.or(subject.address).map_or(Family::V4, Family::of);
        Facts { who, addresses: party.address.into_iter().collect(), family, name: None }
    }

    fn evaluate(
        &self,
        subject: &Party,
        direction: Direction,
        peer: &Facts,
        port: ProtocolPort,
    ) -> Evaluation {
        let mut evaluation = Evaluation::default();
        let mut rules = Vec::new();
        for (name, spec) in self.selecting(subject, direction) {
            evaluation.is_selected = true;
            evaluation.isolated_by.extend(spec.isolates.contains(&direction).then(|| name.clone()));
            rules.extend(spec.rules(direction).map(|rule| rule.resolved(self.policies, &self.services)));
        }
        evaluation.isolated_by.dedup();
        if let Some(node) =
            subject.node.as_deref().filter(|_| subject.pod.is_none()).and_then(|it| self.node(it))
        {
            let of_api = self.services.slices_of(&Name::new("default", "kubernetes"));
            let servers = of_api.into_iter().flat_map(|slice| slice.sockets()).collect();
            let exemptions = exemptions::of_node(node, &self.network.settings, &servers, &BTreeSet::new());
            rules.extend(
                exemptions.into_iter().filter(|it| evaluation.is_selected && it.name.direction == direction),
            );
        }
        let set = RuleSet::new(rules, !evaluation.isolated_by.is_empty());

        let own = self.facts(subject, subject).who;
        let receiver = if direction == Direction::Ingress { own } else { peer.who };
        let with_port = set.rules.iter().map(|rule| (has_port(rule, receiver, port), rule));
        let with_port: Vec<_> = with_port.filter(|(is_match, _)| *is_match != Match::No).collect();
        let matching = with_port.iter().map(|&(is_match, rule)| (is_match.min(has_peer(rule, peer)), rule));
        let (matching, others): (Vec<_>, Vec<_>) = matching.partition(|(is_match, _)| *is_match != Match::No);
        let verdict = set.decide(&matching, port);

        let allowing = verdict.allowing_rule(peer.name);
        evaluation.allowed = verdict.allowed || allowing.is_some();
        evaluation.decided_by = allowing.or(verdict.rule.as_ref()).cloned();
        let allows_too = |(is_match, rule): &&(Match, &Rule)| {
            let is_plain =
                rule.action == Action::Allow && *is_match == Match::Yes && rule.condition.is_none();
            allowing.is_some_and(|first| *first == rule.name || (is_plain && first.tier == rule.name.tier))
        };
        evaluation.allowed_by =
            matching.iter().filter(allows_too).map(|(_, rule)| rule.name.clone()).collect();
        evaluation.allowed_by.dedup();
        let undecided = others.iter().filter(|(_, rule)| could_hold(rule, peer));
        evaluation.undecided = undecided.map(|(_, rule)| (rule.action, rule.name.clone())).collect();
        evaluation.may_not_look_up = peer.name.is_some_and(|name| refuses_lookup(&set, name));
        evaluation
    }
}

impl Path {
    /// A pod or a node may always reach itself. Two ends of one workload without addresses count as different
    /// replicas.
    pub fn is_to_itself(&self, client: &Party) -> bool {
        let stays = matches!(self.source, Source::Client | Source::Hairpin { .. });
        let is_one_node = client.node.is_some()
            && (&client.node, &client.pod) == (&self.server.node, &None)
            && self.server.pod.is_none();
        stays && (is_one_node || (client.address.is_some() && client.address == self.server.address))
    }
}

fn has_port(rule: &Rule, receiver: Who, port: ProtocolPort) -> Match {
    let named = if let Who::Pod(profile, _) = receiver { &profile.ports[..] } else { &[] };
    let matches = |own: &Port| match (own, receiver) {
        (Port::Named(protocol, _), Who::UnknownPod) => {
            Match::Maybe.min(protocol.is_none_or(|it| it as u8 == port.protocol()).into())
        }
        _ => own.ranges(named).any(|range| range.contains(&port.0)).into(),
    };
    rule.ports.iter().map(matches).max().unwrap_or(Match::No)
}

fn has_peer(rule: &Rule, facts: &Facts) -> Match {
    let covers = |peer: &Peer| match (&facts.addresses[..], peer, facts.who) {
        // A name is taken for a public address, which the usual exceptions leave in.
        ([], Peer::Block(block), Who::Anonymous) => block.range == facts.family.everything(),
        ([], ..) => peer.covers(facts.who, &facts.family.everything()) && !could_be_in(peer, facts.who),
        (addresses, ..) => addresses.iter().any(|address| {
            let is_node_local = matches!(facts.who, Who::Node { .. }) && !is_routable(*address);
            peer.covers(if is_node_local { Who::Outsider } else { facts.who }, &IpNet::from(*address))
        }),
    };
    let matches = |peer: &Peer| peer.selects(facts.who).max(covers(peer).into());
    rule.peers.as_ref().map_or(Match::Yes, |peers| peers.iter().map(matches).max().unwrap_or(Match::No))
}

fn could_hold(rule: &Rule, facts: &Facts) -> bool {
    let mut peers = rule.peers.iter().flat_map(|peers| peers.iter());
    facts.addresses.is_empty() && peers.any(|peer| could_be_in(peer, facts.who))
}

/// Whether it depends on the address, which is not known.
fn could_be_in(peer: &Peer, who: Who) -> bool {
    match (peer, who) {
        (Peer::Block(block), _) => block.range.prefix_len() > 0 || !block.except.is_empty(),
        (Peer::Outside(block), Who::Anonymous) => block.range.prefix_len() > 0,
        _ => false,
    }
}

fn refuses_lookup(set: &RuleSet, name: &str) -> bool {
    let filters = set.rules.iter().filter_map(|rule| match &rule.condition {
        Some(Condition::Lookup(names)) => Some(names.matches(name)),
        _ => None,
    });
    filters.reduce(|a, b| a || b) == Some(false)
}
