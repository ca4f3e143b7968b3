//! The chains and rules of `table inet bootlace`.
//!
//! The programs ask for source NAT or a refusal in the packet mark, which belongs to everyone. So no request is
//! taken from a host socket's packet, and a request survives whatever others do to marks in PREROUTING.

use bootlace_model::host::{DEVICE_PREFIX, HOST_DEVICE, VXLAN_DEVICE, WIREGUARD_DEVICE};
use bootlace_model::net::{Family, Protocol, gateway_ip};
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::InetHookNumber;

use super::expr::*;
use crate::layout::{
    FIRST_KERNEL_NAT_PORT, MARK_BITS, MARK_MASQUERADE, MARK_REJECT, MARK_SEEN, MARK_SNAT_TO_GATEWAY,
    PROBE_PORT,
};

/// On either side of iptables' PREROUTING chains, which lie from -300 to -100.
const BEFORE_RAW: i32 = -390;
const AFTER_DESTINATION_NAT: i32 = 300;
/// Just ahead of iptables' own chains, at 0 and 100.
const BEFORE_FILTER: i32 = -10;
const BEFORE_SOURCE_NAT: i32 = 90;
const AFTER_EVERY_FILTER: i32 = 10_000;

/// Of the probe that tests the host's firewall. It goes to the discard service.
pub const PROBE_PORTS: (u16, u16) = (PROBE_PORT as u16, 9);
pub const PROBES_SENT: &str = "count our probes before the firewall";
pub const PROBES_PASSED: &str = "count our probes after the firewall";

/// The upper half of a packet's priority while that holds a request.
const TAG: u32 = 0x1ace_0000;
/// The whole mark of a packet to refuse, so that no other program's mark is taken for it.
const REFUSED: u32 = TAG | MARK_REJECT;
const FIRST_PORT: u16 = FIRST_KERNEL_NAT_PORT as u16;

/// With its comment.
pub type Rule = (String, Expr);

pub struct Chain {
    pub name: &'static str,
    pub kind: &'static str,
    pub hook: InetHookNumber,
    pub priority: i32,
    pub rules: Vec<Rule>,
}

pub fn rule<const N: usize>(comment: impl Into<String>, parts: [Expr; N]) -> Rule {
    (comment.into(), parts.concat())
}

pub fn chains(pod_cidrs: &[IpNet]) -> [Chain; 6] {
    let save = rule(
        "keep our request while others change the mark",
        [mark_is_not(MARK_BITS, 0), came_from_a_device(true), copy_mark_to_priority(MARK_BITS, TAG)],
    );
    let refusals = vec![
        rule(
            "refuse TCP for a Service",
            [mark_is(!0, REFUSED), is_protocol(Protocol::Tcp), reject_with_reset()],
        ),
        rule("refuse the rest", [mark_is(!0, REFUSED), reject_as_unreachable()]),
    ];
    let replies = rule(
        "mark our connections for FORWARD",
        [connection_has_mark(MARK_MASQUERADE), set_mark(MARK_MASQUERADE, MARK_MASQUERADE)],
    );
    let is_probe =
        [is_protocol(Protocol::Udp), ports_are(PROBE_PORTS.0, PROBE_PORTS.1), comes_from_device(HOST_DEVICE)]
            .concat();
    let (sent, passed) =
        (rule(PROBES_SENT, [is_probe.clone(), count()]), rule(PROBES_PASSED, [is_probe, count(), discard()]));
    let filter = |name, hook, priority, rules| Chain { name, kind: "filter", hook, priority, rules };
    [
        filter("save", InetHookNumber::PreRouting, BEFORE_RAW, vec![save]),
        filter("restore", InetHookNumber::PreRouting, AFTER_DESTINATION_NAT, restore_rules()),
        filter("input", InetHookNumber::LocalIn, BEFORE_FILTER, refusals.clone()),
        filter("forward", InetHookNumber::Forward, BEFORE_FILTER, [refusals, vec![replies, sent]].concat()),
        filter("forwarded", InetHookNumber::Forward, AFTER_EVERY_FILTER, vec![passed]),
        Chain {
            name: "postrouting",
            kind: "nat",
            hook: InetHookNumber::PostRouting,
            priority: BEFORE_SOURCE_NAT,
            rules: [gateway_rules(pod_cidrs), masquerade_rules(pod_cidrs)].concat(),
        },
    ]
}

fn restore_rules() -> Vec<Rule> {
    let mut rules = vec![rule("it has no request", [priority_is_not(!MARK_BITS, TAG), accept()])];
    // Every packet of a connection passes here, so the usual requests come first.
    for request in [MARK_MASQUERADE, MARK_SNAT_TO_GATEWAY, MARK_SEEN, MARK_MASQUERADE | MARK_SEEN] {
        rules.push(rule(
            format!("restore {request:#x}"),
            [priority_is(TAG | request), set_mark(MARK_BITS, request), clear_priority(), accept()],
        ));
    }
    rules.push(rule("it is to be refused", [priority_is(TAG | MARK_REJECT), set_mark(!0, REFUSED)]));
    rules.push(rule("give the priority back", [clear_priority()]));
    rules
}

fn gateway_rules(pod_cidrs: &[IpNet]) -> Vec<Rule> {
    let is_requested = [mark_is(MARK_BITS, MARK_SNAT_TO_GATEWAY), came_from_a_device(true)].concat();
    let mut rules = Vec::new();
    for cidr in pod_cidrs {
        let gateway = gateway_ip(cidr);
        let (family, from_gateway) = (is_family(Family::of(gateway)), source_nat(gateway, FIRST_PORT));
        rules.push(rule(
            format!("a backend elsewhere answers to {gateway}"),
            [
                is_requested.clone(),
                family.clone(),
                add_connection_mark(MARK_MASQUERADE),
                from_gateway.clone(),
            ],
        ));
        rules.extend([VXLAN_DEVICE, WIREGUARD_DEVICE].map(|tunnel| {
            rule(
                format!("{tunnel} carries only {cidr}"),
                [goes_to_device(tunnel), family.clone(), source_is_outside(*cidr), from_gateway.clone()],
            )
        }));
    }
    rules
}

fn masquerade_rules(pod_cidrs: &[IpNet]) -> Vec<Rule> {
    let mut rules = vec![
        rule("no request to masquerade", [mark_is_not(MARK_BITS & !MARK_SEEN, MARK_MASQUERADE), accept()]),
        rule("a host socket's mark is its own", [came_from_a_device(false), accept()]),
        rule("kube-proxy may have turned it back to a pod", [goes_to_device(DEVICE_PREFIX), accept()]),
    ];
    rules.extend(pod_cidrs.iter().map(|cidr| {
        let family = is_family(Family::of(cidr.addr()));
        rule(
            format!("neither translated nor from {cidr}"),
            [mark_is(MARK_SEEN, 0), family, source_is_outside(*cidr), accept()],
        )
    }));
    rules.push(rule("remember our connections", [add_connection_mark(MARK_MASQUERADE)]));
    rules.extend([Protocol::Tcp, Protocol::Udp].map(|protocol| {
        rule(
            format!("keep a chosen {protocol} port"),
            [is_protocol(protocol), source_port_is_below(FIRST_PORT), masquerade()],
        )
    }));
    rules.push(rule("masquerade", [masquerade_from(FIRST_PORT)]));
    rules
}
