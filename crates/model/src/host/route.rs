//! Routes and policy routing rules.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::net::Family;

pub const MAIN_TABLE: u32 = 254;
/// Marks a route as ours. A protocol number of our own would be the usual mark, but systemd-networkd deletes
/// every foreign route whose protocol is not `kernel`.
pub const OWN_METRIC: u32 = 8472;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    pub metric: u32,
    pub kind: RouteKind,
    /// Those that are alive. Only a unicast route has any.
    pub next_hops: Vec<NextHop>,
    pub source: Option<IpAddr>,
    /// Overrides the device's.
    pub mtu: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteKind {
    Unicast,
    Local,
    /// The lookup goes on with the next rule.
    Throw,
    /// Also `blackhole` and `prohibit`.
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NextHop {
    pub device: u32,
    pub gateway: Option<IpAddr>,
}

impl NextHop {
    pub fn on_link(device: u32) -> Self {
        Self { device, gateway: None }
    }
}

impl Route {
    /// One of Bootlace's. Without a next hop it answers "unreachable".
    pub fn own(destination: impl Into<IpNet>, next_hop: Option<NextHop>, source: Option<IpAddr>) -> Self {
        Self {
            table: MAIN_TABLE,
            destination: destination.into(),
            metric: OWN_METRIC,
            kind: if next_hop.is_some() { RouteKind::Unicast } else { RouteKind::Unreachable },
            next_hops: next_hop.into_iter().collect(),
            source,
            mtu: None,
        }
    }

    pub fn is_own(&self) -> bool {
        (self.table, self.metric) == (MAIN_TABLE, OWN_METRIC)
    }

    pub fn uses(&self, device: u32) -> bool {
        self.next_hops.iter().any(|hop| hop.device == device)
    }
}

/// A line of `ip rule`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub family: Family,
    pub priority: u32,
    pub selector: Selector,
    pub is_inverted: bool,
    pub action: RuleAction,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    pub source: Option<IpNet>,
    pub destination: Option<IpNet>,
    pub input_device: Option<String>,
    pub output_device: Option<String>,
    /// The value and its mask.
    pub mark: Option<(u32, u32)>,
    /// It asks for a VRF, a protocol, ports, a TOS or users other than root.
    pub is_narrower: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleAction {
    Lookup { table: u32, suppress_prefix_length: Option<u8> },
    Goto(u32),
    Nop,
    Unreachable,
}

impl Rule {
    pub fn lookup(family: Family, priority: u32, table: u32) -> Self {
        let action = RuleAction::Lookup { table, suppress_prefix_length: None };
        Self { family, priority, selector: Selector::default(), is_inverted: false, action }
    }

    /// Whether it applies to an unmarked packet from one of root's unbound sockets.
    pub(super) fn matches(&self, address: IpAddr) -> bool {
        let Selector { source, destination, input_device, output_device, mark, is_narrower } = &self.selector;
        let is_selected = source.is_none()
            && destination.is_none_or(|range| range.contains(&address))
            && input_device.as_deref().is_none_or(|name| name == "lo")
            && output_device.is_none()
            && mark.is_none_or(|(value, mask)| value & mask == 0)
            && !is_narrower;
        self.family.has(address) && is_selected != self.is_inverted
    }
}
