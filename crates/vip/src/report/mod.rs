//! What a running VIP process says of itself, in one small file for each address.
//!
//! The process replaces `<address>.json` when something changes and touches it every second. It holds
//! a lock on `<address>.lock` for as long as it lives, which, unlike a process id, means the same in
//! every container.

mod problems;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use bootlace_model::report::{Problem, SessionReport};
use serde::{Deserialize, Serialize};

pub use self::problems::problems_of;
use crate::Settings;
use crate::health::Health;
pub use crate::packet::IgnoreReason;

pub const DIRECTORY: &str = "/run/bootlace/vip";

const VERSION: u32 = 1;
const INDEPENDENT: &str = "independent";
const STALE_AFTER: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 64 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub version: u32,
    pub address: IpAddr,
    pub router_id: u8,
    pub interface: Option<String>,
    pub role: Role,
    /// The address that the holder advertises from: link-local with IPv6 multicast.
    pub holder: Option<IpAddr>,
    /// Why this node is waiting, or cannot send.
    pub fault: Option<String>,
    /// Absent without a health URL.
    pub health: Option<Health>,
    /// The answer or error that `health` rests on.
    pub health_detail: Option<String>,
    /// Whether the certificate last served at the health URL is valid for the VIP.
    pub certificate_names_vip: Option<bool>,
    pub ignored: BTreeMap<IgnoreReason, Ignored>,
    /// The API server has not reached etcd for a while.
    #[serde(default)]
    pub lacks_etcd: bool,
    /// The API servers that this node spreads connections over, or why it cannot.
    #[serde(default)]
    pub balanced_over: Vec<IpAddr>,
    #[serde(default)]
    pub balancing_fault: Option<String>,
    #[serde(default)]
    pub bgp: Vec<SessionReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Not in the election, for want of a usable interface.
    Waiting,
    Backup,
    Holder,
}

/// The advertisements ignored for one reason since the process started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ignored {
    pub count: u64,
    /// The sender of the last one.
    pub from: IpAddr,
    /// Whether one came in the last ten seconds.
    pub recent: bool,
}

impl Report {
    pub fn new(settings: &Settings) -> Self {
        Self {
            version: VERSION,
            address: settings.address,
            router_id: settings.router_id,
            interface: None,
            role: Role::Waiting,
            holder: None,
            fault: None,
            health: settings.health.as_ref().map(|_| Health::Failing),
            health_detail: settings.health.as_ref().map(|_| "no answer yet".into()),
            certificate_names_vip: None,
            ignored: BTreeMap::new(),
            lacks_etcd: false,
            balanced_over: Vec::new(),
            balancing_fault: None,
            bgp: Vec::new(),
        }
    }

    /// A node of another cluster that is using this router id now.
    pub fn other_cluster(&self) -> Option<IpAddr> {
        self.ignored
            .get(&IgnoreReason::OtherCluster)
            .filter(|ignored| ignored.recent)
            .map(|ignored| ignored.from)
    }
}

/// The state of the process behind a report. Only a running one's report describes the present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Running,
    Stalled,
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub report: Report,
    pub process: Process,
    /// See [`mark_independent`].
    pub is_independent: bool,
}

/// Every report in `directory`, in order of name. A node that runs no VIP has none.
pub fn read(directory: &Path) -> Vec<anyhow::Result<Reading>> {
    let unreadable = |path: &Path| format!("cannot read the VIP report {path:?}");
    let listing = fs::read_dir(directory).and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
    let mut paths: Vec<PathBuf> = match listing {
        Ok(paths) => paths,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Vec::new(),
        Err(error) => return vec![Err(error).context(unreadable(directory))],
    };
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    paths.sort();
    paths.iter().filter_map(|path| read_one(path).with_context(|| unreadable(path)).transpose()).collect()
}

/// Each thing wrong with this node's VIPs, warnings included.
pub fn problems(directory: &Path) -> Vec<Problem> {
    read(directory).iter().flat_map(problems_of).collect()
}

/// Says, for as long as the file is open, that this process starts without the API server. That holds
/// even while it only waits for another process to end.
pub fn mark_independent(directory: &Path, address: IpAddr) -> io::Result<File> {
    fs::create_dir_all(directory)?;
    let mark = File::create(directory.join(format!("{address}.{INDEPENDENT}")))?;
    mark.lock_shared().map(|()| mark)
}

fn read_one(path: &Path) -> anyhow::Result<Option<Reading>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let age = file.metadata()?.modified()?.elapsed().unwrap_or_default();
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text)?;
    let Versioned { version } = serde_json::from_str(&text)?;
    ensure!(version == VERSION, "it has version {version}");
    let locked = File::open(path.with_extension("lock"))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)));
    let process = match locked {
        true if age < STALE_AFTER => Process::Running,
        true => Process::Stalled,
        false => Process::Gone,
    };
    let is_independent = File::open(path.with_extension(INDEPENDENT))
        .is_ok_and(|mark| matches!(mark.try_lock(), Err(TryLockError::WouldBlock)));
    Ok(Some(Reading { report: serde_json::from_str(&text)?, process, is_independent }))
}

/// The one writer of an address's report.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    written: Option<Report>,
    _lock: File,
}

impl Writer {
    /// Gives `None` while another process runs this VIP.
    pub fn claim(directory: &Path, address: IpAddr) -> io::Result<Option<Self>> {
        fs::create_dir_all(directory)?;
        let path = directory.join(format!("{address}.json"));
        let lock = File::create(path.with_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path, written: None, _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Replaces the report if it has changed, and otherwise marks it as still true.
    pub fn write(&mut self, report: Report) -> io::Result<()> {
        let touch = || File::open(&self.path)?.set_modified(SystemTime::now());
        if self.written.as_ref() != Some(&report) || touch().is_err() {
            let draft = self.path.with_extension("new");
            fs::write(&draft, serde_json::to_string_pretty(&report)? + "\n")?;
            fs::rename(draft, &self.path)?;
            self.written = Some(report);
        }
        Ok(())
    }

    /// A VIP that was stopped on purpose leaves no report.
    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::parse;

    #[test]
    fn a_report_is_as_live_as_its_writer() {
        let directory = tempfile::tempdir().unwrap();
        let directory = &directory.path().join("vip");
        assert!(read(directory).is_empty());
        let report = Report::new(&parse("--address 10.0.0.9").unwrap());
        let process = || read(directory).pop().unwrap().unwrap().process;

        let mut writer = Writer::claim(directory, report.address).unwrap().unwrap();
        assert!(Writer::claim(directory, report.address).unwrap().is_none());
        writer.write(report.clone()).unwrap();
        assert_eq!(process(), Process::Running);
        File::open(&writer.path).unwrap().set_modified(SystemTime::now() - STALE_AFTER).unwrap();
        assert_eq!(process(), Process::Stalled);
        writer.write(report).unwrap();
        assert_eq!(process(), Process::Running);
        drop(writer);
        assert_eq!(process(), Process::Gone);
    }

    #[test]
    fn a_vip_that_the_kubelet_dials_must_start_without_the_api_server() {
        let directory = tempfile::tempdir().unwrap();
        let report = Report::new(&parse("--address 10.0.0.9").unwrap());
        let vip = report.address;
        let mut writer = Writer::claim(directory.path(), vip).unwrap().unwrap();
        writer.write(report).unwrap();
        let is_a_cycle = |dialled| read(directory.path()).remove(0).unwrap().boot_cycle(&[dialled]).is_some();
        assert!(is_a_cycle(vip) && !is_a_cycle([127, 0, 0, 1].into()));
        let mark = mark_independent(directory.path(), vip).unwrap();
        assert!(!is_a_cycle(vip));
        drop(mark);
        assert!(is_a_cycle(vip));
    }

    #[test]
    fn version_1_stays_readable_and_other_files_are_problems() {
        let directory = tempfile::tempdir().unwrap();
        let version_1 = r#"{"version": 1, "address": "10.0.0.9", "routerId": 9, "interface": "eth0",
            "role": "backup", "holder": "10.0.0.1", "fault": null, "health": "listening",
            "healthDetail": "HTTP 401", "certificateNamesVip": true, "addedLater": 1,
            "ignored": {"other-cluster": {"count": 7, "from": "10.0.0.50", "recent": true}}}"#;
        for (name, text) in [("a.json", version_1), ("b.json", r#"{"version": 2}"#), ("c.json", "{")] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let report = read(directory.path()).remove(0).unwrap().report;
        assert_eq!((report.health, report.certificate_names_vip), (Some(Health::Listening), Some(true)));
        assert_eq!(report.other_cluster(), Some([10, 0, 0, 50].into()));
        let problems: Vec<_> =
            problems(directory.path()).into_iter().map(|problem| problem.message).collect();
        assert!(problems[0].contains("has died"), "{problems:?}");
        assert!(problems[1].contains("b.json") && problems[1].contains("version 2"), "{problems:?}");
        assert!(problems[2].contains("c.json"), "{problems:?}");
    }
}
