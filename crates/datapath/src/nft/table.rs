//! The rules of `table inet bootlace`.

use anyhow::anyhow;
use bootlace_model::net::Family;
use bootlace_model::network::gateway_ip;
use ipnet::IpNet;
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, InetHookNumber, NfTablesMessage, TableAttribute,
    TableMessage,
};

use super::expr::*;
use super::{Nftables, new_rule};
use crate::bpf::layout::{
    FIRST_KERNEL_NAT_PORT, MARK_BITS, MARK_MASQUERADE, MARK_REJECT, MARK_SEEN, MARK_SNAT_TO_GATEWAY,
};
use crate::net::{DEVICE_PREFIX, TUNNEL_DEVICE, WIREGUARD_DEVICE};

const TABLE: &str = "bootlace";

/// Just ahead of iptables' own chains, at 0 and 100.
const BEFORE_FILTER: i32 = -10;
const BEFORE_SOURCE_NAT: i32 = 90;

struct Chain {
    name: &'static str,
    kind: &'static str,
    hook: InetHookNumber,
    priority: i32,
    /// A rule's comment must change whenever the rule does: the table is compared by its comments.
    rules: Vec<(String, Expr)>,
}

impl Nftables {
    /// Replaces the table, in one step, if it is not as it should be. Returns whether it did.
    pub fn ensure_table(&mut self, pod_cidrs: &[IpNet]) -> anyhow::Result<bool> {
        let chains = chains(pod_cidrs);
        let wanted = chains.iter().flat_map(|chain| &chain.rules).map(|(comment, _)| comment);
        let unsupported = |error| {
            anyhow!(
                "the nftables table cannot be written ({error}); the kernel needs nf_tables with its nat, masq, ct and reject_inet modules"
            )
        };
        if self.rules(Inet, TABLE, None).map_err(unsupported)?.iter().map(|rule| &rule.comment).eq(wanted) {
            return Ok(false);
        }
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
        self.commit(Inet, changes).map(|()| true).map_err(unsupported)
    }
}

fn table() -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] }
}

pub(super) fn delete() -> NfTablesMessage {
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
    let filter = |name, hook, rules| Chain { name, kind: "filter", hook, priority: BEFORE_FILTER, rules };
    [
        filter("input", InetHookNumber::LocalIn, refusals.clone()),
        filter("forward", InetHookNumber::Forward, [refusals, vec![replies]].concat()),
        Chain {
            name: "postrouting",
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
    for block in pod_cidrs {
        let router = gateway_ip(block);
        let (family, from_router) = (is_family(Family::of(router)), source_nat(router, FIRST_PORT));
        rules.push(rule(
            format!("a backend elsewhere answers to {router}"),
            [mark_is(MARK_BITS, MARK_SNAT_TO_GATEWAY), family.clone(), from_router.clone()],
        ));
        rules.extend([TUNNEL_DEVICE, WIREGUARD_DEVICE].map(|tunnel| {
            rule(
                format!("{tunnel} carries only {block}"),
                [goes_to_device(tunnel), family.clone(), source_is_outside(*block), from_router.clone()],
            )
        }));
    }
    rules.extend([
        rule("kube-proxy may have turned it back to a pod", [goes_to_device(DEVICE_PREFIX), accept()]),
        rule("masquerade", [mark_is(MARK_BITS & !MARK_SEEN, MARK_MASQUERADE), masquerade(FIRST_PORT)]),
    ]);
    rules
}
