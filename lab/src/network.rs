//! The lab's network: one switch, which is also the gateway to one host that stands for the internet.
//!
//! The gateway knows no pod or Service range, and drops without a word what it cannot route.

use std::net::IpAddr;

use anyhow::Result;

use crate::{Family, Lab, Machine, Netns, reference, shape};

const GATEWAY: u8 = 254;

/// A machine's place on the network.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Location {
    Switch,
    Lan(u8),
    Internet,
}

impl Location {
    pub fn address(self, family: Family) -> IpAddr {
        match self {
            Self::Switch => family.lan(GATEWAY),
            Self::Lan(host) => family.lan(host),
            Self::Internet => family.internet(10),
        }
    }

    fn gateway(self, family: Family) -> IpAddr {
        if self == Self::Internet { family.internet(GATEWAY) } else { family.lan(GATEWAY) }
    }

    /// Fixed, so that neighbours' caches hold over a reboot.
    fn mac(self) -> String {
        match self {
            Self::Switch => format!("02:00:00:00:00:{GATEWAY:02x}"),
            Self::Lan(host) => format!("02:00:00:00:00:{host:02x}"),
            Self::Internet => "02:00:00:00:01:00".into(),
        }
    }
}

/// The switch. Its bridge is `br0`, and each port is named after the machine on it.
pub struct Wire<'a> {
    pub(crate) lab: &'a Lab,
}

impl Wire<'_> {
    /// Drops the frames that match an nftables expression, such as `udp dport 8472`.
    pub fn block(&self, expression: &str) -> Result<()> {
        self.net()?.nft(&format!("add rule bridge faults arriving {expression} drop")).map(drop)
    }

    /// Stops all traffic between two groups of machines. Both still reach everyone else.
    pub fn partition(&self, one: &[&Machine], other: &[&Machine]) -> Result<()> {
        let net = self.net()?;
        for (from, to) in one.iter().flat_map(|&a| other.iter().flat_map(move |&b| [(a, b), (b, a)])) {
            net.nft(&format!(
                "add rule bridge faults crossing iifname {} oifname {} drop",
                from.name, to.name
            ))?;
            for &family in self.lab.spec.families.all() {
                let header = if family == Family::V4 { "ip" } else { "ip6" };
                self.block(&format!("iifname {} {header} daddr {}", from.name, to.ip_in(family)))?;
            }
        }
        Ok(())
    }

    /// Ends every block and partition.
    pub fn heal(&self) -> Result<()> {
        self.net()?.nft("flush table bridge faults").map(drop)
    }

    pub(crate) fn connect(&self, machine: &Machine) -> Result<()> {
        let (spec, location, name) = (&self.lab.spec, machine.location, &machine.name);
        let (switch, net, mtu) = (self.net()?, machine.net()?, spec.mtu);
        // A new namespace inherits these from the host, and a test must not depend on the host.
        for (sysctl, value) in [
            ("ipv4/ip_forward", "0"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "2"),
            ("ipv6/conf/all/forwarding", "0"),
        ] {
            net.sysctl(sysctl, value)?;
        }
        net.ip("link set lo up")?;
        if location == Location::Switch {
            return self.build_switch();
        }

        let (mac, pid) = (location.mac(), machine.pid()?);
        switch.ip(&format!(
            "link add name {name} mtu {mtu} type veth peer name eth0 address {mac} mtu {mtu} netns {pid}"
        ))?;
        let routed = spec.routed && location != Location::Internet;
        if location == Location::Internet {
            self.bring_up(&switch, name, |family| location.gateway(family), false)?;
        } else {
            switch.ip(&format!("link set dev {name} master br0 up"))?;
        }
        if routed {
            switch.ip(&format!("link set dev {name} type bridge_slave isolated on"))?;
            net.sysctl("ipv6/conf/eth0/accept_redirects", "0")?;
        }
        self.bring_up(&net, "eth0", |family| location.address(family), routed)?;
        for &family in spec.families.all() {
            let gateway = location.gateway(family);
            if routed {
                net.ip(&format!("route add {gateway} dev eth0"))?;
            }
            net.ip(&format!("route add default via {gateway} dev eth0"))?;
        }
        self.shape(machine)?;
        reference::add_routes(machine)
    }

    fn shape(&self, machine: &Machine) -> Result<()> {
        let spec = &self.lab.spec;
        let Location::Lan(host @ ..100) = machine.location else { return Ok(()) };
        if spec.shapes.is_empty() {
            return Ok(());
        }
        for card in spec.shapes.iter().filter_map(|shape| shape.card()) {
            let (port, mtu, pid) = (format!("{}-{card}", machine.name), spec.mtu, machine.pid()?);
            self.net()?.ip(&format!(
                "link add {port} up master br0 mtu {mtu} type veth peer name {card} mtu {mtu} netns {pid}"
            ))?;
            machine.net()?.ip(&format!("link set {card} up"))?;
        }
        machine.sh(&shape::script(spec, host, GATEWAY)).map(drop)
    }

    pub(crate) fn disconnect(&self, machine: &Machine) -> Result<()> {
        self.net()?.ip(&format!("link delete dev {}", machine.name)).map(drop)
    }

    fn build_switch(&self) -> Result<()> {
        let net = self.net()?;
        for (sysctl, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/all/forwarding", "1"),
        ] {
            net.sysctl(sysctl, value)?;
        }
        for sysctl in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            // They exist only with br_netfilter loaded, and matter only then.
            let _ = net.sysctl(sysctl, "0");
        }
        let (mac, mtu) = (Location::Switch.mac(), self.lab.spec.mtu);
        net.ip(&format!("link add br0 address {mac} mtu {mtu} type bridge mcast_snooping 0"))?;
        self.bring_up(&net, "br0", |family| Location::Switch.address(family), false)?;
        net.ip("-4 route add blackhole default")?;
        net.ip("-6 route add blackhole default")?;
        net.nft(
            "add table bridge faults; \
             add chain bridge faults arriving { type filter hook prerouting priority 0; }; \
             add chain bridge faults crossing { type filter hook forward priority 0; }",
        )
        .map(drop)
    }

    fn bring_up(
        &self,
        net: &Netns,
        device: &str,
        address: impl Fn(Family) -> IpAddr,
        alone: bool,
    ) -> Result<()> {
        net.sysctl(&format!("ipv6/conf/{device}/accept_dad"), "0")?;
        for &family in self.lab.spec.families.all() {
            let (v4_length, v6_length) = if alone { (32, 128) } else { (24, 64) };
            net.ip(&format!(
                "address add {} dev {device} nodad",
                family.network(address(family), v4_length, v6_length)
            ))?;
        }
        net.ip(&format!("link set dev {device} up")).map(drop)
    }

    fn net(&self) -> Result<Netns> {
        self.lab.switch().net()
    }
}
