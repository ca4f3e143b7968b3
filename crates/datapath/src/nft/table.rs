//! Writes `table inet bootlace`, and notices when it has been changed.

use std::io;

use anyhow::anyhow;
use ipnet::IpNet;
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, HookNumber, NfTablesMessage, TableAttribute, TableMessage,
};

use super::held_rule::HeldRule;
use super::rules::{Chain, chains};
use super::socket::{Nftables, new_rule};

pub(super) const TABLE: &str = "bootlace";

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

    /// Removes the table, and our rules from others' chains.
    pub fn remove_all(&mut self) -> io::Result<()> {
        self.close_forward_chains()?;
        self.replace_table(TABLE, Vec::new())
    }

    fn read_table(&mut self, pod_cidrs: &[IpNet]) -> io::Result<WrittenTable> {
        let mut rules = self.rules(Inet, TABLE, None)?;
        rules.iter_mut().for_each(|rule| rule.packets = 0);
        Ok(WrittenTable {
            pod_cidrs: pod_cidrs.into(),
            table: self.get(Inet, NfTablesMessage::GetTable(table(TABLE)))?,
            chains: chains(pod_cidrs)
                .iter()
                .map(|chain| self.chain(Inet, TABLE, chain.name))
                .collect::<io::Result<_>>()?,
            rules,
        })
    }

    /// Returns how many rules it has.
    fn write_table(&mut self, pod_cidrs: &[IpNet]) -> io::Result<usize> {
        let chains = chains(pod_cidrs);
        let count = chains.iter().map(|chain| chain.rules.len()).sum();
        self.replace_table(TABLE, chains.into()).map(|()| count)
    }

    /// In one step. With no chains, the table is removed.
    pub(super) fn replace_table(&mut self, table_name: &str, chains: Vec<Chain>) -> io::Result<()> {
        let create = || NfTablesMessage::NewTable(table(table_name));
        let mut changes = vec![create(), NfTablesMessage::DeleteTable(table(table_name))];
        changes.extend((!chains.is_empty()).then(create));
        for Chain { name, kind, hook, priority, rules } in chains {
            let attributes = vec![
                ChainAttribute::Table(table_name.into()),
                ChainAttribute::Name(name.into()),
                ChainAttribute::Type(kind.into()),
                ChainAttribute::Hook(vec![
                    Hook::Number(HookNumber::Inet(hook)),
                    Hook::Priority(priority.cast_unsigned()),
                ]),
            ];
            changes.push(NfTablesMessage::NewChain(ChainMessage { attributes }));
            changes.extend(
                rules.into_iter().map(|(comment, rule)| new_rule(table_name, name, None, &comment, rule)),
            );
        }
        self.commit(Inet, changes)
    }
}

fn is_dormant(held: &WrittenTable) -> bool {
    let has_flags = |attribute: &_| matches!(attribute, TableAttribute::Flags(flags) if !flags.is_empty());
    matches!(&held.table, Some(NfTablesMessage::NewTable(table)) if table.attributes.iter().any(has_flags))
}

fn table(name: &str) -> TableMessage {
    TableMessage { attributes: vec![TableAttribute::Name(name.into())] }
}
