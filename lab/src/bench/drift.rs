//! How long the agent takes to mend what others undo on its node.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::rig::Rig;
use super::statistics::Estimate;
use super::{Bench, Unit};
use crate::Drift;

const MOST_SAMPLES: usize = 7;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub(super) fn measure(bench: &mut Bench, rig: &Rig) -> Result<()> {
    rig.replace_agents(&rig.lab.nodes(), &json!({"routingMode": "tunnel"}))?;
    rig.await_ready()?;
    rig.lab.servers_on("app", [rig.subject().number])?;
    let mut slowest: f64 = 0.0;
    for drift in Drift::ALL {
        bench.attempt(drift.title(), |bench| {
            let samples = (0..bench.samples().min(MOST_SAMPLES)).map(|_| time_to_mend(rig, drift));
            let seconds = samples.collect::<Result<Vec<_>>>()?;
            slowest = seconds.iter().copied().fold(slowest, f64::max);
            let name = format!("Time to mend {}", drift.title());
            bench.record(rig.stack, &name, Unit::Seconds, Estimate::median(seconds))
        });
    }
    bench.record(rig.stack, "Time to mend, the slowest sample of any kind", Unit::Seconds, slowest)
}

/// It includes the commands that do the damage and that look at it.
fn time_to_mend(rig: &Rig, drift: Drift) -> Result<f64> {
    let node = rig.subject();
    rig.settle()?;
    let (intact, start) = (drift.state(&node)?, Instant::now());
    drift.inject(&node)?;
    while !drift.state(&node).is_ok_and(|state| state == intact) {
        ensure!(start.elapsed() < LONGEST_WAIT, "it was not mended in {LONGEST_WAIT:?}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(start.elapsed().as_secs_f64())
}
