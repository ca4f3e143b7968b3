//! Conntrack garbage collection. The programs ignore expired entries by themselves, and removing them returns their
//! clients' quota. See bpf/conntrack_quota.h.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;

use super::maps::{Maps, Usage};
use super::table::{Table, WriteError};
use crate::layout::*;

/// In seconds: the idle timeout of a connection while the table is crowded. It is kube-proxy's default.
const CROWDED_TIMEOUT: u32 = 24 * 3600;

/// How many connections each pool holds, in a table of so many entries.
pub(super) fn pool_capacities(entries: u32) -> account {
    let connections = entries / 2;
    account { short_lived: connections / 4, connections: connections - connections / 4 }
}

impl ct_entry {
    pub(super) fn is_reply(&self) -> bool {
        u32::from(self.flags) & CT_REPLY != 0
    }

    /// Signed, as in `ct_expired`: a program may have read the clock after us.
    fn idle_time(&self, now: u32) -> i32 {
        now.wrapping_sub(self.last_seen).cast_signed()
    }
}

impl Maps {
    pub fn conntrack_tables(&self) -> [&Table<tuple, ct_entry>; 2] {
        [&self.conntrack, &self.conntrack_overflow]
    }

    /// Deletes the connections of removed local pods, so that the next pod with one of these addresses inherits
    /// none.
    pub fn flush_conntrack_of(&self, addresses: &HashSet<IpAddr>) -> io::Result<()> {
        let involves = |tuple: &tuple| {
            [tuple.source, tuple.destination].into_iter().any(|end| addresses.contains(&end.into()))
        };
        let is_kept = |key: &tuple, entry: &ct_entry| !involves(key) && !involves(&entry.translated);
        self.conntrack_tables().into_iter().try_for_each(|table| table.retain(is_kept))
    }

    /// Each connection that a local pod has opened, as the index of its veth and the server's address.
    pub fn servers_of_pods(&self) -> io::Result<HashSet<(u32, IpAddr)>> {
        let mut pairs = HashSet::new();
        for table in self.conntrack_tables() {
            table.scan(|key, entry| {
                pairs.extend((!entry.is_reply()).then_some((key.source, entry.translated.destination)))
            })?;
        }
        let of_pod =
            |(client, server): (address, address)| Some((self.pods.get(&client)?.ifindex, server.into()));
        Ok(pairs.into_iter().filter_map(of_pod).collect())
    }

    /// Whether established connections fill over 90% of their pool, which no single client can do.
    pub fn conntrack_is_crowded(&self) -> bool {
        let held = self.accounts.get(&0).unwrap_or_default().connections.cast_signed();
        held > (pool_capacities(self.conntrack.capacity()).connections / 10 * 9).cast_signed()
    }

    fn tracked_connections(&self) -> u32 {
        let held = self.accounts.get(&0).unwrap_or_default();
        // A race can leave a count below zero until the next scan.
        [held.short_lived, held.connections]
            .iter()
            .map(|count| count.cast_signed().max(0).cast_unsigned())
            .sum()
    }

    /// Whether so few connections are tracked that expired ones cost nobody's quota.
    pub fn conntrack_is_quiet(&self) -> bool {
        self.tracked_connections() < pool_capacities(self.conntrack.capacity()).short_lived / 16
    }

    /// Gives the overflow map its whole size, well before a pool is full enough to spill. DSR always uses it.
    pub fn grow_overflow_if_needed(&self) -> Result<(), WriteError> {
        let is_needed =
            !self.conntrack_is_quiet() || self.this_node.get(&0).is_some_and(|node| node.serves_dsr != 0);
        let may_grow =
            || !self.conntrack_overflow.is_whole() && self.other_pins().is_ok_and(|pins| pins.is_empty());
        if is_needed && may_grow() { self.conntrack_overflow.reserve(u32::MAX) } else { Ok(()) }
    }

    /// Lets the programs skip the overflow map if nothing in it is live. See `overflow_is_empty` in the BPF code.
    fn note_if_overflow_is_empty(&self) -> io::Result<()> {
        let writes = self.tallies.get(&TALLY_OVERFLOW_WRITES).unwrap_or(0);
        if self.tallies.get(&TALLY_OVERFLOW_WRITES_WHEN_EMPTY) == Some(writes)
            || !self.other_pins()?.is_empty()
        {
            return Ok(());
        }
        let (mut is_empty, now) = (true, crate::uptime().as_secs() as u32);
        self.conntrack_overflow
            .scan(|_, entry| is_empty &= entry.idle_time(now) > entry.timeout.cast_signed())?;
        if is_empty {
            self.tallies.set(&TALLY_OVERFLOW_WRITES_WHEN_EMPTY, &writes).map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// For after the agent itself has written to the overflow map.
    pub(super) fn note_overflow_is_used(&self) -> Result<(), WriteError> {
        self.tallies.set(&TALLY_OVERFLOW_WRITES_WHEN_EMPTY, &u64::MAX)
    }

    /// Like [`Self::collect_conntrack_garbage`] without a scan. It tells how full the table is from the accounts.
    pub fn tend_quiet_conntrack(&self) -> io::Result<Usage> {
        self.note_if_overflow_is_empty()?;
        let entries = 2 * self.tracked_connections();
        Ok(Usage { map: self.conntrack.name, entries, capacity: self.conntrack.capacity() })
    }

    /// Deletes expired entries and recounts each client's usage. Returns how full the table is afterwards.
    pub fn collect_conntrack_garbage(&self) -> io::Result<Usage> {
        let now = crate::uptime().as_secs() as u32;
        let max_timeout = if self.conntrack_is_crowded() { CROWDED_TIMEOUT } else { u32::MAX };
        let expired = |entry: &ct_entry| entry.idle_time(now) > entry.timeout.min(max_timeout).cast_signed();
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
        // Write the counts before deleting, since the programs keep updating them.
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
        self.note_if_overflow_is_empty()?;
        Ok(Usage { map: self.conntrack.name, entries, capacity: self.conntrack.capacity() })
    }
}

/// A connection counts once, by its reply entry.
fn count(entry: &ct_entry, accounts: &mut [account]) {
    for number in [0, entry.account].into_iter().filter(|_| entry.is_reply()) {
        match (accounts.get_mut(usize::from(number)), entry.pool.into()) {
            (Some(account), POOL_SHORT_LIVED) => account.short_lived += 1,
            (Some(account), POOL_CONNECTIONS) => account.connections += 1,
            _ => {}
        }
    }
}
