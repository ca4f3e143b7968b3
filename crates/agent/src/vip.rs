//! Follows the reports of the VIP processes on this node.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use bootlace_model::report::{Problem, VipReport};
use bootlace_model::settings::Current;
use bootlace_vip::report::{self, Reading};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

const GLANCE: Duration = Duration::from_millis(500);
/// Finding the kubelet's server reads all of `/proc` and may ask DNS.
const KUBELET_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Default, PartialEq)]
pub struct Findings {
    pub vips: Vec<VipReport>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// The chart's VIP is reported even where no process runs it, so that `status` can
/// tell when none does.
pub fn follow(settings: watch::Receiver<Current>) -> watch::Receiver<Findings> {
    let expected = move || settings.borrow().settings.vip.address;
    let read = || report::read(Path::new(report::DIRECTORY));
    let (findings, receiver) = watch::channel(judge(expected(), read(), &[]));
    tokio::spawn(async move {
        let (mut dialled, mut next_look) = (Vec::new(), Instant::now());
        while !findings.is_closed() {
            let readings = read();
            if readings.iter().flatten().any(|reading| !reading.is_independent) && next_look <= Instant::now()
            {
                dialled = bootlace_cluster::dialled_by_kubelet(Path::new("/")).await;
                next_look = Instant::now() + KUBELET_INTERVAL;
                continue;
            }
            crate::reconciler::offer(&findings, judge(expected(), readings, &dialled));
            sleep(GLANCE).await;
        }
    });
    receiver
}

fn judge(expected: Option<IpAddr>, readings: Vec<anyhow::Result<Reading>>, dialled: &[IpAddr]) -> Findings {
    let mut vips: Vec<_> = readings.iter().flatten().map(Reading::for_status).collect();
    let absent = expected.filter(|address| vips.iter().all(|vip| vip.address != *address));
    vips.extend(absent.map(|address| VipReport { address, held_here: false, holder: None, health: None }));
    let cycles = readings.iter().flatten().filter_map(|reading| reading.boot_cycle(dialled));
    let all = readings.iter().flat_map(report::problems_of).chain(cycles);
    let (warnings, problems) = all.partition(Problem::is_warning);
    Findings { vips, problems, warnings }
}
