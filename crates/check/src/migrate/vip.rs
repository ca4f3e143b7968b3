//! kube-vip's address for the control plane.

use std::net::IpAddr;

use super::sheet::Fate::{self, Becomes, Loses};
use super::sheet::{Migration, flag, number, place, text};
use crate::plan::{Plan, Runs, Vip};
use crate::platform::Platform;
use crate::setting::{Lookup, Parse};
use crate::value::Value;

const FATES: &[(&str, Fate)] = &[
    ("address", Becomes("vip.address", |address| Some(IpAddr::parse(address)?.to_string().into()))),
    ("vip_interface", Becomes("vip.interface", text)),
    ("port", Becomes("vip.apiServerPort", number)),
    ("lb_enable", Becomes("vip.balance", flag)),
    ("vip_ddns", Loses("The VIP is not taken from DHCP")),
    ("enable_upnp", Loses("No port is opened by UPnP")),
    ("vip_routingtable", Loses("Addresses are not written to a routing table for another daemon")),
    ("vip_wireguard", Loses("Addresses are not announced through WireGuard")),
    ("annotation", Loses("BGP peers are not read from the nodes' annotations")),
];

/// Elections, leases and logs; and what the load balancer's reader has taken.
fn is_inert(name: &str, _: &Value) -> bool {
    let name = name.trim_start_matches("kube_vip_").trim_start_matches("rke2_kubevip_");
    let words = "lease election renew retry log nodename namespace arp subnet cidr prometheus dns_mode dhcp_mode _enable enabled cp_detect kubernetes_ k8s_ address \
             bgp_as bgp_peer bgp_router bgp_multihop bgp_hold bgp_keepalive lb_class lb_port lb_fwdmethod servicesinterface range-global image version metrics";
    words.split_whitespace().any(|word| name.to_ascii_lowercase().contains(word))
}

pub fn migrate(sheet: &mut Migration, plan: &Plan, vip: &Vip) {
    let mut values = vip.values.clone();
    let get = |name: &str| vip.values.lookup(name).get().and_then(Value::text).map(str::to_owned);
    let is_on = |name: &str| vip.values.lookup(name).get().and_then(Value::flag) == Some(true);
    let own = ["address", "vip_address", "vip_interface", "port", "lb_enable"];
    // Where kubelets dial the VIP, only a static pod survives a full reboot.
    let is_dialled =
        matches!(vip.runs, Runs::OnHost) || plan.endpoint.get().is_some_and(|endpoint| vip.holds(endpoint));
    match vip.address.get().map(|address| &address.host) {
        Some(host) if is_dialled && matches!(plan.platform, Platform::Kubeadm | Platform::Kubespray) => {
            let mut command = format!("bootlace vip manifest --address {host}");
            command.extend(get("vip_interface").map(|name| format!(" --interface {name}")));
            command.extend(
                get("port")
                    .filter(|port| port != "6443")
                    .map(|port| format!(" --health https://127.0.0.1:{port}/readyz")),
            );
            command.extend(is_on("lb_enable").then_some(" --balance"));
            if is_on("bgp_enable") {
                command
                    .extend(plan.balancer.peers.last().map(|peer| format!(" --bgp-asn {}", peer.local_asn)));
                command.extend(plan.balancer.peers.iter().filter_map(|peer| {
                    Some(format!(
                        " --bgp-peer {},asn={}",
                        peer.fields.get("address")?.as_str()?,
                        peer.fields.get("asn")?
                    ))
                }));
            }
            sheet.steps.push(format!(
                "Kubelets dial the VIP{}, so replace kube-vip with the static pod of `{command}`.",
                place(&vip.address.origin)
            ));
            sheet.settle(&values, &own);
        }
        Some(host) if sheet.values["vip"]["address"].as_str().is_some_and(|first| first != host) => {
            sheet.losses.push(format!(
                "Bootlace's chart holds one VIP, so {host}{} is left out.",
                place(&vip.address.origin)
            ));
            sheet.settle(&values, &own);
        }
        Some(host) => {
            values.pass("address", vip.address.map(|_| Value::string(host, &vip.address.origin)));
            sheet.settle(&values, &["vip_address"]);
            if is_on("bgp_enable") {
                *sheet.slot("vip.announce") = "bgp".into();
            }
        }
        None => {
            sheet.steps.extend(vip.address.is_unknown().then(|| {
                format!("Set `vip.address` yourself: kube-vip's{} is not known.", place(&vip.address.origin))
            }));
            sheet.settle(&values, &own);
        }
    }
    sheet.translate("kube-vip", &values, FATES, is_inert);
}
