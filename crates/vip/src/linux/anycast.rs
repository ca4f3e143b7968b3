//! The VIP by BGP: every node whose API server works has the address on `lo`, and announces it.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bootlace_bgp::{Advertisement, Speaker};
use tokio::time::{sleep, timeout};

use super::kernel::Kernel;
use super::reporter::Status;
use crate::Settings;
use crate::health::Health;
use crate::relay::{self, Relayed};
use crate::report::Role;

const LOOPBACK: u32 = 1;
/// Between renewals of the address, and looks at the agent's routes.
const INTERVAL: Duration = Duration::from_millis(250);
/// A router uses such a node only while it has no healthy one.
const MED_OF_THE_LESS_HEALTHY: u32 = 100;

pub async fn run(
    settings: &Settings,
    directory: &Path,
    kernel: &Kernel,
    status: &Status,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    // Shows a missing capability now.
    kernel.release(LOOPBACK, settings.address).await?;
    status.set_interface("lo");
    let mut speaker = Speaker::default();
    let outcome = tokio::select! {
        () = stop => Ok(()),
        Err(error) = serve(settings, directory, kernel, status, &mut speaker) => Err(error),
    };
    // The sessions then end without a word, so the agent's routes stay.
    advertise(&mut speaker, settings, &relay::read(directory), None);
    sleep(INTERVAL).await;
    outcome.and(kernel.release(LOOPBACK, settings.address).await)
}

async fn serve(
    settings: &Settings,
    directory: &Path,
    kernel: &Kernel,
    status: &Status,
    speaker: &mut Speaker,
) -> anyhow::Result<Infallible> {
    let mut told = None;
    loop {
        let med = match status.rank(true) {
            Health::Healthy => Some(0),
            Health::Listening => Some(MED_OF_THE_LESS_HEALTHY),
            Health::Failing => None,
        };
        if med.is_some() {
            kernel.renew(LOOPBACK, settings.address).await?;
        }
        let wanted = (relay::read(directory), med);
        if told.as_ref() != Some(&wanted) {
            advertise(speaker, settings, &wanted.0, med);
            if med.is_none() {
                kernel.release(LOOPBACK, settings.address).await?;
            }
            told = Some(wanted);
        }
        let sessions = speaker.sessions();
        let is_announced = med.is_some() && sessions.iter().any(|session| session.established);
        status.set_role(if is_announced { Role::Holder } else { Role::Backup }, None);
        status.set_sessions(sessions);
        let _ = timeout(INTERVAL, speaker.changed()).await;
    }
}

/// `med` is that of the VIP, or `None` to withdraw it.
fn advertise(speaker: &mut Speaker, settings: &Settings, relayed: &Relayed, med: Option<u32>) {
    for router in &settings.routers {
        let is_the_agents = relayed.routers.contains(&router.peer.ip());
        let mut advertisement =
            if is_the_agents { relayed.advertisement.clone() } else { Advertisement::default() };
        advertisement.routes.extend(med.map(|med| (settings.address.into(), med)));
        speaker.set(router.clone(), Arc::new(advertisement));
    }
}
