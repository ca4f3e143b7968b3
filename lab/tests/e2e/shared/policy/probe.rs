//! Every pod tries every other, by each path, and the naive evaluator says what should happen.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use bootlace_lab::{Netns, PORT, Pod, Service, within};
use bootlace_lab_policies::{Cluster, Dice};
use serde_json::Value;
use socket2::{Domain, Protocol, Socket, Type};

use super::{SILENCE, pod_in};

/// Nothing listens there, so a refusal shows that a packet got through.
const CLOSED_PORT: u16 = 81;

/// Draws policies whose effects these probes can see.
pub fn dice(seed: u64, namespaces: &[&str]) -> Dice {
    Dice {
        rng: fastrand::Rng::with_seed(seed),
        namespaces: namespaces.iter().map(ToString::to_string).collect(),
        addresses: Vec::new(),
        ports: vec![PORT, CLOSED_PORT, Service::PORT],
        protocols: vec!["TCP", "UDP"],
    }
}

/// A pod with a Service of its own.
pub struct Member<'a> {
    pub pod: Pod<'a>,
    pub net: Netns,
    pub service: Service,
}

impl Member<'_> {
    /// The pod's, with random labels and port names, and the Service's.
    pub fn manifests(dice: &mut Dice, namespace: &str, name: &str, node: u8) -> (Value, Value) {
        let (mut pod, mut service) = (pod_in(namespace, name, node), Service::manifest(name));
        pod["metadata"]["labels"] = dice.labels();
        pod["metadata"]["labels"]["app"] = name.into();
        pod["spec"]["containers"][0]["ports"] = dice.named_ports();
        service["metadata"]["namespace"] = namespace.into();
        (pod, service)
    }
}

/// Tries every cell once, and returns whether each was to be allowed. Families alternate.
/// An answer may take up to `limit`.
pub fn probe(members: &[Member], cluster: &Cluster, round: usize, limit: Duration) -> Result<Vec<bool>> {
    let mut cells = Vec::new();
    for (row, client) in members.iter().enumerate() {
        for (column, server) in members.iter().enumerate() {
            let family = (round + row + column) % 2;
            let (from, to, service) =
                (client.pod.ips[family], server.pod.ips[family], server.service.cluster_ips[family]);
            for (net, protocol, target, port) in [
                (&client.net, "TCP", (to, PORT), PORT),
                (&client.net, "UDP", (to, PORT), PORT),
                (&client.net, "TCP", (to, CLOSED_PORT), CLOSED_PORT),
                (&client.net, "TCP", (service, Service::PORT), PORT),
                (&client.net.unhooked(), "TCP", (service, Service::PORT), PORT),
                (&client.net, "UDP", (service, Service::PORT), PORT),
            ] {
                let allowed = cluster.allows_egress(from, to, port, protocol)
                    && cluster.allows_ingress(from, to, port, protocol);
                let name = format!("{from} to {to} by {target:?} over {protocol}");
                cells.push(Cell { name, allowed, socket: send(net, protocol, target)?, answered: false });
            }
        }
    }

    let mut wrong = |allowed| {
        let names = cells.iter_mut().filter_map(|cell| {
            (cell.allowed == allowed && cell.is_answered() != allowed).then_some(cell.name.as_str())
        });
        names.collect::<Vec<_>>().join("\n")
    };
    within(limit, "every allowed cell to be answered", || {
        let silent = wrong(true);
        ensure!(silent.is_empty(), "these are silent:\n{silent}");
        Ok(())
    })?;
    thread::sleep(SILENCE / 3);
    let answered = wrong(false);
    ensure!(answered.is_empty(), "these should be denied:\n{answered}");
    Ok(cells.iter().map(|cell| cell.allowed).collect())
}

struct Cell {
    name: String,
    allowed: bool,
    socket: Socket,
    answered: bool,
}

impl Cell {
    /// The server speaks first, and a refusal is an answer too.
    fn is_answered(&mut self) -> bool {
        self.answered |=
            !self.socket.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.answered
    }
}

/// Opens a connection, or sends a datagram, and does not wait.
pub(super) fn send(net: &Netns, protocol: &str, target: (IpAddr, u16)) -> Result<Socket> {
    let (target, udp) = (SocketAddr::from(target), protocol == "UDP");
    let (kind, protocol) = if udp { (Type::DGRAM, Protocol::UDP) } else { (Type::STREAM, Protocol::TCP) };
    let socket = net.socket(Domain::for_address(target), kind, protocol)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&target.into()) {
        Err(error) if error.raw_os_error() != Some(nix::libc::EINPROGRESS) => return Err(error.into()),
        _ if udp => _ = socket.send(b"?")?,
        _ => {}
    }
    Ok(socket)
}
