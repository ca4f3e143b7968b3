//! Stands in for Kubernetes' `agnhost`, as far as the network policy conformance suite uses it.
//!
//! Many kernels lack SCTP. So SCTP here is only the first two packets of an association, over raw sockets.

use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use socket2::{Domain, Protocol, Socket, Type};

use crate::server;

/// The suite waits out hundreds of denied connections, and an allowed one takes a millisecond.
const TIMEOUT: Duration = Duration::from_millis(700);
const INIT: u8 = 1;
const INIT_ACK: u8 = 2;

pub fn run(args: &[&str]) -> Result<()> {
    let after =
        |flag: &str| args.iter().skip_while(|word| **word != flag).nth(1).context("a port is missing");
    match args {
        [] => server::run("agnhost", &[]),
        ["serve-hostname", ..] => server::run("agnhost", &[after("--port")?.parse()?]),
        ["netexec", ..] => server::run("agnhost", &[after("--udp-port")?.parse()?]),
        ["porter"] => {
            let port =
                std::env::vars().find_map(|(name, _)| name.strip_prefix("SERVE_SCTP_PORT_")?.parse().ok());
            let port = port.context("SERVE_SCTP_PORT_* is not set")?;
            std::thread::spawn(move || serve_sctp(port));
            server::run("agnhost", &[])
        }
        ["connect", _, protocol, target] => match connect(protocol, target.parse()?) {
            Err(error) if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => {
                bail!("TIMEOUT")
            }
            outcome => Ok(outcome?),
        },
        _ => bail!("the stand-in for agnhost does not know {args:?}"),
    }
}

fn connect(protocol: &str, target: SocketAddr) -> io::Result<()> {
    match protocol.trim_start_matches("--protocol=") {
        "tcp" => TcpStream::connect_timeout(&target, TIMEOUT).map(drop),
        "udp" => {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.set_read_timeout(Some(TIMEOUT)).and_then(|()| socket.connect(target))?;
            socket.send(b"?").and_then(|_| socket.recv(&mut [0; 256])).map(drop)
        }
        _ => {
            let (socket, own, began) = (raw_socket()?, 32_768 | std::process::id() as u16, Instant::now());
            socket.set_read_timeout(Some(TIMEOUT))?;
            socket.connect(&SocketAddr::new(target.ip(), 0).into())?;
            socket.send(&sctp_packet([own, target.port()], INIT))?;
            let mut buffer = [0; 256];
            while began.elapsed() < TIMEOUT {
                let length = (&socket).read(&mut buffer)?;
                if parse(&buffer[..length])
                    .is_some_and(|(_, ports, kind)| (ports, kind) == ([target.port(), own], INIT_ACK))
                {
                    return Ok(());
                }
            }
            Err(io::ErrorKind::TimedOut.into())
        }
    }
}

fn serve_sctp(port: u16) -> io::Result<()> {
    let (socket, mut buffer) = (raw_socket()?, [0; 256]);
    loop {
        let length = (&socket).read(&mut buffer)?;
        if let Some((client, [from, _], _)) =
            parse(&buffer[..length]).filter(|(_, [_, to], kind)| (*to, *kind) == (port, INIT))
        {
            socket.send_to(&sctp_packet([port, from], INIT_ACK), &SocketAddr::from((client, 0)).into())?;
        }
    }
}

fn raw_socket() -> io::Result<Socket> {
    Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::SCTP))
}

/// The source, the ports and the first chunk's type, of a packet without IP options.
fn parse(packet: &[u8]) -> Option<(Ipv4Addr, [u16; 2], u8)> {
    let header: &[u8; 33] = packet.first_chunk()?;
    let ports = [20, 22].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
    Some(([header[12], header[13], header[14], header[15]].into(), ports, header[32]))
}

/// Both ends use the tag 1. It must pass netfilter's checks, since a node may masquerade it.
fn sctp_packet(ports: [u16; 2], kind: u8) -> Vec<u8> {
    let header = [0, 0, 0, (kind == INIT_ACK).into(), 0, 0, 0, 0];
    let chunk = [kind, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
    let mut packet = [ports.map(u16::to_be_bytes).as_flattened(), &header, &chunk].concat();
    let step = |crc: u32, _| crc >> 1 ^ (0x82f6_3b78 * (crc & 1));
    let crc32c = !packet.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
    packet[8..12].copy_from_slice(&crc32c.to_le_bytes());
    packet
}
