//! Everything that scans the conntrack table, and the counting of the other maps' entries.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use bootlace_datapath::bpf::{DnsMaps, Maps, PolicyMaps};
use bootlace_datapath::uptime;
use bootlace_model::node::Event;
use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;

use crate::shared::Shared;
use crate::store::endpoints::fingerprint;

const GC_INTERVAL: Duration = Duration::from_secs(10);
/// For tables that are hardly used: a scan walks the whole index, however few entries there are.
const QUIET_SCAN_INTERVAL: Duration = Duration::from_secs(120);
const GROWTH_INTERVAL: Duration = Duration::from_secs(1);
/// One scan serves all the pods that changed in this time, well within their addresses' quarantine.
const BETWEEN_JOBS: Duration = Duration::from_millis(700);

#[derive(Default)]
pub struct Job {
    /// The addresses of former local pods.
    pub freed: HashSet<IpAddr>,
    /// These may belong to other pods now.
    pub changed: HashSet<IpAddr>,
    /// Pods were listed, and so may have come and gone unseen.
    pub gap: bool,
}

impl Job {
    fn add(&mut self, other: Self) {
        self.freed.extend(other.freed);
        self.changed.extend(other.changed);
        self.gap |= other.gap;
    }

    fn is_empty(&self) -> bool {
        self.freed.is_empty() && self.changed.is_empty() && !self.gap
    }

    fn perform(&self, maps: &Maps, shared: &Shared) -> io::Result<()> {
        if !self.freed.is_empty() {
            maps.flush_conntrack_of(&self.freed)?;
        }
        if self.changed.is_empty() && !self.gap {
            return Ok(());
        }
        // The lock is taken for each address, so that the loop never waits for a scan.
        let owner_of =
            |address| shared.node.read().cluster.ipcache.pod_at(address).map(|it| fingerprint(&it.pod.uid));
        maps.update_address_owners(owner_of, &self.changed, self.gap).map_err(io::Error::other)
    }
}

pub fn run(jobs: &Receiver<Job>, maps: &Maps, shared: &Shared) {
    let (mut job, mut next_gc, mut next_scan) = (Job::default(), Instant::now(), Instant::now());
    let mut may_hold_names = false;
    loop {
        may_hold_names |= shared.node.read().compiled_policy().dns.is_needed();
        if let Err(error) = maps.grow_overflow_if_needed() {
            tracing::warn!("{error}");
        }
        if next_gc <= Instant::now() {
            let is_scan_due = next_scan <= Instant::now();
            if is_scan_due {
                next_scan = Instant::now() + QUIET_SCAN_INTERVAL;
            }
            if is_scan_due || may_hold_names {
                may_hold_names = remove_expired_names(maps);
            }
            collect_garbage(maps, shared, is_scan_due || !maps.conntrack_is_quiet());
            next_gc = Instant::now() + GC_INTERVAL;
        }
        if job.is_empty() {
            match jobs.recv_timeout(GROWTH_INTERVAL) {
                Ok(first) => job = first,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        jobs.try_iter().for_each(|more| job.add(more));
        match job.perform(maps, shared) {
            Ok(()) => job = Job::default(),
            Err(error) => tracing::warn!("the conntrack table cannot be read, and will be again: {error}"),
        }
        std::thread::sleep(BETWEEN_JOBS);
    }
}

/// Returns whether some may be left.
fn remove_expired_names(maps: &Maps) -> bool {
    let removed =
        DnsMaps::open(maps).and_then(|dns| Ok(dns.collect_garbage(maps, uptime().as_secs() as u32)?));
    removed.unwrap_or_else(|error| {
        tracing::warn!("expired names cannot be removed, and will be again: {error:#}");
        true
    })
}

fn collect_garbage(maps: &Maps, shared: &Shared, scans_conntrack: bool) {
    let mut usage = maps.usage().unwrap_or_default();
    usage.extend(
        PolicyMaps::open(maps).into_iter().flat_map(|it| it.usage(shared.node.read().policy_tables())),
    );
    usage.extend(if scans_conntrack {
        maps.collect_conntrack_garbage()
    } else {
        maps.tend_quiet_conntrack()
    });
    shared.figures.send_modify(|figures| figures.maps = usage);

    let crowded = maps.conntrack_is_crowded().then(|| {
        let message = "the BPF map flows is over 90% full of established connections, so the busiest clients' new \
                       ones are dropped";
        Problem::new(Reason::MapFull, message, "raise the chart's bpf.flows")
    });
    shared.tell_blocking(Event::Problems("conntrack", crowded.into_iter().collect()));
}
