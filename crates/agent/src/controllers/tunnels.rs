//! Opens the VXLAN device once it has its programs, and deletes the tunnels that are out of use.

use bootlace_model::host::{VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, required};
use crate::notifications::Notified;

pub struct Tunnels;

impl Controller for Tunnels {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        node.tunnels_version()
    }

    fn reconcile(&mut self, cx: &mut Context) -> Conditions {
        required(ensure(cx))
    }
}

fn ensure(Context { node, network, .. }: &mut Context) -> anyhow::Result<()> {
    let in_use = node.tunnels();
    for (name, index) in [(VXLAN_DEVICE, in_use.vxlan), (WIREGUARD_DEVICE, in_use.wireguard)] {
        if index.is_none() && node.host.device(name).is_some() {
            network.delete_device(name)?;
        }
    }
    if in_use.vxlan.and_then(|index| node.host.devices.get(&index)).is_some_and(|device| !device.up) {
        network.open_tunnel(node.settings.tunnel_port)?;
    }
    Ok(())
}
