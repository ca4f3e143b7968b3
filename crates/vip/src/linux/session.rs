//! One election on one interface.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, bail};
use bootlace_model::net::is_routable;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::balancer;
use super::kernel::{Changes, Kernel};
use super::link::Link;
use super::reporter::Status;
use super::sockets::{BUFFER, Sockets};
use crate::Settings;
use crate::balance::{Backups, STANDBY_INTERVAL, Servers};
use crate::election::{Candidate, Election, INTERVAL, Output};
use crate::health::{Health, HealthUrl};
use crate::packet::{self, Advertisement, Verdict};
use crate::report::Role;

const API_SERVER_PORT: u16 = 6443;
const RENEW: Duration = Duration::from_millis(500);
/// More than a socket holds, so a backlog is read whole, yet a flood cannot hold up the timers.
const BATCH: usize = 1024;

struct Session<'a> {
    settings: &'a Settings,
    link: &'a Link,
    kernel: &'a Kernel,
    status: &'a Status,
    sockets: Sockets<'a>,
    /// The election tells [`Session::keep_address`] what it wants, and never waits for netlink.
    wanted: watch::Sender<Wanted>,
    /// `None` unless this node holds the address and balances.
    servers: watch::Sender<Option<Servers>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Wanted {
    address: bool,
    announcements: u64,
}

/// Returns `Ok` on `stop`, and the cause if the interface fails or changes. Either way it hands over.
pub async fn run(
    settings: &Settings,
    link: &Link,
    kernel: &Kernel,
    changes: &mut Changes,
    status: &Status,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let sockets = Sockets::open(link).context("cannot open a raw socket")?;
    // Clears what a killed process left, and shows a missing capability now instead of at a failover.
    kernel.release(link.index, settings.address).await?;
    let Settings { address, router_id, .. } = settings;
    info!("electing a holder of {address} on {}, as {} with router id {router_id}", link.name, link.source);
    status.set_interface(&link.name);
    status.set_fault(None);

    let session = Session {
        settings,
        link,
        kernel,
        status,
        sockets,
        wanted: watch::Sender::default(),
        servers: watch::Sender::default(),
    };
    let frontend =
        SocketAddr::new(*address, settings.health.as_ref().map_or(API_SERVER_PORT, HealthUrl::port));
    let mut election = Election::new(Candidate { priority: session.priority(false), address: link.source });
    let result = tokio::select! {
        // After a stall, the election must have its say before the address is renewed.
        biased;
        () = stop => Ok(()),
        Err(error) = session.elect(&mut election) => Err(error),
        Err(error) = session.keep_address() => Err(error),
        Err(error) = session.watch_link(changes) => Err(error),
        never = balancer::keep(frontend, session.servers.subscribe(), link.server, status), if settings.balance => match never {},
    };
    session.send(election.resign());
    if session.wanted.borrow().announcements > 0
        && let Err(error) = kernel.release(link.index, settings.address).await
    {
        warn!("{error:#}; it will expire");
    }
    if settings.balance {
        // Its rules do nothing without the address.
        let _ = balancer::write(frontend, None).await;
    }
    result
}

impl Session<'_> {
    fn priority(&self, holds: bool) -> u8 {
        self.status.rank(holds).priority(self.settings.priority)
    }

    async fn elect(&self, election: &mut Election) -> anyhow::Result<Infallible> {
        let began = Instant::now();
        let (mut buffer, mut backups, mut standby_at) = ([0; BUFFER], Backups::default(), Duration::ZERO);
        loop {
            let now = began.elapsed();
            election.set_priority(self.priority(election.holds()));
            let mut backlog = true;
            for _ in 0..BATCH {
                let Some((envelope, bytes)) = self.sockets.receive(&mut buffer).context("cannot receive")?
                else {
                    backlog = false;
                    break;
                };
                match packet::classify(self.settings, envelope, bytes) {
                    Verdict::Ours(Advertisement { is_standby: true, priority, addresses, .. }) => {
                        let is_a_server =
                            |server: &IpAddr| is_routable(*server) && *server != self.settings.address;
                        let server = addresses.last().copied().filter(is_a_server);
                        server
                            .into_iter()
                            .for_each(|it| backups.record(it, Health::of_priority(priority), now));
                    }
                    Verdict::Ours(Advertisement { priority, interval, .. }) => {
                        let sender = Candidate { priority, address: envelope.source };
                        self.send(election.receive(began.elapsed(), sender, interval));
                    }
                    Verdict::Ignored(reason) => self.status.count_ignored(reason, envelope.source),
                    Verdict::Unrelated => {}
                }
            }
            self.send(election.tick(now));
            let holds = election.holds();
            self.wanted.send_if_modified(|wanted| std::mem::replace(&mut wanted.address, holds) != holds);
            self.status.set_role(if holds { Role::Holder } else { Role::Backup }, election.holder());
            let servers =
                (holds && self.settings.balance).then(|| backups.servers(self.status.rank(true), now));
            self.servers.send_if_modified(|held| std::mem::replace(held, servers.clone()) != servers);
            // The holder's advertisements wake this loop often enough.
            if let Some(holder) =
                election.holder().filter(|_| !holds && self.settings.balance && now >= standby_at)
            {
                standby_at = now + STANDBY_INTERVAL - INTERVAL / 2;
                self.stand_by(holder);
            }
            if !holds {
                // A backup sends nothing, so it would never learn that an error has passed.
                self.status.set_fault(None);
            }
            tokio::select! {
                result = self.sockets.arrival() => result?,
                () = sleep_until(began + election.deadline()) => {}
                () = tokio::task::yield_now(), if backlog => {}
            }
        }
    }

    fn stand_by(&self, holder: IpAddr) {
        let Settings { router_id, address, .. } = *self.settings;
        let Some(server) = self.link.server else { return };
        let (priority, addresses) = (self.priority(false), vec![address, server]);
        let standby =
            Advertisement { router_id, priority, interval: STANDBY_INTERVAL, addresses, is_standby: true };
        // The holder then serves this node's share itself.
        let _ = self.sockets.advertise_to(holder, &standby);
    }

    fn send(&self, output: Output) {
        if let Some(priority) = output.advertise {
            let Settings { router_id, address, .. } = *self.settings;
            let advertisement = Advertisement {
                router_id,
                priority,
                interval: INTERVAL,
                addresses: vec![address],
                is_standby: false,
            };
            let fault = self.sockets.advertise(&advertisement).err().map(|error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    "the firewall blocks advertisements; allow IP protocol 112".into()
                }
                _ => format!("cannot advertise: {error}"),
            });
            self.status.set_fault(fault);
        }
        if output.announce {
            self.wanted.send_modify(|wanted| wanted.announcements += 1);
        }
    }

    /// Keeps the interface as the election wants it, and announces only an address that is there.
    async fn keep_address(&self) -> anyhow::Result<Infallible> {
        let (index, vip) = (self.link.index, self.settings.address);
        let mut changes = self.wanted.subscribe();
        let mut done = Wanted::default();
        loop {
            let wanted = *changes.borrow_and_update();
            if wanted.address {
                self.kernel.renew(index, vip).await?;
                if wanted.announcements != done.announcements
                    && self.wanted.borrow().address
                    && let Err(error) = self.sockets.announce(vip)
                {
                    warn!("cannot announce {vip}: {error}");
                }
            } else if done.address {
                self.kernel.release(index, vip).await?;
            }
            done = wanted;
            _ = timeout(RENEW, changes.changed()).await;
        }
    }

    /// A node without a link would elect itself, and then unseat the real holder on its return.
    async fn watch_link(&self, changes: &mut Changes) -> anyhow::Result<Infallible> {
        let unchanged = async || self.kernel.find_link(self.settings).await.map(|link| link == *self.link);
        let mut wanted = self.wanted.subscribe();
        loop {
            tokio::select! {
                changed = changes.next(Some(self.link.index)) => changed?,
                // The kernel may delay its notification of a lost carrier by a second, so a new holder asks.
                _ = wanted.changed() => {}
            }
            // A dump made while addresses change can miss one, so a difference is checked twice.
            if !matches!(unchanged().await, Ok(true)) && !unchanged().await? {
                bail!("{} has changed", self.link.name);
            }
        }
    }
}
