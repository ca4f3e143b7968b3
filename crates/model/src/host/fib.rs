//! The routes that are not Bootlace's, in every table, and the rules that choose among the tables.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

use super::route::{MAIN_TABLE, NextHop, Route, RouteKind, Rule, RuleAction};
use crate::multiset::Multiset;
use crate::net::Family;

/// A notification does not say what the kernel holds now, so that must be read again.
#[derive(Debug, PartialEq)]
pub struct Ambiguous;

#[derive(Default)]
pub struct Fib {
    /// The routes to one destination are sorted by metric.
    tables: BTreeMap<u32, JointPrefixMap<IpNet, Vec<Route>>>,
    next_hops: Multiset<NextHop>,
    pub(super) multipath_routes: usize,
    pub(super) route_mtus: Multiset<u32>,
    /// By priority. A kernel without policy routing has none.
    pub rules: Vec<Rule>,
}

impl PartialEq for Fib {
    fn eq(&self, other: &Self) -> bool {
        self.rules == other.rules && self.routes().eq(other.routes())
    }
}

impl Fib {
    pub(super) fn new(routes: Vec<Route>, rules: Vec<Rule>) -> Self {
        let mut fib = Self { rules, ..Self::default() };
        routes.into_iter().for_each(|route| fib.insert(route));
        fib
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.tables.values().flat_map(|table| table.values().flatten())
    }

    pub(super) fn routes_in(&self, table: u32) -> impl Iterator<Item = &Route> {
        self.tables.get(&table).into_iter().flat_map(|table| table.values().flatten())
    }

    pub(super) fn routes_inside(&self, range: &IpNet) -> impl Iterator<Item = &Route> {
        self.tables.values().flat_map(|table| table.children(range).flat_map(|(_, routes)| routes))
    }

    pub(super) fn default_routes(&self) -> impl Iterator<Item = &Route> {
        let defaults = Family::BOTH.map(Family::everything);
        self.tables.values().flat_map(move |table| defaults.map(|all| table.get(&all))).flatten().flatten()
    }

    pub(super) fn next_hops(&self) -> impl Iterator<Item = &NextHop> {
        self.next_hops.iter()
    }

    /// Returns whether anything changed.
    pub(super) fn add(&mut self, route: Route, replaces: bool) -> Result<bool, Ambiguous> {
        match &self.with_same_key(&route)[..] {
            [] => {}
            [held] if *held == route => return Ok(false),
            [held] if replaces => self.take(held),
            // It may be another route, or another next hop of an IPv6 one.
            _ => return Err(Ambiguous),
        }
        self.insert(route);
        Ok(true)
    }

    /// Returns whether anything changed.
    pub(super) fn remove(&mut self, route: &Route) -> Result<bool, Ambiguous> {
        match &self.with_same_key(route)[..] {
            [] => return Ok(false),
            [held] if held == route => self.take(held),
            _ => return Err(Ambiguous),
        }
        Ok(true)
    }

    /// What `ip route get` would choose, if only the `usable` unicast routes existed and no address were local.
    pub(super) fn lookup(&self, address: IpAddr, usable: impl Fn(&Route) -> bool) -> Option<&Route> {
        let only_main = [Rule::lookup(Family::of(address), 0, MAIN_TABLE)];
        let rules = if self.rules.is_empty() { &only_main } else { &self.rules[..] };
        let mut next_priority = 0;
        for rule in rules.iter().filter(|rule| rule.matches(address)) {
            match rule.action {
                _ if rule.priority < next_priority => {}
                RuleAction::Nop => {}
                RuleAction::Goto(priority) => next_priority = priority,
                RuleAction::Unreachable => return None,
                RuleAction::Lookup { table, suppress_prefix_length } => {
                    let Some(route) = self.longest_match(table, address, &usable) else { continue };
                    match route.kind {
                        RouteKind::Unreachable => return None,
                        RouteKind::Unicast
                            if Some(route.destination.prefix_len()) > suppress_prefix_length =>
                        {
                            return Some(route);
                        }
                        _ => {}
                    }
                }
            }
        }
        None
    }

    fn longest_match(&self, table: u32, address: IpAddr, usable: impl Fn(&Route) -> bool) -> Option<&Route> {
        let counts = |route: &&Route| match route.kind {
            RouteKind::Unicast => usable(route),
            RouteKind::Local => false,
            RouteKind::Throw | RouteKind::Unreachable => true,
        };
        let ever_longer = self.tables.get(&table)?.cover_values(&address.into());
        ever_longer.filter_map(|routes| routes.iter().find(counts)).last()
    }

    fn with_same_key(&self, route: &Route) -> Vec<Route> {
        let held = self.tables.get(&route.table).and_then(|table| table.get(&route.destination));
        held.into_iter().flatten().filter(|held| held.metric == route.metric).cloned().collect()
    }

    fn insert(&mut self, route: Route) {
        route.next_hops.iter().for_each(|hop| self.next_hops.insert(*hop));
        self.multipath_routes += usize::from(route.next_hops.len() > 1);
        route.mtu.iter().for_each(|mtu| self.route_mtus.insert(*mtu));
        let routes = self.tables.entry(route.table).or_default().entry(route.destination).or_default();
        routes.insert(routes.partition_point(|other| other.metric <= route.metric), route);
    }

    fn take(&mut self, route: &Route) {
        route.next_hops.iter().for_each(|hop| self.next_hops.remove(hop));
        self.multipath_routes -= usize::from(route.next_hops.len() > 1);
        route.mtu.iter().for_each(|mtu| self.route_mtus.remove(mtu));
        let table = self.tables.entry(route.table).or_default();
        let routes = table.entry(route.destination).or_default();
        routes.retain(|other| other != route);
        if routes.is_empty() {
            table.remove(&route.destination);
        }
    }
}
