//! The numbers behind the agent's metrics.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bootlace_datapath::bpf::{Maps, Usage};
use bootlace_datapath::layout::TALLY_AUDITED;
use bootlace_model::net::Family;
use bootlace_model::node::NodeState;
use bootlace_model::reason::Reason;
use prometheus_client::metrics::histogram::Histogram;

/// What changes too often to belong in the report.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    /// On the boot-time clock.
    pub taken_at: Duration,
    pub api_failovers: u64,
    pub maps: Vec<Usage>,
    pub drops: Vec<(&'static str, u64)>,
    pub audited: u64,
    pub flows_not_exported: u64,
    /// By reason, including those that the report has no room for.
    pub problems: BTreeMap<Reason, u32>,
    /// Those that pods hold.
    pub addresses: Vec<IpAddr>,
    /// The LoadBalancer addresses that this node answers ARP or NDP for.
    pub announced: Vec<IpAddr>,
    /// By name and family: how many addresses Services have, and how many there are.
    pub pools: BTreeMap<(Box<str>, Family), (u32, f64)>,
    pub programming: Programming,
}

impl Figures {
    pub fn count_pools(&mut self, node: &NodeState) {
        let pools = &node.settings.load_balancer.pools;
        self.pools.clear();
        for (pool, span) in pools.iter().flat_map(|pool| pool.addresses.iter().map(move |span| (pool, span)))
        {
            let (used, capacity) = self.pools.entry((pool.name.clone(), Family::of(span.first))).or_default();
            *used += node.services.balanced.range(span.first..=span.last).count() as u32;
            *capacity += span.size();
        }
    }

    pub fn read_counters(&mut self, maps: &Maps) {
        self.drops = maps.drop_counts();
        self.audited = maps.tallies.get(&TALLY_AUDITED).unwrap_or(0);
    }
}

/// Times each change of the cluster from its arrival until the datapath holds it.
#[derive(Clone, Debug)]
pub struct Programming {
    arrivals: Vec<Instant>,
    pub seconds: Histogram,
}

impl Default for Programming {
    fn default() -> Self {
        let buckets = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
        Self { arrivals: Vec::new(), seconds: Histogram::new(buckets) }
    }
}

impl Programming {
    pub fn begin(&mut self, arrived: Instant) {
        self.arrivals.push(arrived);
    }

    /// Before the first full sync nothing is `written`, and that wait is a start-up stage's to report.
    pub fn end(&mut self, written: bool) {
        for arrived in self.arrivals.drain(..).filter(|_| written) {
            self.seconds.observe(arrived.elapsed().as_secs_f64());
        }
    }
}
