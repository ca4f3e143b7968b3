//! A flow as a node keeps it: small, with names shared rather than copied.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bootlace_model::objects::Name;
use bootlace_model::policy::{self, RuleName};

use crate::api::flow::{DropReason, IpVersion, TraceObservationPoint, TrafficDirection, Verdict};
use crate::drops::Denial;
use crate::party::Party;
use crate::wire::{dns, http};

/// TCP's flags, from the lowest bit up.
pub(crate) const TCP_FLAGS: [&str; 8] = ["FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR"];

#[derive(Clone, Debug)]
pub struct Record {
    /// Nanoseconds since 1970. No two of a node's history have the same.
    pub time: u64,
    pub kind: Kind,
    /// In this packet's direction, between the real client and the backend.
    pub source: End,
    pub destination: End,
    pub transport: Transport,
    pub is_reply: bool,
    /// The client's address is that of another node, which has reported the real client.
    pub is_forwarded_by_peer: bool,
    pub service: Option<Arc<Frontend>>,
    pub verdicts: Verdicts,
    pub application: Option<Box<Application>>,
}

/// The Service that a client dialled, and where.
#[derive(Debug)]
pub struct Frontend {
    pub name: Name,
    pub address: SocketAddr,
}

/// Those of the policies of this node's ends, for a connection's start and for a denial.
#[derive(Clone, Debug, Default)]
pub struct Verdicts {
    pub egress: Option<Arc<policy::Verdict>>,
    pub ingress: Option<Arc<policy::Verdict>>,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Start,
    End,
    /// A SYN-ACK, or any ICMP packet.
    Signal,
    /// A packet with DNS or HTTP in it.
    Data,
    Dropped(Denial),
    /// Let through, though policy denies it.
    Audited(Denial),
}

#[derive(Clone, Debug)]
pub struct End {
    pub address: IpAddr,
    pub port: u16,
    pub party: Party,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp { flags: u8 },
    Udp,
    Sctp,
    IcmpV4 { kind: u8, code: u8 },
    IcmpV6 { kind: u8, code: u8 },
    Other(u8),
}

#[derive(Clone, Debug)]
pub struct Application {
    pub message: Message,
    /// In nanoseconds, for a response whose request was seen.
    pub latency: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum Message {
    Dns(dns::Message),
    Http(http::Message),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Source,
    Destination,
}

/// Cilium's numbers for the kinds of event.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EventType {
    Drop = 1,
    Trace = 4,
    PolicyVerdict = 5,
    L7 = 129,
}

impl Transport {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tcp { .. } => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
            Self::IcmpV4 { .. } => "ICMPv4",
            Self::IcmpV6 { .. } => "ICMPv6",
            Self::Other(_) => "Unknown L4",
        }
    }

    pub(crate) fn has_ports(self) -> bool {
        matches!(self, Self::Tcp { .. } | Self::Udp | Self::Sctp)
    }

    pub(crate) fn tcp_flags(self) -> impl Iterator<Item = &'static str> {
        let flags = if let Self::Tcp { flags } = self { flags } else { 0 };
        TCP_FLAGS.into_iter().enumerate().filter(move |(bit, _)| flags >> bit & 1 == 1).map(|(_, name)| name)
    }

    pub(crate) fn has_flag(self, name: &str) -> bool {
        self.tcp_flags().any(|flag| flag == name)
    }

    /// In the spelling of Hubble's metrics.
    pub(crate) fn icmp_name(self) -> Option<Cow<'static, str>> {
        use Transport::{IcmpV4, IcmpV6};
        let name = match self {
            IcmpV4 { kind: 8, code: 0 } | IcmpV6 { kind: 128, code: 0 } => "EchoRequest",
            IcmpV4 { kind: 0, code: 0 } | IcmpV6 { kind: 129, code: 0 } => "EchoReply",
            IcmpV4 { kind: 3, code: 0 } => "DestinationUnreachable(Net)",
            IcmpV4 { kind: 3, code: 1 } => "DestinationUnreachable(Host)",
            IcmpV4 { kind: 3, code: 3 } => "DestinationUnreachable(Port)",
            IcmpV4 { kind: 3, code: 4 } => "DestinationUnreachable(FragmentationNeeded)",
            IcmpV4 { kind: 11, code: 0 } => "TimeExceeded(TTLExceeded)",
            IcmpV6 { kind: 1, code: 0 } => "DestinationUnreachable(NoRouteToDst)",
            IcmpV6 { kind: 1, code: 3 } => "DestinationUnreachable(AddressUnreachable)",
            IcmpV6 { kind: 1, code: 4 } => "DestinationUnreachable(PortUnreachable)",
            IcmpV6 { kind: 2, code: 0 } => "PacketTooBig",
            IcmpV6 { kind: 3, code: 0 } => "TimeExceeded(HopLimitExceeded)",
            IcmpV4 { kind, code } | IcmpV6 { kind, code } => return Some(format!("{kind}({code})").into()),
            _ => return None,
        };
        Some(name.into())
    }
}

impl Record {
    pub(crate) fn end(&self, side: Side) -> &End {
        match side {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }

    pub(crate) fn client(&self) -> &End {
        if self.is_reply { &self.destination } else { &self.source }
    }

    pub(crate) fn server(&self) -> &End {
        if self.is_reply { &self.source } else { &self.destination }
    }

    /// The Service stands on the server's side.
    pub(crate) fn service_at(&self, side: Side) -> Option<&Name> {
        self.service.as_ref().map(|service| &service.name).filter(|_| self.is_reply == (side == Side::Source))
    }

    pub(crate) fn denial(&self) -> Option<&Denial> {
        match &self.kind {
            Kind::Dropped(denial) | Kind::Audited(denial) => Some(denial),
            _ => None,
        }
    }

    pub(crate) fn allowing_rule(&self, direction: TrafficDirection) -> Option<&RuleName> {
        let Verdicts { egress, ingress } = &self.verdicts;
        let verdict = if direction == TrafficDirection::Egress { egress } else { ingress }.as_ref()?;
        let rule = verdict.allowing_rule(self.server().party.dns_name());
        rule.filter(|_| matches!(self.kind, Kind::Start)).map(|rule| &**rule)
    }

    pub(crate) fn drop_reason(&self) -> Option<DropReason> {
        if let Kind::Dropped(denial) = &self.kind { Some(denial.nearest()) } else { None }
    }

    pub(crate) fn dns(&self) -> Option<&dns::Message> {
        if let Message::Dns(message) = &self.application.as_ref()?.message { Some(message) } else { None }
    }

    pub(crate) fn http(&self) -> Option<&http::Message> {
        if let Message::Http(message) = &self.application.as_ref()?.message { Some(message) } else { None }
    }

    /// The highest protocol that is known.
    pub(crate) fn protocol(&self) -> &'static str {
        match self.application.as_ref().map(|application| &application.message) {
            Some(Message::Dns(_)) => "DNS",
            Some(Message::Http(_)) => "HTTP",
            None => self.transport.name(),
        }
    }

    pub(crate) fn ip_version(&self) -> IpVersion {
        if self.source.address.is_ipv4() { IpVersion::IPv4 } else { IpVersion::IPv6 }
    }

    pub(crate) fn verdict(&self) -> Verdict {
        match self.kind {
            Kind::Dropped(_) => Verdict::Dropped,
            Kind::Audited(_) => Verdict::Audit,
            _ => Verdict::Forwarded,
        }
    }

    /// Of the connection, as this node's pod sees it. Between two of its pods, that is the client.
    pub(crate) fn direction(&self) -> TrafficDirection {
        let direction = self.denial().and_then(|denial| denial.reason.policy);
        direction.unwrap_or(match (&self.client().party, &self.server().party) {
            (Party::LocalPod(_), _) => TrafficDirection::Egress,
            (_, Party::LocalPod(_)) => TrafficDirection::Ingress,
            (Party::Host, _) => TrafficDirection::Egress,
            _ => TrafficDirection::Ingress,
        })
    }

    /// With its subtype.
    pub(crate) fn event_type(&self) -> (EventType, i32) {
        match &self.kind {
            Kind::Dropped(denial) => (EventType::Drop, denial.nearest().into()),
            Kind::Audited(_) => (EventType::PolicyVerdict, 0),
            Kind::Data => (EventType::L7, 0),
            Kind::Start | Kind::End | Kind::Signal => match self.observation_point().0 {
                TraceObservationPoint::ToEndpoint => (EventType::Trace, 0),
                point => (EventType::Trace, point.into()),
            },
        }
    }

    /// With its name in the metrics.
    pub(crate) fn observation_point(&self) -> (TraceObservationPoint, &'static str) {
        match (&self.source.party, &self.destination.party) {
            (_, Party::LocalPod(_)) => (TraceObservationPoint::ToEndpoint, "to-endpoint"),
            (Party::LocalPod(_), _) => (TraceObservationPoint::FromEndpoint, "from-endpoint"),
            (Party::Host, _) => (TraceObservationPoint::FromHost, "from-host"),
            _ => (TraceObservationPoint::FromNetwork, "from-network"),
        }
    }
}
