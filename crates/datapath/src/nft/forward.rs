//! Lets pod traffic through a FORWARD chain whose policy is DROP, as Docker leaves it.
//!
//! An accept in our own table would not help: every table must accept a packet. So these rules go at the end
//! of iptables' chain, after the administrator's, and use only expressions that `iptables-save` can read.

use std::io;

use bootlace_model::host::DEVICE_PREFIX;
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};

use super::expr::{accept, comes_from_device, count, goes_to_device, mark_is};
use super::socket::{Nftables, new_rule};
use crate::layout::{MARK_MASQUERADE, MARK_SEEN};

const FAMILIES: [NetfilterProtoFamily; 2] = [NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6];
const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";
const COMMENT_PREFIX: &str = "bootlace: ";

impl Nftables {
    /// Returns whether it added anything.
    pub fn open_forward_chains(&mut self) -> io::Result<bool> {
        let mut added = false;
        for family in FAMILIES {
            if !self.drops_by_default(family)? {
                continue;
            }
            let held = self.rules(family, TABLE, Some(CHAIN))?;
            let wanted = [
                ("from pods", comes_from_device(DEVICE_PREFIX)),
                ("to pods", goes_to_device(DEVICE_PREFIX)),
                ("to backends", mark_is(MARK_SEEN, MARK_SEEN)),
                ("from backends", mark_is(MARK_MASQUERADE, MARK_MASQUERADE)),
            ];
            let missing: Vec<_> = (wanted.into_iter())
                .map(|(what, matches)| {
                    (format!("{COMMENT_PREFIX}{what}"), [matches, count(), accept()].concat())
                })
                .filter(|(comment, _)| !held.iter().any(|rule| rule.comment == *comment))
                .map(|(comment, rule)| new_rule(TABLE, CHAIN, &comment, rule))
                .collect();
            if !missing.is_empty() {
                self.commit(family, missing)?;
                added = true;
            }
        }
        Ok(added)
    }

    pub(super) fn close_forward_chains(&mut self) -> io::Result<()> {
        for family in FAMILIES {
            let ours = self
                .rules(family, TABLE, Some(CHAIN))?
                .into_iter()
                .filter(|rule| rule.comment.starts_with(COMMENT_PREFIX));
            let deletion = |handle| {
                let attributes = vec![
                    RuleAttribute::Table(TABLE.into()),
                    RuleAttribute::Chain(CHAIN.into()),
                    RuleAttribute::Handle(handle),
                ];
                NfTablesMessage::DeleteRule(RuleMessage { attributes })
            };
            self.commit(family, ours.map(|rule| deletion(rule.handle)).collect())?;
        }
        Ok(())
    }

    /// Whether firewalld, which filters forwarded traffic in a table of its own, is running.
    pub fn has_firewalld(&mut self) -> io::Result<bool> {
        Ok(self.chain(NetfilterProtoFamily::Inet, "firewalld", "filter_FORWARD")?.is_some())
    }

    fn drops_by_default(&mut self, family: NetfilterProtoFamily) -> io::Result<bool> {
        let chain = self.chain(family, TABLE, CHAIN)?;
        Ok(chain
            .is_some_and(|chain| chain.attributes.contains(&ChainAttribute::Policy(libc::NF_DROP as u32))))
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
}
