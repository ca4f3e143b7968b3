//! Connection tracking: flows that outlive their backend, and flows that compete for a port.

use std::io::Read;
use std::net::{SocketAddr, UdpSocket};
use std::thread;

use anyhow::{Context, Result, ensure};
use bootlace_lab::Transport::{Tcp, Udp};
use bootlace_lab::{Connection, PORT, Pod, tools, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::fixture::{Site, both_protocols, load_balancer_ip, merged};
use super::probe::{Client, SILENCE, all_reach, connected, refused, served};
use super::{Check, checks};

pub const CHECKS: &[Check] = checks![
    a_connected_resolver_follows_dnsmasq_as_it_is_rolled,
    a_udp_flow_moves_only_when_its_backend_leaves,
    a_udp_flow_that_began_too_early_recovers,
    one_way_udp_stops_when_the_backend_or_the_service_goes,
    one_client_port_reaches_one_backend_through_two_services,
    one_client_port_reaches_a_backend_through_a_service_and_directly,
    parallel_flows_and_queries_all_get_answers,
    the_kernel_and_the_datapath_take_source_ports_from_different_ranges,
];

/// A pod that runs the host's dnsmasq, and says that `db.test` is 192.0.2.`version`. Once deleted, it keeps
/// answering until it is killed.
fn dnsmasq(service: &str, version: u8, node: u8) -> Result<Value> {
    let mut pod = Pod::manifest(service, &format!("{service}-dns-{version}"), node);
    let command = format!(
        "chroot /host {} --keep-in-foreground --conf-file=/dev/null --pid-file= --no-resolv --no-hosts \
         --user=root --host-record=db.test,192.0.2.{version}",
        tools::find("dnsmasq")?.display()
    );
    let container = json!({
        "command": command.split_whitespace().collect::<Vec<_>>(),
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true}],
        "readinessProbe": {"tcpSocket": {"port": 53}, "periodSeconds": 1},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "300"]}}},
    });
    pod["spec"]["containers"][0] = merged(pod["spec"]["containers"][0].take(), container);
    let spec = json!({"terminationGracePeriodSeconds": 300, "volumes": [{"name": "host", "hostPath": {"path": "/"}}]});
    Ok(merged(pod, json!({"spec": spec})))
}

/// Asks for `db.test`, and returns the last byte of its address.
fn resolve(resolver: &mut Connection) -> Result<u8> {
    const QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x02db\x04test\0\0\x01\0\x01";
    resolver.socket.send(QUERY)?;
    let mut reply = [0; 512];
    match resolver.socket.read(&mut reply).map(|length| &reply[..length])? {
        [.., 192, 0, 2, version] => Ok(*version),
        other => anyhow::bail!("not the record: {other:?}"),
    }
}

fn a_connected_resolver_follows_dnsmasq_as_it_is_rolled(site: Site) -> Result<()> {
    let mut web = site.bare_service(json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}}))?;
    web.change(json!({"spec": {"selector": {"app": web.name}}}))?;
    let target = SocketAddr::new(web.cluster_ip().ip(), 53);
    let old = site.lab.start_pod(&dnsmasq(&web.name, 1, 2)?)?;
    let mut resolvers = Vec::new();
    for client in site.inside() {
        let mut resolver = client.net.connect(Udp, target)?;
        wait_for("the first answer", || resolve(&mut resolver))?;
        resolvers.push(resolver);
    }

    // From here on, every query must be answered at the first try.
    let mut ask =
        || resolvers.iter_mut().map(resolve).collect::<Result<Vec<_>>>().context("a query was lost");
    site.api.apply(&dnsmasq(&web.name, 2, 1)?)?;
    site.api.delete(&old.api_path())?;
    wait_for("the resolvers to reach the new server", || match ask() {
        Ok(versions) if versions != [2; 3] => anyhow::bail!("they reach {versions:?}"),
        settled => Ok(settled),
    })??;
    wait_for("the old server to die", || {
        ensure!(old.signal(Signal::SIGKILL).is_err(), "it has processes");
        Ok(())
    })?;
    ensure!(ask()? == [2; 3]);
    Ok(())
}

pub fn a_udp_flow_moves_only_when_its_backend_leaves(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far])?;
    served(&site.everyone(), web.node_port(1), &["far"])?;
    let mut flows = connected(&site.inside(), Udp, web.cluster_ip())?;
    flows.extend(connected(&site.everyone(), Udp, web.node_port(1))?);

    web.set_backends(&[&site.far, &site.near, &site.far_host])?;
    served(&[&site.host], web.cluster_ip(), &["far", "near", "far-host"])?;
    all_reach(&mut flows, "far")?;
    for next in [&site.near, &site.far_host, &site.far] {
        web.set_backends(&[next])?;
        all_reach(&mut flows, &next.name)?;
    }
    Ok(())
}

fn a_udp_flow_that_began_too_early_recovers(site: Site) -> Result<()> {
    let address = SocketAddr::new(load_balancer_ip(site.family, site.fresh_number()), 80);
    let mut flows = Vec::new();
    for client in site.everyone() {
        let flow = client.net.connect(Udp, address)?;
        flow.socket.send(b"before the Service")?;
        flows.push(flow);
    }
    let web = site.service(json!({"externalIPs": [address.ip()]}), &[])?;
    refused(&site.everyone(), address)?;
    for flow in &mut flows {
        ensure!(flow.exchange(b"before its endpoints").is_err());
    }
    web.set_backends(&[&site.far])?;
    all_reach(&mut flows, "far")
}

fn one_way_udp_stops_when_the_backend_or_the_service_goes(site: Site) -> Result<()> {
    let sink = site.far.net()?.run(|| Ok(UdpSocket::bind((site.ip(&site.far), 0))?))?;
    sink.set_read_timeout(Some(SILENCE))?;
    let web = site.service(json!({"type": "NodePort"}), &[])?;
    let lead_to =
        |endpoints: &[Value]| web.set_slice("main", both_protocols(sink.local_addr()?.port()), endpoints);
    let targets = site
        .inside()
        .map(|client| (client, web.cluster_ip()))
        .into_iter()
        .chain([(&site.outside, web.node_port(1))]);
    let senders =
        targets.map(|(client, target)| client.net.connect(Udp, target)).collect::<Result<Vec<_>, _>>()?;
    let arriving = |expected: usize| {
        wait_for(&format!("{expected} of the senders to get through"), || {
            for sender in &senders {
                // The error is that of an earlier datagram, and would keep this one from being sent.
                sender.socket.take_error()?;
                sender.socket.send(b"metric")?;
            }
            let arrived = std::iter::from_fn(|| sink.recv(&mut [0; 16]).ok()).count();
            ensure!(arrived == expected, "{arrived} did");
            Ok(())
        })
    };

    lead_to(&[site.endpoint(&site.far)])?;
    arriving(senders.len())?;
    lead_to(&[])?;
    arriving(0)?;
    lead_to(&[site.endpoint(&site.far)])?;
    arriving(senders.len())?;
    site.api.delete(&web.path())?;
    arriving(0)
}

fn one_client_port_reaches_one_backend_through_two_services(site: Site) -> Result<()> {
    let local = json!({"type": "NodePort", "externalTrafficPolicy": "Local"});
    let services = [site.service(local.clone(), &[&site.near])?, site.service(local, &[&site.near])?];
    services.iter().try_for_each(|web| served(&site.everyone(), web.node_port(1), &["near"]))?;
    let caller = site.ip(&site.caller);
    for (client, address) in
        site.everyone().into_iter().zip([caller, caller, site.node_ip(1), site.outside_ip()])
    {
        let source = SocketAddr::new(address, 7000 + u16::from(site.fresh_number()));
        for transport in [Tcp, Udp] {
            let both = || {
                let [mut one, mut other] = [
                    client.net.connect_from(Some(source), transport, services[0].node_port(1))?,
                    client.net.connect_from(Some(source), transport, services[1].node_port(1))?,
                ];
                let seen = [one.exchange(b"1")?, other.exchange(b"2")?, one.exchange(b"3")?]
                    .map(|answer| answer.client);
                ensure!(seen[0] != seen[1] && seen[0] == seen[2], "the backend saw {seen:?}");
                Ok(())
            };
            both().with_context(|| format!("{transport:?} from {}", client.name))?;
        }
    }
    Ok(())
}

fn one_client_port_reaches_a_backend_through_a_service_and_directly(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far_host])?;
    served(&[&site.outside], web.node_port(2), &["far-host"])?;
    let source = SocketAddr::new(site.outside_ip(), 7000 + u16::from(site.fresh_number()));
    for transport in [Tcp, Udp] {
        let mut open = Vec::new();
        for target in [web.node_port(2), (site.node_ip(2), PORT).into()] {
            let connection = site.outside.net.connect_from(Some(source), transport, target);
            open.push(connection.with_context(|| format!("{transport:?} to {target}"))?);
            all_reach(&mut open, "far-host")?;
        }
    }
    Ok(())
}

/// Each socket sends two datagrams before it reads, as a resolver does for A and AAAA.
fn parallel_flows_and_queries_all_get_answers(site: Site) -> Result<()> {
    let web = site.service(json!({"type": "NodePort"}), &[&site.far, &site.far_host])?;
    served(&site.everyone(), web.node_port(1), &["far", "far-host"])?;
    let ask_twice = |client: &Client| -> Result<()> {
        let mut socket = client.net.connect(Udp, web.node_port(1))?.socket;
        socket.send(b"A")?;
        socket.send(b"AAAA")?;
        (0..2)
            .try_for_each(|_| socket.read(&mut [0; 128]).map(drop))
            .with_context(|| format!("from {}", client.name))
    };
    thread::scope(|scope| {
        let clients = site.everyone().into_iter().cycle().take(16);
        let threads: Vec<_> =
            clients.map(|client| scope.spawn(move || (0..25).try_for_each(|_| ask_twice(client)))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })
}

/// Both translate to the node's addresses, so only their ranges keep them apart.
fn the_kernel_and_the_datapath_take_source_ports_from_different_ranges(site: Site) -> Result<()> {
    const FIRST_KERNEL_PORT: u16 = 32768;
    for (backend, source) in [(&site.far, site.gateway_ip(1)?), (&site.far_host, site.node_ip(1))] {
        let web = site.service(json!({"type": "NodePort"}), &[backend])?;
        served(&[&site.outside], web.node_port(1), &[&backend.name])?;
        // A client port below the boundary, which the kernel would keep if it could.
        let low = SocketAddr::new(site.outside_ip(), 7000 + u16::from(site.fresh_number()));
        let by_kernel =
            site.outside.net.connect_from(Some(low), Udp, web.node_port(1))?.exchange(b"?")?.client;
        ensure!(
            by_kernel.ip() == source && by_kernel.port() >= FIRST_KERNEL_PORT,
            "the kernel chose {by_kernel}"
        );
        let by_datapath = site.host.ask(Udp, web.cluster_ip())?.client;
        ensure!(
            by_datapath.ip() == source && by_datapath.port() < FIRST_KERNEL_PORT,
            "we chose {by_datapath}"
        );
    }
    Ok(())
}
