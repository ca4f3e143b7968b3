//! Completes each event from what came before it: a connection's Service, a response's request, and the
//! name under which an outside address was looked up.

use std::net::IpAddr;
use std::sync::Arc;

use crate::api::flow::LostEventSource;
use crate::api::{SECOND, now};
use crate::party::Party;
use crate::recent::Recent;
use crate::record::{Application, Frontend, Kind, Message, Record, Transport};
use crate::store::Store;
use crate::wire::{dns, http};

/// Each table's entries. These are the most that fit a hash table of a power of two.
const CONNECTIONS: usize = 28672;
const REQUESTS: usize = 7168;
const NAMES: usize = 7168;
/// Programs keep using an address long after its record has expired.
const NAME_GRACE_SECONDS: u64 = 3600;

pub struct Event {
    pub record: Record,
    /// The start of what a [`Kind::Data`] packet carries.
    pub payload: Box<[u8]>,
}

#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// Events for which the kernel's ring had no room.
    pub lost_in_kernel: u64,
    /// Events for which the way to the recorder had none.
    pub lost_in_queue: u64,
}

/// The client's end, then the server's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Connection {
    addresses: [IpAddr; 2],
    ports: [u16; 2],
    is_tcp: bool,
}

pub struct Recorder {
    store: Arc<Store>,
    services: Recent<Connection, Arc<Frontend>>,
    /// When each unanswered query was sent, by its ID.
    queries: Recent<(Connection, u16), u64>,
    requests: Recent<Connection, (u64, Option<Arc<http::Request>>)>,
    /// By client and address, with the time until which it holds. No pod can name an address for another.
    names: Recent<[IpAddr; 2], (Arc<str>, u64)>,
}

impl Recorder {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            services: Recent::new(CONNECTIONS),
            queries: Recent::new(REQUESTS),
            requests: Recent::new(REQUESTS),
            names: Recent::new(NAMES),
        }
    }

    pub fn record(&mut self, batch: Batch) {
        let store = self.store.clone();
        store.add(batch.events.into_iter().filter_map(|event| self.complete(event)));
        store.add_loss(now(), LostEventSource::PerfEventRingBuffer, batch.lost_in_kernel);
        store.add_loss(now(), LostEventSource::ObserverEventsQueue, batch.lost_in_queue);
    }

    /// `None` for a payload that is neither DNS nor HTTP.
    fn complete(&mut self, Event { mut record, payload }: Event) -> Option<Record> {
        let (client, server) = (record.client(), record.server());
        let connection = Connection {
            addresses: [client.address, server.address],
            ports: [client.port, server.port],
            is_tcp: matches!(record.transport, Transport::Tcp { .. }),
        };
        record.service = match (&record.kind, record.service.take()) {
            // Only TCP is translated at the socket. Other packets name their Service themselves.
            (_, dialled) if !connection.is_tcp => dialled,
            (Kind::Start, Some(service)) => {
                self.services.insert(connection, service.clone());
                Some(service)
            }
            (Kind::Start, None) => self.services.remove(&connection).and(None),
            (Kind::End, dialled) => dialled.or(self.services.remove(&connection)),
            (Kind::Signal | Kind::Data, dialled) => {
                dialled.or_else(|| self.services.get(&connection).cloned())
            }
            (Kind::Dropped(_) | Kind::Audited(_), dialled) => dialled,
        };
        match record.kind {
            Kind::End => drop(self.requests.remove(&connection)),
            // The port tells nothing, since a Service's 53 may lead to any.
            Kind::Data => {
                let http =
                    connection.is_tcp.then(|| self.read_http(connection, record.time, &payload)).flatten();
                record.application =
                    Some(http.or_else(|| self.read_dns(connection, record.time, &payload))?.into());
            }
            _ => {}
        }
        let server = if record.is_reply { &mut record.source } else { &mut record.destination };
        if let Party::World(name) = &mut server.party {
            let known = self.names.get(&connection.addresses).filter(|(_, until)| record.time < *until);
            *name = known.map(|(name, _)| name.clone());
        }
        Some(record)
    }

    fn read_dns(&mut self, connection: Connection, time: u64, payload: &[u8]) -> Option<Application> {
        let message = if connection.is_tcp { dns::parse_segment(payload) } else { dns::parse(payload) }?;
        if !message.is_response {
            self.queries.insert((connection, message.id), time);
            return Some(Application { message: Message::Dns(message), latency: None });
        }
        let asked_at = self.queries.remove(&(connection, message.id));
        if asked_at.is_some() {
            let name: Arc<str> = message.query.trim_end_matches('.').into();
            let until =
                time.saturating_add((u64::from(message.ttl.unwrap_or(0)) + NAME_GRACE_SECONDS) * SECOND);
            for address in &message.addresses {
                self.names.insert([connection.addresses[0], *address], (name.clone(), until));
            }
        }
        Some(Application {
            message: Message::Dns(message),
            latency: asked_at.map(|at| time.saturating_sub(at)),
        })
    }

    fn read_http(&mut self, connection: Connection, time: u64, payload: &[u8]) -> Option<Application> {
        let mut message = http::parse(payload).filter(|message| !message.is_interim())?;
        let mut latency = None;
        if message.status.is_none() {
            self.requests.insert(connection, (time, message.request.clone()));
        } else if let Some((sent_at, request)) = self.requests.remove(&connection) {
            (message.request, latency) = (request, Some(time.saturating_sub(sent_at)));
        }
        Some(Application { message: Message::Http(message), latency })
    }
}

#[cfg(test)]
mod tests {
    use crate::party::Party;
    use crate::record::{End, Kind, Record, Transport};
    use crate::testing::{dns_answer, dns_exchange, event_of, http_exchange, recorded, reply, syn};

    #[test]
    fn a_response_gets_its_request_its_latency_and_its_service() {
        let end = event_of(Record { kind: Kind::End, service: None, ..syn() }, b"");
        let reused = event_of(Record { service: None, ..syn() }, b"");
        let flows = recorded(http_exchange().into_iter().chain([end, reused]));
        let summaries: Vec<_> = flows.iter().map(|flow| &*flow.summary).collect();
        assert_eq!(summaries[1..3], ["HTTP/1.1 GET /cart", "HTTP/1.1 503 (GET /cart) in 20.0ms"]);
        let services =
            flows.iter().map(|flow| (flow.source_service.is_some(), flow.destination_service.is_some()));
        assert!(services.eq([(false, true), (false, true), (true, false), (false, true), (false, false)]));
    }

    #[test]
    fn lookups_do_not_make_a_connection_forget_its_service() {
        let lookups = (0..super::CONNECTIONS as u16).map(|port| {
            let mut lookup = Record { transport: Transport::Udp, ..syn() };
            lookup.source.port = port;
            lookup
        });
        let end = Record { kind: Kind::End, service: None, ..reply(&syn()) };
        let flows = recorded([syn()].into_iter().chain(lookups).chain([end]).map(|one| event_of(one, b"")));
        assert!(flows.last().unwrap().source_service.is_some());
    }

    #[test]
    fn an_answer_names_an_address_only_for_the_pod_that_asked() {
        let to_world = |last: u8| {
            let destination = End { address: [192, 0, 2, last].into(), port: 443, party: Party::World(None) };
            Record { destination, service: None, ..syn() }
        };
        let [query, answer] = dns_exchange();
        let unasked =
            event_of(reply(&query.record), &dns_answer(99, "bank.example", &[[192, 0, 2, 2].into()]));
        let mut from_another = to_world(1);
        from_another.source.address = [10, 42, 0, 99].into();
        let connections = [to_world(1), to_world(2), from_another].map(|record| event_of(record, b""));
        let flows = recorded([query, answer, unasked].into_iter().chain(connections));
        assert_eq!(flows[1].summary, "DNS Answer shop.example.com. A: 192.0.2.1 in 20.0ms");
        let names: Vec<_> = flows[3..].iter().map(|flow| flow.destination_names.concat()).collect();
        assert_eq!(names, ["shop.example.com", "", ""]);
    }
}
