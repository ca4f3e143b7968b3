//! The verdict, as `--format json` prints it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::bail;
use bootlace_model::net::Protocol;
use bootlace_model::policy::path::{self, Source, Through};
use bootlace_model::policy::verdict::{Evaluation, Evaluator};
use bootlace_model::policy::{Action, Direction, Policies, RuleName};
use serde::Serialize;

use super::connection::{Entry, Trace};
use crate::text::some_of;

#[derive(Serialize)]
pub struct Answer {
    /// On every path.
    pub allowed: bool,
    pub from: Party,
    pub to: Party,
    pub port: u16,
    pub protocol: Protocol,
    /// Of the first path.
    egress: Side,
    ingress: Side,
    /// Those that are denied come first.
    pub paths: Vec<Path>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Party {
    pub name: String,
    pub address: Option<IpAddr>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub allowed: bool,
    pub via: Option<Box<str>>,
    pub service: Option<String>,
    pub host_port: bool,
    pub server: Party,
    pub port: u16,
    /// Present where a pod sees another address than the client's.
    pub seen_as: Option<SeenAs>,
    pub egress: Side,
    pub ingress: Side,
}

#[derive(PartialEq, Serialize)]
pub struct SeenAs {
    pub address: IpAddr,
    pub node: Box<str>,
    pub reason: String,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Side {
    pub allowed: bool,
    pub reason: String,
    isolated_by: Vec<String>,
    allowed_by: Vec<Rule>,
    /// Absent where no rule matches.
    decided_by: Option<Rule>,
}

#[derive(Clone, PartialEq, Serialize)]
struct Rule {
    policy: String,
    kind: String,
    tier: String,
    /// The policy's list of rules, and its place in that from 0.
    list: Box<str>,
    rule: usize,
}

impl From<&Arc<RuleName>> for Rule {
    fn from(name: &Arc<RuleName>) -> Self {
        let (policy, kind) = (name.policy.name.to_string(), name.policy.kind.to_string());
        Self { policy, kind, tier: format!("{:?}", name.tier), list: name.list.clone(), rule: name.index }
    }
}

impl Answer {
    pub(super) fn new(trace: &Trace, policies: &Policies) -> anyhow::Result<Self> {
        let mut notes = trace.notes.clone();
        let (mut paths, evaluator) = (Vec::new(), Evaluator::new(policies, &trace.network));
        let (mut open, mut closed) = (Vec::new(), Vec::new());
        for entry in &trace.entries {
            let first = paths.len();
            paths
                .extend(entry.paths.iter().map(|path| Path::new(trace, entry, path, &evaluator, &mut notes)));
            let is_open = paths[first..].iter().all(|path| path.allowed);
            if is_open { &mut open } else { &mut closed }.extend(entry.node.as_deref());
        }
        paths.sort_by_key(|path| path.allowed);
        let Some(first) = paths.first() else { bail!("the connection has no path") };
        if !open.is_empty() && !closed.is_empty() {
            let why = first.seen_as.as_ref().map(|seen| format!(" ({})", seen.reason)).unwrap_or_default();
            bail!(
                "it depends on the node by which {} enters: allowed by way of {}, but not of {}{why}; name the \
                 node with --via",
                trace.from.label,
                some_of(&open),
                some_of(&closed)
            );
        }

        let (from, to) = (&trace.from, &trace.to);
        let may_be_forwarded = from.party.is_outsider() && !from.is_host_network && to.party.pod.is_some();
        if may_be_forwarded && first.via.is_none() && !first.ingress.isolated_by.is_empty() {
            notes.push(
                "this holds where the client reaches the pod's own node. Another node gives it its gateway IP: name \
                 that node with --via, or give --to the address that the client dials"
                    .into(),
            );
        }
        notes.dedup();
        let name = match &first.service {
            Some(service) if to.party.is_outsider() => format!("Service {service}"),
            _ => to.label.clone(),
        };
        Ok(Self {
            allowed: first.allowed,
            from: Party { name: from.label.clone(), address: from.party.address },
            to: Party { name, address: to.party.address },
            port: trace.port.0,
            protocol: trace.port.1,
            egress: first.egress.clone(),
            ingress: first.ingress.clone(),
            paths,
            notes,
        })
    }
}

impl Path {
    fn new(
        trace: &Trace,
        entry: &Entry,
        path: &path::Path,
        evaluator: &Evaluator,
        notes: &mut Vec<String>,
    ) -> Self {
        let (client, server) = (&trace.from.party, &path.server);
        let to_itself = path.is_to_itself(client).then_some("a pod may always reach itself");
        let from_its_node = matches!(path.source, Source::OwnNode { .. })
            .then_some("sockets on a pod's own node may always reach it");

        let mut side = |evaluation: Evaluation, direction, own: &path::Party, peer, exemption| {
            let is_contrary = |(action, _): &&(Action, _)| (*action == Action::Allow) != evaluation.allowed;
            let contrary =
                Vec::from_iter(evaluation.undecided.iter().filter(is_contrary).map(|(_, rule)| rule.clone()));
            if !contrary.is_empty() {
                let (peer, rules) = (trace.label(peer), in_words(&contrary));
                let verb = if evaluation.allowed { "decide" } else { "allow" };
                notes.push(format!(
                    "{peer} has no address yet; {rules} would {verb} it from within an ipBlock"
                ));
            }
            Side::new(&evaluation, direction, own.pod.is_some(), exemption)
        };
        let mut egress = side(
            evaluator.egress(client, path, trace.dns_name.as_deref()),
            Direction::Egress,
            client,
            server,
            to_itself,
        );
        let exemption = to_itself.or(from_its_node);
        let mut ingress =
            side(evaluator.ingress(client, path), Direction::Ingress, server, client, exemption);

        if let Source::OutOfRange(address) = path.source {
            ingress.reason = format!("the Service's loadBalancerSourceRanges do not hold {address}");
        }
        if let Some((dialled, port)) = path.egress.first().filter(|(first, _)| first != server)
            && !egress.isolated_by.is_empty()
        {
            egress.reason += &format!("; policy applies to port {port} of {}", trace.label(dialled));
        }
        Self {
            allowed: egress.allowed && ingress.allowed,
            via: entry.node.clone(),
            service: match &path.through {
                Some(Through::Service(name)) => Some(name.to_string()),
                _ => None,
            },
            host_port: path.through == Some(Through::HostPort),
            server: Party { name: trace.label(server), address: server.address },
            port: path.port.0,
            seen_as: SeenAs::new(&path.source).filter(|_| server.pod.is_some()),
            egress,
            ingress,
        }
    }
}

impl SeenAs {
    pub(super) fn new(source: &Source) -> Option<Self> {
        let (node, address, reason) = match source {
            Source::Client | Source::OutOfRange(_) => return None,
            Source::Hairpin { node, dialled } => (
                node,
                dialled,
                format!("a pod that is sent to itself sees the address that it dialled, {dialled}"),
            ),
            Source::OwnNode { node, gateway } => {
                let gateway = gateway.as_ref()?;
                (node, gateway, format!("node {node}'s own sockets have its gateway IP {gateway}"))
            }
            Source::NodeSocket { node, gateway, addresses } => {
                let addresses: String = addresses.iter().map(|address| format!(" or {address}")).collect();
                let reason = format!(
                    "node {node}'s own sockets have its gateway IP {gateway}, and a rule for that{addresses} admits them"
                );
                (node, gateway, reason)
            }
            Source::Masqueraded { node, address } => {
                (node, address, format!("node {node} replaces the client's address with its own, {address}"))
            }
            Source::Forwarded { node, gateway } => {
                let reason = format!(
                    "node {node} forwards the client, and replaces its address with the gateway IP {gateway}; only a \
                     rule for that admits it"
                );
                (node, gateway, reason)
            }
        };
        Some(Self { address: *address, node: node.clone(), reason })
    }
}

impl Side {
    fn new(evaluation: &Evaluation, direction: Direction, is_pod: bool, exemption: Option<&str>) -> Self {
        let isolated_by: Vec<_> = evaluation.isolated_by.iter().map(ToString::to_string).collect();
        let Evaluation { allowed, may_not_look_up, decided_by, allowed_by, .. } = evaluation;
        let (end, allowed) = (end_of(direction), *allowed && !may_not_look_up);
        let reason = match exemption {
            _ if !is_pod && !evaluation.is_selected => format!("{end} is no pod"),
            _ if isolated_by.is_empty() && decided_by.is_none() && !may_not_look_up => {
                format!("no policy isolates {end}")
            }
            Some(exemption) => exemption.into(),
            None if allowed => format!("by {}", in_words(allowed_by)),
            None => why_denied(evaluation, direction),
        };
        let (allowed_by, decided_by) =
            (allowed_by.iter().map(Rule::from).collect(), decided_by.as_ref().map(Rule::from));
        Self { allowed, reason, isolated_by, allowed_by, decided_by }
    }
}

pub(super) fn why_denied(evaluation: &Evaluation, direction: Direction) -> String {
    let isolated_by: Vec<_> = evaluation.isolated_by.iter().map(ToString::to_string).collect();
    match &evaluation.decided_by {
        _ if evaluation.allowed => "no DNS rule of the client lets it look this name up".into(),
        Some(rule) => format!("by {rule}"),
        None => format!(
            "{} is isolated by {}, and no rule there matches",
            end_of(direction),
            isolated_by.join(", ")
        ),
    }
}

fn end_of(direction: Direction) -> &'static str {
    if direction == Direction::Egress { "the client" } else { "the server" }
}

fn in_words(rules: &[Arc<RuleName>]) -> String {
    rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
