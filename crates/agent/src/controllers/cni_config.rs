//! Keeps the CNI plugin and its config on the host.
//!
//! The config tells the kubelet that the node is ready. So it is written last, and taken back only when the pod
//! CIDRs are refused.

use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller};
use crate::install;
use crate::notifications::Notified;

#[derive(Default)]
pub struct CniConfig {
    pub plugins: install::Plugins,
}

impl Controller for CniConfig {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        node.settings.version() + node.local().version() + notified.cni_files
    }

    fn reconcile(&mut self, Context { node, .. }: &mut Context) -> Conditions {
        let cni = &node.settings.cni;
        match node.is_refused() {
            true => {
                install::withdraw_config(cni).map_or_else(Conditions::blocked, |()| Conditions::waiting())
            }
            false => self.plugins.ensure(cni).and_then(|()| install::ensure_config(cni)).into(),
        }
    }
}
