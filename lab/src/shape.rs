//! What real hosts have beyond one card with one address. Shapes compose, and come back after a reboot.

use crate::spec::{Family, Shape, Spec};

impl Shape {
    /// The further card that it needs, plugged into the nodes' network.
    pub(crate) fn card(self) -> Option<&'static str> {
        match self {
            Self::Ecmp => Some("eth1"),
            Self::SecondCard => Some("eth2"),
            _ => None,
        }
    }
}

/// Makes a plain node into one of the spec's shapes. `gateway` and `host` are numbers on the nodes' network.
pub(crate) fn script(spec: &Spec, host: u8, gateway: u8) -> String {
    let has = |shape| spec.shapes.contains(&shape);
    let card = if has(Shape::Bridge) { "br0" } else { "eth0" };
    let mut lines = Vec::new();
    if has(Shape::Bridge) {
        // With br_netfilter, kube-proxy reaches no backend by the port that its client came in by.
        lines.push(
            "ip link add br0 address $(cat /sys/class/net/eth0/address) type bridge
             for call in /proc/sys/net/bridge/bridge-nf-call-*; do echo 0 > $call; done
             echo 0 > /proc/sys/net/ipv6/conf/br0/accept_dad; ip link set br0 up; ip link set eth0 master br0"
                .into(),
        );
    }
    lines.push("ip address flush dev eth0 scope global; ip -6 route flush default".into());
    let table = if has(Shape::PolicyRouting) { "100" } else { "main" };
    for &family in spec.families.all() {
        let (address, gateway) = (family.lan(host), family.lan(gateway));
        let (subnet, ip) =
            (family.network(address, 24, 64), if family == Family::V4 { "ip -4" } else { "ip -6" });
        lines.push(if has(Shape::Ecmp) && family == Family::V4 {
            let (own, subnet) = (format!("src {address}"), subnet.trunc());
            format!(
                "ip address add {address} dev lo; ip route add {subnet} {own} scope link nexthop dev {card} nexthop dev eth1
                 ip route add default table {table} {own} nexthop via {gateway} dev {card} onlink nexthop via {gateway} dev eth1 onlink"
            )
        } else {
            format!("ip address add {subnet} dev {card} nodad; {ip} route add default via {gateway} table {table}")
        });
        if has(Shape::PolicyRouting) {
            lines.push(format!("{ip} rule add priority 40000 lookup 100"));
        }
        if has(Shape::Firewall) {
            lines.extend(firewall(family, spec.reference_cni));
        }
    }
    if has(Shape::SecondCard) {
        lines.push(format!(
            "echo 1 > /proc/sys/net/ipv4/conf/eth2/arp_ignore; ip address add 172.31.0.{host}/24 dev eth2
             ip route add default dev eth2 table 101; ip rule add from 172.31.0.{host} priority 100 lookup 101"
        ));
    }
    if has(Shape::Marks) {
        lines.push(
            "nft 'add table inet vpn; add chain inet vpn in { type filter hook prerouting priority -150; }
                  add rule inet vpn in meta mark set ct mark'"
                .into(),
        );
    }
    if has(Shape::StrictRpFilter) {
        lines.push("for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 1 > $filter; done".into());
    }
    // On a card with no address even a loose filter is strict, and the reference routes pods by one card alone.
    if has(Shape::Ecmp) && spec.reference_cni {
        lines.push("for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $filter; done".into());
    }
    lines.join("\n")
}

/// The reference's pod network opens no firewall, so it gets the rules that flannel would add.
fn firewall(family: Family, admits_pods: bool) -> impl Iterator<Item = String> {
    let (program, pods) =
        (if family == Family::V4 { "iptables-nft" } else { "ip6tables-nft" }, family.pod_range());
    let admitted = [format!("-s {pods}"), format!("-d {pods}"), "-m conntrack --ctstate DNAT".into()];
    let admitted =
        admitted.into_iter().filter(move |_| admits_pods).map(|condition| condition + " -j ACCEPT");
    admitted.chain(["-j REJECT".into()]).map(move |rule| format!("{program} -A FORWARD {rule}"))
}
