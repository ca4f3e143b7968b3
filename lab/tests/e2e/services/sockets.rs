//! What a program sees of the translation at `connect()`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Connection, PORT, Run, wait_for};
use serde_json::json;

use super::fixture::Site;
use super::probe::{Client, all_reach, combinations, connected, served, served_over};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    sockets_in_every_cgroup_are_translated_at_connect,
    a_pods_socket_is_never_pointed_at_a_node,
    getpeername_shows_the_service,
    a_socket_on_a_privileged_port_keeps_it_and_the_services_address,
    a_socket_that_dials_smb_keeps_the_services_address,
    an_ipv6_socket_reaches_a_mapped_ipv4_service,
];

/// The peer that the kernel has for a TCP connection, which is what its packets carry.
pub fn peer_on_the_wire(client: &Client, connection: &Connection) -> Result<SocketAddr> {
    let local = connection.socket.local_addr()?.as_socket().context("not IP")?;
    let listing =
        client.net.command("ss").args(["-Htn", "state", "established", "src", &local.to_string()]).read()?;
    // Connections to different peers may share a port.
    ensure!(listing.lines().count() == 1, "{local} has the connections {listing}");
    Ok(listing.split_whitespace().last().context("no peer")?.parse()?)
}

/// The lab makes sockets in a cgroup beside the pods', so hooks at the agent's own would miss them.
fn sockets_in_every_cgroup_are_translated_at_connect(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far])?;
    served(&site.inside(), web.cluster_ip(), &["far"])?;
    let backend = SocketAddr::new(site.ip(&site.far), PORT);
    for (client, expected) in
        [(&site.pod, backend), (&site.host, backend), (&site.per_packet, web.cluster_ip())]
    {
        let peer = wait_for("a connection with a port of its own", || {
            peer_on_the_wire(client, &client.net.connect(Tcp, web.cluster_ip())?)
        })?;
        ensure!(peer == expected, "{} is connected to {peer}, not {expected}", client.name);
    }
    Ok(())
}

/// With a macvlan device from Multus, the pod would look for the node there, and never reach its own.
fn a_pods_socket_is_never_pointed_at_a_node(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far_host])?;
    served(&[&site.pod], web.cluster_ip(), &["far-host"])?;
    let peer = wait_for("a connection with a port of its own", || {
        peer_on_the_wire(&site.pod, &site.pod.net.connect(Tcp, web.cluster_ip())?)
    })?;
    ensure!(peer == web.cluster_ip(), "the socket is connected to {peer}");
    Ok(())
}

/// That is how the kernel's NFS client connects. Its server checks the port, and older kernels would dial a
/// translated address again when they reconnect.
fn a_socket_on_a_privileged_port_keeps_it_and_the_services_address(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far])?;
    served(&[&site.host], web.cluster_ip(), &["far"])?;
    let source = SocketAddr::new(site.node_ip(1), 665);
    let mut mount = site.host.net.connect_from(Some(source), Tcp, web.cluster_ip())?;
    let seen = mount.exchange(b"?")?.client;
    ensure!(seen.port() == source.port(), "the backend sees {seen}");
    let peer = peer_on_the_wire(&site.host, &mount)?;
    ensure!(peer == web.cluster_ip(), "the socket is connected to {peer}");
    Ok(())
}

/// The kernel's SMB client binds no port.
fn a_socket_that_dials_smb_keeps_the_services_address(site: Site) -> Result<()> {
    let web = site.service(json!({"ports": [{"name": "tcp", "port": 445}]}), &[&site.far])?;
    let share = SocketAddr::new(web.cluster_ip().ip(), 445);
    served_over(&[Tcp], &[&site.host], share, &["far"])?;
    let peer = wait_for("a connection with a port of its own", || {
        peer_on_the_wire(&site.host, &site.host.net.connect(Tcp, share)?)
    })?;
    ensure!(peer == share, "the socket is connected to {peer}");
    Ok(())
}

fn getpeername_shows_the_service(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    for target in [web.cluster_ip(), web.node_port(1)] {
        served(&site.inside(), target, &["far"])?;
        for (client, transport) in combinations(&site.inside(), &[Tcp, Udp]) {
            let peer = client.net.connect(transport, target)?.socket.peer_addr()?.as_socket();
            ensure!(peer == Some(target), "{transport:?} from {} to {target} sees {peer:?}", client.name);
        }
    }
    Ok(())
}

fn an_ipv6_socket_reaches_a_mapped_ipv4_service(site: Site) -> Result<()> {
    let web = site.service(json!({}), &[&site.far])?;
    let mapped = match web.cluster_ip().ip() {
        IpAddr::V4(address) => SocketAddr::new(address.to_ipv6_mapped().into(), web.cluster_ip().port()),
        IpAddr::V6(_) => web.cluster_ip(),
    };
    served(&site.inside(), mapped, &["far"])?;
    ensure!(site.pod.net.connect(Tcp, mapped)?.socket.peer_addr()?.as_socket() == Some(mapped));

    let mut flows = connected(&site.inside(), Udp, mapped)?;
    web.set_backends(&[&site.near])?;
    all_reach(&mut flows, "near")
}
