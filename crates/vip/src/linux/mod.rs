//! The driver: sockets, netlink and a clock around the election.

mod anycast;
mod balancer;
mod kernel;
mod link;
mod probe;
mod reporter;
mod session;
mod sockets;

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tracing::info;

use self::kernel::{Changes, Kernel};
use self::reporter::Status;
use crate::Settings;
use crate::report::Role;

const RETRY: Duration = Duration::from_millis(500);

/// Takes part in the election until SIGTERM or SIGINT, keeping a report in `directory`.
///
/// Only a lack of privilege is an error. An interface that is missing or down is reported and waited
/// for, because at boot the VIP may start before the network does.
pub async fn run(settings: &Settings, directory: &Path) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = pin!(async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    });
    let stop = stop.shared();
    let kernel = Kernel::connect()?;
    let writer = tokio::select! {
        writer = reporter::claim(directory, settings.address) => writer,
        () = stop.clone() => return Ok(()),
    };
    let status = Status::new(settings);
    let reporting = reporter::publish(writer, &status);
    let serving = async {
        let result = tokio::select! {
            result = serve(settings, &kernel, &status, stop.clone()), if settings.routers.is_empty() => result,
            result = anycast::run(settings, directory, &kernel, &status, stop), if !settings.routers.is_empty() => result,
            Err(error) = probe::watch(settings, &status) => Err(error),
        };
        status.close();
        result
    };
    tokio::join!(serving, reporting).0
}

/// Runs one session after another, each for as long as the interface stays as it was.
async fn serve(
    settings: &Settings,
    kernel: &Kernel,
    status: &Status,
    stop: impl Future<Output = ()> + Clone,
) -> anyhow::Result<()> {
    let mut changes = Changes::subscribe(settings.address).context("cannot watch the interfaces")?;
    loop {
        let link = kernel.find_link(settings).await;
        // An unusable interface stays so until the kernel reports a change. Other errors may just pass.
        let is_unusable = link.as_ref().is_err_and(|error| !error.is::<std::io::Error>());
        let outcome = match link {
            Ok(link) => session::run(settings, &link, kernel, &mut changes, status, stop.clone()).await,
            Err(error) => Err(error),
        };
        let Err(error) = outcome else { break };
        if is_denied(&error) {
            return Err(error.context("the VIP needs root, or the NET_ADMIN and NET_RAW capabilities"));
        }
        status.set_role(Role::Waiting, None);
        status.set_fault(Some(format!("{error:#}")));
        tokio::select! {
            changed = changes.next(None), if is_unusable => changed?,
            () = sleep(RETRY), if !is_unusable => {}
            () = stop.clone() => break,
        }
    }
    info!("stopped");
    Ok(())
}

fn is_denied(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == std::io::ErrorKind::PermissionDenied)
}
