//! The process's state, and its way into the log and the report file.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use bootlace_model::report::SessionReport;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::Settings;
use crate::health::{Etcd, Health};
use crate::report::{IgnoreReason, Ignored, Report, Role, Writer};

const HEARTBEAT: Duration = Duration::from_secs(1);
const CLAIM_RETRY: Duration = Duration::from_millis(500);
const RECENT: Duration = Duration::from_secs(10);

/// Each setter logs only changes.
pub struct Status {
    report: RefCell<Report>,
    last_ignored: RefCell<BTreeMap<IgnoreReason, Instant>>,
    etcd: Cell<Etcd>,
    began: Instant,
    changed: Notify,
    closed: Cell<bool>,
}

impl Status {
    pub fn new(settings: &Settings) -> Self {
        Self {
            report: Report::new(settings).into(),
            last_ignored: RefCell::default(),
            etcd: Cell::default(),
            began: Instant::now(),
            changed: Notify::new(),
            closed: false.into(),
        }
    }

    /// A node with no health URL counts as healthy.
    pub fn health(&self) -> Health {
        self.report.borrow().health.unwrap_or(Health::Healthy)
    }

    /// Its health, with etcd taken into account.
    pub fn rank(&self, holds: bool) -> Health {
        let (etcd, now) = (self.etcd.get(), self.began.elapsed());
        let lacks_etcd = if holds { etcd.is_lost(now) } else { etcd.is_in_doubt(now) };
        self.health().min(if lacks_etcd { Health::Listening } else { Health::Healthy })
    }

    pub fn record_etcd(&self, passes: bool) {
        let (mut etcd, now) = (self.etcd.get(), self.began.elapsed());
        etcd.record(passes, now);
        self.etcd.set(etcd);
        if self.set(|report| &mut report.lacks_etcd, etcd.is_lost(now)) {
            info!("this node's API server {} etcd", if passes { "reaches" } else { "has lost" });
        }
    }

    pub fn set_sessions(&self, sessions: Vec<SessionReport>) {
        let before = self.report.borrow().bgp.clone();
        let is_new = |problem: &&_| before.iter().all(|old| old.problem.as_ref() != Some(*problem));
        sessions
            .iter()
            .flat_map(|session| &session.problem)
            .filter(is_new)
            .for_each(|problem| info!("{problem}"));
        self.set(|report| &mut report.bgp, sessions);
    }

    pub fn set_balancing(&self, servers: Vec<IpAddr>, fault: Option<String>) {
        self.set(|report| &mut report.balancing_fault, fault);
        if self.set(|report| &mut report.balanced_over, servers.clone()) && !servers.is_empty() {
            info!("new connections go to {servers:?}");
        }
    }

    pub fn set_interface(&self, name: &str) {
        self.set(|report| &mut report.interface, Some(name.into()));
    }

    pub fn set_role(&self, role: Role, holder: Option<IpAddr>) {
        if self.set(|report| &mut report.role, role) | self.set(|report| &mut report.holder, holder) {
            match (role, holder) {
                (Role::Holder, _) => info!("this node holds the address"),
                (_, Some(holder)) => info!("{holder} holds the address"),
                (_, None) => {}
            }
        }
    }

    pub fn set_fault(&self, fault: Option<String>) {
        if self.set(|report| &mut report.fault, fault.clone())
            && let Some(fault) = fault
        {
            warn!("VIP {}: {fault}", self.report.borrow().address);
        }
    }

    pub fn set_health(&self, health: Health, detail: String) {
        if self.set(|report| &mut report.health, Some(health))
            | self.set(|report| &mut report.health_detail, Some(detail.clone()))
        {
            info!("this node is {health} ({detail})");
        }
    }

    pub fn set_certificate(&self, names_vip: bool) {
        if self.set(|report| &mut report.certificate_names_vip, Some(names_vip)) && !names_vip {
            warn!("the certificate at the health URL does not name {}", self.report.borrow().address);
        }
    }

    /// Counts wait for the next heartbeat, so that a flood of packets is not a flood of writes.
    pub fn count_ignored(&self, reason: IgnoreReason, from: IpAddr) {
        let report = &mut *self.report.borrow_mut();
        let ignored = report.ignored.entry(reason).or_insert(Ignored { count: 0, from, recent: false });
        if !ignored.recent {
            warn!("{}", reason.explain(report.address, from));
            self.changed.notify_one();
        }
        *ignored = Ignored { count: ignored.count + 1, from, recent: true };
        self.last_ignored.borrow_mut().insert(reason, Instant::now());
    }

    /// Ends [`publish`].
    pub fn close(&self) {
        self.closed.set(true);
        self.changed.notify_one();
    }

    fn set<T: PartialEq>(&self, field: impl FnOnce(&mut Report) -> &mut T, value: T) -> bool {
        let report = &mut *self.report.borrow_mut();
        let field = field(report);
        let changed = *field != value;
        if changed {
            *field = value;
            self.changed.notify_one();
        }
        changed
    }

    fn snapshot(&self) -> Report {
        let mut report = self.report.borrow_mut();
        for (reason, ignored) in &mut report.ignored {
            ignored.recent = self.last_ignored.borrow().get(reason).is_some_and(|at| at.elapsed() < RECENT);
        }
        report.clone()
    }
}

/// Waits for any other process that runs this VIP here: two would undo each other's work. A cluster
/// needs its VIP more than its report, so an unusable directory costs only a warning.
pub async fn claim(directory: &Path, address: IpAddr) -> Option<Writer> {
    let mut told = false;
    loop {
        match Writer::claim(directory, address) {
            Ok(Some(writer)) => return Some(writer),
            Ok(None) if told => {}
            Ok(None) => warn!("another process runs VIP {address} on this node; waiting for it to end"),
            Err(error) => {
                warn!("running without a report: cannot use {directory:?} ({error}); see --report-dir");
                return None;
            }
        }
        told = true;
        sleep(CLAIM_RETRY).await;
    }
}

/// Keeps the file current until the status is closed, then removes it.
pub async fn publish(writer: Option<Writer>, status: &Status) {
    let Some(mut writer) = writer else { return };
    let mut failing = false;
    while !status.closed.get() {
        let report = status.snapshot();
        // A slow disk must not delay an advertisement.
        let Ok((result, returned)) = spawn_blocking(move || (writer.write(report), writer)).await else {
            return;
        };
        writer = returned;
        if let (Err(error), false) = (&result, failing) {
            warn!("cannot write the report: {error}");
        }
        failing = result.is_err();
        _ = timeout(HEARTBEAT, status.changed.notified()).await;
    }
    _ = writer.remove();
}
