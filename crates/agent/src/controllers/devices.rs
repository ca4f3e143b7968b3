//! Creates the node's own devices. A new tunnel stays down until it has its programs.

use bootlace_model::net::gateway_ip;
use bootlace_model::node::{Conditions, NodeState};
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, required};
use super::wireguard;
use crate::notifications::Notified;

pub struct Devices;

impl Controller for Devices {
    fn inputs(&self, node: &NodeState, _: &Notified) -> Version {
        let of_plan = node.network.pod_mtu.version() + node.network.uses_wireguard.version();
        of_plan + node.settings.version() + node.local().version() + node.host.shared_devices_version()
    }

    fn reconcile(&mut self, Context { node, network, .. }: &mut Context) -> Conditions {
        let (host, settings, mtu) = (&node.host, &node.settings, *node.network.pod_mtu);
        let gateway_ips: Vec<_> = node.local().pod_cidrs.iter().map(gateway_ip).collect();
        let host_device = network.ensure_host_device(host, &gateway_ips).map(drop);
        let vxlan = settings.uses_vxlan().then(|| network.ensure_tunnel(host, settings.tunnel_port, mtu));
        let wireguard = node.network.uses_wireguard.then(|| network.ensure_wireguard(host, mtu));
        match host_device.and(vxlan.transpose()) {
            Ok(_) => wireguard::conditions(settings, wireguard.transpose().map(drop)),
            Err(error) => required(Err(error)),
        }
    }
}
