//! Lets pod traffic through a FORWARD chain that ends in a refusal: Docker's and ufw's policy of DROP, or the
//! closing REJECT rule of RHEL's and Oracle's images.
//!
//! An accept in our own table would not help: every table must accept a packet. So these rules go in iptables'
//! chain, after the administrator's and just before that refusal, in a form that `iptables-save` can read.

use std::io;

use bootlace_model::host::DEVICE_PREFIX;
use netlink_packet_netfilter::NetfilterProtoFamily;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};

use super::expr::{Expr, accept, comes_from_device, count, goes_to_device, mark_is, xtables_mark_is};
use super::held_rule::HeldRule;
use super::socket::{Nftables, new_rule};
use crate::layout::MARK_MASQUERADE;

const FAMILIES: [NetfilterProtoFamily; 2] = [NetfilterProtoFamily::IPv4, NetfilterProtoFamily::IPv6];
const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";
const COMMENT_PREFIX: &str = "bootlace: ";
const COMMENTS: [&str; 3] = ["bootlace: from pods", "bootlace: to pods", "bootlace: to and from backends"];

fn is_ours(rule: &HeldRule) -> bool {
    rule.comment.starts_with(COMMENT_PREFIX)
}

fn deletion(rule: &HeldRule) -> NfTablesMessage {
    let place = [RuleAttribute::Table(TABLE.into()), RuleAttribute::Chain(CHAIN.into())];
    NfTablesMessage::DeleteRule(RuleMessage {
        attributes: place.into_iter().chain([RuleAttribute::Handle(rule.handle)]).collect(),
    })
}

/// Replaces our rules among `held` with new ones, before the `closing` rule or at the end.
fn replacement(
    held: &[HeldRule],
    closing: Option<&HeldRule>,
    has_mark: fn(u32, u32) -> Expr,
) -> Vec<NfTablesMessage> {
    let matches = [
        comes_from_device(DEVICE_PREFIX),
        goes_to_device(DEVICE_PREFIX),
        has_mark(MARK_MASQUERADE, MARK_MASQUERADE),
    ];
    let additions = COMMENTS.into_iter().zip(matches).map(|(comment, matches)| {
        new_rule(
            TABLE,
            CHAIN,
            closing.map(|rule| rule.handle),
            comment,
            [matches, count(), accept()].concat(),
        )
    });
    held.iter().filter(|rule| is_ours(rule)).map(deletion).chain(additions).collect()
}

impl Nftables {
    /// Returns whether it changed anything.
    pub fn open_forward_chains(&mut self) -> io::Result<bool> {
        let mut changed = false;
        for family in FAMILIES {
            let held = self.rules(family, TABLE, Some(CHAIN))?;
            let closing = held.iter().position(HeldRule::refuses_everything);
            if closing.is_none() && !self.drops_by_default(family)? {
                continue;
            }
            let reached = held[..closing.unwrap_or(held.len())].iter().filter(|rule| is_ours(rule));
            if reached.map(|rule| &rule.comment).eq(COMMENTS) {
                continue;
            }
            let closing = closing.map(|position| &held[position]);
            match self.commit(family, replacement(&held, closing, xtables_mark_is)) {
                // Without nft_compat, the chain is nft's own, and no iptables will save it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.commit(family, replacement(&held, closing, mark_is))?
                }
                committed => committed?,
            }
            changed = true;
        }
        Ok(changed)
    }

    pub(super) fn close_forward_chains(&mut self) -> io::Result<()> {
        for family in FAMILIES {
            let held = self.rules(family, TABLE, Some(CHAIN))?;
            self.commit(family, held.iter().filter(|rule| is_ours(rule)).map(deletion).collect())?;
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
