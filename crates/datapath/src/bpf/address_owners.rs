//! Keeps the next holder of another node's pod address from answering on the last one's flows.
//!
//! A pinned map records who held each address, so a change is noticed even if it happened while no agent ran.
//! The flows in doubt are not removed, since they may be translated. Policy must allow them both ways from then on.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::layout::*;
use super::maps::Maps;

impl Maps {
    /// `holder_of` tells Pods apart, and `changed` has the addresses for which it may differ since the last call.
    /// After a `gap` in the watch, any address may have had holders that were never seen.
    pub fn update_address_owners(
        &self,
        holder_of: impl Fn(IpAddr) -> Option<u64>,
        changed: &HashSet<IpAddr>,
        gap: bool,
    ) -> io::Result<()> {
        let mut recorded = HashMap::new();
        if gap {
            self.address_owners.scan(|key, holder| _ = recorded.insert(IpAddr::from(key.address), holder))?;
        } else {
            recorded
                .extend(changed.iter().filter_map(|ip| Some((*ip, self.address_owners.get(&key_of(*ip))?))));
        }
        let differing: HashSet<_> = (recorded.keys().chain(changed).copied())
            .filter(|address| recorded.get(address).copied() != holder_of(*address))
            .collect();

        // With nothing on record, nothing is in doubt more than anything else.
        let has_unseen = gap && !recorded.is_empty();
        if has_unseen || differing.iter().any(|address| recorded.contains_key(address)) {
            let mut is_remote_pod = HashMap::new();
            self.doubt_servers(|server, entry| {
                let is_in_doubt = match recorded.contains_key(&server) {
                    true => differing.contains(&server),
                    // A connection cannot be joined blindly, and was most likely opened to the present holder.
                    false => has_unseen && entry.timeout <= CT_TIMEOUT_DATAGRAM,
                };
                is_in_doubt && *is_remote_pod.entry(server).or_insert_with(|| self.is_remote_pod(server))
            })?;
        }
        // Last, so that a crash leaves the work to the next run.
        for address in differing {
            match holder_of(address) {
                // An address that is not on record is in doubt after the next gap.
                Some(holder) => _ = self.address_owners.set(&key_of(address), &holder),
                None => self.address_owners.remove(&key_of(address)),
            }
        }
        Ok(())
    }

    fn is_remote_pod(&self, address: IpAddr) -> bool {
        let kind = self.ranges.get(&key_of(address)).map(|range| range.kind.into());
        kind == Some(RANGE_PEER_PODS) && self.gateways.get(&address.into()).is_none()
    }

    /// A new client gains nothing from a flow, which is judged again whenever the client's identity changes.
    fn doubt_servers(&self, mut is_in_doubt: impl FnMut(IpAddr, &ct_entry) -> bool) -> io::Result<()> {
        for table in self.conntrack_tables() {
            let mut doubtful = Vec::new();
            table.scan(|key, entry| {
                let server = if entry.is_reply() { key.source } else { entry.translated.destination };
                doubtful.extend(is_in_doubt(server.into(), &entry).then_some(key));
            })?;
            for (key, held) in doubtful.into_iter().filter_map(|key| Some((key, table.get(&key)?))) {
                let ext_flags = held.ext_flags | CT_EXT_MIDSTREAM as u8;
                // With another generation its next packet is judged again.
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
