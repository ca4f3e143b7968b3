//! The stack that Bootlace is compared with: `ptp` with `host-local` and static routes, or Flannel's layout, and kube-proxy.

use std::fs;

use anyhow::Result;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::network::Location;
use crate::shell::commas;
use crate::wait::each;
use crate::{Family, Lab, Machine, Node, ProxyMode, tools, wait_for};

/// In a node's directory: present once it has the reference pod network.
const INSTALLED: &str = "reference-cni";
const VXLAN_OVERHEAD: u16 = 50;

impl Node<'_> {
    pub fn start_kube_proxy(&self, mode: ProxyMode, flags: &[&str]) -> Result<()> {
        let kubeconfig = "/var/lib/kube-proxy/kubeconfig";
        self.write_kubeconfig(kubeconfig, &self.api_url(), "system:kube-proxy", None)?;
        let pod_ranges = commas(self.lab.spec.families.all().iter().map(|family| family.pod_range()));
        // GOGC is Go's default, so that its memory can be measured. The last two flags keep it from changing
        // settings of the whole host.
        let command = format!(
            "env GOGC=100 kube-proxy --kubeconfig={kubeconfig} --proxy-mode={} --cluster-cidr={pod_ranges} \
             --conntrack-max-per-core=0 --oom-score-adj=0",
            format!("{mode:?}").to_lowercase(),
        );
        self.add_service("kube-proxy", command.split_whitespace().chain(flags.iter().copied()))
    }

    /// Copies a plugin of the CNI project, such as `portmap`, into the node's plugin directory.
    pub fn install_cni_plugin(&self, plugin: &str) -> Result<()> {
        let bin = &self.lab.spec.cni_bin_dir;
        self.sh(&format!("install -D {}/{plugin} {bin}/{plugin}", tools::CNI_PLUGINS)).map(drop)
    }
}

/// Gives every node the reference pod network, and routes to all the others.
pub(crate) fn install(lab: &Lab) -> Result<()> {
    each(&lab.nodes(), |node| {
        let cidrs = wait_for("a pod CIDR", || node.pod_cidrs())?;
        configure(node, &cidrs, json!({"type": "ptp", "mtu": lab.spec.mtu}))?;
        Ok(fs::write(node.dir().join(INSTALLED), serde_json::to_vec(&cidrs)?)?)
    })?;
    each(&lab.nodes(), |node| add_routes(node))
}

/// Lays the IPv4 pod network out as Flannel does, until a reboot: a bridge for new pods, and a VXLAN device with a
/// route, a neighbour and a forwarding entry for each peer.
pub(crate) fn switch_to_vxlan(lab: &Lab) -> Result<()> {
    let mtu = lab.spec.mtu - VXLAN_OVERHEAD;
    let mac = |node: &Node| format!("02:f1:00:00:00:{:02x}", node.number);
    let cidr = |node: &Node| anyhow::Ok(node.pod_cidrs()?[0]);
    each(&lab.nodes(), |node| {
        let (net, own) = (node.net()?, cidr(node)?);
        configure(
            node,
            &[own],
            json!({"type": "bridge", "mtu": mtu, "isGateway": true, "hairpinMode": true}),
        )?;
        net.ip(&format!(
            "link add flannel.1 address {} mtu {mtu} up type vxlan id 1 local {} dev eth0 dstport 8472 nolearning",
            mac(node),
            node.ip(),
        ))?;
        net.ip(&format!("address add {} dev flannel.1", own.addr()))?;
        for peer in lab.nodes().iter().filter(|peer| peer.number != node.number) {
            let (theirs, mac) = (cidr(peer)?, mac(peer));
            net.ip(&format!("neighbour add {} lladdr {mac} dev flannel.1", theirs.addr()))?;
            net.ip(&format!("route replace {theirs} via {} dev flannel.1 onlink", theirs.addr()))?;
            node.sh(&format!("bridge fdb add {mac} dev flannel.1 dst {}", peer.ip()))?;
        }
        Ok(())
    })
}

/// Writes the node's CNI config, with `main` as its first plugin.
fn configure(node: &Node, cidrs: &[IpNet], mut main: Value) -> Result<()> {
    for plugin in main["type"].as_str().into_iter().chain(["host-local", "portmap", "loopback"]) {
        node.install_cni_plugin(plugin)?;
    }
    let ranges: Vec<_> = cidrs.iter().map(|cidr| json!([{"subnet": cidr}])).collect();
    let default = |cidr: &IpNet| json!({"dst": if cidr.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" }});
    let routes: Vec<_> = cidrs.iter().map(default).collect();
    main["ipam"] =
        json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": "/run/cni/ipam"});
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let config = json!({"cniVersion": "1.0.0", "name": "reference", "plugins": [main, portmap]});
    node.write(&format!("{}/10-reference.conflist", node.lab.spec.cni_conf_dir), config.to_string())
}

/// What a boot loses: forwarding, routes and masquerade. Does nothing without the reference pod network.
pub(crate) fn add_routes(machine: &Machine) -> Result<()> {
    if !machine.dir().join(INSTALLED).exists() {
        return Ok(());
    }
    let (lab, net) = (machine.lab, machine.net()?);
    for peer in lab.nodes().iter().filter(|peer| peer.location != machine.location) {
        let Ok(cidrs) = fs::read(peer.dir().join(INSTALLED)) else { continue };
        for cidr in serde_json::from_slice::<Vec<IpNet>>(&cidrs)? {
            let family = Family::of(cidr.addr());
            let route = |via| format!("route replace {cidr} via {via}");
            if lab.spec.routed {
                lab.switch().net()?.ip(&route(peer.ip_in(family)))?;
                net.ip(&route(Location::Switch.address(family)))?;
            } else {
                net.ip(&route(peer.ip_in(family)))?;
            }
        }
    }
    net.sysctl("ipv4/ip_forward", "1")?;
    net.sysctl("ipv6/conf/all/forwarding", "1")?;
    let (v4, v6) = (Family::V4.pod_range(), Family::V6.pod_range());
    net.nft(&format!(
        "add table inet reference; flush table inet reference; \
         add chain inet reference leaving {{ type nat hook postrouting priority 101; }}; \
         add rule inet reference leaving ip saddr {v4} ip daddr != {v4} masquerade; \
         add rule inet reference leaving ip6 saddr {v6} ip6 daddr != {v6} masquerade"
    ))
    .map(drop)
}
