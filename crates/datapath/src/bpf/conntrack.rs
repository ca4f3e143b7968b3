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

impl ct_entry {
    pub(super) fn is_reply(&self) -> bool {
        u32::from(self.flags) & CT_REPLY != 0
    }
}

impl Maps {
    pub fn conntrack_tables(&self) -> [&Table<tuple, ct_entry>; 2] {
        [&self.conntrack, &self.conntrack_overflow]
    }

    /// Forgets the connections of this node's pods that are gone, so that the next holder of an address inherits
    /// none.
    pub fn flush_conntrack_of(&self, addresses: &HashSet<IpAddr>) -> io::Result<()> {
        let involves = |tuple: &tuple| {
            [tuple.source, tuple.destination].into_iter().any(|end| addresses.contains(&end.into()))
        };
        let is_kept = |key: &tuple, entry: &ct_entry| !involves(key) && !involves(&entry.translated);
        self.conntrack_tables().into_iter().try_for_each(|table| table.retain(is_kept))
    }

    /// Whether established connections take over nine tenths of their pool. No single client can.
    pub fn conntrack_is_crowded(&self) -> bool {
        let held = self.accounts.get(&0).unwrap_or_default().connections.cast_signed();
        held > (pool_capacities(self.conntrack.raw.capacity).connections / 10 * 9).cast_signed()
    }

    /// Removes what has expired, and counts each client's flows anew. Returns how full the table is afterwards.
    pub fn collect_conntrack_garbage(&self) -> io::Result<Usage> {
        let now = crate::uptime().as_secs() as u32;
        let longest = if self.conntrack_is_crowded() { LONGEST_SILENCE } else { u32::MAX };
        // As in `has_expired`: a program may have read the clock after us.
        let expired = |entry: &ct_entry| {
            now.wrapping_sub(entry.last_seen).cast_signed() > entry.timeout.min(longest).cast_signed()
        };
        let (mut entries, mut dead) = (0, Vec::new());
        let mut accounts = vec![account::default(); ACCOUNTS as usize];
        self.conntrack.scan(|key, entry| {
            if expired(&entry) {
                dead.push(key);
            } else {
                entries += 1;
                count(&entry, &mut accounts);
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
            if self.conntrack.get(&key).is_some_and(|entry| expired(&entry)) {
                self.conntrack.remove(&key);
            }
        }
        Ok(Usage { map: self.conntrack.name, entries, capacity: self.conntrack.raw.capacity })
    }
}

/// A flow counts once, by its entry for the replies.
fn count(entry: &ct_entry, accounts: &mut [account]) {
    for number in [0, entry.account].into_iter().filter(|_| entry.is_reply()) {
        match (accounts.get_mut(usize::from(number)), entry.pool.into()) {
            (Some(account), POOL_SHORT_LIVED) => account.short_lived += 1,
            (Some(account), POOL_CONNECTIONS) => account.connections += 1,
            _ => {}
        }
    }
}
