//! Reads the pinned maps beside the agent, for `bootlace trace` and `bootlace bundle`. It writes nothing.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Context;
use bootlace_model::policy::{Direction, PeerKey, PolicyKey, PortPrefix, Role, WILDCARD_IDENTITY};
use bootlace_model::programmed::{Check, Question, Reading, Ruling, Way};

use super::dns::DnsMaps;
use super::policy::{peer_key, subject_key, verdict_key};
use super::services::read_frontends;
use super::table::{Plain, Table};
use crate::layout::*;
use crate::uptime;

/// A dump has no more lines for one map.
const MOST_ENTRIES: usize = 20_000;

struct Pinned {
    node: node,
    pods: Table<address, pod>,
    ranges: Table<range_key, range>,
    policy: policy_state,
    subjects: Table<policy_address_key, subject>,
    identities: Table<policy_address_key, u32>,
    verdicts: Table<policy_key, verdict>,
    dns: DnsMaps,
}

/// Makes the lookups that the programs would.
pub fn answer(root: &Path, question: &Question) -> anyhow::Result<Reading> {
    let maps = Pinned::find(root)?;
    let mut frontends = if question.frontends.is_empty() { BTreeMap::new() } else { read_frontends(root)? };
    let mut addresses = Vec::new();
    if let Some((pod, name)) = &question.name {
        let device = maps.pods.get(&(*pod).into()).map(|pod| pod.ifindex);
        let own =
            maps.dns.records()?.into_iter().filter(|it| Some(it.device) == device && *it.name == **name);
        addresses.extend(own.map(|record| record.address));
    }
    Ok(Reading {
        frontends: question.frontends.iter().filter_map(|key| frontends.remove_entry(key)).collect(),
        addresses,
        rulings: question.checks.iter().map(|check| maps.ruling(check)).collect(),
        ways: question.destinations.iter().map(|destination| maps.way(*destination)).collect(),
    })
}

/// The maps that the agent writes, as text by their names. Connections and lookups are users' data, and left out.
pub fn dump(root: &Path) -> anyhow::Result<BTreeMap<&'static str, String>> {
    let maps = Pinned::find(root)?;
    let (drops, ip) = (Table::<u32, u64>::find("drops", root)?, |address: address| IpAddr::from(address));
    let prefix = |key: policy_address_key| {
        format!("bank {} role {} {} ({} bits)", key.bank, key.role, ip(key.address), key.prefix_length)
    };
    let frontends = read_frontends(root)?.into_iter().take(MOST_ENTRIES);
    Ok(BTreeMap::from([
        ("node", format!("{:#?}\n{:#?}\n", node { secret: 0, ..maps.node }, maps.policy)),
        ("frontends", frontends.map(|(key, frontend)| format!("{key} {frontend:?}\n")).collect()),
        (
            "drops",
            DROP_NAMES.map(|(reason, name)| format!("{name} {}\n", drops.get(&reason).unwrap_or(0))).concat(),
        ),
        ("pods", lines(&maps.pods, |key| ip(key).to_string())?),
        ("ranges", lines(&maps.ranges, |key| format!("{} ({} bits)", ip(key.address), key.prefix_length))?),
        ("policy-subjects", lines(&maps.subjects, prefix)?),
        ("policy-identities", lines(&maps.identities, prefix)?),
        ("policy-verdicts", lines(&maps.verdicts, |key| format!("{key:?}"))?),
    ]))
}

fn lines<K: Plain, V: Plain + Debug>(
    table: &Table<K, V>,
    show: impl Fn(K) -> String,
) -> anyhow::Result<String> {
    let (mut text, mut count) = (String::new(), 0);
    table.scan(|key, value| {
        count += 1;
        if count <= MOST_ENTRIES {
            let _ = writeln!(text, "{} {value:?}", show(key));
        }
    })?;
    Ok(format!("{text}{count} entries\n"))
}

impl Pinned {
    fn find(root: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            node: Table::find("this_node", root)?.get(&0u32).context("the node is not set up")?,
            pods: Table::find("pods", root)?,
            ranges: Table::find("ranges", root)?,
            policy: Table::find("policy_state", root)?.get(&0u32).unwrap_or_default(),
            subjects: Table::find("policy_subjects", root)?,
            identities: Table::find("policy_identities", root)?,
            verdicts: Table::find("policy_grants", root)?,
            dns: DnsMaps::find(root)?,
        })
    }

    /// Mirrors `evaluate_end` in bpf/policy.h.
    fn ruling(&self, &Check { subject, direction, peer, role, port }: &Check) -> Ruling {
        let (bank, pod) = (self.policy.switches & 1, self.pods.get(&subject.into()));
        let denial =
            |ruling, is_audited| if is_audited || self.policy.audit == 1 { Ruling::Audited } else { ruling };
        let Some(held) = self.subjects.get(&subject_key(bank, &subject)) else {
            let is_cut_off = pod.is_some() && self.policy.nobody_is_isolated == 0;
            return if is_cut_off { denial(Ruling::CutOff, false) } else { Ruling::Unaffected };
        };
        let rule_set = if direction == Direction::Egress { held.egress } else { held.ingress };
        if rule_set == 0 {
            return Ruling::Unaffected;
        }
        let identity = |role| self.identities.get(&peer_key(bank, &PeerKey { role, net: peer.into() }));
        let ports = PortPrefix { first: port.into(), free_bits: 0 };
        let mut identities =
            identity(role).or_else(|| identity(Role::Any)).into_iter().chain([WILDCARD_IDENTITY]);
        let found = identities.find_map(|identity| {
            self.verdicts.get(&verdict_key(bank, &PolicyKey { rule_set, identity, ports }))
        });
        let verdict { names, action, is_firm } = found.unwrap_or_default();
        let is_granted = || {
            pod.is_some_and(|pod| self.dns.is_granted(pod.ifindex, peer, names, uptime().as_secs() as u32))
        };
        let is_audited = held.is_audited == 1 && is_firm == 0;
        match action {
            ACTION_ALLOW => Ruling::Allowed,
            ACTION_PROXY if pod.is_some() => Ruling::Proxied,
            ACTION_ALLOW_BY_NAME if is_granted() => Ruling::AllowedByName,
            ACTION_ALLOW_BY_NAME => denial(Ruling::NotLookedUp, is_audited),
            _ => denial(Ruling::Denied, is_audited),
        }
    }

    /// Mirrors `plan_forwarding` in bpf/ingress.h.
    fn way(&self, destination: IpAddr) -> Way {
        let range = self.ranges.get(&ipnet::IpNet::from(destination).into()).unwrap_or_default();
        let peer = range.owner.into();
        let masquerades = match range.source_nat.into() {
            SOURCE_NAT_IF_ENABLED => self.node.masquerade[usize::from(destination.is_ipv6())] == 1,
            other => other == SOURCE_NAT_ALWAYS,
        };
        match (range.kind.into(), range.path.into()) {
            _ if self.pods.get(&destination.into()).is_some() => Way::LocalPod,
            (RANGE_HOST, _) => Way::Host,
            (RANGE_LOCAL_PODS, _) => Way::NoSuchPod,
            (RANGE_KEYLESS | RANGE_SERVICES, _) => Way::Refused,
            (RANGE_PEER_PODS, PATH_TUNNEL) => Way::Tunnel(peer),
            (RANGE_PEER_PODS, PATH_WIREGUARD) => Way::WireGuard(peer),
            (RANGE_PEER_PODS, _) => Way::Native(peer),
            _ => Way::Stack { masquerades },
        }
    }
}
