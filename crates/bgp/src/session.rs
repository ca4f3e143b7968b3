//! One connection's state machine (RFC 4271), from the OPEN on.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::net::Family;
use bootlace_model::report::SessionReport;
use bytes::{Bytes, BytesMut};
use ipnet::IpNet;
use rustbgpd_wire::notification::{cease_subcode, open_subcode};
use rustbgpd_wire::{
    Capability, DecodeError, EncodeError, GracefulRestartFamily, MAX_MESSAGE_LEN, Message, NotificationCode,
    NotificationMessage, OpenMessage, Safi, UpdateMessage, decode_message, encode_message,
    peek_message_length,
};

use crate::updates::{Path, ROUTES_PER_MESSAGE, afi, withdraw};
use crate::{Advertisement, Config, Down};

/// How long a router keeps the routes while the process is away, in seconds. An image pull must fit.
const RESTART_TIME: u16 = 300;
/// Stands for an ASN of four bytes where there is room for two.
const AS_TRANS: u16 = 23_456;
const MAX_REPORTED_ROUTES: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum State {
    OpenSent,
    OpenConfirm,
    Established,
}

/// After a method has returned [`Down`], send the output that is left, and close the connection.
pub struct Session {
    config: Config,
    local: IpAddr,
    state: State,
    input: BytesMut,
    output: Vec<u8>,

    capabilities: Vec<Capability>,
    /// Zero if the router wants no keepalives.
    hold_time: Duration,
    heard_at: Duration,
    keepalive_at: Duration,

    wanted: Arc<Advertisement>,
    sent: BTreeMap<IpNet, u32>,
}

impl Session {
    /// `local` is the connection's own address.
    pub fn new(
        config: Config,
        local: IpAddr,
        wanted: Arc<Advertisement>,
        now: Duration,
    ) -> Result<Self, Down> {
        let families = Family::BOTH.map(|family| (afi(family), Safi::Unicast));
        let mut capabilities = Vec::from(families.map(|(afi, safi)| Capability::MultiProtocol { afi, safi }));
        capabilities.extend([
            Capability::RouteRefresh,
            Capability::FourOctetAs { asn: config.local_asn },
            // A session begins only when the datapath works and all routes are known.
            Capability::GracefulRestart {
                restart_state: true,
                notification: false,
                restart_time: RESTART_TIME,
                families: families
                    .map(|(afi, safi)| GracefulRestartFamily { afi, safi, forwarding_preserved: true })
                    .into(),
            },
        ]);
        let open = OpenMessage {
            version: 4,
            my_as: config.local_asn.try_into().unwrap_or(AS_TRANS),
            hold_time: config.hold_time,
            bgp_identifier: identifier(local),
            capabilities,
        };
        let mut session = Self {
            hold_time: Duration::from_secs(config.hold_time.into()),
            config,
            local,
            state: State::OpenSent,
            input: BytesMut::new(),
            output: Vec::new(),
            capabilities: Vec::new(),
            heard_at: now,
            keepalive_at: Duration::MAX,
            wanted,
            sent: BTreeMap::new(),
        };
        session.send(&Message::Open(open)).map(|()| session)
    }

    pub fn is_established(&self) -> bool {
        self.state == State::Established
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Duration> {
        (!self.hold_time.is_zero()).then(|| self.keepalive_at.min(self.heard_at + self.hold_time))
    }

    pub fn tick(&mut self, now: Duration) -> Result<(), Down> {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        if now >= self.heard_at + self.hold_time {
            let down = Down::new("the router has fallen silent", "see that it runs, and the network to it");
            return Err(self.refuse(NotificationCode::HoldTimerExpired, 0, down));
        }
        self.keep_alive(now)
    }

    pub fn receive(&mut self, bytes: &[u8], now: Duration) -> Result<(), Down> {
        self.input.extend_from_slice(bytes);
        while let Some(message) = self.next_message().map_err(|error| self.malformed(&error))? {
            self.heard_at = now;
            match (self.state, message) {
                (_, Message::Notification(why)) => return Err(Down::of_notification(&self.config, &why)),
                (State::OpenSent, Message::Open(open)) => self.accept(open, now)?,
                (State::OpenConfirm, Message::Keepalive) => {
                    self.state = State::Established;
                    self.send_changes(true)?;
                    self.families()
                        .into_iter()
                        .try_for_each(|family| self.send_update(withdraw(family, &[])))?;
                }
                (State::Established, Message::RouteRefresh(_)) => self.send_changes(true)?,
                (State::Established, Message::Keepalive | Message::Update(_)) => {}
                (_, message) => {
                    let down = Down::new(
                        format!("the router sent {} out of turn", message.message_type()),
                        "see the router's log",
                    );
                    return Err(self.refuse(NotificationCode::FsmError, 0, down));
                }
            }
        }
        Ok(())
    }

    pub fn advertise(&mut self, wanted: Arc<Advertisement>) -> Result<(), Down> {
        let before = std::mem::replace(&mut self.wanted, wanted);
        let is_all =
            (&before.communities, &before.next_hops) != (&self.wanted.communities, &self.wanted.next_hops);
        if self.is_established() { self.send_changes(is_all) } else { Ok(()) }
    }

    /// Unlike closing the connection, this makes the router drop the routes.
    pub fn cease(&mut self) -> Down {
        self.refuse(
            NotificationCode::Cease,
            cease_subcode::PEER_DECONFIGURED,
            Down::new("it is no longer wanted", "nothing"),
        )
    }

    /// For an established session.
    pub fn report(&self) -> SessionReport {
        SessionReport {
            peer: self.config.peer.ip(),
            asn: self.config.peer_asn,
            established: true,
            graceful_restart: self
                .capabilities
                .iter()
                .any(|it| matches!(it, Capability::GracefulRestart { .. })),
            bfd: None,
            route_count: self.sent.len(),
            routes: self.sent.keys().take(MAX_REPORTED_ROUTES).copied().collect(),
            problem: None,
        }
    }

    fn next_message(&mut self) -> Result<Option<Message>, DecodeError> {
        let length = peek_message_length(&self.input, MAX_MESSAGE_LEN)?.map(usize::from);
        let whole = length.filter(|length| *length <= self.input.len());
        whole
            .map(|length| decode_message(&mut self.input.split_to(length).freeze(), MAX_MESSAGE_LEN))
            .transpose()
    }

    fn accept(&mut self, open: OpenMessage, now: Duration) -> Result<(), Down> {
        let (asn, expected) = (open.four_byte_as(), self.config.peer_asn);
        if asn != expected {
            let down =
                Down::new(format!("the router has ASN {asn}, not {expected}"), "correct the peer's asn");
            return Err(self.refuse(NotificationCode::OpenMessage, open_subcode::BAD_PEER_AS, down));
        }
        if matches!(open.hold_time, 1 | 2) {
            let down = Down::new("the router wants a hold time under 3 s", "raise it there");
            return Err(self.refuse(
                NotificationCode::OpenMessage,
                open_subcode::UNACCEPTABLE_HOLD_TIME,
                down,
            ));
        }
        self.hold_time = Duration::from_secs(open.hold_time.min(self.config.hold_time).into());
        (self.capabilities, self.state) = (open.capabilities, State::OpenConfirm);
        self.keep_alive(now)
    }

    /// Those that the router takes. One that names none takes IPv4.
    fn families(&self) -> Vec<Family> {
        let offers = |family| {
            self.capabilities.contains(&Capability::MultiProtocol { afi: afi(family), safi: Safi::Unicast })
        };
        let names_any = self.capabilities.iter().any(|it| matches!(it, Capability::MultiProtocol { .. }));
        Family::BOTH
            .into_iter()
            .filter(|family| if names_any { offers(*family) } else { *family == Family::V4 })
            .collect()
    }

    /// With `is_all`, also the routes that the router has already.
    fn send_changes(&mut self, is_all: bool) -> Result<(), Down> {
        let (wanted, config) = (self.wanted.clone(), self.config.clone());
        let has_four_byte_asns =
            self.capabilities.iter().any(|it| matches!(it, Capability::FourOctetAs { .. }));
        for family in self.families() {
            let next_hop = [self.local].iter().chain(&wanted.next_hops).copied().find(|hop| family.has(*hop));
            let is_gone = |route: &IpNet, _: &mut u32| {
                family.has(route.addr()) && (next_hop.is_none() || !wanted.routes.contains_key(route))
            };
            let gone: Vec<_> = self.sent.extract_if(.., is_gone).map(|(route, _)| route).collect();
            gone.chunks(ROUTES_PER_MESSAGE)
                .try_for_each(|routes| self.send_update(withdraw(family, routes)))?;

            let Some(next_hop) = next_hop else { continue };
            let mut by_med = BTreeMap::<_, Vec<_>>::new();
            for (route, med) in wanted.routes.iter().filter(|(route, _)| family.has(route.addr())) {
                if self.sent.insert(*route, *med) != Some(*med) || is_all {
                    by_med.entry(*med).or_default().push(*route);
                }
            }
            for (med, routes) in by_med {
                let path = Path {
                    config: &config,
                    next_hop,
                    med,
                    communities: &wanted.communities,
                    has_four_byte_asns,
                };
                routes
                    .chunks(ROUTES_PER_MESSAGE)
                    .try_for_each(|routes| self.send_update(path.announce(routes)))?;
            }
        }
        Ok(())
    }

    fn keep_alive(&mut self, now: Duration) -> Result<(), Down> {
        self.keepalive_at = now + self.hold_time / 3;
        self.send(&Message::Keepalive)
    }

    fn malformed(&mut self, error: &DecodeError) -> Down {
        let (code, subcode, _) = error.to_notification();
        let why = format!("the router sent a malformed message ({:.200})", error.to_string());
        self.refuse(
            code,
            subcode,
            Down::new(why, "check that the peer's address and port are a BGP router's"),
        )
    }

    fn refuse(&mut self, code: NotificationCode, subcode: u8, down: Down) -> Down {
        self.send(&Message::Notification(NotificationMessage::new(code, subcode, Bytes::new())))
            .err()
            .unwrap_or(down)
    }

    fn send_update(&mut self, update: Result<UpdateMessage, EncodeError>) -> Result<(), Down> {
        self.send(&Message::Update(update.map_err(unsendable)?))
    }

    fn send(&mut self, message: &Message) -> Result<(), Down> {
        self.output.extend(encode_message(message).map_err(unsendable)?);
        Ok(())
    }
}

fn unsendable(error: EncodeError) -> Down {
    Down::new(format!("a message cannot be made: {error}"), "give fewer communities")
}

/// It must differ between nodes, stay the same across restarts, and pass for a host's address.
fn identifier(local: IpAddr) -> Ipv4Addr {
    match local {
        IpAddr::V4(address) => address,
        IpAddr::V6(address) => {
            let folded = address
                .octets()
                .into_iter()
                .fold(0u32, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
            Ipv4Addr::from_bits(10 << 24 | folded & 0xff_ffff)
        }
    }
}

#[cfg(test)]
mod tests;
