//! Choosing the interface, and the address to advertise from.

use std::cmp::Reverse;
use std::net::IpAddr;

use anyhow::{Context, bail, ensure};
use ipnet::IpNet;

use crate::settings::is_link_local;
use crate::{ADDRESS_LIFETIME_SECONDS, Settings, packet};

/// An address of the node, of the VIP's family. Lists of them are in the kernel's order.
#[derive(Clone, Copy, Debug)]
pub struct Assigned {
    pub index: u32,
    pub net: IpNet,
    pub seconds_left: u32,
    /// Still being checked for duplicates, or a short-lived privacy address.
    pub unsettled: bool,
}

impl Assigned {
    pub fn is_vip(&self) -> bool {
        self.net.prefix_len() == self.net.max_prefix_len() && self.seconds_left <= ADDRESS_LIFETIME_SECONDS
    }
}

/// Everything that a session assumes about its interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub source: IpAddr,
    /// Where other nodes reach this one's API server. Unlike `source`, it is never link-local.
    pub server: Option<IpAddr>,
    /// The group, or the peers other than this node.
    pub destinations: Vec<IpAddr>,
}

impl Link {
    pub fn new(
        settings: &Settings,
        assigned: &[Assigned],
        index: u32,
        name: String,
        mac: [u8; 6],
    ) -> anyhow::Result<Self> {
        let vip = settings.address;
        // Holding it would give it a two-second lifetime, and standing by would delete it.
        if let Some(own) = assigned.iter().find(|own| own.net.addr() == vip && !own.is_vip()) {
            bail!(
                "this node already has the address {}; choose a free one, or, if it is left from another \
                 VIP manager, stop that and delete the address",
                own.net
            );
        }
        let on_link = || assigned.iter().filter(|own| own.index == index);
        ensure!(
            !on_link().any(|own| matches!(own.net, IpNet::V4(net) if net.prefix_len() < 31
                && [net.network(), net.broadcast()].map(IpAddr::V4).contains(&vip))),
            "it is the network or broadcast address of {name}; choose a host address"
        );
        let link_local = settings.peers.first().map_or(vip.is_ipv6(), |&peer| is_link_local(peer));
        let source = on_link()
            .filter(|own| !own.is_vip() && !own.unsettled && is_link_local(own.net.addr()) == link_local)
            .min_by_key(|own| Reverse((settings.peers.contains(&own.net.addr()), own.net.contains(&vip))))
            .with_context(|| format!("{name} has no usable address of the VIP's family to advertise from"))?
            .net
            .addr();
        // IPv4 falls back on an interface's first address as the source of the node's own traffic. The
        // VIP gets there if the node's address is removed and added again.
        ensure!(
            vip.is_ipv6() || on_link().next().is_none_or(|first| first.net.addr() != vip),
            "the addresses of {name} were replaced"
        );
        let mut destinations = settings.peers.clone();
        destinations.retain(|&peer| assigned.iter().all(|own| own.net.addr() != peer));
        if settings.peers.is_empty() {
            destinations.push(packet::group(vip));
        }
        let routable = on_link().filter(|own| !own.is_vip() && !own.unsettled).map(|own| own.net.addr());
        let server = [source].into_iter().chain(routable).find(|address| !is_link_local(*address));
        Ok(Self { index, name, mac, source, server, destinations })
    }
}

/// The index of the interface with the narrowest subnet around `vip`.
pub fn on_subnet(vip: IpAddr, assigned: &[Assigned]) -> anyhow::Result<u32> {
    let around = || assigned.iter().filter(|own| !own.is_vip() && own.net.contains(&vip));
    let best = around()
        .max_by_key(|own| own.net.prefix_len())
        .context("no interface is on its subnet; check --address, or name one with --interface")?;
    ensure!(
        around().all(|own| own.index == best.index || own.net.prefix_len() < best.net.prefix_len()),
        "several interfaces are on its subnet; name one with --interface"
    );
    Ok(best.index)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::parse;

    /// Addresses as `index:net`, with a `~` before a VIP.
    fn choose(flags: &str, addresses: &str) -> Result<String, String> {
        let assigned = addresses.split(' ').map(|text| {
            let (index, net) = text.trim_start_matches('~').split_once(':').unwrap();
            let seconds_left = if text.starts_with('~') { 2 } else { 3600 };
            Assigned {
                index: index.parse().unwrap(),
                net: net.parse().unwrap(),
                seconds_left,
                unsettled: false,
            }
        });
        let assigned: Vec<_> = assigned.collect();
        let settings = parse(&format!("--address {flags}")).unwrap();
        on_subnet(settings.address, &assigned)
            .and_then(|index| Link::new(&settings, &assigned, index, "eth".into(), [0; 6]))
            .map(|link| format!("{} {} {:?}", link.index, link.source, link.destinations))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_interface_and_source_follow_the_subnet_and_the_peers() {
        for (flags, addresses, expected) in [
            (
                "10.0.0.9",
                "2:10.9.0.1/8 3:10.1.0.1/24 3:10.0.0.1/24 ~3:10.0.0.9/32",
                "3 10.0.0.1 [224.0.0.18]",
            ),
            (
                "10.0.0.9 --peer 10.0.0.2 --peer 10.0.0.3",
                "2:10.0.0.1/24 2:10.0.0.2/24",
                "2 10.0.0.2 [10.0.0.3]",
            ),
            ("fd00::9", "~2:fd00::9/128 2:fd00::1/64 2:fe80::1/64", "2 fe80::1 [ff02::12]"),
            ("fd00::9 --peer fd00::2", "~2:fd00::9/128 2:fd00::1/64 2:fe80::1/64", "2 fd00::1 [fd00::2]"),
        ] {
            assert_eq!(choose(flags, addresses).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn unsafe_or_unclear_choices_are_refused() {
        for (flags, addresses, cause) in [
            ("10.0.0.9", "2:10.0.1.1/24", "no interface is on its subnet"),
            ("10.0.0.9", "2:10.0.0.1/24 3:10.0.0.2/24", "several interfaces"),
            ("10.0.0.9", "2:10.0.0.9/24", "already has the address"),
            ("10.0.0.9", "2:10.0.0.1/24 2:10.0.0.9/32", "already has the address"),
            ("10.0.0.255", "2:10.0.0.1/24", "broadcast address"),
            ("10.0.0.9", "~2:10.0.0.9/32 2:10.0.0.1/24", "were replaced"),
            ("fd00::9", "2:fd00::1/64", "no usable address"),
        ] {
            let error = choose(flags, addresses).unwrap_err();
            assert!(error.contains(cause), "{addresses}: {error}");
        }
    }
}
