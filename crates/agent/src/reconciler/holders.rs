//! Tells the datapath when a pod's address changes hands.

use std::collections::HashSet;
use std::net::IpAddr;

use super::Reconciler;
use crate::leases::fingerprint;

/// What the datapath has not been told yet.
#[derive(Default)]
pub struct Holders {
    pub changed: HashSet<IpAddr>,
    /// Pods were listed, and so may have come and gone unseen.
    pub missed_events: bool,
}

impl Reconciler {
    /// One pass over the connection table serves a whole batch of pods, well before their addresses have rested.
    pub(super) fn note_holders(&mut self) {
        let Holders { changed, missed_events } = &self.holders;
        let Ok(kernel) = &self.kernel else { return };
        if !self.network.is_attached() || (changed.is_empty() && !missed_events) {
            return;
        }
        let holder_of =
            |address| self.cluster.ipcache.pod_at(address).map(|holder| fingerprint(&holder.pod.uid));
        match kernel.maps.update_address_owners(holder_of, changed, *missed_events) {
            Ok(()) => self.holders = Holders::default(),
            Err(error) => tracing::warn!("the connection table cannot be read, and will be again: {error}"),
        }
    }
}
