//! The host's own netfilter rules. These tests need `nft` and iptables, which the guest lacks.

use std::io::ErrorKind;

use bootlace_datapath::nft::{ForwardingProbe, Nftables, Traffic, iptables_legacy};
use bootlace_model::firewall::forwarding_blocked;
use bootlace_model::net::Family;
use bootlace_model::net::Protocol::{Tcp, Udp};
use bootlace_model::settings::RoutingMode::{Native, Tunnel};

use crate::fixture::addresses::*;
use crate::fixture::cluster::{Cluster, Link};
use crate::fixture::conversation::dial;
use crate::fixture::namespace::Namespace;
use crate::snat::{bypasses_the_stack, through_the_host};
use crate::traffic::Access::{Direct, NodePort};
use crate::traffic::{assert_every_path_works, converse};

#[test]
fn every_path_works_while_the_host_overwrites_marks() {
    let mut cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    for node in [HOST, FAR_HOST] {
        cluster.namespace_of(node).run(
            "nft 'add table inet vpn; add chain inet vpn in { type filter hook prerouting priority -150; }; \
             add rule inet vpn in meta mark set ct mark'",
        );
    }
    assert_every_path_works(&mut cluster, Udp);

    // A refusal is a request too.
    cluster.serve(Family::V4, Tcp, at(CLUSTER_IP, 80), &[]);
    let refused = dial(cluster.namespace_of(POD), Tcp, at(CLUSTER_IP, 80).into());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn pod_traffic_passes_a_closing_refusal_and_nothing_else_does() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    let rules = |host: &Namespace| host.run("iptables-nft -S FORWARD");
    for closing in [
        "-A FORWARD -j REJECT --reject-with icmp-host-prohibited",
        "-A FORWARD -m comment --comment last -j DROP",
        "-P FORWARD DROP",
    ] {
        let host = cluster.namespace_of(HOST);
        host.run(&format!(
            "iptables-nft -F FORWARD; iptables-nft -A FORWARD -d 203.0.113.1 -j DROP; iptables-nft {closing}"
        ));
        let open = || host.enter(|| Nftables::open().unwrap().open_forward_chains().unwrap().has_changed);
        assert!(open() && !open());

        let before = rules(host);
        host.run("iptables-nft-save | iptables-nft-restore");
        assert!(!open(), "its own rules were not recognised after a restore");
        assert_eq!(rules(host), before);
        let ours: Vec<_> = before.lines().skip(2).take(3).collect();
        let conditions = ["-i lace+", "-o lace+", "--mark 0x1000/0x1000"];
        assert!(ours.iter().zip(conditions).all(|(rule, condition)| rule.contains(condition)), "{before}");

        for path in [(POD, Direct, OUTSIDER, HOST), (OUTSIDER, NodePort(HOST), FAR_HOST, HOST)] {
            converse(&mut cluster, Family::V4, Tcp, path).unwrap();
        }
    }
}

fn is_stopped(host: &Namespace, family: Family) -> bool {
    host.enter(|| {
        let (probe, mut nftables) = (ForwardingProbe::open().unwrap(), Nftables::open().unwrap());
        // One that the kernel defers tells nothing.
        (0..10)
            .any(|_| probe.is_stopped(&mut nftables, family.ip(gateway_ip(1)), family.ip(FAR_HOST)).unwrap())
    })
}

fn assert_forwards(cluster: &mut Cluster, family: Family) {
    assert!(!is_stopped(cluster.namespace_of(HOST), family));
    for path in [(POD, Direct, OUTSIDER, HOST), (OUTSIDER, NodePort(HOST), FAR_HOST, HOST)] {
        converse(cluster, family, Tcp, path).unwrap();
    }
}

#[test]
fn iptables_legacy_is_opened_and_closed_again() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    for (family, program, closing) in [
        (Family::V4, "iptables-legacy", "-P FORWARD DROP"),
        (Family::V6, "ip6tables-legacy", "-A FORWARD -j REJECT"),
    ] {
        let host = cluster.namespace_of(HOST).clone();
        let before =
            host.run(&format!("{program} -A FORWARD -i eth9 -j DROP; {program} {closing}; {program} -S"));
        assert!(is_stopped(&host, family));
        let open = || host.enter(|| iptables_legacy::open_forward_chain(family).unwrap());
        assert!(open() && !open());
        assert_forwards(&mut cluster, family);
        host.enter(iptables_legacy::close_forward_chains).unwrap();
        assert_eq!(host.run(&format!("{program} -S")), before);
    }
}

#[test]
fn a_firewall_that_cannot_be_opened_is_found_and_the_advice_opens_it() {
    let mut cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    for firewall in [
        "nft 'add table inet own; add chain inet own through { type filter hook forward priority 5; policy drop; }'",
        "iptables-nft -N last; iptables-nft -A last -j REJECT; iptables-nft -A FORWARD -j last",
    ] {
        let host = cluster.namespace_of(HOST);
        host.run(firewall);
        assert!(is_stopped(host, Family::V4));
        let found =
            host.enter(|| Nftables::open().unwrap().firewalls(Family::V4, Traffic::Forwarded).unwrap());
        host.run(forwarding_blocked(&found).fix.split('`').nth(1).unwrap());
        assert_forwards(&mut cluster, Family::V4);
    }
}

#[test]
fn any_rule_for_forwarded_packets_closes_the_shortcut() {
    let mut cluster = Cluster::new(Tunnel, Link::Ethernet, Family::V4);
    let host = cluster.namespace_of(HOST).clone();
    let chain = |family: &str, hook: &str, rest: &str| {
        format!("nft 'table {family} own {{ chain it {{ type filter hook {hook} priority 0; {rest} }}; }}'")
    };
    for (script, has_a_say) in [
        (chain("inet", "input", "tcp dport 1 drop;"), false),
        (chain("ip", "output", "tcp dport 1 drop;"), false),
        (chain("inet", "forward", ""), false),
        (chain("inet", "forward", "counter;"), true),
        (chain("ip6", "prerouting", "tcp dport 1 drop;"), true),
        (chain("ip", "postrouting", "tcp dport 1 drop;"), true),
        (chain("netdev", "ingress device uplink", "tcp dport 1 drop;"), true),
        ("iptables-nft -t nat -A PREROUTING -p tcp --dport 1 -j REDIRECT".into(), true),
        ("iptables-nft -t raw -A PREROUTING -s 203.0.113.1 -j DROP".into(), true),
        ("iptables-nft -P FORWARD DROP".into(), true),
    ] {
        host.run(&format!("nft flush ruleset; {script}"));
        cluster.nodes[0].configure();
        host.enter(|| Nftables::open().unwrap().open_forward_chains().unwrap());
        for family in Family::BOTH {
            assert_eq!(bypasses_the_stack(&through_the_host(&mut cluster, family)), !has_a_say, "{script}");
        }
    }
}

#[test]
fn a_new_firewall_stops_new_clients_and_leaves_connections_open() {
    let mut cluster = Cluster::new(Native, Link::Ethernet, Family::V4);
    let open = through_the_host(&mut cluster, Family::V4);
    assert!(bypasses_the_stack(&open));
    let host = cluster.namespace_of(HOST).clone();
    host.run(&format!(
        "iptables-nft -A FORWARD -s {OUTSIDER} -p tcp --syn -j REJECT --reject-with tcp-reset"
    ));
    cluster.nodes[0].configure();

    let refused = converse(&mut cluster, Family::V4, Tcp, (OUTSIDER, NodePort(HOST), FAR_POD, gateway_ip(1)));
    assert!(format!("{:#}", refused.err().unwrap()).contains("refused"));
    open.exchange(50_000).unwrap();
}
