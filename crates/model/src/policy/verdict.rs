//! Evaluates one connection and names the deciding rules, by compiling the policies as the pods' nodes would.

use std::net::IpAddr;
use std::slice;

use super::compiler::{Compiler, LocalEndpoint};
use super::path::{Party, Path, Source};
use super::store::Policies;
use crate::ipcache::{Changes, IpCache};
use crate::net::{Family, Protocol};
use crate::objects::network_policy::{Direction, Peer, Policy, Rule};
use crate::objects::{Change, Name};
use crate::settings::Capacities;

/// One end of a connection. A pod that is only a manifest has no address, and an outside host has no pod.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub pod: Option<&'a Name>,
    pub address: Option<IpAddr>,
}

impl<'a> From<&'a Party> for End<'a> {
    fn from(party: &'a Party) -> Self {
        Self { pod: party.pod.as_ref(), address: party.address }
    }
}

pub struct Query<'a> {
    pub from: End<'a>,
    pub to: End<'a>,
    pub port: (u16, Protocol),
}

/// A policy, and a zero-based index into its rules.
pub type RuleName = (Name, usize);

/// The result of one end's policies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Evaluation {
    pub allowed: bool,
    pub isolated_by: Vec<Name>,
    pub allowed_by: Vec<RuleName>,
    /// These would allow it if the peer's address, which is not known, lay in their `ipBlock`.
    pub undecided: Vec<RuleName>,
}

impl Path {
    /// Evaluates the client's policies. Returns the first destination that they deny, or else the last.
    pub fn egress(&self, client: &Party, policies: &Policies, ipcache: &IpCache) -> Evaluation {
        let mut evaluation = Evaluation::default();
        for (to, port) in &self.egress {
            let query = Query { from: client.into(), to: to.into(), port: (*port, self.port.1) };
            evaluation = query.evaluate(Direction::Egress, policies, ipcache);
            if !evaluation.allowed {
                break;
            }
        }
        evaluation.allowed |= self.is_to_itself(client);
        evaluation
    }

    /// Evaluates the server's policies, for the source address that the server sees.
    pub fn ingress(&self, client: &Party, policies: &Policies, ipcache: &IpCache) -> Evaluation {
        let ask = |from| {
            let query = Query { from, to: (&self.server).into(), port: self.port };
            query.evaluate(Direction::Ingress, policies, ipcache)
        };
        let at = |address: &IpAddr| End { pod: None, address: Some(*address) };
        let mut evaluation = match &self.source {
            Source::Client | Source::Hairpin { .. } => ask(client.into()),
            Source::OwnNode { .. } => Evaluation { allowed: true, ..ask(client.into()) },
            Source::OutOfRange(_) => Evaluation::default(),
            Source::Masqueraded { address, .. } | Source::Forwarded { gateway: address, .. } => {
                ask(at(address))
            }
            Source::NodeSocket { gateway, addresses, .. } => {
                addresses.iter().map(|address| ask(at(address))).fold(ask(at(gateway)), Evaluation::or)
            }
        };
        evaluation.allowed |= self.is_to_itself(client);
        evaluation
    }

    /// A pod may always reach itself. Two ends of one workload without addresses count as different replicas.
    pub fn is_to_itself(&self, client: &Party) -> bool {
        let stays = matches!(self.source, Source::Client | Source::Hairpin { .. });
        stays && client.address.is_some() && client.address == self.server.address
    }
}

impl Evaluation {
    fn or(mut self, other: Self) -> Self {
        self.allowed |= other.allowed;
        self.allowed_by.extend(other.allowed_by);
        self.allowed_by.sort();
        self.allowed_by.dedup();
        self
    }
}

impl Query<'_> {
    /// `Egress` evaluates the client's policies, and `Ingress` the server's.
    pub fn evaluate(&self, direction: Direction, policies: &Policies, ipcache: &IpCache) -> Evaluation {
        let (subject, peer) = match direction {
            Direction::Egress => (self.from, self.to),
            Direction::Ingress => (self.to, self.from),
        };
        let Some(cached) = subject.pod.and_then(|name| ipcache.pod(name)) else {
            return Evaluation { allowed: true, ..Evaluation::default() };
        };
        let family = subject.address.or(peer.address).map_or(Family::V4, Family::of);
        let [subject_address, peer_address] = [(subject, 1), (peer, 2)]
            .map(|(end, number)| end.address.unwrap_or(placeholder_address(family, number)));
        let local = [(subject.pod, &subject_address), (peer.pod, &peer_address)].map(|(name, address)| {
            Some(LocalEndpoint { name: name?, uid: None, addresses: slice::from_ref(address) })
        });
        let ipcache = ipcache.excerpt(subject.pod.into_iter().chain(peer.pod));
        let allow = |rule: Rule| {
            let (mut policies, mut compiler) =
                (Policies::default(), Compiler::new(Capacities::default().policy));
            let (ingress, egress) = (Some(vec![rule.clone()]), Some(vec![rule]));
            policies
                .apply(Change::Applied(cached.name.clone(), Policy { ingress, egress, ..Policy::default() }));
            compiler.compile(&policies, &ipcache, &Changes::default(), local.into_iter().flatten());
            compiler.tables.allow(subject_address, direction, peer_address, self.port)
        };

        let mut evaluation = Evaluation::default();
        for (name, policy) in policies.isolating(&cached.pod.profile, direction) {
            evaluation.isolated_by.push(name.clone());
            for (index, rule) in policy.rules(direction).into_iter().flatten().enumerate() {
                let assuming = |inside| {
                    if peer.address.is_some() { rule.clone() } else { assume_ip_blocks(rule, inside) }
                };
                if allow(assuming(false)) {
                    evaluation.allowed_by.push((name.clone(), index));
                } else if peer.address.is_none() && allow(assuming(true)) {
                    evaluation.undecided.push((name.clone(), index));
                }
            }
        }
        evaluation.allowed = evaluation.isolated_by.is_empty() || !evaluation.allowed_by.is_empty();
        evaluation
    }
}

/// Any address will do once [`assume_ip_blocks`] has removed the rule's dependence on it.
fn placeholder_address(family: Family, number: u8) -> IpAddr {
    match family {
        Family::V4 => [192, 0, 2, number].into(),
        Family::V6 => [0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()].into(),
    }
}

/// Rewrites a rule for a peer of unknown address, assuming that it is `inside` every `ipBlock`, or outside all but
/// those of a whole family.
fn assume_ip_blocks(rule: &Rule, inside: bool) -> Rule {
    let decide = |peer: &Peer| match peer {
        Peer::Block { range, except } if range.prefix_len() > 0 || !except.is_empty() => {
            inside.then(|| Peer::Block { range: Family::of(range.addr()).everything(), except: Vec::new() })
        }
        certain => Some(certain.clone()),
    };
    let peers = rule.peers.as_ref().map(|peers| peers.iter().filter_map(decide).collect());
    Rule { peers, ports: rule.ports.clone() }
}
