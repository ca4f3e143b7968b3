//! Keeps what announcing needs of the kernel beside the election's own map: multicast groups, and BFD's answers.

use std::sync::Arc;

use bootlace_datapath::bpf::Maps;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, failure, map_problem};
use crate::notifications::Notified;

pub struct Announce {
    maps: Arc<Maps>,
}

impl Announce {
    pub fn new(maps: &Arc<Maps>) -> Self {
        Self { maps: maps.clone() }
    }
}

impl Controller for Announce {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        let of_bgp = node.announce.routers.version() + node.settings.version();
        node.host.shared_devices_version() + node.announced.version() + of_bgp
    }

    fn reconcile(&mut self, Context { node, network, .. }: &mut Context) -> Conditions {
        let unwritten = self.maps.set_bfd_peers(&node.announce.routers, node.settings.bgp.local_asn).err();
        let unwritten = unwritten.map(|error| map_problem(&error, "BFD is not answered"));
        let unjoined = network.ensure_solicitation_groups(&node.host, &node.announced).err();
        let effect = "some IPv6 LoadBalancer addresses may not be found";
        let unjoined = unjoined.map(|error| failure(Reason::AnnouncingFailed, &error.context(effect)));
        Conditions::with(unwritten.into_iter().chain(unjoined))
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, _: usize) -> bool {
        node.announce.routers.iter().any(|router| router.bfd != self.maps.bfd_is_up(router.address).is_some())
    }
}
