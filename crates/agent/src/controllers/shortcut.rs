//! Tells the programs whether a firewall looks at forwarded packets, so that they take no shortcut past it.

use std::sync::Arc;

use bootlace_datapath::bpf::Maps;
use bootlace_datapath::nft::{Nftables, iptables_legacy};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, map_problem};
use crate::notifications::Notified;

pub struct Shortcut {
    maps: Arc<Maps>,
    nftables: Nftables,
    nftables_has_rules: bool,
}

impl Shortcut {
    pub fn open(maps: &Arc<Maps>) -> anyhow::Result<Self> {
        Ok(Self { maps: maps.clone(), nftables: Nftables::open()?, nftables_has_rules: true })
    }

    /// Any table of iptables-legacy counts, since only its own program can list the rules.
    fn host_has_rules(&self) -> bool {
        self.nftables_has_rules || iptables_legacy::is_in_use()
    }
}

impl Controller for Shortcut {
    fn inputs(&self, _: &NodeState, notified: &Notified) -> Version {
        notified.nftables
    }

    fn reconcile(&mut self, _: &mut Context) -> Conditions {
        // A ruleset that changes faster than it can be read has somebody's rules.
        self.nftables_has_rules = self.nftables.has_forward_rules().unwrap_or(true);
        let written = self.maps.set_has_forward_rules(self.host_has_rules());
        Conditions::with(written.err().map(|error| map_problem(&error, "NodePorts may bypass the firewall")))
    }

    fn has_drifted(&mut self, _: &mut Context, _turn: usize) -> bool {
        self.maps.has_forward_rules() != self.host_has_rules()
    }
}
