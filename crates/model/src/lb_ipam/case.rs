//! One Service on its way through the plan.

use std::net::IpAddr;

use super::applicant::{ASSIGNED, Applicant, CLASS, Condition, REQUEST_ANNOTATION, Wish};
use super::stock::Stock;
use crate::labels::Labels;
use crate::net::Family;
use crate::objects::Name;
use crate::pools::Pool;
use crate::reason::Reason;
use crate::report::Problem;
use crate::settings::LoadBalancer;

#[derive(Debug, PartialEq)]
pub struct Edit {
    /// `None` leaves the ingress as it is.
    pub addresses: Option<Vec<IpAddr>>,
    /// `None` removes the condition.
    pub condition: Option<Condition>,
    /// Each is worth an Event.
    pub warnings: Vec<Problem>,
}

pub(super) struct Case<'a> {
    pub name: &'a Name,
    pub service: &'a Applicant,
    is_our_class: bool,
    /// `None` if the Service is not ours to serve.
    wish: Option<&'a Wish>,
    /// Those that select it, the ones with a selector first.
    pools: Vec<&'a Pool>,
    promised: Vec<IpAddr>,
    given: Vec<IpAddr>,
    /// What stays wrong. The first goes into the condition.
    faults: Vec<Problem>,
    withdrawals: Vec<Problem>,
}

impl<'a> Case<'a> {
    /// `namespace` has its labels, if they are known.
    pub fn new(
        name: &'a Name,
        service: &'a Applicant,
        namespace: Option<&Labels>,
        promised: Vec<IpAddr>,
        settings: &'a LoadBalancer,
    ) -> Self {
        let is_served = |class: &str| class == CLASS || settings.classes.iter().any(|it| &**it == class);
        let wish = service.wish.as_ref().filter(|wish| wish.class.as_deref().is_none_or(is_served));
        let is_ours = |address: &IpAddr| settings.pools.contains(*address) || promised.contains(address);
        // Overwriting another controller's answer would start a fight with it.
        let is_served_elsewhere = service.shows_hostname || !service.shown.iter().all(is_ours);
        let fault = (wish.is_some() && is_served_elsewhere).then(|| {
            Problem::new(
                Reason::ServedElsewhere,
                "another controller has given this Service an address outside loadBalancer.pools",
                "give each Service the loadBalancerClass of the controller that should serve it",
            )
        });
        let selects = |pool: &&Pool| {
            wish.is_some_and(|wish| pool.service_selector.matches(&wish.labels))
                && (pool.namespace_selector.0.is_empty()
                    || namespace.is_some_and(|it| pool.namespace_selector.matches(it)))
        };
        let mut pools: Vec<_> = settings.pools.iter().filter(selects).collect();
        pools.sort_by_key(|pool| !pool.is_selective());
        Self {
            name,
            service,
            is_our_class: wish.is_some(),
            wish: wish.filter(|_| !is_served_elsewhere),
            pools,
            promised,
            given: Vec::new(),
            faults: Vec::from_iter(fault),
            withdrawals: Vec::new(),
        }
    }

    pub fn claim_promised(&self, stock: &mut Stock<'a>) {
        let promised = self.promised.iter().filter(|_| self.wish.is_some());
        promised.for_each(|address| stock.give(*address, (self.name, self.wish)));
    }

    pub fn claim_shown(&self, stock: &mut Stock<'a>) {
        for &address in &self.service.shown {
            if !stock.is_held(address) {
                stock.give(address, (self.name, self.wish));
            }
        }
    }

    pub fn declare_other_uses(&self, stock: &mut Stock<'a>) {
        let foreign = self.service.shown.iter().filter(|_| self.wish.is_none());
        for &address in foreign.chain(&self.service.other_addresses) {
            let is_its_own = self.wish.is_some() && self.service.shown.contains(&address);
            if !is_its_own && !stock.is_held_by(address, self.name) {
                stock.note_use(address, self.name);
            }
        }
    }

    pub fn keep(&mut self, stock: &mut Stock<'a>) {
        let Some(wish) = self.wish else { return };
        let promised = self.promised.iter().filter(|address| !self.service.shown.contains(address));
        for address in self.service.shown.iter().chain(promised).copied().collect::<Vec<_>>() {
            let family = Family::of(address);
            if (self.has(family) && !wish.requested.contains(&address)) || !wish.families.contains(&family) {
                continue;
            }
            match stock.objection(address, self.name, wish, &self.pools) {
                None => self.take(address, stock),
                Some(why) if self.service.shown.contains(&address) => self.withdrawals.push(Problem::new(
                    Reason::AddressWithdrawn,
                    format!("{address} was taken back, because it is {why}"),
                    "point the Service's clients at its new address",
                )),
                Some(_) => {}
            }
        }
    }

    /// A request that cannot be granted costs the Service nothing that it has.
    pub fn request(&mut self, stock: &mut Stock<'a>) {
        let Some(wish) = self.wish else { return };
        if let Some(flaw) = wish.mistake() {
            let fix = format!(
                "give one address a family in spec.loadBalancerIP or the annotation {REQUEST_ANNOTATION}"
            );
            return self.faults.push(Problem::new(Reason::BadRequest, flaw, fix));
        }
        if let Some(name) =
            wish.pool.as_ref().filter(|name| self.pools.iter().all(|pool| pool.name != **name))
        {
            let exists = stock.pools.iter().any(|pool| pool.name == *name);
            let why = if exists { "does not select this Service" } else { "is not in loadBalancer.pools" };
            let fix = "ask for another pool, or change loadBalancer.pools";
            return self.faults.push(Problem::new(
                Reason::AddressUnavailable,
                format!("the requested pool {name:?} {why}"),
                fix,
            ));
        }
        for &address in &wish.requested {
            let elsewhere =
                || (!self.is_in_requested_pool(address)).then(|| "outside the requested pool".into());
            let squatter = || stock.squatter(address, self.name).filter(|_| !self.given.contains(&address));
            match stock.objection(address, self.name, wish, &self.pools).or_else(squatter).or_else(elsewhere)
            {
                Some(why) => self.faults.push(Problem::new(
                    Reason::AddressUnavailable,
                    format!("the requested address {address} is {why}"),
                    "ask for a free address of the pools",
                )),
                None => {
                    self.given
                        .retain(|held| !Family::of(address).has(*held) || wish.requested.contains(held));
                    self.take(address, stock);
                }
            }
        }
    }

    pub fn fill(&mut self, stock: &mut Stock<'a>) {
        let Some(wish) = self.wish else { return };
        let offers = |pool: &&Pool| wish.pool.as_ref().map_or(pool.auto_assign, |name| pool.name == *name);
        let pools: Vec<_> = self.pools.iter().copied().filter(offers).collect();
        let has_pool =
            |family: Family| pools.iter().flat_map(|pool| &pool.addresses).any(|it| family.has(it.first));
        let has_some = wish.families.iter().any(|family| has_pool(*family));
        // A Service whose request has failed gets no address in its place.
        let families = if self.faults.is_empty() { &wish.families[..] } else { &[] };
        for &family in families {
            if self.given.iter().any(|held| family.has(*held) && self.is_in_requested_pool(*held)) {
                continue;
            }
            let can_share = |address: &IpAddr| {
                family.has(*address)
                    && self.is_in_requested_pool(*address)
                    && stock.objection(*address, self.name, wish, &self.pools).is_none()
            };
            let shared = stock.shared_by(wish).find(can_share);
            let can_do_without =
                !wish.needs_every_family && (has_some || !self.given.is_empty()) && !has_pool(family);
            match shared.or_else(|| stock.next_free(family, &pools)) {
                Some(address) => {
                    self.given.retain(|held| !family.has(*held));
                    self.take(address, stock);
                }
                None if can_do_without => self.given.retain(|held| !family.has(*held)),
                None => self.faults.push(exhaustion(family, wish, stock)),
            }
        }
        self.given.sort_by_key(|address| wish.families.iter().position(|family| family.has(*address)));
        // Anyone may write externalIPs, so they never cost a Service its address.
        self.faults.extend(self.given.iter().filter_map(|address| {
            let message = format!("{address} is also {}", stock.squatter(*address, self.name)?);
            Some(Problem::new(Reason::AddressConflict, message, "take the address off that Service"))
        }));
    }

    /// What it has now, and what it was promised and still shows.
    pub fn to_promise(&self) -> impl Iterator<Item = IpAddr> {
        self.promised
            .iter()
            .filter(|address| self.service.shown.contains(address))
            .chain(&self.given)
            .copied()
    }

    pub fn into_edit(self) -> Option<Edit> {
        let condition = self.is_our_class.then(|| match self.faults.first() {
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

    fn has(&self, family: Family) -> bool {
        self.given.iter().any(|address| family.has(*address))
    }

    /// True if it requests none.
    fn is_in_requested_pool(&self, address: IpAddr) -> bool {
        let requested = self.wish.and_then(|wish| wish.pool.as_ref());
        requested
            .is_none_or(|name| self.pools.iter().any(|pool| pool.name == *name && pool.contains(address)))
    }

    fn take(&mut self, address: IpAddr, stock: &mut Stock<'a>) {
        stock.give(address, (self.name, self.wish));
        if !self.given.contains(&address) {
            self.given.push(address);
        }
    }
}

fn exhaustion(family: Family, wish: &Wish, stock: &Stock) -> Problem {
    let overlap = stock
        .reserved
        .iter()
        .find(|reserved| family.has(reserved.range.addr()) && reserved.matters(stock.pools));
    let overlap = overlap.map(|reserved| format!("; the pools include what is {}", reserved.what));
    let is_restricted = stock.pools.iter().any(|pool| pool.is_selective() || !pool.auto_assign);
    let message = match &wish.pool {
        Some(name) => format!("the pool {name:?} has no free {family} address"),
        None if is_restricted => {
            format!("no pool that assigns to this Service by itself has a free {family} address")
        }
        None => format!("loadBalancer.pools has no free {family} address"),
    };
    Problem::new(
        Reason::PoolExhausted,
        message + &overlap.unwrap_or_default(),
        "add addresses to loadBalancer.pools, or delete a LoadBalancer Service",
    )
}
