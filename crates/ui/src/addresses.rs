//! The addresses that the nodes announce: those of LoadBalancer Services and the VIP, and the BGP sessions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use bootlace_model::reason::Reason;
use bootlace_model::report::{Problem, SessionReport, VipReport};
use serde::Serialize;

use crate::nodes::{Search, Survey};
use crate::text::text;

const MOST_SHOWN: usize = 200;
/// A node's report lists no more addresses than this.
const MOST_REPORTED: usize = 100;

/// A Service of that type.
pub struct LoadBalancer {
    /// With its namespace.
    pub name: String,
    /// Such as `443/TCP`.
    pub ports: Vec<String>,
    /// Its ingress: addresses, or a cloud's host names.
    pub addresses: Vec<String>,
    /// Whether Bootlace has assigned them.
    pub is_ours: bool,
    /// Why Bootlace has not, if it says.
    pub refusal: Option<String>,
}

#[derive(Default)]
pub struct Services {
    pub load_balancers: Vec<LoadBalancer>,
    /// Why they cannot be listed.
    pub problem: Option<Problem>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressesView<'a> {
    pub addresses: Vec<Address<'a>>,
    address_count: usize,
    pub vips: Vec<Vip<'a>>,
    sessions: Vec<Session<'a>>,
    session_count: usize,
    problems: Vec<&'a Problem>,
}

#[derive(Default, Serialize)]
pub struct Address<'a> {
    /// Empty while a Service waits for one.
    pub address: String,
    /// Each with its ports.
    services: Vec<(String, &'a [String])>,
    /// The nodes that answer ARP or NDP for it.
    pub l2: BTreeSet<&'a str>,
    /// Those that have told a router of it.
    pub bgp: BTreeSet<&'a str>,
    pub state: State,
    refusal: Option<String>,
}

/// In the order of interest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Unannounced,
    Pending,
    #[default]
    Announced,
    /// No report has it, but they are missing or cut short.
    Unlisted,
    /// Another controller serves it.
    Foreign,
}

#[derive(Serialize)]
pub struct Vip<'a> {
    address: IpAddr,
    /// What each node that takes part says.
    pub nodes: BTreeMap<&'a str, &'a VipReport>,
}

#[derive(Serialize)]
struct Session<'a> {
    node: &'a str,
    #[serde(flatten)]
    report: &'a SessionReport,
    problems: Vec<Problem>,
}

impl<'a> AddressesView<'a> {
    pub fn new(survey: &'a Survey, services: &'a Services, search: &Search) -> Self {
        let (find, vips) = (search.text(), vips(survey));
        let mut addresses = addresses(survey, &services.load_balancers, &vips);
        addresses.retain(|row| {
            let names = row.services.iter().map(|(name, _)| &**name).chain([&*row.address]);
            names.chain(row.l2.union(&row.bgp).copied()).any(|name| name.contains(&find))
        });
        addresses.sort_by_cached_key(|row| (row.state, row.address.parse::<IpAddr>().ok()));

        let mut sessions: Vec<_> = (survey.sessions.iter())
            .filter(|(node, report)| node.contains(&find) || report.peer.to_string().contains(&find))
            .map(|(node, report)| Session { node, report, problems: report.problems().collect() })
            .collect();
        sessions.sort_by_key(|session| (session.report.established, session.problems.is_empty()));

        let of_vips = (survey.problems.iter())
            .filter(|problem| [Reason::VipNotHeld, Reason::VipHeldTwice].contains(&problem.reason));
        let (address_count, session_count) = (addresses.len(), sessions.len());
        addresses.truncate(MOST_SHOWN);
        sessions.truncate(MOST_SHOWN);
        let problems = of_vips.chain(&services.problem).collect();
        Self { addresses, address_count, vips, sessions, session_count, problems }
    }
}

fn vips(survey: &Survey) -> Vec<Vip<'_>> {
    let mut vips = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (node, report) in survey.reports() {
        for vip in &report.vips {
            let takes_part = *vip != VipReport::absent(vip.address);
            vips.entry(vip.address).or_default().extend(takes_part.then_some((node, vip)));
        }
    }
    vips.into_iter().map(|(address, nodes)| Vip { address, nodes }).collect()
}

fn addresses<'a>(survey: &'a Survey, services: &'a [LoadBalancer], vips: &[Vip]) -> Vec<Address<'a>> {
    let mut known = BTreeMap::<String, Address>::new();
    for (node, report) in survey.reports() {
        for address in &report.announced {
            known.entry(address.to_string()).or_default().l2.insert(node);
        }
    }
    for (node, session) in &survey.sessions {
        let hosts = session.routes.iter().filter(|route| route.prefix_len() == route.max_prefix_len());
        for route in hosts.filter(|route| vips.iter().all(|vip| vip.address != route.addr())) {
            known.entry(route.addr().to_string()).or_default().bgp.insert(node);
        }
    }
    let is_incomplete = survey.nodes.is_empty()
        || survey.reports().any(|(_, report)| report.announced.len() >= MOST_REPORTED)
        || survey.sessions.iter().any(|(_, session)| session.route_count > session.routes.len());

    let mut pending = Vec::new();
    for service in services {
        let (entry, refusal) = ((text(&service.name), &*service.ports), service.refusal.as_deref().map(text));
        let state = match (service.is_ours, is_incomplete) {
            (false, _) => State::Foreign,
            (true, true) => State::Unlisted,
            (true, false) => State::Unannounced,
        };
        for address in &service.addresses {
            let row = known.entry(text(address)).or_insert_with(|| Address { state, ..Address::default() });
            row.services.push(entry.clone());
            row.refusal = row.refusal.take().or(refusal.clone());
        }
        if service.addresses.is_empty() {
            pending.push(Address {
                services: vec![entry],
                state: State::Pending,
                refusal,
                ..Address::default()
            });
        }
    }
    known.into_iter().map(|(address, row)| Address { address, ..row }).chain(pending).collect()
}
