//! A cluster for one test, and what happens when a test fails.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Condvar, Mutex};
use std::thread;

use anyhow::{Result, anyhow};
use bootlace_lab::{Lab, Spec, artifacts};

/// Runs a test on a new cluster with nothing installed.
pub fn own_cluster(spec: Spec, test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    let _slot = Slot::wait();
    artifacts::Product::current()?;
    explain_failure(&Lab::boot(spec)?, test)
}

/// On an error or a panic, prints the end of each agent's log and keeps all logs.
pub fn explain_failure(lab: &Lab, test: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| test(lab)));
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the test panicked")));
    if outcome.is_err() {
        let name = thread::current().name().unwrap_or("test").replace("::", "-");
        let dir = artifacts::target_dir().join("lab/logs").join(name);
        eprint!("{}", lab.agent_log_tails());
        match lab.save_logs(&dir) {
            Ok(()) => eprintln!("All logs are in {}", dir.display()),
            Err(error) => eprintln!("The logs could not be saved: {error:#}"),
        }
    }
    outcome
}

/// One of a few slots for tests with their own cluster. Each takes about 1 GiB, and there may be many cores.
pub struct Slot;

static SLOTS: (Mutex<usize>, Condvar) = (Mutex::new(4), Condvar::new());

impl Slot {
    pub fn wait() -> Self {
        *SLOTS.1.wait_while(SLOTS.0.lock().unwrap(), |free| *free == 0).unwrap() -= 1;
        Self
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        *SLOTS.0.lock().unwrap() += 1;
        SLOTS.1.notify_one();
    }
}
