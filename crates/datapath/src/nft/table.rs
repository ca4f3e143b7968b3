//! The rules of `table inet bootlace`.

use std::io;

use anyhow::anyhow;
use bootlace_model::host::{DEVICE_PREFIX, VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::net::{Family, gateway_ip};
use bootlace_netlink::tolerate;
use ipnet::IpNet;
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage, TableAttribute,
    TableMessage,
};

use super::expr::*;
use super::socket::{HeldRule, Nftables, new_rule};
use crate::layout::{
    FIRST_KERNEL_NAT_PORT, MARK_BITS, MARK_MASQUERADE, MARK_REJECT, MARK_SEEN, MARK_SNAT_TO_GATEWAY,
};

const TABLE: &str = "bootlace";

/// Just ahead of iptables' own chains, at 0 and 100.
const BEFORE_FILTER: i32 = -10;
const BEFORE_SOURCE_NAT: i32 = 90;

struct Chain {
    name: &'static str,
    kind: &'static str,
    hook: InetHookNumber,
    priority: i32,
    /// Each with its comment.
    rules: Vec<(String, Expr)>,
}

const CHAINS: [&str; 3] = ["input", "forward", "postrouting"];

/// The table as the kernel gave it back after it was written: flags, chains, and every rule's expressions.
#[derive(PartialEq)]
pub struct WrittenTable {
    pod_cidrs: Vec<IpNet>,
    table: Option<NfTablesMessage>,
    chains: Vec<Option<ChainMessage>>,
    rules: Vec<HeldRule>,
}

impl Nftables {
    /// Replaces the table, in one step, unless it is still as `written`. Returns whether it did.
    pub fn ensure_table(
        &mut self,
        pod_cidrs: &[IpNet],
        written: &mut Option<WrittenTable>,
    ) -> anyhow::Result<bool> {
        let mut ensure = || {
            if written.is_some() && *written == Some(self.read_table(pod_cidrs)?) {
                return Ok(false);
            }
            let count = self.write_table(pod_cidrs)?;
            // Another writer may have come between the two steps. Its notification brings the next try.
            let is_ours = |held: &WrittenTable| held.rules.len() == count && !is_dormant(held);
            *written = Some(self.read_table(pod_cidrs)?).filter(is_ours);
            io::Result::Ok(true)
        };
        ensure().map_err(|error| {
            anyhow!(
                "the nftables table cannot be written ({error}); the kernel needs nf_tables with its nat, masq, ct and reject_inet modules"
            )
        })
    }

    /// Removes the table, and our rules from iptables' chains.
    pub fn remove_all(&mut self) -> io::Result<()> {
        self.close_forward_chains()?;
        tolerate(self.commit(Inet, vec![delete()]), &[libc::ENOENT])
    }

    fn read_table(&mut self, pod_cidrs: &[IpNet]) -> io::Result<WrittenTable> {
        Ok(WrittenTable {
            pod_cidrs: pod_cidrs.into(),
            table: self.get(Inet, NfTablesMessage::GetTable(table()))?,
            chains: CHAINS.iter().map(|name| self.chain(Inet, TABLE, name)).collect::<io::Result<_>>()?,
            rules: self.rules(Inet, TABLE, None)?,
        })
    }

    /// Returns how many rules it has.
    fn write_table(&mut self, pod_cidrs: &[IpNet]) -> io::Result<usize> {
        let chains = chains(pod_cidrs);
        let count = chains.iter().map(|chain| chain.rules.len()).sum();
        let mut changes =
            vec![NfTablesMessage::NewTable(table()), delete(), NfTablesMessage::NewTable(table())];
        for Chain { name, kind, hook, priority, rules } in chains {
            let attributes = vec![
                ChainAttribute::Table(TABLE.into()),
                ChainAttribute::Name(name.into()),
                ChainAttribute::Type(kind.into()),
                ChainAttribute::Hook(vec![
                    Hook::Number(HookNumber::Inet(hook)),
                    Hook::Priority(priority.cast_unsigned()),
                ]),
            ];
            changes.push(NfTablesMessage::NewChain(ChainMessage { attributes }));
            changes.extend(rules.into_iter().map(|(comment, rule)| new_rule(TABLE, name, &comment, rule)));
        }
        self.commit(Inet, changes).map(|()| count)
    }
}

fn is_dormant(held: &WrittenTable) -> bool {
    let has_flags = |attribute: &_| matches!(attribute, TableAttribute::Flags(flags) if !flags.is_empty());
    matches!(&held.table, Some(NfTablesMessage::NewTable(table)) if table.attributes.iter().any(has_flags))
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

fn delete() -> NfTablesMessage {
    NfTablesMessage::DeleteTable(table())
}

fn rule<const N: usize>(comment: impl Into<String>, parts: [Expr; N]) -> (String, Expr) {
    (comment.into(), parts.concat())
}

fn chains(pod_cidrs: &[IpNet]) -> [Chain; 3] {
    let refusals = vec![
        rule("refuse TCP for a Service", [mark_is(MARK_BITS, MARK_REJECT), is_tcp(), reject_with_reset()]),
        rule("refuse the rest", [mark_is(MARK_BITS, MARK_REJECT), reject_as_unreachable()]),
    ];
    let replies = rule(
        "mark our connections for FORWARD",
        [connection_has_mark(MARK_MASQUERADE), add_mark(MARK_MASQUERADE)],
    );
    let [input, forward, postrouting] = CHAINS;
    let filter = |name, hook, rules| Chain { name, kind: "filter", hook, priority: BEFORE_FILTER, rules };
    [
        filter(input, InetHookNumber::LocalIn, refusals.clone()),
        filter(forward, InetHookNumber::Forward, [refusals, vec![replies]].concat()),
        Chain {
            name: postrouting,
            kind: "nat",
            hook: InetHookNumber::PostRouting,
            priority: BEFORE_SOURCE_NAT,
            rules: source_nat_rules(pod_cidrs),
        },
    ]
}

fn source_nat_rules(pod_cidrs: &[IpNet]) -> Vec<(String, Expr)> {
    const FIRST_PORT: u16 = FIRST_KERNEL_NAT_PORT as u16;
    let mut rules = vec![rule(
        "remember our connections",
        [mark_is(MARK_MASQUERADE, MARK_MASQUERADE), add_connection_mark(MARK_MASQUERADE)],
    )];
    for cidr in pod_cidrs {
        let gateway = gateway_ip(cidr);
        let (family, from_gateway) = (is_family(Family::of(gateway)), source_nat(gateway, FIRST_PORT));
        rules.push(rule(
            format!("a backend elsewhere answers to {gateway}"),
            [mark_is(MARK_BITS, MARK_SNAT_TO_GATEWAY), family.clone(), from_gateway.clone()],
        ));
        rules.extend([VXLAN_DEVICE, WIREGUARD_DEVICE].map(|tunnel| {
            rule(
                format!("{tunnel} carries only {cidr}"),
                [goes_to_device(tunnel), family.clone(), source_is_outside(*cidr), from_gateway.clone()],
            )
        }));
    }
    rules.extend([
        rule("kube-proxy may have turned it back to a pod", [goes_to_device(DEVICE_PREFIX), accept()]),
        rule("masquerade", [mark_is(MARK_BITS & !MARK_SEEN, MARK_MASQUERADE), masquerade(FIRST_PORT)]),
    ]);
    rules
}
