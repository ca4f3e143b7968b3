//! Hubble's metrics, chosen in Hubble's syntax: `NAME[:OPTION[;OPTION...]]`.

mod context;
mod count;
mod series;
#[cfg(test)]
mod tests;

use std::fmt;

use bootlace_model::reason::Reason;
use bootlace_model::report::Problem;
use bootlace_model::settings::Hubble;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;

use crate::api::flow::LostEventSource;
use crate::record::Record;
use count::{Item, Tally};
use series::{Family, Labels};

pub struct Metrics {
    registry: Registry,
    items: Vec<Item>,
    lost: Family,
    /// Kept for its allocation.
    labels: Labels,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("hubble");
        let lost = Family::register(
            &mut registry,
            "lost_events_total",
            "Events that were not recorded, or not read in time",
        );
        let mut metrics = Self { registry, items: Vec::new(), lost, labels: Labels::default() };
        // From zero, so that the first loss shows as an increase.
        use LostEventSource::{HubbleRingBuffer, ObserverEventsQueue, PerfEventRingBuffer};
        for source in [PerfEventRingBuffer, ObserverEventsQueue, HubbleRingBuffer] {
            metrics.count_loss(source, 0);
        }
        metrics
    }
}

impl Metrics {
    /// An item that is wrong is left out, and named in a problem.
    pub fn new(settings: &Hubble) -> (Self, Vec<Problem>) {
        let (mut metrics, mut problems) = (Self::default(), Vec::new());
        for text in settings.metrics.enabled.iter().flat_map(|items| items.split_whitespace()) {
            match Item::parse(text).and_then(|item| metrics.check(item, settings)) {
                Ok(item) => metrics.items.push(item.registered(&mut metrics.registry)),
                Err(why) => problems.push(Problem::new(
                    Reason::BadMetric,
                    format!("the item {text:?} of hubble.metrics.enabled is left out: {why}"),
                    "correct or remove it; docs/flows.md lists the items and their options",
                )),
            }
        }
        (metrics, problems)
    }

    fn check(&self, item: Item, settings: &Hubble) -> Result<Item, String> {
        let overlaps =
            |other: &&Item| other.kind.metrics.iter().any(|metric| item.kind.metrics.contains(metric));
        if let Some(other) = self.items.iter().find(overlaps) {
            Err(format!("{} comes before it, and has the same metrics", other.kind.name))
        } else if item.kind.name.starts_with("http") && !settings.http.enabled {
            Err("it needs hubble.http.enabled: true".into())
        } else {
            Ok(item)
        }
    }

    pub(crate) fn count(&mut self, flow: &Record) {
        for item in &self.items {
            (item.kind.count)(flow, &mut Tally::new(flow, item, &mut self.labels));
        }
    }

    pub(crate) fn count_loss(&mut self, source: LostEventSource, count: u64) {
        self.labels.clear();
        self.lost.record(self.labels.add("source", source.as_str_name().to_ascii_lowercase()), 0, count);
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        prometheus_text::encode(f, &self.registry)
    }
}
