//! Finds out which firewalls the host has.

use std::io;

use bootlace_model::firewall::Firewall;
use bootlace_model::net::Family;
use netlink_packet_netfilter::NetfilterProtoFamily::{IPv4, IPv6, Inet};

use super::base_chain::BaseChain;
use super::forward::FIREWALLD;
use super::iptables_legacy;
use super::socket::Nftables;
use super::table::TABLE;

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Received = libc::NF_INET_LOCAL_IN as _,
    Forwarded = libc::NF_INET_FORWARD as _,
}

impl Nftables {
    /// A manager stands for its own chains, since it would undo a rule that was added past it.
    pub fn firewalls(&mut self, family: Family, traffic: Traffic) -> io::Result<Vec<Firewall>> {
        let (own_family, word, iptables) = match family {
            Family::V4 => (IPv4, "ip", "iptables-nft"),
            Family::V6 => (IPv6, "ip6", "ip6tables-nft"),
        };
        let has_ufw = self.chain(IPv4, "filter", "ufw-user-input")?.is_some();
        let mut found = Vec::from_iter(iptables_legacy::program(family).map(Firewall::Iptables));
        for (family, word) in [(own_family, word), (Inet, "inet")] {
            let chains = self.chains(family)?.into_iter().filter_map(BaseChain::read);
            for BaseChain { table, name, .. } in
                chains.filter(|it| it.kind == "filter" && it.hook == traffic as i32)
            {
                let firewall = match (&*table, &*name) {
                    (table, _) if table.starts_with(FIREWALLD.table) => Firewall::Firewalld,
                    ("filter", "INPUT" | "FORWARD") if family != Inet && has_ufw => Firewall::Ufw,
                    ("filter", "INPUT" | "FORWARD") if family != Inet => Firewall::Iptables(iptables),
                    ("mangle" | "security" | "kube-proxy" | TABLE, _) => continue,
                    // A name with a quote in it must not end up in a command.
                    _ if !(is_plain(&table) && is_plain(&name)) => continue,
                    _ => Firewall::Nftables(format!("{word} {table} {name}")),
                };
                if !found.contains(&firewall) {
                    found.push(firewall);
                }
            }
        }
        Ok(found)
    }
}

fn is_plain(name: &str) -> bool {
    name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}
