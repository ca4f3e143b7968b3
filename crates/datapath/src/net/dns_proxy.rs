//! The DNS proxy's network namespace, in which it can be any address. See bpf/dns_proxy.h.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, anyhow};
use bootlace_model::host::{DNS_DEVICE, NextHop, Route};
use bootlace_model::net::Family;
use nix::sched::{CloneFlags, unshare};
use rtnetlink::LinkUnspec;
use rtnetlink::packet_core::NLM_F_CREATE;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::Network;
use super::devices::{LARGEST_MTU, veth};
use super::routes::{address_family, encode};
use crate::layout::GATEWAY_MAC;

pub const DNS_INNER_DEVICE: &str = "eth0";
/// Holds the routes for what arrives.
const ARRIVALS: u8 = 100;
/// What it sends fits every pod and every path.
const SENDING_MTU: u32 = 1280;

impl Network {
    /// Replaces the device. The namespace lasts while the returned file is open, or a process is in it.
    pub fn create_dns_namespace(&mut self) -> anyhow::Result<File> {
        // A socket stays in the namespace that it was made in, so only this short-lived thread moves.
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            anyhow::Ok((File::open("/proc/thread-self/ns/net")?, Self::open()?))
        };
        let created = std::thread::scope(|scope| scope.spawn(create).join());
        let (namespace, mut inside) =
            created.map_err(|_| anyhow!("the thread that makes a namespace failed"))??;

        self.delete_device(DNS_DEVICE)?;
        let peer = LinkUnspec::new_with_name(DNS_INNER_DEVICE)
            .address(GATEWAY_MAC.into())
            .setns_by_fd(namespace.as_raw_fd());
        self.create(
            DNS_DEVICE,
            veth(DNS_DEVICE, LARGEST_MTU, peer.arp(false)).arp(false).multicast(false).up().build(),
        )?;
        inside.bring_up("lo").and_then(|()| inside.bring_up(DNS_INNER_DEVICE))?;
        inside.route_everything(Family::V4)?;
        // The host may lack IPv6, and then its pods do too.
        let _ = inside.route_everything(Family::V6);
        Ok(namespace)
    }

    /// Whatever arrives is for this namespace, and whatever it sends leaves.
    fn route_everything(&mut self, family: Family) -> anyhow::Result<()> {
        let by = |device| Route::own(family.everything(), Some(NextHop::on_link(device)), None);
        let (device, loopback) =
            (self.require_device(DNS_INNER_DEVICE)?.index, self.require_device("lo")?.index);
        self.add_route(&Route { mtu: Some(SENDING_MTU), ..by(device) })?;

        let mut local = encode(&by(loopback));
        (local.header.table, local.header.kind, local.header.scope) =
            (ARRIVALS, RouteType::Local, RouteScope::Host);
        self.0.request(Message::NewRoute(local), NLM_F_CREATE)?;
        let mut rule = RuleMessage::default();
        (rule.header.family, rule.header.table) = (address_family(family.unspecified()), ARRIVALS);
        rule.header.action = RuleAction::ToTable;
        rule.attributes.push(RuleAttribute::Iifname(DNS_INNER_DEVICE.into()));
        let added = self.0.request(Message::NewRule(rule), NLM_F_CREATE);
        added.map(drop).context("adding a routing rule, which needs CONFIG_IP_MULTIPLE_TABLES")
    }
}
