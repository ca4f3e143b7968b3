//! Packets get where they should, by the path and with the source that they should.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Family, Lab, PORT, Pod, Service, Transport, wait_for};
use serde_json::json;

use super::clusters::{NATIVE, TUNNEL, both_modes};
use crate::support::*;

#[test]
fn pods_reach_each_other_on_one_node_and_across_nodes() -> Result<()> {
    both_modes(|lab| ensure_mesh(&web_pods(lab)?))
}

#[test]
fn hosts_reach_pods_and_pods_reach_hosts() -> Result<()> {
    both_modes(|lab| {
        let mut manifest = Pod::manifest("on-the-host", "on-the-host", 2);
        manifest["spec"]["hostNetwork"] = json!(true);
        let host = lab.start_pod(&manifest)?;
        for (pod, transport) in
            web_pods(lab)?.iter().flat_map(|pod| TCP_AND_UDP.map(|transport| (pod, transport)))
        {
            for &ip in &pod.ips {
                reach(&host.net()?, transport, (ip, PORT), &pod.name)?;
                reach(&pod.net()?, transport, (host.node.ip_in(Family::of(ip)), PORT), &host.name)?;
            }
        }
        host.delete()
    })
}

#[test]
fn the_outside_sees_the_address_of_the_node() -> Result<()> {
    both_modes(|lab| {
        let pod = lab.pod("web-2")?;
        for host in [lab.outside(), lab.internet()] {
            for &family in lab.spec.families.all() {
                for transport in TCP_AND_UDP {
                    let answer = reach(&pod.net()?, transport, (host.ip_in(family), PORT), &host.name)?;
                    assert_eq!(answer.source(), pod.node.ip_in(family));
                }
            }
        }
        Ok(())
    })
}

#[test]
fn cluster_ips_lead_to_every_backend_from_pods_and_hosts() -> Result<()> {
    both_modes(|lab| {
        let service = lab.apply_service(&Service::manifest("web"))?;
        let backends = BTreeSet::from(web_pods(lab)?.map(|pod| pod.name));
        let [client] = lab.servers_on("cluster-ip-client", [2])?;
        let clients = [
            ("a pod", client.net()?, true),
            ("a pod that no socket hook sees", client.net()?.unhooked(), true),
            ("a node with backends", lab.node(1).net()?, false),
            ("a node with none", lab.node(3).net()?, false),
        ];
        for (who, net, is_pod) in clients {
            for (&ip, transport) in service.cluster_ips.iter().flat_map(|ip| TCP_AND_UDP.map(|it| (ip, it))) {
                let what = format!("{transport:?} from {who} to {ip}");
                let mut seen = BTreeSet::new();
                wait_for(&what, || {
                    seen.insert(net.ask(transport, (ip, Service::PORT))?.server);
                    ensure!(seen == backends, "only {seen:?} answered");
                    Ok(())
                })?;
                for _ in 0..20 {
                    let answer = net.ask(transport, (ip, Service::PORT)).with_context(|| what.clone())?;
                    assert!(!is_pod || client.ips.contains(&answer.source()), "{what}: {answer:?}");
                }
            }
        }
        client.delete()
    })
}

#[test]
fn only_native_mode_puts_pod_addresses_on_the_wire() -> Result<()> {
    let bare_packets = |lab: &Lab| {
        let [client, _, server] = web_pods(lab)?;
        let pair = format!("ip saddr {} ip daddr {}", client.ip(), server.ip());
        let counter = Counter::new(lab.switch().net()?, "bridge", "forward", &[&pair])?;
        reach(&client.net()?, Transport::Tcp, server.address(), &server.name)?;
        counter.packets()
    };
    TUNNEL.test(|lab| bare_packets(lab).map(|packets| assert_eq!(packets, 0)))?;
    NATIVE.test(|lab| bare_packets(lab).map(|packets| assert_ne!(packets, 0)))
}

#[test]
fn the_mtu_follows_the_network_and_full_packets_pass() -> Result<()> {
    const VXLAN_OVER_IPV4: u16 = 50;
    let check = |lab: &Lab, overhead: u16| {
        let ([one, _, other], mtu) = (web_pods(lab)?, usize::from(lab.spec.mtu - overhead));
        let fragments = ["ip frag-off & 0x3fff != 0", "exthdr frag exists"];
        let fragments = Counter::new(lab.switch().net()?, "bridge", "forward", &fragments)?;
        for (client, server) in [(&one, &other), (&other, &one)] {
            assert_eq!(link(&client.net()?, "eth0")?["mtu"], mtu);
            for &ip in &server.ips {
                // The reply is the larger: it starts with the server's line.
                let mut udp = client.net()?.connect(Transport::Udp, (ip, PORT))?;
                let answer = udp.exchange(b"?")?;
                let headers = if ip.is_ipv4() { 28 } else { 48 };
                udp.exchange(&vec![
                    7;
                    mtu - headers - format!("{} {}\n", answer.server, answer.client).len()
                ])?;
                client.net()?.connect(Transport::Tcp, (ip, PORT))?.exchange(&vec![7; 1 << 20])?;
            }
        }
        assert_eq!(fragments.packets()?, 0);
        Ok(())
    };
    // Alone, since other tests may make fragments on purpose.
    TUNNEL.alone(|lab| check(lab, VXLAN_OVER_IPV4))?;
    NATIVE.alone(|lab| check(lab, 0))
}

#[test]
fn traffic_between_nodes_skips_the_forward_hook() -> Result<()> {
    both_modes(|lab| {
        // Below the ephemeral range, so that no other test's packets are counted.
        const OUR_PORT: u16 = 20_001;
        let [client, _, server] = web_pods(lab)?;
        let ours = [format!("th sport {OUR_PORT}"), format!("th dport {OUR_PORT}")];
        let counter = |pod: &Pod| Counter::new(pod.node.net()?, "inet", "forward", &[&ours[0], &ours[1]]);
        let (at_client, at_server) = (counter(&client)?, counter(&server)?);
        let talk = |source, transport, target| -> Result<()> {
            let source = Some(SocketAddr::new(source, OUR_PORT));
            let mut connection = client.net()?.connect_from(source, transport, (target, PORT))?;
            (0..50).try_for_each(|_| Ok(connection.exchange(&[7; 1000]).map(drop)?))
        };

        for (&source, &target) in client.ips.iter().zip(&server.ips) {
            TCP_AND_UDP.into_iter().try_for_each(|transport| talk(source, transport, target))?;
        }
        assert_eq!((at_client.packets()?, at_server.packets()?), (0, 0));

        // Masquerade does use the stack, which shows that the counter counts.
        talk(client.ip(), Transport::Udp, lab.internet().ip())?;
        assert_ne!(at_client.packets()?, 0);
        Ok(())
    })
}

#[test]
fn a_node_stands_in_for_kube_proxy_in_its_health_port_and_its_conntrack_timeout() -> Result<()> {
    TUNNEL.test(|lab| {
        let node = lab.node(2);
        let answer = lab.outside().sh(&format!("busybox wget -qO- {}:10256/healthz", node.ip()))?;
        assert_eq!(answer, r#"{"healthy":true}"#);
        assert_eq!(
            node.sh("cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait")?.trim(),
            "3600"
        );
        Ok(())
    })
}
