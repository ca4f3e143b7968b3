//! What a process in the lab costs.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use bootlace_lab_helper::cgroup;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use crate::{Machine, Node, wait_for};

/// The unit of the times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) struct Process(Pid);

impl Process {
    pub fn all_on(machine: &Machine) -> Result<Vec<Self>> {
        let pids = cgroup::processes(&machine.unified_cgroup()?.dir);
        Ok(pids.into_iter().map(Self).collect())
    }

    /// The one whose command line starts with these words.
    pub fn find(machine: &Machine, words: &[&str]) -> Result<Self> {
        let matches = |process: &Self| {
            process
                .read("cmdline")
                .is_ok_and(|line| line.split('\0').take(words.len()).eq(words.iter().copied()))
        };
        let found = Self::all_on(machine)?.into_iter().find(matches);
        found.with_context(|| format!("{} does not run `{}`", machine.name, words.join(" ")))
    }

    /// The processor time of all its threads so far.
    pub fn cpu(self) -> Result<Duration> {
        Ok(clock_gettime(ClockId::pid_cpu_clock_id(self.0)?)?.into())
    }

    /// When it started, on the clock of [`since_boot`].
    pub fn started(self) -> Result<Duration> {
        let stat = self.read("stat")?;
        let ticks = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(19));
        Ok(TICK * ticks.context("no start time")?.parse()?)
    }

    /// In bytes: now, and at its highest.
    pub fn resident(self) -> Result<[f64; 2]> {
        let status = self.read("status")?;
        Ok([number_after(&status, "VmRSS:")?, number_after(&status, "VmHWM:")?].map(|kib| kib * 1024.0))
    }

    /// The bytes of the BPF maps that it holds open, pinned or not, as the kernel counts them.
    pub fn map_memory(self) -> Result<f64> {
        let mut by_id = BTreeMap::new();
        for descriptor in fs::read_dir(format!("/proc/{}/fdinfo", self.0))? {
            // It may have been closed since.
            let info = fs::read_to_string(descriptor?.path()).unwrap_or_default();
            if let Ok(id) = number_after(&info, "map_id:") {
                by_id.insert(id as u64, number_after(&info, "memlock:")?);
            }
        }
        Ok(by_id.values().sum())
    }

    /// The bytes that have reached `eth0` in its network namespace.
    pub fn received(self) -> Result<f64> {
        number_after(&self.read("net/dev")?, "eth0:")
    }

    fn read(self, file: &str) -> Result<String> {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).context("the process has ended")
    }
}

pub(super) fn since_boot() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_BOOTTIME)?.into())
}

fn number_after(text: &str, label: &str) -> Result<f64> {
    let number = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(number.with_context(|| format!("no {label}"))?.parse()?)
}

/// The seconds from the change's arrival at the agent until its maps hold it, by the agent's own metric.
pub(super) fn programming_time(node: &Node, change: impl FnOnce() -> Result<()>) -> Result<f64> {
    let total = || -> Result<f64> {
        let page = node.agent_page("/metrics")?;
        let sum =
            page.lines().find_map(|line| line.strip_prefix("bootlace_programming_duration_seconds_sum "));
        Ok(sum.context("the agent has no such metric")?.parse()?)
    };
    let before = total()?;
    change()?;
    wait_for("the agent", || {
        Some(total()? - before).filter(|&took| took > 0.0).context("it has not seen the change")
    })
}
