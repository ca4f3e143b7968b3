//! Sets the sysctls, and records what they were so that `bootlace cleanup` can put them back.

use bootlace_datapath::net::sysctl::{self, Change, Values};
use bootlace_model::net::Family;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::{Seen, Version};

use super::controller::{Context, Controller, not_saved, required};
use crate::notifications::Notified;
use crate::store::files::Record;
use crate::store::sysctls_path;

pub struct Sysctls {
    originals: Record<Values>,
    seen: SeenInputs,
}

#[derive(Default)]
struct SeenInputs {
    devices: Seen,
    sysctls: Seen,
    underlay: Seen,
}

impl Sysctls {
    pub fn resume() -> Self {
        Self { originals: Record::open(sysctls_path()), seen: SeenInputs::default() }
    }

    fn ensure(&mut self, node: &NodeState, notified: &Notified) -> anyhow::Result<()> {
        let families = families(node);
        sysctl::changes(&node.host, &families).into_iter().try_for_each(|change| self.apply(change))?;

        let (devices, seen) = (&node.host.devices, &mut self.seen);
        let changed = (devices.changes(&mut seen.devices).union(notified.sysctls.changes(&mut seen.sysctls)))
            .or_all_if(seen.underlay.update(node.host.underlay_version() + node.local().version()))
            .keys(|| devices.keys().copied());
        let changed = changed.iter().filter_map(|index| devices.get(index));
        // Any other device, such as one for management, is left as its administrator set it.
        let forwarding = changed.filter(|device| families.contains(&Family::V4) && node.relies_on(device));
        forwarding.filter_map(sysctl::forwarding_on).try_for_each(|change| self.apply(change))
    }

    fn apply(&mut self, Change { setting, from, to }: Change) -> anyhow::Result<()> {
        let mut originals = self.originals.get().cloned().unwrap_or_default();
        originals.entry(setting.clone()).or_insert(from);
        self.originals.set(originals);
        // Before the change, which a crash would otherwise make permanent. A failure is reported afterwards.
        let _ = self.originals.save();
        sysctl::write(&setting, to)?;
        tracing::info!("set {setting} to {to}");
        Ok(())
    }
}

fn families(node: &NodeState) -> Vec<Family> {
    node.local().pod_cidrs.iter().map(|cidr| Family::of(cidr.addr())).collect()
}

impl Controller for Sysctls {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        let of_host = node.host.devices.version() + node.host.underlay_version();
        of_host + node.local().version() + notified.sysctls.version() + notified.state_files
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        let outcome = self.ensure(cx.node, cx.notified).inspect_err(|_| self.seen = SeenInputs::default());
        let saved = Conditions::with(self.originals.save().err().as_ref().map(not_saved));
        Conditions { progress: required(outcome).progress, ..saved }
    }

    /// The kernel notifies only of forwarding and `rp_filter`.
    fn has_drifted(&mut self, cx: &mut Context, _: usize) -> bool {
        !sysctl::changes(&cx.node.host, &families(cx.node)).is_empty()
    }
}
