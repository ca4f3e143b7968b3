//! Tells an outage of the API server, which is everyone's, from this node alone being cut off from it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::probe::{Outcome, Probe, ProbePath, Transport};
use super::reach::Reachability;
use super::series::{NEVER, Series};
use crate::objects::Name;

const INTERVAL: Duration = Duration::from_secs(1);
/// Agents notice an outage, and its end, some seconds apart.
const ANSWERS_IN_A_ROW: u32 = 10;

#[derive(Default)]
pub struct Staleness {
    /// Set while this node has no API server, and has addresses to announce.
    pub is_suspected: bool,
    asked: BTreeMap<Name, Series>,
}

impl Staleness {
    pub fn is_stale(&self) -> bool {
        self.is_suspected && self.asked.values().any(|series| series.hits >= ANSWERS_IN_A_ROW)
    }

    pub fn record(&mut self, peer: &Name, probe: &Probe, outcome: Outcome) {
        if let Some(series) = self.asked.get_mut(peer) {
            series.record(probe, outcome);
        }
    }

    /// Returns when it is next due.
    pub fn advance(
        &mut self,
        reach: &Reachability,
        now: Duration,
        mut send: impl FnMut(&Name, Probe),
    ) -> Duration {
        let before = std::mem::take(&mut self.asked);
        for (name, watched) in reach.sample.iter().filter(|_| self.is_suspected) {
            // An older release's kernel would answer an echo.
            let probe = watched.echo().map(|echo| Probe {
                transport: Transport::Udp,
                path: ProbePath::IfInSync,
                ..echo
            });
            let series = Series::carry_over(before.get(name).copied().as_slice(), probe).pop();
            self.asked.extend(series.map(|series| (name.clone(), series)));
        }
        let advance = |(peer, series): (&Name, &mut Series)| {
            series.advance(INTERVAL, now, &mut |probe| send(peer, probe))
        };
        self.asked.iter_mut().map(advance).min().unwrap_or(NEVER)
    }
}
