//! A DNS server with a fixed zone, and a client that asks once.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result, ensure};
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Name, Packet, Question, RCODE, ResourceRecord, TYPE};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Family, Netns, Transport};

/// Answers over UDP and TCP until it is dropped, always by way of an alias. An empty name in its zone is every name.
pub struct Resolver {
    zone: Arc<Zone>,
    sockets: [Socket; 2],
}

struct Zone {
    records: Vec<(&'static str, IpAddr)>,
    clients: Mutex<BTreeSet<IpAddr>>,
}

impl Resolver {
    pub fn start(net: &Netns, port: u16, records: Vec<(&'static str, IpAddr)>) -> Result<Self> {
        Self::start_at(net, (Ipv6Addr::UNSPECIFIED, port).into(), records)
    }

    pub fn start_at(net: &Netns, address: SocketAddr, records: Vec<(&'static str, IpAddr)>) -> Result<Self> {
        let bind = |kind, protocol| {
            let socket = net.unhooked().socket(Domain::for_address(address), kind, protocol)?;
            socket.set_read_timeout(None).and_then(|()| socket.bind(&address.into())).map(|()| socket)
        };
        let sockets = [bind(Type::DGRAM, Protocol::UDP)?, bind(Type::STREAM, Protocol::TCP)?];
        sockets[1].listen(128)?;
        let zone = Arc::new(Zone { records, clients: Mutex::default() });
        let (datagrams, listener) = (UdpSocket::from(sockets[0].try_clone()?), sockets[1].try_clone()?);
        let (over_udp, over_tcp) = (zone.clone(), zone.clone());
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length @ 1.., client)) = datagrams.recv_from(&mut query) {
                let _ = over_udp
                    .answer(client, &query[..length])
                    .map(|answer| datagrams.send_to(&answer, client));
            }
        });
        thread::spawn(move || {
            while let Ok((mut stream, client)) = listener.accept() {
                let answer = read_framed(&mut stream).ok().zip(client.as_socket());
                let _ = answer.map(|(query, client)| {
                    anyhow::Ok(write_framed(&mut stream, &over_tcp.answer(client, &query)?)?)
                });
            }
        });
        Ok(Self { zone, sockets })
    }

    /// The sources of all queries so far.
    pub fn clients(&self) -> BTreeSet<IpAddr> {
        self.zone.clients.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        // This wakes the threads, though it fails for the datagram socket.
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Zone {
    fn answer(&self, client: SocketAddr, query: &[u8]) -> Result<Vec<u8>> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner).insert(client.ip().to_canonical());
        let mut reply = Packet::parse(query)?.into_reply();
        let Question { qname, qtype, .. } = reply.questions.first().context("there is no question")?.clone();
        let alias = Name::new_unchecked("edge.cdn.test");
        reply.answers.push(ResourceRecord::new(
            qname.clone(),
            CLASS::IN,
            30,
            RData::CNAME(CNAME(alias.clone())),
        ));
        for (_, address) in self
            .records
            .iter()
            .filter(|(name, _)| name.is_empty() || name.eq_ignore_ascii_case(&qname.to_string()))
        {
            let data = match *address {
                IpAddr::V4(address) => RData::A(address.into()),
                IpAddr::V6(address) => RData::AAAA(address.into()),
            };
            reply.answers.extend(
                Some(ResourceRecord::new(alias.clone(), CLASS::IN, 30, data))
                    .filter(|it| it.match_qtype(qtype)),
            );
        }
        Ok(reply.build_bytes_vec_compressed()?)
    }
}

/// The first address of `name`, or `None` if the query is refused.
pub fn look_up(
    net: &Netns,
    (transport, resolver): (Transport, SocketAddr),
    name: &str,
    family: Family,
) -> Result<Option<IpAddr>> {
    let (kind, protocol) = if transport == Transport::Udp {
        (Type::DGRAM, Protocol::UDP)
    } else {
        (Type::STREAM, Protocol::TCP)
    };
    let mut socket = net.socket(Domain::for_address(resolver), kind, protocol)?;
    socket.connect(&resolver.into()).with_context(|| format!("connecting to {resolver}"))?;
    let query = query(name, family)?;
    let mut answer = vec![0; 512];
    let exchanged = match transport {
        Transport::Udp => {
            socket.write(&query).and_then(|_| socket.read(&mut answer)).map(|length| answer.truncate(length))
        }
        _ => write_framed(&mut socket, &query)
            .and_then(|()| read_framed(&mut socket))
            .map(|bytes| answer = bytes),
    };
    exchanged.with_context(|| format!("asking {resolver} for {name} over {transport:?}"))?;
    let answer = Packet::parse(&answer)?;
    let address = answer.answers.iter().find_map(|record| match &record.rdata {
        RData::A(it) => Some(IpAddr::from(it.address.to_be_bytes())),
        RData::AAAA(it) => Some(it.address.to_be_bytes().into()),
        _ => None,
    });
    ensure!(address.is_some() || answer.rcode() == RCODE::Refused, "{name} has no address");
    Ok(address)
}

pub fn query(name: &str, family: Family) -> Result<Vec<u8>> {
    let (mut packet, kind) = (Packet::new_query(1), if family == Family::V4 { TYPE::A } else { TYPE::AAAA });
    packet.questions.push(Question::new(Name::new(name)?, kind.into(), CLASS::IN.into(), false));
    Ok(packet.build_bytes_vec()?)
}

fn read_framed(stream: &mut Socket) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

fn write_framed(stream: &mut Socket, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes()[..], message].concat())
}
