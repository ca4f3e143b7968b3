//! Protocols and their ports as one line of numbers, and its ranges as the prefixes of an LPM trie.

use std::ops::Range;

use crate::net::Protocol;
use crate::objects::NamedPort;
use crate::objects::policy::Port;

const BITS: u8 = 24;

/// An IP protocol's number, and then a port or an ICMP type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProtocolPort(pub(super) u32);

impl ProtocolPort {
    pub(super) const ALL: Range<u32> = 0..1 << BITS;

    pub fn new(protocol: u8, port: u16) -> Self {
        Self(u32::from(protocol) << 16 | u32::from(port))
    }

    pub fn protocol(self) -> u8 {
        (self.0 >> 16) as u8
    }

    pub fn port(self) -> u16 {
        self.0 as u16
    }

    /// The prefixes that hold it, the narrowest first.
    pub(super) fn prefixes(self) -> impl Iterator<Item = PortPrefix> {
        (0..=BITS)
            .map(move |free_bits| PortPrefix { first: Self(self.0 >> free_bits << free_bits), free_bits })
    }
}

impl From<(u16, Protocol)> for ProtocolPort {
    fn from((port, protocol): (u16, Protocol)) -> Self {
        Self::new(protocol as u8, port)
    }
}

impl From<ProtocolPort> for Port {
    fn from(one: ProtocolPort) -> Self {
        Self::Range(one.protocol(), one.port(), one.port())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortPrefix {
    pub first: ProtocolPort,
    pub free_bits: u8,
}

impl PortPrefix {
    /// The fewest that cover exactly `range`.
    pub(super) fn covering(mut range: Range<u32>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let first = ProtocolPort(range.start);
            let free_bits = range.start.trailing_zeros().min((range.len() as u32).checked_ilog2()?);
            range.start += 1 << free_bits;
            Some(Self { first, free_bits: free_bits as u8 })
        })
    }
}

impl Port {
    /// `named` are the ports of the receiving pod.
    pub(super) fn ranges<'a>(&'a self, named: &'a [NamedPort]) -> impl Iterator<Item = Range<u32>> {
        let range = |protocol, first, last| {
            ProtocolPort::new(protocol, first).0..ProtocolPort::new(protocol, last).0 + 1
        };
        let numbered = match *self {
            Self::Any => Some(ProtocolPort::ALL),
            Self::Range(protocol, first, last) => Some(range(protocol, first, last)),
            Self::Named(..) => None,
        };
        let is_meant = move |port: &&NamedPort| matches!(self, Self::Named(protocol, name) if *name == port.name && protocol.is_none_or(|it| it == port.protocol));
        let by_name = named.iter().filter(is_meant);
        by_name.map(move |port| range(port.protocol as u8, port.number, port.number)).chain(numbered)
    }
}

#[test]
fn prefixes_cover_a_range_exactly() {
    let cover = |range| Vec::from_iter(PortPrefix::covering(range).map(|it| (it.first.0, it.free_bits)));
    assert_eq!(cover(5..17), [(5, 0), (6, 1), (8, 3), (16, 0)]);
    assert_eq!(cover(ProtocolPort::ALL), [(0, BITS)]);
    assert_eq!((cover(1..1 << BITS).len(), cover(2..2).len()), (24, 0));
}
