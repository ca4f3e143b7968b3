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

use crate::api::flow::LostEventSource;
use crate::record::Record;
use context::Context;
use count::{KINDS, Kind, Tally};
use series::{Labels, Metric};

pub struct Metrics {
    items: Vec<Item>,
    lost: Metric,
    /// Kept for its allocation.
    labels: Labels,
}

struct Item {
    kind: &'static Kind,
    /// Those of the kind's own options that are set.
    options: Vec<&'static str>,
    context: Context,
    metrics: Vec<Metric>,
}

impl Default for Metrics {
    fn default() -> Self {
        let lost = Metric::new("lost_events_total", "Events that were not recorded, or not read in time");
        let mut metrics = Self { items: Vec::new(), lost, labels: Labels::default() };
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
            match Item::new(text).and_then(|item| metrics.check(item, settings)) {
                Ok(item) => metrics.items.push(item),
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
        for item in &mut self.items {
            (item.kind.count)(flow, &mut Tally::new(flow, item, &mut self.labels));
        }
    }

    pub(crate) fn count_loss(&mut self, source: LostEventSource, count: u64) {
        self.labels.clear();
        self.lost.add(self.labels.add("source", source.as_str_name().to_ascii_lowercase()), 0, count);
    }
}

impl Item {
    fn new(text: &str) -> Result<Self, String> {
        let (name, options) = text.split_once(':').unwrap_or((text, ""));
        let kind = KINDS.iter().find(|kind| kind.name == name).ok_or_else(|| {
            let known: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
            format!("Bootlace has no metric {name:?}, only {}", known.join(", "))
        })?;
        let metrics = kind.metrics.iter().map(|(name, help)| Metric::new(name, help)).collect();
        let mut item = Self { kind, options: Vec::new(), context: Context::default(), metrics };
        for option in options.split(';').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            match kind.options.iter().find(|own| own.eq_ignore_ascii_case(key)) {
                Some(own) => item.options.push(own),
                None if item.context.set(key, value)? => {}
                None => return Err(format!("{name} has no option {key:?}")),
            }
        }
        Ok(item)
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.items
            .iter()
            .flat_map(|item| &item.metrics)
            .chain([&self.lost])
            .try_for_each(|metric| metric.fmt(f))
    }
}
