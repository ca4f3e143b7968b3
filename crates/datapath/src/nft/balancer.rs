//! Spreads new connections to the control-plane VIP over the API servers. It needs no agent, and no BPF.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_netfilter::nftables::InetHookNumber;

use super::expr::*;
use super::rules::{Chain, rule};
use super::socket::Nftables;
use crate::layout::MARK_MASQUERADE;

/// Just ahead of iptables' own chains.
const BEFORE_DESTINATION_NAT: i32 = -110;
const BEFORE_SOURCE_NAT: i32 = 95;

impl Nftables {
    /// Each of `others` gets an equal share, and with `has_own_server` so does this node. Open connections stay
    /// where they are.
    pub fn balance(&mut self, vip: SocketAddr, others: &[IpAddr], has_own_server: bool) -> io::Result<()> {
        let shares = others.len() + usize::from(has_own_server);
        // A table that a killed process has left does nothing once the address has expired.
        let is_ours = [is_tcp_to(vip), destination_is_local()].concat();
        // The agent lets connections with this mark through the host's firewall.
        let mark = add_connection_mark(MARK_MASQUERADE);
        let spread = others.iter().enumerate().map(|(position, server)| {
            let turn = every((shares - position) as u32);
            rule(
                format!("the share of {server}"),
                [is_ours.clone(), turn, mark.clone(), destination_nat(*server)],
            )
        });
        let replies = others.iter().map(|server| {
            let is_spread =
                [connection_has_mark(MARK_MASQUERADE), is_tcp_to((*server, vip.port()).into())].concat();
            rule(format!("{server} answers through this node"), [is_spread, masquerade()])
        });
        let chain = |name, hook, priority, rules| Chain { name, kind: "nat", hook, priority, rules };
        let chains = vec![
            chain("prerouting", InetHookNumber::PreRouting, BEFORE_DESTINATION_NAT, spread.clone().collect()),
            chain("output", InetHookNumber::LocalOut, BEFORE_DESTINATION_NAT, spread.collect()),
            chain("postrouting", InetHookNumber::PostRouting, BEFORE_SOURCE_NAT, replies.collect()),
        ];
        self.replace_table(&table_of(vip.ip()), chains)
    }

    pub fn stop_balancing(&mut self, vip: IpAddr) -> io::Result<()> {
        self.replace_table(&table_of(vip), Vec::new())
    }
}

fn table_of(vip: IpAddr) -> String {
    format!("bootlace-vip-{vip}").replace(':', "-")
}
