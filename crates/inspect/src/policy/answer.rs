//! The verdict, as `--format json` prints it.

use std::net::IpAddr;

use anyhow::bail;
use bootlace_model::net::Protocol;
use bootlace_model::policy::path::{self, Source, Through};
use bootlace_model::policy::verdict::{Evaluation, RuleName};
use bootlace_model::policy::{Direction, Policies};
use serde::Serialize;

use super::trace::{Entry, Trace};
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
    address: IpAddr,
    node: Box<str>,
    pub reason: String,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Side {
    pub allowed: bool,
    pub reason: String,
    isolated_by: Vec<String>,
    allowed_by: Vec<Rule>,
}

#[derive(Clone, PartialEq, Serialize)]
struct Rule {
    policy: String,
    /// Its place in the policy's list, from 0.
    rule: usize,
}

impl Answer {
    pub(super) fn new(trace: &Trace, policies: &Policies) -> anyhow::Result<Self> {
        let mut notes = trace.notes.clone();
        let mut paths = Vec::new();
        let (mut open, mut closed) = (Vec::new(), Vec::new());
        for entry in &trace.entries {
            let first = paths.len();
            paths.extend(entry.paths.iter().map(|path| Path::new(trace, entry, path, policies, &mut notes)));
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
        policies: &Policies,
        notes: &mut Vec<String>,
    ) -> Self {
        let (client, server, directory) = (&trace.from.party, &path.server, &trace.network.ipcache);
        let to_itself = path.is_to_itself(client).then_some("a pod may always reach itself");
        let from_its_node = matches!(path.source, Source::OwnNode { .. })
            .then_some("sockets on a pod's own node may always reach it");

        let mut side = |evaluation: Evaluation, direction, own: &path::Party, peer, exemption| {
            if !evaluation.allowed && !evaluation.undecided.is_empty() {
                let (peer, rules) = (trace.label(peer), in_words(&evaluation.undecided, direction));
                notes.push(format!(
                    "{peer} has no address yet; {rules} would allow it from within an ipBlock"
                ));
            }
            Side::new(&evaluation, direction, own.pod.is_some(), exemption)
        };
        let mut egress =
            side(path.egress(client, policies, directory), Direction::Egress, client, server, to_itself);
        let exemption = to_itself.or(from_its_node);
        let mut ingress =
            side(path.ingress(client, policies, directory), Direction::Ingress, server, client, exemption);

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
    fn new(source: &Source) -> Option<Self> {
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
        let end = if direction == Direction::Egress { "the client" } else { "the server" };
        let reason = match exemption {
            _ if !is_pod => format!("{end} is no pod"),
            _ if isolated_by.is_empty() => format!("no policy isolates {end}"),
            Some(exemption) => exemption.into(),
            None if evaluation.allowed => format!("by {}", in_words(&evaluation.allowed_by, direction)),
            None => format!("{end} is isolated by {}, and no rule there matches", isolated_by.join(", ")),
        };
        let rule = |(policy, rule): &RuleName| Rule { policy: policy.to_string(), rule: *rule };
        let allowed_by = evaluation.allowed_by.iter().map(rule).collect();
        Self { allowed: evaluation.allowed, reason, isolated_by, allowed_by }
    }
}

fn in_words(rules: &[RuleName], direction: Direction) -> String {
    let rules = rules.iter().map(|(policy, place)| format!("{policy} {direction}[{place}]"));
    rules.collect::<Vec<_>>().join(", ")
}
