//! Rounds of churn, each with one fault and one kind of host drift in its midst, after which every node must agree with the API.

mod audit;
mod churn;

use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bootlace_lab::{Drift, Families, Lab, Node, Spec, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use self::churn::Churn;
use crate::support::own_cluster;

const NAMESPACES: [&str; 3] = ["soak-x", "soak-y", "soak-z"];
const CHANGES_PER_HALF_ROUND: usize = 20;
/// Its agent is never killed, so that a leak has time to show.
const SURVIVOR: u8 = 1;

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn churn_and_faults_leave_nothing_wrong() -> Result<()> {
    let number =
        |name| anyhow::Ok(env::var(name).with_context(|| format!("{name} is not set"))?.parse::<u64>()?);
    let (length, seed) =
        (Duration::from_secs(60 * number("BOOTLACE_SOAK_MINUTES")?), number("BOOTLACE_SEED")?);
    own_cluster(Spec { servers: 2, families: Families::Dual, ..Spec::default() }, |lab| {
        lab.nodes().iter().try_for_each(Node::restart_containers_without_delay)?;
        lab.install(&json!({}))?;
        lab.await_healthy()?;
        NAMESPACES.iter().try_for_each(|name| lab.namespace(name))?;
        let survivor = lab.node(SURVIVOR).agent()?.proc_dir()?;

        let (began, mut churn, mut samples) = (Instant::now(), Churn::new(lab, seed), Vec::new());
        while began.elapsed() < length {
            let round = samples.len();
            churn.change(CHANGES_PER_HALF_ROUND)?;
            let fault = Fault::draw(&mut churn.dice.rng);
            fault.strike(lab)?;
            // Each kind in turn, on the node whose agent must never need a restart for it.
            let drift = Drift::ALL[round % Drift::ALL.len()];
            let intact = drift.has_steady_state().then(|| drift.state(&lab.node(SURVIVOR))).transpose()?;
            drift.inject(&lab.node(SURVIVOR))?;
            churn.change(CHANGES_PER_HALF_ROUND)?;
            fault.lift(lab)?;
            wait_for(&format!("the end of {}", drift.title()), || {
                let state = drift.state(&lab.node(SURVIVOR))?;
                ensure!(intact.as_ref().is_none_or(|intact| *intact == state), "it is\n{state}");
                Ok(())
            })?;
            let cells = audit::everything(lab, round)
                .with_context(|| format!("in round {round}, after {fault:?} and {drift:?}"))?;
            let sample = Sample::take(&survivor)?;
            println!(
                "{:>5.0?} round {round}: {fault:?}, {drift:?}, {cells} verdicts, {sample:?}",
                began.elapsed()
            );
            samples.push(sample);
        }
        churn.remove_all()?;
        audit::everything(lab, 0).context("after everything was deleted")?;
        ensure_flat(&samples)
    })
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KilledAgent(u8),
    ApiServerDown(u8),
    PowerCut(u8),
}

impl Fault {
    fn draw(rng: &mut fastrand::Rng) -> Self {
        match rng.u8(..4) {
            0 => Self::ApiServerDown(rng.u8(1..=2)),
            1 => Self::PowerCut(rng.u8(2..=3)),
            _ => Self::KilledAgent(rng.u8(2..=3)),
        }
    }

    fn strike(self, lab: &Lab) -> Result<()> {
        match self {
            Self::KilledAgent(node) => lab.node(node).agent()?.signal(Signal::SIGKILL),
            Self::ApiServerDown(node) => lab.node(node).stop("kube-apiserver"),
            Self::PowerCut(node) => lab.node(node).power_off(),
        }
    }

    fn lift(self, lab: &Lab) -> Result<()> {
        match self {
            Self::KilledAgent(_) => {}
            Self::ApiServerDown(node) => lab.node(node).start("kube-apiserver")?,
            Self::PowerCut(node) => lab.node(node).power_on()?,
        }
        // The API tells of the agents as they were before the fault, until their kubelets say otherwise.
        let is_ready = |node: &Node| node.agent_page("/readyz").map(drop);
        wait_for("the agents to be ready", || lab.nodes().iter().try_for_each(is_ready))?;
        lab.await_healthy()
    }
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    /// Pages of the binary come and go with the page cache, and are left out.
    heap_kib: usize,
    descriptors: usize,
}

impl Sample {
    fn take(process: &std::path::Path) -> Result<Self> {
        let status = fs::read_to_string(process.join("status")).context("the surviving agent has ended")?;
        let heap = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1);
        Ok(Self {
            heap_kib: heap.context("no RssAnon")?.parse()?,
            descriptors: fs::read_dir(process.join("fd"))?.count(),
        })
    }
}

/// Compares the last third with the middle one. In the first, the history of flows is still filling.
fn ensure_flat(samples: &[Sample]) -> Result<()> {
    let third = samples.len() / 3;
    ensure!(third >= 2, "{} rounds are too few to show a trend; soak for longer", samples.len());
    let [before, after] = [&samples[third..2 * third], &samples[samples.len() - third..]].map(|part| {
        let least = |of: fn(&Sample) -> usize| part.iter().map(of).min().unwrap_or(0);
        Sample { heap_kib: least(|sample| sample.heap_kib), descriptors: least(|sample| sample.descriptors) }
    });
    println!("the middle third: {before:?}; the last: {after:?}");
    ensure!(after.descriptors <= before.descriptors, "descriptors leak");
    ensure!(after.heap_kib <= before.heap_kib + before.heap_kib / 10, "memory has grown by over a tenth");
    Ok(())
}
