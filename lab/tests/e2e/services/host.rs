//! Other software on the node undoes Bootlace's work, or stands in its way.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Families, Family, Lab, Node, PORT, Run, Transport, items, wait_for, within};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Type};

use super::fixture::Site;
use super::probe::served;
use super::{Check, addresses, checks, concurrently, conformance, pair};
use crate::support::{await_failing_status, declare_network_unavailable, link, own_cluster};

const RESTORED_WITHIN: Duration = Duration::from_secs(2);

pub const DISTURBANCES: &[Check] = checks![
    whatever_is_removed_is_back_within_two_seconds,
    strict_reverse_path_filters_break_nothing,
    a_forward_policy_of_drop_breaks_nothing,
    udev_has_no_reason_to_change_a_mac_address,
    a_firewall_can_ban_a_client_of_another_nodes_pod,
];

/// One check for each path through a node.
pub const EVERY_PATH: &[Check] = checks![
    conformance::pods_and_nodes_reach_pods,
    addresses::pods_leave_the_cluster_with_their_nodes_address,
    addresses::a_load_balancer_address_is_served,
    addresses::a_service_without_backends_refuses_at_once,
];

/// What Bootlace keeps up on a node. Its routes are those with metric 8472.
fn installation(node: &Node) -> Result<String> {
    node.sh("ip -4 route show metric 8472 | sort; ip -6 route show metric 8472 | sort
         ip -brief address show up scope global | sort
         nft --stateless list table inet bootlace
         cd /proc/sys/net; grep . ipv4/ip_forward ipv6/conf/all/forwarding ipv4/conf/lace_host/rp_filter")
}

fn whatever_is_removed_is_back_within_two_seconds(site: Site) -> Result<()> {
    let node = site.lab.node(1);
    let mut damage = vec![
        "ip -4 route flush metric 8472; ip -6 route flush metric 8472",
        "nft flush ruleset",
        "ip link delete lace_host",
        "ip link set lace_host down",
    ];
    if link(&node.net()?, "lace_vxlan").is_ok() {
        damage.extend(["ip link delete lace_vxlan", "ip link set lace_vxlan down"]);
    }
    damage.extend(site.sites().map(|site| match site.family {
        Family::V4 => "cd /proc/sys/net/ipv4; echo 0 > ip_forward; echo 1 > conf/lace_host/rp_filter",
        Family::V6 => "echo 0 > /proc/sys/net/ipv6/conf/all/forwarding",
    }));

    let intact = installation(&node)?;
    for script in damage {
        node.sh(script)?;
        within(RESTORED_WITHIN, &format!("the repair of `{script}`"), || {
            let found = installation(&node)?;
            ensure!(found == intact, "it was\n{intact}\nand is\n{found}");
            Ok(())
        })?;
    }
    concurrently(&site, EVERY_PATH)?;

    // systemd-networkd leaves only such routes alone.
    let routes: Value = serde_json::from_str(&node.sh("ip -json route show table all metric 8472")?)?;
    ensure!(
        !items(&routes).is_empty() && items(&routes).iter().all(|route| route["protocol"] == "kernel"),
        "{routes}"
    );
    Ok(())
}

fn strict_reverse_path_filters_break_nothing(site: Site) -> Result<()> {
    for node in site.lab.nodes() {
        node.sh("for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 1 > $filter; done")?;
    }
    concurrently(&site, EVERY_PATH)
}

/// Without a firewall such connections bypass the host's stack, which shows in their source port.
fn a_firewall_can_ban_a_client_of_another_nodes_pod(site: Site) -> Result<()> {
    const FIRST_KERNEL_NAT_PORT: u16 = 32_768;
    let (node, target) =
        (site.lab.node(1), site.service(json!({"type": "NodePort"}), &[&site.far])?.node_port(1));
    let ask = || site.outside.net.ask(Transport::Tcp, target);
    let rule = format!("FORWARD -s {} -p tcp -j REJECT --reject-with tcp-reset", site.outside_ip());
    let iptables = if site.family == Family::V4 { "iptables" } else { "ip6tables" };
    node.sh("for it in iptables-nft ip6tables-nft; do $it -P FORWARD ACCEPT; $it -F FORWARD; done")?;
    // A table of iptables-legacy cannot be removed, so that comes last.
    for program in ["nft", "legacy"].map(|backend| format!("{iptables}-{backend}")) {
        wait_for("the shortcut", || {
            ensure!(ask()?.client.port() < FIRST_KERNEL_NAT_PORT);
            Ok(())
        })?;
        node.sh(&format!("{program} -A {rule}"))?;
        wait_for(&format!("the ban by {program}"), || {
            ensure!(ask().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused));
            Ok(())
        })?;
        node.sh(&format!("{program} -D {rule}"))?;
    }
    Ok(())
}

fn a_forward_policy_of_drop_breaks_nothing(site: Site) -> Result<()> {
    for node in site.lab.nodes() {
        node.sh("iptables-nft -P FORWARD DROP; ip6tables-nft -P FORWARD DROP")?;
        for save in ["iptables-nft-save", "ip6tables-nft-save"] {
            within(RESTORED_WITHIN, &format!("{save} to show our rules"), || {
                let rules = node.command(save)?.outcome()?;
                ensure!(
                    rules.stdout.contains("-A FORWARD -i lace+") && rules.stderr.is_empty(),
                    "{}",
                    rules.text()
                );
                Ok(())
            })?;
        }
    }
    concurrently(&site, EVERY_PATH)?;
    // What `iptables-save` wrote can be restored, as at a reboot with iptables-persistent.
    site.lab.node(1).sh("iptables-nft-save | iptables-nft-restore --test").map(drop)
}

/// Kubespray's cache listens on a dummy device. Here the address is on a bridge, which every kernel has.
pub fn a_link_local_dns_cache_on_the_node_is_reached(site: Site) -> Result<()> {
    let cache = IpAddr::from([169, 254, 25, 10]);
    let node = site.lab.node(1);
    node.sh(&format!("ip link add nodelocaldns type bridge; ip address add {cache} dev nodelocaldns"))?;
    node.add_service("cache", ["lab-helper", "serve", "cache", &PORT.to_string()])?;
    served(&site.pods(), (cache, PORT).into(), &["cache"])
}

/// `MACAddressPolicy=persistent` replaces an address that the kernel made up, and keeps one that was set.
fn udev_has_no_reason_to_change_a_mac_address(site: Site) -> Result<()> {
    const SET_BY_USERSPACE: &str = "3";
    // No frame is ever addressed to `lace_idle`.
    let origins = site.lab.node(1).sh("grep . /sys/class/net/lace*/addr_assign_type | grep -v lace_idle")?;
    ensure!(
        origins.lines().count() > 2 && origins.lines().all(|line| line.ends_with(SET_BY_USERSPACE)),
        "{origins}"
    );
    Ok(())
}

/// From before Bootlace is installed until after it is removed.
#[test]
fn a_node_keeps_what_others_set_and_is_left_as_it_was() -> Result<()> {
    own_cluster(pair(Families::Dual), |lab| {
        let node = lab.node(2);
        node.sh("ip -6 route delete default; iptables-nft -P FORWARD DROP")?;
        advertise_router(lab, true)?;
        let before = everything_on(&node)?;

        lab.install(&json!({}))?;
        lab.await_healthy()?;
        let [pod] = lab.servers_on("web", [2])?;
        ensure!(has_advertised_route(&node)?, "turning forwarding on cost the node its default route");
        advertise_router(lab, false)?;
        advertise_router(lab, true)?;
        a_firewall_is_opened_or_else_fails_status(lab)?;
        let verdict = declare_network_unavailable(lab, &node)?;
        pod.delete()?;
        ensure!(node.condition("NetworkUnavailable")? == verdict, "the agent fights the cloud controller");

        lab.uninstall()?;
        node.bootlace()?.arg("cleanup").read()?;
        ensure!(
            node.condition("NetworkUnavailable")? == verdict,
            "cleanup removed the cloud controller's condition"
        );
        let other = lab.node(1);
        ensure!(other.condition("NetworkUnavailable")?["reason"] == "BootlaceIsUp");
        other.bootlace()?.arg("cleanup").read()?;
        ensure!(
            !other.sh("iptables-legacy -S")?.contains("bootlace"),
            "cleanup left rules in iptables-legacy"
        );
        let conditions = other.object()?["status"]["conditions"].to_string();
        ensure!(conditions.contains("Ready") && !conditions.contains("NetworkUnavailable"), "{conditions}");
        let after = everything_on(&node)?;
        let only_in = |one: &str, other: &str| -> Vec<String> {
            one.lines().filter(|line| !other.lines().any(|it| it == *line)).map(String::from).collect()
        };
        let (lost, left) = (only_in(&before, &after), only_in(&after, &before));
        ensure!(lost.is_empty() && left.is_empty(), "cleanup lost {lost:#?}\nand left {left:#?}");
        Ok(())
    })
}

fn everything_on(node: &Node) -> Result<String> {
    node.sh("ip -brief link; ip -brief address; ip rule; tc qdisc
         ip route show table all | sed 's/ expires [0-9]*sec//'
         nft --stateless list ruleset
         grep -rs . /proc/sys/net/ipv4/conf /proc/sys/net/ipv6/conf /proc/sys/net/netfilter/*liberal /proc/sys/net/netfilter/*close_wait || true
         find /opt/cni/bin /etc/cni/net.d /sys/fs/bpf
         ls -d /run/bootlace /var/lib/bootlace 2>/dev/null || true")
}

fn has_advertised_route(node: &Node) -> Result<bool> {
    Ok(node.net()?.ip("-6 route show default")?.contains("proto ra"))
}

/// Offers the gateway to n2 as its default router, or withdraws it, until n2 has acted on it.
fn advertise_router(lab: &Lab, offered: bool) -> Result<()> {
    let switch = lab.switch().net()?;
    let bridge = link(&switch, "br0")?["ifindex"].as_u64().context("no index")?;
    let socket = switch.socket(Domain::IPV6, Type::RAW, Protocol::ICMPV6)?;
    socket.set_multicast_hops_v6(255)?;
    let all_nodes: SocketAddr = format!("[ff02::1%{bridge}]:0").parse()?;
    let [high, low] = if offered { 1800_u16 } else { 0 }.to_be_bytes();
    wait_for("n2 to act on a router advertisement", || {
        socket.send_to(&[134, 0, 0, 0, 64, 0, high, low, 0, 0, 0, 0, 0, 0, 0, 0], &all_nodes.into())?;
        ensure!(has_advertised_route(&lab.node(2))? == offered);
        Ok(())
    })
}

fn a_firewall_is_opened_or_else_fails_status(lab: &Lab) -> Result<()> {
    let node = lab.node(1);
    node.sh("iptables-legacy -P FORWARD DROP")?;
    wait_for("our rules in iptables-legacy", || node.sh("iptables-legacy -S | grep 'bootlace: to pods'"))?;
    node.net()?.nft(
        "add table ip6 own; add chain ip6 own last { type filter hook forward priority 0; policy drop; }",
    )?;
    await_failing_status(|| lab.bootlace(), &[], &["firewall", "nft 'insert rule ip6 own last"])?;
    node.net()?.nft("delete table ip6 own")?;
    lab.await_healthy()
}
