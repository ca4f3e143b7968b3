//! Which LoadBalancer Service gets which address of `loadBalancer.pools`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::net::{Family, Span};
use crate::node_ipam::after;
use crate::objects::{Name, Node};
use crate::reason::Reason;
use crate::report::Problem;

/// The `loadBalancerClass` that names Bootlace. A Service without a class is served too.
pub const CLASS: &str = "bootlace.io/load-balancer";
/// On a Service: the addresses it asks for, one a family at most, separated by commas.
pub const REQUEST_ANNOTATION: &str = "bootlace.io/load-balancer-ips";
/// The type of the condition in which a Service is told the outcome.
pub const CONDITION: &str = "bootlace.io/AddressAssigned";
/// The condition's reason when all is well.
pub const ASSIGNED: &str = "Assigned";

/// The UID of the Service to which each address is promised. An address is written here before a
/// Service shows it, and stays until the Service no longer does.
pub type Ledger = BTreeMap<IpAddr, Box<str>>;

/// A Service, as far as addresses go.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Applicant {
    pub uid: Box<str>,
    /// In RFC 3339, which sorts by time. The older Service wins a tie.
    pub created: Box<str>,
    /// `None` unless it is a LoadBalancer Service of our class or none.
    pub wish: Option<Wish>,
    /// The addresses in `status.loadBalancer.ingress`.
    pub shown: Vec<IpAddr>,
    pub shows_hostname: bool,
    /// Its ClusterIPs and `externalIPs`.
    pub other_addresses: Vec<IpAddr>,
    pub condition: Option<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wish {
    pub families: Vec<Family>,
    /// `RequireDualStack`. Otherwise a family without any pool is left out quietly.
    pub needs_every_family: bool,
    pub requested: Vec<IpAddr>,
    /// Why a request cannot be read.
    pub flaw: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub reason: String,
    pub message: String,
}

impl Applicant {
    /// Whether a plan can depend on this Service.
    pub fn matters(&self, pools: &[Span]) -> bool {
        let mut addresses = self.shown.iter().chain(&self.other_addresses);
        self.wish.is_some() || self.condition.is_some() || addresses.any(|address| is_pooled(pools, *address))
    }
}

/// Addresses that no Service may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Reserved {
    pub range: IpNet,
    /// Completes "the address is ...".
    pub what: String,
}

impl Reserved {
    pub fn vip(address: IpAddr) -> Self {
        Self { range: address.into(), what: "the API server's address".into() }
    }

    pub fn inside(kind: &str, range: IpNet) -> Self {
        Self { range, what: format!("inside the {kind} range {range}") }
    }

    pub fn by_node(name: &Name, node: &Node) -> Vec<Self> {
        let own =
            |address: IpAddr| Self { range: address.into(), what: format!("an address of node {name}") };
        node.addresses()
            .map(own)
            .chain(node.pod_cidrs.iter().map(|cidr| Self::inside("pod", *cidr)))
            .collect()
    }

    pub fn matters(&self, pools: &[Span]) -> bool {
        pools.iter().any(|pool| pool.first <= self.range.broadcast() && self.range.network() <= pool.last)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub ledger: Ledger,
    /// Only for the Services whose status must change.
    pub edits: BTreeMap<Name, Edit>,
}

#[derive(Debug, PartialEq)]
pub struct Edit {
    /// `None` leaves the ingress as it is.
    pub addresses: Option<Vec<IpAddr>>,
    /// `None` removes the condition.
    pub condition: Option<Condition>,
    /// Each is worth an Event.
    pub warnings: Vec<Problem>,
}

/// A Service keeps what it has; then requests are granted; then the lowest free addresses are given out.
pub fn plan(pools: &[Span], reserved: &[Reserved], ledger: &Ledger, services: &[(Name, Applicant)]) -> Plan {
    let mut by_age: Vec<_> = services.iter().collect();
    by_age.sort_by_key(|(name, service)| (&service.created, name));
    let mut cases: Vec<_> =
        by_age.into_iter().map(|(name, service)| Case::new(name, service, pools, ledger)).collect();

    let mut stock = Stock::new(pools, reserved, ledger, &cases);
    cases.iter_mut().for_each(|case| case.keep(&stock));
    cases.iter_mut().for_each(|case| case.request(&mut stock));
    cases.iter_mut().for_each(|case| case.fill(&mut stock));

    let mut plan = Plan::default();
    for case in cases {
        let is_promised = |address: &&IpAddr| ledger.get(address) == Some(&case.service.uid);
        let still_shown = case.service.shown.iter().filter(is_promised);
        plan.ledger
            .extend(still_shown.chain(&case.given).map(|address| (*address, case.service.uid.clone())));
        let name = case.name.clone();
        plan.edits.extend(case.into_edit().map(|edit| (name, edit)));
    }
    plan
}

fn is_pooled(pools: &[Span], address: IpAddr) -> bool {
    pools.iter().any(|pool| pool.contains(address))
}

/// Often a subnet's own address or its broadcast, so it is given only on request.
fn is_an_edge(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => matches!(v4.octets()[3], 0 | 255),
        IpAddr::V6(v6) => v6.to_bits().trailing_zeros() >= 64,
    }
}

/// The pools, and who has what.
struct Stock<'a> {
    /// Each with the first address that may still be free.
    pools: Vec<(Span, Option<IpAddr>)>,
    reserved: &'a [Reserved],
    owners: BTreeMap<IpAddr, &'a Name>,
    /// Addresses that a Service uses without having them from us.
    squatters: BTreeMap<IpAddr, &'a Name>,
}

impl<'a> Stock<'a> {
    fn new(pools: &[Span], reserved: &'a [Reserved], ledger: &Ledger, cases: &[Case<'a>]) -> Self {
        let by_uid: BTreeMap<_, _> = cases
            .iter()
            .filter(|case| case.wish.is_some())
            .map(|case| (&case.service.uid, case.name))
            .collect();
        let mut owners: BTreeMap<_, _> =
            ledger.iter().filter_map(|(address, uid)| Some((*address, *by_uid.get(uid)?))).collect();
        for case in cases {
            for address in &case.service.shown {
                owners.entry(*address).or_insert(case.name);
            }
        }
        let mut squatters = BTreeMap::new();
        for case in cases {
            let foreign = case.service.shown.iter().filter(|_| case.wish.is_none());
            let used = foreign.chain(&case.service.other_addresses);
            let used = used.filter(|address| owners.get(address) != Some(&case.name));
            squatters.extend(used.map(|address| (*address, case.name)));
        }
        Self {
            pools: pools.iter().map(|pool| (*pool, Some(pool.first))).collect(),
            reserved,
            owners,
            squatters,
        }
    }

    /// Why the Service `name` may not keep an address.
    fn objection(&self, address: IpAddr, name: &Name) -> Option<String> {
        if !self.pools.iter().any(|(pool, _)| pool.contains(address)) {
            return Some("outside loadBalancer.pools".into());
        }
        if let Some(reserved) = self.reserved.iter().find(|reserved| reserved.range.contains(&address)) {
            return Some(reserved.what.clone());
        }
        self.owners
            .get(&address)
            .filter(|owner| **owner != name)
            .map(|owner| format!("held by Service {owner}"))
    }

    fn squatter(&self, address: IpAddr, name: &Name) -> Option<String> {
        let other = self.squatters.get(&address).filter(|other| **other != name)?;
        Some(format!("used by Service {other}"))
    }

    fn has_pool(&self, family: Family) -> bool {
        self.pools.iter().any(|(pool, _)| family.has(pool.first))
    }

    /// Jumps over reserved ranges, as an IPv6 one has too many addresses to try each.
    fn take_free(&mut self, family: Family, name: &'a Name) -> Option<IpAddr> {
        for (pool, next) in self.pools.iter_mut().filter(|(pool, _)| family.has(pool.first)) {
            while let Some(address) = next.filter(|address| pool.contains(*address)) {
                let reserved = self.reserved.iter().find(|reserved| reserved.range.contains(&address));
                *next = after(reserved.map_or(address, |reserved| reserved.range.broadcast()));
                let is_used = self.owners.contains_key(&address) || self.squatters.contains_key(&address);
                if reserved.is_none() && !is_used && !is_an_edge(address) {
                    self.owners.insert(address, name);
                    return Some(address);
                }
            }
        }
        None
    }
}

/// One Service on its way through the plan.
struct Case<'a> {
    name: &'a Name,
    service: &'a Applicant,
    /// `None` if the Service is not ours to serve.
    wish: Option<&'a Wish>,
    given: Vec<IpAddr>,
    /// What stays wrong. The first goes into the condition.
    faults: Vec<Problem>,
    withdrawals: Vec<Problem>,
}

impl<'a> Case<'a> {
    fn new(name: &'a Name, service: &'a Applicant, pools: &[Span], ledger: &Ledger) -> Self {
        let is_ours =
            |address: &IpAddr| is_pooled(pools, *address) || ledger.get(address) == Some(&service.uid);
        // Overwriting another controller's answer would start a fight with it.
        let is_served_elsewhere = service.shows_hostname || !service.shown.iter().all(is_ours);
        let wish = service.wish.as_ref().filter(|_| !is_served_elsewhere);
        let fault = (service.wish.is_some() && is_served_elsewhere).then(|| {
            Problem::new(
                Reason::ServedElsewhere,
                "another controller has given this Service an address outside loadBalancer.pools",
                "give each Service the loadBalancerClass of the controller that should serve it",
            )
        });
        Self {
            name,
            service,
            wish,
            given: Vec::new(),
            faults: Vec::from_iter(fault),
            withdrawals: Vec::new(),
        }
    }

    fn has(&self, family: Family) -> bool {
        self.given.iter().any(|address| family.has(*address))
    }

    fn keep(&mut self, stock: &Stock) {
        let Some(wish) = self.wish else { return };
        let promised =
            stock.owners.iter().filter(|(_, owner)| **owner == self.name).map(|(address, _)| address);
        for &address in self.service.shown.iter().chain(promised) {
            let family = Family::of(address);
            if self.has(family) || !wish.families.contains(&family) {
                continue;
            }
            match stock.objection(address, self.name) {
                None => self.given.push(address),
                Some(why) if self.service.shown.contains(&address) => self.withdrawals.push(Problem::new(
                    Reason::AddressWithdrawn,
                    format!("{address} was taken back, because it is {why}"),
                    "point the Service's clients at its new address",
                )),
                Some(_) => {}
            }
            // Spares a settled Service the search for promises.
            if self.given.len() == wish.families.len() {
                break;
            }
        }
        self.withdrawals.sort();
        self.withdrawals.dedup();
    }

    /// A request that cannot be granted costs the Service nothing that it has.
    fn request(&mut self, stock: &mut Stock<'a>) {
        let Some(wish) = self.wish else { return };
        if let Some(flaw) = wish.mistake() {
            let fix = format!(
                "give one address a family in spec.loadBalancerIP or the annotation {REQUEST_ANNOTATION}"
            );
            return self.faults.push(Problem::new(Reason::BadRequest, flaw, fix));
        }
        for &address in &wish.requested {
            if self.given.contains(&address) {
                continue;
            }
            if let Some(why) =
                stock.objection(address, self.name).or_else(|| stock.squatter(address, self.name))
            {
                let message = format!("the requested address {address} is {why}");
                self.faults.push(Problem::new(
                    Reason::AddressUnavailable,
                    message,
                    "ask for a free address of the pools",
                ));
            } else {
                stock.owners.insert(address, self.name);
                self.given.retain(|held| !Family::of(address).has(*held));
                self.given.push(address);
            }
        }
    }

    fn fill(&mut self, stock: &mut Stock<'a>) {
        let Some(wish) = self.wish.filter(|wish| wish.mistake().is_none()) else { return };
        let can_do_without =
            !wish.needs_every_family && wish.families.iter().any(|family| stock.has_pool(*family));
        for &family in &wish.families {
            let is_requested = wish.requested.iter().any(|address| family.has(*address));
            if self.has(family) || is_requested || (can_do_without && !stock.has_pool(family)) {
                continue;
            }
            match stock.take_free(family, self.name) {
                Some(address) => self.given.push(address),
                None => self.faults.push(exhaustion(family, stock)),
            }
        }
        self.given.sort_by_key(|address| wish.families.iter().position(|family| family.has(*address)));
        // Anyone may write externalIPs, so they never cost a Service its address.
        self.faults.extend(self.given.iter().filter_map(|address| {
            let message = format!("{address} is also {}", stock.squatter(*address, self.name)?);
            Some(Problem::new(Reason::AddressConflict, message, "take the address off that Service"))
        }));
    }

    fn into_edit(self) -> Option<Edit> {
        let condition = self.service.wish.as_ref().map(|_| match self.faults.first() {
            Some(fault) => Condition { reason: fault.reason.to_string(), message: fault.to_string() },
            None => Condition { reason: ASSIGNED.into(), message: "from loadBalancer.pools".into() },
        });
        let addresses = (self.wish.is_some() && self.given != self.service.shown).then_some(self.given);
        let warnings = [self.withdrawals, self.faults].concat();
        (addresses.is_some() || condition != self.service.condition).then_some(Edit {
            addresses,
            condition,
            warnings,
        })
    }
}

impl Wish {
    fn mistake(&self) -> Option<String> {
        let of_family = |family: Family| {
            let mut requested = self.requested.iter().filter(|address| family.has(**address));
            let first = requested.next()?;
            match requested.find(|other| *other != first) {
                Some(second) => Some(format!("both {first} and {second} are requested")),
                None if self.families.contains(&family) => None,
                None => Some(format!("{first} is requested, but spec.ipFamilies lacks {family}")),
            }
        };
        self.flaw.clone().or_else(|| Family::BOTH.into_iter().find_map(of_family))
    }
}

fn exhaustion(family: Family, stock: &Stock) -> Problem {
    let pools: Vec<_> = stock.pools.iter().map(|(pool, _)| *pool).collect();
    let overlap =
        stock.reserved.iter().find(|reserved| family.has(reserved.range.addr()) && reserved.matters(&pools));
    let overlap = overlap.map(|Reserved { what, .. }| format!("; the pools include what is {what}"));
    Problem::new(
        Reason::PoolExhausted,
        format!("loadBalancer.pools has no free {family} address{}", overlap.unwrap_or_default()),
        "add addresses to loadBalancer.pools, or delete a LoadBalancer Service",
    )
}

#[cfg(test)]
mod tests;
