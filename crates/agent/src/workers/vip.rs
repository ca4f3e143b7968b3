//! Follows the reports of the VIP processes on this node.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bootlace_model::node::Event;
use bootlace_model::report::{Problem, VipReport};
use bootlace_model::settings::Current;
use bootlace_vip::report::{self, Reading};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::shared::Shared;

/// A process that dies or stalls changes no file, so while there is one it is looked at this often.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(1);
/// Finding the kubelet's server reads all of `/proc` and may ask DNS.
const KUBELET_INTERVAL: Duration = Duration::from_secs(30);

fn read() -> Vec<anyhow::Result<Reading>> {
    report::read(Path::new(report::DIRECTORY))
}

/// For the first sync, which must not let a Service take a VIP's ports.
pub fn at_start(expected: Option<IpAddr>) -> Event {
    Event::Vips(summarize(expected, &read(), &[]).0)
}

pub async fn run(mut settings: watch::Receiver<Current>, shared: Arc<Shared>) {
    let (mut dialled, mut next_look, mut told) = (Vec::new(), Instant::now(), None);
    let mut files = shared.vip_reports.subscribe();
    loop {
        let readings = read();
        if readings.iter().flatten().any(|reading| !reading.is_independent) && next_look <= Instant::now() {
            dialled = bootlace_cluster::dialled_by_kubelet(Path::new("/")).await;
            next_look = Instant::now() + KUBELET_INTERVAL;
            continue;
        }
        let (vips, problems) = summarize(settings.borrow().settings.vip.address, &readings, &dialled);
        if told.replace((vips.clone(), problems.clone())) != told {
            shared.tell(Event::Vips(vips)).await;
            shared.tell(Event::Problems("vip", problems)).await;
        }
        tokio::select! {
            Ok(()) = files.changed() => {}
            Ok(()) = settings.changed() => {}
            () = sleep(LIVENESS_INTERVAL), if !readings.is_empty() => {}
        }
    }
}

/// The chart's VIP is reported even where no process runs it, so that `status` can tell when none does.
fn summarize(
    expected: Option<IpAddr>,
    readings: &[anyhow::Result<Reading>],
    dialled: &[IpAddr],
) -> (Vec<VipReport>, Vec<Problem>) {
    let mut vips: Vec<_> = readings.iter().flatten().map(Reading::for_status).collect();
    let absent = expected.filter(|address| vips.iter().all(|vip| vip.address != *address));
    vips.extend(absent.map(VipReport::absent));
    let cycles = readings.iter().flatten().filter_map(|reading| reading.boot_cycle(dialled));
    (vips, readings.iter().flat_map(report::problems_of).chain(cycles).collect())
}
