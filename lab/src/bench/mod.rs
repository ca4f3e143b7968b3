//! The benchmark: Bootlace beside `ptp` with kube-proxy, each in a lab of its own. `docs/performance.md` has the method.

mod announcing;
mod chart;
mod drift;
mod load;
mod lookups;
mod nodes;
mod pods;
mod policies;
mod process;
mod results;
mod rig;
mod seed;
mod services;
mod statistics;
mod traffic;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::artifacts::{self, Product};
pub use results::{Measurement, Results, Unit};
use rig::Rig;
pub use statistics::Estimate;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Figure {
    /// Packet rates with flows recorded, as a share of those without
    Flows,
    /// Packet rates from a pod to a ClusterIP on another node, as a share of bare hosts'
    Rates,
    /// The same within a node, to the outside, from there to a NodePort, and between the nodes themselves
    Paths,
    /// `rates` with NetworkPolicy on both ends
    Policy,
    /// `rates` with socket LB in pods, and a NodePort with direct server return
    Shortcuts,
    /// `rates` through VXLAN, which kube-proxy gets as Flannel lays it out
    Tunnel,
    /// From the start of the process to the first connections through Services
    ColdStart,
    /// From an endpoint's change to the first connection to it, at all Services and at a tenth of them
    EndpointChange,
    /// Resident memory and BPF maps
    Memory,
    /// CPU when nothing happens
    Idle,
    /// The CNI plugin's ADD
    CniAdd,
    /// A node's worth of pods starting at once
    Pods,
    /// One agent against thousands of Nodes, with pod churn
    Nodes,
    /// A Node joining and leaving the largest of those clusters
    NodeArrival,
    /// The time to mend each kind of change that other software makes to a node
    Drift,
    /// One agent against many NetworkPolicies and Pods, and against a tenth of them
    PolicyScale,
    /// What the DNS proxy adds to a lookup
    Lookups,
    /// The outage of a LoadBalancer address after a power cut, by ARP and by BGP with BFD
    Failover,
    /// Assigning and announcing a thousand LoadBalancer addresses, a quarter at a time
    LoadBalancers,
    /// The compressed image
    Image,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Eq, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stack {
    Bootlace,
    /// `ptp` and kube-proxy in nftables mode
    Nftables,
    /// `ptp` and kube-proxy in iptables mode
    Iptables,
}

impl Stack {
    fn title(self) -> &'static str {
        match self {
            Self::Bootlace => "Bootlace",
            Self::Nftables => "kube-proxy, nftables",
            Self::Iptables => "kube-proxy, iptables",
        }
    }
}

#[derive(Debug, Parser)]
pub struct Options {
    /// What to measure; by default everything.
    #[arg(value_name = "FIGURE")]
    figures: Vec<Figure>,
    /// Whom to measure.
    #[arg(long, value_delimiter = ',', default_value = "bootlace,nftables,iptables")]
    stacks: Vec<Stack>,
    /// Smaller defaults, for a run of a few minutes.
    #[arg(long)]
    quick: bool,
    /// How many Services the cluster has.
    #[arg(long, default_value = "10000", default_value_if("quick", "true", "1000"))]
    #[arg(value_parser = value_parser!(u16).range(40..=20_000))]
    services: u16,
    /// How many Nodes `nodes` runs against. `node-arrival` takes the largest.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "1000,5000",
        default_value_if("quick", "true", "100,500")
    )]
    #[arg(value_parser = value_parser!(u16).range(1..=10_000))]
    nodes: Vec<u16>,
    /// How many NetworkPolicies `policy-scale` runs against. There are ten times as many Pods.
    #[arg(long, default_value = "1000", default_value_if("quick", "true", "100"))]
    #[arg(value_parser = value_parser!(u16).range(100..=3000))]
    policies: u16,
    /// How many pods `pods` starts.
    #[arg(long, default_value = "110", default_value_if("quick", "true", "20"))]
    #[arg(value_parser = value_parser!(u8).range(1..=200))]
    pods: u8,
    /// How many samples a median is taken of. `flows` takes three times as many of connections.
    #[arg(long, default_value = "21", default_value_if("quick", "true", "7"))]
    #[arg(value_parser = value_parser!(u8).range(1..=200))]
    samples: u8,
    /// How many cold starts each stack gets.
    #[arg(long, default_value = "5", default_value_if("quick", "true", "3"))]
    #[arg(value_parser = value_parser!(u8).range(1..=50))]
    starts: u8,
    /// For how many seconds `idle` watches. `nodes` takes a third of that at each size.
    #[arg(long, default_value = "30", default_value_if("quick", "true", "5"))]
    #[arg(value_parser = value_parser!(u64).range(1..=600))]
    idle: u64,
    /// The Cargo profile of the product.
    #[arg(long, default_value = "release")]
    pub profile: String,
    /// The folder for results.json, results.md and results.svg.
    #[arg(long, default_value_os_t = artifacts::target_dir().join("bench"))]
    pub out: PathBuf,
    /// Add to the results in that folder, replacing those that are measured again.
    #[arg(long)]
    append: bool,
}

/// A run of the benchmark. Its files are written after every measurement, so a run that is cut short loses nothing.
struct Bench<'a> {
    options: &'a Options,
    results: Results,
    failures: Vec<String>,
    start: Instant,
}

pub fn run(options: &Options) -> Result<Results> {
    let mut results = Results::new(&options.profile)?;
    fs::create_dir_all(&options.out)?;
    if options.append {
        results.resume(&options.out)?;
    }
    let mut bench = Bench { options, results, failures: Vec::new(), start: Instant::now() };
    for &stack in &options.stacks {
        bench.measure(stack);
    }
    ensure!(bench.failures.is_empty(), "not everything could be measured:\n{}", bench.failures.join("\n"));
    Ok(bench.results)
}

impl Bench<'_> {
    fn measure(&mut self, stack: Stack) {
        use Figure::*;
        let is_bootlace = stack == Stack::Bootlace;
        if is_bootlace && self.wants(&[Image]) {
            self.attempt("image", image);
        }
        if is_bootlace && self.wants(&[Flows]) {
            self.in_lab(stack, 4, traffic::flows);
        }
        let has_traffic =
            self.wants(&[Rates, Paths, Tunnel]) || (is_bootlace && self.wants(&[Policy, Shortcuts]));
        if has_traffic || self.wants(&[ColdStart, EndpointChange, Memory, Idle]) {
            self.in_lab(stack, 2, |bench, rig| {
                services::measure(bench, rig)?;
                if has_traffic { traffic::measure(bench, rig) } else { Ok(()) }
            });
        }
        if self.wants(&[CniAdd, Pods]) {
            self.in_lab(stack, 2, pods::measure);
        }
        if is_bootlace && self.wants(&[Nodes]) {
            self.in_lab(stack, 2, nodes::measure);
        }
        if is_bootlace && self.wants(&[NodeArrival]) {
            self.in_lab(stack, 2, nodes::arrival);
        }
        if is_bootlace && self.wants(&[Drift]) {
            self.in_lab(stack, 2, drift::measure);
        }
        if is_bootlace && self.wants(&[PolicyScale]) {
            self.in_lab(stack, 2, policies::measure);
        }
        if is_bootlace && self.wants(&[Lookups]) {
            self.in_lab(stack, 2, lookups::measure);
        }
        if is_bootlace && self.wants(&[Failover, LoadBalancers]) {
            self.attempt("announcing", announcing::measure);
        }
    }

    /// Whether any of these figures is asked for.
    fn wants(&self, figures: &[Figure]) -> bool {
        let asked = &self.options.figures;
        asked.is_empty() || figures.iter().any(|figure| asked.contains(figure))
    }

    fn in_lab(&mut self, stack: Stack, nodes: u8, work: impl FnOnce(&mut Self, &Rig) -> Result<()>) {
        self.attempt(stack.title(), |bench| {
            bench.say(&format!("booting a lab for {}", stack.title()));
            let rig = Rig::boot(stack, nodes)?;
            work(bench, &rig).inspect_err(|_| eprint!("{}", rig.lab.agent_log_tails()))
        });
    }

    /// A failure is kept for the end, so that it does not cost the other figures.
    fn attempt(&mut self, what: &str, work: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = work(self) {
            self.failures.push(format!("{what}: {error:#}"));
            self.say(&format!("FAILED: {what}: {error:#}"));
        }
    }

    fn record(&mut self, stack: Stack, name: &str, unit: Unit, estimate: impl Into<Estimate>) -> Result<()> {
        self.keep(Measurement { name: name.into(), stack, unit, estimate: estimate.into(), rate: None })
    }

    fn keep(&mut self, measurement: Measurement) -> Result<()> {
        self.say(&format!("{}: {measurement}", measurement.name));
        self.results.add(measurement);
        self.results.write(&self.options.out)
    }

    fn say(&self, line: &str) {
        eprintln!("{:4} s  {line}", self.start.elapsed().as_secs());
    }

    fn samples(&self) -> usize {
        self.options.samples.into()
    }

    fn idle_time(&self) -> Duration {
        Duration::from_secs(self.options.idle)
    }
}

/// Registries hold an image's layer as gzip makes it, and the layer is all but a few kilobytes of the archive.
fn image(bench: &mut Bench) -> Result<()> {
    let gzip = Command::new("gzip").arg("--stdout").arg(Product::current()?.image).output()?;
    ensure!(gzip.status.success(), "gzip failed: {}", String::from_utf8_lossy(&gzip.stderr));
    bench.record(Stack::Bootlace, "Compressed image", Unit::Bytes, gzip.stdout.len() as f64)
}
