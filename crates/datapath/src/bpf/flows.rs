//! Housekeeping of the connection table. The programs ignore expired entries by themselves; removing them gives
//! their clients' shares back. See bpf/quota.h.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use super::layout::*;
use super::maps::{Maps, Usage};
use super::table::Table;

/// In seconds: how long a connection may be idle in a crowded table. It is kube-proxy's timeout.
const LONGEST_SILENCE: u32 = 24 * 3600;

/// How many flows each pool holds, in a table of so many entries.
pub(super) fn pool_capacities(entries: u32) -> account {
    let flows = entries / 2;
    account { short_lived: flows / 4, connections: flows - flows / 4 }
}

impl flow {
    pub(super) fn is_reply(&self) -> bool {
        u32::from(self.flags) & FLOW_REPLY != 0
    }
}

impl Maps {
    pub fn flow_tables(&self) -> [&Table<tuple, flow>; 2] {
        [&self.flows, &self.spilled_flows]
    }

    /// Forgets the connections of this node's pods that are gone, so that the next holder of an address inherits
    /// none.
    pub fn forget_flows_of(&self, addresses: &HashSet<IpAddr>) -> io::Result<()> {
        let involves = |tuple: &tuple| {
            [tuple.source, tuple.destination].into_iter().any(|end| addresses.contains(&end.into()))
        };
        let is_kept = |key: &tuple, flow: &flow| !involves(key) && !involves(&flow.rewritten);
        self.flow_tables().into_iter().try_for_each(|table| table.retain(is_kept))
    }

    /// Whether established connections take over nine tenths of their pool. No single client can.
    pub fn flows_are_crowded(&self) -> bool {
        let held = self.accounts.get(&0).unwrap_or_default().connections.cast_signed();
        held > (pool_capacities(self.flows.raw.capacity).connections / 10 * 9).cast_signed()
    }

    /// Removes what has expired, and counts each client's flows anew. Returns how full the table is afterwards.
    pub fn sweep_flows(&self) -> io::Result<Usage> {
        let now = crate::uptime().as_secs() as u32;
        let longest = if self.flows_are_crowded() { LONGEST_SILENCE } else { u32::MAX };
        // As in `has_expired`: a program may have read the clock after us.
        let expired = |flow: &flow| {
            now.wrapping_sub(flow.seen_at).cast_signed() > flow.lifetime.min(longest).cast_signed()
        };
        let (mut entries, mut dead) = (0, Vec::new());
        let mut accounts = vec![account::default(); ACCOUNTS as usize];
        self.flows.scan(|key, flow| {
            if expired(&flow) {
                dead.push(key);
            } else {
                entries += 1;
                count(&flow, &mut accounts);
            }
        })?;
        // At once, since the programs go on counting.
        self.accounts.scan(|number, held| {
            if let Some(counted) = accounts.get(number as usize).filter(|counted| **counted != held) {
                // An array's entry can always be written.
                let _ = self.accounts.set(&number, counted);
            }
        })?;
        for key in dead {
            // The tuple may have been reused since the scan.
            if self.flows.get(&key).is_some_and(|flow| expired(&flow)) {
                self.flows.remove(&key);
            }
        }
        Ok(Usage { map: self.flows.name, entries, capacity: self.flows.raw.capacity })
    }
}

/// A flow counts once, by its entry for the replies.
fn count(flow: &flow, accounts: &mut [account]) {
    for number in [0, flow.account].into_iter().filter(|_| flow.is_reply()) {
        match (accounts.get_mut(usize::from(number)), flow.pool.into()) {
            (Some(account), POOL_SHORT_LIVED) => account.short_lived += 1,
            (Some(account), POOL_CONNECTIONS) => account.connections += 1,
            _ => {}
        }
    }
}
