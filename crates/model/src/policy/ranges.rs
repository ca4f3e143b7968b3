//! Converts address and port ranges to the prefixes of an LPM trie.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::net::Family;

/// Orders all of IPv4 before IPv6. It may lie one past IPv4's end.
pub type Position = (Family, u128);

pub fn position(address: IpAddr) -> Position {
    match address {
        IpAddr::V4(v4) => (Family::V4, v4.to_bits().into()),
        IpAddr::V6(v6) => (Family::V6, v6.to_bits()),
    }
}

/// `None` past the end of IPv6.
pub fn position_after(range: &IpNet) -> Option<Position> {
    let (family, last) = position(range.broadcast());
    Some((family, last.checked_add(1)?))
}

/// The fewest aligned blocks that cover `first..=last`, each as its start and the number of its free bits.
pub fn aligned_blocks(first: u128, last: u128) -> impl Iterator<Item = (u128, u8)> {
    let mut next = Some(first);
    std::iter::from_fn(move || {
        let start = next.filter(|start| *start <= last)?;
        let fitting_bits = (last - start).checked_add(1).map_or(128, u128::ilog2);
        let free_bits = start.trailing_zeros().min(fitting_bits);
        next = 1u128.checked_shl(free_bits).and_then(|size| start.checked_add(size));
        Some((start, free_bits as u8))
    })
}

/// The prefixes from `start` up to `end`, or without one to the last address.
pub fn prefixes_between((family, first): Position, end: Option<Position>) -> impl Iterator<Item = IpNet> {
    let last = end.map_or(u128::MAX, |(_, after)| after.saturating_sub(1));
    aligned_blocks(first, last).map(move |(start, free_bits)| match family {
        Family::V4 => IpNet::new_assert(Ipv4Addr::from_bits(start as u32).into(), 32 - free_bits),
        Family::V6 => IpNet::new_assert(Ipv6Addr::from_bits(start).into(), 128 - free_bits),
    })
}

#[test]
fn blocks_cover_a_range_exactly() {
    assert_eq!(Vec::from_iter(aligned_blocks(5, 16)), [(5, 0), (6, 1), (8, 3), (16, 0)]);
    assert_eq!(Vec::from_iter(aligned_blocks(0, u128::MAX)), [(0, 128)]);
    assert_eq!(Vec::from_iter(aligned_blocks(u128::MAX, u128::MAX)), [(u128::MAX, 0)]);
    assert_eq!(aligned_blocks(1, u128::MAX).count(), 128);
    assert_eq!(aligned_blocks(2, 1).count(), 0);
}
