//! What a node learns by probing its peers. The caller owns the sockets and the clock.
//!
//! Each round, every part says which probes it cares about and reads how they stand. [`Probes`] then says
//! which are due, and forgets those that nobody asked for.

mod announce;
mod paths;
mod reach;

pub use announce::Announcer;
pub use paths::Paths;
pub use reach::Reachability;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::network::{Facts, Peer, gateway_ip};

/// How long an answer may take. Three misses and one interval must fit in three seconds.
const FAST: Duration = Duration::from_millis(500);
const SLOW: Duration = Duration::from_secs(5);
const MISSES_TO_FAIL: u32 = 3;
/// Slow probes wait for a later round beyond this many, so that a large cluster causes no burst.
const ROUND_BUDGET: usize = 64;

/// A packet that the peer's datapath sends back on the path that it came by, so its agent need not be running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub transport: Transport,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub way: Way,
    /// Of the IP packet; 0 for the smallest.
    pub size: u32,
}

/// Firewalls tell these apart, so a path is proven by all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    Icmp,
    Tcp,
    Udp,
}

impl Transport {
    const ALL: [Self; 3] = [Self::Icmp, Self::Tcp, Self::Udp];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Icmp => "ICMP",
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// By the destination's route.
    Routed,
    /// By the route to this address of the peer's.
    Native(IpAddr),
    Tunnel,
}

impl Probe {
    fn echo(source: IpAddr, destination: IpAddr) -> Self {
        Self { transport: Transport::Icmp, source, destination, way: Way::Routed, size: 0 }
    }

    /// An echo for each family, between the two nodes' gateway IPs, the way that pods' packets go.
    fn along_pod_path(facts: &Facts, peer: &Peer) -> impl Iterator<Item = Self> {
        let routers = peer.pod_cidrs.iter().map(gateway_ip);
        routers.filter_map(|router| Some(Self::echo(facts.router(router)?, router)))
    }

    fn by_each_transport(self) -> [Self; 3] {
        Transport::ALL.map(|transport| Self { transport, ..self })
    }
}

/// How a repeated probe has fared.
#[derive(Clone, Copy, Debug, Default)]
struct Standing {
    /// Both count in a row.
    hits: u32,
    misses: u32,
    ever_answered: bool,
}

impl Standing {
    fn has_failed(&self) -> bool {
        self.misses >= MISSES_TO_FAIL
    }
}

#[derive(Default)]
struct Series {
    standing: Standing,
    sent_at: Option<Duration>,
    awaited: bool,
    wanted: bool,
}

#[derive(Default)]
pub struct Probes {
    series: HashMap<Probe, Series>,
    due: Vec<Probe>,
}

impl Probes {
    fn watch(&mut self, probe: Probe, interval: Duration, now: Duration) -> Standing {
        let series = self.series.entry(probe).or_default();
        let age = series.sent_at.map_or(Duration::MAX, |sent_at| now.saturating_sub(sent_at));
        let standing = &mut series.standing;
        if series.awaited && age >= FAST {
            (series.awaited, standing.hits, standing.misses) = (false, 0, standing.misses.saturating_add(1));
        }
        // A doubt is settled quickly.
        let interval = if standing.misses > 0 && !standing.has_failed() { FAST } else { interval };
        if !series.awaited && age >= interval && (interval == FAST || self.due.len() < ROUND_BUDGET) {
            (series.sent_at, series.awaited) = (Some(now), true);
            self.due.push(probe);
        }
        series.wanted = true;
        series.standing
    }

    fn standing(&self, probe: &Probe) -> Standing {
        self.series.get(probe).map(|series| series.standing).unwrap_or_default()
    }

    /// A late answer counts too: the path works, or this node was too busy to notice.
    pub fn answered(&mut self, probe: &Probe) {
        if let Some(series) = self.series.get_mut(probe) {
            series.awaited = false;
            series.standing =
                Standing { hits: series.standing.hits.saturating_add(1), misses: 0, ever_answered: true };
        }
    }

    /// Returns the probes to send now.
    pub fn end_round(&mut self) -> Vec<Probe> {
        self.series.retain(|_, series| std::mem::take(&mut series.wanted));
        std::mem::take(&mut self.due)
    }
}

/// Orders nodes differently for each subject, and alike on every node and in every release.
fn rendezvous_score(subject: &str, node: &str) -> u64 {
    let bytes = subject.bytes().chain([0]).chain(node.bytes());
    let fnv = bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    // FNV alone leaves names that differ in their last letter close together.
    (fnv ^ fnv >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
