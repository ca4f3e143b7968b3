//! Which address a new pod gets.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::network::gateway_ip;

/// How long a freed address rests at least, so that other nodes hear of its old pod's end first.
const REST_SECONDS: u64 = 5;
/// Addresses freed longer ago than this many releases count as never used.
const REMEMBERED: usize = 1024;

/// The addresses freed lately, oldest first, each with the second of the boot-time clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Freed(VecDeque<(IpAddr, u64)>);

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// An address is free, but still resting.
    Resting,
    Exhausted,
}

/// How many pods a block has room for: all but its first two addresses, and IPv4's broadcast address.
pub fn capacity(block: &IpNet) -> u128 {
    let last = u128::MAX.checked_shr(128 - u32::from(block.max_prefix_len() - block.prefix_len()));
    last.unwrap_or(0).saturating_sub(if block.addr().is_ipv4() { 2 } else { 1 })
}

impl Freed {
    pub fn note(&mut self, address: IpAddr, now: u64) {
        self.0.retain(|(other, _)| *other != address);
        self.0.push_back((address, now));
        if self.0.len() > REMEMBERED {
            self.0.pop_front();
        }
    }

    /// An address that was never used, else the one that has rested longest.
    pub fn pick(&self, block: &IpNet, now: u64, taken: impl Fn(IpAddr) -> bool) -> Result<IpAddr, Shortage> {
        let router = gateway_ip(block);
        let freed: HashSet<_> = self.0.iter().map(|(address, _)| *address).collect();
        let mut fresh = block.hosts().filter(|address| *address > router && !freed.contains(address));
        if let Some(address) = fresh.find(|address| !taken(*address)) {
            return Ok(address);
        }
        match self.0.iter().find(|(address, _)| block.contains(address) && !taken(*address)) {
            Some((address, since)) if now.saturating_sub(*since) >= REST_SECONDS => Ok(*address),
            Some(_) => Err(Shortage::Resting),
            None => Err(Shortage::Exhausted),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(last_byte: u8) -> IpAddr {
        [10, 42, 0, last_byte].into()
    }

    #[test]
    fn the_network_router_and_broadcast_addresses_are_kept_back() {
        let block = "10.42.0.0/30".parse().unwrap();
        assert_eq!(Freed::default().pick(&block, 0, |_| false), Ok(at(2)));
        assert_eq!(Freed::default().pick(&block, 0, |address| address == at(2)), Err(Shortage::Exhausted));
        let ipv6 = Freed::default().pick(&"fd00::/64".parse().unwrap(), 0, |_| false);
        assert_eq!(ipv6, Ok("fd00::2".parse().unwrap()));
    }

    #[test]
    fn the_capacity_is_what_can_be_picked() {
        for block in ["10.42.0.0/28", "10.42.0.0/30", "10.42.0.0/32", "fd00::/124", "fd00::/127"] {
            let (block, mut taken) = (block.parse().unwrap(), Vec::new());
            while let Ok(address) = Freed::default().pick(&block, 0, |address| taken.contains(&address)) {
                taken.push(address);
            }
            assert_eq!(capacity(&block), taken.len() as u128, "{block}");
        }
    }

    #[test]
    fn a_freed_address_goes_last_and_rests_first() {
        let (block, mut freed) = ("10.42.0.0/29".parse().unwrap(), Freed::default());
        freed.note(at(3), 100);
        freed.note(at(2), 101);
        assert_eq!(freed.pick(&block, 200, |_| false), Ok(at(4)));
        assert_eq!(freed.pick(&block, 104, |address| address > at(3)), Err(Shortage::Resting));
        assert_eq!(freed.pick(&block, 105, |address| address > at(3)), Ok(at(3)));
    }
}
