//! Lets pod traffic through a forward chain that ends in a refusal: Docker's and ufw's policy of DROP, or the
//! closing REJECT rule of firewalld and of RHEL's and Oracle's images.
//!
//! An accept in our own table would not help: every table must accept a packet. So these rules go in that chain,
//! after the administrator's and just before its refusal.

use std::io::{self, ErrorKind};

use bootlace_model::host::DEVICE_PREFIX;
use netlink_packet_netfilter::NetfilterProtoFamily::{self, IPv4, IPv6, Inet};
use netlink_packet_netfilter::nftables::{ChainAttribute, NfTablesMessage, RuleAttribute, RuleMessage};

use super::expr::{Expr, accept, comes_from_device, count, goes_to_device, mark_is, xtables_mark_is};
use super::held_rule::HeldRule;
use super::socket::{Nftables, new_rule};
use crate::layout::MARK_MASQUERADE;

/// Those of iptables, of ufw, of firewalld, and of the `nftables.conf` that distributions ship.
const CHAINS: [Chain; 8] = [
    Chain { family: IPv4, table: "filter", name: "FORWARD" },
    Chain { family: IPv6, table: "filter", name: "FORWARD" },
    Chain { family: IPv4, table: "filter", name: "ufw-reject-forward" },
    Chain { family: IPv6, table: "filter", name: "ufw6-reject-forward" },
    FIREWALLD,
    AFTER_ZONES,
    REVERSE_PATH,
    Chain { family: Inet, table: "filter", name: "forward" },
];
pub(super) const FIREWALLD: Chain = Chain { family: Inet, table: "firewalld", name: "filter_FORWARD" };
/// Each of firewalld's zones jumps here before its own refusal.
const AFTER_ZONES: Chain = Chain { name: "filter_FORWARD_POLICIES_post", ..FIREWALLD };
/// Its strict filter for IPv6 would drop what our programs hand to the stack on `lace_host`. They check sources.
const REVERSE_PATH: Chain = Chain { name: "filter_PREROUTING", ..FIREWALLD };

pub(super) const COMMENT_PREFIX: &str = "bootlace: ";
pub(super) const COMMENTS: [&str; 3] =
    ["bootlace: from pods", "bootlace: to pods", "bootlace: to and from backends"];

/// Another program's.
#[derive(Clone, Copy)]
pub(super) struct Chain {
    pub family: NetfilterProtoFamily,
    pub table: &'static str,
    pub name: &'static str,
}

#[derive(Debug, Default, PartialEq)]
pub struct Opened {
    pub has_changed: bool,
    /// Its table belongs to it alone, and it has no policy of ours.
    pub firewalld_is_locked: bool,
}

fn is_ours(rule: &HeldRule) -> bool {
    rule.comment.starts_with(COMMENT_PREFIX)
}

impl Chain {
    /// Those of the rules that it gets.
    fn comments(self) -> &'static [&'static str] {
        if self.name == REVERSE_PATH.name { &COMMENTS[..1] } else { &COMMENTS }
    }

    fn is_closed_by(self, rule: &HeldRule) -> bool {
        if self.name == REVERSE_PATH.name { rule.looks_up_a_route() } else { rule.refuses_everything() }
    }

    fn deletions(self, held: &[HeldRule]) -> impl Iterator<Item = NfTablesMessage> {
        let place = [RuleAttribute::Table(self.table.into()), RuleAttribute::Chain(self.name.into())];
        held.iter().filter(|rule| is_ours(rule)).map(move |rule| {
            let attributes = place.iter().cloned().chain([RuleAttribute::Handle(rule.handle)]).collect();
            NfTablesMessage::DeleteRule(RuleMessage { attributes })
        })
    }

    /// Replaces our rules among `held` with new ones, before the `closing` rule or at the end.
    fn replacement(
        self,
        held: &[HeldRule],
        closing: Option<u64>,
        has_mark: fn(u32, u32) -> Expr,
    ) -> Vec<NfTablesMessage> {
        let matches = [
            comes_from_device(DEVICE_PREFIX),
            goes_to_device(DEVICE_PREFIX),
            has_mark(MARK_MASQUERADE, MARK_MASQUERADE),
        ];
        let additions = self.comments().iter().zip(matches).map(|(comment, matches)| {
            new_rule(self.table, self.name, closing, comment, [matches, count(), accept()].concat())
        });
        self.deletions(held).chain(additions).collect()
    }
}

impl Nftables {
    pub fn open_forward_chains(&mut self) -> io::Result<Opened> {
        let mut opened = Opened::default();
        for chain in CHAINS {
            match self.open_chain(chain) {
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied && chain.table == FIREWALLD.table =>
                {
                    let policy = self.chain(chain.family, chain.table, "filter_FWD_policy_bootlace")?;
                    opened.firewalld_is_locked = policy.is_none();
                }
                outcome => opened.has_changed |= outcome?,
            }
        }
        Ok(opened)
    }

    pub(super) fn close_forward_chains(&mut self) -> io::Result<()> {
        CHAINS.into_iter().try_for_each(|chain| {
            let held = self.rules(chain.family, chain.table, Some(chain.name))?;
            self.commit(chain.family, chain.deletions(&held).collect())
        })
    }

    /// Returns whether it changed anything.
    fn open_chain(&mut self, chain: Chain) -> io::Result<bool> {
        let Some(found) = self.chain(chain.family, chain.table, chain.name)? else { return Ok(false) };
        let held = self.rules(chain.family, chain.table, Some(chain.name))?;
        let closing = held.iter().position(|rule| chain.is_closed_by(rule));
        let drops_the_rest = found.attributes.contains(&ChainAttribute::Policy(libc::NF_DROP as u32));
        if closing.is_none() && !drops_the_rest && chain.name != AFTER_ZONES.name {
            return Ok(false);
        }
        let reached = held[..closing.unwrap_or(held.len())].iter().filter(|rule| is_ours(rule));
        if reached.map(|rule| &rule.comment).eq(chain.comments()) {
            return Ok(false);
        }
        let closing = closing.map(|position| held[position].handle);
        // Without nft_compat, even a chain of iptables' name is nft's own.
        if chain.family != Inet {
            match self.commit(chain.family, chain.replacement(&held, closing, xtables_mark_is)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                committed => return committed.map(|()| true),
            }
        }
        self.commit(chain.family, chain.replacement(&held, closing, mark_is)).map(|()| true)
    }
}
