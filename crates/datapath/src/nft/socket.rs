//! The connection to nf_tables.

use std::io;

use bootlace_netlink::Netlink;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::expr::Expr;
use super::held_rule::HeldRule;

const NFTABLES_SUBSYSTEM: u16 = 10;

pub struct Nftables(Netlink<NetfilterMessage>);

impl Nftables {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Applies all the changes or none.
    pub(super) fn commit(
        &mut self,
        family: NetfilterProtoFamily,
        changes: Vec<NfTablesMessage>,
    ) -> io::Result<()> {
        let control = |message| {
            let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, NFTABLES_SUBSYSTEM);
            (NetfilterMessage::new(header, NetfilterMessageInner::None(message)), 0)
        };
        let changes = changes.into_iter().map(|change| {
            let flags = match &change {
                // It then goes before that rule.
                NfTablesMessage::NewRule(rule)
                    if rule.attributes.iter().any(|it| matches!(it, RuleAttribute::Position(_))) =>
                {
                    NLM_F_CREATE
                }
                NfTablesMessage::NewRule(_) => NLM_F_CREATE | NLM_F_APPEND,
                NfTablesMessage::NewTable(_) | NfTablesMessage::NewChain(_) => NLM_F_CREATE,
                _ => 0,
            };
            (addressed(family, change), flags | NLM_F_ACK)
        });
        let batch = [control(ControlMessage::BatchBegin)]
            .into_iter()
            .chain(changes)
            .chain([control(ControlMessage::BatchEnd)]);
        self.0.send_all(batch.collect()).map(drop)
    }

    /// The rules of a table, or of one chain in it.
    pub(super) fn rules(
        &mut self,
        family: NetfilterProtoFamily,
        table: &str,
        chain: Option<&str>,
    ) -> io::Result<Vec<HeldRule>> {
        let mut attributes = vec![RuleAttribute::Table(table.into())];
        attributes.extend(chain.map(|chain| RuleAttribute::Chain(chain.into())));
        let answers = self.0.dump(addressed(family, NfTablesMessage::GetRule(RuleMessage { attributes })))?;
        Ok(answers.into_iter().filter_map(read_rule).collect())
    }

    pub(super) fn chain(
        &mut self,
        family: NetfilterProtoFamily,
        table: &str,
        name: &str,
    ) -> io::Result<Option<ChainMessage>> {
        let attributes = vec![ChainAttribute::Table(table.into()), ChainAttribute::Name(name.into())];
        let answer = self.get(family, NfTablesMessage::GetChain(ChainMessage { attributes }))?;
        Ok(if let Some(NfTablesMessage::NewChain(chain)) = answer { Some(chain) } else { None })
    }

    /// The chains of every table. Beside kube-proxy they may be very many.
    pub(super) fn chains(&mut self, family: NetfilterProtoFamily) -> io::Result<Vec<ChainMessage>> {
        let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
        let read = |answer: NetfilterMessage| match answer.inner {
            NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain)) => Some(chain),
            _ => None,
        };
        Ok(self.0.dump(addressed(family, request))?.into_iter().filter_map(read).collect())
    }

    /// `None` if there is no such object.
    pub(super) fn get(
        &mut self,
        family: NetfilterProtoFamily,
        request: NfTablesMessage,
    ) -> io::Result<Option<NfTablesMessage>> {
        match self.0.request(addressed(family, request), 0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            answers => Ok(answers?.into_iter().find_map(|answer| match answer.inner {
                NetfilterMessageInner::NfTables(message) => Some(message),
                _ => None,
            })),
        }
    }
}

fn addressed(family: NetfilterProtoFamily, message: NfTablesMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), NetfilterMessageInner::NfTables(message))
}

/// It goes at the end of the chain, or `before` the rule with that handle.
pub(super) fn new_rule(
    table: &str,
    chain: &str,
    before: Option<u64>,
    comment: &str,
    expressions: Expr,
) -> NfTablesMessage {
    // One item of type 0, the comment, as both nft and iptables read it.
    let user_data = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
    let attributes = [
        RuleAttribute::Table(table.into()),
        RuleAttribute::Chain(chain.into()),
        RuleAttribute::Expressions(expressions.into_iter().map(Into::into).collect()),
        RuleAttribute::UserData(user_data),
    ];
    NfTablesMessage::NewRule(RuleMessage {
        attributes: attributes.into_iter().chain(before.map(RuleAttribute::Position)).collect(),
    })
}

fn read_rule(message: NetfilterMessage) -> Option<HeldRule> {
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewRule(rule)) = message.inner else { return None };
    Some(rule.into())
}
