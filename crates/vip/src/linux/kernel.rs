//! Interfaces and addresses, over netlink.

use std::io;
use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bootlace_netlink::{Netlink, Subscription, tolerate};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, CacheInfo,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::libc::{
    EADDRNOTAVAIL, ENODEV, NETLINK_ROUTE, RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV6_IFADDR, RTNLGRP_LINK,
};
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use super::link::{self, Assigned, Link};
use crate::settings::is_link_local;
use crate::{ADDRESS_LIFETIME_SECONDS, Settings};

/// A holder that cannot renew its address must not go on advertising.
const TIMEOUT: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce(&mut Netlink<Message>) + Send>;

/// The kernel's notifications about interfaces, and about addresses of the VIP's family.
pub struct Changes(AsyncFd<Subscription<Message>>);

impl Changes {
    #[expect(unsafe_code, reason = "tokio cannot know that a value owns its descriptor")]
    pub fn subscribe(vip: IpAddr) -> io::Result<Self> {
        let addresses = if vip.is_ipv4() { RTNLGRP_IPV4_IFADDR } else { RTNLGRP_IPV6_IFADDR };
        let subscription = Subscription::open(NETLINK_ROUTE as _, &[RTNLGRP_LINK, addresses])?;
        // SAFETY: a `Subscription` owns one descriptor and keeps it open until it is dropped.
        Ok(Self(unsafe { AsyncFd::register(subscription) }?))
    }

    /// Waits for a change that may affect [`Kernel::find_link`], given the interface that is in use.
    pub async fn next(&mut self, in_use: Option<u32>) -> io::Result<()> {
        loop {
            let mut ready = self.0.readable_mut().await?;
            let mut matters = false;
            let drained = ready.get_inner_mut().drain(|message, _| matters |= may_affect(&message, in_use));
            ready.clear_ready();
            if matters || drained.is_err() {
                return Ok(());
            }
        }
    }
}

/// Pods' veths and the VIP's own renewals cause most notifications, and affect nothing.
fn may_affect(message: &Message, in_use: Option<u32>) -> bool {
    let is_in_use = |index| in_use.is_none_or(|in_use| in_use == index);
    match message {
        Message::NewLink(link) | Message::DelLink(link) => is_in_use(link.header.index),
        Message::NewAddress(address) if assigned(address).is_some_and(|own| own.is_vip()) => false,
        Message::NewAddress(address) | Message::DelAddress(address) => {
            assigned(address).is_some_and(|own| is_in_use(own.index) || !is_link_local(own.net.addr()))
        }
        _ => false,
    }
}

pub struct Kernel(mpsc::Sender<Job>);

impl Kernel {
    /// Netlink calls wait for a kernel lock that pod teardown can hold for longer than backups wait
    /// for an advertisement, so they get a thread of their own. It ends when this value is dropped.
    pub fn connect() -> anyhow::Result<Self> {
        let mut netlink = Netlink::open(NETLINK_ROUTE as _).context("cannot open a netlink socket")?;
        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || queue.into_iter().for_each(|job| job(&mut netlink));
        std::thread::Builder::new().name("netlink".into()).spawn(work)?;
        Ok(Self(jobs))
    }

    /// The interface to use now, or what is wrong with it.
    pub async fn find_link(&self, settings: &Settings) -> anyhow::Result<Link> {
        let assigned = self.addresses(settings.address).await.context("cannot list addresses")?;
        let mut request = LinkMessage::default();
        match &settings.interface {
            Some(name) => request.attributes.push(LinkAttribute::IfName(name.clone())),
            None => request.header.index = link::on_subnet(settings.address, &assigned)?,
        }
        let answers = match self.call(|netlink| netlink.request(Message::GetLink(request), 0)).await {
            Err(error) if error.raw_os_error() == Some(ENODEV) => Vec::new(),
            answers => answers.context("cannot look up the interface")?,
        };
        let message = answers.into_iter().find_map(|answer| match answer {
            Message::NewLink(link) => Some(link),
            _ => None,
        });
        let (mut name, mut mac) = (settings.interface.clone().unwrap_or_default(), None);
        let message =
            message.with_context(|| format!("there is no interface {name}; `ip link` lists them"))?;
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(found) => name = found.escape_debug().to_string(),
                LinkAttribute::Address(bytes) => mac = bytes.try_into().ok(),
                _ => {}
            }
        }
        let mac = mac
            .filter(|_| message.header.link_layer_type == LinkLayerType::Ether)
            .with_context(|| format!("{name} is not an Ethernet interface; name one with --interface"))?;
        ensure!(message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp), "{name} is down");
        Link::new(settings, &assigned, message.header.index, name, mac)
    }

    /// Adds the VIP, or gives it a fresh lifetime.
    pub async fn renew(&self, index: u32, vip: IpAddr) -> anyhow::Result<()> {
        let mut lifetime = CacheInfo::default();
        lifetime.ifa_valid = ADDRESS_LIFETIME_SECONDS;
        // Deprecated from the start: IPv6 then prefers any other address as a source.
        lifetime.ifa_preferred = 0;
        let mut flags = AddressFlags::Noprefixroute;
        // The last holder may still have the address, which duplicate detection would object to.
        flags.set(AddressFlags::Nodad, vip.is_ipv6());
        let mut address = address_message(index, vip);
        address.attributes.extend([AddressAttribute::CacheInfo(lifetime), AddressAttribute::Flags(flags)]);
        let added =
            self.call(|netlink| netlink.request(Message::NewAddress(address), NLM_F_CREATE | NLM_F_REPLACE));
        added.await.map(drop).context("cannot add the address")
    }

    /// Removes the VIP if it is there.
    pub async fn release(&self, index: u32, vip: IpAddr) -> anyhow::Result<()> {
        let request = Message::DelAddress(address_message(index, vip));
        let removed = self.call(|netlink| netlink.request(request, 0)).await;
        tolerate(removed, &[EADDRNOTAVAIL, ENODEV]).context("cannot remove the address")
    }

    async fn addresses(&self, like: IpAddr) -> io::Result<Vec<Assigned>> {
        let mut request = AddressMessage::default();
        request.header.family = family(like);
        let answers = self.call(|netlink| netlink.dump(Message::GetAddress(request))).await?;
        let all = answers.iter().filter_map(|answer| match answer {
            Message::NewAddress(address) => assigned(address),
            _ => None,
        });
        // A kernel without IPv6 answers with every family.
        Ok(all.filter(|own| own.net.addr().is_ipv4() == like.is_ipv4()).collect())
    }

    /// Jobs run in order, even if their caller has stopped waiting, so a release never overtakes a renewal.
    async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Netlink<Message>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, answer) = oneshot::channel();
        _ = self.0.send(Box::new(move |netlink| _ = reply.send(job(netlink))));
        tokio::time::timeout(TIMEOUT, answer)
            .await?
            .map_err(|_| io::Error::other("the netlink thread has ended"))?
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn address_message(index: u32, vip: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(vip);
    message.header.index = index;
    message.header.prefix_len = IpNet::from(vip).prefix_len();
    message.attributes = vec![AddressAttribute::Local(vip), AddressAttribute::Address(vip)];
    message
}

fn assigned(message: &AddressMessage) -> Option<Assigned> {
    let (mut address, mut seconds_left) = (None, u32::MAX);
    for attribute in &message.attributes {
        match *attribute {
            // On a point-to-point link `Address` is the far end's.
            AddressAttribute::Local(local) => address = Some(local),
            AddressAttribute::Address(either) => address = address.or(Some(either)),
            AddressAttribute::CacheInfo(lifetime) => seconds_left = lifetime.ifa_valid,
            _ => {}
        }
    }
    let net = IpNet::new(address?, message.header.prefix_len).ok()?;
    // For IPv6, the bit for "secondary" means "temporary".
    let unsettled = net.addr().is_ipv6()
        && message.header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Secondary);
    Some(Assigned { index: message.header.index, net, seconds_left, unsettled })
}
