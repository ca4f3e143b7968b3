//! Packets out of the ordinary on translated flows.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Families, Netns, PORT, Pod, wait_for};
use etherparse::TcpHeader;
use serde_json::json;
use socket2::{Domain, Protocol, Type};

use super::fixture::Site;
use super::probe::{combinations, connected, served};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    large_transfers_and_fragmented_datagrams_pass,
    a_narrow_path_to_the_client_is_found_by_a_backend_on_another_node,
    a_segment_outside_the_window_is_translated_like_the_rest,
];

/// A node ignores a peer's "packet too big" over an IPv6 tunnel, so its own sockets cannot learn a path's MTU
/// from one. docs/services.md states that limit.
fn learns_path_mtu(site: Site, backend: &Pod) -> bool {
    backend.name != site.far_host.name || site.lab.spec.families != Families::Ipv6
}

pub fn large_transfers_and_fragmented_datagrams_pass(site: Site) -> Result<()> {
    let payload: Vec<u8> = (0..=250).cycle().take(1 << 18).collect();
    for backend in [&site.near, &site.far, &site.far_host] {
        let web = site.service(json!({"type": "LoadBalancer"}), &[backend])?;
        served(&site.everyone(), web.load_balancer(), &[&backend.name])?;
        for (client, transport) in combinations(&site.everyone(), &[Tcp, Udp]) {
            let path = |what: &str| format!("{what} from {} to {}", client.name, backend.name);
            let mut flow = client.net.connect(transport, web.load_balancer())?;
            if transport == Tcp {
                flow.exchange(&payload).with_context(|| path("a transfer"))?;
                continue;
            }
            // Around the MTUs of pods and of the network, and well above. A datagram may be the one that
            // teaches its sender the path's MTU, and so may its reply.
            let sizes: &[usize] =
                if learns_path_mtu(site, backend) { &[1400, 1440, 1472, 5000] } else { &[1200] };
            for &size in sizes {
                let outcome = (0..3).find_map(|_| flow.exchange(&payload[..size]).ok());
                outcome.with_context(|| path(&format!("{size} bytes of UDP")))?;
            }
        }
    }
    Ok(())
}

/// The gateway's "too big" goes to the node that the client dialled, and quotes the Service's address.
fn a_narrow_path_to_the_client_is_found_by_a_backend_on_another_node(site: Site) -> Result<()> {
    let paths = [(&site.near, 1360), (&site.far, 1340), (&site.far_host, 1320)];
    for (backend, mtu) in paths.into_iter().filter(|(backend, _)| learns_path_mtu(site, backend)) {
        let (client, web) =
            (site.fresh_internet_ip()?, site.service(json!({"type": "NodePort"}), &[backend])?);
        site.lab.switch().net()?.ip(&format!("route add {client} dev internet mtu lock {mtu}"))?;
        served(&[&site.outside], web.node_port(1), &[&backend.name])?;
        let mut stream =
            site.lab.internet().net()?.connect_from(Some((client, 0).into()), Tcp, web.node_port(1))?;
        stream.exchange(&[7; 1 << 16]).with_context(|| format!("from {}", backend.name))?;
    }
    Ok(())
}

/// Sends and receives TCP segments beside the kernel.
fn raw_tcp(net: &Netns, address: IpAddr) -> Result<UdpSocket> {
    let address = SocketAddr::new(address, 0);
    let socket = net.socket(Domain::for_address(address), Type::RAW, Protocol::TCP)?;
    socket.set_recv_buffer_size(1 << 22)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}

fn segment(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Result<Vec<u8>> {
    // A real connection's window holds this number about once in ten thousand runs, and then ignores it for
    // its acknowledgement.
    let mut header = TcpHeader::new(from.port(), to.port(), 0, 1024);
    header.ack = true;
    header.checksum = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            header.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload)?
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            header.calc_checksum_ipv6_raw(from.octets(), to.octets(), payload)?
        }
        _ => anyhow::bail!("{from} and {to} are of different families"),
    };
    Ok([&header.to_bytes(), payload].concat())
}

/// Untranslated, it would reach a port that knows no such connection, whose reset would end the real one.
fn a_segment_outside_the_window_is_translated_like_the_rest(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    served(&site.everyone(), web.node_port(1), &["far"])?;
    let backend = SocketAddr::new(site.ip(&site.far), PORT);
    for (client, address) in [(&site.per_packet, site.ip(&site.caller)), (&site.outside, site.outside_ip())] {
        let mut stream = connected(&[client], Tcp, web.node_port(1))?.remove(0);
        let seen = stream.exchange(b"?")?.client;
        let stray = segment(backend, seen, web.name.as_bytes())?;
        let source = wait_for("the stray segment", || {
            // Other checks' segments pass here too, and may crowd ours out.
            let listener = raw_tcp(&client.net, address)?;
            raw_tcp(&site.far.net()?, backend.ip())?.send_to(&stray, (seen.ip(), 0))?;
            let mut packet = [0; 256];
            let sources = (0..1000).map_while(|_| {
                let (length, source) = listener.recv_from(&mut packet).ok()?;
                Some(packet[..length].ends_with(web.name.as_bytes()).then_some(source.ip()))
            });
            sources.flatten().next().with_context(|| format!("it did not reach {}", client.name))
        })?;
        ensure!(source == site.node_ip(1), "it reached {} from {source}", client.name);
        stream.exchange(b"still there?")?;
    }
    Ok(())
}
