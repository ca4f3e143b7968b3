//! Lets pod traffic through the host's firewall, tests that it passes, and else says which command will mend it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bootlace_datapath::nft::{ForwardingProbe, Nftables, Traffic, iptables_legacy};
use bootlace_model::firewall::{firewalld_is_locked, forwarding_blocked};
use bootlace_model::net::{Family, gateway_ip};
use bootlace_model::node::{Conditions, Event, NodeState};
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::versioned::Version;

use super::controller::{Context, Controller, failure};
use crate::notifications::Notified;

/// In drift checks. iptables-legacy tells nobody of a change.
const PROBE_INTERVAL: usize = 2;

pub struct Firewall {
    nftables: Nftables,
    probe: Option<ForwardingProbe>,
    blocked_peer: Option<Family>,
}

impl Firewall {
    pub fn open() -> anyhow::Result<Self> {
        Ok(Self { nftables: Nftables::open()?, probe: None, blocked_peer: None })
    }

    fn ensure(&mut self, node: &NodeState) -> anyhow::Result<Option<Problem>> {
        let opened = self.nftables.open_forward_chains()?;
        if opened.has_changed {
            tracing::info!("let pod traffic through the firewall's forward chain");
        }
        for from in node.local().pod_cidrs.iter().map(gateway_ip) {
            if !self.is_blocked(node, from) {
                continue;
            }
            open_legacy(Family::of(from));
            if self.is_blocked(node, from) {
                let firewalls = self.nftables.firewalls(Family::of(from), Traffic::Forwarded)?;
                return Ok(Some(forwarding_blocked(&firewalls)));
            }
        }
        Ok(opened.firewalld_is_locked.then(firewalld_is_locked))
    }

    /// It takes two lost probes, since one may still have been on its way.
    fn is_blocked(&mut self, node: &NodeState, from: IpAddr) -> bool {
        self.is_stopped(node, from) && self.is_stopped(node, from)
    }

    /// A probe that cannot be sent says nothing about the firewall, and other controllers report why.
    fn is_stopped(&mut self, node: &NodeState, from: IpAddr) -> bool {
        let Some(probe) = self.probe.take().or_else(|| ForwardingProbe::open().ok()) else { return false };
        let outcome = probe.is_stopped(&mut self.nftables, from, destination(node, Family::of(from)));
        self.probe = outcome.is_ok().then_some(probe);
        outcome.unwrap_or(false)
    }
}

/// After a failure, the advice has the same rules for the administrator to add.
fn open_legacy(family: Family) {
    match iptables_legacy::open_forward_chain(family) {
        Ok(true) => tracing::info!("let pod traffic through the FORWARD chain of iptables-legacy"),
        Ok(false) => {}
        Err(error) => tracing::warn!("{error:#}"),
    }
}

/// Another node, or else an address for documentation, to which the default route leads.
fn destination(node: &NodeState, family: Family) -> IpAddr {
    let peer = node.network.peers.values().next().map(|peer| peer.underlay);
    peer.filter(|address| family.has(*address)).unwrap_or(match family {
        Family::V4 => Ipv4Addr::new(192, 0, 2, 1).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    })
}

impl Controller for Firewall {
    fn inputs(&self, node: &NodeState, notified: &Notified) -> Version {
        node.local().version() + notified.nftables
    }

    fn reconcile(&mut self, Context { node, events, .. }: &mut Context) -> Conditions {
        // Only the advice about a peer that is out of reach names these, and they can be slow to find.
        self.blocked_peer = node.family_of_a_blocked_peer();
        let firewalls =
            self.blocked_peer.and_then(|family| self.nftables.firewalls(family, Traffic::Received).ok());
        events.push(Event::InputFirewalls(firewalls.unwrap_or_default()));
        Conditions::with(
            self.ensure(node).unwrap_or_else(|error| Some(failure(Reason::FirewallBlocks, &error))),
        )
    }

    fn has_drifted(&mut self, Context { node, .. }: &mut Context, turn: usize) -> bool {
        let mut sources = node.local().pod_cidrs.iter().map(gateway_ip);
        self.blocked_peer != node.family_of_a_blocked_peer()
            || turn.is_multiple_of(PROBE_INTERVAL) && sources.any(|from| self.is_blocked(node, from))
    }
}
