//! Stops a remote pod that reuses an address from replying on the previous pod's conntrack entries.
//!
//! A pinned map records which pod owned each address, so a change is noticed even if no agent ran at the time.
//! Affected entries are kept, since they may hold NAT state. They are marked as midstream instead, so policy must
//! allow them in both directions.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::maps::Maps;
use crate::layout::*;

impl Maps {
    /// `owner_of` identifies the Pod at an address, and `changed` lists the addresses whose owner may differ since
    /// the last call. After a `gap` in the watch, any address may have had owners that were never seen.
    pub fn update_address_owners(
        &self,
        owner_of: impl Fn(IpAddr) -> Option<u64>,
        changed: &HashSet<IpAddr>,
        gap: bool,
    ) -> io::Result<()> {
        let mut recorded = HashMap::new();
        if gap {
            self.address_owners.scan(|key, owner| _ = recorded.insert(IpAddr::from(key.address), owner))?;
        } else {
            recorded
                .extend(changed.iter().filter_map(|ip| Some((*ip, self.address_owners.get(&key_of(*ip))?))));
        }
        let differing: HashSet<_> = (recorded.keys().chain(changed).copied())
            .filter(|address| recorded.get(address).copied() != owner_of(*address))
            .collect();

        // An empty map means a first run, with no earlier owners to compare with.
        let may_have_missed_owners = gap && !recorded.is_empty();
        if may_have_missed_owners || differing.iter().any(|address| recorded.contains_key(address)) {
            let mut is_remote_pod = HashMap::new();
            self.mark_midstream(|server, entry| {
                let may_have_new_server = match recorded.contains_key(&server) {
                    true => differing.contains(&server),
                    // A new owner cannot guess its way into an established connection, so only the rest are
                    // affected.
                    false => may_have_missed_owners && entry.timeout <= CT_TIMEOUT_DATAGRAM,
                };
                may_have_new_server
                    && *is_remote_pod.entry(server).or_insert_with(|| self.is_remote_pod(server))
            })?;
        }
        // Record the owners last, so that the next run repeats the work after a crash.
        for address in differing {
            match owner_of(address) {
                // A failed write is safe: an unrecorded address is treated as changed after the next gap.
                Some(owner) => _ = self.address_owners.set(&key_of(address), &owner),
                None => self.address_owners.remove(&key_of(address)),
            }
        }
        Ok(())
    }

    fn is_remote_pod(&self, address: IpAddr) -> bool {
        let kind = self.ranges.get(&key_of(address)).map(|range| range.kind.into());
        kind == Some(RANGE_PEER_PODS) && self.gateways.get(&address.into()).is_none()
    }

    /// Only servers matter. A connection is revalidated anyway whenever its client's identity changes.
    fn mark_midstream(
        &self,
        mut may_have_new_server: impl FnMut(IpAddr, &ct_entry) -> bool,
    ) -> io::Result<()> {
        for table in self.conntrack_tables() {
            let mut stale = Vec::new();
            table.scan(|key, entry| {
                let server = if entry.is_reply() { key.source } else { entry.translated.destination };
                stale.extend(may_have_new_server(server.into(), &entry).then_some(key));
            })?;
            for (key, held) in stale.into_iter().filter_map(|key| Some((key, table.get(&key)?))) {
                let ext_flags = held.ext_flags | CT_EXT_MIDSTREAM as u8;
                // A stale generation makes the next packet revalidate the entry.
                if table
                    .set(&key, &ct_entry { ext_flags, generation: held.generation.wrapping_sub(1), ..held })
                    .is_err()
                {
                    table.remove(&key);
                }
            }
        }
        Ok(())
    }
}

fn key_of(address: IpAddr) -> range_key {
    IpNet::from(address).into()
}
