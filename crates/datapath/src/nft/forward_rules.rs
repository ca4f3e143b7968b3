//! Finds out whether another program's rules look at the packets that the host forwards.

use std::io;

use netlink_packet_netfilter::NetfilterProtoFamily::{self, IPv4, IPv6, Inet, NetDev};

use super::base_chain::BaseChain;
use super::socket::Nftables;
use super::table::TABLE;

/// kube-proxy has a chain for each Service and endpoint, which take long to list. One of these shows it at once.
const KUBE_PROXY: [(&str, &str); 2] = [("kube-proxy", "nat-prerouting"), ("nat", "PREROUTING")];

impl Nftables {
    pub fn has_forward_rules(&mut self) -> io::Result<bool> {
        for family in [IPv4, IPv6] {
            for (table, name) in KUBE_PROXY {
                if !self.rules(family, table, Some(name))?.is_empty() {
                    return Ok(true);
                }
            }
        }
        for family in [Inet, IPv4, IPv6, NetDev] {
            let chains = self.chains(family)?.into_iter().filter_map(BaseChain::read);
            for chain in chains.filter(|chain| sees_forwarded_packets(family, chain)) {
                if chain.drops_the_rest || !self.rules(family, &chain.table, Some(&chain.name))?.is_empty() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

/// Our own chains do not count.
fn sees_forwarded_packets(family: NetfilterProtoFamily, chain: &BaseChain) -> bool {
    let is_for_sockets =
        family != NetDev && matches!(chain.hook, libc::NF_INET_LOCAL_IN | libc::NF_INET_LOCAL_OUT);
    !is_for_sockets && (family, &*chain.table) != (Inet, TABLE)
}
