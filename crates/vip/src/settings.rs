//! The flags of `bootlace vip`, and their checked form.

use std::net::IpAddr;

use anyhow::{Context, ensure};

use crate::health::{HealthUrl, LOWEST_HEALTHY_PRIORITY};
use crate::router;

const DEFAULT_PRIORITY: u8 = 100;
const MAX_PEERS: usize = 32;

#[derive(Clone, Debug, clap::Args)]
pub struct Flags {
    /// The virtual address, IPv4 or IPv6, with no prefix length
    #[arg(long, value_name = "IP")]
    pub address: IpAddr,
    /// The interface that carries it [default: the one on the address's subnet]
    #[arg(long, value_name = "NAME")]
    pub interface: Option<String>,
    /// The highest wins when a holder must be chosen, from 3 to 254
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PRIORITY)]
    pub priority: u8,
    /// The VRRP router id, from 1 to 255 and the same on every node [default: the address's last byte]
    #[arg(long, value_name = "N")]
    pub router_id: Option<u8>,
    /// Advertise to this node by unicast instead of multicast; repeat for each node
    #[arg(long = "peer", value_name = "IP")]
    pub peers: Vec<IpAddr>,
    /// Prefer nodes on which this http or https URL answers 200
    #[arg(long, value_name = "URL")]
    pub health: Option<String>,
    /// Spread new connections over the healthy nodes, at the health URL's port; give it on every node
    #[arg(long)]
    pub balance: bool,
    /// Announce the address by BGP from every healthy node, with this AS number
    #[arg(long, value_name = "ASN", requires = "bgp_peers", value_parser = clap::value_parser!(u32).range(1..))]
    pub bgp_asn: Option<u32>,
    /// A router, as IP,asn=N[,port=N][,multihop=N][,hold-time=N][,password-file=PATH]; repeat for each
    #[arg(long = "bgp-peer", value_name = "ROUTER", requires = "bgp_asn")]
    pub bgp_peers: Vec<String>,
}

/// [`Flags`] that make sense together, with their defaults filled in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub address: IpAddr,
    pub interface: Option<String>,
    pub priority: u8,
    pub router_id: u8,
    /// Empty for multicast. May include this node, so that all nodes can share one list.
    pub peers: Vec<IpAddr>,
    pub health: Option<HealthUrl>,
    pub balance: bool,
    /// If there are any, nothing is elected.
    pub routers: Vec<bootlace_bgp::Config>,
}

impl TryFrom<Flags> for Settings {
    type Error = anyhow::Error;

    fn try_from(flags: Flags) -> anyhow::Result<Self> {
        let Flags { address, interface, priority, router_id, mut peers, health, balance, bgp_asn, bgp_peers } =
            flags;
        ensure!(
            is_host(address) && !is_link_local(address),
            "--address {address} cannot be a VIP: choose a free unicast address on the nodes' subnet"
        );
        ensure!(
            (LOWEST_HEALTHY_PRIORITY..=254).contains(&priority),
            "--priority {priority} is reserved: choose one from {LOWEST_HEALTHY_PRIORITY} to 254"
        );
        ensure!(router_id != Some(0), "--router-id 0 is reserved: choose one from 1 to 255");
        if let Some(name) = &interface {
            ensure!(
                (1..16).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_graphic() && c != b'/'),
                "--interface {name:?} is not an interface name: `ip link` lists them"
            );
        }
        peers.sort();
        peers.dedup();
        check_peers(address, &peers)?;
        let health = health.map(|url| url.parse::<HealthUrl>()).transpose().context("--health")?;
        ensure!(
            health.as_ref().is_none_or(|url| url.host().parse() != Ok(address)),
            "--health points at the VIP, so it would check the holder and not this node: use 127.0.0.1"
        );
        let router_id = router_id.unwrap_or_else(|| default_router_id(address));
        let routers = bgp_peers.iter().map(|text| router::parse(text, bgp_asn.unwrap_or_default()));
        let routers = routers.collect::<Result<Vec<_>, _>>().context("--bgp-peer")?;
        // A dual-stack cluster runs a process for each family, and a router takes one session from each address.
        ensure!(
            routers.iter().all(|router| router.peer.is_ipv4() == address.is_ipv4()),
            "--bgp-peer is not of the same IP family as {address}: give the router's other address"
        );
        Ok(Self { address, interface, priority, router_id, peers, health, balance, routers })
    }
}

fn check_peers(address: IpAddr, peers: &[IpAddr]) -> anyhow::Result<()> {
    ensure!(peers.len() <= MAX_PEERS, "more than {MAX_PEERS} peers: leave out --peer to use multicast");
    for &peer in peers {
        ensure!(is_host(peer) && peer != address, "--peer {peer} is not a node's own address");
        ensure!(
            peer.is_ipv4() == address.is_ipv4(),
            "--peer {peer} is not of the same IP family as {address}: give that node's other address"
        );
        // Ties are broken by source address, so every peer must see the same one.
        ensure!(
            is_link_local(peer) == is_link_local(peers[0]),
            "--peer mixes link-local and other addresses: use one kind"
        );
    }
    Ok(())
}

/// Clusters on one subnet have different VIPs, and so mostly get different ids without being told.
fn default_router_id(address: IpAddr) -> u8 {
    let last = match address {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    };
    if last == 0 { 255 } else { last }
}

fn is_host(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_broadcast(),
        IpAddr::V6(address) => address.to_ipv4_mapped().is_some(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[cfg(test)]
pub(crate) mod tests {
    use clap::Parser;

    use super::*;

    pub fn parse(line: &str) -> anyhow::Result<Settings> {
        #[derive(Parser)]
        struct Cli {
            #[command(flatten)]
            flags: Flags,
        }
        Cli::try_parse_from(["vip"].into_iter().chain(line.split(' ')))?.flags.try_into()
    }

    #[test]
    fn the_router_id_follows_the_address() {
        for (address, id) in [("10.0.0.77", 77), ("10.0.1.0", 255), ("fd00::1:20", 32)] {
            assert_eq!(parse(&format!("--address {address}")).unwrap().router_id, id);
        }
    }

    #[test]
    fn bad_flags_are_refused_with_the_cause() {
        let many: String = (1..=33).map(|n| format!(" --peer 10.0.1.{n}")).collect();
        for (line, cause) in [
            ("127.0.0.1", "cannot be a VIP"),
            ("224.0.0.18", "cannot be a VIP"),
            ("fe80::1", "cannot be a VIP"),
            ("::ffff:10.0.0.9", "cannot be a VIP"),
            ("10.0.0.9 --priority 2", "from 3 to 254"),
            ("10.0.0.9 --priority 255", "from 3 to 254"),
            ("10.0.0.9 --router-id 0", "from 1 to 255"),
            ("10.0.0.9 --interface a\x1bb", r#""a\u{1b}b" is not an interface name"#),
            ("10.0.0.9 --peer 10.0.0.9", "not a node's own address"),
            ("10.0.0.9 --peer fd00::1", "same IP family"),
            ("fd00::9 --peer fd00::1 --peer fe80::1", "use one kind"),
            (&format!("10.0.0.9{many}"), "more than 32 peers"),
            ("10.0.0.9 --bgp-asn 1 --bgp-peer 10.0.0.1", "add the router's ASN"),
            ("10.0.0.9 --bgp-asn 1 --bgp-peer 10.0.0.1,asn=2,password=hunter2", "password-file="),
            ("10.0.0.9 --bgp-asn 1 --bgp-peer fd00::1,asn=2", "same IP family"),
            ("10.0.0.9 --health 127.0.0.1:6443", "https://"),
            ("10.0.0.9 --health http://127.0.0.1:99999/", "port"),
            ("fd00::9 --health https://[fd00::9]:6443/readyz", "points at the VIP"),
            ("10.0.0.9 --health https://admin:hunter2@127.0.0.1/", "without a user name"),
        ] {
            let error = format!("{:#}", parse(&format!("--address {line}")).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{line}: {error}");
        }
    }
}
