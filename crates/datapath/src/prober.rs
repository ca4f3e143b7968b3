//! Sends probes. The peer's programs answer them, and this node's note the answers: see bpf/probe.h.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeFrom;
use std::time::Duration;

use bootlace_model::net::Family;
use bootlace_model::probes::{ANSWER_TIME, Outcome, Probe, ProbePath, Transport};
use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder};
use socket2::{Domain, Socket, Type};

use crate::bpf::Maps;
use crate::layout::{PROBE_PORT, SYNC_PROBE_PORT, TUNNEL_PROBE_PORT};

const HOPS: u8 = 64;
const WINDOW: u16 = 1024;
/// Each probe goes to another, so that a firewall evaluates it afresh. Nothing listens on these as a rule.
const PORTS: RangeFrom<u16> = 61_000..;
/// The programs note an answer in a map, which wakes nobody. So it is looked for at these ages: when most have
/// come, when the probe counts as lost, and twice more for a late one.
const LOOKS: [Duration; 4] =
    [Duration::from_millis(50), ANSWER_TIME, Duration::from_secs(1), Duration::from_secs(2)];

pub struct Prober<T> {
    /// A family is missing if the kernel lacks it.
    sockets: Vec<(Family, Socket)>,
    /// By token.
    unanswered: HashMap<u32, Pending<T>>,
}

struct Pending<T> {
    tag: T,
    sent_at: Duration,
    /// How many of the `LOOKS` are done.
    looks: usize,
}

impl<T: Clone> Prober<T> {
    pub fn open() -> io::Result<Self> {
        let mut sockets = Vec::new();
        for (family, domain) in [(Family::V4, Domain::IPV4), (Family::V6, Domain::IPV6)] {
            // With this protocol we write the IP header, whose destination need not be the one routed by.
            match Socket::new(domain, Type::RAW.nonblocking(), Some(libc::IPPROTO_RAW.into())) {
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                socket => sockets.push((family, socket?)),
            }
        }
        Ok(Self { sockets, unanswered: HashMap::new() })
    }

    /// A probe that cannot be sent is as good as lost. Its outcomes come with `tag`.
    pub fn send(&mut self, maps: &Maps, probe: Probe, tag: T, now: Duration) {
        let token = fastrand::u32(..);
        let socket = self.sockets.iter().find(|(family, _)| family.has(probe.destination));
        let routed_as = if let ProbePath::Native(address) = probe.path { address } else { probe.destination };
        self.unanswered.insert(token, Pending { tag, sent_at: now, looks: 0 });
        if let (Some((_, socket)), Some(packet)) = (socket, encode(&probe, token))
            && maps.probes.set(&token, &0).is_ok()
        {
            let _ = socket.send_to(&packet, &SocketAddr::new(routed_as, 0).into());
        }
    }

    /// When [`Self::take_outcomes`] is next due. `None` if no answer is awaited at all.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.unanswered.values().map(|pending| pending.sent_at + LOOKS[pending.looks]).min()
    }

    /// What has become known since the last call.
    pub fn take_outcomes(&mut self, maps: &Maps, now: Duration) -> Vec<(T, Outcome)> {
        let mut outcomes = Vec::new();
        self.unanswered.retain(|token, pending| {
            let age = now.saturating_sub(pending.sent_at);
            if pending.looks > 0 && age < LOOKS[pending.looks] {
                return true;
            }
            let was_lost = LOOKS[pending.looks] > ANSWER_TIME;
            pending.looks = LOOKS.partition_point(|look| *look <= age);
            let is_answered = maps.probes.get(token).is_some_and(|answered| answered != 0);
            if is_answered {
                outcomes.push((pending.tag.clone(), Outcome::Answered));
            } else if age >= ANSWER_TIME && !was_lost {
                outcomes.push((pending.tag.clone(), Outcome::Lost));
            }
            let is_over = is_answered || pending.looks == LOOKS.len();
            if is_over {
                maps.probes.remove(token);
            }
            !is_over
        });
        outcomes
    }
}

/// The token lies in the packet as it does in the map.
fn encode(probe: &Probe, token: u32) -> Option<Vec<u8>> {
    let headers = match (probe.source, probe.destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let header = Ipv4Header::new(0, HOPS, IpNumber::default(), source.octets(), destination.octets());
            IpHeaders::Ipv4(header.ok()?, Default::default())
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let (source, destination) = (source.octets(), destination.octets());
            let header = Ipv6Header { source, destination, hop_limit: HOPS, ..Ipv6Header::default() };
            IpHeaders::Ipv6(header, Default::default())
        }
        _ => return None,
    };
    // An echo's header is as long as UDP's.
    let room = (probe.size as usize).saturating_sub(headers.header_len() + etherparse::UdpHeader::LEN);
    let mut payload = token.to_ne_bytes().to_vec();
    payload.resize(room.max(payload.len()), 0);

    let port = match probe.path {
        ProbePath::Routed | ProbePath::Native(_) => PROBE_PORT,
        ProbePath::Tunnel => TUNNEL_PROBE_PORT,
        ProbePath::IfInSync => SYNC_PROBE_PORT,
    } as u16;
    let (ip, mut packet) = (PacketBuilder::ip(headers), Vec::new());
    match probe.transport {
        Transport::Icmp if probe.source.is_ipv4() => {
            ip.icmpv4_echo_request(port, 0).write(&mut packet, &payload)
        }
        Transport::Icmp => ip.icmpv6_echo_request(port, 0).write(&mut packet, &payload),
        Transport::Udp => ip.udp(port, fastrand::u16(PORTS)).write(&mut packet, &payload),
        Transport::Tcp => {
            ip.tcp(port, fastrand::u16(PORTS), u32::from_be(token), WINDOW).syn().write(&mut packet, &[])
        }
    }
    .ok()?;
    Some(packet)
}
