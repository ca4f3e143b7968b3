//! Which address a new pod gets.

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::net::gateway_ip;

/// How long a freed address is quarantined, so that other nodes hear of its old pod's end first.
const QUARANTINE_SECONDS: u64 = 5;
/// Addresses freed longer ago than this many releases count as never used.
const REMEMBERED: usize = 1024;

/// Far more than a node's pods. It bounds the search where a host's subnet takes up much of an IPv6 CIDR.
const SEARCHED: usize = 1 << 16;

/// The addresses freed lately, oldest first, each with the second of the boot-time clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Freed(VecDeque<(IpAddr, u64)>);

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// An address is free, but still in quarantine.
    Quarantined,
    Exhausted,
}

/// How many pods a pod CIDR has room for: all but its first two addresses, and IPv4's broadcast address.
pub fn capacity(cidr: &IpNet) -> u128 {
    let last = u128::MAX.checked_shr(128 - u32::from(cidr.max_prefix_len() - cidr.prefix_len()));
    last.unwrap_or(0).saturating_sub(if cidr.addr().is_ipv4() { 2 } else { 1 })
}

impl Freed {
    pub fn insert(&mut self, address: IpAddr, now: u64) {
        self.0.retain(|(other, _)| *other != address);
        self.0.push_back((address, now));
        if self.0.len() > REMEMBERED {
            self.0.pop_front();
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|(freed, _)| *freed == address)
    }

    /// An address that was never used, else the one that was freed longest ago.
    pub fn pick(&self, cidr: &IpNet, now: u64, taken: impl Fn(IpAddr) -> bool) -> Result<IpAddr, Shortage> {
        let gateway = gateway_ip(cidr);
        let freed: HashSet<_> = self.0.iter().map(|(address, _)| *address).collect();
        let mut fresh =
            cidr.hosts().take(SEARCHED).filter(|address| *address > gateway && !freed.contains(address));
        if let Some(address) = fresh.find(|address| !taken(*address)) {
            return Ok(address);
        }
        match self.0.iter().find(|(address, _)| cidr.contains(address) && !taken(*address)) {
            Some((address, since)) if now.saturating_sub(*since) >= QUARANTINE_SECONDS => Ok(*address),
            Some(_) => Err(Shortage::Quarantined),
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
    fn the_network_gateway_and_broadcast_addresses_are_kept_back() {
        let cidr = "10.42.0.0/30".parse().unwrap();
        assert_eq!(Freed::default().pick(&cidr, 0, |_| false), Ok(at(2)));
        assert_eq!(Freed::default().pick(&cidr, 0, |address| address == at(2)), Err(Shortage::Exhausted));
        let ipv6 = Freed::default().pick(&"fd00::/64".parse().unwrap(), 0, |_| false);
        assert_eq!(ipv6, Ok("fd00::2".parse().unwrap()));
    }

    #[test]
    fn the_capacity_is_what_can_be_picked() {
        for cidr in ["10.42.0.0/28", "10.42.0.0/30", "10.42.0.0/32", "fd00::/124", "fd00::/127"] {
            let (cidr, mut taken) = (cidr.parse().unwrap(), Vec::new());
            while let Ok(address) = Freed::default().pick(&cidr, 0, |address| taken.contains(&address)) {
                taken.push(address);
            }
            assert_eq!(capacity(&cidr), taken.len() as u128, "{cidr}");
        }
    }

    #[test]
    fn a_freed_address_goes_last_and_is_quarantined_first() {
        let (cidr, mut freed) = ("10.42.0.0/29".parse().unwrap(), Freed::default());
        freed.insert(at(3), 100);
        freed.insert(at(2), 101);
        assert_eq!(freed.pick(&cidr, 200, |_| false), Ok(at(4)));
        assert_eq!(freed.pick(&cidr, 104, |address| address > at(3)), Err(Shortage::Quarantined));
        assert_eq!(freed.pick(&cidr, 105, |address| address > at(3)), Ok(at(3)));
    }
}
