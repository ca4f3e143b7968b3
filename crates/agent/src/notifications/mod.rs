//! Turns the kernel's notifications into changes of the host's model, and into versions for the controllers.

mod directories;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;

use anyhow::Context;
use bootlace_datapath::net::{Network, Notification, Notifications};
use bootlace_datapath::nft::RulesetChanges;
use bootlace_model::host::Host;
use bootlace_model::settings::Cni;
use bootlace_model::versioned::{Journal, Version};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use directories::{Area, Directories};

/// What may have changed on the host, beyond what [`Host`] models.
#[derive(Default)]
pub struct Notified {
    /// The devices that lost a tc filter.
    pub filters: Journal<u32>,
    /// The devices whose sysctls were set.
    pub sysctls: Journal<u32>,
    pub nftables: Version,
    pub state_files: Version,
    pub cni_files: Version,
    pub pins: Version,
    pub vip_reports: Version,
}

impl Notified {
    fn record(&mut self, area: Area) {
        match area {
            Area::State => self.state_files.bump(),
            Area::Cni => self.cni_files.bump(),
            Area::Pins => self.pins.bump(),
            Area::VipReports => self.vip_reports.bump(),
        }
    }
}

pub struct Sources {
    pub notified: Notified,
    network: Notifications,
    /// `None` on a kernel without nftables, which the first stage reports.
    ruleset: Option<RulesetChanges>,
    directories: Directories,
    /// Whether the model of the host must be read again.
    is_stale: bool,
}

impl Sources {
    pub fn subscribe() -> anyhow::Result<Self> {
        let network = Notifications::subscribe().context("listening for changes to the host's network")?;
        let (ruleset, directories) = (RulesetChanges::subscribe().ok(), Directories::open());
        Ok(Self { notified: Notified::default(), network, ruleset, directories, is_stale: false })
    }

    /// It belongs to the current runtime.
    pub fn readiness(&self) -> io::Result<Readiness> {
        let ruleset = self.ruleset.as_ref().map(AsFd::as_fd);
        let descriptors =
            [Some(self.network.as_fd()), ruleset, self.directories.descriptor()].into_iter().flatten();
        descriptors.map(register).collect::<Result<_, _>>().map(Readiness)
    }

    pub fn drain(&mut self, host: &mut Host, network: &mut Network) {
        let Self { notified, is_stale, .. } = self;
        let drained = self.network.drain(|notification| match notification {
            Notification::Host(event) => *is_stale = *is_stale || host.apply(event).is_err(),
            Notification::Rerouted => *is_stale = true,
            Notification::FilterRemoved(device) => notified.filters.record(device),
            Notification::Sysctl(Some(device)) => notified.sysctls.record(device),
            Notification::Sysctl(None) => notified.sysctls.record_all(),
        });
        if drained.is_err() {
            notified.filters.record_all();
            notified.sysctls.record_all();
        }
        if *is_stale || drained.is_err() {
            tracing::debug!("reading the host's network again");
            let read = network.read_host().map(|snapshot| host.replace(snapshot));
            *is_stale = read
                .inspect_err(|error| tracing::warn!("the host's network cannot be read: {error}"))
                .is_err();
        }
        if self.ruleset.as_mut().is_some_and(RulesetChanges::take) {
            notified.nftables.bump();
        }
        self.directories.drain(|area| notified.record(area));
    }

    /// Starts to watch the directories that have appeared since the last call.
    pub fn watch_directories(&mut self, cni: &Cni) {
        self.directories.watch(cni, |area| self.notified.record(area));
    }
}

#[expect(unsafe_code, reason = "tokio cannot know that a descriptor stays open")]
fn register(descriptor: BorrowedFd) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = descriptor.try_clone_to_owned()?;
    // SAFETY: the `AsyncFd` owns the copy, which therefore stays open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

pub struct Readiness(Vec<AsyncFd<OwnedFd>>);

impl Readiness {
    /// Waits until [`Sources::drain`] may have something to do.
    pub async fn wait(&self) {
        std::future::poll_fn(|context| {
            let mut outcome = Poll::Pending;
            for descriptor in &self.0 {
                if let Poll::Ready(Ok(mut guard)) = descriptor.poll_read_ready(context) {
                    guard.clear_ready();
                    outcome = Poll::Ready(());
                }
            }
            outcome
        })
        .await;
    }
}
