//! Flows for the tests: the pod `shop/cart-1` of node n1 calls the Service `data/db`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::ipcache::CachedPod;
use bootlace_model::objects::{Name, Pod, Profile, Workload};
use bootlace_model::policy::{self, PolicyName};
use futures::StreamExt;
use simple_dns::rdata::{CNAME, RData};
use simple_dns::{CLASS, Packet, Question, ResourceRecord, TYPE};

use crate::api::SECOND;
use crate::api::flow::Flow;
use crate::api::observer::GetFlowsRequest;
use crate::drops::{Denial, Reason, SourceNat};
use crate::filter::Query;
use crate::party::Party;
use crate::record::{End, Frontend, Kind, Record, Transport};
use crate::{Batch, Event, Metrics, Recorder, Store};

pub const TIME: u64 = 1_700_000_000 * SECOND;
const LATENCY: u64 = SECOND / 50;

fn pod(namespace: &str, app: &str, node: &str) -> Arc<CachedPod> {
    let profile = Profile { labels: [("app", app)].into_iter().collect(), ..Profile::default() };
    let workload = Some(Workload { kind: "Deployment".into(), name: app.into() });
    let pod = Pod { node: node.into(), workload, profile: profile.into(), ..Pod::default() };
    Arc::new(CachedPod { name: Name::new(namespace, &format!("{app}-1")), pod })
}

pub fn syn() -> Record {
    let (client, server) =
        (Party::LocalPod(pod("shop", "cart", "n1")), Party::RemotePod(pod("data", "db", "n2")));
    Record {
        time: TIME,
        kind: Kind::Start,
        source: End { address: [10, 42, 0, 5].into(), port: 40000, party: client },
        destination: End { address: [10, 42, 1, 7].into(), port: 8080, party: server },
        transport: Transport::Tcp { flags: 0x02 },
        is_reply: false,
        is_forwarded_by_peer: false,
        service: Some(
            Frontend { name: Name::new("data", "db"), address: ([10, 43, 0, 9], 80).into() }.into(),
        ),
        verdicts: Default::default(),
        application: None,
    }
}

pub fn denied() -> Record {
    let policies =
        Some([PolicyName { name: Name::new("shop", "lockdown"), kind: policy::Kind::NetworkPolicy }].into());
    Record {
        kind: Kind::Dropped(Denial {
            reason: Reason::named("policy_egress").unwrap(),
            rule: None,
            policies,
            source_nat: SourceNat::None,
        }),
        ..syn()
    }
}

pub fn reply(request: &Record) -> Record {
    let (source, destination) = (request.destination.clone(), request.source.clone());
    Record { time: request.time + LATENCY, source, destination, is_reply: true, ..request.clone() }
}

pub fn event_of(record: Record, payload: &[u8]) -> Event {
    Event { record, payload: payload.into() }
}

/// The connection's start, a request, an interim response and the response.
pub fn http_exchange() -> [Event; 4] {
    let request =
        Record { kind: Kind::Data, transport: Transport::Tcp { flags: 0x18 }, service: None, ..syn() };
    [
        event_of(syn(), b""),
        event_of(request.clone(), b"GET /cart?user=1 HTTP/1.1\r\n"),
        event_of(reply(&request), b"HTTP/1.1 100 Continue\r\n"),
        event_of(reply(&request), b"HTTP/1.1 503 Busy\r\n"),
    ]
}

pub fn dns_exchange() -> [Event; 2] {
    let mut query = Record { kind: Kind::Data, transport: Transport::Udp, service: None, ..syn() };
    query.destination.port = 53;
    let answer = event_of(reply(&query), &dns_answer(1, "shop.example.com", &[[192, 0, 2, 1].into()]));
    [event_of(query, &dns_query(1, "shop.example.com")), answer]
}

fn question(name: &str) -> Question<'_> {
    Question::new(simple_dns::Name::new_unchecked(name), TYPE::A.into(), CLASS::IN.into(), false)
}

pub fn dns_query(id: u16, name: &str) -> Vec<u8> {
    let mut packet = Packet::new_query(id);
    packet.questions.push(question(name));
    packet.build_bytes_vec().unwrap()
}

/// By way of an alias, and compressed.
pub fn dns_answer(id: u16, name: &str, addresses: &[IpAddr]) -> Vec<u8> {
    let (mut packet, alias) = (Packet::new_reply(id), simple_dns::Name::new_unchecked("edge.Example.com"));
    packet.questions.push(question(name));
    packet.answers.push(ResourceRecord::new(
        question(name).qname,
        CLASS::IN,
        60,
        RData::CNAME(CNAME(alias.clone())),
    ));
    for address in addresses {
        let data = match *address {
            IpAddr::V4(address) => RData::A(address.into()),
            IpAddr::V6(address) => RData::AAAA(address.into()),
        };
        packet.answers.push(ResourceRecord::new(alias.clone(), CLASS::IN, 30, data));
    }
    packet.build_bytes_vec_compressed().unwrap()
}

pub fn store_of(metrics: Metrics, events: impl IntoIterator<Item = Event>) -> Arc<Store> {
    let store = Store::new("n1", 100, metrics);
    Recorder::new(store.clone()).record(Batch { events: events.into_iter().collect(), ..Batch::default() });
    store
}

pub fn past_flows(store: &Arc<Store>, request: &GetFlowsRequest) -> Vec<Flow> {
    let answer = store.clone().answer(Query::new(request, "n1").unwrap(), Duration::ZERO).collect::<Vec<_>>();
    let responses = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(answer);
    responses.iter().filter_map(|response| response.flow().cloned()).collect()
}

pub fn recorded(events: impl IntoIterator<Item = Event>) -> Vec<Flow> {
    past_flows(&store_of(Metrics::default(), events), &GetFlowsRequest::default())
}
