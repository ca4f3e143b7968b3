//! Which LoadBalancer Service gets which address of `loadBalancer.pools`.

mod applicant;
mod case;
mod stock;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;

pub use self::applicant::{
    ASSIGNED, Applicant, CLASS, CONDITION, Condition, REQUEST_ANNOTATION, Sharing, Wish,
};
use self::case::Case;
pub use self::case::Edit;
use self::stock::Stock;
pub use self::stock::{Ledger, Reserved};
use crate::labels::Labels;
use crate::objects::Name;
use crate::settings::LoadBalancer;

pub struct Inputs<'a> {
    pub settings: &'a LoadBalancer,
    pub reserved: &'a [Reserved],
    pub ledger: &'a Ledger,
    pub namespaces: &'a BTreeMap<Name, Labels>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub ledger: Ledger,
    /// Only for the Services whose status must change.
    pub edits: BTreeMap<Name, Edit>,
}

/// A Service keeps what it has; then requests are granted; then the lowest free addresses are given out.
pub fn plan<'a>(inputs: &Inputs<'a>, services: impl Iterator<Item = (&'a Name, &'a Applicant)>) -> Plan {
    let Inputs { settings, reserved, ledger, namespaces } = *inputs;
    let mut by_age: Vec<_> = services.collect();
    by_age.sort_by_key(|(name, service)| (&service.created, *name));
    let mut promises = BTreeMap::<_, Vec<_>>::new();
    ledger.iter().for_each(|(address, uid)| promises.entry(uid).or_default().push(*address));
    let case = |(name, service): (&'a Name, &'a Applicant)| {
        let namespace = namespaces.get(&Name::new("", &name.namespace));
        Case::new(name, service, namespace, promises.remove(&service.uid).unwrap_or_default(), settings)
    };
    let mut cases: Vec<_> = by_age.into_iter().map(case).collect();

    let mut stock = Stock::new(&settings.pools, reserved);
    cases.iter().for_each(|case| case.claim_promised(&mut stock));
    cases.iter().for_each(|case| case.claim_shown(&mut stock));
    cases.iter().for_each(|case| case.declare_other_uses(&mut stock));
    cases.iter_mut().for_each(|case| case.keep(&mut stock));
    cases.iter_mut().for_each(|case| case.request(&mut stock));
    cases.iter_mut().for_each(|case| case.fill(&mut stock));

    let mut plan = Plan::default();
    for case in cases {
        let uid = &case.service.uid;
        // A shared address stays promised to the same Service for as long as that has it.
        let is_next =
            |address: &IpAddr| ledger.get(address) == Some(uid) || !plan.ledger.contains_key(address);
        let promised: Vec<_> = case.to_promise().filter(is_next).collect();
        plan.ledger.extend(promised.into_iter().map(|address| (address, uid.clone())));
        let name = case.name.clone();
        plan.edits.extend(case.into_edit().map(|edit| (name, edit)));
    }
    plan
}
