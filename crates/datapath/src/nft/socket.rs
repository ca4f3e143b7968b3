//! The connection to nf_tables.

use std::io;

use bootlace_netlink::Netlink;
use netlink_packet_netfilter::nftables::{NfTablesMessage, RuleAttribute, RuleMessage};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::expr::Expr;

const NFTABLES_SUBSYSTEM: u16 = 10;

pub struct Nftables(Netlink<NetfilterMessage>);

/// A rule as the kernel holds it. Ours in other tables are known by their comments.
#[derive(PartialEq)]
pub(super) struct HeldRule {
    pub handle: u64,
    pub comment: String,
    pub expressions: Vec<RuleAttribute>,
}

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
            let flags = match change {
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

pub(super) fn new_rule(table: &str, chain: &str, comment: &str, expressions: Expr) -> NfTablesMessage {
    // One item of type 0, the comment, as both nft and iptables read it.
    let user_data = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
    NfTablesMessage::NewRule(RuleMessage {
        attributes: vec![
            RuleAttribute::Table(table.into()),
            RuleAttribute::Chain(chain.into()),
            RuleAttribute::Expressions(expressions.into_iter().map(Into::into).collect()),
            RuleAttribute::UserData(user_data),
        ],
    })
}

fn read_rule(message: NetfilterMessage) -> Option<HeldRule> {
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewRule(rule)) = message.inner else { return None };
    let mut held = HeldRule { handle: 0, comment: String::new(), expressions: Vec::new() };
    for attribute in rule.attributes {
        match attribute {
            RuleAttribute::Handle(handle) => held.handle = handle,
            RuleAttribute::Expressions(_) => held.expressions.push(attribute),
            RuleAttribute::UserData(data) => {
                let text =
                    data.get(2..).unwrap_or_default().split(|byte| *byte == 0).next().unwrap_or_default();
                held.comment = String::from_utf8_lossy(text).into();
            }
            _ => {}
        }
    }
    Some(held)
}
